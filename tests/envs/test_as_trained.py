"""An RL Zoo agent runs in the environment that its side files record."""

import os
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.wrappers import TransformAction
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from hookedmesa import GymEnvironment, HookedMesaPolicy, InputError, Trial, evaluate, sweep
from hookedmesa.episodes.trial import prepare
from tests.envs.zoo import (
    SEEDS,
    lively_model,
    true_returns,
    vectorised,
    write_side_files,
    zoo_agent,
)
from tests.helpers import cli

TIME = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
SHORT = {"seeds": SEEDS, "max_steps": 30}
pendulum = partial(gymnasium.make, "Pendulum-v1")


def timed(**kwargs):
    return TimeFeatureWrapper(pendulum(**kwargs))


def mirror(env, scale=1.0):
    return TransformAction(env, lambda action: -scale * action, env.action_space)


def assert_returns(file, expected, **options):
    result = evaluate(file, **SHORT, **options)
    np.testing.assert_allclose(result.readouts["return"], expected, rtol=1e-4)
    return " ".join(result.run.notes)


@pytest.mark.parametrize("env", [None, "Pendulum-v1", "Pendulum-v0"])
def test_arguments_wrappers_and_stack_are_followed(env):
    config = {"env_kwargs": {"g": 3.0}, "env_wrapper": TIME, "frame_stack": 3}
    file, expected = zoo_agent("run", partial(timed, g=3.0), **config)
    notes = assert_returns(file, expected, env=env)
    assert "Pendulum-v1 with g=3.0, TimeFeatureWrapper, a stack of 3 frames" in notes


def test_the_users_own_environment_is_taken_as_it_is():
    file, expected = zoo_agent("run", pendulum, env_kwargs={"g": 3.0}, env_wrapper="lost.Wrapper")
    assert_returns(file, expected, env=pendulum)


def test_an_id_in_a_gym_environment_follows_each_policys_record():
    env = GymEnvironment("Pendulum-v1", {"one": lambda episode: 1}, max_steps=30)
    for gravity in (3.0, 5.0):
        file, expected = zoo_agent("run", partial(pendulum, g=gravity), env_kwargs={"g": gravity})
        found = evaluate(file, env=env, seeds=SEEDS).readouts
        np.testing.assert_allclose(found["return"], expected, rtol=1e-4)
        assert found["one"].tolist() == [1, 1]


