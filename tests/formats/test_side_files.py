"""Settings files, the RL Zoo's among them, and training folders."""

import json
import sys
import zipfile
from collections import OrderedDict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from torch import nn

from hookedmesa import InputError
from hookedmesa.formats.checkpoints import checkpoints_in
from hookedmesa.formats.side_files import PythonObject, read_json, read_yaml, read_zoo_run
from hookedmesa.policy.info import EnvironmentRecord, WrapperRecord
from tests.envs.zoo import write_side_files


def written(text, encoding="utf-8"):
    Path("file").write_text(text, encoding)
    return Path("file")


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_python_tags_become_plain_data(encoding):
    saved = OrderedDict(a=(1, np.float32(0.5)), b=np.int64(3), c=nn.ELU, d=OrderedDict(), e="é")
    found = read_yaml(written(yaml.dump(saved, allow_unicode=True), encoding))
    elu = PythonObject("torch.nn.modules.activation.ELU")
    assert found == {"a": (1, 0.5), "b": 3, "c": elu, "d": {}, "e": "é"}
    assert read_json(written('{"é": [1]}', encoding)) == {"é": [1]}


def test_merges_and_exponents():
    found = read_yaml(written("a: &a {rate: 3e-4, day: 2020-01-02}\nb: {<<: *a, day: '1e3'}"))
    assert found == {"a": {"rate": 3e-4, "day": "2020-01-02"}, "b": {"rate": 3e-4, "day": "1e3"}}


def test_nothing_is_imported_or_called(monkeypatch):
    Path("planted.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    found = read_yaml(
        written("[!!python/object/apply:os.mkdir [made], !!python/module:planted '']")
    )
    assert found == [PythonObject("os.mkdir", ["made"]), PythonObject("planted")]
    assert "planted" not in sys.modules and not Path("made").exists()


def chained(width, length):
    links = (f"- &a{n + 1} [{', '.join([f'*a{n}'] * width)}]" for n in range(length))
    return "\n".join(["- &a0 0", *links])


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_yaml, chained(9, 12), "100,000 values"),
        (read_yaml, chained(1, 60), "nested more deeply"),
        (read_yaml, "[" * 5000, "nested more deeply"),
        (read_yaml, "&a [*a]", "refers to itself"),
        (read_yaml, "a: 1\nb: c: d", "line 2 is not valid YAML"),
        (read_yaml, "#" * 2**21, "larger than the limit"),
        (read_json, "[" * 100_000, "is not JSON"),
    ],
    ids=range(7),
)
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(written(text))


@pytest.mark.parametrize(
    ("setting", "normalizes"),
    [
        (True, True),
        (None, False),
        ({"norm_reward": False}, True),
        ({"norm_obs": False}, False),
        ("dict(norm_obs=True, norm_reward=False)", True),
        ("{'norm_obs': False, 'norm_reward': True}", False),
    ],
)
def test_normalize(setting, normalizes):
    write_side_files("Task-v0", normalize=setting)
    assert read_zoo_run(Path("Task-v0.zip")).normalizes is normalizes


def test_a_normalize_that_is_code_is_refused():
    write_side_files("Task-v0", normalize="dict(norm_obs=open('made', 'w'))")
    with pytest.raises(InputError, match="normalize is"):
        read_zoo_run(Path("Task-v0.zip"))
    assert not Path("made").exists()


def test_the_record():
    wrappers = ["a.B", {"c.D": {"shape": (2, 3)}}, nn.ELU]
    config = {"env_kwargs": {"g": 1}, "env_wrapper": wrappers, "frame_stack": 4}
    write_side_files("ALE-Pong-v5", "ALE/Pong-v5", {"env_kwargs": {"mode": 2}}, **config)
    record = read_zoo_run(Path("ALE-Pong-v5.zip")).environment
    named = [("a.B", {}), ("c.D", {"shape": [2, 3]}), ("torch.nn.modules.activation.ELU", {})]
    expected = tuple(WrapperRecord(*each) for each in named)
    assert record == EnvironmentRecord("ALE/Pong-v5", {"mode": 2}, expected, 4)
    assert EnvironmentRecord.from_dict(json.loads(json.dumps(asdict(record)))) == record


