"""Environments from the command line."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.atari_wrappers import AtariWrapper

from hookedmesa import GymEnvironment, InputError, evaluate, rollout, save_policy
from tests.envs.zoo import SEEDS, lively_model, true_returns, vectorised, write_side_files
from tests.helpers import cli, random_policy

TASKS = """
import gymnasium
import numpy as np

class Counting(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=(1,), double=False, label="a"):
        self.pay = sum(pay) * (2 if double else 1) * len(label)

    def reset(self, seed=None, options=None):
        self.clock = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.clock += 1
        info = {"clock": self.clock, "Parts": {"odd": self.clock % 2 == 1}, "text": "no"}
        return np.zeros(1, np.float32), self.pay, self.clock == 3, False, info

def scaled(env, by):
    return gymnasium.wrappers.TransformReward(env, lambda reward: by * reward)

Pendulum = Counting

def broken():
    raise KeyError("level")

gymnasium.register("Counting-v0", Counting)
"""


@pytest.fixture
def tasks(monkeypatch):
    Path("tasks.py").write_text(TASKS)
    save_policy(random_policy((1, 4, 1)), "agent.safetensors")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("tasks", None)
    gymnasium.registry.pop("Counting-v0", None)


def episodes(*arguments):
    result = cli("eval", *arguments, "--seeds", 2, "--out", "run")
    assert result.exit_code == 0, result.stderr
    return pd.read_csv("run/episodes.csv")


@pytest.mark.parametrize("env", ["tasks:Counting-v0", "tasks:Pendulum"])
def test_arguments_and_wrappers_from_the_current_folder(tasks, env):
    table = episodes(
        *("agent.safetensors", "--env", env, "--wrappers", "tasks:scaled(by=10)"),
        *("--env-kwargs", "pay=[1, 4],double=false", "--env-kwargs", "label=8x8"),
    )
    assert table["return"].tolist() == [3 * 5 * 3 * 10] * 2


def test_readouts_from_info(tasks):
    entries = "clock,clock:sum,clock:min,Parts.odd:mean"
    table = episodes("agent.safetensors", "--env", "tasks:Pendulum", "--info-readouts", entries)
    found = table.loc[0, ["clock", "clock_sum", "clock_min", "parts_odd_mean"]]
    assert found.tolist() == pytest.approx([3, 6, 1, 2 / 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env", "tasks:broken"], "tasks:broken failed with KeyError"),
        (["--env", "tasks:missing"], "has no missing"),
        (["--env", "absent:Counting-v0"], "No module absent"),
        (["--env", "tasks:Pendulum", "--env-kwargs", "pay:3"], "NAME=VALUE"),
        (["--env", "tasks:Pendulum", "--info-readouts", "clok"], "it had: Parts, clock, text"),
        (["--env", "tasks:Pendulum", "--info-readouts", "text"], "not one number"),
        (["--env", "tasks:Pendulum", "--info-readouts", "clock:total"], "Unknown summary"),
        (["--env", "Pendulum-v1", "--env-kwargs", "g=ten"], "raised TypeError"),
        (["--frame-stack", "2"], "--frame-stack goes with a Gymnasium environment"),
        (["--observations", "a.npy", "--max-steps", "2"], "--max-steps goes with"),
    ],
)
def test_mistakes_get_one_line(tasks, arguments, message):
    if "Pendulum-v1" in arguments:
        save_policy(random_policy((3, 4, 1), action_scale=2), "pendulum.safetensors")
    result = cli("eval", max(Path().glob("*.safetensors")), *arguments)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


def test_a_misfit_suggests_the_missing_wrapper():
    for width, hint in [(12, "frame_stack=4"), (4, "TimeFeatureWrapper")]:
        with pytest.raises(InputError, match=hint):
            evaluate(random_policy((width, 4, 1)), env="Pendulum-v1")


def assert_commands_run(first, second, *options):
    for command in (["ablate", first, "--units", "0,1"], ["diff", first, second, "--budget", 320]):
        result = cli(*command, *options, "--seeds", 2, "--out", command[0])
        assert result.exit_code == 0, result.stderr


@pytest.mark.slow
def test_an_atari_agent_from_the_zoo():
    name, wrapper = "PongNoFrameskip-v4", "stable_baselines3.common.atari_wrappers.AtariWrapper"
    GymEnvironment(name)
    env = vectorised(
        lambda: AtariWrapper(gymnasium.make(name), screen_size=36, terminal_on_life_loss=False), 4
    )
    for seed in (1, 0):
        model = lively_model(env, "CnnPolicy", seed, features_extractor_kwargs={"features_dim": 8})
        config = {"env_wrapper": [{wrapper: {"screen_size": 36}}], "frame_stack": 4}
        write_side_files(f"{seed}/{name}", name, **config)
        model.save(f"{seed}/{name}.zip")
    first, second = (f"{seed}/{name}.zip" for seed in (0, 1))
    table = episodes(first, "--max-steps", 70)
    assert table["return"].tolist() == true_returns(model, env, 70) != [0, 0]
    assert_commands_run(first, second, "--max-steps", 4)


@pytest.mark.slow
def test_a_minigrid_agent():
    name = "MiniGrid-Empty-Random-5x5-v0"
    options = ["--env", name, "--wrappers", "ImgObsWrapper", "--env-kwargs", "max_steps=12"]
    env = GymEnvironment(name, wrappers=["ImgObsWrapper"], env_kwargs={"max_steps": 12})
    for seed in (1, 0):
        model = lively_model(vectorised(env.factory), seed=seed)
        model.save(f"{seed}.zip")
    assert env.max_steps == 12
    expected = true_returns(model, vectorised(env.factory))
    assert episodes("0.zip", *options)["return"].tolist() == pytest.approx(expected)
    run = rollout("0.zip", SEEDS, env=env)
    frames = run.observations[run.alive].numpy()
    assert run.actions[run.alive].tolist() == model.predict(frames, deterministic=True)[0].tolist()
    assert_commands_run("0.zip", "1.zip", *options)


class Doors(gymnasium.Env):
    """A Dict with an image, in which only the open doors may be chosen."""

    action_space = spaces.Discrete(4)
    observation_space = spaces.Dict(
        {"view": spaces.Box(0, 255, (36, 36, 1), np.uint8), "room": spaces.Discrete(3)}
    )

    def _next(self):
        self.open = self.np_random.permutation([True, True, False, False])
        view = self.np_random.integers(256, size=(36, 36, 1), dtype=np.uint8)
        return {"view": view, "room": int(self.np_random.integers(3))}

    def action_masks(self):
        return self.open

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action):
        assert self.open[action]
        return self._next(), float(action), False, False, {}


@pytest.mark.slow
def test_dict_observations_with_an_image_and_masks():
    small = {"net_arch": [8], "features_extractor_kwargs": {"cnn_output_dim": 8}}
    expected = []
    for seed in (1, 0):
        model = MaskablePPO("MultiInputPolicy", Doors(), n_steps=64, policy_kwargs=small, seed=seed)
        model.save(f"{seed}.zip")
    for seed in SEEDS:
        env, total = Doors(), 0.0
        obs, _ = env.reset(seed=seed)
        for _ in range(10):
            action, _ = model.predict(obs, deterministic=True, action_masks=env.open)
            obs, reward, *_ = env.step(action)
            total += reward
        expected.append(total)
    options = ["--env", f"{__name__}:Doors", "--max-steps", 10]
    assert episodes("0.zip", *options)["return"].tolist() == expected
    assert_commands_run("0.zip", "1.zip", *options)
