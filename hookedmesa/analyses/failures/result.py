"""What `failures` found, and how that is said."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.analyses.common import table_of
from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.failures.warning import Warnings
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, listing, percent, share_with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.ratios import Estimate

Json = Mapping[str, Any]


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
    modes: Sequence[FailureMode] = field(default_factory=list)
    warnings: Warnings | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    pictures: Figures = field(default_factory=dict)
    replays: Sequence[Replayable] = ()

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

    def _ways(self) -> list[Block]:
        blocks = []
        for place, mode in enumerate(self.modes, start=1):
            seeds = f" See {'seeds' if mode.seeds[1:] else 'seed'} {listing(mode.seeds[:3])}."
            blocks.append(Block("text", f"{place}. {mode.sentence}{seeds}"))
            if sign := mode.lead_up:
                said = (
                    f"{place}. On fresh episodes, {percent(sign['in_failures'])} show that sign, "
                    f"against {percent(sign['in_sound'])} of like moments in "
                    f"{sign['compared_with']}."
                )
                if late := mode.avoidable_until:
                    said += f" The other changes averted {percent(late['others'])} in the search."
                blocks.append(Block("text", said, detail=True))
        return blocks

    def _warning(self, own: Warnings) -> Block:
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
        falsely = f"of {own.record.sound} sound episodes, those in which it was ever raised"
        if not own.on_sound:
            falsely = (
                f"too few episodes are sound, so this is of the beginnings of {own.record.sound}, "
                "long before they fail"
            )
        terms = {
            "warned of": f"of {own.record.failures} failures, at least {own.ahead} steps ahead",
            "false alarms": falsely,
        }
        return table_of("Warnings, on fresh episodes", rows, terms)

    def describe(self) -> list[Block]:
        blocks = [Block("lead", self.sentence), *self._ways()]
        if self.warnings is not None:
            blocks.append(self._warning(self.warnings))
        if self.criterion is not None:
            rate = share_with_interval(self.estimate.columns("rate"), "rate")
            blocks.append(Block("note", f"{self.criterion.meaning} The rate is {rate}."))
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To look for an edit that mends it", "repair")] if self.rate else []

    def figures(self) -> Figures:
        return self.pictures
