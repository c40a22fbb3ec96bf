"""Any Gymnasium environment as a batch: one instance for each seed, and no autoreset."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch, Environment, Judging
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

if TYPE_CHECKING:
    from hookedmesa.episodes.record import Episodes

DEFAULT_STEP_CAP = 1000
MAX_STEP_CAP = 100_000
_FLAT_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass
class Trajectory:
    """One episode, as a user's readout sees it. `observations` includes the final one."""

    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)


Readout = Callable[[Trajectory], float]
Factory = Callable[[], gymnasium.Env[Any, Any]]


class _Episode:
    def __init__(self, owner: "GymEnvironment", seed: int) -> None:
        self.owner, self.env = owner, owner.factory()
        self.obs = self.env.reset(seed=seed)[0]
        self.running = True
        self.readouts = dict.fromkeys(owner.judging.judged, 0.0)
        self.trajectory = Trajectory([np.array(self.obs)])

    def step(self, action: Any) -> float:
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.readouts["return"] += float(reward)
        self.readouts["steps"] += 1
        if self.owner.readouts:
            self.trajectory.observations.append(np.array(self.obs))
            self.trajectory.actions.append(action)
            self.trajectory.rewards.append(float(reward))
            self.trajectory.infos.append(info)
        if terminated or truncated or self.readouts["steps"] == self.owner.max_steps:
            self.running = False
            self.env.close()
            for name, readout in self.owner.readouts.items():
                self.readouts[name] = float(readout(self.trajectory))
        return float(reward)


class _GymBatch(Batch):
    def __init__(self, owner: "GymEnvironment", seeds: list[int]) -> None:
        self._owner = owner
        self._episodes = [_Episode(owner, seed) for seed in seeds]
        if len({id(episode.env.unwrapped) for episode in self._episodes}) < len(seeds):
            raise InputError("The environment factory must make a new environment at each call.")

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return torch.from_numpy(np.array([episode.running for episode in self._episodes]))

    def observe(self) -> Float[Tensor, "row obs"]:
        rows = np.array([episode.obs for episode in self._episodes], dtype=np.float64)
        return torch.from_numpy(rows.reshape(len(rows), -1))

    def step(self, action: Shaped[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        space = self._owner.action_space
        rows = action.cpu().numpy().astype(space.dtype).reshape(-1, *(space.shape or ()))
        actions = rows.tolist() if isinstance(space, spaces.Discrete) else rows
        rewards = [episode.step(row) for episode, row in zip(self._episodes, actions, strict=True)]
        return torch.tensor(rewards, dtype=torch.float64)

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        table = [list(episode.readouts.values()) for episode in self._episodes]
        columns = torch.from_numpy(np.array(table)).T
        return dict(zip(self._owner.judging.judged, columns, strict=True))

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._episodes = [self._episodes[row] for row in rows.tolist()]

    def close(self) -> None:
        for episode in self._episodes:
            if episode.running:
                episode.env.close()


class GymEnvironment(Environment):
    """A Gymnasium id, or a function that makes an environment.

    `readouts` adds functions of a `Trajectory` to `return` and `steps`; verdicts judge them all.
    `max_steps` caps episodes, and defaults to the time limit, or 1,000 where there is none.
    """

    max_rows = 256

    def __init__(
        self,
        source: str | Factory,
        readouts: Mapping[str, Readout] | None = None,
        max_steps: int | None = None,
    ) -> None:
        self.source, self.readouts = source, dict(readouts or {})
        for name in self.readouts:
            if name in ("return", "steps") or not name.isidentifier() or name != name.lower():
                raise InputError(f"{name!r} cannot name a readout: use a new lower-case word.")
        self.judging = Judging(("return", "steps", *self.readouts), health="return")
        sample = self.factory()
        self.observation_space, self.action_space = sample.observation_space, sample.action_space
        self.name = sample.spec.id if sample.spec else type(sample.unwrapped).__name__
        limit = _time_limit(sample)
        sample.close()
        for space in (self.observation_space, self.action_space):
            if not isinstance(space, _FLAT_SPACES):
                kind = type(space).__name__
                raise InputError(f"{self.name} has a {kind} space. Flatten it with a wrapper.")
        self.max_steps = (limit or DEFAULT_STEP_CAP) if max_steps is None else max_steps
        check_count("The step cap", self.max_steps, 1, MAX_STEP_CAP)
        if limit is None or self.max_steps < limit:
            has = "no time limit" if limit is None else f"a time limit of {limit:,} steps"
            self.notes = (f"{self.name} has {has}; episodes were cut at {self.max_steps:,} steps.",)

    def factory(self) -> gymnasium.Env[Any, Any]:
        if callable(self.source):
            return self.source()
        try:
            return gymnasium.make(self.source, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Cannot make the environment {self.source!r}: {error}") from error

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        return _GymBatch(self, seeds)

    def check_fits(self, policy: HookedMesaPolicy) -> None:
        gives, takes = math.prod(self.observation_space.shape or ()), policy.width("input.obs")
        if gives != takes:
            raise self.misfit(policy, f"it takes {takes} values, and an observation has {gives}.")
        categories = policy.encoder.categories
        if categories is not None and categories != _category_counts(self.observation_space):
            raise self.misfit(
                policy, f"it one-hot encodes {categories} values, not {self.observation_space}."
            )
        head, outputs, space = policy.head, policy.structure.outputs, self.action_space
        if (counts := _category_counts(space)) is not None:
            fits = head.kind == "argmax" and (head.sizes or [outputs]) == counts
            fits = fits and not np.any(getattr(space, "start", 0))
        else:
            binary = isinstance(space, spaces.MultiBinary)
            fits = head.kind == "binary" if binary else not head.discrete
            fits = fits and outputs == math.prod(space.shape or ())
        if not fits:
            raise self.misfit(
                policy,
                f"it has {outputs} outputs and the head '{head}', and the actions are {space}. "
                "If its file records no head, pass --head.",
            )

    def probe_targets(self, episodes: "Episodes") -> dict[str, Float[Tensor, "episode step ..."]]:
        to_go = episodes.rewards.flip(1).cumsum(1).flip(1)
        return {"return_to_go": to_go, "action": episodes.actions.double()}


def _category_counts(space: spaces.Space[Any]) -> list[int] | None:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.flatten().tolist() if isinstance(space, spaces.MultiDiscrete) else None


def _time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
