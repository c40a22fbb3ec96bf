"""Running a command, and what it prints and saves.

Tables and JSON go to standard output. Where the files are, and what to run next, follow.
"""

import functools
import inspect
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from hookedmesa.errors import on_reading, printable
from hookedmesa_cli.call import Call
from hookedmesa_cli.flags import Flag, as_argument
from hookedmesa_cli.messages import note, working

if TYPE_CHECKING:
    from hookedmesa.reports.document import Block
    from hookedmesa.reports.result import Result

MOST_SUGGESTED = 4
Command = Callable[..., "Result"]


def command(
    *flags: Flag, saves: bool = True, streams: bool = False
) -> Callable[[Command], Command]:
    """Make a command of a function that takes a `Call` and the API's keywords, and gives a result.

    Args:
        flags: In the order of the help.
        saves: Whether a command that has --out is also saved without it, under runs/.
        streams: Whether what the function announces opens its answer, and so is printed at once.
    """

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def run(**typed: Any) -> "Result":
            stdout = sys.stdout
            # The user's code may print, from its import to the viewer's replay.
            with redirect_stdout(sys.stderr) if typed["json"] else nullcontext():
                call = Call(flags, typed, stdout)
                if saves and "out" in typed and call.folder is None:
                    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
                    call.folder = Path("runs", f"{function.__name__}-{stamp}")
                return _present(call, lambda: function(call, **call.keywords(flags)), streams)

        parameters = [flag.parameter() for flag in flags]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _present(call: Call, compute: Callable[[], "Result"], streams: bool) -> "Result":
    """Run under a progress display, print, and save."""
    from hookedmesa.progress import announcing_to
    from hookedmesa.reports.document import Block
    from hookedmesa.reports.manifest import check_output_folder

    earlier = call.folder and check_output_folder(call.folder, call.given["overwrite"])
    said: list[str] = []

    def open_with(opening: str) -> None:
        said.append(opening)
        # A reader who has left the pipe still wants the run saved.
        with suppress(SystemExit):
            _print([Block("lead", opening)])

    with (
        on_reading(call.uses),
        announcing_to(open_with if streams and not call.given["json"] else None),
        working() as logged,
    ):
        result = call.watched(compute())
    try:
        _show(call, result, logged, *said)
    # The answer comes first, since pictures take seconds. The run is saved whoever reads it.
    finally:
        if call.folder is not None:
            call.saved_run = _save(call, result, call.folder, earlier)
    if call.folder is not None:
        note(f"Saved to {call.saved_run}")
    if not call.given["json"]:
        _advise(call, result)
    return result


def _save(call: Call, result: "Result", folder: Path, earlier: object) -> Path:
    from hookedmesa.files import SavedBeside
    from hookedmesa.reports.manifest import present_run

    try:
        # A run that was saved there in the meantime is not the one that the user meant.
        return result.save(folder, call.given["overwrite"] and present_run(folder) == earlier)
    except SavedBeside as taken:
        if "out" in call.given:
            raise
        return taken.path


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


def _show(call: Call, result: "Result", logged: Sequence[str], opening: str = "") -> None:
    """`opening` has been printed already."""
    from hookedmesa.reports.json_text import json_text
    from hookedmesa.reports.notes import loading_notes

    if call.given["json"]:
        typer.echo(json_text(result.to_dict()), call.stdout, nl=False)
    else:
        lead, *rest = result.describe()
        lead = replace(lead, text=lead.text.removeprefix(opening).strip())
        _print([lead, *rest], call.given["details"])
    own = tuple(printable(text) for policy in result.run.policies for text in policy.notes)
    # The tables show these already, unless they are read somewhere else.
    again = loading_notes(result.run) if call.given["json"] or not _streams_meet() else []
    for line in [*(block.text for block in again), *(n for n in logged if not n.endswith(own))]:
        note(line)


def _advise(call: Call, result: "Result") -> None:
    """Among the tables a long command would be broken, and then it could not be pasted."""
    folder, details = call.saved_run, call.given["details"]
    suggestions = result.suggestions(folder and Path(as_argument(folder)))
    commands = [(s.purpose, call.line(s)) for s in suggestions] if call.carried is not None else []
    commands = commands if details else commands[:MOST_SUGGESTED]
    has_more = not details and any(block.detail for block in result.describe())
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
        for _, line in alike:
            note(line)
