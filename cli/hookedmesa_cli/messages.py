"""What goes to standard error: progress, notes and errors."""

import functools
import logging
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import ParamSpec

import typer

from hookedmesa.errors import InputError, on_the_command_line, printable

P = ParamSpec("P")


def note(message: str) -> None:
    typer.echo(printable(message), err=True)


class _Terminated(KeyboardInterrupt):
    """Not a SystemExit, which counts as a failure of the user's code."""


def stop_on_sigterm() -> None:
    """As an exception, it lets workers be stopped and a save be undone. Forks just end."""
    parent = os.getpid()

    def stop(number: int, frame: object) -> None:
        raise _Terminated if os.getpid() == parent else SystemExit(128 + number)

    signal.signal(signal.SIGTERM, stop)


def reporting_errors(command: Callable[P, object]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            with on_the_command_line():
                command(*args, **kwargs)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            note(f"Error: {error}")
            raise typer.Exit(2) from None
        except KeyboardInterrupt as error:
            note("Interrupted.")
            raise typer.Exit(143 if isinstance(error, _Terminated) else 130) from None
        except SystemExit as error:
            # That is how rich ends when the reader of a pipe has left.
            if isinstance(error.__context__, BrokenPipeError):
                raise
            frames = traceback.extract_tb(error.__traceback__)
            last = [frame for frame in frames if not frame.filename.startswith("<frozen")][-1]
            note(
                f"Error: {last.filename}, line {last.lineno}, called exit({error.code!r}) before "
                "the command was done. Remove that call, or raise an exception there."
            )
            raise typer.Exit(2) from None

    return run


class _Held(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.append(record.getMessage())


@contextmanager
def working() -> Iterator[list[str]]:
    """Show progress, and collect what is logged, so that it can follow the answer.

    Meanwhile those notes stand above the bars, in time to stop a long run. If the work fails,
    they are printed.
    """
    from rich.console import Console, RenderableType
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.text import Text

    from hookedmesa.progress import show_progress, track

    logger, held, errors = logging.getLogger("hookedmesa"), _Held(), Console(stderr=True)

    class UnderNotes(Progress):
        def get_renderables(self) -> Iterable[RenderableType]:
            yield from (Text(printable(line)) for line in held.notes[-4:])
            yield from super().get_renderables()

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    display = UnderNotes(*columns, console=errors, transient=True, refresh_per_second=4)
    shown = show_progress(display) if errors.is_terminal else nullcontext()
    logger.addHandler(held)
    try:
        with shown, track("hookedmesa", None):
            yield held.notes
    except BaseException:
        for line in held.notes:
            note(line)
        raise
    finally:
        logger.removeHandler(held)
