"""Blocks as HTML and as Markdown."""

import re
from html import escape

from hookedmesa.errors import printable
from hookedmesa.reports.document import Block, short_and_rest

# A longer cell, such as a path, may break within a word.
LONGEST_UNBROKEN = 24


def _text(content: str) -> str:
    return escape(printable(content))


def _cell(content: str) -> str:
    wrapping = f'<td class="long" style="min-width: {min(len(content) / 6, 9):.1f}rem">'
    opening = wrapping if len(content) > LONGEST_UNBROKEN else "<td>"
    # An interval stays on one line.
    return opening + re.sub(r"\[[^][]{1,24}]", r"<span>\g<0></span>", _text(content)) + "</td>"


def _html_table(block: Block) -> str:
    header, *rows = block.rows
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = "\n".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in rows)
    title = f'<p class="title">{_text(block.text)}</p>' if block.text else ""
    grid = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'{title}<div class="scroll" style="overflow-x: auto">{grid}</div>'


def _html_block(block: Block) -> str:
    forms = {
        "lead": '<p class="lead"><strong>{}</strong></p>',
        "heading": "<h3>{}</h3>",
        "text": "<p>{}</p>",
        "note": '<p class="note">{}</p>',
    }
    is_table = block.kind == "table"
    shown = _html_table(block) if is_table else forms[block.kind].format(_text(block.text))
    terms = [f"<b>{_text(term)}</b>: {_text(meaning)}" for term, meaning in block.terms.items()]
    return shown + f'<p class="terms">{"<br>".join(terms)}</p>' * bool(terms)


def to_html(blocks: list[Block]) -> str:
    return "\n".join(map(_html_block, blocks))


def folded(title: str, blocks: list[Block]) -> str:
    return f"<details><summary>{title}</summary>\n{to_html(blocks)}</details>" * bool(blocks)


def with_viewer(blocks: list[Block], viewer: str) -> str:
    """The short view, then `viewer`, and then the rest, folded."""
    short, rest = short_and_rest(blocks)
    return f"{to_html(short)}\n{viewer}\n{folded('Details', rest)}"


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
        terms = [_markdown_text(f"{term}: {meaning}") for term, meaning in block.terms.items()]
        parts += ["\n".join(f"- {line}" for line in terms)] * bool(terms)
    return "\n\n".join(parts) + "\n"
