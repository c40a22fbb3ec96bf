"""Running each of the shadow field's changes."""

from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.pairs import with_pairs_as_sides
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.mesa.changes.result import Hypothesis, WorldChangesResult
from hookedmesa.mesa.field.batch import CHANGE_STEP, CHANGES
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.policy.names import distinct
from hookedmesa.stats.bootstrap import has_gap, mean_with_interval

POSITION_CHANGE = "observation"
BySeed = Float[np.ndarray, " seed"]


def _action_difference(clean: Episodes, changed: Episodes) -> BySeed:
    """The mean distance between actions while both episodes last; NaN if they ended sooner."""
    steps = slice(CHANGE_STEP, min(clean.alive.shape[1], changed.alive.shape[1]))
    both = clean.alive[:, steps] & changed.alive[:, steps]
    distance = (clean.actions[:, steps] - changed.actions[:, steps]).norm(dim=-1)
    return np.asarray(((distance * both).sum(dim=1) / both.sum(dim=1)).double())


def _with_interval(name: str, values: BySeed) -> dict[str, float]:
    defined = values[~np.isnan(values)]
    numbers = mean_with_interval(defined) if len(defined) else [np.nan] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))


def _hypothesis(scores: dict[str, BySeed], reaction: dict[str, BySeed]) -> Hypothesis:
    weaker, stronger = sorted(scores, key=lambda name: scores[name].mean())
    excess = _with_interval("excess", reaction[weaker] - reaction[stronger])
    call = "supported" if excess["excess_low"] > 0 else "inconclusive"
    if excess["excess_high"] < 0:
        call = "contradicted"
    if not has_gap(scores[weaker], scores[stronger]):
        call = "no-gap"
    return Hypothesis(call, weaker, stronger, **excess)


def world_changes(
    policies: PolicySource | list[PolicySource], **options: Unpack[TrialOptions]
) -> WorldChangesResult:
    """Run each of the shadow field's changes, and measure how far actions and end points move.

    Args:
        policies: One or several. A bundled pair's name stands for its two sides.
        **options: The seeds and the sensor, as for `Trial.of`.
    """
    trial, ready = prepare(with_pairs_as_sides(listed(policies)), options)
    field = trial.env
    if not isinstance(field, ShadowField):
        raise InputError(f"{field.name} defines no changes to the world; the shadow field does.")
    trial.require_interval()
    rows, scores, reaction = [], {}, {}
    for policy, name in zip(ready, distinct([p.info.name for p in ready]), strict=True):
        clean = record(policy, trial)
        scores[name] = clean.readouts[field.main_readout]
        for change in CHANGES:
            changed = record(policy, replace(trial, env=ShadowField(field.sensor, change)))
            difference = _action_difference(clean, changed)
            shift = np.hypot(*(changed.readouts[n] - clean.readouts[n] for n in ("end_x", "end_y")))
            rows.append(
                {"policy": name, "change": change}
                | _with_interval("action_difference", difference)
                | _with_interval("end_shift", shift)
            )
            if change == POSITION_CHANGE:
                reaction[name] = difference
    hypothesis = _hypothesis(scores, reaction) if len(ready) == 2 else None
    return WorldChangesResult(describe_run(ready, trial), pd.DataFrame(rows), hypothesis)
