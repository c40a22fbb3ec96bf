import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import InputError, evaluate, rollout
from tests.formats.checkpoints import (
    OBS,
    close,
    hidden,
    keyed,
    last_step,
    layer,
    listed,
    load,
    mlp,
    remembered,
    seeded,
)
from tests.helpers import normal

ACTOR, CRITIC = mlp(6, 8, 2), mlp(6, 8, 1, seed=3)
FRAMES = [(255 * normal(2, 4, 84, 84, seed=seed).sigmoid()).byte() for seed in (0, 1)]


def nature_cnn(frames=4):
    sizes = ((frames, 4, 8, 4), (4, 4, 4, 2), (4, 64, 3, 1))
    layers = [module for size in sizes for module in (seeded(nn.Conv2d, *size), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), layer(3136, 8), nn.ReLU())


def test_discrete_ppo_is_told_from_other_actor_critics():
    torch.save(keyed({"critic": CRITIC, "actor": ACTOR}), "ppo.cleanrl_model")
    step = load("ppo.cleanrl_model", activation="elu").step(OBS, None)
    close(step.distribution.logits, ACTOR(OBS).log_softmax(1))
    close(step.value, CRITIC(OBS))
    torch.save(keyed({"critic": CRITIC, "actor": ACTOR}), "ppo.pth")
    with pytest.raises(InputError, match="head="):
        load("ppo.pth", activation="elu")


def test_continuous_ppo_clips_observations_and_actions():
    actor = mlp(3, 8, 1)
    actor[-1].bias += 5
    torch.save(keyed({"actor_mean": actor, "actor_logstd": torch.zeros(1, 1)}), "ppo")
    with pytest.raises(InputError, match=r"activation=.*normalizer="):
        load("ppo")
    np.savez("moments.npz", mean=np.zeros(3), var=np.full(3, 0.01))
    policy = load("ppo", activation="elu", normalizer="moments.npz", action_bounds="-9,9")
    close(policy(OBS[:, :3]), actor((10 * OBS[:, :3]).clamp(-10, 10)))
    run = rollout(load("ppo", activation="elu", normalizer="none"), env="Pendulum-v1", seeds=[0])
    assert run.actions.max() == 2


def test_td3_with_its_critic_and_its_bounds():
    actor, q = mlp(3, 8, 8, 1), mlp(4, 8, 8, 1, seed=4)
    bounds = {"action_scale": torch.full((1, 1), 0.5), "action_bias": torch.ones(1, 1)}
    state = keyed(dict(zip(("fc1", "fc2", "fc_mu"), actor[::2], strict=True)) | bounds)
    torch.save((state, keyed(dict(zip(("fc1", "fc2", "fc3"), q[::2], strict=True)))), "td3")
    policy, obs = load("td3", activation="elu"), OBS[:, :3]
    action = 0.5 * actor(obs).tanh() + 1
    close(policy(obs), action)
    close(policy.step(obs, None).value, q(torch.cat([obs, action], 1)))
    with pytest.raises(InputError, match="trained on the actions"):
        evaluate(policy, env="Pendulum-v1", seeds=1)


def test_sacs_deviation():
    trunk, mean, spread = hidden(6, 8, 8), layer(8, 2), layer(8, 2, seed=8)
    parts = {"fc1": trunk[0], "fc2": trunk[2], "fc_mean": mean, "fc_logstd": spread}
    torch.save(keyed(parts | {"action_scale": torch.ones(2), "action_bias": torch.zeros(2)}), "sac")
    drawn = load("sac", activation="elu").step(OBS, None).distribution
    close(drawn.stddev.log(), -5 + 3.5 * (spread(trunk(OBS)).tanh() + 1))


def test_c51_on_atari_takes_frames_with_channels_at_either_end():
    network, atoms = nature_cnn().append(layer(8, 15)), torch.linspace(-10, 10, 5)
    torch.save({"model_weights": listed({"atoms": atoms, "network": network}), "args": {}}, "c51")
    policy = load("c51", activation="relu")
    for frames in (FRAMES[0], FRAMES[0].permute(0, 2, 3, 1)):
        values = policy.run_with_cache(frames)[1]["net.10"]
        close(values, network(FRAMES[0] / 255).view(2, 3, 5).softmax(2) @ atoms)


def test_ppo_with_an_lstm_on_atari():
    network, lstm, actor, critic = nature_cnn(1), seeded(nn.LSTM, 8, 5), layer(5, 3), layer(5, 1)
    torch.save(listed({"network": network, "lstm": lstm, "actor": actor, "critic": critic}), "ppo")
    frames = [each[:, :1] for each in FRAMES]
    features = remembered(lstm, lambda obs: network(obs / 255), frames)
    step = last_step(load("ppo", activation="relu"), frames)
    close(step.distribution.logits, actor(features).log_softmax(1))
    close(step.value, critic(features))


def test_only_cleanrls_suffix_shows_a_q_network():
    for name in ("dqn.cleanrl_model", "other.pt"):
        torch.save(keyed({"network": ACTOR}), name)
    close(load("dqn.cleanrl_model", activation="elu")(OBS), ACTOR(OBS).argmax(1))
    with pytest.raises(InputError, match="head="):
        load("other.pt", activation="elu")
