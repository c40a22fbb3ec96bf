"""Agents laid out as the RL Zoo lays them out, and their true returns."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

SEEDS = [10000, 10001]


def write_side_files(folder, env=None, args=None, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = {"config.yml": {"policy": "MlpPolicy", **config}}
    if env is not None:
        files["args.yml"] = {"algo": "ppo", "env": env, "env_kwargs": None, **(args or {})}
    for name, settings in files.items():
        Path(folder, name).write_text(yaml.dump(OrderedDict(sorted(settings.items()))))


def vectorised(make, frames=1):
    env = DummyVecEnv([make])
    return VecFrameStack(env, frames) if frames > 1 else env


def lively_model(env, policy="MlpPolicy", seed=0, **policy_kwargs):
    """Untrained, with actions that depend strongly on every input."""
    kwargs = {"net_arch": [8], "ortho_init": False} | policy_kwargs
    model = PPO(policy, env, n_steps=8, batch_size=8, policy_kwargs=kwargs, seed=seed, device="cpu")
    with torch.no_grad():
        model.policy.action_net.weight *= 3
    return model


def true_returns(model, env, cap=None):
    """As Stable-Baselines3 itself plays them."""
    returns = []
    for seed in SEEDS:
        env.seed(seed)
        obs, rewards, done = env.reset(), [], False
        while not done and len(rewards) != cap:
            obs, [reward], [done], _ = env.step(model.predict(obs, deterministic=True)[0])
            rewards.append(float(reward))
        returns.append(np.sum(rewards))
    return returns


def zoo_agent(run, make, env="Pendulum-v1", seed=0, **config):
    """The zip, and its returns over the first 30 steps."""
    vector = vectorised(make, config.get("frame_stack", 1))
    model = lively_model(vector, seed=seed)
    name = env.replace("/", "-").replace(":", "-")
    write_side_files(Path(run, name), env, **config)
    model.save(Path(run, f"{name}.zip"))
    return Path(run, f"{name}.zip"), true_returns(model, vector, 30)
