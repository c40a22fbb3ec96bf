"""Showing failures: lined up on their last step, and as episodes to watch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.modes import Mode, whole_table
from hookedmesa.analyses.failures.monitor import ALARM_ABOVE, Monitor
from hookedmesa.analyses.failures.signs import LeadUp
from hookedmesa.analyses.failures.warning import Warnings
from hookedmesa.analyses.watch.picks import typical, worst
from hookedmesa.analyses.watch.replays import Replays, each_alone, typical_replays
from hookedmesa.envs.channels import spoken
from hookedmesa.policy.step import Step
from hookedmesa.reports.canvas import BLUE, GREEN, GREY, ORANGE, in_percent, legend_below, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DRAWN_FAILURES, SOUND_MOMENTS, FEWEST_STEPS, FEWEST_PANELS = 24, 300, 60, 2
Levels = Mapping[int, Sequence[float]]


def levels_of(mode: Mode, sign: LeadUp | None) -> Levels:
    """The columns that tell of a mode, each with its thresholds."""
    levels: dict[int, list[float]] = {}
    for clause in (*(mode.rule.clauses if mode.rule else ()), *([sign.clause] if sign else ())):
        levels.setdefault(clause.column, []).append(clause.threshold)
    return levels


def plot_lined_up(history: History, mode: Mode, sign: LeadUp | None, title: str) -> "Figure":
    episodes = np.flatnonzero(mode.members)
    lengths, last = history.lengths[episodes], whole_table(history.signals, history.endings.last)
    span = min(max(FEWEST_STEPS, int(1.5 * sign.steps) if sign else 0), int(lengths.max()))
    back = np.arange(-span, 1)
    # Each sound episode is lined up on the step at which one of the failures ends.
    sound = np.flatnonzero(history.sound_lengths > 0)
    like = history.like_moments(np.resize(lengths, SOUND_MOMENTS), sound) if len(sound) else None

    def lines(own: np.ndarray, ends: np.ndarray, column: int) -> np.ndarray:
        steps, length = ends[:, None] + back, history.lengths[own, None]
        rows = history.firsts[own, None] + np.clip(steps, 0, length - 1)
        values = np.where(steps < length, history.table[rows, column], last[own, column, None])
        return np.where(steps < 0, np.nan, values)

    levels, table = dict(levels_of(mode, sign)), history.table
    apart = np.abs(last[episodes].mean(axis=0) - table.mean(axis=0)) / (table.std(axis=0) + 1e-9)
    oddest = np.argsort(-apart[: history.signals.step_column or None]).tolist()
    for column in oddest[: max(0, FEWEST_PANELS - len(levels))]:
        levels.setdefault(column, [])
    kind = "sound episodes" if history.has_sound else "episodes that are not yet failing"
    others_are = f"90% of {kind}"
    figure, all_axes = panels(len(levels), height=2.1, title=title)
    for axes, (column, thresholds) in zip(all_axes, levels.items(), strict=True):
        if like is not None:
            others = lines(*like, column)
            known = np.isfinite(others).any(axis=0)
            band = np.nanquantile(others[:, known], [0.05, 0.95], axis=0)
            axes.fill_between(back[known], *band, color=BLUE, alpha=0.2, lw=0, label=others_are)
        own = lines(episodes, lengths, column)[:DRAWN_FAILURES]
        axes.plot(back, own.T, color=ORANGE, alpha=0.4, linewidth=0.8)
        axes.plot([], [], color=ORANGE, label=f"{len(own)} of these failures")
        for threshold in thresholds:
            axes.axhline(threshold, color="black", linewidth=0.8, linestyle=":", label="threshold")
        if sign is not None and sign.clause.column == column:
            axes.axvline(-sign.steps, color=GREY, linewidth=0.8, label="the first sign, typically")
        axes.set(ylabel=spoken(history.signals.labels[column]), xlim=(-span, 0))
    all_axes[-1].set(xlabel="steps before the end")
    legend_below(figure)
    return figure


def plot_warnings(warnings: Warnings) -> "Figure":
    figure, (axes,) = panels(title="How early each alarm comes, on fresh episodes")
    steps = np.arange(1, max(3 * warnings.ahead, np.quantile(warnings.record.leads, 0.8)))
    records = {BLUE: warnings.record, GREY: warnings.critic, GREEN: warnings.channel}
    for colour, record in records.items():
        if record is not None:
            label = "the monitor" if record is warnings.record else record.reads
            warned = (record.leads >= steps[:, None]).mean(axis=1)
            axes.plot(steps, warned, color=colour, label=label)
    axes.set(xlabel="steps before the end", ylabel="failures warned of by then", ylim=(0, 1.02))
    in_percent(axes.yaxis)
    legend_below(figure)
    return figure


def _risk(monitor: Monitor, step: Step) -> float:
    return float(monitor.risk_at(step)[0])


def replays_of(
    history: History, shown: Sequence[tuple[list[int], str, Levels]], monitor: Monitor | None
) -> list[Replays]:
    """`shown` has the seeds of each way of failing, with its words and its columns."""
    trial, agent, signals = history.trial, history.agent, history.signals
    scores = history.endings.readouts[trial.judged_on]
    alone = each_alone([agent], [agent.info.name], trial.seeds, [scores])
    sound, replays = np.compress(~history.failed, trial.seeds).tolist(), []
    for place, (seeds, words, levels) in enumerate(shown, start=1):
        focus = {signals.labels[column]: own for column, own in levels.items()}
        read = {signals.labels[column]: partial(signals.of_first_row, column) for column in levels}
        if monitor is not None:
            focus["the monitor's risk"] = [ALARM_ABOVE]
            read["the monitor's risk"] = partial(_risk, monitor)
        own, of = trial.on(seeds), "such failures"
        picks = [typical(own, alone, of=of), worst(own, alone, of)]
        picks += [typical(trial.on(sound), alone, "No failure", "sound episodes")] if sound else []
        title, players = f"Failure {place}: {words}", [replace(alone[0], failed=seeds)]
        failure = history.criterion, "fails in this way"
        replays.append(Replays(title, trial, players, picks, {}, focus, read, *failure))
    return replays or typical_replays(trial, alone, history.criterion)
