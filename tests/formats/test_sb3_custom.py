"""A user's own classes are run as they are, or the load stops."""

import io
import zipfile
from functools import partial
from types import MethodType

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction, RescaleObservation
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.distributions import (
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import nn

from hookedmesa import InputError, evaluate
from tests.formats.sb3_kit import (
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

OBS = samples(VECTOR)
GRID = spaces.Box(0, 255, (7, 7, 3), np.uint8)


class Halved(FlattenExtractor):
    def forward(self, obs):
        return super().forward(obs) / 2


class Residual(BaseFeaturesExtractor):
    def __init__(self, space, gain, activation):
        super().__init__(space, 5)
        self.gain, self.layer, self.activation = gain, nn.Linear(5, 5), activation()

    def forward(self, obs):
        return obs + self.gain * self.activation(self.layer(obs))


class SmallCnn(BaseFeaturesExtractor):
    def __init__(self, space, kernel, stride):
        super().__init__(space, 6)
        layers = [nn.Conv2d(3, 4, kernel, stride), nn.ELU(), nn.Conv2d(4, 4, kernel), nn.ELU()]
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(
            nn.Linear(self.cnn(torch.zeros(1, 3, 7, 7)).numel(), 6), nn.ELU()
        )

    def forward(self, obs):
        return self.linear(self.cnn(obs))


class Narrow(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs | {"net_arch": [4], "activation_fn": nn.ELU})


class Towers(nn.Module):
    latent_dim_pi = latent_dim_vf = 4

    def __init__(self):
        super().__init__()
        self.policy_net, self.value_net = (nn.Sequential(nn.Linear(5, 4)) for _ in range(2))

    def forward_actor(self, features):
        return self.policy_net(features).sin()

    def forward_critic(self, features):
        return self.value_net(features).cos()


class WithTowers(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Towers()


class Mirrored(ActorCriticPolicy):
    def _predict(self, obs, deterministic=False):
        return super()._predict(-obs, deterministic)


class MirroredChild(Mirrored):
    pass


@pytest.mark.parametrize(
    ("algorithm", "named", "settings"),
    [
        (PPO, Halved, {"features_extractor_class": Halved}),
        (
            SAC,
            f"{__name__}:Residual",
            {
                "features_extractor_class": Residual,
                "features_extractor_kwargs": {"gain": 0.3, "activation": nn.GELU},
            },
        ),
        (PPO, WithTowers, {"policy": WithTowers}),
        (PPO, Narrow, {"policy": Narrow}),
        (PPO, lambda: nn.ELU(0.2), {"activation_fn": lambda: nn.ELU(0.2)}),
    ],
)
def test_custom_code_runs_live_and_is_named_for_a_zip(algorithm, named, settings):
    model = model_of(algorithm, Anything(), **settings)
    for policy in zipped_and_live(model, module=named):
        assert_close(policy(OBS), predict(model, OBS))
    with pytest.raises(InputError, match="module="):
        load("model.zip")


@pytest.mark.parametrize(
    "settings",
    [
        {"features_extractor_class": Halved},
        {"policy": WithTowers},
        {"policy": Mirrored},
        {"activation_fn": lambda: nn.ELU(0.2)},
        {"activation_fn": lambda: nn.SiLU()},
    ],
)
def test_naming_an_activation_does_not_stand_for_code_that_does_more(settings):
    model_of(PPO, Anything(), **settings).save("model.zip")
    with pytest.raises(InputError, match="module="):
        load("model.zip", activation="elu")


@pytest.mark.parametrize("settings", [{"policy": Narrow}, {"activation_fn": lambda: nn.ELU()}])
def test_naming_the_activation_is_enough_where_nothing_else_is_custom(settings):
    model = model_of(PPO, Anything(), **settings)
    assert_close(zipped_and_live(model, activation="elu")[0](OBS), predict(model, OBS))
    with pytest.raises(InputError, match="activation="):
        load("model.zip")


def test_the_arguments_of_a_partial_are_read():
    model = model_of(PPO, Anything(), activation_fn=partial(nn.LeakyReLU, 0.4))
    assert_close(zipped_and_live(model)[0](OBS), predict(model, OBS))


def test_a_custom_cnn_needs_only_its_activation_if_shapes_leave_one_reading():
    def saved(**kwargs):
        settings = {"features_extractor_class": SmallCnn, "features_extractor_kwargs": kwargs}
        model = model_of(PPO, Anything(GRID), "CnnPolicy", **settings)
        model.save("model.zip")
        return predict(model, samples(GRID))

    expected = saved(kernel=2, stride=1)
    assert_close(load("model.zip", activation="elu")(samples(GRID)), expected)
    saved(kernel=2, stride=2)
    with pytest.raises(InputError, match="module="):
        load("model.zip", activation="elu")


def test_a_live_model_that_overrides_behaviour_is_refused():
    inherited = model_of(PPO, Anything(), MirroredChild)
    patched, hooked = model_of(PPO, Anything()), model_of(SAC, Anything())
    patched.policy.extract_features = lambda obs: -obs
    hooked.actor.register_forward_hook(lambda module, args, output: -output)
    for model, name in ((inherited, "_predict"), (patched, "extract_features"), (hooked, "hook")):
        with pytest.raises(InputError, match=name):
            load(model)


def test_unknown_settings_and_weights_stop_the_load():
    model = model_of(PPO, Anything())
    model.policy_kwargs["temperature"] = 2
    model.save("model.zip")
    with pytest.raises(InputError, match="temperature"):
        load("model.zip")

    model_of(PPO, Anything()).save("model.zip")
    with zipfile.ZipFile("model.zip") as old, zipfile.ZipFile("more.zip", "w") as new:
        old.extract("data")
        new.write("data")
        state = torch.load(io.BytesIO(old.read("policy.pth")))
        with new.open("policy.pth", "w") as file:
            torch.save(state | {"gate.weight": torch.ones(2, 2)}, file)
    with pytest.raises(InputError, match=r"gate\.weight"):
        load("more.zip")


@pytest.mark.parametrize("wrapper", [RescaleAction, RescaleObservation])
def test_an_environment_that_lacks_a_wrapper_is_refused(wrapper):
    def wrapped():
        return wrapper(gymnasium.make("Pendulum-v1", max_episode_steps=3), *np.float32([-1, 1]))

    for policy in zipped_and_live(model_of(PPO, wrapped())):
        evaluate(policy, env=wrapped, seeds=2)
        with pytest.raises(InputError, match="wrapper"):
            evaluate(policy, env="Pendulum-v1", seeds=2)


@pytest.mark.parametrize("last", [nn.Softmax(dim=1), nn.Identity()])
def test_a_td3_actor_that_does_not_end_in_tanh_is_refused(last):
    model = model_of(TD3, Anything())
    model.actor.mu[-1] = last
    with pytest.raises(InputError, match=r"actor\.mu without a final Tanh"):
        load(model)


def test_a_last_activation_of_the_users_own_is_kept():
    sac, ppo = model_of(SAC, Anything()), model_of(PPO, Anything(), use_sde=True)
    sac.actor.mu = nn.Sequential(sac.actor.mu, nn.Tanh())
    ppo.policy.action_net = nn.Sequential(ppo.policy.action_net, nn.Hardtanh(-0.1, 0.1))
    for model in (sac, ppo):
        assert_close(load(model)(OBS), predict(model, OBS))
    sac.save("model.zip")
    with pytest.raises(InputError, match="last layers were replaced"):
        load("model.zip")


def test_the_actors_extractor_is_the_one_that_predict_uses():
    env, small = Anything(IMAGE), {"features_extractor_kwargs": {"features_dim": 4}}
    model, other = (model_of(PPO, env, "CnnPolicy", seed, **small) for seed in (0, 1))
    model.policy.pi_features_extractor = other.policy.features_extractor
    obs = samples(IMAGE)
    for policy in zipped_and_live(model):
        assert_close(policy(obs), predict(model, obs))
    # Without weights, an extractor does not show in the state dict.
    model = model_of(PPO, Anything())
    model.policy.pi_features_extractor = nn.Softsign()
    assert_close(load(model)(OBS), predict(model, OBS))


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [(PPO, SquashedDiagGaussianDistribution), (SAC, DiagGaussianDistribution)],
)
def test_another_algorithms_distribution_is_refused(algorithm, kind):
    model = model_of(algorithm, Anything())
    getattr(model.policy, "actor", model.policy).action_dist = kind(2)
    with pytest.raises(InputError, match=kind.__name__):
        load(model)


def test_a_method_that_was_set_on_the_mlp_extractor_is_used():
    model = model_of(PPO, Anything())
    mlp = model.policy.mlp_extractor
    mlp.forward_actor = MethodType(lambda self, x: -self.policy_net(x), mlp)
    assert_close(load(model)(OBS), predict(model, OBS))


def test_an_exploration_rate_may_be_a_numpy_number():
    model = model_of(DQN, Anything(actions=spaces.Discrete(3)))
    model.exploration_rate = np.float32(0.25)
    assert [policy.distribution.epsilon for policy in zipped_and_live(model)] == [0.25, 0.25]
