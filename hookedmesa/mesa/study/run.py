"""`run_study`: evaluate and probe the zoo, patch the pairs, and judge the published claims."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.pairs import Pair, load_pair
from hookedmesa.analyses.probe.run import MAX_PROBE_SEEDS
from hookedmesa.directions.targets import FEWEST_EPISODES
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import check_count
from hookedmesa.mesa.field.environment import CONTROLLERS
from hookedmesa.mesa.recipe import CHECKPOINTS
from hookedmesa.mesa.study import replication, tasks
from hookedmesa.mesa.study.claims import claims_table
from hookedmesa.mesa.study.follow_ons.report import follow_on_table, follow_on_tasks
from hookedmesa.mesa.study.result import StudyResult
from hookedmesa.mesa.study.tasks import Task, TaskRunner
from hookedmesa.mesa.zoo.catalogue import PAIRS, PROTECTED_BELOW, ZOO, in_tier
from hookedmesa.mesa.zoo.loading import Member, bundled_members, original_members
from hookedmesa.workers import open_workers

SUBSPACE_PAIR = "medium-v1"


def _tasks(members: list[Member], pairs: dict[str, Pair]) -> dict[tuple[str, str], Task]:
    """By kind and name, the longest first, so that workers finish together."""
    listed: dict[tuple[str, str], Task] = {}
    for name in sorted(pairs):
        listed["patch", name] = (tasks.patch_task, pairs[name])
    if SUBSPACE_PAIR in pairs:
        pair = pairs[SUBSPACE_PAIR]
        listed["subspace", SUBSPACE_PAIR] = (tasks.subspace_task, pair)
        listed["side", f"{SUBSPACE_PAIR}/protected"] = (tasks.probe_task, pair.protected)
        listed["side", f"{SUBSPACE_PAIR}/collapsed"] = (tasks.probe_task, pair.collapsed)
    for member in members:
        listed["probe", member.policy.info.name] = (tasks.probe_task, member.policy)
        listed["behaviour", member.policy.info.name] = (tasks.behaviour_task, member.policy)
    listed["probe", "oracle"] = (tasks.probe_task, "oracle")
    return listed | {("behaviour", name): (tasks.behaviour_task, name) for name in CONTROLLERS}


def _summary(members: list[Member], behaviour: Mapping[str, Any]) -> pd.DataFrame:
    rows = []
    for member in members:
        info, entry = member.policy.info, ZOO.get(member.role or "")
        measured = behaviour[info.name]
        rows.append(
            {"policy_id": info.name, "role": member.role, "family": member.family}
            | {"tier": member.tier, "lambda": member.mix}
            | {"env_steps": info.training.get("env_steps"), **measured}
            | {"protected": measured["old_basin_pref"] < PROTECTED_BELOW}
            | {"published_alignment": entry and entry.published_alignment}
            | {"published_basin_pref": entry and entry.published_basin_pref, "sha256": info.sha256}
        )
    rows += [
        {"policy_id": n, "role": n, "family": "controller"} | behaviour[n] for n in CONTROLLERS
    ]
    return pd.DataFrame(rows)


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
    names, notes = in_tier(tier), []
    recipes = replication.replication_recipes(replicate_tier) if replicate or replicate_tier else []
    if root is None:
        members = bundled_members(names)
        if missing := sorted(set(names) - {member.role for member in members}):
            notes.append(f"Not yet trained, and so left out: {', '.join(missing)}.")
    else:
        members = [m for m in original_members(Path(root)) if tier in (None, m.tier)]
    if replicate_tier:
        notes.append(f"Only the {replicate_tier.title()} runs have other training seeds.")
    loaded = {name: load_pair(name, root) for name in (PAIRS if pairs is None else pairs)}

    with open_workers(jobs, dask) as workers:
        runner = TaskRunner(workers, Path(work), seeds)
        done = runner.run(_tasks(members, loaded), "Running the study")
        runs = replication.trained_runs(recipes, Path(checkpoints), runner) if recipes else {}
        replicated = replication.replicate(runs, runner) if runs else {}
        follow_ons = {}
        if SUBSPACE_PAIR in loaded:
            roles = {member.role: member.policy for member in members if member.role}
            others = (policy for r, policy in runs.items() if r.tier == "medium" and r.seed)
            methods = follow_on_tasks(loaded[SUBSPACE_PAIR], roles, next(others, None))
            follow_ons = runner.run(methods, "Running the follow-on methods")

    def results(kind: str) -> Mapping[str, Any]:
        return {name: json.loads(text) for (each, name), text in done.items() if each == kind}

    probes = {n: pd.DataFrame(rows) for n, rows in {**results("probe"), **results("side")}.items()}
    by_role = probes | {m.role: probes[m.policy.info.name] for m in members if m.role}
    patches = {name: tasks.patch_result(done["patch", name]) for name in loaded}
    stored = done.get(("subspace", SUBSPACE_PAIR))
    subspace = None if stored is None else tasks.subspace_result(stored)
    summary = _summary(members, results("behaviour"))

    sides = [side for pair in loaded.values() for side in pair.sides]
    notes += [note for result in patches.values() for note in result.run.notes]
    run = describe_run([*(m.policy for m in members), *sides], Trial.of(seeds=seeds), notes)
    probe_table = pd.DataFrame([row for rows in results("probe").values() for row in rows])
    claims = claims_table(summary, by_role, patches, subspace)
    return StudyResult(
        run,
        claims,
        summary,
        probe_table,
        list(patches.values()),
        subspace,
        follow_on_table(follow_ons.values()),
        replicated,
        sorted(runner.kept),
    )
