import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import InputError
from tests.formats.checkpoints import (
    MEAN,
    OBS,
    STD,
    close,
    hidden,
    keyed,
    last_step,
    layer,
    listed,
    load,
    remembered,
    seeded,
)
from tests.helpers import normal

ENCODER, CORE, VALUE = hidden(6, 8), seeded(nn.GRU, 8, 5), layer(5, 1)
STATISTICS = "obs_normalizer.running_mean_std.running_mean_std.obs"
RECURRENT = {"encoder.encoders.obs.mlp_head": ENCODER, "core.core": CORE, "critic_linear": VALUE}


def save(parts, last, optimizer=None, **config):
    Path("run/checkpoint_p0").mkdir(parents=True)
    model = keyed(parts | {"action_parameterization.distribution_linear": last})
    saved = {"model": model, "best_performance": np.float32(1), "optimizer": optimizer}
    torch.save(saved, "run/checkpoint_p0/checkpoint_000000001_20.pth")
    Path("run/config.json").write_text(json.dumps({"nonlinearity": "elu"} | config))


def test_a_gaussian_with_statistics():
    last = layer(5, 4)
    moments = {"running_mean": MEAN, "running_var": STD**2}
    save(RECURRENT | {STATISTICS: moments}, last, obs_scale=2, obs_subtract_mean=1)
    features = remembered(
        CORE, lambda obs: ENCODER((((obs - 1) / 2 - MEAN) / (STD**2 + 1e-5).sqrt()).clamp(-5, 5))
    )
    step = last_step(load("run", head="identity"))
    close(step.action, last(features)[:, :2])
    close(step.distribution.stddev, last(features)[:, 2:].exp())
    close(step.value, VALUE(features))


def test_the_action_space_is_asked_for():
    save(RECURRENT, layer(5, 4))
    with pytest.raises(InputError, match="head="):
        load("run")
    outputs = layer(5, 4)(remembered(CORE, ENCODER))
    close(last_step(load("run", head="identity")).action, outputs[:, :2])
    close(last_step(load("run", head="argmax")).action, outputs.argmax(1))
    close(last_step(load("run", head="argmax:2,2")).action, outputs.view(9, 2, 2).argmax(2))


def test_an_image_and_a_vector_with_a_bounded_mean():
    convolutions = nn.Sequential(
        seeded(nn.Conv2d, 3, 4, 8, 4),
        nn.ELU(),
        seeded(nn.Conv2d, 4, 2, 4, 2),
        nn.ELU(),
        nn.Flatten(),
    )
    last, frames = layer(10, 2), 255 * normal(9, 3, 20, 20).sigmoid()
    parts = {
        "encoder.encoders.obs.enc.conv_head": convolutions,
        "encoder.encoders.joints.mlp_head": ENCODER,
        "critic_linear": layer(10, 1),
        "action_parameterization.learned_stddev": torch.zeros(2),
    }
    save(
        parts,
        last,
        encoder_conv_architecture="convnet_impala",
        obs_scale=255,
        continuous_tanh_scale=0.5,
    )
    features = torch.cat([ENCODER(OBS), convolutions(frames / 255)], 1)
    close(load("run")({"obs": frames, "joints": OBS}), 0.5 * (last(features) / 0.5).tanh())
    Path("run/config.json").unlink()
    with pytest.raises(InputError, match=r"config\.json"):
        load("run", activation="elu")


def trained_on(log_prob):
    """A last layer, and the state of the optimizer that took one step on it."""
    last = layer(5, 6).requires_grad_()
    optimizer = torch.optim.Adam(last.parameters())
    (normal(9) * log_prob(last(normal(9, 5, seed=1)))).mean().backward()
    optimizer.step()
    return last.requires_grad_(False), optimizer.state_dict()


def gaussian(outputs):
    mean, log_std = outputs.chunk(2, dim=1)
    return torch.distributions.Normal(mean, log_std.exp()).log_prob(normal(*mean.shape)).sum(1)


def choice(outputs):
    return outputs.log_softmax(1)[:, 0]


def test_gradients_that_no_softmax_gives_show_continuous_actions():
    last, optimizer = trained_on(gaussian)
    save(RECURRENT, last, optimizer)
    close(last_step(load("run")).action, last(remembered(CORE, ENCODER))[:, :3])


@pytest.mark.parametrize(
    "log_prob",
    [
        choice,
        lambda outputs: choice(outputs[:, :2]) + choice(outputs[:, 2:]),
        lambda outputs: gaussian(outputs[:, :4]) + choice(outputs[:, 4:]),
        lambda outputs: choice(outputs + 25 * (torch.arange(6) == 0)),
    ],
    ids=["one", "two", "mixed", "certain"],
)
def test_any_softmax_leaves_the_head_to_the_user(log_prob):
    save(RECURRENT, *trained_on(log_prob))
    with pytest.raises(InputError, match="head="):
        load("run")


def test_without_its_config_the_scale_of_observations_is_not_assumed():
    save(RECURRENT, layer(5, 4))
    Path("run/config.json").unlink()
    with pytest.raises(InputError, match="obs_scale"):
        load("run", activation="elu", head="argmax")
    Path("run/config.json").write_text("{}")
    assert load("run", activation="elu", head="argmax").outputs == 4


def test_keys_whose_encoders_are_empty_are_joined():
    parts = {f"encoder.encoders.{key}.mlp_head": nn.Identity() for key in "az"}
    parts |= {
        "critic_linear": layer(6, 1),
        "action_parameterization.distribution_linear": layer(6, 3),
    }
    torch.save({"model": listed(parts)}, "checkpoint.pth")
    policy = load("checkpoint.pth", activation="elu", head="argmax")
    close(policy.step({"z": OBS[:, 2:], "a": OBS[:, :2]}, None).value, layer(6, 1)(OBS))
