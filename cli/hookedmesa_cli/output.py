"""Tables and JSON go to standard output. Where the files are, and what to run next, follow."""

import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hookedmesa.errors import on_reading, printable
from hookedmesa_cli.messages import note, working
from hookedmesa_cli.next_commands import Typed, as_argument
from hookedmesa_cli.options import in_panel

if TYPE_CHECKING:
    from hookedmesa.reports.document import Block
    from hookedmesa.reports.result import Result

MOST_SUGGESTED = 4
_DETAILS = "After the short answer, print every table."
_OUT = "A new or empty folder. By default a new one under runs/, or none for eval."
_flag = partial(in_panel, "Output")


def _streams_meet() -> bool:
    """Whether standard output and standard error go to one place, such as a terminal."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:
        return False


def _print(blocks: list["Block"], details: bool = False) -> None:
    from rich.console import Console

    from hookedmesa.reports.markup import to_rich

    Console().print(to_rich(blocks, details))


@dataclass(frozen=True)
class Printing:
    json: Annotated[bool, _flag("--json", "Print JSON instead of tables.")] = False
    details: Annotated[bool, _flag("--details", _DETAILS)] = False

    def show(self, result: "Result", logged: Sequence[str], opening: str = "") -> None:
        """`opening` has been printed already."""
        from hookedmesa.reports.json_text import json_text
        from hookedmesa.reports.notes import loading_notes

        if self.json:
            typer.echo(json_text(result.to_dict()), nl=False)
        else:
            lead, *rest = result.describe()
            _print(
                [replace(lead, text=lead.text.removeprefix(opening).strip()), *rest], self.details
            )
        own = tuple(printable(text) for policy in result.run.policies for text in policy.notes)
        # The tables show these already, unless they are read somewhere else.
        again = loading_notes(result.run) if self.json or not _streams_meet() else []
        for line in [*(block.text for block in again), *(n for n in logged if not n.endswith(own))]:
            note(line)

    def advise(self, result: "Result", typed: Typed | None, folder: Path | None) -> None:
        """Among the tables a long command would be broken, and then it could not be pasted."""
        if self.json:
            return
        suggestions = result.suggestions(folder and Path(as_argument(folder)))
        commands = [(each.purpose, typed.line(each)) for each in suggestions] if typed else []
        commands = commands if self.details else commands[:MOST_SUGGESTED]
        has_more = not self.details and any(block.detail for block in result.describe())
        if folder is not None and len(commands) < 2:
            purpose = "For a page with pictures" if any(folder.glob("*/*.png")) else "For a page"
            if has_more:
                purpose += ", and all that --details prints"
            commands.insert(0, (purpose, shlex.join(["hookedmesa", "report", as_argument(folder)])))
        elif has_more:
            note("--details prints more.")
        # A name with control codes can be shown only escaped, and would then name no file.
        for purpose, alike in groupby((c for c in commands if c[1].isprintable()), itemgetter(0)):
            note(f"{purpose}:")
            for _, command in alike:
                note(command)

    def present(
        self, compute: Callable[[], "Result"], typed: Typed | None = None, run: Path | None = None
    ) -> None:
        """`run` is the folder of the saved run that the result is about."""
        with working() as logged:
            result = compute()
        self.show(result, logged)
        self.advise(result, typed, run)


@dataclass(frozen=True)
class Output:
    printing: Printing
    out: Annotated[Path | None, _flag("DIR", _OUT)] = None
    overwrite: Annotated[bool, _flag("--overwrite", "Replace an earlier run in --out.")] = False

    def present(
        self,
        compute: Callable[[], "Result"],
        command: str | None,
        typed: Typed | None = None,
        works_in: Sequence[Path] = (),
        streams: bool = False,
    ) -> None:
        """Run under a progress display, save, and print.

        Args:
            compute: Gives the result.
            command: Names the folder when there is no --out. With None, nothing is saved then.
            typed: For the commands that the result suggests. Without it, they are left out.
            works_in: Folders that `compute` writes to.
            streams: Whether what `compute` announces opens its answer, and so is printed at once.
        """
        from hookedmesa.progress import announcing_to
        from hookedmesa.reports.document import Block
        from hookedmesa.reports.manifest import check_output_folder, refuse_to_replace

        if self.out is None and command is None:
            return self.printing.present(compute, typed)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = self.out or Path("runs", f"{command}-{stamp}")
        earlier = check_output_folder(folder, self.overwrite)
        for path in works_in:
            refuse_to_replace(path, folder)
        said: list[str] = []

        def open_with(opening: str) -> None:
            said.append(opening)
            # A reader who has left the pipe still wants the run saved.
            with suppress(SystemExit):
                _print([Block("lead", opening)])

        with (
            on_reading(lambda path: refuse_to_replace(path, folder)),
            announcing_to(open_with if streams and not self.printing.json else None),
            working() as logged,
        ):
            result = compute()
        try:
            self.printing.show(result, logged, *said)
        # The answer comes first, since pictures take seconds. The run is saved whoever reads it.
        finally:
            folder = self._saved(result, folder, earlier)
        note(f"Saved to {folder}")
        return self.printing.advise(result, typed, folder)

    def _saved(self, result: "Result", folder: Path, earlier: object) -> Path:
        from hookedmesa.files import SavedBeside
        from hookedmesa.reports.manifest import present_run

        try:
            # A run that was saved there in the meantime is not the one that the user meant.
            return result.save(folder, self.overwrite and present_run(folder) == earlier)
        except SavedBeside as taken:
            if self.out is not None:
                raise
            return taken.path
