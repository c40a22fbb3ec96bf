"""Showing a finding: a picture of where it lies and how it scores, and episodes to watch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import pictures_of
from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.confirm import Scored
from hookedmesa.analyses.diff.hybrids import Both, Candidate, Choices, Inputs, Layers, Parts
from hookedmesa.analyses.diff.result import Finding
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.rules import Rule
from hookedmesa.analyses.signals import Signals
from hookedmesa.analyses.watch.picks import clearest, typical, usual_picks, worst
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import Replays, both_ways, by_seed, each_alone
from hookedmesa.envs.observed import picture_in
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.reports.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Figures,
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

DRAWN_STATES, DRAWN_FRAMES = 3000, 6
SIDES = (BLUE, ORANGE)


def _states(
    axes: "Axes", words: Wording, columns: Sequence[int], candidate: Rule | Choices, marking: str
) -> None:
    """Spread over the candidate's own signals, and then over the first of `columns`."""
    visits, time = words.visits, words.visits.signals.step_column
    own = sorted(candidate.columns) if isinstance(candidate, Rule) else []
    x, y = [*dict.fromkeys([*own, *columns, time]), time][:2]
    drawn = np.random.default_rng(0).permutation(len(visits.table))[:DRAWN_STATES]
    points, colours = visits.table[drawn], np.array(SIDES)[visits.drivers[drawn]]
    axes.scatter(points[:, x], points[:, y], 7, colours, alpha=0.45, linewidths=0)
    for name, colour in ((words.better, BLUE), (words.worse, ORANGE)):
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
    legend_below(axes.figure)


def _scores(axes: "Axes", words: Wording, finding: Finding) -> None:
    if finding.kind == "input":
        labels = {
            "better_loss": words.better,
            "worse_loss": words.worse,
            "difference": "difference",
        }
        axes.set(xlabel=f"{'rise' if words.direction == -1 else 'fall'} in {words.readout}")
    else:
        labels = {"rescue": "rescue", "control_rescue": "at random"}
        labels |= {"break": "break", "control_break": "at random"}
        axes.set(xlabel="gap closed (rescue) or opened (break)")
        axes.axvline(1, color=GREY, linewidth=0.6)
        in_percent(axes.xaxis)
    rows = pd.DataFrame([finding.scores[name].columns("score") for name in labels])
    bars(axes, labels.values(), rows, "score")
    axes.axvline(0, color=GREY, linewidth=0.6)
    for place, (name, bar) in enumerate(zip(labels, axes.patches, strict=True)):
        bar.set_color(GREY if "control" in name else GREEN)
        if not np.isfinite(finding.scores[name]).all():
            axes.axhline(place, color="black", linewidth=1, linestyle=":")


def plot_finding(
    words: Wording, columns: Sequence[int], found: Finding, scored: Scored
) -> "Figure":
    heights = (3.7, 1.6) if isinstance(scored.candidate, Rule | Choices) else (1.8,)
    figure = sheet(sum(heights) + 0.2)
    # Each has a part of its own, so that long labels on one do not squeeze the others.
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    *where, scores = (part.subplots() for part in parts)
    if isinstance(scored.candidate, Rule | Choices):
        _states(where[0], words, columns, scored.candidate, "handed over")
    _scores(scores, words, found)
    status = "confirmed" if found.confirmed else "not confirmed"
    deed = "Scrambled" if found.kind == "input" else "Handed over"
    figure.suptitle(f"{deed}: {found.condition} ({status} on {found.seeds} seeds)")
    return figure


def plot_paths(compared: Comparison, scored: Scored, rescue: Intervened) -> Figures:
    """Where the environment can draw its episodes, those on which both directions show most."""
    named = zip(compared.hybrids.sides, compared.names, strict=True)
    agents = [*(Intervened(side, [], name) for side, name in named), rescue]
    order = np.argsort(-np.minimum(scored.effects.min(axis=0), scored.gaps), kind="stable")
    return pictures_of(agents, compared.hybrids.trial.on(scored.seeds[n] for n in order))


