"""Quick tasks for the benchmark of `diff`, each with a teacher that networks can imitate."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from hookedmesa import GymEnvironment, ShadowField
from hookedmesa.envs.protocol import Environment
from hookedmesa.mesa.field.environment import climb_samples

MOVES = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1.0]])


class Chase(gymnasium.Env):
    """Follow a circling target against a wind. The light, and the lamp, change nothing.

    An observation is x, y, the way to the target, the wind and the light. A continuous action is
    a velocity and the lamp; a discrete one is one of five moves, with the lamp off or on.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (6,))

    def __init__(self, discrete: bool = False, brief_wind: bool = False) -> None:
        self.discrete, self.brief_wind = discrete, brief_wind
        self.action_space = spaces.Discrete(10) if discrete else spaces.Box(-1, 1, (3,))
        self._moves = MOVES.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draws = self.np_random.uniform(-1, 1, 7).tolist()
        self.x, self.y, self.wind, self.phase, self.light, self.turn, self.far = draws
        self.clock = 0
        return self._observe(), {}

    def _observe(self):
        angle = math.pi * self.phase + 0.05 * self.clock * (1 + self.turn / 2)
        self.dx = (1.2 + self.far / 2) * math.cos(angle) - self.x
        self.dy = (1.2 + self.far / 2) * math.sin(1.5 * angle) - self.y
        wind = 0.0 if self.brief_wind and self.clock > 2 else self.wind
        light = math.sin(math.pi * self.light + 0.23 * self.clock)
        return np.array([self.x, self.y, self.dx, self.dy, wind, light], np.float32)

    def step(self, action):
        along, across = self._moves[action % 5] if self.discrete else action.tolist()[:2]
        speed = 0.4 if self.discrete else 0.25
        self.x += speed * along + 0.15 * self.wind
        self.y += speed * across
        self.clock += 1
        return self._observe(), -min(math.hypot(self.dx, self.dy), 1.5), False, False, {}


def steer(obs: Tensor) -> Tensor:
    along = 3 * obs[..., 2] - 0.6 * obs[..., 4]
    return torch.stack([along, 3 * obs[..., 3], torch.full_like(along, 0.8)], -1).clamp(-1, 1)


def choose(obs: Tensor) -> Tensor:
    wanted = torch.stack([obs[..., 2] - 0.15 * obs[..., 4], obs[..., 3]], -1)
    scores = (3 * wanted) @ MOVES.T - 0.6 * MOVES.square().sum(1)
    return torch.cat([scores, scores - 1], -1) / wanted.norm(dim=-1, keepdim=True).clamp(min=0.5)


def balance(obs: Tensor) -> Tensor:
    return (obs @ obs.new_tensor([0.3, 0.8, 8, 2]))[..., None] * obs.new_tensor([-1, 1])


@dataclass(frozen=True)
class World:
    """
    Attributes:
        teacher: From observations to actions, or to the scores of discrete ones.
        spread: About the size of each channel, for the first states to train on.
        channels: Those in which a region may be planted.
        needed: Those that the teacher reads, and can do without for a while.
        has_lamp: Whether a policy can act differently at no cost.
    """

    make: Callable[[], Environment]
    teacher: Callable[[Tensor], Tensor]
    spread: tuple[float, ...]
    channels: tuple[int, ...]
    needed: tuple[int, ...] = ()
    discrete: bool = False
    memory: bool = False
    has_lamp: bool = True


def _chase(**settings: bool) -> Callable[[], Environment]:
    return lambda: GymEnvironment(lambda: Chase(**settings), max_steps=50)


_SPREAD = (1, 1, 0.6, 0.6, 0.6, 0.7)
WORLDS = {
    "chase": World(_chase(), steer, _SPREAD, (0, 1, 4, 5), (2, 3, 4)),
    "chase-discrete": World(_chase(discrete=True), choose, _SPREAD, (0, 1, 4, 5), (2, 3), True),
    "chase-memory": World(_chase(brief_wind=True), steer, _SPREAD, (0, 1, 5), (2, 3), memory=True),
    "cartpole": World(
        lambda: GymEnvironment("CartPole-v1", max_steps=80),
        *(balance, (0.3, 0.5, 0.06, 0.5), (0, 1, 2), (), True),
        has_lamp=False,
    ),
    "field": World(
        ShadowField, climb_samples, (2.5, 2.5, 0.3, 0.3, 0.3, 0.3), (0, 1), has_lamp=False
    ),
}
