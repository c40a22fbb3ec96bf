"""Whether an environment repeats an episode: alone, beside copies, once used, and in a fork."""

import copy
import logging
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from hookedmesa import forks
from hookedmesa.envs.gym_batch import action_mask, snapshot
from hookedmesa.envs.simulators import Env, Factory
from hookedmesa.errors import InputError

logger = logging.getLogger(__name__)
CHECKED_STEPS, REUSED_STEPS = 200, 30
_SEED, _OTHER_SEED = 10_000, 10_001
_same = partial(data_equivalence, exact=True)


class Repeats(Enum):
    ALWAYS = auto()
    # Its copies share something, such as a global random stream.
    ALONE = auto()
    NEVER = auto()


def _global_random_state() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:], random.getstate(), torch.get_rng_state().numpy().tobytes()


def _play(env: Env, seed: int, seconds: list[float]) -> Iterator[Any]:
    """What a fixed run of random actions brings. Short episodes are followed by further ones.

    `seconds` gains the time of each step.
    """
    actions = copy.deepcopy(env.action_space)
    actions.seed(seed)
    while True:
        obs, info = env.reset(seed=seed)
        yield snapshot(obs)
        seed, ended = seed + 2, False
        while not ended:
            mask = action_mask(env, info) if isinstance(actions, spaces.Discrete) else None
            action = actions.sample(None if mask is None else np.asarray(mask, np.int8))
            if isinstance(actions, spaces.Discrete):
                action = int(action)
            start = time.perf_counter()
            obs, reward, terminated, truncated, info = env.step(action)
            seconds.append(time.perf_counter() - start)
            ended = terminated or truncated
            yield snapshot(obs), float(reward), bool(ended)


def _record(factory: Factory, steps: int, seconds: list[float], *seeds: int) -> list[Any]:
    """The first seed's play, in turn with the others'."""
    with ExitStack() as stack:
        envs = [stack.enter_context(factory()) for _ in seeds]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError("The environment factory must make a new environment at each call.")
        plays = [islice(_play(*each, seconds), 1 + steps) for each in zip(envs, seeds, strict=True)]
        return [first for first, *_ in zip_longest(*plays)]


class Rehearsal:
    """The same seed and actions, played several times.

    Attributes:
        seconds: About what one short episode takes.
    """

    def __init__(self, factory: Factory, steps: int) -> None:
        self.repeats, self._factory = Repeats.NEVER, factory
        steps, seconds = min(steps, CHECKED_STEPS), list[float]()
        self._again = again = partial(_record, factory, steps, seconds)
        before = _global_random_state()
        alone = again(_SEED)
        # A global stream may be drawn from only late in an episode, which this does not reach.
        uses_globals, start = _global_random_state() != before, time.perf_counter()
        beside = again(_SEED, _OTHER_SEED)
        self._whole_play = (time.perf_counter() - start) / 2
        # A slow start, which the steps do not show, is much of a short episode.
        self.seconds = max(steps * statistics.median(seconds), self._whole_play / 3)
        if _same(alone, beside) and not uses_globals:
            self.repeats = Repeats.ALWAYS
        elif _same(alone, again(_SEED)):
            self.repeats = Repeats.ALONE
        self._forks_agree = None if self.repeats is Repeats.ALWAYS else False

    def survives_reuse(self) -> bool:
        """Whether one that has played another episode then plays like a new one."""
        with self._factory() as env:
            plays = [
                list(islice(_play(env, s, []), REUSED_STEPS)) for s in (_SEED, _OTHER_SEED, _SEED)
            ]
        return self.repeats is Repeats.ALWAYS and _same(plays[0], plays[-1])

    def survives_forks(self) -> bool:
        """One that relies on threads, a connection or an open file may hang or go astray there."""
        if self._forks_agree is None:
            self._forks_agree, seeds = False, (_SEED, _SEED)
            there = list(forks.results(self._again, seeds, len(seeds), 3 + 10 * self._whole_play))
            self._forks_agree = _same(there, [self._again(_SEED)] * len(seeds))
            if not self._forks_agree:
                logger.warning(
                    "The environment does not work in a forked process, so it uses one core."
                )
        return self._forks_agree
