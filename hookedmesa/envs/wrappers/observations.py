"""Wrappers that add the time or the past to an observation, or hide a part of it."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hookedmesa.envs.channels import Names, stacked
from hookedmesa.envs.simulators import Env, Stepped
from hookedmesa.errors import InputError, check_count

MAX_FRAMES = 256
_GOAL_KEY = "observation"


class FrameStack(gymnasium.Wrapper[Any, Any, Any, Any]):
    """As Stable-Baselines3's VecFrameStack: no new axis, oldest first, and zeros after a reset."""

    def __init__(self, env: Env, n_stack: int, channels_order: str | None = None) -> None:
        super().__init__(env)
        check_count("The frame stack", n_stack, 1, MAX_FRAMES)
        space = env.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
        self._count, self._axes, wider = n_stack, {}, {}
        for key, part in parts.items():
            if not isinstance(part, spaces.Box) or not part.shape:
                raise InputError(f"Only arrays can be stacked, and an observation holds {part}.")
            is_image = len(part.shape) == 3 and part.dtype == np.uint8 and (part.high == 255).all()
            usual = "first" if is_image and np.argmin(part.shape) == 0 else "last"
            axis = self._axes[key] = {"first": 0, "last": -1}[channels_order or usual]
            low, high = (np.concatenate([bound] * n_stack, axis) for bound in (part.low, part.high))
            wider[key] = spaces.Box(low, high, dtype=low.dtype.type)
        self.observation_space = wider[""] if "" in wider else spaces.Dict(list(wider.items()))
        self._frames: dict[str, deque[np.ndarray]] = {}

    def _joined(self, obs: Any) -> Any:
        joined = {}
        for key, axis in self._axes.items():
            frame = np.array(obs[key] if key else obs)
            if key not in self._frames:
                self._frames[key] = deque([np.zeros_like(frame)] * self._count, self._count)
            self._frames[key].append(frame)
            joined[key] = np.concatenate(self._frames[key], axis)
            # Only padding may be an older frame of exact zeros, since a policy that normalises
            # each frame must leave the padding alone. No network can feel this value.
            if frame.dtype.kind == "f" and not frame.any():
                frame.flat[0] = np.finfo(np.float32).tiny
        return joined.get("", joined)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._frames = {}
        obs, info = self.env.reset(**kwargs)
        return self._joined(obs), info

    def step(self, action: Any) -> Stepped:
        obs, *rest = self.env.step(action)
        return self._joined(obs), *rest  # type: ignore[return-value]

    def name_channels(self, inner: Names) -> Names:
        return stacked(inner, self._count) if len(self.observation_space.shape or ()) == 1 else ()


class _Extending(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It lengthens a vector: the observation, or the key `observation` of a goal task's Dict."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.observation_space
        vector = space.get(_GOAL_KEY) if isinstance(space, spaces.Dict) else space
        if not isinstance(vector, spaces.Box) or len(vector.shape) != 1:
            raise InputError(f"{type(self).__name__} needs a vector, and the task gives {space}.")
        self._vector = vector

    def _set_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        kind, space = self._vector.low.dtype.type, self.env.observation_space
        self.observation_space = box = spaces.Box(kind(low), kind(high), dtype=kind)
        if isinstance(space, spaces.Dict):
            self.observation_space = spaces.Dict(list((space.spaces | {_GOAL_KEY: box}).items()))

    def _extended(self, vector: np.ndarray, action: Any) -> np.ndarray:
        """`action` is None after a reset."""
        raise NotImplementedError

    def _observed(self, obs: Any, action: Any) -> Any:
        if isinstance(obs, dict):
            return obs | {_GOAL_KEY: self._observed(obs[_GOAL_KEY], action)}
        return self._extended(obs, action).astype(self._vector.dtype)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return self._observed(obs, None), info

    def step(self, action: Any) -> Stepped:
        obs, *rest = self.env.step(action)
        return self._observed(obs, action), *rest  # type: ignore[return-value]


class TimeFeature(_Extending):
    """Appends the share of the time limit that is left."""

    def __init__(self, env: Env, max_steps: int = 1000, test_mode: bool = False) -> None:
        super().__init__(env)
        self._set_bounds(np.append(self._vector.low, 0), np.append(self._vector.high, 1))
        self._limit = getattr(env.spec, "max_episode_steps", None) or max_steps
        self._frozen, self._clock = test_mode, 0

    def _extended(self, vector: np.ndarray, action: Any) -> np.ndarray:
        self._clock = 0 if action is None or self._frozen else self._clock + 1
        return np.append(vector, 1 - self._clock / self._limit)

    def name_channels(self, inner: Names) -> Names:
        return (*inner, "time left")


class History(_Extending):
    """The last `horizon` observations, and then as many actions: oldest first, from zeros."""

    def __init__(self, env: Env, horizon: int = 2) -> None:
        super().__init__(env)
        check_count("The horizon", horizon, 1, MAX_FRAMES)
        if not isinstance(env.action_space, spaces.Box):
            raise InputError(f"HistoryWrapper needs continuous actions, not {env.action_space}.")
        self._horizon, self._actions = horizon, env.action_space
        boxes = [self._vector] * horizon + [self._actions] * horizon
        self._set_bounds(np.hstack([b.low for b in boxes]), np.hstack([b.high for b in boxes]))

    def _extended(self, vector: np.ndarray, action: Any) -> np.ndarray:
        if action is None:
            self._seen, self._taken = (
                deque([np.zeros(box.shape)] * self._horizon, self._horizon)
                for box in (self._vector, self._actions)
            )
        else:
            self._taken.append(np.array(action))
        self._seen.append(np.array(vector))
        return np.hstack([*self._seen, *self._taken])

    def name_channels(self, inner: Names) -> Names:
        actions = tuple(f"last action {index}" for index in range(self._actions.low.size))
        return stacked(inner, self._horizon) + stacked(actions, self._horizon)


class Blank(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Sets some values of a vector to 0."""

    def __init__(self, env: Env, places: list[int] | slice) -> None:
        super().__init__(env)
        self._places = places

    def observation(self, observation: Any) -> Any:
        blanked = np.array(observation)
        blanked[self._places] = 0
        return blanked

    def name_channels(self, inner: Names) -> Names:
        return inner


_VELOCITIES = {"CartPole": [1, 3], "MountainCar": [1], "Pendulum": [2], "LunarLander": [2, 3, 5]}


def without_velocities(env: Env) -> Env:
    """The RL Zoo's NoVel tasks."""
    task = getattr(env.unwrapped.spec, "name", "").removesuffix("Continuous")
    if task not in _VELOCITIES:
        raise InputError(f"MaskVelocityWrapper knows only {', '.join(_VELOCITIES)}.")
    return Blank(env, _VELOCITIES[task])


def without_contact_forces(env: Env) -> Env:
    """Ant and Humanoid observe six of them for each body, last."""
    return Blank(env, slice(-6 * env.get_wrapper_attr("model").nbody, None))
