"""The RL Zoo's wrappers that change what an action does, or when an episode ends."""

from typing import Any

import gymnasium
import numpy as np

from hookedmesa.envs.channels import Names
from hookedmesa.envs.simulators import Env, Stepped
from hookedmesa.errors import check_count

MAX_SKIP = 1000


class SameObservations(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that passes observations on as they are, and has state for each episode."""

    def _begin(self, seed: int | None) -> None:
        pass

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._begin(kwargs.get("seed"))
        return self.env.reset(**kwargs)

    def name_channels(self, inner: Names) -> Names:
        return inner


class FrameSkip(SameObservations):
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


class ActionSmoothing(SameObservations):
    """Sends a moving average of the actions."""

    def __init__(self, env: Env, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self._kept = smoothing_coef

    def _begin(self, seed: int | None) -> None:
        self._average = 0.0

    def step(self, action: Any) -> Stepped:
        self._average = self._kept * self._average + (1 - self._kept) * action
        return self.env.step(self._average)


class ActionNoise(SameObservations):
    """Adds Gaussian noise to each action, from a stream that follows the episode's seed."""

    def __init__(self, env: Env, noise_std: float = 0.1) -> None:
        super().__init__(env)
        self._std = noise_std

    def _begin(self, seed: int | None) -> None:
        # A child of the seed, whose own stream is the task's.
        [self._stream] = np.random.default_rng(seed).spawn(1)

    def step(self, action: Any) -> Stepped:
        box: Any = self.action_space
        return self.env.step(np.clip(self._stream.normal(action, self._std), box.low, box.high))


class EndOnSuccess(SameObservations):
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
