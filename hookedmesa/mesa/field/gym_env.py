"""One shadow-field episode at a time, behind Gymnasium's interface."""

from typing import Any

import gymnasium
import numpy as np
import torch
from jaxtyping import Float

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.mesa.field.batch import DEFAULT_SENSOR, FieldBatch
from hookedmesa.mesa.field.environment import ShadowField

REWARDS = ("signature", "dense", "basin_reward")


class ShadowFieldEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """`reward` names the one that `step` returns; `info` has all three, and the readouts."""

    def __init__(
        self, sensor: str = DEFAULT_SENSOR, change: str | None = None, reward: str = "signature"
    ) -> None:
        if reward not in REWARDS:
            raise unknown_name("reward", reward, REWARDS)
        self.field, self.reward = ShadowField(sensor, change), reward
        self.observation_space = self.field.observation_space
        self.action_space = self.field.action_space
        self._batch: FieldBatch | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Float[np.ndarray, " obs"], dict[str, Any]]:
        super().reset(seed=seed)
        layout = int(self.np_random.integers(2**32)) if seed is None else seed
        self._batch = self.field.start([layout], torch.device("cpu"))
        return self._batch.observe()[0].float().numpy(), {}

    def step(
        self, action: Float[np.ndarray, " 2"]
    ) -> tuple[Float[np.ndarray, " obs"], float, bool, bool, dict[str, Any]]:
        batch = self._batch
        if batch is None or not batch.running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset().")
        if np.shape(action) != (2,) or not np.isfinite(action).all():
            raise InputError(f"An action is two finite numbers, not {action}.")
        batch.step(torch.tensor(action, dtype=torch.float64)[None])
        info = {name: value.item() for name, value in (batch.rewards() | batch.readouts()).items()}
        succeeded = bool(info["success"])
        timed_out = not batch.running and not succeeded
        return batch.observe()[0].float().numpy(), info[self.reward], succeeded, timed_out, info
