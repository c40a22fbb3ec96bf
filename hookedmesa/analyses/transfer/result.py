"""What `diff` found between two environments, in words, JSON and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.common import table_of
from hookedmesa.files import POLICY_FILE
from hookedmesa.interventions.intervention import Agent
from hookedmesa.reports.canvas import BLUE, GREEN, ORANGE, Figures, bars, legend_below, panels
from hookedmesa.reports.document import Block, Suggestion, share_with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.ratios import Estimate, Sample, mean_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# By channel, and then by place.
Traces = Mapping[str, Mapping[str, Float[np.ndarray, " _step"]]]
_SHARES = ("rescue", "break", "control")
_TERMS = {
    "rescue": "the share of the gap that undoing it in the second place brings back, once any "
    "other difference is undone",
    "break": "the share that making it in the first place loses",
    "control": "the rescue by the same undoing, on other channels or actions",
}


@dataclass(frozen=True)
class Finding:
    """
    Attributes:
        words: They follow "In the second place,".
        keys: Such as its `channels`, for JSON.
        shares: Of the gap, by direction. A description has none.
    """

    kind: str
    words: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    confirmed: bool = False
    shares: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def channels(self) -> Sequence[int]:
        return list(self.keys.get("channels", ()))

    def share_words(self, name: str) -> str:
        if name in self.shares and self.shares[name].high < -10:
            return "far below 0"
        return (
            share_with_interval(self.shares[name].columns(name), name)
            if name in self.shares
            else ""
        )

    @property
    def sentence(self) -> str:
        told = f"In the second place, {self.words}."
        if not self.shares:
            return f"{told} This is a description: it was not undone, so its part is not measured."
        if self.kind == "reward":
            return f"{told} That is {self.share_words('rescue')} of the gap."
        ways = {
            "rescue": "undoing that brings back {} of the gap",
            "break": "making it in the first loses {}",
        }
        if "rescue" not in self.shares:
            ways["break"] = "that cannot be undone, and making it in the first loses {} of the gap"
        said = ", and ".join(
            text.format(self.share_words(n)) for n, text in ways.items() if n in self.shares
        )
        verdict = "" if self.confirmed else ", which does not confirm it"
        return f"{told} {said[0].upper()}{said[1:]}{verdict}."

    def to_json(self) -> dict[str, object]:
        found: dict[str, object] = {
            "kind": self.kind,
            "sentence": self.sentence,
            "confirmed": self.confirmed,
        }
        for name in _SHARES:
            unknown = dict.fromkeys((name, f"{name}_low", f"{name}_high"))
            found |= self.shares[name].columns(name) if name in self.shares else unknown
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
        recovered: The share of the gap that it brings back.
    """

    kind = "diff"
    run: Run
    call: str
    sentence: str
    readout: str
    gap: Estimate
    found: Sequence[Finding]
    others: Sequence[Finding]
    seeds: Sequence[int]
    scores: Mapping[str, Sample]
    traces: Traces
    recovered: Estimate | None
    policy: Agent | None
    content: bytes | None

    def tables(self) -> dict[str, pd.DataFrame]:
        columns = list(Finding("", "").to_json())
        findings = pd.DataFrame([each.to_json() for each in self.found], columns=columns)
        return {
            "findings.csv": findings,
            "episodes.csv": pd.DataFrame({"seed": self.seeds, **self.scores}),
        }

    def findings(self) -> dict[str, object]:
        found: dict[str, Any] = {
            "call": self.call,
            "sentence": self.sentence,
            "readout": self.readout,
        }
        found |= self.gap.columns("gap") | {"means": {k: v.mean() for k, v in self.scores.items()}}
        found["findings"] = [each.to_json() for each in self.found]
        found["other_differences"] = [
            {"kind": e.kind, "words": e.words, **e.keys} for e in self.others
        ]
        return (
            found
            | {"recovered": None}
            | (self.recovered.columns("recovered") if self.recovered else {})
        )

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
        terms = {name: text for name, text in _TERMS.items() if any(row[name] for row in rows)}
        blocks += [table_of("", rows, terms)] if rows else []
        why = (
            "with no measurable cost"
            if self.call == "no-gap"
            else "though it was not found to matter"
        )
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
        styles = ((BLUE, "-", 3.0), (ORANGE, "-", 1.2), (GREEN, "--", 1.2))
        for axes, (name, places) in zip(all_axes, self.traces.items(), strict=True):
            for (who, values), (colour, style, width) in zip(places.items(), styles, strict=False):
                axes.plot(
                    values,
                    style,
                    color=colour,
                    linewidth=width,
                    label=who,
                    alpha=0.4 if width > 2 else 1,
                )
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
