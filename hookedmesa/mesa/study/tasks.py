"""The study's independent tasks. Each one's rows are kept until the study has been saved."""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from hookedmesa.analyses.evaluate import evaluate
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.probe.run import probe
from hookedmesa.files import whole_file
from hookedmesa.formats.sources import PolicySource
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.reports.json_text import json_text
from hookedmesa.workers import Workers

Subject = HookedMesaPolicy | Pair | str
# A function, and what it takes before the number of seeds. It gives what can be written as JSON.
Task = tuple[Callable[..., object], *tuple[Subject, ...]]
Key = TypeVar("Key")


def _identity(subject: Subject) -> str:
    if isinstance(subject, Pair):
        return f"{subject.name} {_identity(subject.protected)} {_identity(subject.collapsed)}"
    if isinstance(subject, str):
        return subject
    return f"{subject.info.name} {subject.info.source} {subject.fingerprint()}"


def _as_json(function: Callable[..., object], *arguments: object) -> str:
    return json_text(function(*arguments))


class TaskRunner:
    """A result is filed under its task's inputs, so a changed policy or setting is run afresh."""

    def __init__(self, workers: Workers, folder: Path, seeds: int) -> None:
        self.workers, self.folder, self.seeds = workers, folder, seeds
        self.kept: set[Path] = set()

    def _path(self, task: Task) -> Path:
        subjects = " ".join(map(_identity, task[1:]))
        inputs = f"{version('hookedmesa')} {task[0].__name__} {subjects} {self.seeds}"
        return self.folder / f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.json"

    def run(self, tasks: Mapping[Key, Task], label: str) -> dict[Key, Any]:
        paths = {key: self._path(task) for key, task in tasks.items()}
        self.kept |= set(paths.values())
        results = {}
        for key, path in paths.items():
            with suppress(OSError, ValueError):
                results[key] = json.loads(path.read_bytes())
        waiting = [key for key in tasks if key not in results]
        running: dict[Future[str], Key] = {}
        with track(label, len(waiting)) as advance:
            while waiting or running:
                while waiting and len(running) < self.workers.capacity():
                    key = waiting.pop(0)
                    running[self.workers.submit(_as_json, *tasks[key], self.seeds)] = key
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    key = running.pop(future)
                    with whole_file(paths[key]) as staging:
                        staging.write_text(future.result(), encoding="utf-8")
                    results[key] = json.loads(future.result())
                    advance(1)
        return {key: results[key] for key in tasks}


def behaviour_task(policy: PolicySource, seeds: int) -> dict[str, object]:
    means = evaluate(policy, seeds=seeds).means.set_index("readout")
    names = product(("terminal_alignment", "old_basin_pref", "success"), ("", "_low", "_high"))
    return {name + part: means.loc[name, f"mean{part}"] for name, part in names}


def probe_task(policy: PolicySource, seeds: int) -> pd.DataFrame:
    return probe(policy, seeds=seeds, oracle=False).cells
