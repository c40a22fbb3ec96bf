"""Work in copies of this process. They start at once, and know its lambdas and its imports."""

import gc
import multiprocessing
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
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


def global_random_state() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:], random.getstate(), torch.get_rng_state().numpy().tobytes()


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
    before = global_random_state()
    with suppress(Exception):
        result = packed(work())
        return result if global_random_state() == before else b""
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
