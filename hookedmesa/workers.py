"""Where independent tasks run: in this process, in local processes, or on a Dask cluster."""

import copyreg
import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar

import cloudpickle
import numpy as np
import torch
from joblib import cpu_count
from joblib.externals.loky.backend import get_context
from threadpoolctl import threadpool_limits

from hookedmesa.errors import InputError, check_count, option
from hookedmesa.progress import hide_progress

MAX_JOBS, MOST_BY_DEFAULT = 256, 16
# An analysis runs many sweeps, and its workers wait this long for the next.
IDLE_SECONDS = 5.0
_LIBRARIES = sys.stdlib_module_names | {
    *(
        "hookedmesa",
        "hookedmesa_cli",
        "numpy",
        "torch",
        "gymnasium",
        "ale_py",
        "minigrid",
        "cloudpickle",
    ),
    *("stable_baselines3", "sb3_contrib"),
}
_WHY = "It may have run out of memory, or the simulator may have crashed."
T = TypeVar("T")
Item = TypeVar("Item")
# In a worker, how many there are.
_jobs = 0


class WorkerError(ChildProcessError):
    """A worker ended in the middle of a task."""


def default_jobs() -> int:
    return min(int(cpu_count()), MOST_BY_DEFAULT)


def own_cores() -> int:
    """This process's share, for a simulator with threads. A cluster's worker takes one."""
    if multiprocessing.parent_process() and not _jobs:
        return 1
    return max(1, int(cpu_count()) // max(1, _jobs))


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums round differently with more threads, and results must not depend on where they ran."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Tensors and NumPy's numbers take ten times as long by their own methods."""

    dispatch_table: ClassVar[dict[type, Any]] = {
        **cloudpickle.Pickler.dispatch_table,
        **copyreg.dispatch_table,
        torch.Tensor: lambda tensor: (torch.as_tensor, (tensor.numpy(force=True),)),
        np.float64: lambda number: (np.float64, (float(number),)),
    }


def packed(value: object) -> bytes:
    _Packer(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def users_modules(value: object, skipping: tuple[type, ...] = ()) -> set[str]:
    """The modules of all functions and classes in `value` that are not a known library's."""
    found = set[str]()

    class Scanner(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, (torch.Tensor, np.ndarray, *skipping)):
                return 0
            is_code = isinstance(part, FunctionType | type)
            module = str((part if is_code else type(part)).__module__)
            if module.partition(".")[0] in _LIBRARIES:
                return None
            found.add(module)
            return 0

    try:
        Scanner(io.BytesIO()).dump(value)
    # Only a user's object fails to pickle, and it may fail in any way.
    except Exception:
        found.add("__main__")
    return found


@contextmanager
def sending_source_of(modules: Iterable[str]) -> Iterator[None]:
    """Within this block, code that is not installed is pickled as it now is, with its globals.

    That is the code of these modules, and if there are any, of all in the current folder.
    """
    named, own = {name.partition(".")[0] for name in modules}, set[ModuleType]()
    for name, module in list(sys.modules.items()) if named else ():
        path = "." not in name and name not in _LIBRARIES and vars(module).get("__file__")
        if path and "-packages" not in path and (name in named or Path.cwd() in Path(path).parents):
            own.add(module)
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


def _on_one_thread(task: Callable[..., T], *args: Any) -> T:
    with one_thread():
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
        with threadpool_limits(1):
            future.set_result(_on_one_thread(task, *args))
        return future

    def in_order(self, task: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """Each item's result. Few are run ahead, so that results do not pile up."""
        waiting = deque[Future[T]]()
        for item in items:
            waiting.append(self.submit(task, item))
            if len(waiting) > 2 * self.capacity():
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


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


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _begin_worker(parent: int, jobs: int) -> None:
    global _jobs
    _jobs = jobs
    # The parent reports Ctrl-C, and ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # A fork inherits a progress display in place of these, with a lock that may be held.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    hide_progress()
    # A collection would write to every inherited object, and so copy it.
    gc.freeze()
    torch.set_num_threads(1)
    threadpool_limits(1)


class _Pool(ProcessPoolExecutor):
    """
    Args:
        jobs: How many processes.
        forks: Forks start at once. But they share open files, repeat random streams and lack
            threads, so they run no code of the user's.
        owner: The next block with this very object may have the same processes.
    """

    idle: ClassVar[list["_Pool"]] = []

    def __init__(self, jobs: int, forks: bool, owner: object) -> None:
        # Unlike Python's own, loky's new processes do not run the user's script again.
        context = multiprocessing.get_context("fork") if forks else get_context("loky")
        super().__init__(jobs, context, _begin_worker, (os.getpid(), jobs))
        self.kind, self.owner = (jobs, forks), owner
        self._timer: threading.Timer | None = None

    @classmethod
    def taken(cls, jobs: int, forks: bool, owner: object) -> "_Pool":
        for pool in list(cls.idle):
            if pool.kind != (jobs, forks) or pool.owner is not owner:
                pool.end_if_idle()
            elif pool._claim():
                return pool
        return cls(jobs, forks, owner)

    def _claim(self) -> bool:
        """Of this thread and the timer's, only one can."""
        try:
            self.idle.remove(self)
        except ValueError:
            return False
        assert self._timer is not None
        self._timer.cancel()
        return True

    def rest(self) -> None:
        self._timer = threading.Timer(IDLE_SECONDS, self.end_if_idle)
        self._timer.daemon = True
        self.idle.append(self)
        self._timer.start()

    def end_if_idle(self) -> None:
        if self._claim():
            self.end()

    def end(self) -> None:
        for process in list(self._processes.values()):
            process.terminate()
        # Otherwise the pool waits for ever for the rest of a result that was being sent.
        self._result_queue._writer.close()  # type: ignore[attr-defined]
        self.shutdown(cancel_futures=True)


@contextmanager
def open_workers(
    jobs: int = 1, dask: str | None = None, *, forks: bool = False, owner: object = None
) -> Iterator[Workers]:
    """Without an `owner`, or after any error, no process outlives the block. See `_Pool`."""
    check_count("The number of jobs", jobs, 1, MAX_JOBS)
    if dask is not None:
        with _dask_workers(dask) as workers:
            yield workers
    elif jobs == 1 or multiprocessing.current_process().daemon:
        yield Workers()
    else:
        # Only on Linux is it safe to fork a process that has used torch.
        pool = _Pool.taken(jobs, forks and sys.platform == "linux", owner)
        finish = pool.end
        try:
            yield Workers(pool, lambda: jobs)
            finish = pool.end if owner is None else pool.rest
        except BrokenProcessPool as error:
            remedy = f"{option('jobs', 'N')} sets their number."
            raise WorkerError(f"A worker process died. {_WHY} {remedy}") from error
        finally:
            finish()
