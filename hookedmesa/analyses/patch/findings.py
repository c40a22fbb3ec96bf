"""What patching a pair found, in a sentence, and how firmly these seeds support it.

It imports no torch, so saved runs open quickly.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.errors import option
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import amounts
from hookedmesa.reports.json_text import plain
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.audited import (
    COUNTING,
    HEAD,
    KEPT,
    NOT_RUN,
    TRANSFERRED,
    AuditedVerdict,
    audited_verdict,
    cell_status,
)
from hookedmesa.stats.bootstrap import interval, mean_over_pairs
from hookedmesa.stats.patching import (
    AUDITED,
    DIRECTION_NAMES,
    DIRECTIONS,
    Cell,
    Measurements,
    Rules,
    Summary,
)

SETTLED_FROM = 0.8
MOST_SIMULATED_SEEDS = 2048
# Under this share of the gap, a sentence says "most".
NEARLY_ALL = 0.9
TOO_SLIGHT = "but by too little beside the spread between episodes to judge layers. Try diff."
STATUS_WORDS = {
    "fails": "fails or reaches NaN in too many episodes",
    "overshoots": "overshoots the donor",
    "moves away": "moves away from the donor",
    "unlike donor": "scores like the donor but does not act like it",
    "unlike either": "acts like neither policy",
    "readouts differ": "gives readouts that disagree",
    "blend": "scores like the donor, on actions between the two policies'",
    "partial": "transfers only in part",
    KEPT: "transfers a fifth or less",
    TRANSFERRED: "scores and acts like the donor",
}
_ABSTENTIONS = {
    "start-hidden": "the patched policies work from some depth on, but those before it do not show "
    "where the difference arises",
    "one-sided": "at the last hidden layer both patched policies score like the same side, as they "
    "would if neither patch had worked",
    "nearly-complete": "the last hidden layer transfers most of the gap, and what is left is too "
    "little to tell the head's share from an imperfect match",
    "matchings-disagree": "equally good ways to match the two networks' units disagree on it",
}
Verdict = TypeVar("Verdict")
_ANSWER = attrgetter("call", "locus")


@dataclass(frozen=True)
class Call(Generic[Verdict]):
    """
    Attributes:
        recurrence: For each part of the verdict, the share of resamples that give it again.
        settled: Whether the call and the locus recur together often enough. None without each
            seed's results.
        seeds_needed: About how many would settle an unsettled call, if any number tried would.
        doubt: The end of `sentence` that says so, if it is unsettled.
    """

    verdict: Verdict
    sentence: str
    recurrence: dict[str, float]
    settled: bool | None = None
    seeds_needed: int | None = None
    doubt: str = ""

    def to_json(self) -> Any:
        shares = {f"{part}_recurrence": share for part, share in self.recurrence.items()}
        firmness = {"settled": self.settled, "seeds_needed": self.seeds_needed}
        return plain(self.verdict) | {"sentence": self.sentence} | shares | firmness


def _seeds_needed(
    judge: Callable[[Summary, Rules], Verdict], measured: Measurements, rules: Rules
) -> tuple[int | None, int]:
    """The fewest seeds at which one answer would recur often enough, if more seeds were like
    these; and the most that were tried."""
    count = tried = len(measured.seeds)
    for times in (2, 4, 8, 16):
        if times * count > max(MOST_SIMULATED_SEEDS, 2 * count):
            break
        summaries, tried = measured.resampled_at(times * count), times * count
        answers = Counter(_ANSWER(judge(each, rules)) for each in summaries)
        if max(answers.values()) >= SETTLED_FROM * len(summaries):
            return tried, tried
    return None, tried


def make_call(
    judge: Callable[[Summary, Rules], Verdict],
    sentence: str,
    found: "PatchFindings",
    parts: Sequence[str] = ("call", "locus"),
) -> Call[Verdict]:
    """`parts` are the verdict's fields whose recurrence is given."""
    measured, rules = found.measured, found.rules
    verdict = judge(found.summary, rules)
    if measured is None:
        return Call(verdict, sentence, {})
    others = [judge(summary, rules) for summary in measured.resampled_summaries]

    def share(part: Callable[[Verdict], object]) -> float:
        return sum(part(other) == part(verdict) for other in others) / len(others)

    shares, together = {part: share(attrgetter(part)) for part in parts}, share(_ANSWER)
    call = Call(verdict, sentence, shares, together >= SETTLED_FROM)
    if call.settled:
        return call
    needed, tried = _seeds_needed(judge, measured, rules)
    advice = f"It would take over {tried:,} seeds"
    if needed:
        advice = f"About {needed:,} seeds should settle it"
    doubt = (
        f"This is unsettled: it recurs in only {int(100 * together)}% of resamples of the "
        f"{len(measured.seeds):,} seeds. {advice}."
    )
    return replace(call, sentence=f"{sentence} {doubt}", seeds_needed=needed, doubt=doubt)


