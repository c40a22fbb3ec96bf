"""Dividing a run's episodes into batches, and running those here or on workers.

A row's action is rounded differently in another batch, and a chaotic task can turn that into
another episode. So the division never depends on the workers that there are.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from hookedmesa import forks
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.loop import Move, Watcher, run_batch
from hookedmesa.episodes.tape import Reel
from hookedmesa.episodes.taping import Taping
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Step
from hookedmesa.progress import track
from hookedmesa.workers import WorkerError, on_cluster, one_thread

FEWEST_ROWS = 8
# The simulation for which one more fork pays.
SECONDS_A_FORK = 0.2
# With more arms, a batch holds few of them, since each has a cost at every step.
MOST_MIXED_ARMS = 4

Places = Int[Tensor, " _row"]


class _Played(NamedTuple):
    readouts: Readouts
    tallies: list[Tensor]
    reels: list[Reel]


@dataclass(frozen=True)
class _Task:
    actor: Callable[[Step], Move]
    trial: Trial
    watchers: Sequence[Watcher]
    needs_masks: bool

    @property
    def tallies(self) -> list[Tensor]:
        return [watcher.tally for watcher in self.watchers if watcher.tally is not None]

    def __call__(
        self,
        places: Places,
        advance: Callable[[float], None] = lambda steps: None,
        processes: int = 1,
    ) -> _Played:
        taping = [] if self.trial.tape is None else [Taping(self.trial.tape)]
        watchers = [*self.watchers, *taping]
        readouts = run_batch(
            self.actor, self.trial, places, watchers, self.needs_masks, advance, processes
        )
        reels = [reel for each in taping for reel in each.reels(readouts)]
        return _Played(readouts, [tally[places] for tally in self.tallies], reels)


def _shares(total: int, arms: int, most_rows: int) -> list[Places]:
    """An even number of like batches."""
    order = np.arange(total)
    # Neighbouring episodes are often alike in length, so shuffling evens out the batches.
    order = np.random.default_rng(0).permutation(order) if arms <= MOST_MIXED_ARMS else order
    parts = np.array_split(order, 2 * math.ceil(total / (2 * most_rows)))
    return [torch.from_numpy(np.sort(part)) for part in parts]


def _processes(trial: Trial, episodes: int, most: int) -> int:
    """How many to share that many episodes among."""
    worthwhile = trial.jobs or int(trial.env.rough_seconds(episodes) / SECONDS_A_FORK)
    if (
        min(most, worthwhile) > 1
        and (count := min(most, worthwhile, forks.available(trial.jobs))) > 1
    ):
        # Someone who asked for workers wants to hear that one died. Anyone else wants the answer.
        with nullcontext() if trial.jobs else suppress(WorkerError):
            return count if trial.env.survives_forks() else 1
    return 1


def _elsewhere(task: _Task, batches: list[Places]) -> Generator[_Played, None, None]:
    """The first so many batches: all, or none if workers would not help."""
    if task.trial.dask is not None:
        yield from on_cluster(task.trial.dask, task, batches)
    elif (jobs := _processes(task.trial, sum(map(len, batches)), len(batches))) > 1:
        yield from forks.results(task, batches, jobs)


def run_episodes(
    actor: Callable[[Step], Move],
    trial: Trial,
    arms: int = 1,
    watchers: Sequence[Watcher] = (),
    needs_masks: bool = False,
    label: str = "Running episodes",
    portable: bool = False,
) -> list[Readouts]:
    """Run every seed once for each arm, and give each arm's readouts.

    A `portable` actor keeps nothing that anyone reads later, so whole batches can go to workers.
    Otherwise it stays here with the watchers, and only the simulators are shared out.
    """
    env, total = trial.env, arms * len(trial.seeds)
    env.check_repeats()
    masks = needs_masks or any(watcher.needs_masks for watcher in watchers)
    task, parts = _Task(actor, trial, watchers, masks), list[_Played]()
    portable &= trial.device.type == "cpu" and len(task.tallies) == len(watchers)
    # Copies that share state could meet in the threads of one Dask worker.
    portable &= env.max_rows > 1
    most_rows = min(env.worker_rows or 0, env.max_rows)
    is_shared = portable and min(most_rows, total // 2) >= FEWEST_ROWS
    batches: list[Places] = list(torch.arange(total, device=trial.device).split(env.max_rows))
    batches = _shares(total, arms, most_rows) if is_shared else batches
    with (
        track(label, total * env.max_steps) as advance,
        one_thread() if is_shared else nullcontext(),
    ):
        with closing(_elsewhere(task, batches)) as results:
            for places, played in zip(batches * portable, results, strict=False):
                for tally, rows in zip(task.tallies, played.tallies, strict=True):
                    tally[places] = rows
                parts.append(played)
                advance(len(places) * env.max_steps)
        for places in batches[len(parts) :]:
            processes = 1 if is_shared else _processes(trial, len(places), len(places) // 2)
            parts.append(task(places, advance, processes))
    if trial.tape is not None:
        trial.tape.reels.extend(reel for part in parts for reel in part.reels)
    order = torch.cat(batches).argsort().cpu().numpy()
    joined = join_readouts([part.readouts for part in parts])
    readouts = {name: column[order] for name, column in joined.items()}
    for name, column in readouts.items():
        if not np.isfinite(column).all():
            raise InputError(f"The readout {name!r} is NaN or infinite in some episodes.")
    for watcher in watchers:
        readouts |= watcher.readouts()
    by_arm = {name: column.reshape(arms, -1) for name, column in readouts.items()}
    return [{name: table[arm] for name, table in by_arm.items()} for arm in range(arms)]
