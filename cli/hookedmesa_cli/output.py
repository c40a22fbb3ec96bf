"""Tables and JSON go to standard output; progress, notes and errors to standard error."""

import functools
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ParamSpec

import typer

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

P = ParamSpec("P")


def note(message: str) -> None:
    from hookedmesa.errors import printable

    typer.echo(printable(message), err=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        from hookedmesa.errors import InputError, on_the_command_line

        logger, handler = logging.getLogger("hookedmesa"), _Notes()
        logger.addHandler(handler)
        try:
            with on_the_command_line():
                command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            note(f"Error: {error}")
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            note("Interrupted.")
            raise typer.Exit(130) from None
        finally:
            logger.removeHandler(handler)

    return run


def _under_progress(compute: Callable[[], "Result"]) -> "Result":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from hookedmesa.progress import show_progress, track

    errors = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    display = Progress(*columns, console=errors, transient=True, refresh_per_second=4)
    with show_progress(display) if errors.is_terminal else nullcontext(), track("hookedmesa", None):
        return compute()


@dataclass(frozen=True)
class Printing:
    json: Annotated[
        bool, typer.Option("--json", help="Print JSON instead of tables.", rich_help_panel="Output")
    ] = False
    details: Annotated[
        bool,
        typer.Option("--details", help="Print every table and note.", rich_help_panel="Output"),
    ] = False

    def show(self, result: "Result") -> None:
        from rich.console import Console

        from hookedmesa.reports.json_text import json_text
        from hookedmesa.reports.terminal import to_rich

        if self.json:
            typer.echo(json_text(result.to_dict()), nl=False)
        else:
            Console().print(to_rich(result.describe(), self.details))

    def present(self, compute: Callable[[], "Result"]) -> None:
        self.show(_under_progress(compute))


@dataclass(frozen=True)
class Output:
    printing: Printing
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A new or empty folder. By default a new one under runs/, or none for eval.",
            rich_help_panel="Output",
        ),
    ] = None
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace an earlier run in --out.", rich_help_panel="Output"
        ),
    ] = False

    def present(
        self, compute: Callable[[], "Result"], command: str | None, works_in: Sequence[Path] = ()
    ) -> None:
        """Run under a progress display, save, and print.

        Args:
            compute: Gives the result.
            command: Names the folder when there is no --out. With None, nothing is saved then.
            works_in: Folders that `compute` writes to.
        """
        from hookedmesa.errors import on_reading
        from hookedmesa.reports.manifest import check_output_folder, refuse_to_replace

        if self.out is None and command is None:
            return self.printing.present(compute)
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        folder = self.out or Path("runs", f"{command}-{stamp}")
        check_output_folder(folder, self.overwrite)
        for path in works_in:
            refuse_to_replace(path, folder)
        with on_reading(lambda path: refuse_to_replace(path, folder)):
            result = _under_progress(compute)
        try:
            result.save(folder, self.overwrite)
        finally:
            # Even if saving failed, the answer is not lost.
            self.printing.show(result)
        return note(f"Saved to {folder}")
