"""Retired ids, missing simulators, and what channels are called."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from stable_baselines3 import PPO

from hookedmesa import GymEnvironment, InputError, ShadowField, Trial, evaluate
from hookedmesa.policy.info import PolicyInfo
from tests.formats.sb3_kit import model_of
from tests.helpers import random_policy


@pytest.mark.parametrize(
    ("retired", "current", "width"),
    [
        ("Pendulum-v0", "Pendulum-v1", 3),
        ("LunarLander-v2", "LunarLander-v3", 8),
        ("Walker2d-v3", "Walker2d-v4", 17),
        ("Ant-v3", "Ant-v4", 111),
        ("Humanoid-v2", "Humanoid-v4", 376),
        ("Pusher-v2", "Pusher-v5", 23),
    ],
)
def test_a_retired_id_runs_on_the_nearest_version(retired, current, width):
    env = GymEnvironment(retired)
    assert (env.name, env.observation_space.shape) == (current, (width,))
    assert f"{retired} is retired, so {current}" in env.notes[0]


def test_ids_that_are_not_retired():
    assert GymEnvironment("CartPole-v0").name == "CartPole-v0"
    assert GymEnvironment("Pong-v4").name == "Pong-v4"
    for name in ("Pendulum-v9", "Nowhere-v0"):
        with pytest.raises(InputError, match="Cannot make"):
            GymEnvironment(name)


def test_a_stand_in_must_fit():
    with pytest.raises(InputError, match=r"does not fit Pendulum-v1 \(for Pendulum-v0\)"):
        evaluate(random_policy((5, 4, 1)), env="Pendulum-v0")


def test_retired_ant_has_no_contact_forces_unless_the_policy_saw_some():
    def forces(env):
        env.reset(seed=0)
        return np.abs([env.step(np.zeros(8))[0][27:] for _ in range(30)]).sum()

    assert forces(GymEnvironment("Ant-v3").factory()) == 0
    assert forces(GymEnvironment("Ant-v4", env_kwargs={"use_contact_forces": True}).factory()) > 0
    with pytest.raises(InputError, match=r"saw contact forces.*use_contact_forces"):
        evaluate(random_policy((111, 4, 8), obs_mean=np.full(111, 0.1)), env="Ant-v3")


def test_a_models_last_observation_shows_its_contact_forces():
    model = model_of(PPO, gymnasium.make("Ant-v4", use_contact_forces=True))
    model._last_obs = np.zeros((1, 111))
    assert evaluate(model, env="Ant-v3", seeds=1, max_steps=2).readouts["steps"][0] == 2
    model._last_obs[0, 60] = 1
    model.save("ant.zip")
    with pytest.raises(InputError, match="saw contact forces"):
        evaluate("ant.zip", env="Ant-v3")


def test_lunar_landers_older_bounds_are_no_sign_of_a_wrapper():
    def lander(high):
        space = gymnasium.spaces.Box(-np.float32(high), np.float32(high))
        return random_policy((8, 4, 4), head="argmax", info=PolicyInfo(observation_space=space))

    env = GymEnvironment("LunarLander-v2")
    assert env.fit(lander([1.5, 1.5, 5, 5, np.pi, 5, 1, 1])).outputs == 4
    with pytest.raises(InputError, match="trained on observations in"):
        env.fit(lander([1] * 8))


@pytest.mark.slow
def test_a_missing_simulator_names_its_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["Box2D", "mujoco", "ale_py", "minigrid"]))
from hookedmesa import GymEnvironment, InputError
for name in ["LunarLander-v2", "Hopper-v3", "PongNoFrameskip-v4", "MiniGrid-Empty-5x5-v0"]:
    try:
        GymEnvironment(name)
    except InputError as error:
        print(str(error).split(": ")[-1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    extras = ["box2d", "mujoco", "atari", "minigrid"]
    assert done.stdout.splitlines() == [f'pip install "hookedmesa[{name}]"' for name in extras]


@pytest.mark.parametrize("name", ["Hopper-v5", "Walker2d-v4", "Ant-v5", "Swimmer-v5"])
@pytest.mark.parametrize("hidden", [True, False])
def test_mujoco_names_are_those_of_the_joints(name, hidden):
    env = GymEnvironment(name, env_kwargs={"exclude_current_positions_from_observation": hidden})
    task = env.factory()
    named = dict(zip(env.channel_names, task.reset(seed=0)[0], strict=True))
    joint = task.unwrapped.data.joint(task.unwrapped.model.njnt - 1)
    word = joint.name.removesuffix("_joint")
    assert named[f"{word} angle"] == joint.qpos[0]
    assert named[f"{word} angular velocity"] == joint.qvel[0]


def test_names_follow_known_wrappers_and_stop_at_others():
    env = GymEnvironment("MountainCar-v0", wrappers=["TimeFeatureWrapper"], frame_stack=2)
    frame = ("position", "velocity", "time left")
    assert env.channel_names == (*(f"{name} (t-1)" for name in frame), *frame)
    flipped = GymEnvironment(
        "MountainCar-v0", wrappers=[lambda env: wrappers.TransformObservation(env, np.flip, None)]
    )
    assert flipped.channel_names is None
    assert ShadowField().channel_names[:3] == ("x", "y", "field at +x")


def test_the_users_names():
    assert GymEnvironment("MountainCar-v0", channels=["x", "v"]).channel_names == ("x", "v")
    recording = {"observations": np.random.default_rng(0).normal(size=(9, 2))}
    trial = Trial.of(random_policy((2, 4, 1)), channel_names=["x", "v"], **recording)
    assert trial.env.channel_names == ("x", "v")
    for names, message in [(["x"], "has 2 values"), (["x", "x"], "of its own")]:
        with pytest.raises(InputError, match=message):
            Trial.of(env="MountainCar-v0", channel_names=names)
