"""Showing a finding: a picture of where it lies and how it scores, and episodes to watch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from hookedmesa.analyses.diff.candidates import Candidate, Choices, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.confirm import Scored
from hookedmesa.analyses.diff.hybrids import Both
from hookedmesa.analyses.diff.ranking import Guess
from hookedmesa.analyses.diff.result import Finding
from hookedmesa.analyses.diff.signals import Signals
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.selection import by_seed, clearest_seed, each_alone, typical_seed
from hookedmesa.envs.observed import picture_in
from hookedmesa.policy.step import Step
from hookedmesa.reports.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    bars,
    in_percent,
    legend_below,
    on_one_scale,
    panels,
    sheet,
    span_at_least,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DRAWN_STATES, DRAWN_SEEDS, DRAWN_FRAMES = 3000, 5, 6


def best_seeds(scored: Scored) -> Int[np.ndarray, " seed"]:
    """Places among the scored seeds, starting with that on which both directions show most."""
    effects = scored.effects
    if isinstance(scored.candidate, Inputs):
        difference = effects[0] - effects[1]
        return np.argsort(-difference * np.sign(difference.mean()), kind="stable")
    return np.argsort(-np.minimum(effects.min(axis=0), scored.gaps), kind="stable")


def _legend(axes: "Axes") -> None:
    """Just above the panel, where it hides nothing."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0.2)


