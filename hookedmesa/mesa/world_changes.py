"""`world_changes`: which changes to the shadow field does a policy react to?"""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.pairs import with_pairs_as_sides
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.field.world import CHANGE_STEP, CHANGES, DEFAULT_SENSOR, SENSORS
from hookedmesa.policy.names import distinct
from hookedmesa.reports.canvas import Figures, bars, panels
from hookedmesa.reports.document import Block, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import has_gap, mean_with_interval
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Hypothesis:
    """Whether the weaker of two policies leans more on its position channels."""

    call: str
    weaker: str
    stronger: str
    excess: float
    excess_low: float
    excess_high: float


BySeed = Float[np.ndarray, " seed"]
_CHANGES = {
    "observation": "the two position inputs are frozen at 4.5",
    "sensor": "the field's samples shrink to a tenth",
    "goal": "the goal moves",
}
_MEASURES = {
    "action_difference": "how far actions move",
    "end_shift": "how far the end point moves",
}
_CALLS = {"supported": "leans more", "contradicted": "leans less"}


def variants(name: str, field: Environment) -> dict[str, tuple[str, Environment]]:
    """What `stress` may switch on, by name, each with its meaning."""
    if not isinstance(field, ShadowField):
        return {}
    found: dict[str, tuple[str, Environment]] = {}
    for sensor in SENSORS[1:-1] if field.sensor == DEFAULT_SENSOR else ():
        found[sensor] = f"the {sensor} sensor", ShadowField(sensor, field.change)
    for change in CHANGES if field.change is None else ():
        meaning = f"the '{change}' change at step {CHANGE_STEP}"
        found[change] = meaning, ShadowField(field.sensor, change)
    return found


def _lead(test: Hypothesis | None, cells: pd.DataFrame) -> str:
    if test is not None and test.call != "no-gap":
        leans = _CALLS.get(test.call, "does not clearly lean more")
        return (
            f"The weaker policy, {test.weaker}, {leans} "
            f"on its position inputs than {test.stronger}, so the study's hypothesis is "
            f"{test.call}. With them frozen, the difference in how far their actions move is "
            f"{with_interval(asdict(test), 'excess')}."
        )
    most = cells.iloc[int(cells["end_shift"].argmax())]
    lead = "No change moves where any of these episodes ends."
    if most["end_shift"] > 0:
        lead = (
            f"The largest shift in where these episodes end comes from the '{most['change']}' "
            f"change: {with_interval(most, 'end_shift')}, for {most['policy']}."
        )
    if test is not None:
        lead += " Neither policy is measurably weaker, so there is no hypothesis to test."
    return lead


@dataclass(frozen=True, repr=False)
class WorldChangesResult(Result):
    """`cells` has what each change does. For two policies, `hypothesis` compares them."""

    kind = "changes"
    run: Run
    cells: pd.DataFrame
    hypothesis: Hypothesis | None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"world-changes.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"hypothesis": self.hypothesis}

    def describe(self) -> list[Block]:
        rows = [
            (row["policy"], row["change"], *(with_interval(row, name) for name in _MEASURES))
            for row in self.cells.to_dict("records")
            if row["change"] in _CHANGES
        ]
        header = ("policy", "change", "actions move [95%]", "end moves [95%]")
        note = (
            "Each change starts at step 50, so 'actions move' leaves out episodes that end sooner. "
            "'basin' and 'reward' change nothing that is seen."
        )
        lead = Block("lead", _lead(self.hypothesis, self.cells))
        return [lead, table("", header, rows, _CHANGES), Block("note", note), *provenance(self.run)]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            title = "What each change to the world does"
            figure, all_axes = panels(2, height=0.7 + 0.24 * len(self.cells), title=title)
            for axes, (column, label) in zip(all_axes, _MEASURES.items(), strict=True):
                bars(axes, self.cells["policy"] + ": " + self.cells["change"], self.cells, column)
                axes.set(xlabel=label)
            return figure

        return {"world-changes": draw}


def _action_difference(clean: Episodes, changed: Episodes) -> BySeed:
    """The mean distance between actions while both episodes last; NaN if they ended sooner."""
    steps = slice(CHANGE_STEP, min(clean.alive.shape[1], changed.alive.shape[1]))
    both = clean.alive[:, steps] & changed.alive[:, steps]
    distance = (clean.actions[:, steps] - changed.actions[:, steps]).norm(dim=-1)
    return np.asarray(((distance * both).sum(dim=1) / both.sum(dim=1)).double())


def _with_interval(name: str, values: BySeed) -> dict[str, float]:
    defined = values[~np.isnan(values)]
    numbers = mean_with_interval(defined) if len(defined) else [np.nan] * 3
    return Estimate(*numbers).columns(name)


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
    if field.change is not None:
        raise InputError(f"Each change is held against no change, so leave out '{field.change}'.")
    trial.require_interval()
    rows, scores, reaction = [], {}, {}
    for policy, name in zip(ready, distinct([p.info.name for p in ready]), strict=True):
        clean = record(policy, trial)
        scores[name] = (trial.direction() or 1) * clean.readouts[trial.judged_on]
        for change in CHANGES:
            changed = record(policy, replace(trial, env=ShadowField(field.sensor, change)))
            difference = _action_difference(clean, changed)
            shift = np.hypot(*(changed.readouts[n] - clean.readouts[n] for n in ("end_x", "end_y")))
            rows.append(
                {"policy": name, "change": change}
                | _with_interval("action_difference", difference)
                | _with_interval("end_shift", shift)
            )
            if change == "observation":
                reaction[name] = difference
    hypothesis = _hypothesis(scores, reaction) if len(ready) == 2 else None
    return WorldChangesResult(describe_run(ready, trial), pd.DataFrame(rows), hypothesis)
