"""Running cells on workers, and keeping each result until the study has been saved."""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from hookedmesa.analyses.pairs import Pair
from hookedmesa.files import whole_file
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.workers import Workers

Subject = HookedMesaPolicy | Pair | str | tuple[Pair, Pair]
Task = tuple[Callable[[Any, int], str], Subject]
Key = TypeVar("Key")


def _identity(subject: Subject) -> str:
    if isinstance(subject, tuple):
        return " ".join(map(_identity, subject))
    if isinstance(subject, Pair):
        return f"{subject.name} {_identity(subject.protected)} {_identity(subject.collapsed)}"
    return (
        subject
        if isinstance(subject, str)
        else f"{subject.info.name} {subject.info.source} {subject.fingerprint()}"
    )


class TaskRunner:
    """A result is filed under its task's inputs, so a changed policy or setting is run afresh."""

    def __init__(self, workers: Workers, folder: Path, seeds: int) -> None:
        self.workers, self.folder, self.seeds = workers, folder, seeds
        self.kept: set[Path] = set()

    def _path(self, task: Task) -> Path:
        inputs = f"{version('hookedmesa')} {task[0].__name__} {_identity(task[1])} {self.seeds}"
        return self.folder / f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.json"

    def run(self, tasks: Mapping[Key, Task], label: str) -> dict[Key, str]:
        paths = {key: self._path(task) for key, task in tasks.items()}
        self.kept |= set(paths.values())
        results: dict[Key, str] = {}
        for key, path in paths.items():
            with suppress(OSError, ValueError):
                text = path.read_text(encoding="utf-8")
                json.loads(text)
                results[key] = text
        waiting = [key for key in tasks if key not in results]
        running: dict[Future[str], Key] = {}
        with track(label, len(waiting)) as advance:
            while waiting or running:
                while waiting and len(running) < self.workers.capacity():
                    key = waiting.pop(0)
                    running[self.workers.submit(*tasks[key], self.seeds)] = key
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    key = running.pop(future)
                    results[key] = future.result()
                    with whole_file(paths[key]) as staging:
                        staging.write_text(results[key], encoding="utf-8")
                    advance(1)
        return {key: results[key] for key in tasks}
