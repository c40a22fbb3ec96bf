"""Tiny Stable-Baselines3 models, and what the framework itself makes of an observation."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from hookedmesa import HookedMesaPolicy

VECTOR = spaces.Box(-9, 9, (5,))
BOUNDED = spaces.Box(np.float32([-0.123456789, 1]), np.float32([0.5, 4]))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
load = HookedMesaPolicy.from_pretrained


class Anything(gymnasium.Env):
    """Each observation is drawn afresh."""

    def __init__(self, observations=VECTOR, actions=BOUNDED):
        self.observation_space, self.action_space = observations, actions

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def model_of(algorithm, env, policy="MlpPolicy", seed=0, use_sde=False, **policy_kwargs):
    name, settings = algorithm.__name__, {"use_sde": True} if use_sde else {}
    if "PPO" in name:
        settings |= {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    elif name == "ARS":
        settings |= {"zero_policy": False}
    elif name not in ("A2C", "TRPO"):
        settings |= {"buffer_size": 200, "learning_starts": 10_000}
    if policy != "LinearPolicy":
        policy_kwargs = {"net_arch": [8, 8], **policy_kwargs}
    model = algorithm(policy, env, seed=seed, device="cpu", policy_kwargs=policy_kwargs, **settings)
    # Fresh weights are so small that every head would act alike.
    for key, tensor in model.policy.state_dict().items():
        if key.endswith("ra_var"):
            tensor.uniform_(0.01, 2)
        elif tensor.is_floating_point():
            tensor.normal_(0, 1 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.5)
    return model


def samples(space, rows=12):
    space.seed(0)
    drawn = [space.sample() for _ in range(rows)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([each[key] for each in drawn]) for key in space}
    return np.array(drawn)


def predict(model, obs):
    return model.predict(obs, deterministic=True)[0]


def assert_close(found, expected):
    found, expected = (torch.as_tensor(each).detach().numpy() for each in (found, expected))
    np.testing.assert_allclose(found, expected.reshape(found.shape), rtol=1e-4, atol=1e-4)


def zipped_and_live(model, **options):
    model.save("model.zip")
    return load("model.zip", **options), load(model)