@dataclass(frozen=True, repr=False)
class PatchFindings:
    """
    Attributes:
        measured: None for a result that was read from an aggregate table alone.
        matching: How well each layer's units matched.
        controls: Cells whose protocol is a control's name.
        cka: By a layer of the first policy and one of the second.
        pictures: Of episodes, where the environment can draw them.
        unmatched: Why the audit could not be run, if the two networks' units do not line up.
        explanation: What `diff` found, if no layer is named.
        weights: What swapping weights found, if a layer is named and the two are of one lineage.
        replays: What the viewer shows.
    """

    run: Run
    name: str
    sides: tuple[str, str]
    rules: Rules
    summary: Summary
    measured: Measurements | None
    matching: pd.DataFrame | None = None
    controls: Summary | None = None
    cka: dict[tuple[str, str], float] = field(default_factory=dict)
    pictures: Figures = field(default_factory=dict)
    unmatched: str | None = None
    explanation: DiffResult | None = None
    weights: DiffResult | None = None
    replays: Sequence[Replayable] = ()

    @property
    def has_gap(self) -> bool:
        """A table from elsewhere may not say, and is then taken to have one."""
        return self.summary.baselines[self.rules.readout].has_gap is not False

    @property
    def other_readouts(self) -> list[str]:
        """Those with a gap, if the one that was judged on has none."""
        gaps = [name for name, baseline in self.summary.baselines.items() if baseline.has_gap]
        return [] if self.has_gap else gaps

    @property
    def shown_layer(self) -> str:
        """The audited locus, if that is a hidden layer, and otherwise the last one."""
        locus = self.audited.locus if self.audited else None
        return locus if locus and locus != HEAD else self.rules.hidden_layers[-1]

    @property
    def unpatched(self) -> list[str]:
        """The layers that the audit left out, since the last one decided the call."""
        live = {cell.layer for cell in self.summary.cells if cell.is_audited}
        return [name for name in self.rules.hidden_layers if live and name not in live]

    def status(self, cell: Cell) -> str:
        return cell_status(self.summary, self.rules, cell)

    def ratio(self, cell: Cell) -> float:
        return self.summary.cells[cell][self.rules.readout].ratio

    @cached_property
    def audited(self) -> AuditedVerdict | None:
        if self.unmatched:
            return AuditedVerdict("not-comparable", reason="unmatchable")
        ran = AUDITED in self.summary.protocols()
        return audited_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def audited_call(self) -> Call[AuditedVerdict] | None:
        if self.audited is None:
            return None
        if self.unmatched:
            return Call(self.audited, f"No layer can be named. {self.unmatched}", {})
        return make_call(audited_verdict, _audited_sentence(self, self.audited), self)

    @cached_property
    def profile(self) -> pd.DataFrame | None:
        """The audited transfer from 0 at the input to 1 at the action, and what each layer adds."""
        if AUDITED not in self.summary.protocols():
            return None
        rows, hidden = [], [name for name in self.rules.hidden_layers if name not in self.unpatched]
        for direction in DIRECTIONS:
            cells = [Cell(AUDITED, layer, direction) for layer in hidden]
            if self.measured is None:
                draws = np.array([[self.ratio(cell)] for cell in cells])
            else:
                draws = np.array([self.measured.draws[c][self.rules.readout][:, 2] for c in cells])
            profile = np.vstack([np.zeros_like(draws[0]), draws, np.ones_like(draws[0])])
            added = np.diff(profile, axis=0, prepend=0)
            if self.unpatched:
                added[1] = np.nan
            places, statuses = ["input", *hidden, HEAD], [None, *map(self.status, cells), None]
            for layer, status, *series in zip(places, statuses, profile, added, strict=True):
                row: dict[str, object] = {"direction": direction, "layer": layer, "status": status}
                for name, values in zip(("transfer", "share"), series, strict=True):
                    low, high = interval(values, self.summary.seeds or 0)
                    row |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
                rows.append(row)
        return pd.DataFrame(rows)


