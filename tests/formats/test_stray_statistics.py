"""What lies in or beside a file, and may have changed its observations or its actions."""

import json
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from hookedmesa import InputError
from tests.formats.checkpoints import OBS, close, load, mlp

NET, MEAN, STD = mlp(6, 8, 2), np.arange(6.0), np.full(6, 2.0)
SAID = {"activation": "elu", "head": "identity"}
WRITERS = {
    "extra.npz": lambda path: np.savez(path, mean=MEAN, std=STD),
    "stats.json": lambda path: path.write_text(json.dumps({"mean": [*MEAN], "std": [*STD]})),
    "moments.pkl": lambda path: path.write_bytes(pickle.dumps({"mean": MEAN, "std": STD})),
    "ObsRMS.pt": lambda path: torch.save({"mean": torch.tensor(MEAN), "std": STD}, path),
}


@pytest.mark.parametrize(
    "entries",
    [
        {"both": np.stack([MEAN, STD])},
        {"centre": list(MEAN)},
        {"min_value": MEAN},
        {"s_mean": 2.0},
        {"config": {"clip_obs": 1.0}},
        {"config": {"obs_norm": "running"}},
        {"config": {"normalize_obs": 1}},
    ],
)
def test_an_entry_that_may_be_statistics_is_a_question(entries):
    torch.save({"actor": NET.state_dict(), **entries}, "agent.pt")
    with pytest.raises(InputError, match="normalizer=FILE"):
        load("agent.pt", **SAID)
    close(load("agent.pt", normalizer="none", **SAID)(OBS), NET(OBS))


def test_other_entries_and_files_are_passed_over():
    config = {"sizes": [8] * 6, "normalize_obs": 0, "norm": "layer", "clip": 0.2}
    entries = {"config": config, "batch": np.ones((32, 6)), "action_scale": 1.0, "action_std": 0.1}
    torch.save({"actor": NET.state_dict(), **entries}, "agent.pt")
    Path("stats.json").write_text(json.dumps({"mean": 3.5, "start": [0.5] * 6}))
    Path("broken.pkl").write_bytes(b"\x80")
    close(load("agent.pt", **SAID)(OBS), NET(OBS))


def test_an_entry_that_may_rescale_actions_stops_the_load():
    torch.save({"actor": NET.state_dict(), "action_mean": np.ones(2)}, "agent.pt")
    with pytest.raises(InputError, match="action_mean may rescale"):
        load("agent.pt", **SAID)


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_the_run_is_asked_about_and_can_be_passed(name):
    Path("checkpoints").mkdir()
    torch.save(NET.state_dict(), "checkpoints/agent.pt")
    torch.jit.script(NET).save("script.pt")
    WRITERS[name](Path(name))
    for path, options in (("checkpoints/agent.pt", SAID), ("script.pt", {})):
        with pytest.raises(InputError, match=f"{name} lies beside it"):
            load(path, **options)
        close(load(path, normalizer=name, **options)(OBS), NET((OBS - torch.arange(6)) / 2))


def test_a_file_that_is_no_normalizer_is_not_called_damaged():
    torch.save({"actor": NET.state_dict(), "mean": MEAN, "std": STD}, "agent.pt")
    np.save("mean.npy", MEAN)
    for name in ("agent.pt", "mean.npy"):
        with pytest.raises(InputError, match=r"np\.savez"):
            load("agent.pt", normalizer=name, **SAID)


@pytest.mark.parametrize("task", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1"])
def test_a_classic_task_shows_that_its_observations_were_raw(task):
    def note_on(env):
        DQN("MlpPolicy", env, buffer_size=9, seed=0, device="cpu").learn(4).save("dqn.zip")
        try:
            return " ".join(load("dqn.zip").info.notes)
        except InputError as error:
            return str(error)

    assert note_on(task) == ""
    assert "normalizer" in note_on(VecNormalize(DummyVecEnv([lambda: gymnasium.make(task)])))


class Clearing(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.before = nn.Linear(6, 2), nn.Buffer(torch.zeros(1, 6))

    def forward(self, obs):
        action = self.out(obs - self.before)
        self.before.copy_(obs)
        return action

    @torch.jit.export
    def clear_history(self):
        self.before.fill_(1.0)


def test_a_scripts_reset_under_another_name():
    net = Clearing()
    torch.jit.script(net).save("script.pt")
    close(load("script.pt").step(OBS, None).action, net.out(OBS - 1))


@pytest.mark.parametrize("nested", [False, True])
def test_statistics_beside_flaxs_parameters_are_asked_about(nested):
    params = {"params": {"Dense_0": {"kernel": np.ones((3, 3))}, "log_std": np.zeros(3)}}
    options = {"activation": "tanh", "head": "identity"}

    def write(**others):
        state = {"params": params, "opt_state": [{"mu": params}], **others}
        Path("run.pkl").write_bytes(pickle.dumps({"runner_state": [state]} if nested else state))
        return "run.pkl"

    assert load(write(), **options).outputs == 3
    with pytest.raises(InputError, match="normalizer=FILE"):
        load(write(env_state={"mean": np.ones(3), "var": np.ones(3)}), **options)
