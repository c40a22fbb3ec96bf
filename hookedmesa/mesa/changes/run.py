"""`world_changes`: which changes to the world does a policy react to?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses import preparation
from hookedmesa.envs.resolve import EnvSource, resolve_environment
from hookedmesa.episodes.record import Episodes
from hookedmesa.episodes.rollout import rollout
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.mesa.zoo.catalogue import with_pairs_as_sides
from hookedmesa.reports.result import Result
from hookedmesa.stats.bootstrap import has_gap, mean_with_interval

POSITION_CHANGE = "observation"


@dataclass(repr=False)
class WorldChangesResult(Result):
    """For two policies, `hypothesis` says whether the weaker leans more on its position."""

    kind = "changes"
    run: dict[str, Any]
    cells: pd.DataFrame
    hypothesis: dict[str, Any] | None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"world-changes.csv": self.cells}

    def findings(self) -> dict[str, Any]:
        return {"hypothesis": self.hypothesis}


def _action_difference(
    clean: Episodes, changed: Episodes, first_step: int
) -> Float[np.ndarray, " seed"]:
    """The mean distance between actions while both episodes last; NaN if they ended sooner."""
    steps = slice(first_step, min(clean.alive.shape[1], changed.alive.shape[1]))
    both = clean.alive[:, steps] & changed.alive[:, steps]
    distance = (clean.actions[:, steps] - changed.actions[:, steps]).norm(dim=-1)
    return np.asarray(((distance * both).sum(dim=1) / both.sum(dim=1)).double())


def _with_interval(name: str, values: Float[np.ndarray, " seed"]) -> dict[str, float]:
    defined = values[~np.isnan(values)]
    numbers = mean_with_interval(defined) if len(defined) else [np.nan] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))


def _hypothesis(health: dict[str, np.ndarray], reaction: dict[str, np.ndarray]) -> dict[str, Any]:
    weaker, stronger = sorted(health, key=lambda name: health[name].mean())
    excess = _with_interval("excess", reaction[weaker] - reaction[stronger])
    call = "supported" if excess["excess_low"] > 0 else "inconclusive"
    if excess["excess_high"] < 0:
        call = "contradicted"
    if not has_gap(health[weaker], health[stronger]):
        call = "no-gap"
    return {"call": call, "weaker": weaker, "stronger": stronger} | excess


def world_changes(
    policies: PolicySource | list[PolicySource],
    *,
    env: EnvSource = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    device: str = "cpu",
) -> WorldChangesResult:
    """Run each of the environment's changes, and measure how far actions and end points move.

    A bundled pair's name stands for its two sides.
    """
    sources = with_pairs_as_sides(preparation.listed(policies))
    ready = [preparation.ready_policy(source, device) for source in sources]
    environment = resolve_environment(env)
    if not environment.changes():
        raise InputError(
            f"{environment.name} defines no changes to the world; the shadow field does."
        )
    slate = environment.slate(seeds, seed_start)
    preparation.check_comparable(None, environment, slate)
    rows, health, reaction = [], {}, {}
    for policy, name in zip(ready, preparation.distinct([p.info.name for p in ready]), strict=True):
        clean = rollout(policy, slate, env=environment)
        health[name] = clean.readouts[environment.judging.health]
        for change, world in environment.changes().items():
            changed = rollout(policy, slate, env=world)
            difference = _action_difference(clean, changed, environment.change_step)
            shift = np.hypot(*(changed.readouts[n] - clean.readouts[n] for n in ("end_x", "end_y")))
            measures = _with_interval("action_difference", difference) | _with_interval(
                "end_shift", shift
            )
            rows.append({"policy": name, "change": change} | measures)
            if change == POSITION_CHANGE:
                reaction[name] = difference
    hypothesis = _hypothesis(health, reaction) if len(ready) == 2 else None
    run = preparation.describe_run(ready, environment, slate, device=device)
    return WorldChangesResult(run, pd.DataFrame(rows), hypothesis)
