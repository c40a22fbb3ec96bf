"""CSV files that are safe to open in a spreadsheet, and still readable after one has saved them."""

import csv
import io
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hookedmesa.errors import InputError, encodable

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def csv_text(table: pd.DataFrame, float_format: str | None = None) -> str:
    """A text cell that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = encodable(value)
        return f"'{text}" if text.startswith(_FORMULA_START) else text

    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{str(name): texts[name].map(as_text) for name in texts})
    return safe.to_csv(index=False, lineterminator="\n", float_format=float_format)


@dataclass(frozen=True)
class Row:
    """Cells by lower-case column name."""

    line: int
    cells: dict[str, str]
    decimal_comma: bool

    def text(self, column: str, default: str = "") -> str:
        value = self.cells.get(column, "")
        escaped = value.startswith("'") and value[1:].startswith(_FORMULA_START)
        return (value[1:] if escaped else value) or default

    def number(self, column: str) -> float:
        """NaN for an empty cell or a missing column."""
        value = self.cells.get(column, "")
        if value.lower() in ("", "nan"):
            return math.nan
        plain = value.replace(",", ".") if self.decimal_comma else value
        # Beside decimal commas, a point could be a thousands separator.
        if self.decimal_comma and "." in value:
            raise self.problem(f"{column} is {value!r}, but another number has a comma in it")
        if not _NUMBER.fullmatch(plain):
            raise self.problem(f"{column} is {value!r}, which is not a plain number")
        return float(plain)

    def flag(self, column: str) -> bool | None:
        value = self.cells.get(column, "").lower()
        if value not in ("", "true", "false", "1", "0"):
            raise self.problem(f"{column} is {value!r}, not true or false")
        return None if not value else value in ("true", "1")

    def problem(self, description: str) -> InputError:
        return InputError(f"on line {self.line}, {description}.")


def read_rows(path: Path, required: Collection[str]) -> list[Row]:
    """The rows under the first line that has the `required` columns. Call it within `reading`."""
    text = path.read_text(encoding="utf-8-sig")
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        headers = ([cell.strip().lower() for cell in cells] for cells in reader)
        header = next((names for names in headers if set(required) <= set(names)), None)
        if header is not None:
            break
    else:
        raise InputError(f"it has no header with the columns {', '.join(required)}.")
    repeated = {name for name in header if name and header.count(name) > 1}
    if repeated:
        raise InputError(f"it has the column {repeated.pop()} twice.")
    lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    lines = [(number, cells) for number, cells in lines if any(cells)]
    if not lines:
        raise InputError("it has a header but no rows.")
    for number, cells in lines:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"line {number} has {len(cells)} cells, and the header {len(header)}.")
    decimal_comma = any(
        re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?", cell) for _, cells in lines for cell in cells
    )
    return [Row(n, dict(zip(header, cells, strict=False)), decimal_comma) for n, cells in lines]
