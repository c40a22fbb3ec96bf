"""An environment in which each episode has its own changes, so that all sizes share batches.

Delay, noise, bias and gain act between the agent and any batch. Mass, friction, damping, motors and
pushes act on a MuJoCo model, for the length of one episode.
"""

import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, SupportsFloat

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Batch, Environment, Stepped
from hookedmesa.envs.simulators import Env
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.envs.wrappers.baselines import stacking_axis
from hookedmesa.episodes.simulating import _Through, start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, leaves, take, with_leaves

Values = Shaped[Tensor, "row ..."]
Sizes = Float[Tensor, "row _value"]
ACTION_DELAY, ACTION_NOISE, ACTION_GAIN = "action-delay", "action-noise", "action-gain"
SENSOR_DELAY, SENSOR_NOISE, SENSOR_BIAS = (f"observation-{n}" for n in ("delay", "noise", "bias"))
# Its size is the steps for which each action is held.
ACTION_HOLD = "action-hold"
OF_ACTIONS = (ACTION_DELAY, ACTION_NOISE, ACTION_GAIN, ACTION_HOLD)
OF_SENSORS = (SENSOR_DELAY, SENSOR_NOISE, SENSOR_BIAS)
_ACTION_STREAM, _CHOICE_STREAM, _SENSOR_STREAM = 101, 102, 103
_SEED_BITS = 32
SECONDS_BETWEEN_PUSHES = 2.0
# Each holds what the model had before the changes of its last episode.
_SAVED = "_before_hookedmesa"
_CHANGED = "body_mass body_inertia geom_friction pair_friction dof_damping actuator_gear"
_CHANGED += " actuator_gainprm actuator_biasprm actuator_forcerange"
_FREE_JOINT, _AFFINE_BIAS, _PUSH_STREAM = 0, 1, 7


class Setting(NamedTuple):
    """One change at one size.

    Attributes:
        parts: The channels, actions, bodies or joints that it acts on. By default, all.
        is_argument: Whether `name` is an argument of the environment.
    """

    name: str
    size: float
    parts: tuple[int, ...] | None = None
    is_argument: bool = False


Condition = tuple[Setting, ...]
# From the number that a sweep takes for an episode's seed, to its true seed and its changes.
Chooser = Callable[[int], tuple[int, Condition]]


class Conditions:
    """A `Chooser` that reads a condition's number from above a seed's own 32 bits.

    `Step.uniform` ignores those, so agents draw the same numbers under every condition.
    """

    def __init__(self) -> None:
        self._listed: list[Condition] = [()]

    def seeds(self, condition: Condition, seeds: Sequence[int]) -> list[int]:
        if condition not in self._listed:
            self._listed.append(condition)
        number = self._listed.index(condition)
        return [number << _SEED_BITS | seed for seed in seeds]

    def __call__(self, code: int) -> tuple[int, Condition]:
        return code % 2**_SEED_BITS, self._listed[code >> _SEED_BITS]


def _delayed(past: deque[Values], now: Values, delays: Sizes, idle: Values | None = None) -> Values:
    """`now` joins `past`, which has the newest first. Before that came `idle`, or the oldest."""
    past.appendleft(now.clone())
    for steps in delays.unique().long().tolist():
        late = past[min(steps, len(past) - 1)] if idle is None or steps < len(past) else idle
        now = late.where(delays == steps, now)
    return now


def _clipped(value: Values, unchanged: Values, space: spaces.Box) -> Values:
    """To the space's bounds, unless the unchanged value lies beyond them already."""
    low, high = (torch.tensor(bound.flatten()).to(value) for bound in (space.low, space.high))
    return value.clamp(low.minimum(unchanged), high.maximum(unchanged))


