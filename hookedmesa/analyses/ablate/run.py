"""Running the ablations."""

from collections.abc import Sequence
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses.ablate.attribution import attributions, rows_to_use
from hookedmesa.analyses.ablate.result import AblationResult
from hookedmesa.analyses.common import describe_run, distinct, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant, Donor, Resample
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site

METHODS = ("zero", "mean", "resample")
DEFAULT_TOP = 256
MAX_TARGETS = 4096
Units = Sequence[int | Sequence[int]]


class _Target(NamedTuple):
    name: str
    intervention: Intervention
    attribution: float


def _channel_sites(policy: HookedMesaPolicy) -> dict[str, Site]:
    """By what their channels are called. A discrete observation's are those of its code."""
    raw, coded = policy.input_sites(OBSERVATION), policy.input_sites(NORMALIZED)
    return {
        f"{key} channel".strip(): policy.site(
            raw[index] if part.categories is None else coded[index]
        )
        for index, (key, part) in enumerate(parts_of(policy.encoder).items())
        if not part.keeps_integers
    }


def _unit_edits(units: Units, width: int, noun: str) -> dict[str, Edit]:
    edits: dict[str, Edit] = {}
    for entry in units:
        members = sorted({int(unit) for unit in np.atleast_1d(entry)})
        for unit in members or [-1]:
            check_count(f"The index of a {noun}", unit, 0, width - 1)
        edits[f"{noun}{'s' * (len(members) > 1)} {'+'.join(map(str, members))}"] = Replace(members)
    return edits


def _channel_names(site: Site, names: Sequence[str] | None) -> dict[str, str]:
    fits = names is not None and (site.name, site.shape) == (OBSERVATION, (len(names),))
    return {f"channel {index}": name for index, name in enumerate(names or ()) if fits}


def _targets(finder: Directions, edits: dict[str, Edit], method: str) -> list[_Target]:
    random, values = torch.Generator().manual_seed(0), finder.values
    chosen = torch.randperm(len(values), generator=random)[
        : rows_to_use(finder.policy, finder.site)
    ]
    donor: Donor
    if method == "resample":
        donor, donated = Resample(values), values[chosen.roll(1)]
    else:
        level = values.mean(dim=0) * (method == "mean")
        donor, donated = Constant(level), level.expand(len(chosen), *level.shape)
    interventions = [Intervention(finder.site.name, edit, donor) for edit in edits.values()]
    scores = attributions(finder.policy, interventions, finder.states[chosen], donated)
    return list(map(_Target, edits, interventions, scores))


def ablate(
    policy: PolicySource,
    *,
    layer: str | None = None,
    units: Units | None = None,
    directions: Sequence[DirectionSource] = (),
    channels: bool = False,
    method: str = "mean",
    top: int = DEFAULT_TOP,
    against: PolicySource = None,
    **options: Unpack[TrialOptions],
) -> AblationResult:
    """Ablate each unit, set of units or direction of a layer in turn, over whole episodes.

    Args:
        policy: A bundled name, a file or a policy.
        layer: Any site of the actor. By default, the last hidden layer.
        units: Each a number, or a set that is ablated together. By default, each unit.
        directions: As `steer` takes them.
        channels: Whether to ablate the observation's channels instead.
        method: `zero`, `mean` or `resample`. Those values come from other seeds.
        top: How many targets are really run. Gradient attribution chooses them.
        against: A second policy, for directions in which the two differ.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> len(ablate("small-reward", units=[0, [1, 2]], seeds=4).to_frame())
        2
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    check_count("top", top, 1, MAX_TARGETS)
    if channels and layer not in (None, OBSERVATION):
        raise InputError(f"Pass {option('channels')} or {option('layer')}, not both.")
    trial, [ready] = prepare([policy], options)
    trial, fitting = trial.held_out()
    trial.require_interval()
    if channels or layer == OBSERVATION:
        sites = _channel_sites(ready)
    else:
        sites = {"unit": site_to_edit(ready, layer)}
    if len(sites) != 1 and (units is not None or len(directions)):
        known = ", ".join(site.name for site in sites.values())
        raise InputError(f"Name one key's site with {option('layer')}: {known}.")

    finders = [Directions(ready, site, fitting, against) for site in sites.values()]
    edits = [
        _unit_edits(
            range(site.units * (not len(directions))) if units is None else units, site.units, noun
        )
        for noun, site in sites.items()
    ]
    check_count(
        "The number of things to ablate", sum(map(len, edits)) + len(directions), 1, MAX_TARGETS
    )
    found = [finders[0].find(source) for source in directions]
    for name, (_, basis) in zip(distinct([name for name, _ in found]), found, strict=True):
        edits[0][name] = ReplaceSubspace(basis)
    targets = [t for f, own in zip(finders, edits, strict=True) for t in _targets(f, own, method)]
    ranked = sorted(targets, key=lambda target: -target.attribution)

    unedited, readout = baseline(ready, trial), trial.judged_on
    runs = sweep(ready, [[target.intervention] for target in ranked[:top]], trial, label="Ablating")
    rows = [
        {"layer": target.intervention.site, "target": target.name, "method": method}
        | {"readout": readout, "attribution": target.attribution, "attribution_rank": index + 1}
        | (effect_columns(runs[index], unedited, trial) if index < top else {})
        for index, target in enumerate(ranked)
    ]
    if channel_names := _channel_names(finders[0].site, trial.env.channel_names):
        rows = [row | {"name": channel_names.get(str(row["target"]))} for row in rows]
    table = pd.DataFrame(rows).sort_values("effect", key=abs, ascending=False, kind="stable")
    run = describe_run(
        finders[0].policies,
        trial,
        inputs=finders[0].files,
        layer=finders[0].site.name if len(sites) == 1 else OBSERVATION,
        method=method,
        readout=readout,
        fit_seed_start=fitting.seeds[0],
    )
    return AblationResult(run, table.reset_index(drop=True), float(unedited[readout].mean()))