@dataclass(frozen=True)
class Plots:
    """
    Attributes:
        columns: Signals to spread the states over, the most telling first.
        searched: Each candidate's two directions on the search's seeds.
    """

    words: Wording
    columns: Sequence[int]
    searched: Mapping[Candidate, Guess]

    def states(self, axes: "Axes", candidate: Rule | Choices, marking: str = "handed over") -> None:
        visits, time = self.words.visits, self.words.visits.signals.step_column
        own = sorted(candidate.columns) if isinstance(candidate, Rule) else []
        x, y = [*dict.fromkeys([*own, *self.columns, time]), time][:2]
        drawn = np.random.default_rng(0).permutation(len(visits.table))[:DRAWN_STATES]
        points, colours = visits.table[drawn], np.array([BLUE, ORANGE])[visits.drivers[drawn]]
        axes.scatter(points[:, x], points[:, y], 7, colours, alpha=0.45, linewidths=0)
        for name, colour in ((self.words.better, BLUE), (self.words.worse, ORANGE)):
            axes.scatter([], [], 12, colour, label=f"visited by {name}")
        for column, name_axis in ((x, axes.set_xlabel), (y, axes.set_ylabel)):
            label, finite = visits.signals.labels[column], np.isfinite(points[:, column]).all()
            name_axis(label if finite else f"{label}\n(NaN and infinite readings are not drawn)")
        if isinstance(candidate, Choices):
            better, worse = visits.actions[:, drawn, 0]
            marked = points[(better == candidate.better) & (worse == candidate.worse)]
            axes.scatter(marked[:, x], marked[:, y], 9, "black", marker="x", lw=0.5, label=marking)
        else:
            limits = {y: list(axes.get_ylim()), x: list(axes.get_xlim())}
            axes.set(xlim=tuple(limits[x]), ylim=tuple(limits[y]))
            for column, below, threshold in candidate.clauses:
                limits[column][below] = threshold
            low, high = limits[y]
            axes.fill_between(limits[x], low, high, color=GREEN, alpha=0.18, label=marking)
        _legend(axes)

    def _rivals(self, axes: "Axes", candidate: Candidate) -> None:
        alike = [each for each in self.searched if type(each) is type(candidate)]
        alike = [candidate, *(each for each in alike if each != candidate)][:6]
        values, places = np.array([self.searched[each] for each in alike]), np.arange(len(alike))
        is_input = isinstance(candidate, Inputs)
        names = (self.words.better, self.words.worse) if is_input else ("rescue", "break")
        for side, colour in enumerate((BLUE, ORANGE)):
            label = f"loss of {names[side]}" if is_input else names[side]
            axes.barh(places + 0.4 * side - 0.2, values[:, side], 0.4, color=colour, label=label)
        axes.set_yticks(places, [self.words.phrase(each).condition for each in alike])
        axes.invert_yaxis()
        axes.set(xlabel="share of the gap, on a few of the search's seeds")
        in_percent(axes.xaxis)
        _legend(axes)

    def _scores(self, axes: "Axes", finding: Finding) -> None:
        labels = {"better_loss": self.words.better, "worse_loss": self.words.worse}
        labels |= {"difference": "difference", "rescue": "rescue", "control_rescue": "at random"}
        labels |= {"break": "break", "control_break": "at random"}
        shown = [name for name in labels if name in finding.scores]
        rows = pd.DataFrame([finding.scores[name].columns("score") for name in shown])
        drawn = rows.replace([np.inf, -np.inf], np.nan)
        bars(axes, [labels[name] for name in shown], drawn, "score")
        for name, bar in zip(shown, axes.patches, strict=True):
            bar.set_color(GREY if "control" in name else GREEN)
        is_input = finding.kind == "input"
        for level in (0,) if is_input else (0, 1):
            axes.axvline(level, color=GREY, linewidth=0.6)
        for place in np.flatnonzero(~np.isfinite(rows["score_high"] - rows["score_low"])).tolist():
            axes.axhline(place, color="black", linewidth=1, linestyle=":")
        if is_input:
            change = "rise" if self.words.direction == -1 else "fall"
            axes.set(xlabel=f"{change} in {self.words.readout}")
        else:
            axes.set(xlabel="gap closed (rescue) or opened (break)")
            in_percent(axes.xaxis)

    def _seeds(self, axes: "Axes", scored: Scored) -> None:
        best, names = best_seeds(scored)[:DRAWN_SEEDS], (self.words.better, self.words.worse)
        is_input, places = isinstance(scored.candidate, Inputs), range(len(best))
        mixed = [f"{name}, scrambled" for name in names] if is_input else ["rescue", "break"]
        sign = self.words.direction or 1
        styles: list[tuple[Both, Sequence[str], dict[str, Any]]] = [
            (scored.outcome.baseline, names, {"s": 70, "alpha": 0.35}),
            (scored.runs.scores, mixed, {"s": 25, "marker": "x"}),
        ]
        for scores, labels, style in styles:
            for side, colour in enumerate((BLUE, ORANGE)):
                axes.scatter(
                    sign * scores[side, best], places, c=colour, label=f" {labels[side]}", **style
                )
        axes.set_yticks(places, [f"seed {scored.seeds[index]}" for index in best])
        axes.invert_yaxis()
        axes.set(xlabel=f"{self.words.readout}, on the seeds that show it best")
        axes.margins(y=0.12)
        _legend(axes)

    def finding(self, finding: Finding, scored: Scored) -> "Figure":
        figure = sheet(7.6)
        # Each has a part of its own, so that long labels on one do not squeeze the others.
        parts = figure.subfigures(3, squeeze=False, height_ratios=(3.5, 1.6, 2.3))[:, 0]
        where, scores, best = (part.subplots() for part in parts)
        if isinstance(scored.candidate, Rule | Choices):
            self.states(where, scored.candidate)
        else:
            self._rivals(where, scored.candidate)
        self._scores(scores, finding)
        self._seeds(best, scored)
        status = "confirmed" if finding.confirmed else "not confirmed"
        deed = "Scrambled" if finding.kind == "input" else "Handed over"
        figure.suptitle(f"{deed}: {finding.condition} ({status} on {finding.seeds} seeds)")
        return figure

    def frames(self, rule: Rule) -> "Figure":
        """Images from inside a region, above images from outside it."""
        figure = sheet(3)
        inside = rule.holds(self.words.visits.table)
        frames = on_one_scale([*self._images(inside), *self._images(~inside)])
        parts = figure.subfigures(2, squeeze=False)[:, 0]
        for part, title in zip(parts, ("inside", "outside"), strict=True):
            part.suptitle(f"{title}: {self.words.phrase(rule).condition}")
            for axes in part.subplots(1, DRAWN_FRAMES):
                axes.imshow(frames.pop(0), "gray", vmin=0, vmax=1)
                axes.set(xticks=[], yticks=[])
                axes.spines[:].set_visible(True)
        return figure

    def _images(self, chosen: Bool[np.ndarray, " row"]) -> list[Shaped[np.ndarray, "..."]]:
        places = [(step, row) for step in self.words.visits.steps for row in range(len(step.rows))]
        frames = []
        for index in np.random.default_rng(0).choice(np.flatnonzero(chosen), DRAWN_FRAMES):
            step, row = places[index]
            frames.append(picture_in(step.obs, row).astype(float))
        return frames

    def disagreement(self, rule: Rule) -> "Figure":
        title = f"The actions disagree {self.words.phrase(rule).place}"
        figure, (axes,) = panels(height=4.2, title=title)
        self.states(axes, rule, "where they disagree")
        return figure

    def gap(self, readouts: Both) -> "Figure":
        figure, (axes,) = panels(width=4.8, height=4.4)
        ends = [np.min(readouts), np.max(readouts)]
        axes.plot(ends, ends, color=GREY, linewidth=0.6, label="where the two are equal")
        axes.scatter(readouts[0], readouts[1], 12, BLUE, alpha=0.6, linewidths=0)
        axes.set(xlabel=self.words.better, ylabel=self.words.worse)
        axes.set(title=f"{self.words.readout} on each of {readouts.shape[1]:,} seeds")
        legend_below(figure)
        for which in ("x", "y"):
            span_at_least(axes, which, np.abs(ends).max())
        return figure


