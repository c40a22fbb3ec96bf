"""Every algorithm acts, values and samples as the framework does, zipped and live."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from torch import nn
from torch.nn.utils import prune

from hookedmesa import InputError
from tests.formats.sb3_kit import (
    BOUNDED,
    IMAGE,
    VECTOR,
    Anything,
    assert_close,
    load,
    model_of,
    predict,
    samples,
    zipped_and_live,
)

CHOICE = spaces.Discrete(3)
# Not in alphabetical order, which is how the features must be joined.
KEYED = spaces.Dict([("speed", VECTOR), ("camera", IMAGE), ("gear", spaces.Discrete(4))])
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 6}}
CNN = {"policy": "CnnPolicy", **SMALL_CNN}
MULTI = {"policy": "MultiInputPolicy", "features_extractor_kwargs": {"cnn_output_dim": 6}}
CASES = [
    *((each, VECTOR, BOUNDED, {}) for each in (A2C, TRPO, SAC, TD3, DDPG, TQC, CrossQ, ARS)),
    *((each, VECTOR, BOUNDED, {"use_sde": True}) for each in (PPO, SAC, CrossQ)),
    *((each, VECTOR, CHOICE, {}) for each in (PPO, DQN, QRDQN, ARS)),
    (PPO, VECTOR, BOUNDED, {"use_sde": True, "squash_output": True, "full_std": False}),
    (TQC, VECTOR, BOUNDED, {"use_sde": True, "use_expln": True, "clip_mean": 0.0}),
    (PPO, VECTOR, spaces.MultiDiscrete([3, 2, 4]), {"activation_fn": nn.PReLU}),
    (PPO, VECTOR, spaces.MultiBinary(3), {"net_arch": {"pi": [7], "vf": [3, 3]}}),
    (SAC, VECTOR, BOUNDED, {"activation_fn": nn.LeakyReLU, "net_arch": []}),
    (CrossQ, VECTOR, BOUNDED, {"batch_norm_eps": 0.1, "net_arch": []}),
    (ARS, VECTOR, BOUNDED, {"policy": "LinearPolicy"}),
    (ARS, VECTOR, BOUNDED, {"squash_output": False}),
    (DQN, spaces.Discrete(7), CHOICE, {}),
    (PPO, spaces.MultiDiscrete([3, 4]), BOUNDED, {}),
    (SAC, spaces.Box(-1, 1, (2, 3)), BOUNDED, {}),
    (PPO, spaces.Box(0, 255, (5, 6, 3), np.uint8), BOUNDED, {}),
    (PPO, IMAGE, CHOICE, CNN),
    (PPO, IMAGE, BOUNDED, {**CNN, "share_features_extractor": False}),
    (SAC, IMAGE, BOUNDED, CNN),
    (TD3, IMAGE, BOUNDED, {**CNN, "share_features_extractor": True}),
    (QRDQN, IMAGE, CHOICE, CNN),
    (PPO, spaces.Box(0, 1, (1, 36, 36)), BOUNDED, {**CNN, "normalize_images": False}),
    (PPO, KEYED, BOUNDED, MULTI),
    (TQC, KEYED, BOUNDED, MULTI),
]


def own_value(model, obs, action):
    policy, seen = model.policy, model.policy.obs_to_tensor(obs)[0]
    if hasattr(policy, "value_net"):
        return policy.predict_values(seen)
    if not hasattr(policy, "critic"):
        return None
    values = policy.critic(seen, torch.as_tensor(policy.scale_action(action)))
    return values.mean((1, 2)) if isinstance(model, TQC) else torch.cat(values, 1).amin(1)


def own_distribution(model, obs):
    policy, seen = model.policy, model.policy.obs_to_tensor(obs)[0]
    if hasattr(policy, "value_net"):
        return policy.get_distribution(seen).distribution
    if isinstance(model, SAC | TQC | CrossQ):
        policy.actor(seen, deterministic=True)
        return policy.actor.action_dist.distribution
    return None


@pytest.mark.parametrize(("algorithm", "observations", "actions", "settings"), CASES)
def test_actions_values_and_distributions(algorithm, observations, actions, settings):
    model = model_of(algorithm, Anything(observations, actions), **settings)
    obs = samples(observations)
    action = predict(model, obs)
    value, drawn_from = own_value(model, obs, action), own_distribution(model, obs)
    zipped, live = zipped_and_live(model)
    assert list(zipped.sites) == list(live.sites)
    for out in (zipped.step(obs, None), live.step(obs, None)):
        assert_close(out.action, action)
        assert (out.value is None) == (value is None)
        if value is not None:
            assert_close(out.value, value)
        if isinstance(drawn_from, torch.distributions.Normal):
            assert_close(out.distribution.mean, drawn_from.mean)
            assert_close(out.distribution.stddev, drawn_from.stddev)
        elif isinstance(drawn_from, torch.distributions.Distribution):
            assert_close(out.distribution.probs, drawn_from.probs)


def test_dqn_samples_at_its_exploration_rate_and_td3_not_at_all():
    model, obs = model_of(DQN, Anything(actions=CHOICE)), samples(VECTOR)
    model.exploration_rate = 0.3
    for policy in zipped_and_live(model):
        chances = policy.step(obs, None).distribution.probs
        assert_close(chances, 0.1 + 0.7 * np.eye(3)[predict(model, obs)])
    assert load(model_of(TD3, Anything())).distribution is None


@pytest.mark.parametrize(
    ("observations", "settings"),
    [
        (VECTOR, {"n_lstm_layers": 2}),
        (VECTOR, {"shared_lstm": True, "enable_critic_lstm": False, "use_sde": True}),
        (spaces.Box(-1, 1, (2, 3)), {"enable_critic_lstm": False, "net_arch": []}),
        (IMAGE, {"policy": "CnnLstmPolicy", **SMALL_CNN}),
        (KEYED, {**MULTI, "policy": "MultiInputLstmPolicy", "share_features_extractor": False}),
    ],
)
def test_recurrent_ppo_over_a_sequence(observations, settings):
    settings = {"policy": "MlpLstmPolicy", "lstm_hidden_size": 6, **settings}
    model = model_of(RecurrentPPO, Anything(observations), **settings)
    sequence = samples(observations, 4)
    for policy in zipped_and_live(model):
        ours, theirs = None, model._last_lstm_states
        for step in range(4):
            rows = slice(step, step + 1)
            keyed = isinstance(sequence, dict)
            obs = {key: part[rows] for key, part in sequence.items()} if keyed else sequence[rows]
            seen = model.policy.obs_to_tensor(obs)[0]
            mean, value, _, theirs = model.policy(seen, theirs, torch.zeros(1), deterministic=True)
            out = policy.step(obs, ours)
            ours = out.state
            assert_close(out.action, mean.detach().numpy().clip(BOUNDED.low, BOUNDED.high))
            assert_close(out.value, value)
            assert_close(out.distribution.stddev, model.policy.action_dist.distribution.stddev)


@pytest.mark.parametrize(
    ("actions", "logits"),
    [(spaces.Discrete(4), 4), (spaces.MultiDiscrete([3, 2]), 5), (spaces.MultiBinary(3), 6)],
)
def test_maskable_ppo_keeps_to_masks(actions, logits):
    model, obs = model_of(MaskablePPO, Anything(actions=actions)), samples(VECTOR)
    masks = np.arange(logits) != np.arange(len(obs))[:, None] % logits
    expected = model.predict(obs, deterministic=True, action_masks=masks)[0]
    assert (expected != predict(model, obs)).any()
    for policy in zipped_and_live(model):
        assert_close(policy.step(obs, None, mask=masks).action, expected)


def test_discrete_observations_that_the_framework_cannot_code_are_refused():
    with pytest.raises(InputError, match="only values from 0"):
        load(model_of(PPO, Anything(spaces.Discrete(6, start=1))))


def test_a_shared_extractor_feeds_the_critic():
    obs, silenced = samples(IMAGE), [("net.8", lambda value, hook: value * 0)]
    for shared in (True, False):
        policy = load(model_of(PPO, Anything(IMAGE), **CNN, share_features_extractor=shared))
        before, after = (policy.step(obs, None, fwd_hooks=hooks).value for hooks in ([], silenced))
        assert torch.equal(before, after) != shared


@pytest.mark.slow
def test_a_zip_under_any_name_loads_without_the_framework():
    model_of(PPO, Anything(IMAGE), **CNN).save("model.zip")
    Path("model.zip").rename("any-name.bin")
    code = (
        "import sys, hookedmesa; hookedmesa.HookedMesaPolicy.from_pretrained('any-name.bin');"
        "assert not {'stable_baselines3', 'sb3_contrib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("algorithm", "actions"),
    [(PPO, BOUNDED), (SAC, BOUNDED), (TD3, BOUNDED), (TQC, BOUNDED)]
    + [(algorithm, spaces.Discrete(3)) for algorithm in (DQN, QRDQN, MaskablePPO)],
)
def test_a_policy_that_was_saved_alone_is_that_of_its_zip(algorithm, actions):
    model = model_of(algorithm, Anything(VECTOR, actions), activation_fn=nn.ELU)
    model.policy.save("policy.pth")
    alone, (zipped, _) = load("policy.pth"), zipped_and_live(model)
    assert alone.fingerprint() == zipped.fingerprint()
    assert "normalizer=FILE" in alone.info.notes[0]


def test_a_policy_that_was_saved_alone_runs_nothing():
    class Planted:
        def __reduce__(self):
            return open, ("ran", "w")

    policy = model_of(PPO, Anything()).policy
    arguments = policy._get_constructor_parameters() | {"optimizer_class": Planted()}
    torch.save({"state_dict": policy.state_dict(), "data": arguments}, "policy.pth")
    assert load("policy.pth").outputs == 2
    assert not Path("ran").exists()


def test_a_gsde_state_dict_acts_as_its_model_or_asks_for_the_clip():
    env, obs = Anything(), 5 * samples(VECTOR)
    options = {"activation": "relu", "action_bounds": (BOUNDED.low, BOUNDED.high)}
    sac, ppo = (model_of(kind, env, use_sde=True, activation_fn=nn.ReLU) for kind in (SAC, PPO))
    torch.save(sac.actor.state_dict(), "sac.pt")
    torch.save(ppo.policy.state_dict(), "ppo.pt")
    with pytest.raises(InputError, match=r"relu,hardtanh:-2:2.*clip_mean"):
        load("sac.pt", head="tanh", **options)
    clipped = load("sac.pt", head="tanh", **options | {"activation": "relu,hardtanh:-2:2"})
    assert_close(clipped(obs), predict(sac, obs))
    assert_close(load("ppo.pt", head="clip", **options)(obs), predict(ppo, obs))


def test_an_ars_policy_alone_and_a_pruned_zip_are_refused_by_their_cause():
    model_of(ARS, Anything()).policy.save("ars.pth")
    with pytest.raises(InputError, match=r"ARS.*model\.save"):
        load("ars.pth")
    model = model_of(PPO, Anything())
    prune.l1_unstructured(model.policy.action_net, "weight", 0.5)
    model.save("pruned.zip")
    with pytest.raises(InputError, match=r"prune\.remove"):
        load("pruned.zip")
