"""Seconds and memory, and the records of benchmarks that score many cases."""

import json
import math
import multiprocessing
import os
import select
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import pandas as pd
import psutil

SAMPLING_SECONDS = 0.3


def public_agents(folders: Sequence[Path]) -> dict[str, Path]:
    """By names such as `Hopper/sac`, from folders laid out as ENV/ALGORITHM/ENV.zip."""
    files = (file for folder in folders for file in sorted(folder.glob("*/*/*.zip")))
    return {f"{file.stem.rpartition('-')[0]}/{file.parent.name}": file for file in files}


def recorded(name: str, cases: Mapping[str, Any], score: Callable[[Any], dict]) -> pd.DataFrame:
    """A line for each case in results/NAME.jsonl. Those that it has are not run again."""
    path = Path(__file__).with_name("results") / f"{name}.jsonl"
    path.touch()
    done = {json.loads(line)["case"] for line in path.read_text().splitlines()}
    for case in (case for case in cases if case not in done):
        line = json.dumps({"case": case} | score(cases[case]))
        print(line, flush=True)
        with path.open("a") as stream:
            stream.write(line + "\n")
    return pd.read_json(path, lines=True)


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
    # When it first printed anything, at the latest.
    first_words: float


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
        start, peak, first_words = time.perf_counter(), 0.0, math.inf
        process = psutil.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | settings,
            stdout=output,
            stderr=errors,
        )
        ended = os.pidfd_open(process.pid)
        while not select.select([ended], [], [], SAMPLING_SECONDS)[0]:
            if os.fstat(output.fileno()).st_size:
                first_words = min(first_words, time.perf_counter() - start)
            with suppress(psutil.Error, OSError, IndexError):
                peak = max(peak, _held_gigabytes(process))
        seconds = time.perf_counter() - start
        os.close(ended)
        output.seek(0)
        errors.seek(0)
        if process.wait():
            raise RuntimeError(f"{' '.join(arguments)} failed:\n{errors.read()[-2000:]}")
        return Finished(seconds, peak, output.read(), min(first_words, seconds))
