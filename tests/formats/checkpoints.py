"""Small networks, and the checkpoints that frameworks would save of them."""

from itertools import pairwise
from pathlib import Path

import torch
import yaml
from torch import nn

from hookedmesa import HookedMesaPolicy
from tests.helpers import normal

OBS, MEAN, STD = 3 * normal(9, 6), normal(6, seed=1), normal(6, seed=2).abs() + 0.1
STEPS = [3 * normal(9, 6, seed=step) for step in (3, 4, 5)]
load = HookedMesaPolicy.from_pretrained


def seeded(build, *arguments, seed=0, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build(*arguments, **options).requires_grad_(False)


def hidden(*sizes, activation=nn.ELU, seed=0):
    """Linear layers that each have an activation."""
    layers = [seeded(nn.Linear, *pair, seed=seed + n) for n, pair in enumerate(pairwise(sizes))]
    return nn.Sequential(*(module for layer in layers for module in (layer, activation())))


def mlp(*sizes, **options):
    return hidden(*sizes, **options)[:-1]


def layer(inputs, outputs, seed=7):
    return seeded(nn.Linear, inputs, outputs, seed=seed)


def keyed(parts, prefix=""):
    """The state dict of a module that has these modules, tensors or state dicts as its parts."""
    state = {}
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            state[prefix + name] = part
        else:
            own = part.state_dict() if isinstance(part, nn.Module) else part
            state |= keyed(own, f"{prefix}{name}.")
    return state


def listed(parts):
    """As `keyed`, but with torch's list of modules, which has those without weights too."""
    root = nn.Module()
    for name, part in parts.items():
        *parents, last = name.split(".")
        owner = root
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = getattr(owner, parent)
        if isinstance(part, torch.Tensor):
            owner.register_buffer(last, part)
        else:
            owner.add_module(last, part)
    return root.state_dict()


def write_yaml(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(yaml.safe_dump(content))


def last_step(policy, steps=STEPS):
    state = None
    for obs in steps:
        result = policy.step(obs, state)
        state = result.state
    return result


def remembered(rnn, before=lambda obs: obs, steps=STEPS):
    """What an RNN gives at the last of the steps."""
    return rnn(torch.stack([before(obs) for obs in steps]))[0][-1]


def close(found, expected):
    torch.testing.assert_close(found, expected.reshape(found.shape), atol=2e-5, rtol=2e-5)
