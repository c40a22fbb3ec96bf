import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import ActionHead, HookedMesaPolicy, InputError, save_policy
from tests.helpers import normal, random_policy

OBS, MEAN, STD = 3 * normal(9, 6), normal(6, seed=1), normal(6, seed=2).abs() + 0.1
NET = random_policy(activation=nn.ELU).net
load = HookedMesaPolicy.from_pretrained


def prefixed(prefix, state=None):
    return {prefix + key: value for key, value in (state or NET.state_dict()).items()}


def assert_acts(policy, expected):
    torch.testing.assert_close(policy(OBS), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("prefix", ["net.", "actor.net."])
def test_the_studys_checkpoint(prefix):
    config = {"action_scale": 2.0, "activation": "elu", "depth": 2}
    torch.save(
        {
            "policy_config": config,
            "model_state_dict": prefixed(prefix),
            "obs_mean": MEAN.tolist(),
            "obs_std": STD.numpy(),
        },
        "p.pt",
    )
    assert_acts(load("p.pt"), 2 * NET((OBS - MEAN) / STD).tanh())
    with pytest.raises(InputError, match="recorded as elu"):
        load("p.pt", activation="tanh")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_studys_json(encoding):
    saved = {
        "format": "mesa-policy-json-v1",
        "activation": "elu",
        "action_scale": 1,
        "depth": 2,
        "layers": [{"weight": m.weight.tolist(), "bias": m.bias.tolist()} for m in NET[::2]],
        "normalization": {"obs_mean": MEAN.tolist(), "obs_std": STD.tolist()},
    }
    Path("p.policy.json").write_text(json.dumps(saved), encoding=encoding)
    assert_acts(load("p.policy.json"), NET((OBS - MEAN) / STD).tanh())


def test_the_native_format_keeps_everything():
    block = nn.Sequential(
        OrderedDict(
            a=nn.Linear(6, 8, bias=False),
            b=nn.LayerNorm(8, eps=0.1),
            c=nn.LeakyReLU(0.3),
            d=nn.Dropout(),
        )
    )
    net = nn.Sequential(block, nn.Linear(8, 8), nn.PReLU(8), nn.Linear(8, 2))
    policy = HookedMesaPolicy(
        net, MEAN, STD, obs_clip=1.5, head=ActionHead("clip", [-0.1, -np.inf], [0.1, 0])
    )
    save_policy(policy, "p.safetensors")
    assert load("p.safetensors")(OBS).equal(policy(OBS))
    assert list(load("p.safetensors").hook_dict) == list(policy.hook_dict)
    with pytest.raises(InputError, match="already exists"):
        save_policy(policy, "p.safetensors")


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"obs_clip": 5}, {}, "obs_clip"),
        ({"obs_dim": 7}, {}, "declares obs_dim 7"),
        ({}, {"gain": torch.ones(2)}, "gain"),
    ],
)
def test_what_the_study_never_wrote_stops_the_load(config, weights, message):
    saved = {
        "policy_config": {"action_scale": 1.0} | config,
        "model_state_dict": prefixed("net.") | weights,
    }
    torch.save(saved | {"obs_mean": MEAN.numpy(), "obs_std": STD.numpy()}, "p.pt")
    with pytest.raises(InputError, match=message):
        load("p.pt")
