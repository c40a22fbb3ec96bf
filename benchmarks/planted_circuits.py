"""Policies in which known units carry one input, and the tasks that they solve."""

from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from scipy.linalg import hadamard
from torch import nn

from hookedmesa import HookedMesaPolicy

CHANNELS, SPREAD, FRONT = 6, 16, 16
# A ReLU stays linear behind this bias, and a tanh nearly so at this gain.
OFFSET, TANH_GAIN = 30.0, 0.1
FAMILIES = {
    "plain": {},
    "decoy pairs": {"decoys": 2},
    "decoy triples": {"decoys": 3},
    "decoy pairs, discrete": {"decoys": 2, "discrete": True},
    "together": {"together": True},
    "together, decoy pairs": {"together": True, "decoys": 2},
    "unrewarded action": {"unrewarded": True},
    "deep, decoy pairs": {"deep": True, "decoys": 2},
    "convolutional, decoy pairs": {"image": True, "decoys": 2},
}


class Follow(gymnasium.Env):
    """The first action should equal `weights` · observation, or a choice should give its sign."""

    def __init__(self, weights, switch=None, discrete=False, image=False):
        self.weights, self.switch, self.discrete, self.image = weights, switch, discrete, image
        shape = (CHANNELS, 7, 7) if image else (CHANNELS,)
        self.observation_space = spaces.Box(-np.inf, np.inf, shape)
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps_left = self.np_random.normal(size=CHANNELS), 8
        return self.observe(), {}

    def observe(self):
        self.seen = self.state.astype(np.float32)
        if self.switch is not None:
            self.seen[self.switch] = self.seen[self.switch] > 0
        return np.tile(self.seen[:, None, None], (1, 7, 7)) if self.image else self.seen

    def step(self, action):
        wanted = float(self.weights @ self.seen)
        push = 2 * action - 1 if self.discrete else action[0]
        reward = float(push * wanted > 0) if self.discrete else -abs(float(push) - wanted)
        self.state = 0.6 * self.state + 0.8 * self.np_random.normal(size=CHANNELS)
        self.state -= 0.1 * np.tanh(push)
        self.steps_left -= 1
        return self.observe(), reward, False, self.steps_left == 0, {}


