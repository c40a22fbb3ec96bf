"""`ablate`: which units, directions or observation channels does behaviour depend on?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses import preparation
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant, Donor, Resample
from hookedmesa.interventions.edit_sweep import run_unedited, sweep_edits
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.result import Result
from hookedmesa.stats.bootstrap import allowing_undefined

METHODS = ("zero", "mean", "resample")
DEFAULT_TOP = 256
MAX_TARGETS = 4096
ATTRIBUTION_ROWS = 1024


@dataclass(repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run."""

    kind = "ablate"
    run: dict[str, Any]
    cells: pd.DataFrame
    baseline: float

    @property
    def attribution_agreement(self) -> float:
        """Spearman's correlation between the quick ranking and the real one."""
        run = self.cells.dropna(subset="effect")
        if len(run) < 3:
            return np.nan
        with allowing_undefined():
            return float(run["attribution"].rank().corr(run["effect"].abs().rank()))

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, Any]:
        return {"baseline": self.baseline, "attribution_agreement": self.attribution_agreement}


def _action_gradients(
    policy: HookedMesaPolicy, obs: Float[Tensor, "row obs"], site: str
) -> Float[Tensor, "row output unit"]:
    """Of each action, or of each logit less their mean, since a common shift chooses nothing."""
    gradients = [
        policy.run_with_cache(obs, site, metric=lambda out, i=i: out[:, i].sum())[1][f"{site}_grad"]  # type: ignore[misc]
        for i in range(policy.structure.outputs)
    ]
    stacked = torch.stack(gradients, dim=1)
    return stacked - stacked.mean(dim=1, keepdim=True) if policy.head.kind == "argmax" else stacked


def _attributions(
    policy: HookedMesaPolicy,
    site: str,
    edits: list[Edit],
    obs: Float[Tensor, "row obs"],
    donated: Float[Tensor, "row unit"],
) -> list[float]:
    """To first order, how far each edit moves the action, on average."""
    gradients, value = (
        _action_gradients(policy, obs, site),
        preparation.activations(policy, obs, site),
    )
    changes = ((edit(value, donated) - value)[:, None] for edit in edits)
    return [float((gradients * change).sum(dim=2).norm(dim=1).mean()) for change in changes]


def _unit_edits(units: Sequence[int | Sequence[int]], width: int, noun: str) -> dict[str, Edit]:
    edits: dict[str, Edit] = {}
    for entry in units:
        members = sorted({int(unit) for unit in np.atleast_1d(entry)})
        for unit in members or [-1]:
            check_count(f"The index of a {noun}", unit, 0, width - 1)
        edits[f"{noun}{'s' * (len(members) > 1)} {'+'.join(map(str, members))}"] = Replace(members)
    return edits


def ablate(
    policy: PolicySource,
    *,
    layer: str | None = None,
    units: Sequence[int | Sequence[int]] | None = None,
    directions: Sequence[DirectionSource] = (),
    channels: bool = False,
    method: str = "mean",
    top: int = DEFAULT_TOP,
    against: PolicySource = None,
    readout: str | None = None,
    env: EnvSource = None,
    observations: preparation.Observations = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    device: str = "cpu",
) -> AblationResult:
    """Ablate each unit, set of units or direction of a layer in turn, over whole episodes.

    `channels` ablates the observation instead. Gradient attribution ranks every target, and the
    `top` of that ranking are really run. Means and resampled values come from other seeds.
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    check_count("top", top, 1, MAX_TARGETS)
    ready = preparation.ready_policy(policy, device)
    environment = preparation.choose_environment(env, observations, [ready])
    scored, fitted = environment.held_out_slates(seeds, seed_start, None)
    preparation.check_comparable(readout, environment, scored)
    if channels and layer not in (None, "input.obs"):
        raise InputError("Pass --channels or --layer, not both.")
    if channels := channels or layer == "input.obs":
        site = "input.obs" if ready.encoder.categories is None else "input.normalized"
    else:
        site = preparation.hidden_layer(ready, layer)
    width = ready.width(site)
    every_unit = () if len(directions) else range(width)
    edits = _unit_edits(
        every_unit if units is None else units, width, "channel" if channels else "unit"
    )
    finder = Directions(ready, site, environment, fitted, against)
    found = [finder.find(source) for source in directions]
    names = preparation.distinct([name for name, _ in found])
    edits |= {
        name: ReplaceSubspace(basis.to(device))
        for name, (_, basis) in zip(names, found, strict=True)
    }
    check_count("The number of things to ablate", len(edits), 1, MAX_TARGETS)

    random = torch.Generator().manual_seed(0)
    sample = torch.randperm(len(finder.values), generator=random)[:ATTRIBUTION_ROWS]
    donor: Donor
    if method == "resample":
        donor, donated = Resample(finder.values), finder.values[sample.roll(1)]
    else:
        level = finder.values.mean(dim=0) * (method == "mean")
        donor, donated = Constant(level), level.expand(len(sample), -1)
    scores = _attributions(ready, site, list(edits.values()), finder.observations[sample], donated)
    attribution = dict(zip(edits, scores, strict=True))
    ranked = sorted(edits, key=lambda name: -attribution[name])

    readout, judged = readout or environment.judging.health, environment.judging.judged
    baseline = run_unedited(ready, environment, scored)
    runs = sweep_edits(
        ready, site, [edits[n] for n in ranked[:top]], donor, environment, scored, label="Ablating"
    )
    effects = [effect_columns(run, baseline, judged, readout) for run in runs]
    rows = [
        {"layer": site, "target": name, "method": method, "readout": readout}
        | {"attribution": attribution[name], "attribution_rank": index + 1}
        | (effects[index] if index < top else {})
        for index, name in enumerate(ranked)
    ]
    table = pd.DataFrame(rows).sort_values("effect", key=abs, ascending=False, kind="stable")
    settings: dict[str, Any] = {
        "layer": site,
        "method": method,
        "readout": readout,
        "fit_seed_start": fitted[0],
    }
    run = preparation.describe_run(finder.policies, environment, scored, device=device, **settings)
    return AblationResult(run, table.reset_index(drop=True), float(baseline[readout].mean()))
