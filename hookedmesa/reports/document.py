"""What a result says, as plain text in blocks. Each medium escapes that text in its own way."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from hookedmesa.registry import REGISTRY

# Less than this is what arithmetic left of a zero.
ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class Block:
    """
    Attributes:
        kind: The `lead` is the answer. A `note` qualifies it.
        text: For a table, its title.
        rows: A table's, with the header first.
        terms: The plain meaning of each term that this block uses, to be shown with it.
        detail: Whether the short view leaves it out.
    """

    kind: Literal["lead", "heading", "text", "note", "table"]
    text: str
    rows: list[list[str]] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    detail: bool = False


class Suggestion(NamedTuple):
    """A command to run next. The command line adds how its user named policies and episodes.

    Attributes:
        purpose: Such as "To see whether the policy uses it".
        command: Such as `steer`.
        policies: Those that it takes, by their places in the run's.
        options: The words that follow them.
    """

    purpose: str
    command: str
    policies: tuple[int, ...] = (0,)
    options: tuple[str, ...] = ()


def table(
    title: str,
    header: Iterable[str],
    rows: Iterable[Iterable[Any]],
    terms: Mapping[str, str] | None = None,
) -> Block:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    return Block("table", title, cells, dict(terms or {}))


def as_detail(blocks: Iterable[Block]) -> list[Block]:
    return [replace(block, detail=True) for block in blocks]


def short_and_rest(blocks: list[Block]) -> tuple[list[Block], list[Block]]:
    """The short view, and what `--details` adds to it."""
    return [b for b in blocks if not b.detail], [b for b in blocks if b.detail]


def listing(items: Sequence[object], most: int = 6) -> str:
    words = list(map(str, items[:most]))
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _rounded(value: float, digits: int) -> str:
    """In at most six digits."""
    if not math.isfinite(value):
        return "-"
    if abs(value) >= 999_999.5:
        return f"{value:.2e}"
    digits = 0 if abs(value) >= 100 else min(digits, 4) if abs(value) >= 10 else digits
    if digits > 5 and abs(value) < 1e-4:
        return f"{value:.1e}" if value else "0"
    return f"{round(value, min(digits, 5)) + 0.0:.{min(digits, 5)}f}"


def _enough(digits: int, *values: float) -> int:
    """More than `digits` where those would show little or nothing of the largest value."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)
    needed = 1 - math.floor(math.log10(largest)) if largest > ROUNDING_ERROR else 0
    return max(digits, needed) if needed > 3 or (digits == 1 and needed > 2) else digits


def number(value: float | None, digits: int = 2) -> str:
    """With `digits` decimals, or more for a small value. Only 0 asks for a whole number."""
    value = math.nan if value is None else value
    return _rounded(value, _enough(digits, value) if digits else 0)


def amounts(*values: float) -> list[str]:
    """With three digits, or up to six if that tells them apart."""
    for digits in (3, 4, 5, 6, 3):
        short = [float(f"{value:.{digits}g}") + 0.0 for value in values]
        if len(set(short)) == len(set(values)):
            break
    return [f"{value:,.6g}" for value in short]


def percent(part: float) -> str:
    """It is 0% only for none, and 100% only for all or more."""
    if ROUNDING_ERROR < abs(part) < 0.0095:
        return f"{100 * part:.1g}%"
    if part >= 0.995 and round(part, 5) < 1:
        return f"{min(100 * part, 99.9):.1f}%"
    return f"{number(100 * part, 0)}%" if math.isfinite(part) else "-"


def _interval_of(row: Any, column: str) -> list[float]:
    values = (row[column + part] for part in ("", "_low", "_high"))
    return [math.nan if value is None else value for value in values]


def with_interval(row: Any, column: str, digits: int = 2) -> str:
    """A row's `column`, with its `_low` and `_high` where they are known."""
    values = _interval_of(row, column)
    # A larger value needs fewer decimals, and so do its bounds.
    digits = min([digits, *(2 - power for power in (0, 1, 2) if abs(values[0]) >= 10**power)])
    digits = _enough(digits, *values)
    is_clear = not values[1] <= 0 <= values[2]
    # No part of an interval that excludes zero is shown as zero.
    value, low, high = (
        number(each) if is_clear and each and round(each, digits) == 0 else _rounded(each, digits)
        for each in values
    )
    return value if "-" in (low, high) else f"{value} [{low}, {high}]"


def share_with_interval(row: Any, column: str) -> str:
    """As `with_interval`, in per cent: `94% [93, 95]`."""
    value, *ends = (percent(round(each, 5)) for each in _interval_of(row, column))
    return value if "-" in (value, *ends) else f"{value} [{', '.join(ends).replace('%', '')}]"


def meanings(*names: object) -> dict[str, str]:
    """The terms among `names`: those readouts and targets that a bundled environment explains."""
    return {n: REGISTRY.meanings[n] for n in map(str, names) if n in REGISTRY.meanings}
