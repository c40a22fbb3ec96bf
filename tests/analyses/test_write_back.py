from copy import deepcopy

import gymnasium
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from hookedmesa import HookedMesaPolicy, InputError, Intervened, Intervention, save_policy
from hookedmesa.analyses.export.building import built_in
from hookedmesa.analyses.export.write_back import write_back
from tests.analyses.test_built_in import affine, mlp, slow, where
from tests.helpers import normal

SMALL = {"policy_kwargs": {"net_arch": [8]}}
ON_POLICY = SMALL | {"n_steps": 8, "batch_size": 8}
OFF_POLICY = SMALL | {"learning_starts": 4, "batch_size": 4, "buffer_size": 100}
ALGORITHMS = {
    "PPO": (sb3.PPO, "Pendulum-v1", ON_POLICY),
    "A2C": (sb3.A2C, "CartPole-v1", SMALL),
    "TRPO": (sb3_contrib.TRPO, "Pendulum-v1", ON_POLICY),
    "SAC": (sb3.SAC, "Pendulum-v1", OFF_POLICY),
    "TD3": (sb3.TD3, "Pendulum-v1", OFF_POLICY),
    "DQN": (sb3.DQN, "CartPole-v1", OFF_POLICY),
    "QRDQN": (sb3_contrib.QRDQN, "CartPole-v1", OFF_POLICY),
    "ARS": (sb3_contrib.ARS, "Pendulum-v1", SMALL | {"n_delta": 2, "zero_policy": False}),
}


def trained(name, clip=100.0, policy="MlpPolicy"):
    algorithm, task, settings = ALGORITHMS[name]
    env = DummyVecEnv([lambda: gymnasium.make(task, max_episode_steps=8)])
    settings = deepcopy(settings) | ({} if policy == "MlpPolicy" else {"policy_kwargs": None})
    model = algorithm(policy, VecNormalize(env, clip_obs=clip), seed=0, device="cpu", **settings)
    model.learn(16)
    return model, HookedMesaPolicy.from_pretrained(model)


def repaired(policy):
    gain = [0.0, -1.5, 2.0, 1.0][: policy.width("input.obs")]
    later = (policy.hidden_layers[-1], list(policy.wiring.sites)[-1])
    arm = [affine("input.obs", policy, gain), *(affine(site, policy) for site in later)]
    return Intervened(policy, arm, "mended")


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


@pytest.mark.parametrize("name", [n if n in ("PPO", "DQN") else slow(n) for n in ALGORITHMS])
def test_training_goes_on_from_the_edit(name):
    model, policy = trained(name)
    agent, before = repaired(policy), weights(model)
    if name == "PPO":
        save_policy(agent, "mended.safetensors")
    write_back("mended.safetensors" if name == "PPO" else agent, model)
    obs = policy.obs_mean + policy.obs_std * normal(40, policy.width("input.obs"))
    found, _ = model.predict(model.env.normalize_obs(obs.numpy()), deterministic=True)
    torch.testing.assert_close(torch.as_tensor(found), built_in(agent)(obs), atol=1e-4, rtol=0)
    for net in ("actor", "q_net", "quantile_net"):
        if hasattr(model.policy, f"{net}_target"):
            own, target = (getattr(model.policy, each) for each in (net, f"{net}_target"))
            assert all(map(torch.equal, own.parameters(), target.parameters()))
    written = weights(model)
    model.learn(16, reset_num_timesteps=False)
    assert 0 < (weights(model) - written).norm() < (weights(model) - before).norm() / 2


def test_a_model_that_cannot_take_the_edit_stays_as_it_was():
    model, policy = trained("PPO", clip=1.0)
    before, other = weights(model), deepcopy(policy)
    other.net[0].weight.data += 0.1
    refused = {
        "clips before the edit": repaired(policy),
        "not those of the policy that was edited": repaired(other),
        "do not fold": Intervened(policy, [Intervention("net.1")], "silenced"),
    }
    for reason, agent in refused.items():
        with pytest.raises(InputError, match=reason):
            write_back(agent, model)
        assert weights(model).equal(before)
    model.env.obs_rms.mean += 10
    with pytest.raises(InputError, match="VecNormalize of its training"):
        write_back(other, model, original=policy)
    model.env.obs_rms.mean -= 10
    write_back(other, model, original=policy)
    assert model.policy.mlp_extractor.policy_net[0].weight.equal(other.net[0].weight)


@pytest.mark.slow
def test_an_offset_needs_a_bias():
    model, policy = trained("ARS", policy="LinearPolicy")
    with pytest.raises(InputError, match="bias for an offset"):
        write_back(Intervened(policy, [affine("input.obs", policy)], "mended"), model)


def test_a_plain_module_takes_the_edit_of_its_normaliser_too():
    policy, obs = mlp(), normal(9, 4)
    net, mended = deepcopy(policy.net), built_in(repaired(policy))
    with pytest.raises(InputError, match="do not fold"):
        sometimes = affine("net.1", policy, when=where((0, True, 0)))
        write_back(Intervened(policy, [sometimes], "sometimes"), net)
    write_back(mended, net)
    torch.testing.assert_close(net((obs - policy.obs_mean) / policy.obs_std).tanh(), mended(obs))
