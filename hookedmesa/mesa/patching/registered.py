"""The study's registered protocol: its calls on a sweep of replayed layers, and their meaning."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hookedmesa.analyses.patch.findings import PatchFindings, no_gap_sentence
from hookedmesa.reports.document import percent, share_with_interval
from hookedmesa.stats.audited import AuditedVerdict
from hookedmesa.stats.patching import DIRECTION_NAMES, DIRECTIONS, Cell, Rules, Success, Summary

REGISTERED = "registered"
CLEARS = 0.8
SYMMETRIC_WITHIN = 0.2
NOTABLE_ASYMMETRY = 0.3
DISTRIBUTED_UP_TO = 0.5
DESTRUCTIVE = "scores well outside the range of the two policies"
MEANINGS = {
    "GG6b-loc-A": "replaying recorded activations passes the 80% bar only at the last hidden layer",
    "GG6b-loc-B": "replaying recorded activations passes the 80% bar before the last hidden layer",
    "GG6b-loc-C": "replaying recorded activations cleanly passes the 80% bar at no layer",
    "GG6b-loc-D": "replaying recorded activations mostly gives erratic scores, or scores outside "
    "both policies' range, so it finds no layer",
    "GG6b-mech-A": "only rescue passes the bar there",
    "GG6b-mech-B": "both directions pass the bar there",
    "GG6b-mech-C": "only break passes the bar there",
    "GG6b-shape-A": "at most 10 directions hold 90% of the variance and reproduce the patch",
    "GG6b-shape-B": "it takes 30 directions or more to hold 90% of the variance, or 20 or more to "
    "reproduce the patch",
    "GG6b-shape-C": "even the whole layer does not cleanly carry the difference",
}


@dataclass(frozen=True)
class RegisteredVerdict:
    """The answer by the Mesa study's rule.

    Attributes:
        call: `GG6b-loc-A` to `GG6b-loc-D`.
        locus: The earliest layer that qualifies.
        mech: Which directions clear there: `GG6b-mech-A` to `GG6b-mech-C`, or `inconclusive`.
        withheld: Why there is no call: `no-gap`, or `partial-sweep`.
        minimal_patch: A layer, a pair `a+b`, `distributed`, or None.
    """

    call: str | None = None
    locus: str | None = None
    mech: str | None = None
    withheld: str | None = None
    minimal_patch: str | None = None
    asymmetric: bool = False
    qualifying: list[str] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    destructive_test: str = "not tested"


def clears(success: Success) -> bool:
    return all(value >= CLEARS for value in (success.mean, success.median, success.ratio))


def _is_outside(summary: Summary, rules: Rules, score: float) -> bool | None:
    """Whether it is over half a gap from the two policies' range. None if that is not known."""
    first, second, *_ = summary.baselines.get(rules.main_readout, (math.nan, math.nan))
    gap = abs(first - second)
    # The tolerance keeps rounding from counting as damage when the gap is 0.
    excess = (abs(score - (first + second) / 2) - gap / 2) / (gap + 1e-9)
    return None if math.isnan(excess) else excess > 0.5


def is_destructive(summary: Summary, rules: Rules, cell: Cell) -> bool | None:
    main = summary.cells[cell].get(rules.main_readout)
    return None if main is None else _is_outside(summary, rules, main.patched)


def _mechanism(rescue: Success, breaking: Success) -> str:
    if clears(rescue) != clears(breaking):
        return "GG6b-mech-A" if clears(rescue) else "GG6b-mech-C"
    apart = max(abs(a - b) for a, b in zip(rescue[:3], breaking[:3], strict=True))
    return "GG6b-mech-B" if apart <= SYMMETRIC_WITHIN + 1e-12 else "inconclusive"


