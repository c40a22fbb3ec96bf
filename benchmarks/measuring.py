"""Seconds and memory."""

import multiprocessing
import os
import select
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

SAMPLING_SECONDS = 0.3


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return median(seconds), result


def peak_gigabytes(process: int | str = "self") -> float:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def isolated(task: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(task, *args).result()


class Finished(NamedTuple):
    seconds: float
    peak_gb: float
    printed: str


def _held_gigabytes(process: psutil.Process) -> float:
    """With its workers. A page that they share counts once."""
    if not (workers := process.children(recursive=True)):
        return peak_gigabytes(process.pid)
    return sum(each.memory_full_info().pss for each in (process, *workers)) / 1e9


def run_python(arguments: Sequence[str]) -> Finished:
    """In a new process, with compiled modules as after an installation, and an empty cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
        settings = {"HOOKEDMESA_CACHE": folder, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": path}
        start, peak = time.perf_counter(), 0.0
        process = psutil.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | settings,
            stdout=output,
            stderr=errors,
        )
        ended = os.pidfd_open(process.pid)
        while not select.select([ended], [], [], SAMPLING_SECONDS)[0]:
            with suppress(psutil.Error, OSError, IndexError):
                peak = max(peak, _held_gigabytes(process))
        seconds = time.perf_counter() - start
        os.close(ended)
        output.seek(0)
        errors.seek(0)
        if process.wait():
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{errors.read()[-2000:]}")
        return Finished(seconds, peak, output.read())
