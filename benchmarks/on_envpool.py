"""`eval`, `ablate` and `diff` with `simulator="envpool"`, against a plain loop on each simulator.

The plain loop on EnvPool runs the very same episodes. Gymnasium gives a seed another start, so its
loop runs a sample of like episodes, and its time is scaled to the same number of steps.
"""

import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import hookedmesa
from benchmarks import simulators
from benchmarks.gym_loops import envpool_loop, plain_loop
from benchmarks.hook_libraries import torch_hooks
from benchmarks.measuring import timed
from hookedmesa.envs.libraries import _EnvPool
from hookedmesa.episodes import batches as batching

# Each is a function, a task, its agents, and the seeds.
PROFILED = [("evaluate", "BipedalWalker-v3", "ppo", 512), ("evaluate", "Acrobot-v1", "ppo", 4096)]
PROFILED += [("ablate", "LunarLander-v2", "ppo", 64), ("ablate", "Acrobot-v1", "ppo", 64)]
PROFILED += [("diff", "LunarLander-v2", "ppo dqn", 64), ("diff", "MountainCar-v0", "a2c dqn", 64)]


def compare_eval(file: str) -> dict[str, Any]:
    found = simulators.compare_eval(file, "--simulator=envpool", loops=("envpool", "plain"))
    found["plain"]["times_ours"] *= found["hookedmesa"]["mean_steps"] / found["plain"]["mean_steps"]
    return found


def _timed(batches: list[Any], run: Callable[..., np.ndarray]) -> tuple[float, float]:
    """The seconds, and the steps."""
    torch.set_num_threads(1)
    seconds, totals = timed(lambda: np.vstack([run(torch_hooks, batch) for batch in batches]))
    return seconds, totals[:, 1].sum()


def _ratios(ours: float, pool: tuple[float, float], gym: tuple[float, float]) -> dict[str, Any]:
    others = {"envpool": pool[0], "plain": gym[0] * pool[1] / gym[1]}
    found = {name: {"seconds": own, "times_ours": own / ours} for name, own in others.items()}
    return {"hookedmesa": {"seconds": ours}, **found, "steps": pool[1]}


def compare_ablate(file: str) -> dict[str, Any]:
    hookedmesa.ablate(file, seeds=2, top=1, simulator="envpool")
    ours, _ = timed(lambda: hookedmesa.ablate(file, simulator="envpool"))
    batches, run = simulators.ablations(file, plain_loop)
    on_pool = _timed(*simulators.ablations(file, envpool_loop))
    return _ratios(ours, on_pool, _timed(batches[:: simulators.SAMPLED], run))


def compare_diff(first: str, second: str) -> dict[str, Any]:
    """The loop on EnvPool is told `diff`'s episodes, so it pays for no search."""
    log: list[tuple[int, list[Any]]] = []
    reset, step, running = _EnvPool.reset, _EnvPool.step, []

    def logged_reset(self: _EnvPool, seeds: list[int]) -> Any:
        running[:] = [(seed, []) for seed in seeds]
        log.extend(running)
        return reset(self, seeds)

    def logged_step(self: _EnvPool, action: np.ndarray, live: np.ndarray) -> Any:
        for row, own in zip(live.tolist(), action.tolist(), strict=True):
            running[row][1].append(own)
        return step(self, action, live)

    with mock.patch.multiple(_EnvPool, reset=logged_reset, step=logged_step):
        logged = hookedmesa.diff((first, second), simulator="envpool", jobs=1)
    ours, result = timed(lambda: hookedmesa.diff((first, second), simulator="envpool"))
    make, actors, _ = simulators.plainly(first, second)
    batches, run = simulators.replayed(make, actors, log, envpool_loop)
    on_pool = _timed(batches, run)
    assert logged.spent == result.spent and on_pool[1] == result.spent.steps

    def alone(library: Callable, number: int) -> np.ndarray:
        """The two take turns to drive, and both are asked."""
        seeds = [seed for seed, _ in batches[number]]
        return plain_loop(make, lambda obs: [a(obs) for a in actors][number % 2], seeds)

    return _ratios(ours, on_pool, _timed(list(range(0, len(batches), 5)), alone))


def costs_of_a_step(agents: Path) -> dict[str, dict[str, float]]:
    """Microseconds for each step of an episode, in EnvPool and in the rest of the episode loop."""
    # Forked workers add to it too.
    seconds, found = multiprocessing.Array("d", 3), {}

    def counted(work: Callable, place: int) -> Callable:
        def run(*arguments: Any) -> Any:
            took, result = timed(lambda: work(*arguments))
            with seconds.get_lock():
                seconds[place] += took
                seconds[2] += result["steps"].sum() if place else 0
            return result

        return run

    inside = {name: counted(getattr(_EnvPool, name), 0) for name in ("reset", "step")}
    with (
        mock.patch.multiple(_EnvPool, **inside),
        mock.patch.object(batching, "run_batch", counted(batching.run_batch, 1)),
    ):
        for function, task, algorithms, seeds in PROFILED:
            files = tuple(simulators.agent(agents, task, each) for each in algorithms.split())
            seconds[:] = 0, 0, 0
            given = files if files[1:] else files[0]
            getattr(hookedmesa, function)(given, seeds=seeds, simulator="envpool")
            simulator, loop, steps = seconds
            costs = {"simulator": 1e6 * simulator / steps, "own": 1e6 * (loop - simulator) / steps}
            found[f"{function} {task}"] = costs | {"steps": steps}
    return found
