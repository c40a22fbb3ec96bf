"""Does the cliff recur across training seeds, and what does the audit say of each couple?"""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.pairs import Pair
from hookedmesa.formats.sources import load_policy
from hookedmesa.mesa.study.cells import behaviour_cell, couple_cell
from hookedmesa.mesa.study.tasks import Task, TaskRunner
from hookedmesa.mesa.training.recipe import Recipe
from hookedmesa.mesa.training.runs import train_all
from hookedmesa.mesa.zoo.catalogue import PROTECTED_BELOW, ZOO, in_tier, read_manifest
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.bootstrap import share_interval

# Counting seed 0, which is the zoo's own run.
TRAINING_SEEDS = {"small": 5, "medium": 3}
MEDIUM_CLIFF = (0.95, 0.97)


def replication_recipes(tier: str | None) -> list[Recipe]:
    recipes = [ZOO[name].recipe for name in in_tier(tier)]
    repeated = [
        r for r in recipes if r.mix is not None and (r.tier == "small" or r.mix in MEDIUM_CLIFF)
    ]
    return [replace(r, seed=seed) for r in repeated for seed in range(TRAINING_SEEDS[r.tier])]


def trained_runs(
    recipes: list[Recipe], checkpoints: Path, runner: TaskRunner
) -> dict[Recipe, HookedMesaPolicy]:
    stored = read_manifest()
    trained = dict(
        train_all([r for r in recipes if r.name not in stored], checkpoints, runner.workers)
    )
    return {r: trained[r] if r in trained else load_policy(r.name) for r in recipes}


def _shares(runs: pd.DataFrame) -> pd.DataFrame:
    counts = runs.groupby(["tier", "lambda"], sort=False)["escaped"].agg(["sum", "size"])
    rows = [
        (*key, escaped, total, escaped / total, *share_interval(escaped, total))
        for key, escaped, total in zip(counts.index, counts["sum"], counts["size"], strict=True)
    ]
    return pd.DataFrame(
        rows, columns=["tier", "lambda", "escaped", "runs", "share", "share_low", "share_high"]
    )


def replicate(
    policies: dict[Recipe, HookedMesaPolicy], runner: TaskRunner
) -> dict[str, pd.DataFrame]:
    """The `runs`, their `shares`, and the `couples`: each escaped run with each collapsed one."""
    tasks: dict[Recipe, Task] = {recipe: (behaviour_cell, p) for recipe, p in policies.items()}
    behaviour = {r: json.loads(text) for r, text in runner.run(tasks, "Evaluating runs").items()}
    escaped = {recipe: row["old_basin_pref"] < PROTECTED_BELOW for recipe, row in behaviour.items()}
    runs = pd.DataFrame(
        {"name": r.name, "tier": r.tier, "lambda": r.mix, "training_seed": r.seed}
        | {"env_steps": r.env_steps, "trainer": policies[r].info.training["trainer"]}
        | {"fingerprint": policies[r].fingerprint(), "escaped": escaped[r]}
        | row
        for r, row in behaviour.items()
    )
    couples: dict[tuple[Recipe, Recipe], Task] = {
        (a, b): (couple_cell, Pair.of(policies[a], policies[b]))
        for a, b in product(policies, repeat=2)
        if a.tier == b.tier and escaped[a] and not escaped[b]
    }
    profiles = [
        {"tier": a.tier, "protected": a.name, "collapsed": b.name, "same_seed": a.seed == b.seed}
        | row
        for (a, b), text in runner.run(couples, "Auditing couples").items()
        for row in json.loads(text)
    ]
    return {"runs": runs, "shares": _shares(runs), "couples": pd.DataFrame(profiles)}
