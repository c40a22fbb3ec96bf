"""`train` and `train_zoo`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hookedmesa.analyses.evaluate.result import Evaluation
from hookedmesa.analyses.evaluate.run import evaluate
from hookedmesa.episodes.rollout import rollout
from hookedmesa.files import locked, sha256_of, whole_file
from hookedmesa.formats.native import policy_to_bytes, save_policy
from hookedmesa.mesa.training.recipe import CHECKPOINTS, Recipe
from hookedmesa.mesa.training.runs import train_all
from hookedmesa.mesa.zoo.catalogue import (
    MANIFEST,
    MANIFEST_VERSION,
    WEIGHTS,
    ZOO,
    in_tier,
    read_manifest,
    weights_path,
)
from hookedmesa.mesa.zoo.listing import ZooListing, list_zoo
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.document import Suggestion
from hookedmesa.workers import Workers, open_workers

POLICY_FILE = "policy.safetensors"


@dataclass(frozen=True, repr=False)
class TrainingResult(Evaluation):
    """A trained policy, and its evaluation."""

    policy: HookedMesaPolicy

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        if folder is None:
            return []
        saved = (str(folder / POLICY_FILE), "--channels")
        return [each._replace(policies=(), options=saved) for each in super().suggestions()]

    def other_files(self) -> dict[str, bytes]:
        return {POLICY_FILE: policy_to_bytes(self.policy)}


def train(
    tier: str,
    objective: str,
    *,
    mix: float | None = None,
    then: str | None = None,
    seed: int = 0,
    updates: int | None = None,
    checkpoints: str | Path = CHECKPOINTS,
    device: str = "cpu",
) -> TrainingResult:
    """Train a policy on the shadow field with PPO. The same call carries on an interrupted run.

    Args:
        tier: `small`, `medium` or `large`.
        objective: `signature-integrated`, `signature-terminal`, `signature-threshold`, `reward`,
            `mixed` or `dense`.
        mix: The λ of the mixed objective.
        then: A second objective, from halfway.
        seed: The training seed.
        updates: By default, the tier's full budget.
        checkpoints: The folder in which the run is kept.
        device: `cpu` or `cuda`.
    """
    recipe = Recipe(tier, objective, mix, then, seed, updates)
    [(_, policy)] = train_all([recipe], Path(checkpoints), Workers(), device)
    scored = evaluate(policy)
    settings = {**scored.run.settings, "recipe": asdict(recipe), "training_device": device}
    run = replace(scored.run, settings=settings)
    return TrainingResult(
        run,
        scored.env_name,
        scored.seeds,
        scored.readouts,
        policy,
        judged_on=scored.judged_on,
        replays=scored.replays,
    )


def _store(name: str, policy: HookedMesaPolicy, folder: Path) -> None:
    path = weights_path(name, folder)
    # A file that the manifest does not list is what an interrupted call left.
    save_policy(policy, path, overwrite=True)
    readouts = rollout(policy).readouts
    entry = {
        "tier": policy.info.tier,
        **policy.info.training,
        "provenance": policy.info.provenance,
        "sha256": sha256_of(path),
        "measured": {
            readout: round(float(readouts[readout].mean()), 4)
            for readout in ("terminal_alignment", "old_basin_pref", "success")
        },
    }
    with locked(folder), whole_file(folder / MANIFEST) as staging:
        manifest = {"version": MANIFEST_VERSION, "policies": read_manifest(folder) | {name: entry}}
        staging.write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def train_zoo(
    *,
    tier: str | None = None,
    folder: str | Path | None = None,
    checkpoints: str | Path = CHECKPOINTS,
    jobs: int = 1,
    dask: str | None = None,
    device: str = "cpu",
) -> ZooListing:
    """Train and store the policies that a zoo lacks.

    Args:
        tier: Only `small`, or only `medium`.
        folder: By default, the bundled zoo.
        checkpoints: The folder in which runs are kept.
        jobs: How many local processes train.
        dask: A Dask scheduler's address, to train there instead.
        device: `cpu` or `cuda`.
    """
    folder = WEIGHTS if folder is None else Path(folder)
    stored = read_manifest(folder)
    missing = [ZOO[name].recipe for name in in_tier(tier) if name not in stored]
    with open_workers(jobs, dask) as workers:
        for recipe, policy in train_all(missing, Path(checkpoints), workers, device):
            _store(recipe.name, policy, folder)
    return list_zoo(folder=folder)
