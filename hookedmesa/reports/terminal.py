"""Blocks for a terminal."""

import io

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from hookedmesa.errors import printable
from hookedmesa.reports.document import Block, short_and_rest

_STYLES = {
    "lead": "bold",
    "heading": "bold underline",
    "text": "",
    "note": "dim",
    "table": "italic",
}


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def _table(block: Block) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in block.rows[0]:
        table.add_column(_text(name), overflow="fold")
    for row in block.rows[1:]:
        table.add_row(*map(_text, row))
    return table


def to_rich(blocks: list[Block], details: bool = False) -> RenderableType:
    short, rest = short_and_rest(blocks)
    blocks = short + rest * details
    parts: list[RenderableType] = []
    for index, block in enumerate(blocks):
        if index and (block.kind not in ("text", "note") or blocks[index - 1].kind == "table"):
            parts.append(Text())
        if block.text:
            parts.append(_text(block.text, _STYLES[block.kind]))
        if block.kind == "table":
            parts.append(_table(block))
        parts += [_text(f"{term}: {meaning}", "dim") for term, meaning in block.terms.items()]
    return Group(*parts)


def to_text(blocks: list[Block], details: bool = False) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=80, color_system=None, force_jupyter=False)
    console.print(to_rich(blocks, details))
    return stream.getvalue()
