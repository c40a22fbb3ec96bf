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
_FIGURES = re.compile(r"(?:[-+\d\s.,%*/\[\]]|to|of|any)*")


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


@dataclass(frozen=True)
class _Table:
    """Where it is too wide, words are wrapped before any figure is parted from its interval."""

    rows: list[list[str]]

    def _widths(self, room: int) -> list[int]:
        columns = [list(map(printable, column)) for column in zip(*self.rows, strict=True)]
        widths = [max(1, *map(cell_len, column)) for column in columns]
        pieces = (
            [
                part
                for cell in own
                for part in ([cell] if _FIGURES.fullmatch(cell) else cell.split())
            ]
            for own in columns
        )
        least = [max(map(cell_len, own), default=1) for own in pieces]
        for _ in range(sum(widths) + 2 * (len(widths) - 1) - room):
            # If words alone do not fit, the longest is broken.
            loose = [place for place, width in enumerate(widths) if width > least[place]]
            widest = max(loose or range(len(widths)), key=widths.__getitem__)
            widths[widest] = max(1, widths[widest] - 1)
        return widths

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for name, width in zip(self.rows[0], self._widths(options.max_width), strict=True):
            table.add_column(_text(name), overflow="fold", max_width=width)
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
    if not details and any(block.detail for block in blocks):
        stream.write("For more: print(result.details())")
    return "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())
