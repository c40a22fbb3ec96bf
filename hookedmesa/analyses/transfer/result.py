"""What `diff` found between two environments, in words, JSON and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.common import is_named_after_its_task, table_of
from hookedmesa.files import POLICY_FILE
from hookedmesa.interventions.intervention import Agent
from hookedmesa.reports.canvas import BLUE, GREEN, ORANGE, Figures, bars, legend_below, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    share_with_interval,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.ratios import Estimate, Sample, mean_estimate, ratio_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The level of each of two looks at the gap. Less than a part of it is too little to blame.
GAP_LEVEL, LEAST_PART = 0.01, 0.15
PUT_RIGHT = "second place, put right"
# By channel, and then by place.
Traces = Mapping[str, Mapping[str, Float[np.ndarray, " _step"]]]
_SHARES = {
    "rescue": "the share of the gap that undoing it in the second place closes, once any "
    "other difference is undone",
    "break": "the share that making it in the first place brings about",
    "control": "the rescue by the same undoing, on other channels or actions",
}


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        words: They follow "In the second place,".
        keys: Such as its `channels`, for JSON.
        shares: Of the gap, by direction. A description has none.
        helps: Whether the second place is the better one for it.
    """

    kind: str
    words: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    confirmed: bool = False
    shares: Mapping[str, Estimate] = field(default_factory=dict)
    helps: bool = False

    @property
    def channels(self) -> Sequence[int]:
        return list(self.keys.get("channels", ()))

    def share_words(self, name: str) -> str:
        if (share := self.shares.get(name)) is None:
            return ""
        return "far below 0" if share.high < -10 else share_with_interval(share.columns(name), name)

    @property
    def sentence(self) -> str:
        told = f"In the second place, {self.words}."
        if not self.shares:
            return f"{told} This is a description: it was not undone, so its part is not measured."
        rescue, loss = self.share_words("rescue"), self.share_words("break")
        if self.kind == "reward":
            return f"{told} That is {rescue} of the gap."
        undoing, making = ("loses", "gains") if self.helps else ("brings back", "loses")
        if rescue:
            told += f" Undoing that {undoing} {rescue} of the gap"
            told += f", and making it in the first {making} {loss}" if loss else ""
        else:
            told += f" That cannot be undone, and making it in the first {making} {loss} of the gap"
        return f"{told}." if self.confirmed else f"{told}, which does not confirm it."

    def to_json(self) -> dict[str, object]:
        found = {"kind": self.kind, "sentence": self.sentence, "confirmed": self.confirmed}
        for name in _SHARES:
            found |= self.shares.get(name, Estimate(np.nan, np.nan, np.nan)).columns(name)
        return found | dict(self.keys)


