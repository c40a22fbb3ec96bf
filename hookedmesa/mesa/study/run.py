"""`run_study`: evaluate and probe the zoo, patch the pairs, and judge the published claims."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.pairs import SIDE_NAMES, Pair, load_pair
from hookedmesa.analyses.probe.run import MAX_PROBE_SEEDS
from hookedmesa.directions.targets import FEWEST_EPISODES
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import check_count
from hookedmesa.mesa.field.environment import CONTROLLERS
from hookedmesa.mesa.patching.run import patch
from hookedmesa.mesa.patching.subspace import SubspaceResult, subspace
from hookedmesa.mesa.recipe import CHECKPOINTS
from hookedmesa.mesa.study import replication
from hookedmesa.mesa.study.claims import claims_table
from hookedmesa.mesa.study.follow_ons.methods import follow_on_tasks
from hookedmesa.mesa.study.follow_ons.scoring import follow_on_table
from hookedmesa.mesa.study.result import StudyResult
from hookedmesa.mesa.study.tasks import TaskRunner, behaviour_task, probe_task
from hookedmesa.mesa.zoo.catalogue import PAIRS, PROTECTED_BELOW, in_tier, published
from hookedmesa.mesa.zoo.loading import Member, bundled_member, original_members
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.workers import Workers, open_workers

MAIN_PAIR = "medium-v1"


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
    for name in CONTROLLERS:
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
    recipes = replication.replication_recipes(replicate_tier) if replicate or replicate_tier else []
    loaded = {name: load_pair(name, root) for name in (PAIRS if pairs is None else pairs)}
    main = loaded.get(MAIN_PAIR)
    policies = {member.policy.info.name: member.policy for member in members}
    by_role = {member.role: member.policy for member in members if member.role}
    probed: dict[str, HookedMesaPolicy | str] = {**policies, "oracle": "oracle"}
    if main is not None:
        by_role |= {f"{MAIN_PAIR}/{side}": getattr(main, side) for side in SIDE_NAMES}

    with open_workers(jobs, dask) as workers:
        runner = TaskRunner(workers, Path(work), seeds)
        probes = runner.run({n: (probe_task, p) for n, p in probed.items()}, "Probing")
        # Only the pair's sides have not been probed by now.
        role_probes = runner.run({r: (probe_task, p) for r, p in by_role.items()}, "Probing")
        everyone = probed | {name: name for name in CONTROLLERS}
        behaviour = runner.run({n: (behaviour_task, p) for n, p in everyone.items()}, "Evaluating")
        runs = replication.trained_runs(recipes, Path(checkpoints), runner)
        replicated = replication.replicate(runs, runner) if runs else {}
        others = (policy for r, policy in runs.items() if r.tier == "medium" and r.seed)
        methods = follow_on_tasks(main, by_role, next(others, None)) if main else {}
        follow_ons = runner.run(methods, "Running the follow-on methods")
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
        follow_on_table(follow_ons.values()),
        replicated,
        sorted(runner.kept),
    )
