"""A small sound file of every kind that hookedmesa parses."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from hookedmesa import HookedMesaPolicy, save_policy
from tests.formats import exports
from tests.formats.checkpoints import keyed, write_yaml
from tests.formats.exports import export, mlp, seeded

_ZOO_CONFIG = """!!python/object/apply:collections.OrderedDict
- - - frame_stack
    - 1
  - - normalize
    - dict(norm_obs=True)
  - - env_wrapper
    - - gymnasium.wrappers.TimeLimit: {max_episode_steps: 100}
"""


@dataclass(frozen=True)
class Target:
    """`file` is damaged, and `policy` is then loaded with `options`."""

    file: str
    policy: str
    options: dict[str, str] = field(default_factory=dict)


def _graphs() -> Iterator[Target]:
    vector, image = torch.zeros(1, 6), torch.zeros(1, 3, 8, 8)
    for kind, example, exporters in (
        (exports.Branched, vector, ("script", "onnx 11", "pt2")),
        (exports.History, vector, ("frozen", "onnx 20")),
        (exports.Pixels, image, ("trace", "onnx 20", "pt2")),
        (exports.Buffered, vector, ("script",)),
    ):
        for exporter in exporters:
            name = f"{kind.__name__}.{exporter.replace(' ', '')}"
            export(exporter, seeded(kind), example).rename(name)
            yield Target(name, name)
        # Our own format stores these as lists of operations.
        save_policy(
            HookedMesaPolicy.from_pretrained(name), stored := f"{kind.__name__}.safetensors"
        )
        yield Target(stored, stored)


def _checkpoints() -> Iterator[Target]:
    net, plain = seeded(mlp, nn.Tanh()), {"activation": "tanh", "head": "identity"}
    torch.save(net.state_dict(), "weights.pt")
    torch.save(net.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(net.state_dict(), "weights.safetensors")
    yield from (
        Target(name, name, plain) for name in ("weights.pt", "legacy.pt", "weights.safetensors")
    )

    save_policy(HookedMesaPolicy(net, torch.ones(6), torch.ones(6)), "own.safetensors")
    yield Target("own.safetensors", "own.safetensors")

    statistics = {"mean": [1.0] * 6, "var": [2.0] * 6, "clip": 5}
    # Beside the other policies, these would stop their loads.
    Path("apart").mkdir()
    np.savez("apart/statistics.npz", **statistics)
    Path("apart/statistics.json").write_text(json.dumps(statistics))
    for name in ("apart/statistics.npz", "apart/statistics.json"):
        yield Target(name, "weights.pt", plain | {"normalizer": name})

    layers = [{"weight": each.weight.tolist(), "bias": each.bias.tolist()} for each in net[::2]]
    mesa = {"format": "mesa-policy-json-v1", "activation": "tanh", "action_scale": 1, "depth": 1}
    moments = {"obs_mean": [0] * 6, "obs_std": [1] * 6}
    Path("mesa.json").write_text(json.dumps(mesa | {"layers": layers, "normalization": moments}))
    yield Target("mesa.json", "mesa.json")

    write_yaml("rsl/params/agent.yaml", {"policy": {"activation": "tanh"}, "clip_actions": 3})
    torch.save({"model_state_dict": keyed({"actor": net, "std": torch.ones(2)})}, "rsl/model_1.pt")
    yield from (
        Target(f"rsl/{name}", "rsl/model_1.pt") for name in ("model_1.pt", "params/agent.yaml")
    )

    network = {"mlp": {"activation": "tanh", "units": [8]}}
    write_yaml("games/params/agent.yaml", {"params": {"network": network}})
    parts = {"actor_mlp": net[:2], "mu": net[2], "value": nn.Linear(8, 1), "sigma": torch.zeros(2)}
    Path("games/nn").mkdir()
    saved = {"model": keyed({"a2c_network": parts}), "last_mean_rewards": np.float32(1)}
    torch.save(saved, "games/nn/Task.pth")
    for name in ("nn/Task.pth", "params/agent.yaml"):
        yield Target(f"games/{name}", "games/nn/Task.pth")


def _zoo() -> Iterator[Target]:
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", env, n_steps=8, batch_size=8, seed=0, policy_kwargs={"net_arch": [4]})
    Path("zoo/Pendulum-v1").mkdir(parents=True)
    model.learn(8).save("zoo/Pendulum-v1.zip")
    env.save("zoo/Pendulum-v1/vecnormalize.pkl")
    Path("zoo/Pendulum-v1/config.yml").write_text(_ZOO_CONFIG)
    write_yaml("zoo/Pendulum-v1/args.yml", {"env": "Pendulum-v1", "env_kwargs": {"g": 9}})
    for ending in (".zip", "/vecnormalize.pkl", "/config.yml", "/args.yml"):
        yield Target(f"zoo/Pendulum-v1{ending}", "zoo/Pendulum-v1.zip")


def write_targets() -> list[Target]:
    """Into the current folder."""
    return [*_graphs(), *_checkpoints(), *_zoo()]
