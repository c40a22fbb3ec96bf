"""Agents that skrl itself builds and saves, held against its own predictions."""

from pathlib import Path

import gymnasium
import pytest
import torch
from skrl.envs.wrappers.torch import wrap_env
from skrl.utils.runner.torch import Runner

from hookedmesa import InputError
from tests.formats.checkpoints import OBS, close, load, write_yaml
from tests.formats.sb3_kit import Anything


def config(separate, policy):
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [8, 7], "activations": "elu"}]
    models = {
        "separate": separate,
        "policy": {"class": "GaussianMixin", "network": network, "output": "ACTIONS"} | policy,
        "value": {"class": "DeterministicMixin", "network": network, "output": "ONE"},
    }
    agent = {"class": "PPO", "experiment": {"write_interval": 0, "checkpoint_interval": 0}}
    for name, arguments in (("observation", {"clip_threshold": 2.0}), ("value", {})):
        agent[f"{name}_preprocessor"] = "RunningStandardScaler"
        agent[f"{name}_preprocessor_kwargs"] = arguments
    memory = {"class": "RandomMemory", "memory_size": -1}
    trainer = {"class": "SequentialTrainer", "timesteps": 1, "close_environment_at_exit": False}
    return {
        "seed": 0,
        "models": models,
        "agent": agent | {"rollouts": 4},
        "memory": memory,
        "trainer": trainer,
    }


@torch.no_grad()
def saved_agent(settings, env_id):
    """Observations, and the agent's outputs and values for them."""
    env = wrap_env(gymnasium.make(env_id), verbose=False)
    with torch.random.fork_rng(devices=[]):
        agent = Runner(env, settings).agent
    obs = OBS[:, : env.observation_space.shape[0]].to(agent.device)
    scaler, values = (
        agent.checkpoint_modules[f"{n}_preprocessor"] for n in ("observation", "value")
    )
    scaler(obs / 2 + 1, train=True)
    values(obs[:, :1], train=True)
    _, outputs = agent.policy.act({"observations": scaler(obs)}, role="policy")
    value, _ = agent.value.act({"observations": scaler(obs)}, role="value")
    Path("run/checkpoints").mkdir(parents=True)
    agent.save("run/checkpoints/agent_4.pt")
    write_yaml("run/params/agent.yaml", settings)
    return obs.cpu(), {k: v.cpu() for k, v in outputs.items()}, values(value, inverse=True).cpu()


@pytest.mark.parametrize(
    ("separate", "policy"),
    [(False, {"initial_log_std": 3}), (True, {"output": "2 * tanh(ACTIONS)"})],
)
def test_a_gaussian_agent(separate, policy):
    obs, outputs, values = saved_agent(config(separate, policy), "Pendulum-v1")
    step = load("run").step(obs, None)
    close(step.action, outputs["mean_actions"])
    close(step.distribution.stddev[0], outputs["log_std"].exp())
    close(step.value, values)


def test_a_categorical_agent():
    obs, outputs, values = saved_agent(config(False, {"class": "CategoricalMixin"}), "CartPole-v1")
    step = load("run").step(obs, None)
    close(step.distribution.logits, outputs["net_output"].log_softmax(1))
    close(step.value, values)


def test_without_its_config_and_with_its_parts_in_separate_files():
    settings = config(True, {"output": "tanh(ACTIONS)"})
    settings["agent"]["observation_preprocessor_kwargs"] = {}
    obs, outputs, _ = saved_agent(settings, "Pendulum-v1")
    parts, given = torch.load("run/checkpoints/agent_4.pt"), {"activation": "elu", "head": "tanh"}
    Path("run/params/agent.yaml").unlink()
    with pytest.raises(InputError, match=r"activation=.*head="):
        load("run")
    close(load("run", **given)(obs), outputs["mean_actions"])
    torch.save(parts["policy"], "policy_4.pt")
    with pytest.raises(InputError, match="normalizer="):
        load("policy_4.pt", **given)
    torch.save(parts["observation_preprocessor"], "observation_preprocessor_4.pt")
    close(load("policy_4.pt", **given)(obs), outputs["mean_actions"])


