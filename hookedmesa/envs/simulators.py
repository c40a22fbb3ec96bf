"""Gymnasium's simulators: which are known, and how those are used again and copied."""

import copy
import gc
import importlib
import uuid
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

Env = gymnasium.Env[Any, Any]
Factory = Callable[[], Env]
Stepped = tuple[Any, Any, bool, bool, dict[str, Any]]
CLASSIC, BOX2D, MUJOCO = (
    f"gymnasium.envs.{family}." for family in ("classic_control", "box2d", "mujoco")
)
ATARI = "ale_py."
# The known simulators, with about the seconds that a step takes.
STEP_SECONDS = {CLASSIC: 2e-5, BOX2D: 8e-5, MUJOCO: 1e-4, ATARI: 1e-3, "minigrid.": 1e-4}
STEP_SECONDS |= {"gymnasium.envs.toy_text.": 1e-5}
# A closed simulator may hold a megabyte in a cycle, which Python sees as a few small objects.
MOST_UNCOLLECTED = 512


def family_of(env: Env) -> str | None:
    module = type(env.unwrapped).__module__
    return next((family for family in STEP_SECONDS if module.startswith(family)), None)


def is_librarys(spec: EnvSpec | None) -> bool:
    """Whether an id makes one of the known simulators itself, and nothing around it."""
    if spec is None or spec.additional_wrappers:
        return False
    module = str(getattr(spec.entry_point, "__module__", spec.entry_point))
    return module.startswith(tuple(STEP_SECONDS))


@lru_cache(2)
def _spares(owner: uuid.UUID) -> list[Env]:
    """They stay in their process, so that a worker has them for its next batch."""
    return []


class Simulators:
    """
    Args:
        factory: Makes a new environment.
        family: That of its simulator, if it and all its wrappers are known.
        reuses: Whether one that has ended an episode begins another. By default, where that is
            slow to make and forgets everything at a seeded reset. Box2D's tasks do not all.
    """

    def __init__(self, factory: Factory, family: str | None, reuses: bool = False) -> None:
        self._factory, self.family = factory, family
        self._reuses = reuses or family in (MUJOCO, ATARI)
        self._id, self._closed = uuid.uuid4(), 0

    def take(self) -> Env:
        if self._closed > MOST_UNCOLLECTED:
            gc.collect()
            self._closed = 0
        return _spares(self._id).pop() if self._reuses and _spares(self._id) else self._factory()

    def give_back(self, env: Env) -> None:
        if self._reuses:
            _spares(self._id).append(env)
        else:
            env.close()
            self._closed += self.family != CLASSIC

    def close(self) -> None:
        while _spares(self._id):
            _spares(self._id).pop().close()

    def restores(self, env: Env) -> bool:
        """Whether `restored` can copy it. A saved Atari game lacks the action that may stick."""
        task: Any = env.unwrapped
        if self.family == ATARI:
            return not task.ale.getFloat("repeat_action_probability")
        return self.family in (CLASSIC, MUJOCO)

    def restored(self, env: Env) -> Env:
        """Another environment in the very state of this one."""
        old: Any = env.unwrapped
        shared = (old.spec, old.metadata, old.observation_space, old.action_space)
        copies: dict[int, Any] = {id(part): part for part in shared}
        if self.family != CLASSIC:
            # A deep copy of these is a new simulator, which knows nothing of the episode.
            new: Any = self.take().unwrapped
            if self.family == MUJOCO:
                importlib.import_module("mujoco").mj_copyData(new.data, new.model, old.data)
            else:
                new.ale.restoreState(old.ale.cloneState(include_rng=True))
                copies[id(old.ale)] = new.ale
            new.np_random, copies[id(old)] = copy.deepcopy(old.np_random, copies), new
        return copy.deepcopy(env, copies)


class Altered(Simulators):
    """Those of `pool`, or of another `factory`, in a wrapper. They are copied by replaying."""

    def __init__(
        self, pool: Simulators, factory: Factory | None, wrap: Callable[[Env], Env] | None
    ) -> None:
        self._pool, self._own, self._wrap, self.family = pool, factory, wrap, pool.family

    def take(self) -> Env:
        env = self._own() if self._own else self._pool.take()
        return self._wrap(env) if self._wrap else env

    def give_back(self, env: Any) -> None:
        if self._own:
            env.close()
        else:
            self._pool.give_back(env.env if self._wrap else env)

    def restores(self, env: Env) -> bool:
        return False
