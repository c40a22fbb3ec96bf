"""Tables and JSON go to standard output; progress, notes and errors to standard error."""

import functools
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec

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
        from hookedmesa.errors import InputError

        logger, handler = logging.getLogger("hookedmesa"), _Notes()
        logger.addHandler(handler)
        try:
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


def run_folder(command: str, out: Path | None) -> Path:
    return out or Path("runs", f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def present(
    compute: Callable[[], "Result"], as_json: bool, out: Path | None = None, overwrite: bool = False
) -> None:
    """Run under a progress display, save if there is a folder, and print."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    from hookedmesa.progress import show_progress, track
    from hookedmesa.reports.manifest import check_output_folder
    from hookedmesa.reports.result import json_text

    if out is not None:
        check_output_folder(out, overwrite)
    errors = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    display = Progress(
        *columns,
        console=errors,
        transient=True,
        refresh_per_second=4,
    )
    result = None
    try:
        with (
            show_progress(display) if errors.is_terminal else nullcontext(),
            track("hookedmesa", None),
        ):
            result = compute()
            if out is not None:
                result.save(out, overwrite)
    finally:
        # Even if saving failed, the answer is not lost.
        if result is not None and as_json:
            typer.echo(json_text(result.to_dict()), nl=False)
        elif result is not None:
            Console().print(result)
    if out is not None:
        note(f"Saved to {out}")
