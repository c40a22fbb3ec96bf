"""Gymnasium environments as a batch: one instance for each seed, and no autoreset."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.simulators import Env, Simulators
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows

_IMMUTABLE = (float, int, str, np.generic, type(None))


@dataclass
class Trajectory:
    """One episode, as a user's readout sees it.

    Attributes:
        observations: From the reset on, with the final one.
        actions: What the environment was sent.
        rewards: What each action earned.
        infos: What each action's step returned as `info`.
    """

    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)


Readout = Callable[[Trajectory], float]
Stepped = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def snapshot(value: Any) -> Any:
    """A copy of an observation or an info, which its environment may go on to refill."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: v if isinstance(v, _IMMUTABLE) else snapshot(v) for key, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    # Other objects may be whole simulators, and are kept as they are.
    return copy.deepcopy(value) if isinstance(value, Tensor | set | Sequence) else value


def action_mask(env: Env, info: Info) -> Any:
    """As sb3-contrib finds it, or else as Gymnasium's own tasks give it. None if there is none."""
    if env.has_wrapper_attr("action_masks"):
        return snapshot(env.get_wrapper_attr("action_masks")())
    return info.get("action_mask")


class Episode:
    def __init__(
        self, simulators: Simulators, seed: int, readouts: Mapping[str, Readout], cap: int
    ) -> None:
        self.simulators, self.functions, self.cap = simulators, readouts, cap
        self.env = simulators.take()
        self.obs, self.info = snapshot(self.env.reset(seed=seed))
        self.running, self.total, self.steps = True, 0.0, 0
        self.results = [0.0] * len(readouts)
        self.trajectory = Trajectory([self.obs])
        # A batch of long episodes of images would not fit in memory.
        self.keeps_obs = any(getattr(f, "needs_observations", True) for f in readouts.values())

    def step(self, action: Any) -> float:
        sent = snapshot(action) if self.functions else None
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.obs = obs.copy() if type(obs) is np.ndarray else snapshot(obs)
        self.info, reward = snapshot(info) if info else {}, float(reward)
        self.total += reward
        self.steps += 1
        if self.functions:
            self.trajectory.observations += [self.obs] * self.keeps_obs
            self.trajectory.actions.append(sent)
            self.trajectory.rewards.append(reward)
            self.trajectory.infos.append(self.info)
        if terminated or truncated or self.steps == self.cap:
            self.running = False
            self.simulators.give_back(self.env)
            self.results = [float(readout(self.trajectory)) for readout in self.functions.values()]
        return reward


def _as_rows(arrays: list[Any], space: gymnasium.Space[Any]) -> Shaped[Tensor, "row ..."]:
    """Numbers and vectors become rows of float64. Images keep their own type."""
    if len(space.shape or ()) > 1:
        return torch.from_numpy(np.array(arrays))
    return torch.from_numpy(np.array(arrays, dtype=np.float64).reshape(len(arrays), -1))


class GymBatch(Batch):
    def __init__(
        self, simulators: Simulators, seeds: list[int], readouts: Mapping[str, Readout], cap: int
    ) -> None:
        self._names = ("return", "steps", *readouts)
        self._episodes = [Episode(simulators, seed, readouts, cap) for seed in seeds]
        first = self._episodes[0].env
        self._observed, self._actions = array_spaces(first.observation_space), first.action_space

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return torch.from_numpy(np.array([episode.running for episode in self._episodes]))

    def observe(self) -> Rows:
        seen = [episode.obs for episode in self._episodes]
        if "" in self._observed:
            return _as_rows(seen, self._observed[""])
        return {key: _as_rows([o[key] for o in seen], part) for key, part in self._observed.items()}

    def infos(self) -> Sequence[Info]:
        return [episode.info for episode in self._episodes]

    def masks(self) -> Bool[Tensor, "row output"]:
        masks = [action_mask(episode.env, episode.info) for episode in self._episodes]
        if any(mask is None for mask in masks):
            raise InputError(
                "The policy was trained with action masks, and this environment gives none. It "
                "needs an action_masks() method, or action_mask in its info."
            )
        return torch.from_numpy(np.array([np.hstack(mask) for mask in masks], dtype=bool))

    def step(self, action: Shaped[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        space = self._actions
        rows = action.cpu().numpy().astype(space.dtype).reshape(-1, *(space.shape or ()))
        return torch.from_numpy(self._send(rows))

    def _send(self, actions: Shaped[np.ndarray, "row ..."]) -> Float[np.ndarray, " row"]:
        each = zip(self._episodes, self._as_sent(actions), strict=True)
        return np.array([episode.step(action) for episode, action in each])

    def _as_sent(self, actions: Shaped[np.ndarray, "row ..."]) -> Iterable[Any]:
        return actions.tolist() if isinstance(self._actions, spaces.Discrete) else actions

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        table = [[episode.total, episode.steps, *episode.results] for episode in self._episodes]
        return dict(zip(self._names, torch.from_numpy(np.array(table)).T, strict=True))

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._episodes = [self._episodes[row] for row in rows.tolist()]

    def close(self) -> None:
        for episode in self._episodes:
            if episode.running:
                episode.env.close()
