"""What a run says of its policies and its environment, beneath the answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hookedmesa.reports.document import Block
from hookedmesa.reports.run import Run

MOST_NAMED = 4


def _by_text(said: Iterable[tuple[str, str]]) -> dict[str, str]:
    """For each text, a line that begins with the names of the policies that it is said of."""
    names: dict[str, dict[str, None]] = {}
    for name, text in said:
        names.setdefault(text, {})[name] = None
    return {
        text: f"{', '.join(own) if len(own) <= MOST_NAMED else f'{len(own)} policies'}: {text}"
        for text, own in names.items()
    }


def loading_notes(run: Run, names: Sequence[str] | None = None) -> list[Block]:
    """Of many that differ only in paths and numbers, as a run's checkpoints do, one is in view."""
    named = zip(names or run.names, run.policies, strict=True)
    alike: dict[str, list[Block]] = {}
    for text, line in _by_text((n, note) for n, p in named for note in p.notes).items():
        alike.setdefault(re.sub(r"\S*[/\\\d]\S*", "", text), []).append(Block("note", line))
    blocks = []
    for first, *others in alike.values():
        if len(others) >= MOST_NAMED:
            first = replace(first, text=f"{first.text} ({len(others)} more notes are like this.)")
        blocks += [first, *(replace(b, detail=len(others) >= MOST_NAMED) for b in others)]
    return blocks


def provenance(run: Run, names: Sequence[str] | None = None) -> list[Block]:
    """How the policies were read and made, and whatever else the run notes.

    Args:
        run: The run.
        names: What the answer calls its policies, if not by their own names.
    """
    made = _by_text((p.name, p.provenance) for p in run.policies if p.provenance)
    read = {note for policy in run.policies for note in policy.notes}
    lines = [*(note for note in run.notes if note not in read), *made.values()]
    own = names if names and len(names) == len(run.policies) else None
    return [*loading_notes(run, own), *(Block("note", line) for line in dict.fromkeys(lines))]