def plot_frames(words: Wording, rule: Rule) -> "Figure":
    """Images from inside a region, above images from outside it."""
    rows = [(step.obs, row) for step in words.visits.steps for row in range(len(step.rows))]
    inside, random = rule.holds(words.visits.table), np.random.default_rng(0)
    drawn = [random.choice(np.flatnonzero(side), DRAWN_FRAMES) for side in (inside, ~inside)]
    frames = on_one_scale([picture_in(*rows[index]).astype(float) for index in np.ravel(drawn)])
    figure = sheet(3)
    parts = figure.subfigures(2, squeeze=False)[:, 0]
    for part, title in zip(parts, ("inside", "outside"), strict=True):
        part.suptitle(f"{title}: {words.phrase(rule).condition}")
        for axes in part.subplots(1, DRAWN_FRAMES):
            axes.imshow(frames.pop(0), "gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
    return figure


def plot_disagreement(words: Wording, columns: Sequence[int], rule: Rule) -> "Figure":
    figure, (axes,) = panels(height=4.2, title=f"The actions disagree {words.phrase(rule).place}")
    _states(axes, words, columns, rule, "where they disagree")
    return figure


def plot_gap(words: Wording, readouts: Both) -> "Figure":
    figure, (axes,) = panels(width=4.8, height=4.4)
    ends = [np.min(readouts), np.max(readouts)]
    axes.plot(ends, ends, color=GREY, linewidth=0.6, label="where the two are equal")
    axes.scatter(readouts[0], readouts[1], 12, BLUE, alpha=0.6, linewidths=0)
    axes.set(xlabel=words.better, ylabel=words.worse)
    axes.set(title=f"{words.readout} on each of {readouts.shape[1]:,} seeds")
    legend_below(figure)
    for which in ("x", "y"):
        span_at_least(axes, which, np.abs(ends).max())
    return figure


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
    focus = {signals.labels[column]: levels for column, levels in columns.items()}
    read = {signals.labels[column]: partial(signals.of_first_row, column) for column in columns}
    return replace(replays, focus=focus, signals=read)


def _of_finding(compared: Comparison, pair: list[ShownAgent], scored: Scored) -> list[Replays]:
    """The rescue and the break; or, for an input, each policy with that input scrambled."""
    hybrids, names, candidate = compared.hybrids, compared.names, scored.candidate
    phrase, trial = Wording.of(compared).phrase(candidate), hybrids.trial.on(scored.seeds)
    scores = [by_seed(scored.seeds, hybrids.sign * own) for own in scored.runs.scores]
    title = phrase.condition + ("" if scored.confirmed else " (not confirmed)")
    mixes = []
    for side, way in enumerate(("rescue", "break")):
        donor, driver = names[side], names[1 - side]
        role = {
            Inputs: f"It is shown {phrase.condition} from random other states.",
            Parts: f"{driver} plays, and {donor} sets {phrase.condition} at every step.",
            Layers: f"{driver}, with {phrase.condition} from {donor} at every step.",
        }.get(type(candidate), f"{driver} plays, and hands over to {donor} {phrase.place}.")
        if isinstance(candidate, Inputs):
            agent = hybrids.agent(candidate, side, f"{donor}, scrambled")
            mixes.append(ShownAgent(agent, role, scores[side], side))
        else:
            agent = hybrids.agent(candidate, side, way)
            mixes.append(ShownAgent(agent, role, scores[side], 1 - side, marks=True))
    if not isinstance(candidate, Inputs):
        return list(both_ways(title, trial, pair, mixes))
    clear = clearest(trial, scored.claims()[0], "their losses from scrambling differ most")
    picks = [clear, typical(trial, pair), worst(trial, pair)]
    return [Replays(f"Scrambled: {title}", trial, [*pair, *mixes], picks)]


def replays_of(
    compared: Comparison, ranked: Sequence[Scored], criterion: Criterion | None
) -> list[Replays]:
    """Each confirmed finding. Without one, the two policies come before the best candidate, so
    that the page opens on nothing that flatters it."""
    hybrids, alone = compared.hybrids, compared.alone(compared.seeds)
    pair = each_alone(hybrids.sides, compared.names, compared.seeds, [*hybrids.sign * alone])
    confirmed, found = [each for each in ranked if each.confirmed], []
    if not confirmed:
        trial = hybrids.trial.on(compared.seeds)
        picks = usual_picks(trial, pair)[:: -1 if compared.is_real else 1]
        found.append(Replays(" vs ".join(compared.names), trial, pair, picks))
    for scored in confirmed or ranked[:1]:
        own = _of_finding(compared, pair, scored)
        found += [_focused(each, scored.candidate, hybrids.visits.signals) for each in own]
    remark = (
        f"The means in the answer are over {len(compared.gaps):,} seeds, which include the "
        f"search's {len(compared.searched)}."
    )
    return [replace(each, criterion=criterion, remark=remark) for each in found]
