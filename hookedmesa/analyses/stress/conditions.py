"""An environment in which each episode has its own changes, so that all sizes share batches."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.stress.physics import Physics, Setting
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Batch, Environment, Stepped
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.episodes.simulating import _Through, start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, leaves, mapped, take, with_leaves

Condition = tuple[Setting, ...]
# From the number that a sweep takes for an episode's seed, to its true seed and its changes.
Chooser = Callable[[int], tuple[int, Condition]]
Values = Shaped[Tensor, "row ..."]
ACTION_DELAY, ACTION_NOISE, ACTION_GAIN = "action-delay", "action-noise", "action-gain"
SENSOR_DELAY, SENSOR_NOISE, SENSOR_BIAS = (f"observation-{n}" for n in ("delay", "noise", "bias"))
# Its size is the steps for which each action is held.
ACTION_HOLD = "action-hold"
OF_ACTIONS = (ACTION_DELAY, ACTION_NOISE, ACTION_GAIN, ACTION_HOLD)
OF_SENSORS = (SENSOR_DELAY, SENSOR_NOISE, SENSOR_BIAS)
_ACTION_STREAM, _CHOICE_STREAM, _SENSOR_STREAM = 101, 102, 103
_SEED_BITS = 32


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


def _delayed(past: Sequence[Values], delays: Float[Tensor, "row value"], first: Values) -> Values:
    """`past` has the newest first, and `first` stands for whatever came before it."""
    late = past[0]
    for steps in delays.unique().long().tolist():
        late = (past[steps] if steps < len(past) else first).where(delays == steps, late)
    return late


class _ChangedBatch(_Through):
    """Delay, noise, bias and gain, between an agent and any batch."""

    def __init__(
        self, inner: Batch, env: Environment, seeds: list[int], conditions: Sequence[Condition]
    ) -> None:
        super().__init__(inner)
        self._space, self._number = env.action_space, 0
        self._sensed = list(array_spaces(env.observation_space).values())
        true = inner.observe()
        self._seeds = torch.tensor(seeds, device=leaves(true)[0].device)
        self._widths = [part[0].numel() for part in leaves(true)]
        widths = dict.fromkeys(OF_ACTIONS, math.prod(self._space.shape or ()))
        widths |= dict.fromkeys(OF_SENSORS, sum(self._widths))
        # For each change, its size on each value of each row. A gain is kept less 1.
        self._sizes: dict[str, Tensor] = {}
        for row, condition in enumerate(conditions):
            for name, size, parts, _ in (each for each in condition if each.name in widths):
                if name not in self._sizes:
                    self._sizes[name] = self._seeds.new_zeros(len(seeds), widths[name]).double()
                chosen = slice(None) if parts is None else list(parts)
                self._sizes[name][row, chosen] = size - (name == ACTION_GAIN)
        self._past = {
            name: deque[Any](maxlen=int(self._sizes[name].max()) + 1)
            for name in self._sizes.keys() & {ACTION_DELAY, SENSOR_DELAY, ACTION_HOLD}
        }
        self._seen = self._sense(true)

    def _given(self, what: str, value: Any) -> Any:
        return value

    def infos(self) -> Any:
        return self._inner.infos()

    def _uniform(self, width: int, stream: int) -> Float[Tensor, "row width"]:
        seeds = self._seeds
        return Step(self._number, seeds, seeds, seeds, seeds > 0, seeds, seeds).uniform(
            width, stream
        )

    def _sense(self, true: Rows) -> Rows:
        sizes = {n: self._sizes[n].split(self._widths, 1) for n in OF_SENSORS if n in self._sizes}
        if not sizes:
            return true
        parts = [part.reshape(len(part), -1) for part in leaves(true)]
        if SENSOR_DELAY in sizes:
            self._past[SENSOR_DELAY].appendleft(parts)
            pasts = zip(
                zip(*self._past[SENSOR_DELAY], strict=True), sizes[SENSOR_DELAY], strict=True
            )
            parts = [_delayed(past, delays, past[-1]) for past, delays in pasts]
        seen = []
        for n, (part, space) in enumerate(zip(parts, self._sensed, strict=True)):
            value = part
            if isinstance(space, spaces.Box) and sizes.keys() - {SENSOR_DELAY}:
                if SENSOR_BIAS in sizes:
                    value = value + sizes[SENSOR_BIAS][n]
                if SENSOR_NOISE in sizes:
                    draws = self._uniform(part.shape[1], _SENSOR_STREAM + n)
                    value = value + sizes[SENSOR_NOISE][n] * torch.special.ndtri(draws)
                if space.dtype.kind != "f":
                    value = self._clipped(value.round(), part, space)
            seen.append(value.to(part.dtype).reshape(leaves(true)[n].shape))
        return with_leaves(true, seen)  # type: ignore[no-any-return]

    @staticmethod
    def _clipped(value: Values, unchanged: Values, space: spaces.Box) -> Values:
        """To the space's bounds, unless the unchanged value lies beyond them already."""
        low, high = (torch.tensor(b.flatten()).to(value) for b in (space.low, space.high))
        return value.clamp(low.minimum(unchanged), high.maximum(unchanged))

    def _at_random(self, action: Values) -> Values:
        """With the noise as its chance, each choice is replaced by any at all."""
        width = action.shape[1]
        counts = action.new_tensor(category_counts(self._space) or [2] * width)
        start = action.new_tensor(np.ravel(getattr(self._space, "start", 0)))
        drawn = (self._uniform(width, _CHOICE_STREAM) * counts).floor().to(action.dtype) + start
        return drawn.where(self._uniform(width, _ACTION_STREAM) < self._sizes[ACTION_NOISE], action)

    def _sent(self, action: Values) -> Values:
        sizes, space, flat = self._sizes, self._space, action.reshape(len(action), -1)
        if ACTION_HOLD in sizes:
            self._past[ACTION_HOLD].appendleft(flat.clone())
            ages = self._number % sizes[ACTION_HOLD].clamp(min=1)
            flat = _delayed(list(self._past[ACTION_HOLD]), ages, flat)
        if ACTION_DELAY in sizes:
            past = self._past[ACTION_DELAY]
            past.appendleft(flat.clone())
            idle = past[-1]
            if isinstance(space, spaces.Box):
                idle = flat.new_tensor(np.clip(0, space.low, space.high).flatten()).expand_as(flat)
            flat = _delayed(list(past), sizes[ACTION_DELAY], idle)
        if not isinstance(space, spaces.Box):
            flat = self._at_random(flat) if ACTION_NOISE in sizes else flat
        elif sizes.keys() & {ACTION_GAIN, ACTION_NOISE}:
            value = flat.double() * (1 + sizes.get(ACTION_GAIN, 0))
            if ACTION_NOISE in sizes:
                draws = self._uniform(flat.shape[1], _ACTION_STREAM)
                value = value + sizes[ACTION_NOISE] * torch.special.ndtri(draws)
            flat = self._clipped(value, flat, space).to(flat.dtype)
        return flat.reshape(action.shape)

    def observe(self) -> Rows:
        return self._seen

    def _true_where(self, ended: Bool[Tensor, " row"], true: Rows, seen: Rows) -> Rows:
        parts = zip(leaves(true), leaves(seen), strict=True)
        chosen = [a.where(ended.to(a.device).view(-1, *[1] * (a.ndim - 1)), b) for a, b in parts]
        return with_leaves(true, chosen)  # type: ignore[no-any-return]

    def step(self, action: Values) -> Stepped:
        reward, ended = self._inner.step(self._sent(action.to(self._seeds.device)))
        self._number += 1
        true = self._inner.observe()
        self._seen = self._sense(true)
        if ended.any():
            # No agent acts on it, and a report of how the episode ended must not be of the noise.
            self._seen = self._true_where(ended, true, self._seen)
        return reward, ended

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._inner.keep(rows)
        own = rows.to(self._seeds.device)
        self._seeds, self._sizes, self._seen = take((self._seeds, self._sizes, self._seen), own)
        for name, past in self._past.items():
            self._past[name] = deque(mapped(lambda part: part[own], list(past)), past.maxlen)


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
            wraps.append(partial(Physics, settings=physical) if physical else None)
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
