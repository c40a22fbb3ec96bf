"""The Mesa study's registered calls: where the locus is, and which way it works."""

import math
from dataclasses import dataclass, field

from hookedmesa.stats.patching import (
    BREAK,
    DIRECTIONS,
    REGISTERED,
    RESCUE,
    Cell,
    Rules,
    Success,
    Summary,
)

CLEARS = 0.8
SYMMETRIC_WITHIN = 0.2
NOTABLE_ASYMMETRY = 0.3
DISTRIBUTED_UP_TO = 0.5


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


def _band_excess(summary: Summary, rules: Rules, patched: float) -> float:
    """How far a mean score lies outside the two policies', in gaps. NaN if they are unknown."""
    if rules.main_readout not in summary.baselines:
        return math.nan
    first, second, _ = summary.baselines[rules.main_readout]
    gap = abs(first - second)
    # The tolerance keeps rounding from counting as damage when the gap is 0.
    return (abs(patched - (first + second) / 2) - gap / 2) / (gap + 1e-9)


def _cell_excess(summary: Summary, rules: Rules, cell: Cell) -> float:
    main = summary.cells[cell].get(rules.main_readout)
    return math.nan if main is None else _band_excess(summary, rules, main.patched)


def is_destructive(summary: Summary, rules: Rules, cell: Cell) -> bool | None:
    excess = _cell_excess(summary, rules, cell)
    return None if math.isnan(excess) else excess > 0.5


def _is_broken(summary: Summary, rules: Rules, cell: Cell) -> bool:
    # The study's third sign, a score more than a gap from both policies, implies the first.
    success = summary.cells[cell][rules.readout]
    return bool(is_destructive(summary, rules, cell)) or abs(success.mean) > 10 * abs(
        success.median
    )


def qualifies(summary: Summary, rules: Rules, layer: str) -> bool:
    cells = [Cell(REGISTERED, layer, direction) for direction in DIRECTIONS]
    cleared = any(clears(summary.cells[cell][rules.readout]) for cell in cells)
    return cleared and not any(is_destructive(summary, rules, cell) for cell in cells)


def _mechanism(rescue: Success, breaking: Success) -> str:
    if clears(rescue) != clears(breaking):
        return "GG6b-mech-A" if clears(rescue) else "GG6b-mech-C"
    apart = max(abs(a - b) for a, b in zip(rescue[:3], breaking[:3], strict=True))
    return "GG6b-mech-B" if apart <= SYMMETRIC_WITHIN + 1e-12 else "inconclusive"


def _destructive_test(summary: Summary, rules: Rules, cells: list[Cell]) -> str:
    if any(is_destructive(summary, rules, cell) is None for cell in cells):
        return "not tested"
    ends = rules.main_range
    blind = ends is not None and all(_band_excess(summary, rules, end) <= 0.5 for end in ends)
    return "blind" if blind else "tested"


def registered_verdict(summary: Summary, rules: Rules) -> RegisteredVerdict:
    cells = [cell for cell in summary.cells if cell.protocol == REGISTERED]
    test = _destructive_test(summary, rules, cells)
    if summary.baselines[rules.readout].has_gap is False:
        return RegisteredVerdict(withheld="no-gap", destructive_test=test)

    def success(layer: str, direction: str) -> Success:
        return summary.cells[Cell(REGISTERED, layer, direction)][rules.readout]

    hidden, swept = rules.hidden_layers, list(dict.fromkeys(cell.layer for cell in cells))
    in_order = [name for name in hidden if name in swept] + [n for n in swept if n not in hidden]
    qualifying = [layer for layer in in_order if qualifies(summary, rules, layer)]
    damaged = {cell.layer for cell in cells if _is_broken(summary, rules, cell)}
    broken = [layer for layer in hidden if layer in damaged]
    locus = next((layer for layer in hidden if layer in qualifying), None)
    minimal, asymmetric = next(iter(qualifying), None), False
    if minimal is not None:
        ratios = [success(minimal, direction).ratio for direction in DIRECTIONS]
        asymmetric = abs(ratios[0] - ratios[1]) > NOTABLE_ASYMMETRY
    elif not any(success(cell.layer, cell.direction).ratio > DISTRIBUTED_UP_TO for cell in cells):
        minimal = "distributed"

    call = mech = withheld = None
    # A layer that was left out could be the locus, unless an earlier one already is.
    if not set(hidden[: hidden.index(locus)] if locus else hidden) <= set(swept):
        locus, withheld = None, "partial-sweep"
        minimal = None if minimal == "distributed" else minimal
    elif locus is not None:
        call = "GG6b-loc-A" if locus == hidden[-1] else "GG6b-loc-B"
        mech = _mechanism(success(locus, RESCUE), success(locus, BREAK))
    else:
        call = "GG6b-loc-D" if len(broken) > len(hidden) / 2 else "GG6b-loc-C"
    return RegisteredVerdict(
        call, locus, mech, withheld, minimal, asymmetric, qualifying, broken, test
    )
