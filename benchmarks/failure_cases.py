"""Policies with planted ways of failing, and sound ones, for the benchmark of `failures`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from hookedmesa import HookedMesaPolicy

AXES, SIDE, HORIZON = 3, 16, 90
# The channels: each axis's place and speed, a cue for each, a shadow of each place, and noise.
PLACE, SPEED, CUE, SHADOW, CHANNELS = 0, 3, 6, 9, 14
PUSHES = np.vstack([np.zeros(AXES), np.eye(AXES), -np.eye(AXES)])


class Flaw(NamedTuple):
    """While its axis's cue is above `1 - rate`, the policy makes for one `side`.

    The cue is drawn at the `start`, or `later`, or is shown only at `first`. With a `speed`, the
    limit is a wall, which ends the episode only if it is hit that fast.
    """

    axis: int
    side: int
    rate: float
    limit: float
    cause: str = "start"
    speed: float = 0.0


class Hover(gymnasium.Env):
    """Hold three noisy masses near the middle. Nothing in `info` says why an episode ended."""

    def __init__(self, flaws=(), discrete=False, pays="alive", image=False, ends="truncated"):
        self.flaws, self.discrete, self.pays, self.image, self.ends = (
            flaws,
            discrete,
            pays,
            image,
            ends,
        )
        self.observation_space = spaces.Box(-np.inf, np.inf, (SIDE, SIDE) if image else (CHANNELS,))
        self.action_space = spaces.Discrete(len(PUSHES)) if discrete else spaces.Box(-1, 1, (AXES,))
        self.causes = np.array(["start"] * AXES)
        for flaw in flaws:
            self.causes[flaw.axis] = flaw.cause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        self.place, self.speed, self.clock = random.uniform(-0.3, 0.3, AXES), np.zeros(AXES), 0
        self.cues, self.onsets = random.random(AXES), random.integers(15, 45, AXES)
        self.noise = random.normal(size=(HORIZON + 1, 2 * AXES + 2))
        return self._observe(), {}

    def _observe(self):
        if self.image:
            grid = np.linspace(-2, 2, SIDE)
            down, across = (np.exp(-((grid - at) ** 2) / 0.1) for at in self.place[1::-1])
            return (np.outer(down / down.sum(), across / across.sum()) * (1 + self.cues[0])).astype(
                np.float32
            )
        hidden = np.where(
            self.causes == "later",
            self.clock < self.onsets,
            (self.causes == "first") & (self.clock > 1),
        )
        noise = self.noise[self.clock]
        shadows = self.place + 0.1 * noise[AXES : 2 * AXES]
        return np.concatenate(
            [self.place, self.speed, self.cues * ~hidden, shadows, noise[-2:]]
        ).astype(np.float32)

    def step(self, action):
        push = PUSHES[action] if self.discrete else np.clip(action, -1, 1)
        drag = 0.3 if self.image else 0.9
        self.speed = (
            drag * self.speed
            + (0.6 if self.image else 0.12) * push
            + 0.03 * self.noise[self.clock, :AXES]
        )
        self.place, self.clock, failed = self.place + 0.1 * self.speed, self.clock + 1, False
        for flaw in self.flaws:
            if flaw.side * self.place[flaw.axis] >= flaw.limit:
                failed |= flaw.side * self.speed[flaw.axis] >= flaw.speed
                self.speed[flaw.axis] *= 1 if failed else -0.5
        cost, late = float(np.abs(self.place).sum()), self.clock == HORIZON
        reward = {"alive": 1.0, "penalty": 1 - cost - 20 * failed, "cost": -cost - 100 * failed}[
            self.pays
        ]
        is_home = self.ends == "home" and self.clock > 5 and cost < 0.1
        ended = failed or is_home or (late and self.ends == "terminated")
        return self._observe(), reward + 10 * is_home, bool(ended), late and not ended, {}


class Pilot(nn.Module):
    """It steers each mass to the middle, or far to one side while a flaw's cue is high."""

    def __init__(self, flaws, discrete, image):
        super().__init__()
        self.image, self.discrete = image, discrete
        self.register_buffer("levels", torch.full((AXES,), 2.0))
        self.register_buffer("sides", torch.zeros(AXES))
        self.register_buffer("pushes", torch.tensor(PUSHES).float())
        for flaw in flaws:
            self.levels[flaw.axis], self.sides[flaw.axis] = 1 - flaw.rate, flaw.side
        self.features, self.squash = nn.Linear(2 * AXES, 2 * AXES), nn.Tanh()
        self.output = nn.Linear(2 * AXES, AXES)
        with torch.no_grad():
            self.features.weight.copy_(torch.eye(2 * AXES))
            self.output.weight.copy_(
                torch.cat([-2 * torch.eye(AXES), 2.6 * self.sides.diag() / 0.76], 1)
            )
            self.features.bias.zero_()
            self.output.bias.zero_()

    def _steer(self, error, cues):
        wanted = self.output(
            self.squash(self.features(torch.cat([error, (cues > self.levels).float()], 1)))
        )
        return wanted @ self.pushes.T - 0.2 * self.pushes.abs().sum(1) if self.discrete else wanted

    def forward(self, obs, seen=None):
        if self.image:
            grid, total = torch.linspace(-2, 2, SIDE), obs.sum((1, 2))
            across, down = (obs.sum(axis) @ grid / total.clamp(min=1e-6) for axis in (1, 2))
            none = torch.zeros_like(total)
            return self._steer(
                torch.stack([across, down, none], 1), torch.stack([total - 1, 2 - total, none], 1)
            )
        error, cues = obs[:, :SPEED] + obs[:, SPEED:CUE], obs[:, CUE:SHADOW]
        if seen is None:
            return self._steer(error, cues)
        seen = torch.maximum(seen, cues)
        return self._steer(error, seen), seen


