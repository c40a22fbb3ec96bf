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
    load,
    remembered,
    seeded,
)
from tests.helpers import normal

ENCODER, CORE, VALUE = hidden(6, 8), seeded(nn.GRU, 8, 5), layer(5, 1)
STATISTICS = "obs_normalizer.running_mean_std.running_mean_std.obs"
RECURRENT = {"encoder.encoders.obs.mlp_head": ENCODER, "core.core": CORE, "critic_linear": VALUE}


def save(parts, last, **config):
    Path("run/checkpoint_p0").mkdir(parents=True)
    model = keyed(parts | {"action_parameterization.distribution_linear": last})
    saved = {"model": model, "best_performance": np.float32(1)}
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
