"""The episode loop. Every rollout and sweep is an actor passed to `run_episodes`."""

from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.record import Readouts, Recorder
from hookedmesa.errors import InputError
from hookedmesa.policy.hook_point import Step
from hookedmesa.progress import track

Actor = Callable[[Step], Tensor]

# Looking at which rows have finished makes the host wait for an accelerator, so it is done rarely.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 25}


@torch.no_grad()
def run_episodes(
    actor: Actor,
    env: Environment,
    seeds: list[int],
    device: torch.device,
    recorder: Recorder | None = None,
    label: str = "Running episodes",
) -> Readouts:
    """Run one episode for each seed, at most `env.max_rows` at a time. Rows stay in order."""
    readouts: Readouts = {}
    with track(label, len(seeds) * env.max_steps) as advance:
        for first in range(0, len(seeds), env.max_rows):
            chunk = seeds[first : first + env.max_rows]
            for rows, values in _run_chunk(actor, env, chunk, first, device, recorder, advance):
                table = torch.stack([value.double() for value in values.values()]).cpu().numpy()
                for name, column in zip(values, table, strict=True):
                    if name not in readouts:
                        readouts[name] = np.empty(len(seeds))
                    readouts[name][rows.cpu().numpy()] = column
    for name, column in readouts.items():
        if not np.isfinite(column).all():
            raise InputError(f"The readout {name!r} is NaN or infinite in some episodes.")
    return readouts


def _run_chunk(
    actor: Actor,
    env: Environment,
    seeds: list[int],
    first_row: int,
    device: torch.device,
    recorder: Recorder | None,
    advance: Callable[[float], None],
) -> Iterator[tuple[Int[Tensor, " row"], dict[str, Tensor]]]:
    """Yield the batch's rows and readouts whenever some finish; a row's last ones are final."""
    check_every = STEPS_BETWEEN_CHECKS[device.type] if env.runs_on_device else 1
    rows = torch.arange(first_row, first_row + len(seeds), device=device)
    row_seeds = torch.tensor(seeds, device=device)
    # NaN and infinity survive a sum, so one number stands for every action so far.
    action_sum = torch.zeros((), dtype=torch.float64, device=device)
    with closing(env.start(seeds, device)) as batch:
        for number in range(env.max_steps):
            obs = batch.observe().to(device)
            action = actor(Step(number, rows, row_seeds, obs, batch.running.to(device)))
            action_sum += action.sum()
            checks = (number + 1) % check_every == 0 or number + 1 == env.max_steps
            if checks and not np.isfinite(action_sum.item()):
                raise InputError(f"An action was NaN or infinite by step {number}.")
            state = batch.state()
            reward = batch.step(action)
            if recorder is not None:
                recorder.add(number, rows, {"obs": obs, "action": action, "reward": reward} | state)
            advance(len(seeds))
            if checks and not batch.running.all():
                yield rows, batch.readouts()
                kept = batch.running.nonzero()[:, 0]
                if len(kept) == 0:
                    advance(len(seeds) * (env.max_steps - number - 1))
                    return
                batch.keep(kept)
                rows, row_seeds = rows[kept], row_seeds[kept]
        yield rows, batch.readouts()
