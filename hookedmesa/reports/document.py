"""What a result says, as plain text in blocks. Each medium escapes that text in its own way."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from hookedmesa.reports.run import Run


@dataclass(frozen=True)
class Block:
    """A table's `text` is its title, and its first row the header."""

    kind: Literal["lead", "heading", "text", "note", "table"]
    text: str
    rows: list[list[str]] = field(default_factory=list)


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Block:
    return Block("table", title, [list(header), *([str(cell) for cell in row] for row in rows)])


def number(value: float | None, digits: int = 2) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    digits = 0 if abs(value) >= 100 else digits
    return f"{round(value, digits) + 0.0:.{digits}f}"


def with_interval(row: Any, column: str, digits: int = 2) -> str:
    """A row's `column`, with its `_low` and `_high` where they are known."""
    value, low, high = (number(row[column + part], digits) for part in ("", "_low", "_high"))
    return value if "-" in (low, high) else f"{value} [{low}, {high}]"


def provenance(run: Run) -> list[Block]:
    """How the policies were made, and whatever else the run notes."""
    made: dict[str, list[str]] = {}
    for policy in run.policies:
        if policy.provenance:
            made.setdefault(policy.provenance, []).append(policy.name)
    lines = [
        f"{', '.join(names) if len(names) <= 4 else f'{len(names)} policies'}: {how}"
        for how, names in made.items()
    ]
    return [Block("note", line) for line in dict.fromkeys([*lines, *run.notes])]