class _ChangedBatch(_Through):
    """Delay, noise, bias and gain, between an agent and any batch."""

    def __init__(
        self, inner: Batch, env: Environment, seeds: list[int], conditions: Sequence[Condition]
    ) -> None:
        super().__init__(inner)
        self._space, self._number = env.action_space, 0
        self._sensed = list(array_spaces(env.observation_space).values())
        true = leaves(obs := inner.observe())
        self._seeds = torch.tensor(seeds, device=true[0].device)
        # For each change, its size on each value of each row, by array. A gain is kept less 1.
        self._sizes: dict[str, Sequence[Sizes]] = {}
        for name in {each.name for condition in conditions for each in condition}:
            widths = [math.prod(self._space.shape or ())]
            widths = [part[0].numel() for part in true] if name in OF_SENSORS else widths
            sizes = self._seeds.new_zeros(len(seeds), sum(widths)).double()
            for row, condition in enumerate(conditions):
                for _, size, parts, _ in (each for each in condition if each.name == name):
                    chosen = slice(None) if parts is None else list(parts)
                    sizes[row, chosen] = size - (name == ACTION_GAIN)
            self._sizes[name] = sizes.split(widths, 1)
        self._past = {
            name: [deque[Values](maxlen=int(own.max()) + 1) for own in self._sizes[name]]
            for name in self._sizes.keys() & {ACTION_DELAY, SENSOR_DELAY, ACTION_HOLD}
        }
        self._frames = env.factory.frame_stack if isinstance(env, GymEnvironment) else 1
        self._added: dict[tuple[str, int], Sizes] = {}
        self._seen = self._sense(obs, self._seeds < 0)

    def _given(self, what: str, value: Any) -> Any:
        return value

    def infos(self) -> Any:
        return self._inner.infos()

    def _uniform(self, like: Values, stream: int) -> Sizes:
        seeds = self._seeds
        step = Step(self._number, seeds, seeds, seeds, seeds > 0, seeds, seeds)
        return step.uniform(like.shape[1], stream)

    def _stacked(self, name: str, n: int, fresh: Sizes) -> Sizes:
        """A frame keeps what was added to it as it ages in a stack, and padding gets nothing."""
        if self._frames == 1:
            return fresh
        space: Any = self._sensed[n]
        axis = stacking_axis(space) % len(space.shape) + 1
        both = self._added.get((name, n), 0 * fresh), fresh
        old, new = (each.reshape(-1, *space.shape).chunk(self._frames, axis) for each in both)
        self._added[name, n] = torch.cat([*old[1:], new[-1]], axis).flatten(1)
        return self._added[name, n]

    def _sense(self, obs: Rows, ended: Bool[Tensor, " row"]) -> Rows:
        sizes, seen = self._sizes, []
        if sizes.keys().isdisjoint(OF_SENSORS):
            return obs
        for n, (part, space) in enumerate(zip(leaves(obs), self._sensed, strict=True)):
            value = late = true = part.reshape(len(part), -1)
            if SENSOR_DELAY in sizes:
                value = late = _delayed(self._past[SENSOR_DELAY][n], true, sizes[SENSOR_DELAY][n])
            if isinstance(space, spaces.Box) and sizes.keys() & {SENSOR_BIAS, SENSOR_NOISE}:
                if SENSOR_BIAS in sizes:
                    bias = sizes[SENSOR_BIAS][n]
                    value = value + bias * self._stacked(SENSOR_BIAS, n, torch.ones_like(bias))
                if SENSOR_NOISE in sizes:
                    draws = torch.special.ndtri(self._uniform(true, _SENSOR_STREAM + n))
                    value = value + sizes[SENSOR_NOISE][n] * self._stacked(SENSOR_NOISE, n, draws)
                if space.dtype.kind != "f":
                    value = _clipped(value.round(), late, space)
            # No agent acts after the end, and a report of that end must not be of the noise.
            seen.append(true.where(ended[:, None], value.to(true.dtype)).reshape(part.shape))
        return with_leaves(obs, seen)  # type: ignore[no-any-return]

    def _sent(self, action: Values) -> Values:
        space, flat, idle = self._space, action.reshape(len(action), -1), None
        sizes = {name: own[0] for name, own in self._sizes.items()}
        if ACTION_HOLD in sizes:
            ages = self._number % sizes[ACTION_HOLD].clamp(min=1)
            flat = _delayed(self._past[ACTION_HOLD][0], flat, ages)
        if ACTION_DELAY in sizes:
            if isinstance(space, spaces.Box):
                idle = flat.new_tensor(np.clip(0, space.low, space.high).flatten()).expand_as(flat)
            flat = _delayed(self._past[ACTION_DELAY][0], flat, sizes[ACTION_DELAY], idle)
        if isinstance(space, spaces.Box) and sizes.keys() & {ACTION_GAIN, ACTION_NOISE}:
            value = flat.double() * (1 + sizes.get(ACTION_GAIN, 0))
            if ACTION_NOISE in sizes:
                draws = self._uniform(flat, _ACTION_STREAM)
                value = value + sizes[ACTION_NOISE] * torch.special.ndtri(draws)
            flat = _clipped(value, flat, space).to(flat.dtype)
        elif ACTION_NOISE in sizes:
            # With the noise as its chance, each choice is replaced by any at all.
            counts = flat.new_tensor(category_counts(space) or [2])
            start = flat.new_tensor(np.ravel(getattr(space, "start", 0)))
            drawn = (self._uniform(flat, _CHOICE_STREAM) * counts).floor().to(flat.dtype) + start
            flat = drawn.where(self._uniform(flat, _ACTION_STREAM) < sizes[ACTION_NOISE], flat)
        return flat.reshape(action.shape)

    def observe(self) -> Rows:
        return self._seen

    def step(self, action: Values) -> Stepped:
        reward, ended = self._inner.step(self._sent(action.to(self._seeds.device)))
        self._number += 1
        self._seen = self._sense(self._inner.observe(), ended.to(self._seeds.device))
        return reward, ended

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._inner.keep(rows)
        own = rows.to(self._seeds.device)
        self._seeds, self._sizes, self._seen = take((self._seeds, self._sizes, self._seen), own)
        self._added = take(self._added, own)
        for pasts in self._past.values():
            pasts[:] = [deque((each[own] for each in past), past.maxlen) for past in pasts]


