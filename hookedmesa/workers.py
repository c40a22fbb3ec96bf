"""Where independent tasks run: in this process, in local processes, or on a Dask cluster."""

import copyreg
import io
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from hookedmesa.errors import InputError, check_count, option

MAX_JOBS = 256
_WHY = "It may have run out of memory, or the simulator may have crashed."
T = TypeVar("T")
Item = TypeVar("Item")


class WorkerError(ChildProcessError):
    """A worker ended in the middle of a task."""


def died() -> WorkerError:
    return WorkerError(f"A worker process died. {_WHY} {option('jobs', 'N')} sets their number.")


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums round differently with more threads, and results must not depend on where they ran."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)


def _on_one_thread(task: Callable[..., T], *args: Any) -> T:
    with one_thread():
        return task(*args)


def packed(value: object) -> bytes:
    """A pickle. Tensors and NumPy's numbers take ten times as long by their own methods."""
    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {
        torch.Tensor: lambda tensor: (torch.as_tensor, (tensor.numpy(),)),
        np.float64: lambda number: (np.float64, (float(number),)),
    }
    pickler.dump(value)
    return stream.getvalue()


@dataclass(frozen=True)
class Workers:
    """Tasks get and return values, never paths, so workers need no shared disk."""

    executor: Executor | None = None
    capacity: Callable[[], int] = lambda: 1

    def submit(self, task: Callable[..., T], *args: Any) -> Future[T]:
        if self.executor is not None:
            return self.executor.submit(_on_one_thread, task, *args)
        future: Future[T] = Future()
        future.set_result(_on_one_thread(task, *args))
        return future


def in_order(
    workers: Workers,
    task: Callable[[Item], T],
    items: Iterable[Item],
    patience: float | None = None,
) -> Iterator[T]:
    """Each item's result. Few are run ahead, so that results do not pile up."""
    waiting = deque[Future[T]]()
    for item in items:
        waiting.append(workers.submit(task, item))
        if len(waiting) > 2 * workers.capacity():
            yield waiting.popleft().result(patience)
    while waiting:
        yield waiting.popleft().result(patience)


@contextmanager
def _dask_workers(address: str) -> Iterator[Workers]:
    try:
        import distributed
    except ImportError as error:
        raise InputError(f"{option('dask')} needs Dask: pip install 'dask[distributed]'") from error
    dask: Any = distributed
    try:
        client = dask.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        try:
            yield Workers(
                client.get_executor(pure=False), lambda: max(1, sum(client.nthreads().values()))
            )
        except dask.KilledWorker as error:
            raise WorkerError(f"Every Dask worker that took a task died. {_WHY}") from error


def _unpack_and_run(task: bytes, item: object) -> bytes:
    return packed(pickle.loads(task)(item))


def on_cluster(address: str, task: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Each item's result, in order. Each gets its own copy of `task`, even among threads."""
    with _dask_workers(address) as workers:
        try:
            sent = cloudpickle.dumps(task)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The environment or a policy cannot be sent to Dask: {error}"
            ) from error
        yield from map(pickle.loads, in_order(workers, partial(_unpack_and_run, sent), items))


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def begin_worker(prepare: Callable[[], None] | None) -> None:
    # The parent reports Ctrl-C, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if prepare is not None:
        prepare()


@contextmanager
def local_pool(
    jobs: int, method: str = "spawn", prepare: Callable[[], None] | None = None
) -> Iterator[Workers]:
    """No process outlives the block, whatever it was doing."""
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context(method), begin_worker, (prepare,))
    try:
        yield Workers(pool, lambda: jobs)
    except BrokenProcessPool as error:
        raise died() from error
    finally:
        for process in list(pool._processes.values()):
            process.kill()
        # Otherwise the pool waits for ever for the rest of a result that was being sent.
        pool._result_queue._writer.close()  # type: ignore[attr-defined]
        pool.shutdown(cancel_futures=True)


@contextmanager
def open_workers(jobs: int = 1, dask: str | None = None) -> Iterator[Workers]:
    check_count("The number of jobs", jobs, 1, MAX_JOBS)
    local = nullcontext(Workers()) if jobs == 1 else local_pool(jobs)
    with local if dask is None else _dask_workers(dask) as workers:
        yield workers