def registered_verdict(summary: Summary, rules: Rules) -> RegisteredVerdict:
    cells = {c: by[rules.readout] for c, by in summary.cells.items() if c.protocol == REGISTERED}
    destructive = {cell: is_destructive(summary, rules, cell) for cell in cells}
    ends = [_is_outside(summary, rules, end) for end in rules.main_range or ()]
    test = "blind" if ends and not any(ends) else "tested"
    if None in destructive.values():
        test = "not tested"
    if summary.baselines[rules.readout].has_gap is False:
        return RegisteredVerdict(withheld="no-gap", destructive_test=test)

    hidden, swept = rules.hidden_layers, list(dict.fromkeys(cell.layer for cell in cells))
    cleared = {cell.layer for cell, success in cells.items() if clears(success)}
    destroyed = {cell.layer for cell in cells if destructive[cell]}
    # The study's third sign of a broken layer, a score a gap from both policies, implies the first.
    erratic = {cell.layer for cell, each in cells.items() if abs(each.mean) > 10 * abs(each.median)}
    qualifying = [name for name in dict.fromkeys([*hidden, *swept]) if name in cleared - destroyed]
    broken = [layer for layer in hidden if layer in destroyed | erratic]
    locus = next((layer for layer in hidden if layer in qualifying), None)
    minimal, asymmetric = next(iter(qualifying), None), False
    if minimal is not None:
        ratios = [cells[Cell(REGISTERED, minimal, direction)].ratio for direction in DIRECTIONS]
        asymmetric = abs(ratios[0] - ratios[1]) > NOTABLE_ASYMMETRY
    elif not any(success.ratio > DISTRIBUTED_UP_TO for success in cells.values()):
        minimal = "distributed"

    call = mech = withheld = None
    # A layer that was left out could be the locus, unless an earlier one already is.
    if not set(hidden[: hidden.index(locus)] if locus else hidden) <= set(swept):
        locus, withheld = None, "partial-sweep"
        minimal = None if minimal == "distributed" else minimal
    elif locus is not None:
        call = "GG6b-loc-A" if locus == hidden[-1] else "GG6b-loc-B"
        mech = _mechanism(*(cells[Cell(REGISTERED, locus, way)] for way in DIRECTIONS))
    else:
        call = "GG6b-loc-D" if len(broken) > len(hidden) / 2 else "GG6b-loc-C"
    return RegisteredVerdict(
        call, locus, mech, withheld, minimal, asymmetric, qualifying, broken, test
    )


def shape_call(is_locus: bool, rank_for_variance: int, reproduced: Mapping[int, bool]) -> str:
    """`reproduced` holds the ranks that were swept; `rank_for_variance` holds 90% of it."""
    if not is_locus:
        return "GG6b-shape-C"
    working = [rank for rank, works in reproduced.items() if works]
    if any(rank_for_variance <= rank <= 10 for rank in working):
        return "GG6b-shape-A"
    fewest = min(working, default=float("inf"))
    # Needing 20 is shown only by a failure at 19 or more, below every rank that works.
    if rank_for_variance >= 30 or any(19 <= rank < fewest for rank in reproduced):
        return "GG6b-shape-B"
    return "inconclusive"


def moved(summary: Summary, readout: str, cell: Cell) -> str:
    """What a replayed cell moves, with whichever other statistic keeps it from passing."""
    success = summary.cells[cell][readout]
    if math.isnan(success.ratio):
        return f"{DIRECTION_NAMES[cell.direction]} has no figure"
    share = share_with_interval(summary.transfer(cell, readout), "transfer")
    text = f"{DIRECTION_NAMES[cell.direction]} moves {share} of the gap"
    if success.ratio >= CLEARS and not clears(success):
        text += f" (by seed, mean {percent(success.mean)} and median {percent(success.median)})"
    return text


def registered_sentence(found: PatchFindings, verdict: RegisteredVerdict) -> str:
    """The call's codes, and what they mean to someone who has not read the study."""
    if verdict.withheld == "no-gap":
        return f"No call. {no_gap_sentence(found)}"
    if verdict.call is None:
        named = ", ".join(verdict.qualifying) or "none"
        return f"No call, since a layer that was not swept could be the locus. Qualifying: {named}."
    meaning, hidden = MEANINGS[verdict.call], found.rules.hidden_layers
    codes = ", ".join(filter(None, (verdict.call, verdict.mech)))
    sentence = f"The Mesa study's registered call is {codes}: {meaning}"
    if verdict.locus is None:
        return f"{sentence} ({len(verdict.broken)} of {len(hidden)} layers are broken)."
    cells = (Cell(REGISTERED, verdict.locus, direction) for direction in DIRECTIONS)
    figures = " and ".join(moved(found.summary, found.rules.readout, cell) for cell in cells)
    ways = MEANINGS.get(str(verdict.mech), "both pass, too unequally to call the mechanism")
    sentence += f". At {verdict.locus}, {figures}, so {ways.removesuffix(' the bar there')}."
    if verdict.asymmetric:
        sentence += " The two differ by more than 0.3."
    return sentence


def disagreement_sentence(audited: AuditedVerdict, registered: RegisteredVerdict) -> str | None:
    """Why the two protocols name different layers, if they do."""
    if registered.call is None or audited.locus == registered.locus:
        return None
    return (
        f"The registered protocol names {registered.locus or 'no layer'}, and the audit "
        f"{audited.locus or 'none'}. Replay cuts the recipient off from its own observations, does "
        "not match the two networks' units and never tests the head. It needs only one direction "
        "to pass on one readout, whatever the actions are. Rely on the audited answer."
    )
