"""`timeline`: when in a training run did the policy get worse, and how?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.diff.comparison import DiffPlan, check_budget
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.failures.criteria import (
    Criterion,
    FailureSource,
    criterion_for,
    users_criterion,
)
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.rates import RATE, failure_columns
from hookedmesa.analyses.signals import UserSignal
from hookedmesa.analyses.training_run import TrainingRun
from hookedmesa.analyses.watch.replays import each_alone, typical_replays
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare_agents, seeds_from
from hookedmesa.errors import InputError, NotFiniteError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.progress import track
from hookedmesa.reports.canvas import (
    BLUE,
    ORANGE,
    Figures,
    band,
    legend_below,
    panels,
    span_at_least,
)
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    listing,
    meanings,
    share_with_interval,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.drops import NEARLY_AS_LARGE, largest_drop, like_drops, recovered

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_SHOWN, MOST_LIKE = 10, 2


@dataclass(frozen=True, repr=False)
class TimelineResult(Result):
    """A run's readout at each checkpoint, and what explains its drop.

    Attributes:
        cells: A row for each checkpoint, in training order. One that `diverged` has no mean, and
            nor has one whose episodes failed.
        change: The positions before and after the drop. None if there is none.
        explanation: What `diff` found between those two.
        recovered_at: The first later position that is back at the level before the drop.
        like_drops: The positions around other drops that are about as large.
    """

    kind = "timeline"
    run: Run
    readout: str
    opening: str
    cells: pd.DataFrame
    episodes: pd.DataFrame
    change: tuple[int, int] | None
    explanation: DiffResult | None
    replays: Sequence[Replayable] = ()
    criterion: Criterion | None = None
    recovered_at: int | None = None
    like_drops: Sequence[tuple[int, int]] = ()

    @property
    def sentence(self) -> str:
        return self.opening + (f" {self.explanation.sentence}" if self.explanation else "")

    def tables(self) -> dict[str, pd.DataFrame]:
        explained = self.explanation.tables() if self.explanation else {}
        return {"timeline.csv": self.cells, "episodes.csv": self.episodes} | explained

    def findings(self) -> dict[str, object]:
        return {
            "readout": self.readout,
            "sentence": self.sentence,
            "change": self.change and dict(zip(("before", "after"), self.change, strict=True)),
            "like_drops": [{"before": first, "after": last} for first, last in self.like_drops],
            "recovered_at": self.recovered_at,
            "failure": self.criterion and self.criterion.to_json(),
            "explanation": self.explanation and self.explanation.to_dict(),
        }

    def _table(self, title: str, cells: pd.DataFrame) -> Block:
        marks = dict(zip(self.change or (), ("before", "after"), strict=False))
        rows = [
            (
                row["checkpoint"],
                "-" if pd.isna(row["step"]) else f"{row['step']:,}",
                "diverged" if row["diverged"] else with_interval(row, "mean", 3),
                *([share_with_interval(row, RATE)] if self.criterion else []),
                marks.get(row["position"], ""),
            )
            for row in cells.to_dict("records")
        ]
        fails = ["fails [95%]"] if self.criterion else []
        header = ("checkpoint", "step", f"{self.readout} [95%]", *fails, "")
        return table(title, header, rows, meanings(self.readout))

    def _tables(self) -> list[Block]:
        """A long run shows its ends, the change, and some checkpoints between."""
        count = len(self.cells)
        again = "The change was measured again on fresh seeds, for the figures above"
        title = again if self.explanation else ""
        if count <= MOST_SHOWN:
            return [self._table(title, self.cells)]
        spaced = np.linspace(0, count - 1, MOST_SHOWN - 2).round().astype(int)
        unscored = np.flatnonzero(self.cells["mean"].isna())[:1]
        told = [self.recovered_at or 0, *(after for _, after in self.like_drops[:MOST_LIKE])]
        shown = self.cells.iloc[sorted({*spaced, *unscored, *(self.change or ()), *told})]
        whole = as_detail([self._table("Every checkpoint", self.cells)])
        return [self._table(f"{len(shown)} of {count} checkpoints. {title}".strip(), shown), *whole]

    def describe(self) -> list[Block]:
        # The lead has the first finding's figures, so the checkpoints are the table in view.
        evidence = [
            replace(block, detail=block.detail or block.kind == "table")
            for block in (self.explanation.evidence() if self.explanation else ())
        ]
        if self.criterion and (meaning := Block("text", self.criterion.meaning)) not in evidence:
            evidence = [meaning, *(block for block in evidence if block.text != meaning.text)]
        how, *where = self.explanation.answer() if self.explanation else [Block("lead", "")]
        lead = Block("lead", f"{self.opening} {how.text}".strip())
        return [lead, *where, *self._tables(), *evidence, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        """Their policies are positions in the run."""
        if self.change is None or self.explanation is None:
            return []
        return [
            each._replace(policies=tuple(self.change[side] for side in each.policies))
            for each in self.explanation.repairs()
        ]

    def _draw(self) -> "Figure":
        figure, (axes,) = panels(height=4, title=f"{self.readout} at each checkpoint")
        numbered = self.cells["step"].notna().all()
        x = self.cells["step" if numbered else "position"].to_numpy(float)
        band(axes, x, self.cells, "mean", BLUE, markersize=4)
        for place in np.flatnonzero(self.cells["diverged"])[:1]:
            axes.axvline(x[place], color="black", linestyle=":", label="diverged to NaN")
        if self.change:
            before, after = x[list(self.change)]
            axes.axvspan(before, after, color=ORANGE, alpha=0.15, label="the change explained")
        if self.change or self.cells["diverged"].any():
            legend_below(figure)
        axes.set(xlabel="training step" if numbered else "checkpoint", ylabel=self.readout)
        if not numbered and len(x) <= MOST_SHOWN:
            axes.set_xticks(x, self.cells["checkpoint"], rotation=30, ha="right")
        span_at_least(axes, "y", self.cells["mean"].abs().max())
        return figure

    def figures(self) -> Figures:
        return {"timeline": self._draw} | (self.explanation.figures() if self.explanation else {})


def _tables(
    run: TrainingRun,
    endings: Mapping[int, Endings],
    faults: Mapping[int, InputError],
    trial: Trial,
    criterion: Criterion | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    places, readout = range(len(run.names)), trial.judged_on
    played = {place: own.readouts for place, own in endings.items()}
    steps = np.array(run.steps, dtype=object)
    cells = pd.DataFrame({"position": places, "checkpoint": run.names, "step": steps})
    cells["readout"] = readout
    cells[["mean", "mean_low", "mean_high"]] = [
        mean_with_interval(played[n][readout]) if n in played else (np.nan,) * 3 for n in places
    ]
    cells["diverged"] = [isinstance(faults.get(n), NotFiniteError) for n in places]
    failed = {place: criterion.failed(own) for place, own in endings.items() if criterion}
    cells = cells.join(pd.DataFrame([failure_columns(failed.get(n)) for n in places], dtype=float))
    episodes = [pd.DataFrame({"position": n, "seed": trial.seeds} | played[n]) for n in played]
    return cells, pd.concat(episodes, ignore_index=True)


def _unscored(run: TrainingRun, faults: Mapping[int, InputError]) -> str:
    first, *later = sorted(faults)
    after = f", after {run.label(first - 1)}" if first else ""
    verb = "diverged" if isinstance(faults[first], NotFiniteError) else "cannot be scored"
    said = f"The run {verb} at {run.label(first)}{after}. {faults[first]}"
    if later:
        said += f" There is no score for {listing([run.label(n) for n in later])} either."
    return said


def _no_change(scores: Sequence[np.ndarray], trial: Trial) -> str:
    first, last = amounts(scores[0].mean(), scores[-1].mean())
    claim = f"No checkpoint is measurably worse on {trial.judged_on} than an earlier one"
    if trial.direction() is None:
        claim = f"No two checkpoints measurably differ on {trial.judged_on}"
    return (
        f"{claim}, over {len(trial.seeds):,} seeds: the run goes from {first} to {last}. To "
        f"explain any one change, name its step with {option('at', 'N')}."
    )


def _aftermath(
    result: TimelineResult, run: TrainingRun, scores: Mapping[int, np.ndarray], trial: Trial
) -> TimelineResult:
    """For a change that holds: whether the run recovers, and any others that are about as large."""
    assert result.change is not None
    places, table, direction = list(scores), np.array([*scores.values()]), trial.direction()
    drop = places.index(result.change[0]), places.index(result.change[1])
    if direction and direction * (table[drop[0]] - table[drop[1]]).mean() < 0:
        return result
    (is_back, is_off), said = recovered(table, drop), [result.opening]
    back = places[drop[1] + 1 + int(is_back.argmax())] if is_back.any() else None
    verb = "recover" if direction else "return"
    if back is not None:
        again = ", but is off that level again at its end" if is_off[-1] else ""
        said.append(f"The run {verb}s by {run.label(back)}{again}.")
    elif not is_off.all():
        said.append(f"The run does not clearly {verb} on these {len(trial.seeds):,} seeds.")
    elif len(is_off):
        said.append(f"The run does not {verb} to its earlier level.")
    others = [(places[a], places[b]) for a, b in like_drops(table, drop, direction)]
    if others:
        sizes = {b: abs(float((scores[a] - scores[b]).mean())) for a, b in [*others, result.change]}
        where = [f"{run.label(b)} (by {amounts(sizes[b])[0]})" for _, b in others]
        is_more = NEARLY_AS_LARGE * sizes[others[0][1]] > sizes[result.change[1]]
        much = "as much or more" if is_more else "about as much"
        moves = {1: "drops", -1: "rises", None: "changes"}[direction]
        said.append(f"It {moves} {much} at {listing(where, MOST_LIKE)}.")
    return replace(result, opening=" ".join(said), recovered_at=back, like_drops=others)


def _change(means: pd.Series, fall: float, names: Sequence[str], holds: bool, trial: Trial) -> str:
    """What the first seeds picked, as far as the fresh ones bear it out."""
    word = {1: "drop", -1: "rise", None: "change"}[trial.direction()]
    what, where = f"{word} in {trial.judged_on}", f"from {names[0]} to {names[1]}"
    if not holds:
        return (
            f"No {what} is confirmed: the largest on the first {len(trial.seeds):,} seeds, "
            f"{where}, did not hold on fresh ones."
        )
    signed = np.sign(fall) * means
    whole = (signed.cummax() - signed).max()
    if abs(fall) >= 0.7 * whole:
        return f"The largest real {what} is {where}."
    own, total = amounts(abs(fall), whole)
    return f"The largest real {what} is {where}: {own}, of {total} over several checkpoints."


def timeline(
    checkpoints: PolicySource | Sequence[PolicySource],
    *,
    at: int | None = None,
    order: str = "numbers",
    budget: int | None = None,
    signals: Mapping[str, UserSignal] | None = None,
    failure: FailureSource = None,
    **options: Unpack[TrialOptions],
) -> TimelineResult:
    """Run each checkpoint of a training run, find the largest real drop, and explain it.

    Where it is not known which way the readout is better, that is the largest change either way.
    A checkpoint that diverged to NaN, or breaks the simulator, is named, and the rest are compared.

    Args:
        checkpoints: A training folder, or whatever `evaluate` takes.
        at: A training step. The change up to the first checkpoint from there on is explained in
            place of the largest drop. If the checkpoints have no steps, it is a position.
        order: `numbers` sorts files by the steps in their names, and `given` keeps your order.
        budget: As for `diff`.
        signals: As for `diff`.
        failure: What counts as one, as for `evaluate`.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> timeline(["small-reward", "small-signature-terminal"], seeds=4).change is None
        True
    """
    if options.get("observations") is not None:
        raise InputError(f"A timeline needs {option('env')}: a recording shows no behaviour.")
    run = checkpoints
    if not isinstance(run, TrainingRun):
        run = TrainingRun.of(listed(checkpoints), order)
    faults: dict[int, InputError]
    faults = {n: each for n, each in enumerate(run.policies) if isinstance(each, NotFiniteError)}
    sound = [n for n in range(len(run.policies)) if n not in faults]
    if not sound:
        raise faults[0]
    trial, ready = prepare_agents([run.policies[n] for n in sound], options)
    trial.require_interval()
    check_budget(budget, len(trial.seeds))
    trial, criterion = users_criterion(trial, failure)
    change = None if at is None else run.change_at(at)

    policies, played = dict(zip(sound, ready, strict=True)), {}
    with track("Running checkpoints", len(policies)) as advance:
        for place, policy in policies.items():
            try:
                arm = Arm(policy, name=run.label(place))
                [played[place]] = play([arm], trial, f"Running {policy.info.name}")
            except InputError as error:
                faults[place] = error
            advance(1)
    if not played:
        raise faults[0]
    readout, places = trial.judged_on, list(played)
    scores = {place: own.readouts[readout] for place, own in played.items()}
    criterion = criterion or criterion_for(trial, list(played.values()))
    cells, episodes = _tables(run, played, faults, trial, criterion)
    if at is None and (drop := largest_drop(np.array([*scores.values()]), trial.direction())):
        change = places[drop[0]], places[drop[1]]

    said, explanation, holds = [_unscored(run, faults)] if faults else [], None, False
    if change and not faults.keys() & change:
        before, after = map(run.label, change)
        pair = Pair.of(policies[change[0]], policies[change[1]], (before, after))
        # The seeds that picked the drop would make it look larger than it is.
        fresh = trial.on(islice(seeds_from(max(trial.seeds) + 1, trial.seeds), len(trial.seeds)))
        plan = DiffPlan(budget, signals or {}, one_run=True, criterion=criterion)
        explanation = diff_pair(pair, replace(fresh, readout=readout), plan)
        fall = cells["mean"][change[0]] - cells["mean"][change[1]]
        holds = explanation.call != "no-gap" and fall * np.subtract(*explanation.means) > 0
        asked = f"The change that was asked for is from {before} to {after}."
        said.append(_change(cells["mean"], fall, pair.names, holds, trial) if at is None else asked)
        replays = explanation.replays
    else:
        ends = sorted({places[0], places[-1]})
        both, names = [policies[n] for n in ends], [run.names[n] for n in ends]
        players = each_alone(both, names, trial.seeds, [scores[n] for n in ends])
        replays = typical_replays(trial, players, criterion)
        if change:
            said.append("The change that was asked for cannot be run, since one side has no score.")
        elif len(places) > 1:
            said.append(_no_change([*scores.values()], trial))
    if faults and len(said) > 1 and at is None:
        said[1] = f"Among the other {len(places)}, {said[1][0].lower()}{said[1][1:]}"
    described = describe_run(ready, trial, run.notes, at=at)
    result = TimelineResult(
        described, readout, " ".join(said), cells, episodes, change, explanation, replays, criterion
    )
    return _aftermath(result, run, scores, trial) if holds else result
