"""Files that Flax, Brax and SBX write here act as those libraries do."""

import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, save_policy

pytestmark = pytest.mark.simulators
load = HookedMesaPolicy.from_pretrained
OBS = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)


def shaken(tree):
    """So that no bias is 0, and no two layers are alike."""
    import jax

    random = np.random.default_rng(1)
    return jax.tree.map(
        lambda own: own + 0.6 * random.random(np.shape(own), np.float32) - 0.3, tree
    )


def assert_acts(policy, obs, expected):
    assert len(np.unique(expected)) > 1 and policy.hidden_layers
    save_policy(policy, "kept.safetensors", overwrite=True)
    for each in (policy, load("kept.safetensors")):
        np.testing.assert_allclose(each(torch.tensor(obs)).detach(), expected, atol=1e-4)


def flax_network(activation, with_critic=False, norm=False):
    import flax.linen as nn
    import jax

    class Network(nn.Module):
        @nn.compact
        def __call__(self, obs):
            def mlp(outputs):
                hidden = getattr(nn, activation)(nn.Dense(8)(obs))
                hidden = nn.LayerNorm()(hidden) if norm else hidden
                return nn.Dense(outputs)(hidden)

            return (mlp(1) if with_critic else 0), mlp(5)

    network = Network()
    return network, shaken(network.init(jax.random.key(0), OBS))


@pytest.mark.parametrize("activation", ["tanh", "gelu"])
def test_a_flax_mlp_as_msgpack_and_as_a_pickle(activation):
    import optax
    from flax import serialization
    from flax.core import freeze
    from flax.training.train_state import TrainState

    network, params = flax_network(activation)
    state = TrainState.create(apply_fn=network.apply, params=params, tx=optax.adam(0.1))
    files = [*map(serialization.to_bytes, (params, state)), pickle.dumps(freeze(params))]
    for content in files:
        Path("actor").write_bytes(content)
        policy = load("actor", activation=activation, head="identity")
        assert_acts(policy, OBS, network.apply(params, OBS)[1])
    with pytest.raises(InputError, match=r"activation=NAME.*head=NAME"):
        load("actor")


def test_a_critic_in_the_same_module_is_told_from_the_actor_and_a_norm_is_refused():
    from flax.serialization import to_bytes

    network, params = flax_network("relu", with_critic=True)
    Path("both.msgpack").write_bytes(to_bytes(params))
    policy, (value, action) = (
        load("both.msgpack", activation="relu", head="identity"),
        network.apply(params, OBS),
    )
    assert_acts(policy, OBS, action)
    np.testing.assert_allclose(
        policy.run_with_cache(OBS)[1]["value"].flatten(), value[:, 0], atol=1e-5
    )
    Path("norm.msgpack").write_bytes(to_bytes(flax_network("relu", norm=True)[1]))
    with pytest.raises(InputError, match="LayerNorm_0"):
        load("norm.msgpack", activation="relu", head="identity")


@pytest.mark.parametrize(
    ("normalises", "settings"),
    [
        (True, {"value_obs_key": "privileged_state"}),
        (False, {"distribution_type": "normal", "mean_clip_scale": 2.0}),
    ],
)
def test_brax_ppo_as_a_checkpoint_and_as_a_pickle(normalises, settings, tmp_path):
    import jax
    from brax.io import model
    from brax.training.acme import running_statistics as statistics
    from brax.training.agents.ppo import checkpoint, networks

    obs = {"state": 3 * OBS + 1, "privileged_state": np.tile(OBS, 2)}
    sizes = {key: part.shape[1:] for key, part in obs.items()}
    factory = partial(networks.make_ppo_networks, policy_hidden_layer_sizes=(8, 8), **settings)
    applied = {"preprocess_observations_fn": statistics.normalize} if normalises else {}
    made, key = factory(sizes, 2, **applied), jax.random.key(0)
    kept = statistics.update(statistics.init_state({k: v[0] for k, v in obs.items()}), obs)
    params = kept, shaken(made.policy_network.init(key)), made.value_network.init(key)
    expected, _ = networks.make_inference_fn(made)(params, deterministic=True)(obs, key)
    config = checkpoint.network_config(sizes, 2, normalises, factory)
    checkpoint.save(tmp_path / "run", 900, (kept, shaken(params[1]), params[2]), config)
    checkpoint.save(tmp_path / "run", 1000, params, config)
    assert_acts(load("run"), obs["state"], expected)
    assert load("run").info.sha256 != load("run/000000000900").info.sha256

    model.save_params("params", params)
    with pytest.raises(InputError, match=r"swish.*normalize_observations=True"):
        load("params")
    if normalises:
        assert_acts(load("params", activation="swish", normalizer="own"), obs["state"], expected)
    else:
        with pytest.raises(InputError, match="mean_clip_scale"):
            load("params", activation="swish", normalizer="none")


@pytest.mark.parametrize(
    ("algorithm", "task", "activation"),
    [
        ("PPO", "CartPole-v1", None),
        ("PPO", "Pendulum-v1", "gelu"),
        ("DQN", "MountainCar-v0", "tanh"),
        ("SAC", "Pendulum-v1", "elu"),
        ("TD3", "Pendulum-v1", "swish"),
        ("CrossQ", "Pendulum-v1", None),
    ],
)
def test_an_sbx_zip(algorithm, task, activation):
    import flax.linen as nn
    import sbx

    settings = {"net_arch": [8, 8]}
    settings |= {"activation_fn": getattr(nn, activation)} if activation else {}
    small = {} if algorithm == "PPO" else {"buffer_size": 10}
    model = getattr(sbx, algorithm)("MlpPolicy", task, policy_kwargs=settings, seed=0, **small)
    name = "qf_state" if algorithm == "DQN" else "actor_state"
    state = getattr(model.policy, name)
    parts = [part for part in ("params", "batch_stats") if hasattr(state, part)]
    setattr(model.policy, name, state.replace(**{p: shaken(getattr(state, p)) for p in parts}))
    model.save("agent.zip")
    obs = 9 * OBS[:, : model.observation_space.shape[0]]
    assert_acts(load("agent.zip"), obs, model.predict(obs, deterministic=True)[0])


def test_sbx_has_two_logits_for_each_bit_of_an_action():
    import sbx
    from gymnasium.spaces import MultiBinary

    from tests.formats.sb3_kit import Anything

    model = sbx.PPO("MlpPolicy", Anything(actions=MultiBinary(3)), policy_kwargs={"net_arch": [8]})
    model.save("agent.zip")
    assert_acts(load("agent.zip"), OBS, model.predict(OBS, deterministic=True)[0])


def test_an_sbx_actor_of_another_shape_is_refused():
    import sbx

    sbx.SAC("SimbaPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs={"net_arch": [4]}).save("a")
    with pytest.raises(InputError, match=r"Simba.*pass the model itself"):
        load("a.zip")


def test_an_sbx_critic_of_the_users_own_is_refused():
    import sbx
    from sbx.ppo.policies import Critic

    class Own(Critic):
        pass

    sbx.PPO("MlpPolicy", "Pendulum-v1", policy_kwargs={"critic_class": Own}).save("a")
    with pytest.raises(InputError, match=r"custom class.*pass the model itself"):
        load("a.zip")
