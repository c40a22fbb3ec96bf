"""A small sound file of every kind that hookedmesa parses."""

import base64
import json
import pickle
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgpack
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


def _packed(array: np.ndarray) -> msgpack.ExtType:
    return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))


def _sbx_policy(actor: object, critic: object) -> bytes:
    """The pickle of SBX's PPO policy, from empty classes under SBX's names."""
    name = "sbx.ppo.policies"
    kinds = {kind: type(kind, (), {"__module__": name}) for kind in ("Actor", "PPOPolicy", "State")}
    tanh = type("tanh", (), {"__module__": "jax.numpy"})

    def made(kind: str, **fields: object) -> object:
        vars(instance := kinds[kind]()).update(fields)
        return instance

    states = {"actor_state": made("State", params=actor), "vf_state": made("State", params=critic)}
    policy = made("PPOPolicy", actor=made("Actor", activation_fn=tanh), **states)
    modules = dict.fromkeys(("sbx", name, "jax", "jax.numpy"), SimpleNamespace(**kinds, tanh=tanh))
    with mock.patch.dict(sys.modules, modules):
        return pickle.dumps(policy)


def _jax() -> Iterator[Target]:
    """Laid out as Flax, Brax and SBX write them, which need not be installed."""
    random = np.random.default_rng(0)

    def dense(prefix: str, *widths: int) -> dict[str, object]:
        kernels = (random.normal(size=size).astype(np.float32) for size in pairwise(widths))
        layers = ({"kernel": kernel, "bias": kernel[0] / 2} for kernel in kernels)
        return {"params": {f"{prefix}_{number}": each for number, each in enumerate(layers)}}

    plain = {"activation": "tanh", "head": "identity"}
    Path("flax.msgpack").write_bytes(msgpack.packb(dense("Dense", 6, 8, 2), default=_packed))
    Path("flax.pkl").write_bytes(pickle.dumps(dense("Dense", 6, 8, 2)))
    yield from (Target(name, name, plain) for name in ("flax.msgpack", "flax.pkl"))

    Path("brax").mkdir()
    statistics = dict.fromkeys(("mean", "std", "summed_variance"), np.ones(6, np.float32))
    saved = statistics, dense("hidden", 6, 8, 4), dense("hidden", 6, 8, 1)
    Path("brax/params").write_bytes(pickle.dumps(saved))
    yield Target("brax/params", "brax/params", {"activation": "swish", "normalizer": "own"})

    actor = dense("Dense", 3, 4, 1)
    actor["params"] |= {"log_std": np.zeros(1, np.float32)}  # type: ignore[operator]
    policy = base64.b64encode(_sbx_policy(actor, dense("Dense", 3, 4, 1))).decode()
    with zipfile.ZipFile("zoo/Pendulum-v1.zip") as ppo, zipfile.ZipFile("sbx.zip", "w") as sbx:
        entry = {"policy": {":type:": "sbx", ":serialized:": policy}}
        sbx.writestr("data", json.dumps(json.loads(ppo.read("data")) | entry))
        sbx.writestr("_stable_baselines3_version", ppo.read("_stable_baselines3_version"))
    yield Target("sbx.zip", "sbx.zip", {"normalizer": "none"})


def write_targets() -> list[Target]:
    """Into the current folder."""
    return [*_graphs(), *_checkpoints(), *_zoo(), *_jax()]
