"""Blocks for a terminal, as HTML and as Markdown."""

import io
import re
from dataclasses import dataclass
from html import escape

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from hookedmesa.errors import printable
from hookedmesa.reports.document import Block, short_and_rest

_STYLES = {"lead": "bold", "heading": "bold underline", "table": "italic"}
_TAGS = {
    "lead": '<p class="lead"><strong>{}</strong></p>',
    "heading": "<h3>{}</h3>",
    "text": "<p>{}</p>",
    "note": '<p class="note">{}</p>',
    "table": '<p class="title">{}</p>',
}
# On a page a longer cell, such as a path, may break within a word.
LONGEST_UNBROKEN, PHONE_LETTERS = 24, 48
_FIGURES = re.compile(r"(?:[-+\d\s.,%*/\[\]]|to|of|any)*")


def _text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def _least_width(cell: str) -> int:
    return max(map(cell_len, [cell] if _FIGURES.fullmatch(cell) else cell.split()), default=1)


@dataclass(frozen=True)
class _Table:
    """Where it is too wide, words are wrapped before any figure is parted from its interval."""

    rows: list[list[str]]

    def _widths(self, room: int) -> list[int]:
        columns = [list(map(printable, column)) for column in zip(*self.rows, strict=True)]
        widths = [max(1, *map(cell_len, column)) for column in columns]
        least = [max(map(_least_width, column)) for column in columns]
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


def to_rich(blocks: list[Block], details: bool = False) -> RenderableType:
    """Each term is explained once: under its table, or for prose, under the first table."""
    short, rest = short_and_rest(blocks)
    blocks = short + rest if details else short
    parts: list[RenderableType] = []
    waiting: dict[str, str] = {}
    explained: set[tuple[str, str]] = set()
    for index, block in enumerate(blocks):
        is_apart = block.kind not in ("text", "note") or index == len(short)
        if index and (is_apart or blocks[index - 1].kind == "table"):
            parts.append(Text())
        if block.text:
            text = f"Note: {block.text}" if block.kind == "note" else block.text
            parts.append(_text(text, _STYLES.get(block.kind, "")))
        waiting = block.terms | {t: m for t, m in waiting.items() if t not in block.terms}
        if block.kind == "table":
            parts.append(_Table(block.rows))
        if block.kind == "table" or index + 1 in (len(short), len(blocks)):
            parts += [
                _text(f"{t}: {m}", "dim") for t, m in waiting.items() if (t, m) not in explained
            ]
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


def _html(content: str) -> str:
    return escape(printable(content))


def _cell(label: str, content: str) -> str:
    opening = f'<td data-label="{_html(label)}"' if label else "<td"
    if len(content) > LONGEST_UNBROKEN:
        opening += f' class="long" style="min-width: {min(len(content) / 6, 9):.1f}rem"'
    # An interval stays on one line.
    text = re.sub(r"\[[^][]{1,24}]", r"<span>\g<0></span>", _html(content))
    return f"{opening}>{text}</td>"


def _html_table(rows: list[list[str]]) -> str:
    """A phone shows each row of a wide one as a card, with the header's words in its cells."""
    columns = [[word for cell in own for word in cell.split()] for own in zip(*rows, strict=False)]
    width = sum(min(max(map(len, own), default=0), LONGEST_UNBROKEN) + 4 for own in columns)
    labels = rows[0] if width > PHONE_LETTERS else [""] * len(rows[0])
    head = "".join(f"<th>{_html(cell)}</th>" for cell in rows[0])
    body = "\n".join(f"<tr>{''.join(map(_cell, labels, row))}</tr>" for row in rows[1:])
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll" style="overflow-x: auto">{grid}</div>'


def to_html(blocks: list[Block]) -> str:
    parts = []
    for block in blocks:
        if block.text:
            parts.append(_TAGS[block.kind].format(_html(block.text)))
        if block.kind == "table":
            parts.append(_html_table(block.rows))
        if terms := [f"<b>{_html(term)}</b>: {_html(text)}" for term, text in block.terms.items()]:
            parts.append(f'<p class="terms">{"<br>".join(terms)}</p>')
    return "\n".join(parts)


def folded(title: str, blocks: list[Block]) -> str:
    return f"<details><summary>{title}</summary>\n{to_html(blocks)}</details>" if blocks else ""


def with_viewer(blocks: list[Block], viewer: str) -> str:
    """The short view, then `viewer`, and then the rest, folded."""
    short, rest = short_and_rest(blocks)
    return f"{to_html(short)}\n{viewer}\n{folded('Details', rest)}"


def _markdown_text(text: str) -> str:
    # An underscore inside a word, and a bracket that opens no link, are already plain.
    special = r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(:])|^[#+]"
    return re.sub(special, r"\\\g<0>", printable(text))


def to_markdown(blocks: list[Block]) -> str:
    forms = {"lead": "**{}**", "heading": "## {}"}
    parts = []
    for block in blocks:
        if block.text:
            parts.append(forms.get(block.kind, "{}").format(_markdown_text(block.text)))
        if block.kind == "table":
            lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in block.rows]
            parts.append("\n".join([lines[0], "|---" * len(block.rows[0]) + "|", *lines[1:]]))
        if terms := [f"- {_markdown_text(f'{t}: {m}')}" for t, m in block.terms.items()]:
            parts.append("\n".join(terms))
    return "\n\n".join(parts) + "\n"
