"""A short task, and policies for it whose flaws are written down."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from hookedmesa import GymEnvironment, HookedMesaPolicy

STEPS = 12
QUICK = {"seeds": 16, "budget": 900}


class Echo(gymnasium.Env):
    """Four fresh numbers at each step, of which the action should repeat the first two."""

    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.draws = iter(self.np_random.uniform(-1, 1, (STEPS + 1, 4)).astype(np.float32))
        return self.observe(), {}

    def observe(self):
        self.seen = next(self.draws)
        return self.seen

    def errors(self, action):
        return abs(action - self.seen[:2]).tolist()

    def step(self, action):
        first, second = self.errors(action)
        obs = self.observe()
        info = {"reward_first": -first, "reward_second": -second, "sum": float(self.seen[2:].sum())}
        return obs, -first - second, False, False, info


class Pick(Echo):
    """The action should be the place of the largest of the first three numbers."""

    action_space = spaces.Discrete(3)

    def errors(self, action):
        return float(action != self.seen[:3].argmax()), 0.0


class Lit(Echo):
    """The first two numbers, beside an image that is bright where the third is high."""

    observation_space = spaces.Dict(
        {"image": spaces.Box(0, 1, (1, 12, 12)), "target": spaces.Box(-1, 1, (2,))}
    )

    def observe(self):
        seen = super().observe()
        return {"image": np.full((1, 12, 12), (seen[2] + 1) / 2, np.float32), "target": seen[:2]}


def task(kind=Echo):
    return GymEnvironment(kind, max_steps=STEPS)


class Written(nn.Module):
    """`change` is a function of the sound output, the observation and the step's number."""

    def __init__(self, change, outputs):
        super().__init__()
        self.change, self.copy = change, nn.Linear(4, outputs, bias=False)
        self.copy.weight.data = torch.eye(4)[:outputs]

    def forward(self, obs, clock=None):
        output = self.change(self.copy(obs), obs, clock)
        return output if clock is None else (output, clock + 1)


def written(change=lambda output, obs, clock: output, discrete=False, memory=False):
    first = (lambda batch: torch.zeros(batch, 1)) if memory else None
    head = "argmax" if discrete else "clip"
    return HookedMesaPolicy(Written(change, 2 + discrete), head=head, initial_state=first)


def wrong_where(holds, **kind):
    return written(lambda out, obs, clock: torch.where(holds(obs, clock), -out, out), **kind)


def chain(scales=(1, 1, 1)):
    """Three Linear layers, which are sound while no layer's second unit is scaled."""
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    signs = torch.cat([torch.eye(4), -torch.eye(4)])
    for layer, weight, scale in zip(
        net[::2], (signs, torch.eye(8), signs.T[:2]), scales, strict=True
    ):
        layer.weight.data, layer.bias.data = weight.clone(), torch.zeros(len(weight))
        layer.weight.data[1::4] *= scale
    return HookedMesaPolicy(net, head="clip")
