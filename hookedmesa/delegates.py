"""Objects that live in forks of this process, and are called in step with it."""

import multiprocessing
import os
import pickle
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

from hookedmesa import forks
from hookedmesa.workers import begin_worker, died, one_thread, packed

# How long an object may take to close.
CLOSING_SECONDS = 1.0
AWAKE_SECONDS = 0.002
Call = tuple[Callable[..., Any], tuple[Any, ...]]


def _received(line: Connection) -> bytes:
    """Waking a core that has gone to sleep takes longer than a short step, so it waits awake."""
    waiting, until = select.poll(), time.perf_counter() + AWAKE_SECONDS
    waiting.register(line, select.POLLIN)
    while not waiting.poll(0) and time.perf_counter() < until:
        os.sched_yield()
    return line.recv_bytes()


class Delegate:
    """Its object is made and called here, when an answer is wanted."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._calls = make, list[Call]()

    @cached_property
    def _object(self) -> Any:
        return self._make()

    def ask(self, function: Callable[..., Any], *args: Any) -> None:
        """For `function(object, *args)`."""
        self._calls.append((function, args))

    def answer(self) -> Any:
        calls, self._calls = self._calls, []
        for function, args in calls:
            last = function(self._object, *args)
        return last

    def close(self) -> None:
        if "_object" in vars(self):
            self._object.close()


def _serve(make: Callable[[], Any], line: Connection) -> None:
    begin_worker(forks.settle_in)
    with one_thread(), closing(Delegate(make)) as own:
        while message := _received(line):
            own.ask(*pickle.loads(message))
            line.send_bytes(forks.attempt(own.answer))


class _Forked(Delegate):
    """Where the fork cannot answer, the object is made here after all, and given every call."""

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__(make)
        context = multiprocessing.get_context("fork")
        self._line, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, far_end))
        with far_end:
            self._process.start()

    def ask(self, function: Callable[..., Any], *args: Any) -> None:
        super().ask(function, *args)
        # A closed line is as it should be, and a broken one shows in the answer.
        with suppress(OSError):
            self._line.send_bytes(packed((function, *args)))

    def answer(self) -> Any:
        if not self._line.closed:
            try:
                if answer := _received(self._line):
                    return pickle.loads(answer)
            except (EOFError, ConnectionError) as error:
                raise died() from error
            self._end()
        return super().answer()

    def _end(self) -> None:
        with suppress(OSError), self._line:
            self._line.send_bytes(b"")
        self._process.join(CLOSING_SECONDS)
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        self._end()
        super().close()


@contextmanager
def delegates(makers: Sequence[Callable[[], Any]]) -> Iterator[list[Delegate]]:
    """One for each maker of an object that has `close`. The first stays in this process."""
    kinds = [Delegate, *[_Forked] * (len(makers) - 1)]
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(kind(make)))
            for kind, make in zip(kinds, makers, strict=True)
        ]
