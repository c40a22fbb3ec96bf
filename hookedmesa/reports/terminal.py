"""Blocks for a terminal."""

import io
import re
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from hookedmesa.errors import printable
from hookedmesa.reports.document import Block, short_and_rest

_STYLES = {
    "lead": "bold",
    "heading": "bold underline",
    "text": "",
    "note": "",
    "table": "italic",
}
_FIGURES = re.compile(r"(?:[-+\d\s.,%*/\[\]]|to|of)*")
NARROWEST_WORDS = 9


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


@dataclass(frozen=True)
class _Table:
    """Where it is too wide, words are wrapped before any figure is parted from its interval."""

    rows: list[list[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = list(zip(*self.rows, strict=True))
        kept = [
            max(map(cell_len, cells), default=0) * all(map(_FIGURES.fullmatch, cells))
            for _, *cells in columns
        ]
        fits = sum(max(width, NARROWEST_WORDS) + 2 for width in kept) <= options.max_width
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for (name, *_), width in zip(columns, kept, strict=True):
            is_kept = fits and width >= cell_len(name) and width > 0
            table.add_column(_text(name), overflow="fold", no_wrap=is_kept)
        for row in self.rows[1:]:
            table.add_row(*map(_text, row))
        yield table


def _terms(terms: dict[str, str]) -> list[Text]:
    return [_text(f"{term}: {meaning}", "dim") for term, meaning in terms.items()]


def to_rich(blocks: list[Block], details: bool = False) -> RenderableType:
    """Each term is explained once: under its table, or for prose, under the first table."""
    short, rest = short_and_rest(blocks)
    blocks = short + rest * details
    parts: list[RenderableType] = []
    waiting: dict[str, str] = {}
    explained: set[tuple[str, str]] = set()
    for index, block in enumerate(blocks):
        is_apart = block.kind not in ("text", "note") or index == len(short)
        if index and (is_apart or blocks[index - 1].kind == "table"):
            parts.append(Text())
        if block.text:
            parts.append(_text("Note: " * (block.kind == "note") + block.text, _STYLES[block.kind]))
        waiting = block.terms | {t: m for t, m in waiting.items() if t not in block.terms}
        if block.kind == "table":
            parts.append(_Table(block.rows))
        if block.kind == "table" or index + 1 in (len(short), len(blocks)):
            parts += _terms({t: m for t, m in waiting.items() if (t, m) not in explained})
            explained |= set(waiting.items())
            waiting = {}
    return Group(*parts)


def to_text(blocks: list[Block], details: bool = False) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=80, color_system=None, force_jupyter=False)
    console.print(to_rich(blocks, details))
    return "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())
