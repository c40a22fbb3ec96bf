"""Untrained stand-ins for the files that the manual supposes a reader to have."""

import importlib
from pathlib import Path

import ale_py
import gymnasium
import torch
from minigrid.wrappers import FlatObsWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

gymnasium.register_envs(ale_py)


def _ppo(kind, env, path):
    PPO(kind, env, n_steps=64, seed=0, device="cpu").save(path)


MAKERS = {
    "cartpole.zip": lambda path: _ppo("MlpPolicy", "CartPole-v1", path),
    "pong.zip": lambda path: _ppo(
        "CnnPolicy", VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4), path
    ),
    "maze.zip": lambda path: _ppo(
        "MlpPolicy", FlatObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0")), path
    ),
    "actor.pth": lambda path: torch.save(
        importlib.import_module("my_agent").Actor().state_dict(), path
    ),
}


def make_those_named(words):
    for name in MAKERS.keys() & set(words):
        if not Path(name).exists():
            MAKERS[name](name)
