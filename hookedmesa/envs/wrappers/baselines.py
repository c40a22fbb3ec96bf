"""The wrappers of Stable-Baselines3 and the RL Zoo, other than those for Atari."""

from collections import deque
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from hookedmesa.envs.channels import Names, stacked
from hookedmesa.envs.simulators import Env, Stepped
from hookedmesa.errors import InputError, check_count

MAX_FRAMES, MAX_SKIP = 256, 1000
_GOAL_KEY = "observation"
_VELOCITIES = {"CartPole": [1, 3], "MountainCar": [1], "Pendulum": [2], "LunarLander": [2, 3, 5]}


class EpisodeWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It changes nothing until one of these three steps is overridden."""

    def _begin(self, seed: int | None) -> None:
        pass

    def _sent(self, action: Any) -> Any:
        return action

    def _observed(self, obs: Any, action: Any) -> Any:
        """`action` is None after a reset."""
        return obs

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._begin(kwargs.get("seed"))
        obs, info = self.env.reset(**kwargs)
        return self._observed(obs, None), info

    def step(self, action: Any) -> Stepped:
        obs, reward, terminated, truncated, info = self.env.step(self._sent(action))
        return self._observed(obs, action), reward, terminated, truncated, info

    def name_channels(self, inner: Names) -> Names:
        return inner


class FrameSkip(EpisodeWrapper):
    """Repeats each action, and adds up its rewards."""

    def __init__(self, env: Env, skip: int = 4) -> None:
        super().__init__(env)
        check_count("The frame skip", skip, 1, MAX_SKIP)
        self.skip = skip

    def _shown(self, frames: list[Any]) -> Any:
        return frames[-1]

    def step(self, action: Any) -> Stepped:
        frames, total = [], 0.0
        for _ in range(self.skip):
            obs, reward, terminated, truncated, info = self.env.step(action)
            frames.append(obs)
            total += float(reward)
            if terminated or truncated:
                break
        return self._shown(frames), total, terminated, truncated, info


class ActionSmoothing(EpisodeWrapper):
    """Sends a moving average of the actions."""

    def __init__(self, env: Env, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self._kept = smoothing_coef

    def _begin(self, seed: int | None) -> None:
        self._average = 0.0

    def _sent(self, action: Any) -> Any:
        self._average = self._kept * self._average + (1 - self._kept) * action
        return self._average


class ActionNoise(EpisodeWrapper):
    """Adds Gaussian noise to each action, from a stream that follows the episode's seed."""

    def __init__(self, env: Env, noise_std: float = 0.1) -> None:
        super().__init__(env)
        self._std = noise_std

    def _begin(self, seed: int | None) -> None:
        # A child of the seed, whose own stream is the task's.
        [self._stream] = np.random.default_rng(seed).spawn(1)

    def _sent(self, action: Any) -> Any:
        box: Any = self.action_space
        return np.clip(self._stream.normal(action, self._std), box.low, box.high)


class EndOnSuccess(EpisodeWrapper):
    """Ends an episode once `is_success` has held for `n_successes` steps."""

    def __init__(self, env: Env, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self._offset, self._needed = reward_offset, n_successes

    def _begin(self, seed: int | None) -> None:
        self._streak = 0

    def step(self, action: Any) -> Stepped:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if info.get("is_success") else 0
        truncated = truncated or self._streak >= self._needed
        return obs, float(reward) + self._offset, terminated, truncated, info


def stacking_axis(space: spaces.Box) -> int:
    is_image = len(space.shape) == 3 and space.dtype == np.uint8 and (space.high == 255).all()
    return 0 if is_image and np.argmin(space.shape) == 0 else -1


class FrameStack(EpisodeWrapper):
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
            axes = {"first": 0, "last": -1, None: stacking_axis(part)}
            axis = self._axes[key] = axes[channels_order]
            low, high = (np.concatenate([bound] * n_stack, axis) for bound in (part.low, part.high))
            wider[key] = spaces.Box(low, high, dtype=low.dtype.type)
        self.observation_space = wider[""] if "" in wider else spaces.Dict(list(wider.items()))
        self._frames: dict[str, deque[np.ndarray]] = {}

    def _observed(self, obs: Any, action: Any) -> Any:
        joined = {}
        for key, axis in self._axes.items():
            frame = np.array(obs[key] if key else obs)
            if action is None:
                self._frames[key] = deque([np.zeros_like(frame)] * self._count, self._count)
            self._frames[key].append(frame)
            joined[key] = np.concatenate(self._frames[key], axis)
            # Only padding may be an older frame of exact zeros, since a policy that normalises
            # each frame must leave the padding alone. No network can feel this value.
            if frame.dtype.kind == "f" and not frame.any():
                frame.flat[0] = np.finfo(np.float32).tiny
        return joined.get("", joined)

    def name_channels(self, inner: Names) -> Names:
        return stacked(inner, self._count) if len(self.observation_space.shape or ()) == 1 else ()


class _Extending(EpisodeWrapper):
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
        raise NotImplementedError

    def _observed(self, obs: Any, action: Any) -> Any:
        if isinstance(obs, dict):
            return obs | {_GOAL_KEY: self._observed(obs[_GOAL_KEY], action)}
        return self._extended(obs, action).astype(self._vector.dtype)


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
            self._seen = deque([np.zeros(self._vector.shape)] * self._horizon, self._horizon)
            self._taken = deque([np.zeros(self._actions.shape)] * self._horizon, self._horizon)
        else:
            self._taken.append(np.array(action))
        self._seen.append(np.array(vector))
        return np.hstack([*self._seen, *self._taken])

    def name_channels(self, inner: Names) -> Names:
        actions = tuple(f"last action {index}" for index in range(self._actions.low.size))
        return stacked(inner, self._horizon) + stacked(actions, self._horizon)


class Blank(EpisodeWrapper):
    """Sets some values of a vector to 0."""

    def __init__(self, env: Env, places: list[int] | slice) -> None:
        super().__init__(env)
        self._places = places

    def _observed(self, obs: Any, action: Any) -> Any:
        blanked = np.array(obs)
        blanked[self._places] = 0
        return blanked


def without_velocities(env: Env) -> Env:
    """The RL Zoo's NoVel tasks."""
    task = getattr(env.unwrapped.spec, "name", "").removesuffix("Continuous")
    if task not in _VELOCITIES:
        raise InputError(f"MaskVelocityWrapper knows only {', '.join(_VELOCITIES)}.")
    return Blank(env, _VELOCITIES[task])


def without_contact_forces(env: Env) -> Env:
    """Ant and Humanoid observe six of them for each body, last."""
    return Blank(env, slice(-6 * env.get_wrapper_attr("model").nbody, None))
