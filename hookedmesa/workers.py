"""Where independent tasks run: in this process, in local processes, or on a Dask cluster."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

from hookedmesa.errors import InputError, check_count

MAX_JOBS = 256
T = TypeVar("T")


def _on_one_thread(task: Callable[..., T], *args: Any) -> T:
    """Sums round differently with more threads, and results must not depend on where they ran."""
    torch.set_num_threads(1)
    with threadpool_limits(1):
        return task(*args)


@dataclass(frozen=True)
class Workers:
    """Tasks get and return values, never paths, so workers need no shared disk."""

    executor: Executor | None = None
    capacity: Callable[[], int] = lambda: 1

    def submit(self, task: Callable[..., T], *args: Any) -> Future[T]:
        if self.executor is not None:
            return self.executor.submit(_on_one_thread, task, *args)
        future: Future[T] = Future()
        threads = torch.get_num_threads()
        try:
            future.set_result(_on_one_thread(task, *args))
        finally:
            torch.set_num_threads(threads)
        return future


@contextmanager
def _dask_workers(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError as error:
        raise InputError("--dask needs Dask: pip install 'dask[distributed]'") from error
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        yield Workers(
            client.get_executor(pure=False), lambda: max(1, sum(client.nthreads().values()))
        )


@contextmanager
def open_workers(jobs: int = 1, dask: str | None = None) -> Iterator[Workers]:
    check_count("The number of jobs", jobs, 1, MAX_JOBS)
    if dask is not None:
        with _dask_workers(dask) as workers:
            yield workers
    elif jobs == 1:
        yield Workers()
    else:
        # Ctrl-C ends workers quietly; the caller reports it.
        pool = ProcessPoolExecutor(
            jobs,
            multiprocessing.get_context("spawn"),
            signal.signal,
            (signal.SIGINT, signal.SIG_DFL),
        )
        try:
            yield Workers(pool, lambda: jobs)
        finally:
            pool.shutdown(cancel_futures=True)
