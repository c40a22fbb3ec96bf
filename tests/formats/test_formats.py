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
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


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
            "obs_std": STD.tolist(),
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


MOMENTS = {"_mean": MEAN[None], "_std": STD[None], "_var": STD[None] ** 2}
ACTOR = prefixed("actor.") | {"std": torch.ones(2)}


@pytest.mark.parametrize(
    "saved",
    [
        {"model_state_dict": ACTOR, "obs_norm_state_dict": MOMENTS},
        {"model_state_dict": ACTOR | prefixed("actor_obs_normalizer.", MOMENTS)},
        {
            "actor_state_dict": prefixed("mlp.")
            | prefixed("obs_normalizer.", MOMENTS)
            | {"std": torch.ones(2)}
        },
    ],
    ids=["version 2", "version 3", "version 4"],
)
def test_rsl_rl(saved):
    torch.save(saved, "model_1.pt")
    with pytest.raises(InputError, match="activation="):
        load("model_1.pt")
    Path("params").mkdir()
    Path("params/agent.yaml").write_text("x: !!python/tuple [1]\npolicy:\n  activation: elu\n")
    assert_acts(load("model_1.pt"), NET((OBS - MEAN) / (STD + 0.01)))


def test_rsl_rl_without_the_statistics_that_its_settings_promise():
    torch.save({"model_state_dict": ACTOR}, "model_1.pt")
    Path("agent.yaml").write_text("empirical_normalization: true\npolicy:\n  activation: elu\n")
    with pytest.raises(InputError, match="normalizer="):
        load("model_1.pt")


def test_cleanrl():
    torch.save(prefixed("actor.") | prefixed("critic."), "discrete")
    assert_acts(load("discrete", activation="elu"), NET(OBS).argmax(1))
    torch.save(prefixed("actor_mean.") | {"actor_logstd": torch.zeros(1, 2)}, "continuous")
    with pytest.raises(InputError, match="normalizer="):
        load("continuous", activation="elu")
    np.savez("moments.npz", mean=MEAN.numpy(), var=STD.numpy() ** 2, clip=2)
    assert_acts(
        load("continuous", activation="elu", normalizer="moments.npz"),
        NET(((OBS - MEAN) / STD).clamp(-2, 2)),
    )
    layers = nn.ModuleDict(dict(zip(("fc1", "fc2", "fc_mu"), NET[::2], strict=True))).state_dict()
    torch.save(
        (layers | {"action_scale": torch.full((2,), 2.0), "action_bias": torch.ones(2)}, {}), "td3"
    )
    assert_acts(load("td3", activation="elu"), 2 * NET(OBS).tanh() + 1)


def test_a_plain_state_dict():
    torch.save(NET.state_dict(), "weights.pt")
    assert_acts(load("weights.pt", activation="elu"), NET(OBS))
    assert_acts(load("weights.pt", activation="elu", head="tanh"), NET(OBS).tanh())
    torch.save(nn.Sequential(NET[0], nn.ELU(), nn.Dropout(), NET[4]).state_dict(), "unclear.pt")
    with pytest.raises(InputError, match="does not say"):
        load("unclear.pt", activation="elu")
