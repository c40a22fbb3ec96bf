"""A training run's saved state, as bytes that can travel to a worker and back."""

import io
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
