"""The study's independent tasks, and running them on workers.

Each takes policies and gives JSON, which is kept until the study has been saved.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from hookedmesa.analyses.evaluate.run import evaluate
from hookedmesa.analyses.pairs import SIDE_NAMES, Pair
from hookedmesa.analyses.patch.run import PatchPlan
from hookedmesa.analyses.probe.run import probe
from hookedmesa.analyses.subspace.view import Shape
from hookedmesa.episodes.trial import Trial
from hookedmesa.files import whole_file
from hookedmesa.formats.sources import PolicySource
from hookedmesa.mesa.field.paths import Paths
from hookedmesa.mesa.patching.result import PatchResult
from hookedmesa.mesa.patching.run import patch, patch_pair
from hookedmesa.mesa.patching.subspace import SubspaceResult, subspace
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.reports.json_text import json_text, plain
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, Cell, Measurements, PerSeed, Rules
from hookedmesa.workers import Workers

Subject = HookedMesaPolicy | Pair | str | tuple[Pair, Pair]
Task = tuple[Callable[[Any, int], str], Subject]
Key = TypeVar("Key")


def _identity(subject: Subject) -> str:
    if isinstance(subject, tuple):
        return " ".join(map(_identity, subject))
    if isinstance(subject, Pair):
        return f"{subject.name} {_identity(subject.protected)} {_identity(subject.collapsed)}"
    if isinstance(subject, str):
        return subject
    return f"{subject.info.name} {subject.info.source} {subject.fingerprint()}"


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


def behaviour_task(policy: PolicySource, seeds: int) -> str:
    means = evaluate(policy, seeds=seeds).means.set_index("readout")
    row: dict[str, object] = {}
    for name in ("terminal_alignment", "old_basin_pref", "success"):
        row |= {name + part: means.loc[name, f"mean{part}"] for part in ("", "_low", "_high")}
    return json_text(row)


def probe_task(policy: PolicySource, seeds: int) -> str:
    return json_text(probe(policy, seeds=seeds, oracle=False).cells)


def patch_task(pair: Pair, seeds: int) -> str:
    result = patch(pair, seeds=seeds, explain=False)
    assert isinstance(result, PatchResult) and result.measured is not None
    paths = result.pictures["trajectories"]
    assert isinstance(paths, Paths)
    fields = {name: getattr(result, name) for name in ("name", "sides", "conditions", "matching")}
    fields["measured"] = plain(result.measured) | {"patched": list(result.measured.patched.items())}
    stored = {"run": result.run.to_json(), "rules": result.rules.to_json(), "paths": paths.table}
    return json_text(fields | stored)


def patch_result(text: str) -> PatchResult:
    """The inverse of `patch_task`."""
    fields = json.loads(text)
    stored = fields["measured"]

    def arrays(readouts: Mapping[str, list[float]]) -> PerSeed:
        return {name: np.array(values) for name, values in readouts.items()}

    patched = {Cell(*cell): arrays(readouts) for cell, readouts in stored["patched"]}
    sides = arrays(stored["first"]), arrays(stored["second"])
    measured = Measurements(stored["seeds"], tuple(stored["judged"]), *sides, patched)
    return PatchResult(
        Run.from_json(fields["run"]),
        fields["name"],
        tuple(fields["sides"]),
        Rules.from_json(fields["rules"]),
        measured.summary,
        measured,
        pd.DataFrame(fields["matching"]),
        pictures={"trajectories": Paths(pd.DataFrame(fields["paths"]))},
        conditions=fields["conditions"],
    )


def subspace_task(pair: Pair, seeds: int) -> str:
    """At the last hidden layer, where the study looked."""
    layer = pair.protected.hidden_layers[-1]
    result = subspace(pair, layer=layer, ranks=(1, 3, 5, 10), components=(2, 3, 4, 5), seeds=seeds)
    tables = {name: getattr(result, name) for name in ("cells", "controls", "shapes")}
    return json_text(tables | {"run": result.run.to_json()})


def subspace_result(text: str) -> SubspaceResult:
    """The inverse of `subspace_task`, less the bases."""
    stored = json.loads(text)
    tables = pd.DataFrame(stored["cells"]), pd.DataFrame(stored["controls"])
    shapes = {protocol: Shape(**shape) for protocol, shape in stored["shapes"].items()}
    return SubspaceResult(Run.from_json(stored["run"]), *tables, shapes, {}, SIDE_NAMES)


def couple_task(pair: Pair, seeds: int) -> str:
    """The audited profile and call alone, since a replication has many couples."""
    plan = PatchPlan(pictures=False, every_matching=True)
    result = patch_pair(pair, Trial.of(seeds=seeds), plan, AUDITED)
    profile, rules = result.profile, result.rules
    assert profile is not None
    calls = {part: getattr(result.audited, part) for part in ("call", "locus", "reason")}
    hidden = profile[profile["layer"].isin(rules.hidden_layers)]
    return json_text(hidden.assign(readout=rules.readout, **calls))
