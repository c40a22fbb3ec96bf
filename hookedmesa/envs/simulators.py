"""Where a batch gets its environments: new ones, or those of episodes that have ended."""

import gc
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import wrappers

Env = gymnasium.Env[Any, Any]
Factory = Callable[[], Env]
# These are slow to make, and forget everything at a seeded reset. Box2D's tasks do not all.
_FORGETFUL = ("gymnasium.envs.mujoco.", "ale_py.", "hookedmesa.envs.wrappers.")
_FORGETFUL_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.TransformObservation)
# A closed simulator may hold a megabyte in a cycle, which Python sees as a few small objects.
MOST_UNCOLLECTED = 512


def may_be_reused(env: Env) -> bool:
    """Whether it and all its wrappers are known to keep nothing from one episode to the next."""
    known = type(env) in _FORGETFUL_WRAPPERS or type(env).__module__.startswith(_FORGETFUL)
    return known and (not isinstance(env, gymnasium.Wrapper) or may_be_reused(env.env))


class Simulators:
    def __init__(self, factory: Factory, reuses: bool = False) -> None:
        self._factory, self._reuses = factory, reuses
        self._spare: list[Env] = []
        self._closed = 0

    def __reduce__(self) -> tuple[object, ...]:
        return Simulators, (self._factory, self._reuses)

    def take(self) -> Env:
        if self._closed > MOST_UNCOLLECTED:
            gc.collect()
            self._closed = 0
        return self._spare.pop() if self._spare else self._factory()

    def give_back(self, env: Env) -> None:
        if self._reuses:
            self._spare.append(env)
        else:
            env.close()
            self._closed += 1
