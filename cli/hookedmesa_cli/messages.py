"""What goes to standard error: progress, notes and errors."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import ParamSpec

import typer

P = ParamSpec("P")


def note(message: str) -> None:
    from hookedmesa.errors import printable

    typer.echo(printable(message), err=True)


def reporting_errors(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        from hookedmesa.errors import InputError, on_the_command_line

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

    from hookedmesa.errors import printable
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
