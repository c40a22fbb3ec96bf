"""What each shortcut is worth: one call with it, and the same call without it.

Each side is a process of its own, and both must give the same result.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import hookedmesa
from benchmarks.measuring import isolated, timed
from benchmarks.simulators import agent
from hookedmesa import workers
from hookedmesa.analyses.pairs import load_pair
from hookedmesa.envs import simulators
from hookedmesa.episodes import arms, batches, loop, replays, runner
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.matching.weights import matchings_of
from hookedmesa.policy import kernels


def _evaluate(agents: Path, task: str, algorithm: str, **options: Any) -> Any:
    return hookedmesa.evaluate(agent(agents, task, algorithm), **options).readouts["return"]


def _diff(agents: Path, task: str, *algorithms: str) -> Any:
    return hookedmesa.diff(tuple(agent(agents, task, each) for each in algorithms)).spent.steps


def _ablate(policy: str, **options: Any) -> Any:
    return hookedmesa.ablate(policy, **options).cells["effect"].sort_index()


def _patch(pair: str, protocol: str, **options: Any) -> Any:
    return hookedmesa.patch(pair, protocol=protocol, explain=False, **options).cells["transfer"]


def _branches(agents: Path) -> Any:
    """A nudge in each of the last 32 steps of four episodes."""
    policy = agent(agents, "Hopper-v3", "trpo")
    whole = hookedmesa.rollout(policy, range(4))
    moments = [whole.moment(row, -back) for row in range(4) for back in range(1, 33)]
    arm = hookedmesa.Arm(seeds=moments, interventions=[hookedmesa.Intervention("action")])
    trial = hookedmesa.Trial.of(policy)
    return hookedmesa.sweep(policy, [arm], trial)[0]["return"]


def _unshared(trial: hookedmesa.Trial, *arguments: Any) -> hookedmesa.Batch:
    with mock.patch.object(trial.env, "copies_rows", False):
        return start_batch(trial, *arguments)


def _spawning(*arguments: Any, **options: Any) -> Any:
    return workers.open_workers(*arguments, **options | {"forks": False})


def _unowned(*arguments: Any, **options: Any) -> Any:
    return workers.open_workers(*arguments, **options | {"owner": None})


def _repair(policy: str) -> Any:
    return hookedmesa.repair(policy).steps


# By name: the call, and what to put in place of what to do without the shortcut.
SHORTCUTS: dict[str, tuple[Callable[[Path], Any], tuple[Any, str, Any]]] = {
    "workers": (
        lambda at: _evaluate(at, "Hopper-v3", "trpo", seeds=128),
        (batches, "default_jobs", lambda: 1),
    ),
    "forks in place of new processes": (
        lambda at: _evaluate(at, "LunarLander-v2", "ppo", seeds=256),
        (batches, "open_workers", _spawning),
    ),
    "workers kept between sweeps": (
        lambda at: _diff(at, "MountainCar-v0", "dqn", "a2c"),
        (batches, "open_workers", _unowned),
    ),
    "one simulator for arms that act alike": (
        lambda at: _ablate(agent(at, "MountainCar-v0", "a2c")),
        (loop, "start_batch", _unshared),
    ),
    "restoring in place of replaying": (
        _branches,
        (simulators.Simulators, "restores", lambda self, env: False),
    ),
    "simulators used again": (
        lambda at: hookedmesa.evaluate(
            lambda obs: 1, env="ALE/Breakout-v5", seeds=128, max_steps=100
        ).readouts["return"],
        (simulators, "_spares", lambda owner: []),
    ),
    "packed kernels": (
        lambda at: _patch("large-v3", "registered"),
        (hookedmesa.Trial, "packed", lambda self, fitted: fitted),
    ),
    "skipping the layers before a patch": (
        lambda at: _patch("large-v3", "audited"),
        (runner.NetworkRunner, "can_skip_to", lambda self, sites: False),
    ),
    "replayed patches worked out ahead": (
        lambda at: _patch("large-v3", "registered", seeds=256),
        (replays, "_is_open_loop", lambda *arguments: False),
    ),
    "one call for like arms": (
        lambda at: _repair("small-reward"),
        (arms._Span, "takes", lambda self, other: False),
    ),
    "actions looked up by observation": (
        lambda at: hookedmesa.diff("large-v3").spent.steps,
        (kernels, "FEWEST_WEIGHTS_TO_LOOK_UP", np.inf),
    ),
}


def _measure(name: str, agents: Path, without: bool) -> tuple[float, Any]:
    logging.disable(logging.WARNING)
    call, replacement = SHORTCUTS[name]
    # Imports are not timed.
    for function in ("ablate", "diff", "evaluate", "patch", "repair", "rollout"):
        getattr(hookedmesa, function)
    with ExitStack() as stack:
        if without:
            stack.enter_context(mock.patch.object(*replacement))
        seconds, result = timed(lambda: call(agents))
    return seconds, np.asarray(result, float)


def _cache_matching() -> None:
    matchings_of(*load_pair("large-v3").sides)


def compare_shortcuts(agents: Path) -> dict[str, dict[str, float]]:
    isolated(_cache_matching)
    found = {}
    for name in SHORTCUTS:
        (fast, ours), (slow, theirs) = (isolated(_measure, name, agents, w) for w in (False, True))
        # Only torch's own kernels round otherwise.
        np.testing.assert_allclose(ours, theirs, atol=0.02 if name == "packed kernels" else 0)
        found[name] = {"seconds": fast, "without": slow, "saves": 1 - fast / slow}
    return found
