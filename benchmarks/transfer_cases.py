"""Second environments with planted mistakes, and harmless differences, on six tasks."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import gymnasium
import mujoco
import numpy as np


@dataclass(frozen=True)
class Task:
    """`agent` is a file in the public agents' folder, or a controller. Mistakes are planted in
    the first so many `channels`, and `dynamics` has what is multiplied to change those."""

    env: str
    agent: object
    max_steps: int
    channels: int
    actions: int
    dynamics: dict
    kwargs: dict = field(default_factory=dict)


def balance(obs):
    return int(obs @ [0.05, 0.3, 3.0, 0.6] > 0)


TASKS = {
    "CartPole": Task("CartPole-v1", balance, 200, 4, 2, {"length": 6.0}),
    "Pendulum": Task("Pendulum-v1", "Pendulum-v1/sac/Pendulum-v1.zip", 200, 3, 1, {"g": 1.6}),
    "LunarLander": Task(
        "LunarLander-v3", "LunarLander-v2/ppo/LunarLander-v2.zip", 400, 6, 4, {"gravity": 0.3}
    ),
    "Hopper": Task("Hopper-v4", "Hopper-v3/trpo/Hopper-v3.zip", 300, 11, 3, {"torso": 2.0}),
    "Walker2d": Task("Walker2d-v4", "Walker2d-v3/trpo/Walker2d-v3.zip", 300, 17, 6, {"torso": 3.0}),
    "Ant": Task("Ant-v3", "Ant-v3/trpo/Ant-v3.zip", 100, 27, 8, {"torso": 8.0}),
}
OF_CHANNELS = ("swap", "flip", "scale", "shift", "block")
OF_ACTIONS = ("action-swap", "action-flip", "action-scale", "action-shift", "action-block")
OTHERS = ("action-delay", "observation-delay", "rate", "dynamics", "reward")
HARMLESS = ("reward", "nudge", "starts", "slight")
KINDS = dict.fromkeys(OF_CHANNELS, "observation") | dict.fromkeys(OF_ACTIONS, "actuation")
KINDS |= dict.fromkeys(OTHERS[:3], "delay") | {"dynamics": "dynamics", "reward": "reward"}


def allowed(task: Task, name: str) -> bool:
    is_discrete = task.env.startswith(("CartPole", "LunarLander"))
    if name in ("action-flip", "action-scale", "action-shift"):
        return not is_discrete
    return task.actions > {"action-swap": 1, "action-block": 2}.get(name, 0)


def drawn(name: str, task: Task, random: np.random.Generator, taken=()) -> dict:
    """A mistake, with the channels or actions that it is in and its size."""
    count = task.actions if name.startswith("action") else task.channels
    free = [n for n in range(count) if name.startswith("action") or n not in taken]
    where, way = (
        sorted(random.permutation(free)[: 1 + name.endswith("swap")].tolist()),
        name.split("-")[-1],
    )
    size = {
        "scale": random.choice(
            [0.25, 0.5, 3.0, 57.29578, random.uniform(0.2, 0.5), random.uniform(2, 5)]
        ),
        "shift": random.choice([-1, 1]) * random.uniform(0.3, 0.8),
        "delay": random.integers(1, 5),
        "rate": random.integers(2, 4),
        "reward": random.choice([0.1, 0.5]),
    }.get(way, 0)
    if way == "block":
        length = int(random.integers(min(3, count), count + 1))
        first = int(random.integers(count - length + 1))
        where, size = list(range(first, first + length)), random.integers(1, length)
    if name == "action-scale":
        where, size = list(range(count)), random.choice([0.25, 0.5, 2.0, random.uniform(0.3, 0.6)])
    is_placed = KINDS.get(name) in ("observation", "actuation") or name == "nudge"
    return {"name": name, "where": where if is_placed else [], "size": round(float(size), 5)}


def _remapped(values: np.ndarray, mistake: dict) -> np.ndarray:
    values, where, size = values.astype(float), mistake["where"], mistake["size"]
    way = mistake["name"].split("-")[-1]
    if way in ("swap", "block"):
        values[where] = np.roll(values[where], int(size) or 1)
    gain = {"flip": -1, "scale": size, "nudge": 1.002}.get(way, 1)
    values[where] = values[where] * gain + (size if way == "shift" else 0)
    return values


class Planted(gymnasium.Wrapper):
    def __init__(self, env, task: str, mistakes: list[dict], unlike_starts: bool):
        super().__init__(env)
        self.mistakes, self.shift = mistakes, 987_654 * unlike_starts
        self.sizes = {each["name"]: each["size"] for each in mistakes}
        inner, [(name, factor)] = env.unwrapped, TASKS[task].dynamics.items()
        factor = factor if "dynamics" in self.sizes else 1.002 if "slight" in self.sizes else 1
        if name != "torso":
            setattr(inner, name, getattr(inner, name) * factor)
        elif factor != 1:
            inner.model.body_mass[1] *= factor
            mujoco.mj_setConst(inner.model, mujoco.MjData(inner.model))
        self.options = None
        if "starts" in self.sizes and name == "torso":
            inner._reset_noise_scale *= 0.5
        elif "starts" in self.sizes:
            self.options = {"low": -0.02, "high": 0.02, "y_init": 0.5}

    def _seen(self, obs):
        for mistake in self.mistakes:
            if mistake["name"] in (*OF_CHANNELS, "nudge"):
                obs = _remapped(obs, mistake).astype(obs.dtype)
        self.seen.append(obs)
        return self.seen[0]

    def reset(self, *, seed=None, options=None):
        obs, info = self.env.reset(seed=seed + self.shift, options=self.options)
        self.seen = deque(maxlen=1 + int(self.sizes.get("observation-delay", 0)))
        self.sent = deque([0 * self.action_space.sample()] * int(self.sizes.get("action-delay", 0)))
        return self._seen(obs), info

    def step(self, action):
        self.sent.append(action)
        action, total = self.sent.popleft(), 0.0
        for mistake in (each for each in self.mistakes if each["name"] in OF_ACTIONS):
            if isinstance(self.action_space, gymnasium.spaces.Discrete):
                action = int(_remapped(np.arange(self.action_space.n), mistake)[action])
            else:
                action = _remapped(action, mistake)
        for _ in range(int(self.sizes.get("rate", 1))):
            obs, reward, ended, late, info = self.env.step(action)
            total += reward * self.sizes.get("reward", 1)
            if ended or late:
                break
        return self._seen(obs), total, ended, late, info


def wrapper(task: str, mistakes: list[dict], unlike_starts: bool):
    return partial(Planted, task=task, mistakes=mistakes, unlike_starts=unlike_starts)
