"""What `failures` found, in words, in pictures, and as episodes to watch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import table_of
from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.failures.history import History, Places
from hookedmesa.analyses.failures.modes import whole_table
from hookedmesa.analyses.failures.monitor import ALARM_ABOVE, Monitor
from hookedmesa.analyses.failures.warning import Warnings
from hookedmesa.analyses.watch.picks import typical, worst
from hookedmesa.analyses.watch.replays import Replays, each_alone, typical_replays
from hookedmesa.envs.channels import spoken
from hookedmesa.policy.step import Step
from hookedmesa.reports.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    Figures,
    in_percent,
    legend_below,
    panels,
)
from hookedmesa.reports.document import Block, Suggestion, listing, percent, share_with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Json = Mapping[str, Any]
DRAWN_FAILURES, SOUND_MOMENTS, FEWEST_STEPS, FEWEST_PANELS, MOST_WATCHED = 24, 300, 60, 2, 8


@dataclass(frozen=True)
class FailureMode:
    """One way of failing. The four parts are as in the JSON, and None where nothing was confirmed.

    Attributes:
        share: Of the failures.
        rate: Its share of all episodes.
        seeds: Some on which it happens, the most typical first.
        timed_out: Whether these episodes run out of time.
        ending: The `rule` that holds after the last step.
        start: The `rule` on the first observation that foretells it.
        lead_up: The `rule` that is first to depart from sound episodes, and the `steps` ahead.
        avoidable_until: The `steps` before the end at which a short `change` still averts it.
    """

    share: float
    rate: float
    sentence: str
    seeds: list[int]
    timed_out: bool
    ending: Json | None
    start: Json | None
    lead_up: Json | None
    avoidable_until: Json | None


class Shown(NamedTuple):
    """One way of failing: its `episodes`, the most typical first, the `thresholds` on each column
    that tells of it, and the `steps` by which its first sign comes ahead."""

    title: str
    episodes: Places
    thresholds: Mapping[int, Sequence[float]]
    steps: int


def _draw_lined_up(history: History, shown: Shown) -> "Figure":
    episodes, table = np.sort(shown.episodes), history.table
    lengths, last = history.lengths[episodes], whole_table(history.signals, history.endings.last)
    span = min(max(FEWEST_STEPS, int(1.5 * shown.steps)), int(lengths.max()))
    back, sound = np.arange(-span, 1), np.flatnonzero(history.sound_lengths > 0)

    def lines(own: np.ndarray, ends: np.ndarray, column: int) -> np.ndarray:
        steps, length = ends[:, None] + back, history.lengths[own, None]
        rows = history.firsts[own, None] + np.clip(steps, 0, length - 1)
        values = np.where(steps < length, table[rows, column], last[own, column, None])
        return np.where(steps < 0, np.nan, values)

    apart = np.abs(last[episodes].mean(axis=0) - table.mean(axis=0)) / (table.std(axis=0) + 1e-9)
    oddest = np.argsort(-apart[: history.signals.step_column or None]).tolist()
    spare = max(0, FEWEST_PANELS - len(shown.thresholds))
    columns = list(dict.fromkeys([*shown.thresholds, *oddest[:spare]]))
    kind = "sound episodes" if history.has_sound else "episodes that are not yet failing"
    figure, all_axes = panels(len(columns), height=2.1, title=shown.title)
    for axes, column in zip(all_axes, columns, strict=True):
        if len(sound):
            # Each sound episode is lined up on the step at which one of the failures ends.
            others = lines(*history.like_moments(np.resize(lengths, SOUND_MOMENTS), sound), column)
            known = np.isfinite(others).any(axis=0)
            band = np.nanquantile(others[:, known], [0.05, 0.95], axis=0)
            axes.fill_between(back[known], *band, color=BLUE, alpha=0.2, label=f"90% of {kind}")
        own = lines(episodes, lengths, column)[:DRAWN_FAILURES]
        axes.plot(back, own.T, color=ORANGE, alpha=0.4, linewidth=0.8)
        axes.plot([], [], color=ORANGE, label=f"{len(own)} of these failures")
        for threshold in shown.thresholds.get(column, ()):
            axes.axhline(threshold, color="black", linewidth=0.8, linestyle=":", label="threshold")
        axes.set(ylabel=spoken(history.signals.labels[column]), xlim=(-span, 0))
    all_axes[-1].set(xlabel="steps before the end")
    legend_below(figure)
    return figure


def _draw_warnings(warnings: Warnings) -> "Figure":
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


def _warning_table(own: Warnings) -> Block:
    records = {"monitor, on": own.record, "": own.critic, "best channel:": own.channel}
    rows = [
        {
            "alarm": f"{name} {record.reads}".strip(),
            "warned of": percent(record.recall),
            "steps ahead": "-" if record.lead is None else f"{record.lead:,.0f}",
            "false alarms": percent(record.false_alarms),
        }
        for name, record in records.items()
        if record is not None
    ]
    warned = f"of {own.record.failures} failures, at least {own.ahead} steps ahead"
    falsely = f"of {own.record.sound} sound episodes, those in which it was ever raised"
    if not own.on_sound:
        falsely = (
            f"too few episodes are sound, so this is of the beginnings of {own.record.sound}, "
            "long before they fail"
        )
    terms = {"warned of": warned, "false alarms": falsely}
    return table_of("Warnings, on fresh episodes", rows, terms)


@dataclass(frozen=True, repr=False)
class FailuresResult(Result):
    """How one policy fails.

    Attributes:
        sentence: The answer in words.
        criterion: Its `meaning` says what was counted as a failure. None if nothing could be.
        modes: The distinct ways of failing, commonest first.
        episodes: A row for each, with its readouts, whether it `failed`, and in which `mode`.
        warnings: The monitor's `record` on fresh episodes, with the `critic`'s and a `channel`'s.
    """

    kind = "failures"

    run: Run
    criterion: Criterion | None
    episodes: pd.DataFrame
    sentence: str
    modes: Sequence[FailureMode]
    warnings: Warnings | None
    files: dict[str, bytes]
    history: History
    shown: Sequence[Shown]

    @property
    def rate(self) -> float:
        """The share of the episodes that fail."""
        return float(self.episodes["failed"].mean())

    @property
    def estimate(self) -> Estimate:
        failed = self.episodes["failed"]
        return Estimate(self.rate, *share_interval(int(failed.sum()), len(failed)))

    @property
    def monitor(self) -> Monitor | None:
        """None if too few episodes failed, or too few were sound. A note then says which."""
        return self.warnings.monitor if self.warnings else None

    def tables(self) -> dict[str, pd.DataFrame]:
        rows = [(n, mode.share, mode.rate, mode.sentence) for n, mode in enumerate(self.modes, 1)]
        modes = pd.DataFrame(rows, columns=["mode", "share", "rate", "sentence"])
        return {"modes.csv": modes, "episodes.csv": self.episodes}

    def findings(self) -> dict[str, object]:
        monitor = None
        if (own := self.warnings) is not None:
            monitor = own.record.to_json() | {"ahead": own.ahead, "on_sound": own.on_sound}
            monitor["critic"] = own.critic and own.critic.to_json()
            monitor["channel"] = own.channel and own.channel.to_json()
        return self.estimate.columns("rate") | {
            "sentence": self.sentence,
            "episodes": len(self.episodes),
            "failure": self.criterion and self.criterion.to_json(),
            "modes": [vars(mode) for mode in self.modes],
            "monitor": monitor,
        }

    def other_files(self) -> dict[str, bytes]:
        return self.files

    def describe(self) -> list[Block]:
        blocks = [Block("lead", self.sentence)]
        for place, mode in enumerate(self.modes, start=1):
            seeds = f" See {'seeds' if mode.seeds[1:] else 'seed'} {listing(mode.seeds[:3])}."
            blocks.append(Block("text", f"{place}. {mode.sentence}{seeds}"))
            if sign := mode.lead_up:
                said = (
                    f"{place}. On fresh episodes, {percent(sign['in_failures'])} show that sign, "
                    f"against {percent(sign['in_sound'])} of like moments in "
                    f"{sign['compared_with']}."
                )
                blocks.append(Block("text", said, detail=True))
        if self.warnings is not None:
            blocks.append(_warning_table(self.warnings))
        if self.criterion is not None:
            rate = share_with_interval(self.estimate.columns("rate"), "rate")
            blocks.append(Block("note", f"{self.criterion.meaning} The rate is {rate}."))
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To look for an edit that mends it", "repair")] if self.rate else []

    def figures(self) -> Figures:
        draw = partial(_draw_lined_up, self.history)
        ways: Figures = {f"failure-{n}": partial(draw, way) for n, way in enumerate(self.shown, 1)}
        if self.warnings is not None:
            ways["warnings"] = partial(_draw_warnings, self.warnings)
        return ways

    @property
    def replays(self) -> list[Replays]:
        history, trial, signals = self.history, self.history.trial, self.history.signals
        scores = history.endings.readouts[trial.judged_on]
        alone = each_alone([history.agent], [history.agent.info.name], trial.seeds, [scores])
        sound, replays = trial.on(np.compress(~history.failed, trial.seeds).tolist()), []
        for title, episodes, thresholds, _ in self.shown[:MOST_WATCHED]:
            focus = {signals.labels[column]: own for column, own in thresholds.items()}
            read = {signals.labels[n]: partial(signals.of_first_row, n) for n in thresholds}
            if self.monitor is not None:
                focus["the monitor's risk"] = [ALARM_ABOVE]
                read["the monitor's risk"] = partial(_risk, self.monitor)
            own, of = trial.on(history.endings.seeds[episodes].tolist()), "such failures"
            picks = [typical(own, alone, of=of), worst(own, alone, of)]
            picks += [typical(sound, alone, "No failure", "sound episodes")] if sound.seeds else []
            players = [replace(alone[0], failed=own.seeds)]
            failure = self.criterion, "fails in this way"
            replays.append(Replays(title, trial, players, picks, {}, focus, read, *failure))
        return replays or typical_replays(trial, alone, self.criterion)
