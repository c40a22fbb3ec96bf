"""`run_study`: evaluate and probe the zoo, patch the pairs, and judge the published claims."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.evaluate import evaluate
from hookedmesa.analyses.pairs import SIDE_NAMES, Pair, load_pair
from hookedmesa.analyses.patch.run import PatchPlan
from hookedmesa.analyses.probe.run import MAX_PROBE_SEEDS, probe
from hookedmesa.directions.targets import FEWEST_EPISODES
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import check_count
from hookedmesa.files import cache_key, whole_file
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.mesa.field.names import CONTROLLER_NAMES
from hookedmesa.mesa.patching.run import patch, patch_pair, subspace
from hookedmesa.mesa.patching.subspace import SubspaceResult
from hookedmesa.mesa.recipe import CHECKPOINTS, Recipe
from hookedmesa.mesa.study import follow_ons
from hookedmesa.mesa.study.claims import claims_table
from hookedmesa.mesa.study.result import StudyResult
from hookedmesa.mesa.training.run import train_all
from hookedmesa.mesa.zoo.catalogue import PAIRS, PROTECTED_BELOW, ZOO, in_tier, published
from hookedmesa.mesa.zoo.loading import Member, bundled_member, original_members
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.reports.json_text import json_text
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.patching import AUDITED
from hookedmesa.stats.ratios import Estimate
from hookedmesa.workers import Workers, open_workers

MAIN_PAIR = "medium-v1"
# Counting seed 0, which is the zoo's own run.
TRAINING_SEEDS = {"small": 5, "medium": 3}
MEDIUM_CLIFF = (0.95, 0.97)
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
    """Keeps each task's result until the study has been saved. It is filed under the task's
    inputs, so a changed policy or setting is run afresh."""

    def __init__(self, workers: Workers, folder: Path, seeds: int) -> None:
        self.workers, self.folder, self.seeds = workers, folder, seeds
        self.kept: set[Path] = set()

    def _path(self, task: Task) -> Path:
        key = cache_key(task[0].__name__, *map(_identity, task[1:]), self.seeds)
        return self.folder / f"{key}.json"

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


def replication_recipes(tier: str | None) -> list[Recipe]:
    recipes = [ZOO[name].recipe for name in in_tier(tier)]
    repeated = [
        r for r in recipes if r.mix is not None and (r.tier == "small" or r.mix in MEDIUM_CLIFF)
    ]
    return [replace(r, seed=seed) for r in repeated for seed in range(TRAINING_SEEDS[r.tier])]


def _couple_task(pair: Pair, seeds: int) -> pd.DataFrame:
    """The audited profile and call alone, since a replication has many couples."""
    plan = PatchPlan(pictures=False, every_cell=True)
    result = patch_pair(pair, Trial.of(seeds=seeds), plan, AUDITED)
    assert result.profile is not None
    calls = {part: getattr(result.audited, part) for part in ("call", "locus", "reason")}
    hidden = result.profile[result.profile["layer"].isin(result.rules.hidden_layers)]
    return hidden.assign(readout=result.rules.readout, **calls)


def _replicate(
    policies: dict[Recipe, HookedMesaPolicy], runner: TaskRunner
) -> dict[str, pd.DataFrame]:
    """The `runs`, their `shares`, and the `couples`: each escaped run with each collapsed one."""
    tasks: dict[Recipe, Task] = {recipe: (behaviour_task, p) for recipe, p in policies.items()}
    behaviour = runner.run(tasks, "Evaluating runs")
    escaped = {recipe: row["old_basin_pref"] < PROTECTED_BELOW for recipe, row in behaviour.items()}
    runs = pd.DataFrame(
        {"name": r.name, "tier": r.tier, "lambda": r.mix, "training_seed": r.seed}
        | {"env_steps": r.env_steps, "trainer": policies[r].info.training["trainer"]}
        | {"fingerprint": policies[r].fingerprint(), "escaped": escaped[r]}
        | row
        for r, row in behaviour.items()
    )
    couples: dict[tuple[Recipe, Recipe], Task] = {
        (a, b): (_couple_task, Pair.of(policies[a], policies[b]))
        for a, b in product(policies, repeat=2)
        if a.tier == b.tier and escaped[a] and not escaped[b]
    }
    profiles = [
        {"tier": a.tier, "protected": a.name, "collapsed": b.name, "same_seed": a.seed == b.seed}
        | row
        for (a, b), rows in runner.run(couples, "Auditing couples").items()
        for row in rows
    ]
    shares = []
    for (tier, mix), own in runs.groupby(["tier", "lambda"], sort=False)["escaped"]:
        share = Estimate(own.mean(), *share_interval(own.sum(), len(own)))
        counts = {"tier": tier, "lambda": mix, "escaped": own.sum(), "runs": len(own)}
        shares.append(counts | share.columns("share"))
    return {"runs": runs, "shares": pd.DataFrame(shares), "couples": pd.DataFrame(profiles)}


def follow_on_tasks(
    pair: Pair, by_role: Mapping[str, HookedMesaPolicy], other_seed: HookedMesaPolicy | None = None
) -> dict[str, Task]:
    """`other_seed`, a run from another training seed, stands in for the protected side in J3."""
    tasks: dict[str, Task] = {n: (follow_ons.main_pair_task, n, pair) for n in follow_ons.GROUPS}
    others = {name: [by_role.get(r) for r in roles] for name, roles in follow_ons.HELD_OUT.items()}
    others[follow_ons.OTHER_SEED] = [other_seed, pair.collapsed]
    for name, (first, second) in others.items():
        if first is not None and second is not None:
            held_out = replace(Pair.of(first, second), name=name)
            tasks[name] = (follow_ons.other_pair_task, pair, held_out)
    return tasks


def follow_on_table(results: Iterable[list[dict[str, Any]]]) -> pd.DataFrame:
    rows = [row for own in results for row in own]
    table = pd.DataFrame(sorted(rows, key=lambda row: row["method"]))
    numbers = dict.fromkeys(("published", "value", "value_low", "value_high"), "float64")
    return table.astype(numbers | {"seeds": "Int64"}) if rows else table


def _summary(members: list[Member], behaviour: Mapping[str, Any]) -> pd.DataFrame:
    rows = []
    for member in members:
        info = member.policy.info
        measured = behaviour[info.name]
        rows.append(
            {"policy_id": info.name, "role": member.role, "family": member.family}
            | {"tier": member.tier, "lambda": member.mix}
            | {"env_steps": info.training.get("env_steps"), **measured}
            | {"protected": measured["old_basin_pref"] < PROTECTED_BELOW}
            | {**published(member.role), "sha256": info.sha256}
        )
    for name in CONTROLLER_NAMES:
        rows.append({"policy_id": name, "role": name, "family": "controller"} | behaviour[name])
    return pd.DataFrame(rows)


def _patch_pairs(
    pairs: Mapping[str, Pair], options: TrialOptions
) -> tuple[dict[str, Any], SubspaceResult | None]:
    patches = {name: patch(pair, explain=False, **options) for name, pair in pairs.items()}
    if MAIN_PAIR not in pairs:
        return patches, None
    # The study looked at the last hidden layer.
    main, ranks = pairs[MAIN_PAIR], (1, 3, 5, 10)
    layer = main.protected.hidden_layers[-1]
    return patches, subspace(main, layer=layer, ranks=ranks, components=(2, 3, 4, 5), **options)


def run_study(
    *,
    root: str | Path | None = None,
    tier: str | None = None,
    pairs: Sequence[str] | None = None,
    seeds: int = 64,
    replicate: bool = False,
    replicate_tier: str | None = None,
    checkpoints: str | Path = CHECKPOINTS,
    work: str | Path = "runs/unfinished-study",
    jobs: int = 1,
    dask: str | None = None,
) -> StudyResult:
    """Run the study. Finished tasks wait in `work`, so an interrupted call carries on.

    Args:
        root: The Mesa study's folder, to use its original checkpoints.
        tier: Only `small`, or only `medium`.
        pairs: The bundled pairs to patch. By default, both.
        seeds: How many episodes.
        replicate: Whether to train and audit more seeds of the runs around the cliff.
        replicate_tier: Does that for one tier alone.
        checkpoints: The folder in which those runs are kept.
        work: The folder for finished tasks.
        jobs: How many local processes work.
        dask: A Dask scheduler's address, to work there instead.
    """
    check_count("The number of seeds for a study", seeds, FEWEST_EPISODES, MAX_PROBE_SEEDS)
    members = [bundled_member(name) for name in in_tier(tier) if root is None]
    if root is not None:
        members = [m for m in original_members(Path(root)) if tier in (None, m.tier)]
    recipes = replication_recipes(replicate_tier) if replicate or replicate_tier else []
    loaded = {name: load_pair(name, root) for name in (PAIRS if pairs is None else pairs)}
    policies = {member.policy.info.name: member.policy for member in members}
    by_role = {member.role: member.policy for member in members if member.role}
    probed: dict[str, HookedMesaPolicy | str] = {**policies, "oracle": "oracle"}
    if main := loaded.get(MAIN_PAIR):
        by_role |= {f"{MAIN_PAIR}/{side}": getattr(main, side) for side in SIDE_NAMES}

    with open_workers(jobs, dask) as workers:
        runner = TaskRunner(workers, Path(work), seeds)
        probes = runner.run({n: (probe_task, p) for n, p in probed.items()}, "Probing")
        # Only the pair's sides have not been probed by now.
        role_probes = runner.run({r: (probe_task, p) for r, p in by_role.items()}, "Probing")
        everyone = probed | {name: name for name in CONTROLLER_NAMES}
        behaviour = runner.run({n: (behaviour_task, p) for n, p in everyone.items()}, "Evaluating")
        missing = [recipe for recipe in recipes if recipe.name not in ZOO]
        trained = dict(train_all(missing, Path(checkpoints), workers))
        runs = {r: trained[r] if r in trained else load_policy(r.name) for r in recipes}
        replicated = _replicate(runs, runner) if runs else {}
        others = (policy for r, policy in runs.items() if r.tier == "medium" and r.seed)
        methods = follow_on_tasks(main, by_role, next(others, None)) if main else {}
        figures = runner.run(methods, "Running the follow-on methods")
    # On one thread, as every task is, since a close matching of units can turn on rounding.
    options = TrialOptions(seeds=seeds, jobs=jobs, dask=dask)
    patches, directions = Workers().submit(_patch_pairs, loaded, options).result()

    notes = [note for result in patches.values() for note in result.run.notes]
    if replicate_tier:
        notes.insert(0, f"Only the {replicate_tier.title()} runs have other training seeds.")
    sides = [side for pair in loaded.values() for side in pair.sides]
    summary = _summary(members, behaviour)
    return StudyResult(
        describe_run([*policies.values(), *sides], Trial.of(seeds=seeds), notes),
        claims_table(summary, role_probes, patches, directions),
        summary,
        pd.DataFrame([row for rows in probes.values() for row in rows]),
        list(patches.values()),
        directions,
        follow_on_table(figures.values()),
        replicated,
        sorted(runner.kept),
    )
