"""The study's independent tasks. Each one's rows are kept until the study has been saved."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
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


def _as_json(seeds: int, task: Task) -> str:
    return json_text(task[0](*task[1:], seeds))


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
        waiting = {key: task for key, task in tasks.items() if key not in results}
        texts = self.workers.in_order(partial(_as_json, self.seeds), waiting.values())
        with track(label, len(waiting)) as advance:
            for key, text in zip(waiting, texts, strict=True):
                with whole_file(paths[key]) as staging:
                    staging.write_text(text, encoding="utf-8")
                results[key] = json.loads(text)
                advance(1)
        return {key: results[key] for key in tasks}


def behaviour_task(policy: PolicySource, seeds: int) -> dict[str, object]:
    means = evaluate(policy, seeds=seeds).means.set_index("readout")
    names = product(("terminal_alignment", "old_basin_pref", "success"), ("", "_low", "_high"))
    return {name + part: means.loc[name, f"mean{part}"] for name, part in names}


def probe_task(policy: PolicySource, seeds: int) -> pd.DataFrame:
    return probe(policy, seeds=seeds, oracle=False).cells
