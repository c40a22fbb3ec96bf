"""Dividing a run's episodes into batches, and running those here or on workers.

A row's action is rounded differently in another batch, and a chaotic task can turn that into
another episode. So the division never depends on the workers that there are.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from hookedmesa import forks
from hookedmesa.envs.forked_batch import ForkedBatch
from hookedmesa.envs.protocol import DidNotRepeatError
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.loop import Move, Start, Watcher, run_batch
from hookedmesa.episodes.tape import Reel
from hookedmesa.episodes.taping import Taping
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Step
from hookedmesa.progress import track
from hookedmesa.workers import WorkerError, on_cluster, one_thread

FEWEST_ROWS = 8
# The simulation for which one more fork pays: with batches of its own, and in step with this one.
SECONDS_APART, SECONDS_IN_STEP = 0.06, 0.15
# Each arm has a cost at every step.
MOST_ARMS_IN_A_BATCH = 16

Places = Int[Tensor, " _row"]
Advance = Callable[[float], None]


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

    def __call__(self, places: Places, advance: Advance = lambda steps: None) -> _Played:
        """For a portable actor, whose batch can be begun again."""
        try:
            return self.play(places, advance, self.trial.env.start_sharing)
        except DidNotRepeatError:
            for tally in self.tallies:
                tally[places.to(tally.device)] = 0
            return self.play(places, advance, self.trial.env.start)

    def play(self, places: Places, advance: Advance, start: Start) -> _Played:
        taping = [] if self.trial.tape is None else [Taping(self.trial.tape)]
        watchers = [*self.watchers, *taping]
        readouts = run_batch(
            self.actor, self.trial, places, watchers, self.needs_masks, advance, start
        )
        reels = [reel for each in taping for reel in each.reels(readouts)]
        return _Played(readouts, [tally[places.to(tally.device)] for tally in self.tallies], reels)


def _shares(arms: int, seeds: int, most_rows: int) -> list[Places]:
    """An even number of like batches, in which a seed's arms are together to share simulators."""
    places = np.arange(arms * seeds).reshape(arms, seeds)
    # Neighbouring episodes are often alike in length, so shuffling evens out the batches.
    places = places[:, np.random.default_rng(0).permutation(seeds)]
    tiles = np.array_split(places, math.ceil(arms / MOST_ARMS_IN_A_BATCH))
    order = np.concatenate([tile.T.ravel() for tile in tiles])
    parts = np.array_split(order, 2 * math.ceil(len(order) / (2 * most_rows)))
    return [torch.from_numpy(np.sort(part)) for part in parts]


def _processes(trial: Trial, episodes: int, most: int, seconds_each: float) -> int:
    """How many to share that many episodes among."""
    count = min(most, trial.jobs or int(trial.env.rough_seconds(episodes) / seconds_each))
    if count > 1 and (count := min(count, forks.available(trial.jobs))) > 1:
        # Someone who asked for workers wants to hear that one died. Anyone else wants the answer.
        with nullcontext() if trial.jobs else suppress(WorkerError):
            return count if trial.env.survives_forks() else 1
    return 1


def _start(trial: Trial, rows: int) -> Start:
    """For a batch whose actor stays in this process."""
    processes = _processes(trial, rows, rows // 2, SECONDS_IN_STEP)
    return partial(ForkedBatch, trial.env, processes) if processes > 1 else trial.env.start


def _elsewhere(task: _Task, batches: list[Places]) -> Generator[_Played, None, None]:
    """The first so many batches: all, or none if workers would not help."""
    if task.trial.dask is not None:
        yield from on_cluster(task.trial.dask, task, batches)
    elif (jobs := _processes(task.trial, sum(map(len, batches)), len(batches), SECONDS_APART)) > 1:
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
    batches = _shares(arms, len(trial.seeds), most_rows) if is_shared else batches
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
            if portable:
                parts.append(task(places, advance))
            else:
                parts.append(task.play(places, advance, _start(trial, len(places))))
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