def _model_of(env: Env) -> Any:
    mujoco, task = sys.modules.get("mujoco"), env.unwrapped
    model, data = getattr(task, "model", None), getattr(task, "data", None)
    is_mujoco = mujoco and isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData)
    return model if is_mujoco else None


def mujoco_model(env: Environment) -> Any:
    """Its MuJoCo model, or why it has none that can be changed."""
    if isinstance(env, GymEnvironment):
        with env.factory() as first, env.factory() as second:
            if (model := _model_of(first)) is not None:
                is_own = model is not _model_of(second)
                return model if is_own else "all instances of the environment share one model"
    return "it needs a MuJoCo model"


def model_parts(model: Any) -> dict[str, dict[int, str]]:
    """For each change, the names of what it can act on, by their numbers in the model."""
    bodies = {n: model.body(n).name or f"body {n}" for n in range(1, model.nbody)} | {0: "ground"}
    joints = {n: model.joint(n).name or f"joint {n}" for n in range(model.njnt)}
    driven = [
        joints[model.actuator_trnid[n, 0]] if model.actuator_trntype[n] == 0 else f"motor {n}"
        for n in range(model.nu)
    ]
    moving = [n for n in range(1, model.nbody) if model.body_dofnum[n]]
    return {
        "mass": {n: name for n, name in bodies.items() if model.body_mass[n] > 0},
        "friction": {n: name for n, name in bodies.items() if model.body_geomnum[n]},
        "damping": {n: joints[n] for n in joints if model.dof_damping[model.dof_jntid == n].any()},
        "motor": {n: model.actuator(n).name or name for n, name in enumerate(driven)},
        "push": {n: bodies[n] for n in moving[:1]},
    }


def _scale(model: Any, setting: Setting) -> None:
    name, factor = setting.name, setting.size
    parts = list(model_parts(model)[name] if setting.parts is None else setting.parts)
    if name == "mass":
        model.body_mass[parts] *= factor
        model.body_inertia[parts] *= factor
    elif name == "friction":
        geoms = np.isin(model.geom_bodyid, parts)
        model.geom_friction[geoms] *= factor
        model.pair_friction[geoms[model.pair_geom1] | geoms[model.pair_geom2]] *= factor
    elif name == "damping":
        model.dof_damping[np.isin(model.dof_jntid, parts)] *= factor
    else:
        # A servo's gear would move its target too, so its gains are scaled instead.
        chosen = np.isin(np.arange(model.nu), parts)
        servos = chosen & (model.actuator_biastype == _AFFINE_BIAS)
        model.actuator_gear[chosen & ~servos] *= factor
        for values in (model.actuator_gainprm, model.actuator_biasprm, model.actuator_forcerange):
            values[servos] *= factor


