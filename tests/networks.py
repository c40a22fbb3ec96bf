"""One small policy of each kind, and an environment that any of them can run in."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from hookedmesa import HookedMesaPolicy


class Recurrent(nn.Module):
    """Torch's sequence modules put time first, and return tuples."""

    def __init__(self, cell, width, outputs, depth=1):
        super().__init__()
        self.embed, self.head = nn.Linear(4, width), nn.Linear(width, outputs)
        self.rnn = cell(width, width, depth)

    def forward(self, obs, state):
        sequence, state = self.rnn(functional.relu(self.embed(obs))[None], state)
        return self.head(sequence[0]), state

    def initial_state(self, batch):
        zeros = torch.zeros(self.rnn.num_layers, batch, self.rnn.hidden_size)
        return (zeros, zeros.clone()) if isinstance(self.rnn, nn.LSTM) else zeros


class Block(nn.Module):
    """It works in place, and uses one activation twice."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        hidden = self.first(x)
        self.act(hidden)
        hidden = self.second(hidden)
        hidden += x
        return self.act(hidden)


class TwoInputs(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.inputs = nn.ModuleDict({"goal": nn.Linear(2, width), "position": nn.Linear(2, width)})
        self.mix, self.head = nn.Linear(2 * width, width), nn.Linear(width, outputs)

    def forward(self, obs):
        both = [layer(obs[key]).tanh() for key, layer in self.inputs.items()]
        return self.head(self.mix(torch.cat(both, dim=1)).tanh())


class Attention(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 2 * width), nn.Linear(2 * width, outputs)
        self.block = nn.TransformerEncoderLayer(2 * width, 2, width, batch_first=True)

    def forward(self, obs):
        return self.head(self.block(self.embed(obs.view(len(obs), 2, 2))).mean(dim=1))


def convolutional(width, outputs, depth):
    inner = [
        m for _ in range(depth - 1) for m in (nn.Conv2d(width, width, 3, padding=1), nn.Tanh())
    ]
    ending = [nn.Flatten(), nn.Linear(16 * width, width), nn.Tanh(), nn.Linear(width, outputs)]
    return nn.Sequential(nn.Conv2d(2, width, 3), nn.ReLU(), *inner, *ending)


BUILDERS = {
    "gru": lambda width, outputs, depth: Recurrent(nn.GRU, width, outputs, depth),
    "lstm": lambda width, outputs, depth: Recurrent(nn.LSTM, width, outputs, depth),
    "convolutional": convolutional,
    "residual": lambda width, outputs, depth: nn.Sequential(
        nn.Linear(4, width), *(Block(width) for _ in range(depth)), nn.Linear(width, outputs)
    ),
    "dict": lambda width, outputs, depth: TwoInputs(width, outputs),
    "attention": lambda width, outputs, depth: Attention(width, outputs),
}
KINDS = list(BUILDERS)


def policy_of(kind, width=6, depth=1, discrete=False, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = BUILDERS[kind](width, 3 if discrete else 2, depth)
    for weight in net.parameters():
        weight.data *= 2 if weight.ndim > 1 else 1
    options |= {"head": "argmax" if discrete else "tanh"}
    if kind == "convolutional":
        options["obs_std"] = 255
    return HookedMesaPolicy(net, initial_state=getattr(net, "initial_state", None), **options)


class Walk(gymnasium.Env):
    """A point that actions push. An episode's length depends on its seed and on its actions."""

    def __init__(self, kind="vector", discrete=False):
        self.kind = kind
        plane = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = {
            "convolutional": spaces.Box(0, 255, (2, 6, 6), np.uint8),
            "dict": spaces.Dict({"goal": plane, "position": plane}),
        }.get(kind, spaces.Box(-np.inf, np.inf, (4,)))
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps_left = self.np_random.normal(size=4), self.np_random.integers(3, 12)
        return self.observe(), {}

    def observe(self):
        state = self.state.astype(np.float32)
        if self.kind == "convolutional":
            waves = np.sin(self.state.reshape(2, 2, 1) * np.arange(1, 19)).reshape(2, 6, 6)
            return (127 * (1 + waves)).astype(np.uint8)
        return {"goal": state[:2], "position": state[2:]} if self.kind == "dict" else state

    def step(self, action):
        push = np.array([action - 1, 1 - action / 2]) if np.ndim(action) == 0 else action
        self.state = 0.9 * self.state + np.concatenate([self.np_random.normal(size=2), push]) / 3
        self.steps_left -= 1
        ended = bool(self.steps_left == 0 or self.state[2] > 1.5)
        return self.observe(), float(push[0]), ended, False, {"x": self.state[2]}


def walk(kind, discrete=False):
    return lambda: Walk(kind, discrete)


def batch_for(kind, rows=5):
    seen = [Walk(kind).reset(seed=seed)[0] for seed in range(rows)]
    if kind == "dict":
        return {key: torch.tensor(np.array([obs[key] for obs in seen])) for key in seen[0]}
    return torch.tensor(np.array(seen))
