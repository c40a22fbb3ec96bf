"""Training runs as resumable tasks. Only the caller's process touches the disk."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

from hookedmesa.mesa.training.checkpoint import (
    read_checkpoint,
    train_further,
    trained_policy,
    write_checkpoint,
)
from hookedmesa.mesa.training.recipe import Recipe
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.wrapping import resolve_device
from hookedmesa.progress import track
from hookedmesa.workers import Workers


def checkpoint_path(recipe: Recipe, folder: Path) -> Path:
    return folder / f"{recipe.name}.checkpoint"


def train_all(
    recipes: Sequence[Recipe], checkpoints: Path, workers: Workers, device: str = "cpu"
) -> Iterator[tuple[Recipe, HookedMesaPolicy]]:
    """Yield each policy as it finishes, carrying on from any checkpoint in `checkpoints`."""
    resolve_device(device)
    waiting = [
        (recipe, *read_checkpoint(recipe, checkpoint_path(recipe, checkpoints)))
        for recipe in recipes
    ]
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
                write_checkpoint(task.result(), checkpoint_path(recipe, checkpoints))
                # A run that has begun goes first, so that policies finish one after another.
                waiting.insert(0, (recipe, task.result(), done))
                advance(updates)