class Recall(gymnasium.Env):
    """Channel 2 is ±1 at every step, and channel 0 flags one step. The last two actions should
    repeat what channel 2 was then."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, cue_step, steps):
        self.cue_step, self.steps = cue_step, steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen, self.clock = self.np_random.normal(size=(self.steps + 1, 4)), 0
        self.seen[:, 0] = np.arange(self.steps + 1) == self.cue_step
        self.seen[:, 2] = np.sign(self.seen[:, 2])
        return self.seen[0].astype(np.float32), {}

    def step(self, action):
        self.clock += 1
        error = abs(float(action[0]) - self.seen[self.cue_step, 2])
        reward = -error * (self.clock > self.steps - 2)
        return self.seen[self.clock].astype(np.float32), reward, self.clock == self.steps, False, {}


@dataclass(frozen=True)
class Planted:
    """`matrices` are the weights from the observation up. The site follows `matrices[depth]`."""

    policy: HookedMesaPolicy
    env: partial
    channel: int
    circuit: dict[str, list[int]]
    method: str
    matrices: list[np.ndarray] = field(default_factory=list)
    depth: int = 0
    cue_step: int | None = None


def _filled(layer, weight, bias):
    places = layer.weight[0, 0].numel()
    weight = torch.tensor(weight / places).float()
    layer.weight.data = (
        weight.reshape(*weight.shape, *[1] * (layer.weight.ndim - 2))
        .expand_as(layer.weight)
        .clone()
    )
    layer.bias.data = torch.tensor(bias).float()
    return layer


def feedforward(
    seed, decoys=0, together=False, discrete=False, unrewarded=False, deep=False, image=False
):
    """One layer holds the planted units, among others that read the remaining channels and a
    little of the cue. In every other layer the cue is spread evenly over 8 units or more.

    Args:
        decoys: The size of groups of units that read the cue, and whose large weights cancel.
        together: The next layer passes the cue on only if every planted unit has it.
        unrewarded: Other units carry the cue to an action that the task ignores.
    """
    random = np.random.default_rng(seed)
    width, channel = int(random.choice([32, 64, 128])), int(random.integers(CHANNELS))
    size = int(random.integers(1 + together, 3 if discrete else 5))
    free = iter(random.permutation(width).tolist())
    # What each unit reads, and what it adds to the cue's sum, the context's, and the second action.
    reads, writes = np.zeros((width, CHANNELS)), np.zeros((3, width))

    def carry(total, gain, to=0):
        unit = next(free)
        reads[unit, channel] = gain * random.choice([-1, 1]) * random.uniform(0.5, 2)
        writes[to, unit] = total / reads[unit, channel]
        return unit

    planted = sorted(carry(1 / size, 1) for _ in range(size))
    for _ in range(random.integers(1, 4) if decoys else 0):
        parts = random.uniform(2, 8, decoys - 1) * random.choice([-1, 1])
        group = [carry(total, 1) for total in (*parts, -parts.sum())]
        # Through a tanh, units cancel only if they are equally saturated.
        totals = writes[0, group] * reads[group, channel]
        reads[group, channel] = np.sign(reads[group, channel]) * random.uniform(1, 3)
        writes[0, group] = totals / reads[group, channel]
    for _ in range(random.integers(2, 5) if unrewarded else 0):
        carry(random.uniform(0.5, 2), 2, to=2)
    others = list(free)
    reads[others] = random.normal(size=(len(others), CHANNELS)) / 2
    reads[others, channel] *= 0.05
    writes[1, others] = random.normal(size=len(others)) / np.sqrt(len(others))
    weights = writes[1] @ reads + np.eye(CHANNELS)[channel]

    tanh = bool(random.integers(2))
    gain, offset = (TANH_GAIN, 0.0) if tanh else (1.0, OFFSET)
    copies = np.repeat(np.eye(3), SPREAD // 2, axis=0)
    threshold, slope = np.full(len(copies), OFFSET), np.ones(len(copies))
    if together:
        threshold[: SPREAD // 2], slope[: SPREAD // 2] = 1 - size, size
    spread = slope[:, None] * copies @ writes / gain
    head = np.array([[-1, -1, 0], [1, 1, 0]] if discrete else [[1, 1, 0], [0, 0, 1]])
    head = head @ copies.T / (SPREAD // 2)
    matrices = [gain * reads, spread, head]
    biases = [np.full(width, offset), threshold - offset * spread.sum(axis=1)]
    biases.append(-head @ threshold.clip(min=0))
    activations = [nn.Tanh() if tanh else nn.ReLU(), nn.ReLU()]
    if deep:
        mixing = hadamard(FRONT)[:, 1 : CHANNELS + 1].astype(float)
        matrices[:1] = [mixing, matrices[0] @ mixing.T / FRONT]
        biases.insert(0, np.full(FRONT, OFFSET))
        activations.insert(0, nn.ReLU())
    sizes = [CHANNELS, *map(len, matrices)]
    layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
    if image:
        layers[:2] = [nn.Conv2d(*pair, 3, stride=2) for pair in pairwise(sizes[:3])]
    layers = list(map(_filled, layers, matrices, biases))
    modules = [module for pair in zip(layers, activations, strict=False) for module in pair]
    net = nn.Sequential(*modules, *[nn.Flatten()] * image, layers[-1])
    policy = HookedMesaPolicy(net, head="argmax" if discrete else "identity")
    env = partial(Follow, weights, channel if together else None, discrete, image)
    method = str(random.choice(["mean", "zero"] if together else ["mean", "zero", "resample"]))
    site = f"net.{3 if deep else 1}"
    return Planted(policy, env, channel, {site: planted}, method, matrices, int(deep))


class Latches(nn.Module):
    def __init__(self, cell, width):
        super().__init__()
        self.cell, self.head = cell(4, width), nn.Linear(width, 1)

    def forward(self, obs, state):
        state = self.cell(obs, state)
        return self.head(state[0] if isinstance(state, tuple) else state), state

    def initial_state(self, batch):
        zeros = torch.zeros(batch, self.cell.hidden_size)
        return (zeros, zeros.clone()) if isinstance(self.cell, nn.LSTMCell) else zeros


@torch.no_grad()
def recurrent(seed, lstm=False, longest=40):
    """A few units take in channel 2 at the flagged step, and hold it. The rest are random."""
    random = np.random.default_rng(seed)
    width, size = int(random.choice([16, 32])), int(random.integers(1, 4))
    steps = int(random.integers(6, longest))
    cue_step = int(random.integers(steps - 3))
    planted = sorted(random.choice(width, size, replace=False).tolist())
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = Latches(nn.LSTMCell if lstm else nn.GRUCell, width)
    cell = net.cell
    inputs, bias = cell.weight_ih.view(-1, width, 4), cell.bias_ih.view(-1, width)
    for part in (inputs, bias, cell.weight_hh.view(-1, width, width), cell.bias_hh.view(-1, width)):
        part[:, planted] = 0
    # In both cells, gate 1 keeps what a unit holds, and block 2 is what it may take in.
    bias[1, planted], inputs[1, planted, 0], inputs[2, planted, 2] = 10, -20, 1
    if lstm:
        bias[0, planted], inputs[0, planted, 0], bias[3, planted] = -10, 20, 10
    held = np.tanh(np.tanh(1)) if lstm else np.tanh(1)
    net.head.weight *= 0.05
    net.head.weight[0, planted], net.head.bias[:] = 1 / (size * held), 0
    policy = HookedMesaPolicy(net, head="identity", initial_state=net.initial_state)
    # An LSTM's memory is its outputs and then its cells.
    circuit = {"memory": [unit + width * lstm for unit in planted]}
    method = str(random.choice(["mean", "zero", "resample"]))
    return Planted(policy, partial(Recall, cue_step, steps), 2, circuit, method, cue_step=cue_step)