def no_gap_sentence(found: PatchFindings) -> str:
    readout = found.rules.readout
    first, second = amounts(*found.summary.baselines[readout][:2])
    if found.measured and np.isnan(found.summary.baselines[readout].first):
        return f"The two policies could not be compared: no seed has a finite {readout}."
    if found.measured and found.measured.has_slight_gap(readout):
        return f"The two policies differ on {readout} ({first} and {second}), {TOO_SLIGHT}"
    sentence = (
        f"The two policies do not measurably differ on {readout} ({first} and {second}), so there "
        "is nothing to locate on these seeds."
    )
    if others := found.other_readouts:
        sentence += f" They do differ on {others[0]}: try {option('readout', others[0])}."
    return sentence


def _abstention(found: PatchFindings, verdict: AuditedVerdict) -> str:
    if verdict.reason == "hybrids-break":
        last = found.rules.hidden_layers[-1]
        statuses = {DIRECTION_NAMES[d]: found.status(Cell(AUDITED, last, d)) for d in DIRECTIONS}
        failed = [
            f"the {way} {STATUS_WORDS[s]}" for way, s in statuses.items() if s not in COUNTING
        ]
        return f"No layer can be named: even at the last one, {last}, {', and '.join(failed)}."
    sentence = f"No layer can be named: {_ABSTENTIONS[str(verdict.reason)]}."
    if verdict.complete_by not in (None, HEAD):
        sentence += f" It arises at or before {verdict.complete_by}."
    return sentence


def _audited_sentence(found: PatchFindings, verdict: AuditedVerdict) -> str:
    locus, stretch = verdict.locus, found.rules.stretches.get(verdict.locus or "")
    if verdict.call == "no-gap":
        return no_gap_sentence(found)
    if verdict.call == NOT_RUN:
        return f"No call, since {found.unpatched[0]} was not patched."
    if locus is None:
        return _abstention(found, verdict)
    assert found.profile is not None
    there = found.profile[found.profile["layer"] == locus]
    place = "the head, the last Linear layer" if locus == HEAD else locus
    if verdict.call == "localized" and stretch:
        where = "after the last hidden layer" if locus == HEAD else f"at {locus}"
        return f"The difference arises {where}, from {stretch}."
    if verdict.call == "localized":
        part = "nearly all" if there["share"].min() >= NEARLY_ALL else "most"
        return f"The difference arises at {place}: that one layer adds {part} of it."
    if locus == HEAD:
        end = f"completed by {stretch}" if stretch else f"complete only at {place}"
    else:
        end = "complete" if there["transfer"].min() >= NEARLY_ALL else "mostly complete"
        end += f" at {locus}"
    return f"The difference builds up over several layers, and is {end}."


def pooled_transfers(pairs: Sequence[PatchFindings]) -> pd.DataFrame:
    """Each cell's mean over the pairs that have a gap, and the same layers and readout."""
    groups: dict[tuple[str, str, Cell], list[np.ndarray]] = {}
    for pair in pairs:
        readout, layers = pair.rules.readout, " ".join(pair.rules.hidden_layers)
        if pair.measured is not None and pair.has_gap:
            for cell, draws in pair.measured.draws.items():
                if cell.protocol == AUDITED or not cell.is_audited:
                    groups.setdefault((layers, readout, cell), []).append(draws[readout][:, 2])
    rows = [
        (layers, readout, *cell, len(draws), *mean_over_pairs(np.stack(draws)))
        for (layers, readout, cell), draws in groups.items()
    ]
    numbers = ["n_pairs", "transfer", "transfer_low", "transfer_high"]
    return pd.DataFrame(rows, columns=["hidden_layers", "readout", *Cell._fields, *numbers])
