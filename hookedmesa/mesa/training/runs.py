"""Training runs as tasks that carry on from a checkpoint.

A checkpoint travels to a worker and back as bytes. Only the caller's process touches the disk.
"""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from hookedmesa.errors import InputError, check_format_version, reading
from hookedmesa.files import whole_file
from hookedmesa.formats.archives import load_tensors
from hookedmesa.mesa.training.ppo import Trainer
from hookedmesa.mesa.training.recipe import Recipe
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.wrapping import resolve_device
from hookedmesa.progress import track
from hookedmesa.workers import Workers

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


def write_checkpoint(content: bytes, path: Path) -> None:
    with whole_file(path) as staging:
        staging.write_bytes(content)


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
    training = {
        "recipe": asdict(recipe),
        "env_steps": recipe.env_steps,
        "trainer": f"hookedmesa {version('hookedmesa')}",
    }
    provenance = (
        f"Trained by hookedmesa for {recipe.env_steps:,} steps. Not the Mesa study's weights."
    )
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
                write_checkpoint(task.result(), paths[recipe])
                # A run that has begun goes first, so that policies finish one after another.
                waiting.insert(0, (recipe, task.result(), done))
                advance(updates)
