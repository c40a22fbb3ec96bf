from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from hookedmesa import InputError, save_policy
from hookedmesa.envs.spaces import fitted_to_spaces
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
    mlp,
    remembered,
    seeded,
    write_yaml,
)

TRUNK, MU, VALUE = hidden(6, 8, 7), layer(7, 2), layer(7, 1, seed=8)
MOMENTS = {"running_mean": MEAN.double(), "running_var": STD.double() ** 2, "count": torch.ones(())}
HEADS = {"mu": MU, "value": VALUE, "sigma": torch.tensor([0.0, -1.0])}


def normalised(obs):
    return ((obs - MEAN) / (STD**2 + 1e-5).sqrt()).clamp(-5, 5)


def save(parts, network=None, moments=MOMENTS, **params):
    Path("run/nn").mkdir(parents=True)
    values = {"running_mean": torch.tensor([3.0]), "running_var": torch.tensor([4.0])}
    model = keyed({"a2c_network": parts, "running_mean_std": moments, "value_mean_std": values})
    torch.save({"model": model, "last_mean_rewards": np.float32(1)}, "run/nn/Task.pth")
    network = {"mlp": {"activation": "elu", "units": [8, 7]}} | (network or {})
    write_yaml("run/params/agent.yaml", {"params": {"network": network} | params})


def test_a_training_folder_gives_actions_values_and_spread():
    save({"actor_mlp": TRUNK} | HEADS)
    policy, features = load("run", action_bounds="0,4"), TRUNK(normalised(OBS))
    step = policy.step(OBS, None)
    close(step.action, 2 + 2 * MU(features).clamp(-1, 1))
    close(step.value, 3 + 2 * VALUE(features))
    close(step.distribution.stddev[0], HEADS["sigma"].exp())
    assert "Task.pth" in policy.info.notes[0]


def test_isaac_labs_wrapper_and_an_activation_on_the_mean():
    space = {"space": {"continuous": {"mu_activation": "tanh"}}}
    env = {"clip_observations": 1.0, "clip_actions": 0.2}
    save({"actor_mlp": TRUNK} | HEADS, space, env=env, config={"clip_actions": False})
    close(load("run")(OBS), MU(TRUNK(normalised(OBS.clamp(-1, 1)))).tanh().clamp(-0.2, 0.2))


@pytest.mark.parametrize("has_config", [True, False])
def test_an_rnn_after_the_mlp_that_joins_the_input(has_config):
    rnn, norm = seeded(nn.LSTM, 13, 7), nn.LayerNorm(7)
    parts = {"actor_mlp": TRUNK, "rnn.rnn": rnn, "layer_norm": norm}
    save(parts | HEADS, {"rnn": {"concat_input": True}})
    if not has_config:
        Path("run/params/agent.yaml").unlink()
        with pytest.raises(InputError, match=r"head=.*clip_actions"):
            load("run", activation="elu")
    features = norm(remembered(rnn, lambda o: torch.cat([TRUNK(normalised(o)), normalised(o)], 1)))
    step = last_step(load("run", activation="elu", head="clip"))
    close(step.action, MU(features).clamp(-1, 1))
    close(step.value, 3 + 2 * VALUE(features))


def test_separate_rnns_before_the_mlps():
    actors, critics = (seeded(nn.GRU, 6, 6, seed=seed) for seed in (1, 2))
    parts = {"actor_mlp": TRUNK, "critic_mlp": TRUNK, "a_rnn.rnn": actors, "c_rnn.rnn": critics}
    save(parts | HEADS, {"rnn": {"before_mlp": True}})
    step = last_step(load("run"))
    close(step.action, MU(TRUNK(remembered(actors, normalised))).clamp(-1, 1))
    close(step.value, 3 + 2 * VALUE(TRUNK(remembered(critics, normalised))))


def test_multi_discrete_actions():
    logits = nn.ModuleList([layer(7, 3), layer(7, 2, seed=9)])
    save({"actor_mlp": TRUNK, "logits": logits, "value": VALUE}, config={"use_action_masks": True})
    policy, features = load("run"), TRUNK(normalised(OBS))
    chosen = policy.step(OBS, None, mask=torch.ones(9, 5, dtype=torch.bool)).action
    close(chosen, torch.stack([each(features).argmax(1) for each in logits], 1))
    assert policy.head.masked


def test_sac():
    trunk = mlp(6, 8, 4)
    actor = keyed({"trunk": trunk})
    saved = {"actor": actor, "critic_target": actor, "running_mean_std": MOMENTS, "frame": 1}
    torch.save(saved, "sac.pth")
    close(load("sac.pth", activation="elu")(OBS), trunk(normalised(OBS))[:, :2].tanh())
    wide = Box(-2, 2, (2,))
    with pytest.raises(InputError, match="action_bounds="):
        fitted_to_spaces(load("sac.pth", activation="elu"), Box(-9, 9, (6,)), wide)
    policy = load("sac.pth", activation="elu", action_bounds="env")
    scaled = fitted_to_spaces(policy, Box(-9, 9, (6,)), wide)
    close(scaled(OBS), 2 * trunk(normalised(OBS))[:, :2].tanh())


def test_isaac_labs_wrapper_clips_what_sac_observes_too():
    trunk = mlp(6, 8, 4)
    actor = keyed({"trunk": trunk})
    torch.save({"actor": actor, "critic_target": actor, "frame": 1}, "sac.pth")
    network = {"name": "soft_actor_critic", "mlp": {"activation": "elu"}}
    write_yaml("agent.yaml", {"params": {"network": network, "env": {"clip_observations": 1.0}}})
    close(load("sac.pth")(OBS), trunk(OBS.clamp(-1, 1))[:, :2].tanh())


def test_bytes_are_divided_once_and_before_the_statistics():
    save({"actor_mlp": TRUNK} | HEADS)
    save_policy(load("run"), "saved.safetensors")
    ram, spaces = (255 * OBS.sigmoid()).byte(), (Box(0, 255, (6,), np.uint8), Box(-1, 1, (2,)))
    for source in ("run", "saved.safetensors"):
        close(load(source)(ram), MU(TRUNK(normalised(ram / 255))).clamp(-1, 1))
        policy = fitted_to_spaces(fitted_to_spaces(load(source), *spaces), *spaces)
        close(policy(ram), MU(TRUNK(normalised(ram / 255))).clamp(-1, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"moments": {}, "config": {"normalize_input": True}}, "normalizer="),
        ({"network": {"name": "mine"}}, "network mine"),
        ({"network": {"mlp": {"activation": "elu", "units": [9]}}}, "another run"),
    ],
)
def test_a_config_that_the_weights_do_not_bear_out(changes, message):
    save({"actor_mlp": TRUNK} | HEADS, **changes)
    with pytest.raises(InputError, match=message):
        load("run")
