"""Progress of long work. Silent unless a display is installed, as the command line does."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from rich.progress import Progress

from hookedmesa.errors import printable, set_within

_display: ContextVar[Progress | None] = ContextVar("progress_display", default=None)
_reader: ContextVar[Callable[[str], None] | None] = ContextVar("reader", default=None)


@contextmanager
def show_progress(display: Progress) -> Iterator[None]:
    with set_within(_display, display), display:
        yield


def hide_progress() -> None:
    """For a fork, which inherits the display but not the thread that may hold its lock."""
    _display.set(None)


@contextmanager
def track(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function that adds to the work done."""
    display = _display.get()
    if display is None:
        yield lambda _: None
        return
    task = display.add_task(printable(label), total=total)
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)


def announcing_to(reader: Callable[[str], None] | None) -> AbstractContextManager[None]:
    return set_within(_reader, reader)


def announce(opening: str) -> None:
    """The first words of the answer, while the rest is being worked out."""
    reader, display = _reader.get(), _display.get()
    if reader is None:
        return
    # While it is shown, a display takes over standard output.
    if display is not None:
        display.stop()
    reader(opening)
    if display is not None:
        display.start()
