from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from hookedmesa import HookedMesaPolicy, InputError

VECTOR = spaces.Box(-9, 9, (5,))
BOUNDED = spaces.Box(np.float32([-0.123456789, 1]), np.float32([0.5, 4]))
load = HookedMesaPolicy.from_pretrained


class Anything(gymnasium.Env):
    def __init__(self, observations=VECTOR, actions=BOUNDED):
        self.observation_space, self.action_space = observations, actions

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def model_of(algorithm, env, policy="MlpPolicy", **options):
    if algorithm not in (PPO, A2C, RecurrentPPO):
        options["buffer_size"] = 10
    model = algorithm(policy, env, seed=0, device="cpu", **options)
    # Fresh weights are so small that every head would act alike.
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    return model


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "options"),
    [
        *((algorithm, VECTOR, BOUNDED, {}) for algorithm in (PPO, A2C, SAC, TD3, DDPG, TQC)),
        *((algorithm, VECTOR, BOUNDED, {"use_sde": True}) for algorithm in (PPO, SAC, TQC)),
        *((algorithm, VECTOR, spaces.Discrete(3), {}) for algorithm in (PPO, A2C, DQN)),
        (PPO, VECTOR, BOUNDED, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (
            PPO,
            VECTOR,
            spaces.MultiDiscrete([3, 2, 4]),
            {"policy_kwargs": {"activation_fn": nn.ELU}},
        ),
        (
            PPO,
            VECTOR,
            spaces.MultiBinary(3),
            {"policy_kwargs": {"net_arch": {"pi": [7], "vf": [3, 3]}}},
        ),
        (SAC, VECTOR, BOUNDED, {"policy_kwargs": {"activation_fn": nn.LeakyReLU, "net_arch": []}}),
        (DQN, spaces.Discrete(7), spaces.Discrete(3), {}),
        (PPO, spaces.MultiDiscrete([3, 4]), BOUNDED, {}),
        (PPO, spaces.Box(-1, 1, (2, 3)), BOUNDED, {}),
    ],
)
def test_zipped_and_live_models_act_as_predict_does(algorithm, observations, actions, options):
    model = model_of(algorithm, Anything(observations, actions), **options)
    model.save("model.zip")
    observations.seed(0)
    obs = np.array([observations.sample() for _ in range(32)])
    expected = model.predict(obs, deterministic=True)[0]
    for policy in (load(Path("model.zip").rename("any-name.bin")), load(model)):
        np.testing.assert_allclose(policy(obs).detach(), expected, atol=1e-4)


@pytest.fixture
def normalised():
    env = VecNormalize(DummyVecEnv([Anything]), clip_obs=1.2)
    model = model_of(PPO, env, n_steps=16, batch_size=16, n_epochs=1).learn(16)
    obs = np.array([VECTOR.sample() for _ in range(16)])
    return model, env, obs, model.predict(env.normalize_obs(obs), deterministic=True)[0]


@pytest.mark.parametrize(
    "place", ["vecnormalize.pkl", "rl_9_steps/vec_normalize.pkl", "rl_vecnormalize_9_steps.pkl"]
)
def test_the_normaliser_is_found_and_named(normalised, place, caplog):
    model, env, obs, expected = normalised
    model.save("rl_9_steps.zip")
    Path(place).parent.mkdir(exist_ok=True)
    env.save(place)
    VecNormalize(DummyVecEnv([Anything])).save("rl_vecnormalize_5_steps.pkl")
    np.testing.assert_allclose(load("rl_9_steps.zip")(obs).detach(), expected, atol=1e-4)
    assert place in caplog.text


def test_a_missing_normaliser_stops_the_load(normalised):
    model, env, obs, expected = normalised
    model.save("model.zip")
    env.save("statistics.bin")
    for source in ("model.zip", PPO.load("model.zip")):
        with pytest.raises(InputError, match="normalizer="):
            load(source)
    for policy in (load("model.zip", normalizer="statistics.bin"), load(model)):
        np.testing.assert_allclose(policy(obs).detach(), expected, atol=1e-4)
    assert not load("model.zip", normalizer="none").obs_mean.any()


def test_another_models_normaliser_is_not_taken(normalised):
    normalised[1].save("vecnormalize.pkl")
    model_of(PPO, Anything(), n_steps=16, batch_size=16, n_epochs=1).learn(16).save("raw.zip")
    with pytest.raises(InputError, match="not clear"):
        load("raw.zip")


def test_a_zoo_config_is_searched_and_never_evaluated():
    model_of(SAC, Anything()).save("model.zip")
    Path("config.yml").write_text("!!python/object/apply:os.mkdir\n- - - normalize\n    - true\n")
    with pytest.raises(InputError, match=r"config\.yml"):
        load("model.zip")


def test_an_activation_that_is_not_a_plain_class_must_be_named():
    model_of(PPO, Anything(), policy_kwargs={"activation_fn": lambda: torch.nn.SiLU()}).save(
        "model.zip"
    )
    with pytest.raises(InputError, match="activation="):
        load("model.zip")
    assert isinstance(load("model.zip", activation="silu").net[1], nn.SiLU)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "message"),
    [
        (PPO, "CnnPolicy", Anything(spaces.Box(0, 255, (1, 36, 36), np.uint8)), "convolutional"),
        (RecurrentPPO, "MlpLstmPolicy", Anything(), "recurrent"),
        (PPO, "MultiInputPolicy", Anything(spaces.Dict({"a": VECTOR})), "Dict"),
        (QRDQN, "MlpPolicy", Anything(actions=spaces.Discrete(2)), "not supported"),
    ],
)
def test_other_networks_are_refused_by_name(algorithm, policy, env, message):
    model_of(algorithm, env, policy).save("model.zip")
    with pytest.raises(InputError, match=message):
        load("model.zip")