class _Physics(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It changes the model after each reset, since a task's own reset may set the same values."""

    def __init__(self, env: Env, settings: Sequence[Setting]) -> None:
        super().__init__(env)
        self._task: Any = env.unwrapped
        self._scaled = [each for each in settings if each.name != "push"]
        self._push = next((each.size for each in settings if each.name == "push"), 0.0)

    def _derive(self) -> None:
        """What MuJoCo works out from the masses when it compiles a model."""
        mujoco = sys.modules["mujoco"]
        mujoco.mj_setConst(self._task.model, mujoco.MjData(self._task.model))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        model = self._task.model
        for name, values in vars(self._task).get(_SAVED, {}).items():
            getattr(model, name)[:] = values
        self._derive()
        began = self.env.reset(seed=seed, options=options)
        vars(self._task)[_SAVED] = {name: getattr(model, name).copy() for name in _CHANGED.split()}
        for setting in self._scaled:
            _scale(model, setting)
        self._derive()
        self._random = np.random.default_rng([seed or 0, _PUSH_STREAM])
        self._wait, self._step_seconds = SECONDS_BETWEEN_PUSHES * self._random.random(), 0.0
        return began

    def _force(self, body: int) -> Any:
        """Over one step, it changes the speed of the whole robot by the size of the push."""
        model, angle = self._task.model, 2 * np.pi * self._random.random()
        way = [np.cos(angle), np.sin(angle), 0]
        if model.jnt_type[model.body_jntadr[body]] != _FREE_JOINT:
            way = [np.sign(way[0]), 0, 0]
        return np.array(way) * model.body_subtreemass[body] * self._push / self._step_seconds

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if not self._push:
            return self.env.step(action)
        data, body, force = self._task.data, 0, np.zeros(3)
        if self._wait <= 0 < self._step_seconds:
            [body] = model_parts(self._task.model)["push"]
            force, self._wait = self._force(body), self._wait + SECONDS_BETWEEN_PUSHES
        before = data.time
        data.xfrc_applied[body, :3] += force
        stepped = self.env.step(action)
        data.xfrc_applied[body, :3] -= force
        self._step_seconds = data.time - before
        self._wait -= self._step_seconds
        return stepped


class _Changed(Environment):
    """Mixed into an environment's own class, so that it keeps all else that it offers."""

    choose: Chooser
    changes_in_words: Sequence[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    def settings(self) -> dict[str, object]:
        told = {"changes": list(self.changes_in_words)} if self.changes_in_words else {}
        return super().settings() | told

    def batches(self, seeds: Int[np.ndarray, " row"]) -> list[Int[np.ndarray, " _part"]]:
        return super().batches(np.array([self.choose(code)[0] for code in seeds.tolist()]))

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        plain: Environment = object.__new__(type(self).__bases__[1])
        vars(plain).update(vars(self))
        chosen = [self.choose(code) for code in seeds]
        own, between = [seed for seed, _ in chosen], list[Condition]()
        arguments, wraps = [], list[Any]()
        for _, condition in chosen:
            arguments.append({each.name: each.size for each in condition if each.is_argument})
            rest = [each for each in condition if not each.is_argument]
            between.append(tuple(e for e in rest if e.name in (*OF_ACTIONS, *OF_SENSORS)))
            physical = [each for each in rest if each not in between[-1]]
            wraps.append(partial(_Physics, settings=physical) if physical else None)
        if isinstance(plain, GymEnvironment) and (any(arguments) or any(wraps)):
            inner = plain.start_altered(own, arguments, wraps)
        else:
            inner = start_batch(Trial(plain, own, device=device), own)
        return _ChangedBatch(inner, plain, own, between) if any(between) else inner


@cache
def _changed_kind(kind: type) -> type:
    return type(kind.__name__, (_Changed, kind), {"__module__": __name__})


def _blank(kind: type) -> Any:
    return object.__new__(_changed_kind(kind))


def changed(env: Environment, choose: Chooser, in_words: Sequence[str] = ()) -> Environment:
    """A copy of `env` in which `choose` gives each episode its changes."""
    other: Environment = _blank(type(env))
    vars(other).update(vars(env), name=env.name, choose=choose, changes_in_words=in_words)
    return other