def test_damaged_arguments_are_left_to_stop_the_run():
    write_side_files("Task-v0", normalize=True)
    Path("Task-v0/args.yml").write_text("env: [")
    run = read_zoo_run(Path("Task-v0.zip"))
    assert (run.normalizes, run.environment.unreadable) == (True, ("args.yml",))


def test_side_files_go_only_with_their_own_models():
    own = ["run/Task-v0.zip", "run/best_model.zip", "run/rl_model_50_steps.zip"]
    own += ["hub/ppo-Task-v0.zip", "renamed/mine.zip"]
    others = ["run/stray.zip", "run/Other-v0.zip", "hub/dqn-Task-v0.zip", "hub/a.zip", "top.zip"]
    touch(*own, *others)
    for folder in ("run/Task-v0", "hub", "renamed/Task-v0"):
        write_side_files(folder, "Task-v0")
    assert [read_zoo_run(Path(name)).environment.id for name in own] == ["Task-v0"] * 5
    assert [read_zoo_run(Path(name)) for name in others] == [None] * 5
    Path("config.yml").write_text("theme: dark")
    assert read_zoo_run(Path("top.zip")) is None


FOLDERS = {
    "sb3": (
        "checkpoints/rl_model_900_steps.zip checkpoints/rl_model_10000_steps.zip final.zip",
        "best_model/best_model.zip checkpoints/rl_model_replay_buffer_900_steps.pkl",
    ),
    "rsl_rl": ("model_0.pt model_50.pt model_100.pt", "exported/policy.pt params/agent.yaml"),
    "rl_games": ("nn/last_Ant_ep_9_rew_800.5.pth nn/last_Ant_ep_10_rew__-7.1_.pth", "nn/Ant.pth"),
    "older rl_games": ("last_Ant_ep_9_rew_8.5.pth last_Antep10rew[7.1].pth", "Ant.pth"),
    "skrl": (
        "checkpoints/agent_80.pt checkpoints/agent_160.pt",
        "checkpoints/best_agent.pt checkpoints/optimizer_160.pt checkpoints/value_160.pt",
    ),
    "sample factory": (
        "checkpoint_p0/milestones/checkpoint_000000002_8192.pth "
        "checkpoint_p0/checkpoint_000000010_40960.pth",
        "checkpoint_p0/best_000000004_16384_reward_7.250.pth config.json",
    ),
    "cleanrl": ("runs/Hopper-v4__ppo__1__17/ppo.cleanrl_model", "videos/a.zip"),
    "tianshou": ("checkpoint_2.pth checkpoint_10.pth", "policy.pth train_buffer.pkl"),
    "ml-agents": (
        "Ball/Ball-999.onnx Ball/Ball-5000.onnx",
        "Ball.onnx Ball/Ball-999.pt Ball/checkpoint.pt",
    ),
    "thousands": ("agent_900k.pt agent_1M.pt", "obs_rms_1M.pt"),
}


@pytest.mark.parametrize("framework", FOLDERS)
def test_checkpoints_in_training_order(framework):
    ordered, others = (text.split() for text in FOLDERS[framework])
    touch(*(f"run/{name}" for name in ordered + others))
    assert [each.path for each in checkpoints_in("run")[0]] == [
        Path("run", name) for name in ordered
    ]


def test_a_final_model_has_the_steps_that_it_records():
    touch("rl_model_50_steps.zip", "rl_model_100_steps.zip")
    with zipfile.ZipFile("Task-v1.zip", "w") as archive:
        archive.writestr("data", '{"num_timesteps": 100}')
    found = [(path.name, step) for path, step in checkpoints_in(".")[0]]
    assert found[1:] == [("rl_model_100_steps.zip", 100), ("Task-v1.zip", 100)]


@pytest.mark.parametrize(
    "names",
    [
        ["first/model_1.pt", "second/model_2.pt"],
        ["first_10_steps.zip", "second_20_steps.zip"],
        ["first.zip", "second.zip"],
        ["first_second_seed_1.pt", "first_second_seed_2.pt"],
    ],
)
def test_several_runs_are_named(names):
    touch(*names)
    with pytest.raises(InputError, match=r"several runs: .*first.*second"):
        checkpoints_in(".")


def test_a_folder_without_checkpoints():
    touch("vecnormalize.pkl")
    with pytest.raises(InputError, match="holds no checkpoint"):
        checkpoints_in(".")
