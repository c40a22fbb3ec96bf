"""`train` and `train_zoo`: runs as tasks that carry on from a checkpoint.

A checkpoint travels to a worker and back as bytes. Only the caller's process touches the disk.
"""

import io
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from hookedmesa.analyses.evaluate import Evaluation, evaluate
from hookedmesa.errors import InputError, check_format_version, reading
from hookedmesa.files import POLICY_FILE, locked, sha256_of, whole_file
from hookedmesa.formats import container
from hookedmesa.formats.archives import load_tensors
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.mesa.recipe import CHECKPOINTS, Recipe
from hookedmesa.mesa.training.ppo import Trainer
from hookedmesa.mesa.zoo import catalogue
from hookedmesa.mesa.zoo.listing import ZooListing, list_zoo
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.wrapping import resolve_device
from hookedmesa.progress import track
from hookedmesa.reports.document import Suggestion
from hookedmesa.reports.json_text import plain
from hookedmesa.workers import Workers, open_workers

FORMAT = "hookedmesa-checkpoint"
FORMAT_VERSION = 1


def _trainer_state(recipe: Recipe, content: bytes) -> dict[str, Any]:
    saved = load_tensors(content)
    if saved["format"] != FORMAT:
        raise InputError("it is not a training checkpoint.")
    check_format_version("checkpoint", saved["version"], FORMAT_VERSION)
    if saved["recipe"] != asdict(recipe):
        raise InputError(f"it belongs to another run ({Recipe(**saved['recipe']).name}).")
    return dict(saved["trainer"])


def read_checkpoint(recipe: Recipe, path: Path) -> tuple[bytes | None, int]:
    """The checkpoint and its number of updates, or (None, 0) before the first."""
    if not path.exists():
        return None, 0
    with reading(path, "a training checkpoint"):
        content = path.read_bytes()
        return content, _trainer_state(recipe, content)["updates_done"]


def train_further(recipe: Recipe, checkpoint: bytes | None, updates: int, device: str) -> bytes:
    """Continue a run, or start it. The result does not depend on how a run is cut into calls."""
    trainer = Trainer(recipe, torch.device(device))
    if checkpoint is not None:
        trainer.load_state_dict(_trainer_state(recipe, checkpoint))
    for _ in range(updates):
        trainer.update()
    saved = {"format": FORMAT, "version": FORMAT_VERSION, "recipe": asdict(recipe)}
    stream = io.BytesIO()
    torch.save(saved | {"trainer": trainer.state_dict()}, stream)
    return stream.getvalue()


def trained_policy(recipe: Recipe, checkpoint: bytes) -> HookedMesaPolicy:
    trainer = Trainer(recipe, torch.device("cpu"))
    trainer.load_state_dict(_trainer_state(recipe, checkpoint))
    trainer.actor.zero_grad()
    steps, made_by = recipe.env_steps, f"hookedmesa {version('hookedmesa')}"
    training = {"recipe": asdict(recipe), "env_steps": steps, "trainer": made_by}
    provenance = f"Trained by hookedmesa for {steps:,} steps. Not the Mesa study's weights."
    info = PolicyInfo(
        recipe.name, "hookedmesa", tier=recipe.tier, provenance=provenance, training=training
    )
    return HookedMesaPolicy(trainer.actor, trainer.moments.mean, trainer.moments.std, info=info)


def train_all(
    recipes: Sequence[Recipe], checkpoints: Path, workers: Workers, device: str = "cpu"
) -> Iterator[tuple[Recipe, HookedMesaPolicy]]:
    """Yield each policy as it finishes, carrying on from any checkpoint in `checkpoints`."""
    resolve_device(device)
    paths = {recipe: checkpoints / f"{recipe.name}.checkpoint" for recipe in recipes}
    waiting = [(recipe, *read_checkpoint(recipe, path)) for recipe, path in paths.items()]
    running: dict[Future[bytes], tuple[Recipe, int, int]] = {}
    with track("Training", sum(recipe.total_updates for recipe in recipes)) as advance:
        advance(sum(done for _, _, done in waiting))
        while waiting or running:
            while waiting and len(running) < workers.capacity():
                recipe, checkpoint, done = waiting.pop(0)
                updates = min(recipe.settings.updates_per_checkpoint, recipe.total_updates - done)
                if checkpoint is not None and updates == 0:
                    yield recipe, trained_policy(recipe, checkpoint)
                else:
                    task = workers.submit(train_further, recipe, checkpoint, updates, device)
                    running[task] = (recipe, done + updates, updates)
            for task in wait(running, return_when=FIRST_COMPLETED).done:
                recipe, done, updates = running.pop(task)
                with whole_file(paths[recipe]) as staging:
                    staging.write_bytes(task.result())
                # A run that has begun goes first, so that policies finish one after another.
                waiting.insert(0, (recipe, task.result(), done))
                advance(updates)


@dataclass(frozen=True, repr=False)
class TrainingResult(Evaluation):
    """A trained policy, and its evaluation."""

    policy: HookedMesaPolicy

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        if folder is None:
            return []
        saved, own = str(folder / POLICY_FILE), super().suggestions()
        return [each._replace(policies=(), options=(saved, *each.options)) for each in own]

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
    # A NumPy number in the recipe would leave a checkpoint that cannot be read back.
    recipe = Recipe(*plain([tier, objective, mix, then, seed, updates]))
    [(_, policy)] = train_all([recipe], Path(checkpoints), Workers(), device)
    scored = evaluate(policy)
    settings = {**scored.run.settings, "recipe": asdict(recipe), "training_device": device}
    scored = replace(scored, run=replace(scored.run, settings=settings))
    return TrainingResult(**vars(scored), policy=policy)


def _store(name: str, policy: HookedMesaPolicy, folder: Path) -> None:
    path = catalogue.weights_path(name, folder)
    # A file that the manifest does not list is what an interrupted call left.
    container.write(path, policy_to_bytes(policy), overwrite=True)
    readouts = evaluate(policy).readouts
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
    with locked(folder), whole_file(folder / catalogue.MANIFEST) as staging:
        manifest = {
            "version": catalogue.MANIFEST_VERSION,
            "policies": catalogue.read_manifest(folder) | {name: entry},
        }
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
    folder = catalogue.WEIGHTS if folder is None else Path(folder)
    stored = catalogue.read_manifest(folder)
    missing = [catalogue.ZOO[name].recipe for name in catalogue.in_tier(tier) if name not in stored]
    with open_workers(jobs, dask) as workers:
        for recipe, policy in train_all(missing, Path(checkpoints), workers, device):
            _store(recipe.name, policy, folder)
    return list_zoo(folder=folder)
