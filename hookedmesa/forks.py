"""Work in copies of this process. They start at once, and know its lambdas and its imports."""

import gc
import multiprocessing
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import takewhile
from typing import Any, TypeVar

import joblib
import numpy as np
import torch

from hookedmesa.progress import hide_progress
from hookedmesa.workers import in_order, local_pool, packed

MOST_BY_DEFAULT = 16
Item = TypeVar("Item")
Result = TypeVar("Result")
_inherited: list[Callable[[Any], Any]] = []


def available(jobs: int | None) -> int:
    """How many forks may run. Only on Linux is it safe to fork a process that has used torch."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon or _inherited:
        return 1
    return jobs or min(int(joblib.cpu_count()), MOST_BY_DEFAULT)


class _GlobalStreams:
    """Tells whether anything has drawn from them, by drawing in step with copies of its own.

    A fork may spoil them so, and it takes a twentieth of the time of comparing their states.
    """

    def __init__(self) -> None:
        self._python, self._numpy = random.Random(), np.random.RandomState()
        self._python.setstate(random.getstate())
        self._numpy.set_state(np.random.get_state())
        self._torch = torch.Generator().set_state(torch.get_rng_state())

    def are_untouched(self) -> bool:
        return (
            random.random() == self._python.random()
            and np.random.random() == self._numpy.random()
            and torch.rand(1).equal(torch.rand(1, generator=self._torch))
        )


_streams = cache(_GlobalStreams)


def settle_in(task: Callable[[Any], Any] = bool) -> None:
    """What a new fork does first."""
    # A progress display stands in for these, with a lock that the parent may have held.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    hide_progress()
    # A collection would write to every inherited object, and so copy it.
    gc.freeze()
    _inherited.append(task)


def attempt(work: Callable[[], object]) -> bytes:
    """The pickled result, or nothing if the parent must do the work itself: because it fails,
    cannot be pickled, or draws from a global random stream, which every fork would repeat. The
    parent then gets what one process gives, tracebacks included."""
    streams = _streams()
    with suppress(Exception):
        result = packed(work())
        return result if streams.are_untouched() else b""
    return b""


def _attempt_inherited(item: object) -> bytes:
    return attempt(partial(_inherited[0], item))


def results(
    task: Callable[[Item], Result], items: Sequence[Item], jobs: int, patience: float | None = None
) -> Iterator[Result]:
    """Each item's, in order, up to an `attempt` that fails or takes over `patience` seconds."""
    with local_pool(jobs, "fork", partial(settle_in, task)) as workers, suppress(TimeoutError):
        yield from map(
            pickle.loads, takewhile(bool, in_order(workers, _attempt_inherited, items, patience))
        )