def _with_means(why: str, compared: Comparison) -> str:
    return (
        f"{why} Each player's mean is over scored seeds alone, and those in the answer are over "
        f"{len(compared.gaps):,} seeds, which include the search's {len(compared.searched)}."
    )


def both_alone(compared: Comparison) -> Replays:
    hybrids, baselines = compared.hybrids, compared.baselines
    order, names = (compared.better, 1 - compared.better), compared.names
    scores = [baselines.readouts[side][hybrids.trial.judged_on] for side in order]
    players = each_alone(hybrids.sides, names, baselines.seeds, scores)
    seed, why = typical_seed(hybrids.trial, players)
    if compared.is_real:
        gaps = hybrids.sign * (scores[0] - scores[1])
        seed, why = clearest_seed(hybrids.trial, players, gaps, "the gap is widest")
    return Replays(" vs ".join(names), hybrids.trial, players, seed, _with_means(why, compared))


def _signal(signals: Signals, column: int, step: Step) -> float:
    return float(signals.table(step, [column])[0, column])


def _focused(replays: Replays, candidate: Candidate, signals: Signals) -> Replays:
    """With the traces that the candidate is about."""
    columns: dict[int, list[float]] = {}
    match candidate:
        case Parts(chosen):
            return replace(replays, focus={f"action {part}": [] for part in chosen})
        case Choices():
            return replace(replays, focus={"action": []})
        case Inputs():
            columns = {column: [] for column in candidate.columns[:4]}
        case Rule():
            for column, _, threshold in candidate.clauses:
                columns.setdefault(column, []).append(threshold)
            columns.pop(signals.step_column, None)
    labels = signals.labels
    return replace(
        replays,
        focus={labels[column]: levels for column, levels in columns.items()},
        cues={labels[column]: partial(_signal, signals, column) for column in columns},
    )


def _changed(compared: Comparison, scored: Scored) -> list[ShownAgent]:
    """The rescue; or, for an input, each policy with that input scrambled."""
    hybrids, words, candidate = compared.hybrids, Wording.of(compared), scored.candidate
    phrase = words.phrase(candidate)
    scores = [by_seed(scored.seeds, hybrids.sign * own) for own in scored.runs.scores]
    doubt = "" if scored.confirmed else " This finding is not confirmed."
    if isinstance(candidate, Inputs):
        role = f"It is shown {phrase.condition} from random other states.{doubt}"
        names = [f"{name}, scrambled" for name in compared.names]
        return [
            ShownAgent(hybrids.agent(candidate, n, names[n]), role, scores[n], n) for n in (0, 1)
        ]
    role = f"{words.worse} plays, and hands over to {words.better} {phrase.place}."
    if isinstance(candidate, Parts):
        role = f"{words.worse} plays, and {words.better} sets {phrase.condition} at every step."
    if isinstance(candidate, Layers):
        role = f"{words.worse}, with {phrase.condition} from {words.better} at every step."
    role = f"The rescue: {role}{doubt}"
    return [ShownAgent(hybrids.agent(candidate, 0, "hybrid"), role, scores[0], 1, marks=True)]


def with_finding(compared: Comparison, scored: Scored) -> Replays:
    """Where nothing is confirmed, the seed is not picked to flatter the finding."""
    replays, effects = both_alone(compared), scored.effects
    players = [*replays.players, *_changed(compared, scored)]
    clarity, shows = scored.gaps, "the gap is widest"
    if scored.confirmed and isinstance(scored.candidate, Inputs):
        apart = effects[0] - effects[1]
        clarity, shows = apart * np.sign(apart.mean()), "their losses from scrambling differ most"
    elif scored.confirmed:
        clarity, shows = np.minimum(effects[0], scored.gaps), "the hybrid closes the widest gap"
    seed, why = clearest_seed(replays.trial, players, clarity, shows)
    replays = replace(replays, players=players, seed=seed, why=_with_means(why, compared))
    return _focused(replays, scored.candidate, compared.hybrids.visits.signals)
