"""What an environment's actions are called."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Environment, group_with

_CHOICES = {
    "CartPoleEnv": ("push left", "push right"),
    "MountainCarEnv": ("push left", "no push", "push right"),
    "AcrobotEnv": ("torque -1", "no torque", "torque +1"),
    "LunarLander": ("no engine", "left engine", "main engine", "right engine"),
    "FrozenLakeEnv": ("left", "down", "right", "up"),
}
_NUMBERS = {
    "PendulumEnv": ("torque",),
    "Continuous_MountainCarEnv": ("force",),
    "LunarLander": ("main engine", "side engines"),
    "BipedalWalker": ("hip 1", "knee 1", "hip 2", "knee 2"),
}


def _known(env: Environment) -> tuple[str, ...]:
    if not (isinstance(env, GymEnvironment) and env.task and env.stepping.is_known):
        return ()
    with env.factory() as sample:
        layer: Any = sample
        while isinstance(layer, gymnasium.Wrapper):
            if isinstance(layer, gymnasium.ActionWrapper):
                return ()
            layer = layer.env
        if hasattr(layer, "model") and not layer.model.actuator_trntype.any():
            joints = (layer.model.joint(joint).name for joint in layer.model.actuator_trnid[:, 0])
            return tuple(name.removesuffix("_joint") for name in joints)
    is_choice = isinstance(env.action_space, spaces.Discrete)
    return (_CHOICES if is_choice else _NUMBERS).get(env.task, ())


def action_names(env: Environment) -> list[str]:
    """Such as `action 1 (push right)`: for each choice of a `Discrete`, or else for each number."""
    space = env.action_space
    numbers = range(int(np.prod(space.shape or ())))
    if isinstance(space, spaces.Discrete):
        numbers = range(space.start, space.start + space.n)
    if len(known := _known(env)) != len(numbers):
        known = tuple(group_with(env, "actions", [number])[0] for number in numbers)
    named = zip(numbers, known, strict=True)
    return [f"action {number} ({name})" if name else f"action {number}" for number, name in named]
