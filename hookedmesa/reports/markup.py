"""Blocks as HTML and as Markdown."""

import re
from html import escape

from hookedmesa.errors import printable
from hookedmesa.reports.document import Block


def _html_table(block: Block) -> str:
    def line(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *rows = block.rows
    body = "\n".join(line("td", row) for row in rows)
    caption = f"<caption>{escape(block.text)}</caption>" if block.text else ""
    return f"<table>{caption}<thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def to_html(blocks: list[Block]) -> str:
    forms = {
        "lead": '<p class="lead"><strong>{}</strong></p>',
        "heading": "<h2>{}</h2>",
        "text": "<p>{}</p>",
        "note": '<p class="note"><small>{}</small></p>',
    }
    parts = (
        _html_table(b) if b.kind == "table" else forms[b.kind].format(escape(b.text))
        for b in blocks
    )
    return "\n".join(parts)


def _markdown_text(text: str) -> str:
    # An underscore inside a word, and a bracket that opens no link, are already plain.
    return re.sub(r"[\\`*<>|&~$]|\b_|_\b|\](?=[(:])|^[#+]", r"\\\g<0>", printable(text))


def to_markdown(blocks: list[Block]) -> str:
    forms = {"lead": "**{}**", "heading": "## {}"}
    parts = []
    for block in blocks:
        if block.text:
            parts.append(forms.get(block.kind, "{}").format(_markdown_text(block.text)))
        if block.kind == "table":
            lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in block.rows]
            parts.append("\n".join([lines[0], "|---" * len(block.rows[0]) + "|", *lines[1:]]))
    return "\n\n".join(parts) + "\n"
