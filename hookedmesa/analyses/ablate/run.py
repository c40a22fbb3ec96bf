"""Running the ablations."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses.ablate.result import AblationResult, Ablations
from hookedmesa.analyses.ablate.targets import (
    DEFAULT_CONTROLS,
    MAX_CONTROLS,
    attributions,
    constant_donor,
    control_columns,
    random_edits,
    rows_to_use,
    sites_to_ablate,
    unit_edit,
)
from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.analyses.several import joined_runs
from hookedmesa.analyses.watch.casting import FEW_SEEDS, Scores, by_seed, each_alone, edited_replays
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Donor, Resample
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import OBSERVATION, Site


def replays_of(ablated: Intervened, trial: Trial, before: Scores, after: Scores) -> list[Replays]:
    """`ablated` has the name of its target."""
    [each], change = ablated.interventions, after - before
    players = each_alone([ablated.policy], ["unedited"], trial.seeds, [before])
    role = f"The ablation with the largest effect, at {each.site}."
    players.append(Player(ablated, role, by_seed(trial.seeds, after), 0))
    units = {each.site: each.edit.units or ()} if isinstance(each.edit, Replace) else {}
    clarity = change * np.sign(change.mean())
    return edited_replays(trial, players, clarity, "this ablation changes most", units)


METHODS = ("zero", "mean", "resample")
DEFAULT_TOP = 256
MAX_TARGETS = 4096
Units = Sequence[int | Sequence[int]]


class _Target(NamedTuple):
    name: str
    intervention: Intervention
    attribution: float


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
        donor = constant_donor(finder, method)
        donated = torch.as_tensor(donor.value).expand_as(values[chosen])
    interventions = [Intervention(finder.site.name, edit, donor) for edit in edits.values()]
    scores = attributions(finder.policy, interventions, finder.states[chosen], donated)
    return list(map(_Target, edits, interventions, scores))


@dataclass(frozen=True)
class _Plan:
    """What to ablate in one policy. Making it runs no episode, so mistakes show at once."""

    finders: list[Directions]
    edits: list[dict[str, Edit]]
    directions: Sequence[DirectionSource]

    @staticmethod
    def of(
        policy: HookedMesaPolicy,
        sites: dict[str, Site],
        units: Units | None,
        directions: Sequence[DirectionSource],
        fitting: Trial,
        against: PolicySource,
    ) -> "_Plan":
        edits = [
            dict(
                unit_edit(entry, site.units, noun)
                for entry in (range(site.units * (not directions)) if units is None else units)
            )
            for noun, site in sites.items()
        ]
        count = sum(map(len, edits)) + len(directions)
        check_count("The number of things to ablate", count, 1, MAX_TARGETS)
        finders = [Directions(policy, site, fitting, against) for site in sites.values()]
        return _Plan(finders, edits, directions)

    def ranked(self, method: str) -> list[_Target]:
        found = [self.finders[0].find(source) for source in self.directions]
        names = distinct([name for name, _ in found])
        subspaces = {n: ReplaceSubspace(basis) for n, (_, basis) in zip(names, found, strict=True)}
        each = zip(self.finders, [self.edits[0] | subspaces, *self.edits[1:]], strict=True)
        targets = [target for finder, own in each for target in _targets(finder, own, method)]
        return sorted(targets, key=lambda target: -target.attribution)


def _run(plan: _Plan, trial: Trial, method: str, top: int, controls: int) -> AblationResult:
    ranked, finder, readout = plan.ranked(method), plan.finders[0], trial.judged_on
    chosen = [target.intervention for target in ranked[:top]]
    drawn = [random_edits(each.edit, finder.site.units, controls) for each in chosen]
    random: dict[Hashable, Edit] = {key: edit for own in drawn for key, edit in own.items()}
    if len(random) > MAX_TARGETS:
        raise InputError(
            f"These need {len(random):,} random controls, and the limit is {MAX_TARGETS:,}. Lower "
            f"{option('controls', 'N')} or {option('top', 'N')}."
        )
    arms = [[each] for each in (*chosen, *(replace(chosen[0], edit=e) for e in random.values()))]
    trial = trial.taped(FEW_SEEDS)
    unedited = baseline(finder.policy, trial)
    runs = sweep(finder.policy, arms, trial, label="Ablating")
    by_chance = dict(zip(random, runs[len(chosen) :], strict=True))
    rows = [
        {"layer": target.intervention.site, "target": target.name, "method": method}
        | {"readout": readout, "attribution": target.attribution, "attribution_rank": index + 1}
        | (effect_columns(runs[index], unedited, trial) if index < top else {})
        for index, target in enumerate(ranked)
    ]
    for row, run, own in zip(rows, runs, drawn, strict=False):
        if own:
            row |= control_columns(run, [by_chance[key] for key in own], unedited, readout)
    if channel_names := _channel_names(finder.site, trial.env.channel_names):
        rows = [row | {"name": channel_names.get(str(row["target"]))} for row in rows]
    table = pd.DataFrame(rows).sort_values("effect", key=abs, ascending=False, kind="stable")
    described = describe_run(
        finder.policies,
        trial,
        inputs=finder.files,
        layer=finder.site.name if len(plan.finders) == 1 else OBSERVATION,
        method=method,
        readout=readout,
        fit_seed_start=finder.trial.seeds[0],
    )
    largest = int(table.index[0])
    ablated = Intervened(finder.policy, arms[largest], f"without {ranked[largest].name}")
    replays = replays_of(ablated, trial, unedited[readout], runs[largest][readout])
    mean = float(unedited[readout].mean())
    return AblationResult(described, table.reset_index(drop=True), mean, replays)


def ablate(
    policy: PolicySource | list[PolicySource],
    *,
    layer: str | None = None,
    units: Units | None = None,
    directions: Sequence[DirectionSource] = (),
    channels: bool = False,
    method: str = "mean",
    top: int = DEFAULT_TOP,
    controls: int = DEFAULT_CONTROLS,
    against: PolicySource = None,
    **options: Unpack[TrialOptions],
) -> AblationResult | Ablations:
    """Ablate each unit, set of units or direction of a layer in turn, over whole episodes.

    Args:
        policy: A bundled name, a file or a policy; or a list of them, each ablated on its own.
        layer: Any site of the actor. By default, the last hidden layer.
        units: Each a number, or a set that is ablated together. By default, each unit.
        directions: As `steer` takes them.
        channels: Whether to ablate the observation's channels instead.
        method: `zero`, `mean` or `resample`. Those values come from other seeds.
        top: How many targets are really run. Gradient attribution chooses them.
        controls: How many random sets, or random subspaces, of the same size are run beside each
            of `units` and `directions`.
        against: A second policy, for directions in which the two differ.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> len(ablate("small-reward", units=[0, [1, 2]], seeds=4).to_frame())
        2
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    check_count("top", top, 1, MAX_TARGETS)
    check_count("The number of controls", controls, 0, MAX_CONTROLS)
    directions = [directions] if isinstance(directions, str) else list(directions)
    sources, plans = listed(policy), []
    is_chosen = units is not None or bool(directions)
    # A recording scores agreement with the first of its policies, so each needs its own.
    for group in [sources] if options.get("observations") is None else [[s] for s in sources]:
        trial, policies = prepare(group, options)
        trial, fitting = trial.held_out()
        trial.require_interval()
        for ready in policies:
            sites = sites_to_ablate(ready, layer, channels, is_chosen)
            plans.append((_Plan.of(ready, sites, units, directions, fitting, against), trial))
    # Each plan holds its policy's states once it has run, so it is let go.
    results = [_run(*plans.pop(0), method, top, controls * is_chosen) for _ in sources]
    return results[0] if len(results) == 1 else Ablations(joined_runs(results), tuple(results))