def test_a_config_that_computes_on_the_input_is_not_skipped():
    settings = config(True, {})
    settings["models"]["policy"]["network"][0]["input"] = "2 * OBSERVATIONS"
    saved_agent(settings, "Pendulum-v1")
    with pytest.raises(InputError, match=r"2 \* OBSERVATIONS"):
        load("run")


@pytest.mark.parametrize("separate", [False, True])
def test_an_activation_that_skrl_does_not_build(separate):
    settings = config(separate, {})
    settings["models"]["policy"]["network"][0]["activations"] = "swish"
    obs, outputs, _ = saved_agent(settings, "Pendulum-v1")
    close(load("run")(obs), outputs["mean_actions"])


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_a_softmax_on_a_continuous_action_is_kept():
    settings = config(True, {"output": "softmax(ACTIONS)"})
    obs, outputs, _ = saved_agent(settings, "Pendulum-v1")
    close(load("run")(obs), outputs["mean_actions"])


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("as_logits", [False, True])
def test_a_softmax_on_a_choice_is_sampled_as_skrl_does_or_not_at_all(as_logits):
    policy = {"class": "CategoricalMixin", "output": "softmax(ACTIONS)"}
    settings = config(True, policy | {"unnormalized_log_prob": as_logits})
    obs, outputs, _ = saved_agent(settings, "CartPole-v1")
    step = load("run").step(obs, None)
    close(step.action, outputs["net_output"].argmax(1))
    if as_logits:
        assert step.distribution is None
    else:
        close(step.distribution.probs, outputs["net_output"])


def agent_with_states(settings):
    """Its environment has a state as wide as its observation, and every scaler has seen data."""
    env = Anything()
    env.state_space, env.state = env.observation_space, env.observation_space.sample
    with torch.random.fork_rng(devices=[]):
        agent = Runner(wrap_env(env, "gymnasium", verbose=False), settings).agent
    agent._state_preprocessor(OBS[:, :5].to(agent.device) + 1, train=True)
    agent.save("agent_4.pt")
    write_yaml("agent.yaml", settings)
    return agent


@pytest.mark.parametrize("scaler", [None, "RunningStandardScaler"])
def test_states_are_not_taken_for_observations(scaler):
    settings = config(True, {})
    network = [settings["models"]["value"]["network"][0] | {"input": "STATES"}]
    settings["models"]["value"]["network"] = network
    settings["agent"] |= {"observation_preprocessor": None, "state_preprocessor": scaler}
    agent, policy = agent_with_states(settings), load("agent_4.pt")
    _, outputs = agent.policy.act({"observations": OBS[:, :5].to(agent.device)}, role="policy")
    close(policy(OBS[:, :5]), outputs["mean_actions"].detach().cpu())
    assert policy.critic is None

    settings["models"]["policy"]["network"] = network
    agent_with_states(settings)
    with pytest.raises(InputError, match="input: STATES"):
        load("agent_4.pt")


def test_version_1_calls_its_observations_states():
    settings = config(True, {})
    obs, outputs, values = saved_agent(settings, "Pendulum-v1")
    parts = torch.load("run/checkpoints/agent_4.pt")
    parts["state_preprocessor"] = parts.pop("observation_preprocessor")
    torch.save(parts, "run/checkpoints/agent_4.pt")
    path = Path("run/params/agent.yaml")
    path.write_text(
        path.read_text().replace("OBSERVATION", "STATE").replace("observation", "state")
    )
    step = load("run").step(obs, None)
    close(step.action, outputs["mean_actions"])
    close(step.value, values)


def test_a_shared_value_that_the_config_computes_on_is_left_out():
    settings = config(False, {})
    settings["models"]["value"]["output"] = "10 * tanh(ONE)"
    saved_agent(settings, "Pendulum-v1")
    assert load("run").critic is None