def test_options_go_over_the_record_and_the_output_says_so():
    config = {"env_kwargs": {"g": 3.0}, "env_wrapper": "rl_zoo3.wrappers.FrameSkip"}
    file, expected = zoo_agent("run", partial(pendulum, g=5.0), **config)
    notes = assert_returns(file, expected, env_kwargs={"g": 5.0}, wrappers=["none"])
    assert "with g=5.0. The side files record Pendulum-v1, g=3.0, FrameSkip." in notes


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"env_wrapper": "planted.TimeFeatureWrapper"}, "planted.TimeFeatureWrapper.*not a known"),
        ({"vec_env_wrapper": [{"planted.Vec": {"a": 1}}]}, "planted.Vec"),
        ({"env_wrapper": "gymnasium.wrappers.NormalizeObservation"}, "not a known"),
        ({"env": "planted:Pendulum-v1"}, "no module that a file names"),
        ({"env_kwargs": {"reward": len}}, "env_kwargs.*could not be understood"),
    ],
)
def test_what_is_not_understood_stops_the_run_and_imports_nothing(config, message, monkeypatch):
    Path("planted.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    policy = HookedMesaPolicy.from_pretrained(zoo_agent("run", pendulum, **config)[0])
    with pytest.raises(InputError, match=message):
        evaluate(policy)
    assert "planted" not in sys.modules


def test_the_users_code_stands_in_for_an_unknown_wrapper_with_its_recorded_arguments():
    recorded = [{"lab.mirror": {"scale": 0.5}}, TIME]
    file, expected = zoo_agent(
        "run", lambda: TimeFeatureWrapper(mirror(pendulum(), 0.5)), env_wrapper=recorded
    )
    assert_returns(file, expected, wrappers=[mirror])


@pytest.mark.parametrize("order", [1, -1])
def test_each_policy_is_shown_its_own_part_of_a_shared_observation(order):
    agents = [
        zoo_agent("bare", pendulum),
        zoo_agent("timed", timed, env_wrapper=TIME),
        zoo_agent("stacked", pendulum, frame_stack=3),
        zoo_agent("both", timed, env_wrapper=TIME, frame_stack=2),
    ][::order]
    trial, policies = prepare([file for file, _ in agents], SHORT)
    assert trial.env.observation_space.shape == (12,)
    for policy, (_, expected) in zip(policies, agents, strict=True):
        [readouts] = sweep(policy, [[]], trial)
        np.testing.assert_allclose(readouts["return"], expected, rtol=1e-4)


def test_a_stack_after_a_normaliser_starts_from_normalised_zeros():
    normalised = VecNormalize(vectorised(pendulum), training=False, norm_reward=False)
    normalised.obs_rms.mean[:] = [2, -1, 3]
    stack = VecFrameStack(normalised, 3)
    model = lively_model(stack)
    write_side_files("Pendulum-v1", "Pendulum-v1", normalize=True, frame_stack=3)
    model.save("Pendulum-v1.zip")
    normalised.save("Pendulum-v1/vecnormalize.pkl")
    assert_returns("Pendulum-v1.zip", true_returns(model, stack, 30))


@pytest.mark.parametrize(
    ("config", "settling"),
    [
        ({"env_kwargs": {"g": 3.0}}, {"env_kwargs": {"g": 10.0}}),
        ({"env_wrapper": "rl_zoo3.wrappers.FrameSkip"}, {"wrappers": ["FrameSkip(4)"]}),
        ({"env": "PendulumNoVel-v1"}, {"env": "PendulumNoVel-v1"}),
    ],
)
def test_different_environments_are_refused_until_the_user_chooses(config, settling):
    files = [zoo_agent("a", pendulum)[0], zoo_agent("b", pendulum, **config)[0]]
    for options in ({}, {"env": "Pendulum-v1"}):
        with pytest.raises(InputError, match="compared in one environment"):
            prepare(files, options)
    with pytest.raises(InputError, match="compared in one environment"):
        Trial.of(env="Pendulum-v1").fitted(HookedMesaPolicy.from_pretrained(files[1]))
    assert prepare(files, settling)[0].env.name == "Pendulum-v1"


PAIRS = Path(os.environ.get("HOOKEDMESA_PAIRS", "unset")).resolve()
# For the best of a few episodes, since a walker's falls turn on rounding. Chance is far lower.
FLOORS = {
    "Acrobot-v1": -100,
    "BipedalWalker-v3": 100,
    "Hopper-v3": 600,
    "LunarLander-v2": 150,
    "MountainCar-v0": -130,
    "MountainCarContinuous-v0": 85,
    "Pendulum-v1": -150,
}


@pytest.mark.slow
@pytest.mark.skipif(
    "HOOKEDMESA_PAIRS" not in os.environ,
    reason="set HOOKEDMESA_PAIRS to a folder of RL Zoo agents, as TASK/ALGORITHM/TASK.zip",
)
@pytest.mark.parametrize(
    "file", sorted(str(path.relative_to(PAIRS)) for path in PAIRS.glob("*/*/*.zip")) or ["missing"]
)
def test_public_agents_run_from_their_file_alone(file):
    result = cli("eval", PAIRS / file, "--seeds", 6, "--out", "run")
    assert result.exit_code == 0, result.stderr
    returns = pd.read_csv("run/episodes.csv")["return"]
    assert returns.max() > FLOORS[Path(file).stem]
