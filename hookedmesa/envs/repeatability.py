"""Whether an environment gives the same episode again, alone and beside copies of itself."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack
from enum import Enum, auto
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from hookedmesa.envs.gym_batch import Env, Factory, action_mask, snapshot
from hookedmesa.errors import InputError

CHECKED_STEPS = 200
_SEED, _OTHER_SEED = 10_000, 10_001


class Repeats(Enum):
    ALWAYS = auto()
    # Its copies share something, such as a global random stream.
    ALONE = auto()
    NEVER = auto()


def _global_random_state() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:], random.getstate(), torch.get_rng_state().numpy().tobytes()


def _play(env: Env, seed: int) -> Iterator[Any]:
    """What a fixed run of random actions brings. Short episodes are followed by further ones."""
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
            obs, reward, terminated, truncated, info = env.step(action)
            ended = terminated or truncated
            yield snapshot(obs), float(reward), bool(ended)


def repeatability(factory: Factory, steps: int) -> Repeats:
    """Play the same seed and actions twice, once in turn with another episode."""

    def record(*seeds: int) -> list[Any]:
        with ExitStack() as stack:
            envs = [stack.enter_context(factory()) for _ in seeds]
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise InputError(
                    "The environment factory must make a new environment at each call."
                )
            plays = [
                islice(_play(*each), 1 + min(steps, CHECKED_STEPS))
                for each in zip(envs, seeds, strict=True)
            ]
            return [first for first, *_ in zip_longest(*plays)]

    before = _global_random_state()
    alone = record(_SEED)
    # A global stream may be drawn from only late in an episode, where this check does not reach.
    uses_globals = _global_random_state() != before
    if data_equivalence(alone, record(_SEED, _OTHER_SEED), exact=True) and not uses_globals:
        return Repeats.ALWAYS
    return Repeats.ALONE if data_equivalence(alone, record(_SEED), exact=True) else Repeats.NEVER