@dataclass(frozen=True, repr=False)
class TransferResult(Result):
    """One policy in two environments.

    Attributes:
        call: `no-gap`, `localized`, `partial`, or `spread` if no finding is confirmed.
        found: What the gap is laid to, the confirmed ones first.
        others: Differences that the gap does not need.
        scores: The readout on each of `seeds`: in each place, and in the second with `policy`.
        policy: The one that undoes what can be undone, if that is confirmed to help.
        is_converted: Whether the second place's returns are given in the first's pay.
    """

    kind = "diff"
    run: Run
    call: str
    readout: str
    gap: Estimate
    found: Sequence[Finding]
    others: Sequence[Finding]
    seeds: Sequence[int]
    scores: Mapping[str, Sample]
    traces: Traces
    policy: Agent | None
    content: bytes | None
    is_converted: bool = False

    @property
    def recovered(self) -> Estimate | None:
        """The share of the gap that `policy` brings back."""
        first, second, *mended = self.scores.values()
        return ratio_estimate(mended[0] - second, first - second) if mended else None

    @property
    def sentence(self) -> str:
        """The answer in words."""
        (first, second, *_), name = self.scores.values(), self.run.policies[0].name
        a, b = amounts(float(first.mean()), float(second.mean()))
        told = "The policy" if is_named_after_its_task(name, self.run) else name
        told += f" has a mean {self.readout} of {a} in the first place and {b} in the second"
        told += ", once converted to the first's pay" if self.is_converted else ""
        if self.call == "no-gap":
            gap = mean_estimate(first - second, GAP_LEVEL)
            is_small = max(-gap.low, gap.high) <= LEAST_PART * abs(first.mean())
            size = f"{with_interval(gap.columns('gap'), 'gap')} at {1 - GAP_LEVEL:.0%}"
            none = "no gap to speak of" if is_small else "no clear gap"
            return f"{told}: {none} ({size}, on {len(first)} seeds)."
        proofs = [each for each in self.found if each.confirmed]
        parts = [f"{told}.", *(each.sentence for each in proofs or self.found[:1])]
        if self.recovered and (proofs[1:] or self.call == "partial"):
            share = share_with_interval(self.recovered.columns("share"), "share")
            parts.append(f"The policy that is given back recovers {share}.")
        if not self.found:
            parts.append("Probes of the first steps show no difference that accounts for the gap.")
        return " ".join(parts)

    def tables(self) -> dict[str, pd.DataFrame]:
        columns = list(Finding("", "").to_json())
        findings = pd.DataFrame([each.to_json() for each in self.found], columns=columns)
        episodes = pd.DataFrame({"seed": self.seeds, **self.scores})
        return {"findings.csv": findings, "episodes.csv": episodes}

    def findings(self) -> dict[str, object]:
        return {
            "call": self.call,
            "sentence": self.sentence,
            "readout": self.readout,
            **self.gap.columns("gap"),
            "means": {place: own.mean() for place, own in self.scores.items()},
            "findings": [each.to_json() for each in self.found],
            "other_differences": [
                {"kind": e.kind, "words": e.words, **e.keys} for e in self.others
            ],
            **(self.recovered.columns("recovered") if self.recovered else {"recovered": None}),
        }

    def other_files(self) -> dict[str, bytes]:
        return {POLICY_FILE: self.content} if self.content else {}

    def describe(self) -> list[Block]:
        blocks = [Block("lead", self.sentence)]
        blocks += [Block("text", e.sentence) for e in self.found if e.sentence not in self.sentence]
        rows = [
            {"finding": each.kind}
            | {name: each.share_words(name) for name in _SHARES}
            | {"confirmed": "yes" if each.confirmed else "no"}
            for each in self.found
            if each.shares
        ]
        terms = {name: text for name, text in _SHARES.items() if any(row[name] for row in rows)}
        blocks += [table_of("", rows, terms)] if rows else []
        is_gap = self.call != "no-gap"
        why = "though it was not found to matter" if is_gap else "with no measurable cost"
        blocks += [Block("note", f"Also different, {why}: {each.words}.") for each in self.others]
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        is_left = self.call != "no-gap" and not (self.recovered and self.recovered.value > 0.9)
        is_network = self.run.policies[0].fingerprint is not None
        is_pay = bool(self.found) and self.found[0].kind == "reward"
        mend = Suggestion("To mend it for the second place", "repair")
        return [mend] if is_left and is_network and not is_pay and self.gap.value > 0 else []

    def _draw_traces(self) -> "Figure":
        figure, all_axes = panels(len(self.traces), 3.2, 1.7, "The same actions in both places")
        styles = ((BLUE, "-", 3.0, 0.4), (ORANGE, "-", 1.2, 1), (GREEN, "--", 1.2, 1))
        for axes, (name, places) in zip(all_axes, self.traces.items(), strict=True):
            for who, (colour, line, width, alpha) in zip(places, styles, strict=False):
                axes.plot(places[who], line, color=colour, linewidth=width, alpha=alpha, label=who)
            axes.set(title=name, xlabel="step")
            axes.locator_params("x", integer=True)
        legend_below(figure, 3)
        return figure

    def _draw_means(self) -> "Figure":
        figure, [axes] = panels(height=0.9 + 0.3 * len(self.scores))
        rows = pd.DataFrame([mean_estimate(own).columns("mean") for own in self.scores.values()])
        bars(axes, self.scores, rows, "mean")
        axes.set(xlabel=f"mean {self.readout}")
        return figure

    def figures(self) -> Figures:
        return {"same-actions": self._draw_traces, "means": self._draw_means}
