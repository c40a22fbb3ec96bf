"""The episode loop. It steps one batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import mapped

# Looking at which rows have finished makes the host wait for an accelerator, so it is done rarely.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 25}
Start = Callable[[list[int], torch.device], Batch]


class Move(NamedTuple):
    """What an actor does at a step, with the sites that were asked for and its memory before."""

    action: Shaped[Tensor, "row ..."]
    kept: dict[str, Tensor] = {}  # noqa: RUF012
    memory: Float[Tensor, "row memory"] | None = None


class Watcher:
    """Sees every step of a sweep, and changes nothing."""

    # The sites that it wants in each move.
    sites: Sequence[str] = ()
    needs_masks: bool = False
    # If all that it keeps is this, with a row for each episode, it can follow them to a worker.
    tally: Tensor | None = None

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        """The environment has not yet been sent the action."""

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        """It has."""

    def readouts(self) -> Readouts:
        """Further readouts, for each arm's seeds in turn."""
        return {}


def run_batch(
    actor: Callable[[Step], Move],
    trial: Trial,
    places: Int[Tensor, " row"],
    watchers: Sequence[Watcher],
    needs_masks: bool,
    advance: Callable[[float], None],
    start: Start,
) -> Readouts:
    """The readouts of the episodes at `places`, which rise, and count each arm's seeds in turn."""
    readouts: Readouts = defaultdict(lambda: np.empty(len(places)))
    seeds = [trial.seeds[place % len(trial.seeds)] for place in places.tolist()]
    with closing(start(seeds, trial.device)) as batch, torch.no_grad():
        for present, values in _steps(batch, actor, trial, places, watchers, needs_masks, advance):
            table = torch.stack([value.double() for value in values.values()]).cpu().numpy()
            rows = torch.searchsorted(places, present).cpu().numpy()
            for name, column in zip(values, table, strict=True):
                readouts[name][rows] = column
    return dict(readouts)


def _steps(
    batch: Batch,
    actor: Callable[[Step], Move],
    trial: Trial,
    places: Int[Tensor, " row"],
    watchers: Sequence[Watcher],
    needs_masks: bool,
    advance: Callable[[float], None],
) -> Iterator[tuple[Int[Tensor, " row"], dict[str, Tensor]]]:
    """Yield the batch's places and readouts whenever some finish; a row's last ones are final."""
    env, device, started = trial.env, trial.device, len(places)
    check_every = STEPS_BETWEEN_CHECKS[device.type] if env.runs_on_device else 1
    arms, rows = places // len(trial.seeds), places % len(trial.seeds)
    seeds = torch.tensor(trial.seeds, device=device)[rows]
    # NaN and infinity survive a sum, so one number stands for every action so far.
    action_sum = torch.zeros((), dtype=torch.float64, device=device)
    running = batch.running
    for number in range(env.max_steps):
        seen = (batch.observe(), running, batch.masks() if needs_masks else None)
        if device.type != "cpu":
            seen = mapped(lambda tensor: tensor.to(device), seen)
        step = Step(number, rows, seeds, *seen[:2], arms, places, batch.infos(), seen[2])
        move = actor(step)
        action_sum += move.action.sum()
        checks = (number + 1) % check_every == 0 or number + 1 == env.max_steps
        if checks and not np.isfinite(action_sum.item()):
            raise InputError(f"An action was NaN or infinite by step {number}.")
        for watcher in watchers:
            watcher.before(step, move, batch)
        reward = batch.step(move.action)
        for watcher in watchers:
            watcher.after(step, reward, batch)
        advance(started)
        running = batch.running
        if checks and not running.all():
            yield places, batch.readouts()
            kept = running.nonzero()[:, 0]
            if len(kept) == 0:
                advance(started * (env.max_steps - number - 1))
                return
            batch.keep(kept)
            running = running[kept]
            rows, seeds, arms, places = rows[kept], seeds[kept], arms[kept], places[kept]
    yield places, batch.readouts()
