"""Other projects' files, which are not ours to ship.

HOOKEDMESA_POLICIES and HOOKEDMESA_MORE_POLICIES each name a folder of subfolders. Each of those
has a policy, and an expected.json with what its own framework gave.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, evaluate

VARIABLES = ("HOOKEDMESA_POLICIES", "HOOKEDMESA_MORE_POLICIES")
FOLDERS = {
    path.parent.name: path.parent
    for variable in VARIABLES
    if variable in os.environ
    for path in sorted(Path(os.environ[variable]).resolve().glob("*/expected.json"))
}
pytestmark = pytest.mark.skipif(
    not set(VARIABLES) & set(os.environ),
    reason=f"set {' or '.join(VARIABLES)} to a folder of public policy files",
)
# What each file's `needs` say that it does not record.
HELP = {
    "cleanrl-ppo-cartpole": {"activation": "tanh"},
    "cleanrl-ppo-pendulum-continuous": {"activation": "tanh", "action_bounds": "-2,2"},
    "pfrl-ppo-procgen-impala": {"activation": "relu"},
    "ppopytorch-ppo-bipedalwalker": {"activation": "tanh", "head": "tanh"},
    "ppopytorch-ppo-lunarlander": {"activation": "tanh", "head": "argmax"},
    "rslrl-ppo-g1-lstm-checkpoint": {"activation": "elu"},
    "sb3-ppo-minigrid-cnn": {"activation": "relu"},
    "statedict-dqn-lunarlander": {"activation": "relu", "head": "argmax"},
    "tianshou-dqn-cartpole": {"activation": "relu"},
    "tianshou-npg-pendulum": {"activation": "tanh", "head": "clip", "action_bounds": "-2,2"},
}
# In others, episodes part ways after a difference in the last bit, or need wrappers.
REPEATABLE = ("CartPole", "Pendulum", "Acrobot", "MountainCar", "FrozenLake", "Lunar")
load = HookedMesaPolicy.from_pretrained


def reference(name):
    if name not in FOLDERS:
        pytest.skip(f"{name} is in neither folder")
    expected = json.loads((FOLDERS[name] / "expected.json").read_text())
    return expected, FOLDERS[name] / expected["file"]


def observations(expected, folder):
    given = expected["observations"]
    if isinstance(given, str):
        arrays = dict(np.load(folder / given))
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))
    if isinstance(given, dict):
        return {key: np.array(values) for key, values in given.items()}
    return np.array(given)


def actions_and_values(policy, obs, rows):
    if not policy.has_memory:
        whole = policy.step(obs, None)
        return whole.action, whole.value
    steps, state = [], policy.initial_state(1)
    for row in range(rows):
        one = {k: v[[row]] for k, v in obs.items()} if isinstance(obs, dict) else obs[[row]]
        steps.append(policy.step(one, state))
        state = steps[-1].state
    values = None if policy.critic is None else torch.cat([step.value for step in steps])
    return torch.cat([step.action for step in steps]), values


@pytest.mark.parametrize("name", FOLDERS or ["any policy"])
@torch.no_grad()
def test_actions_values_and_returns(name):
    assert FOLDERS, "the folders hold no expected.json"
    expected, path = reference(name)
    policy, wanted = load(path, **HELP.get(name, {})), np.array(expected["actions"])
    assert policy.has_memory == ("RECURRENT" in expected["architecture"])
    actions, values = actions_and_values(policy, observations(expected, FOLDERS[name]), len(wanted))
    np.testing.assert_allclose(actions.reshape(wanted.shape), wanted, rtol=0, atol=1e-4)
    if expected.get("values") is not None:
        np.testing.assert_allclose(values, np.ravel(expected["values"]), rtol=1e-5, atol=1e-4)
    if expected["returns"] and expected["env_id"].startswith(REPEATABLE):
        returns = evaluate(policy, env=expected["env_id"], seeds=8, seed_start=0).readouts["return"]
        np.testing.assert_allclose(returns, expected["returns"], rtol=1e-3, atol=0.01)


@pytest.mark.parametrize("name", HELP)
def test_one_message_names_all_that_a_file_leaves_out(name):
    with pytest.raises(InputError) as refusal:
        load(reference(name)[1])
    for keyword in {"activation", "head"} & set(HELP[name]):
        assert f"{keyword}=" in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("sb3-ppo-acrobot-vecnorm", "normalizer="),
        ("rslrl-aliengo-checkpoint", "activation="),
        ("rlgames-ppo-isaac-cartpole", "activation="),
        ("cleanrl-ppo-pendulum-continuous", "normalizer="),
    ],
)
def test_a_file_taken_from_its_folder_names_what_is_missing(name, option):
    with pytest.raises(InputError, match=option):
        load(shutil.copy(reference(name)[1], "."))


@pytest.mark.parametrize("name", ["rlgames-ppo-isaac-cartpole", "samplefactory-appo-quadrotor-gru"])
def test_a_training_folder_stands_for_its_checkpoint(name):
    path = reference(name)[1]
    assert load(FOLDERS[name]).fingerprint() == load(path).fingerprint()