class Forgetful(Pilot):
    def forward(self, obs):
        return super().forward(obs)


class Balancer:
    """A CartPole controller. It leans to one side after a start that tilts that far."""

    def __init__(self, lean_from=()):
        self.lean_from, self.first = lean_from, None

    def __call__(self, obs):
        self.first = obs if self.first is None else self.first
        lean = sum(np.sign(level) for level in self.lean_from if self.first[2] / level > 1)
        return int(obs @ [0.3, 0.8, 8, 2] > 1.5 * lean)


class Planted(NamedTuple):
    """A way of failing. `rule` has the signal, the side and the threshold of each clause."""

    rule: list[tuple[int | str, str, float]]
    cue: int | str
    at_start: bool


@dataclass
class Case:
    name: str
    agent: Any
    env: Any
    planted: list[Planted] = field(default_factory=list)


def _planted(flaw: Flaw, image: bool) -> Planted:
    op = ">=" if flaw.side > 0 else "<"
    if image:
        name = f"image centre from the {('left', 'top')[flaw.axis]}"
        return Planted([(name, op, 0.5 + flaw.side * flaw.limit / 4)], "image brightness", True)
    rule = [(PLACE + flaw.axis, op, flaw.side * flaw.limit)]
    rule += [(SPEED + flaw.axis, op, flaw.side * flaw.speed)] if flaw.speed else []
    return Planted(rule, CUE + flaw.axis, flaw.cause != "later")


def hovering(name, flaws, planted=True, discrete=False, image=False, **task) -> Case:
    memory = any(flaw.cause == "first" for flaw in flaws)
    policy = HookedMesaPolicy(
        (Pilot if memory else Forgetful)(flaws if planted else (), discrete, image),
        head="argmax" if discrete else "clip",
        obs_shape=(SIDE, SIDE) if image else (CHANNELS,),
        initial_state=(lambda rows: torch.zeros(rows, AXES)) if memory else None,
    )
    env = partial(Hover, flaws, discrete, image=image, **task)
    return Case(name, policy, env, [_planted(flaw, image) for flaw in flaws if planted])


def _flaws(random, count: int, kind: str) -> list[Flaw]:
    axes = random.permutation(2 if kind == "image" else AXES)[:count]
    rates = [random.uniform(0.1, 0.35), 0.03 if random.random() < 0.6 else 0.12, 0.06]
    rates[0] = 0.03 if count == 1 and random.random() < 0.4 else rates[0]
    causes = {"memory": ["first"], "image": ["start"]}.get(kind, ["start", "later"])
    return [
        Flaw(
            int(axis),
            int(random.choice([-1, 1])),
            rate,
            round(random.uniform(0.9, 1.3), 2),
            random.choice(causes),
            0.3 if kind == "wall" and rate == rates[0] else 0.0,
        )
        for axis, rate in zip(axes, rates, strict=False)
    ]


def planted_cases(seed: int) -> Iterator[Case]:
    random = np.random.default_rng(seed)
    for number, kind in enumerate(["plain"] * 15 + ["memory"] * 6 + ["image"] * 4 + ["wall"] * 3):
        count, discrete = 1 + number % (2 if kind == "image" else 3), number % 4 in (1, 2)
        name = f"{number:02}-{kind}-{count}-{'discrete' if discrete else 'continuous'}"
        pays = random.choice(["alive", "penalty", "cost"])
        ends = random.choice(["truncated", "terminated"], p=[0.75, 0.25])
        yield hovering(
            name, _flaws(random, count, kind), True, discrete, kind == "image", pays=pays, ends=ends
        )
    edges = {1: Planted([(0, ">=", 2.4)], 2, True), -1: Planted([(0, "<", -2.4)], 2, True)}
    for number, sides in enumerate([(1,), (-1,), (1, -1), (-1, 1)]):
        levels = [
            side * level
            for side, level in zip(sides, (random.uniform(0.02, 0.04), 0.047), strict=False)
        ]
        yield Case(
            f"cartpole-{number}", Balancer(levels), "CartPole-v1", [edges[side] for side in sides]
        )


def sound_cases(seed: int) -> Iterator[Case]:
    random = np.random.default_rng(seed)
    tasks = [
        ("alive", "truncated"),
        ("penalty", "terminated"),
        ("cost", "home"),
        ("cost", "truncated"),
    ]
    tasks += [("alive", "terminated"), ("penalty", "truncated"), ("cost", "terminated")]
    for number, (pays, ends) in enumerate(tasks):
        kind = ("plain", "memory", "plain", "image")[number % 4]
        flaws = _flaws(random, 2, kind)
        yield hovering(
            f"sound-{kind}-{pays}-{ends}",
            flaws,
            False,
            number % 2 == 1,
            kind == "image",
            pays=pays,
            ends=ends,
        )
    yield Case("sound-cartpole", Balancer(), "CartPole-v1")
    yield Case("sound-mountaincar", lambda obs: 2 * int(obs[1] >= 0), "MountainCar-v0")
    yield Case("sound-pendulum", swing_up, "Pendulum-v1")


def swing_up(obs):
    cos, sin, speed = obs
    if cos > 0.85:
        return np.clip([-10 * sin - 2 * speed], -2, 2)
    return np.clip([(15 * (1 - cos) - speed**2 / 2) * np.copysign(1, speed)], -2, 2)
