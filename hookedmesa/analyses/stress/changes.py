"""The changes that an environment allows, their sizes, and how the user names them."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Float

from hookedmesa.analyses.stress.conditions import (
    Condition,
    Setting,
    changed,
    model_parts,
    mujoco_model,
)
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.observed import labelled_channels
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.interventions.intervention import Agent, members
from hookedmesa.policy.controllers import Controller
from hookedmesa.registry import REGISTRY, build

MOST_DELAY, MOST_FACTOR, MOST_PUSH = 16, 4.0, 5.0
# Sizes are tried on a ladder, each rung 9% further from no change than the last.
RUNGS_IN_AN_OCTAVE, OCTAVES = 8, 14
# What a size means in a sentence, and how large a mismatch between two places commonly is.
_KNOWN = {
    "action-delay": ("actions that arrive {} late", 1.0),
    "observation-delay": ("observations that arrive {} late", 1.0),
    "action-noise": ("action noise of {}", 0.05),
    "observation-noise": ("observation noise of {}", 0.05),
    "observation-bias": ("an observation bias of {}", 0.05),
    "action-gain": ("actions {} times as large", 1.1),
    "mass": ("{} times the mass", 1.1),
    "friction": ("{} times the friction", 1.25),
    "damping": ("{} times the damping", 1.5),
    "motor": ("motors {} times as strong", 1.1),
    "push": ("pushes of {} m/s", 0.5),
}
_FACTORS = ("action-gain", "mass", "friction", "damping", "motor")
_ENTRY = re.compile(r"([\w-]+)(?:\.([^=]+?))?\s*(?:=\s*([^:]+?)\s*(?::\s*(.+))?)?")
ChangesSource = str | Sequence[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Change:
    """Something that can be turned up.

    Attributes:
        phrase: How a sentence tells of one size.
        unchanged: The size that changes nothing; for an argument whose value is not known, the
            start of its range.
        ends: The lowest and the highest size to try.
        ordinary: How far from `unchanged` two places commonly are, which ranks unlike changes.
        parts: What it can act on alone, by number.
        only: Those that the user chose.
        variant: The whole other environment, for a change that is only on or off.
    """

    name: str
    phrase: str
    unchanged: float
    ends: tuple[float, float]
    ordinary: float
    parts: Mapping[int, str] = field(default_factory=dict, compare=False)
    only: tuple[int, ...] | None = None
    is_whole: bool = False
    is_argument: bool = False
    has_range: bool = False
    variant: Environment | None = None

    @property
    def is_factor(self) -> bool:
        return self.name in _FACTORS and not self.is_argument

    @property
    def label(self) -> str:
        chosen = "+".join(self.parts[n] for n in self.only or ())
        return f"{self.name}.{chosen}" if chosen else self.name

    @property
    def start(self) -> float:
        """The mildest size within `ends`."""
        return float(np.clip(self.unchanged, *self.ends))

    def distance(self, size: float) -> float:
        """From no change. Half and twice the mass are equally far."""
        return abs(math.log(max(size, 1e-3))) if self.is_factor else abs(size - self.unchanged)

    def at(self, size: float, parts: Iterable[int] | None = None) -> Setting:
        chosen = self.only if parts is None else tuple(sorted(parts))
        return Setting(self.name, int(size) if self.is_whole else size, chosen, self.is_argument)

    def words(self, size: float) -> str:
        amount = f"{size:g}"
        if self.name.endswith("-delay"):
            amount += " step" if size == 1 else " steps"
        on = f" on {', '.join(map(self.parts.__getitem__, self.only))}" if self.only else ""
        return self.phrase.format(amount) + on

    def _ladder(self, end: float) -> list[float]:
        """The sizes that may be tried toward one of `ends`, the mildest first."""
        shares = 2.0 ** (np.arange(-OCTAVES * RUNGS_IN_AN_OCTAVE, 1) / RUNGS_IN_AN_OCTAVE)
        start, exact = self.start, self.start + (end - self.start) * shares
        if self.is_factor and start * end > 0:
            exact = start * (end / start) ** shares
        sizes = [start] if start != self.unchanged or self.is_argument else []
        for size in exact[:-1].tolist():
            digits = 1 - math.floor(math.log10(abs(size - start) or 1))
            size = round(size, 0 if self.is_whole else digits)
            if min(start, end) < size < max(start, end):
                sizes.append(size)
        return list(dict.fromkeys([*sizes, end]))

    def ladders(self) -> list[list[float]]:
        """One for each direction in which it is turned."""
        low, high = self.ends
        ends = [low] if low < self.unchanged else []
        ends += [high] if high > self.unchanged or not ends else []
        return list(map(self._ladder, ends))


def _known(name: str, parts: Mapping[int, str], usual: float = 1.0, most: float = 1.0) -> Change:
    """`usual` and `most` are the scales of the values that it is added to."""
    (phrase, ordinary), most = _KNOWN[name], float(f"{most:.2g}")
    if name in _FACTORS:
        return Change(name, phrase, 1.0, (1 / MOST_FACTOR, MOST_FACTOR), math.log(ordinary), parts)
    ends = (-most if name == "observation-bias" else 0.0, most)
    return Change(name, phrase, 0.0, ends, ordinary * usual, parts, is_whole="-delay" in name)


def is_masked(*agents: Agent) -> bool:
    every = (member for agent in agents for member in members(agent))
    return any(m.needs_masks if isinstance(m, Controller) else m.head.masked for m in every)


def catalogue(
    trial: Trial, spread: Float[np.ndarray, " value"] | None = None, masked: bool = False
) -> dict[str, Change | str]:
    """Each change by name, or why it is skipped. `spread` is each observed value's deviation."""
    env, space = trial.env, trial.env.action_space
    if isinstance(env, RecordedObservations):
        raise InputError(f"Nothing can be changed in a recording. Pass {option('env', 'ID')}.")
    names = ["action 0"] if isinstance(space, spaces.Discrete) else action_names(env)
    with closing(start_batch(trial, trial.seeds[:1])) as batch:
        labelled = labelled_channels(batch.observe(), env.channel_names)
    sensed = array_spaces(env.observation_space).values()
    is_real = [isinstance(part, spaces.Box) for part in sensed]
    is_real = np.repeat(is_real, [math.prod(part.shape or ()) for part in sensed]).tolist()
    # A picture is no list of channels, and a few channels beside it would not be the whole change.
    channels = {n: spoken(labelled[n][0]) for n in labelled if len(labelled) == len(is_real)}
    real = {place: name for place, name in channels.items() if is_real[place]}
    varying = np.ones(1) if spread is None else spread[np.array(is_real) & (spread > 0)]
    usual, most = (np.median(varying), 2 * varying.max()) if len(varying) else (1.0, 1.0)
    actions, longest = dict(enumerate(names)), min(MOST_DELAY, max(1, env.max_steps // 2))
    found: dict[str, Change | str] = dict.fromkeys(_KNOWN, "actions are discrete")
    for name, parts in (("action-delay", actions), ("observation-delay", channels)):
        found[name] = _known(name, parts, most=longest)
    for name in ("observation-noise", "observation-bias"):
        own = _known(name, real, usual, most)
        found[name] = own if any(is_real) else "observations are discrete"
    if isinstance(space, spaces.Box):
        reach = np.where(space.is_bounded(), (space.high - space.low.astype(float)) / 2, 1.0)
        found["action-noise"] = _known("action-noise", actions, np.median(reach), 2 * reach.max())
        found["action-gain"] = _known("action-gain", actions)
    else:
        phrase = "a chance of {} that an action is random"
        found["action-noise"] = replace(_known("action-noise", actions), phrase=phrase)
    if masked:
        found |= dict.fromkeys(("action-delay", "action-noise"), "it would send forbidden actions")
    if isinstance(model := mujoco_model(env), str):
        found |= dict.fromkeys(("mass", "friction", "damping", "motor", "push"), model)
    else:
        for name, parts in model_parts(model).items():
            found[name] = _known(name, parts, most=MOST_PUSH) if parts else "the model has none"
    variants = build(REGISTRY.variants, env.name, env) if env.name in REGISTRY.variants else {}
    for name, (meaning, other) in variants.items():
        found[name] = Change(name, meaning, 0.0, (0.0, 1.0), 1.0, is_whole=True, variant=other)
    return found


def entries_of(changes: ChangesSource) -> list[str]:
    """As text, from text with commas, a list, or a mapping of names to sizes or pairs of them."""
    if isinstance(changes, Mapping):
        sizes = {name: ":".join(map(str, np.ravel(own))) for name, own in changes.items()}
        changes = [name if changes[name] is None else f"{name}={sizes[name]}" for name in changes]
    listed = [changes] if isinstance(changes, str) else changes or ()
    return [part.strip() for entry in listed for part in str(entry).split(",")]


def _takes(env: GymEnvironment, name: str, size: float) -> None:
    """Raises an `InputError` unless the environment runs with this argument."""
    recipe = replace(env.factory, kwargs={**env.factory.kwargs, name: size})
    try:
        with recipe() as made:
            made.reset(seed=0)
            made.step(made.action_space.sample())
            shapes = made.observation_space.shape, made.action_space.shape
    # It is anyone's simulator.
    except Exception as error:
        cause = str(error).partition(" was raised from")[0][:200].rstrip(".")
        raise InputError(f"{env.name} does not run with {name}={size}: {cause}.") from error
    if shapes != (env.observation_space.shape, env.action_space.shape):
        raise InputError(f"With {name}={size}, {env.name} has other observations or actions.")


def _present(env: GymEnvironment, name: str, otherwise: float) -> float:
    """The value that an argument has as things are."""
    recipe = env.factory
    with recipe() as made:
        maker: Any = getattr(recipe.source, "function", recipe.source)
        listed = inspect.signature(maker if callable(maker) else type(made.unwrapped)).parameters
    defaults = {key: each.default for key, each in listed.items()}
    value = {**defaults, **getattr(recipe.spec, "kwargs", {}), **recipe.kwargs}.get(name)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else otherwise


def _argument(env: Environment, name: str, first: float, last: float, as_whole: bool) -> Change:
    """It is kept to whole numbers if its ends are written so, and it takes no others."""
    if not isinstance(env, GymEnvironment):
        raise InputError(f"{name} is no known change, and only Gymnasium's tasks take arguments.")
    is_whole = False
    try:
        for size in (first, last, first + (last - first) / math.pi):
            _takes(env, name, size)
    except InputError:
        if not (is_whole := as_whole):
            raise
        for size in (first, last):
            _takes(env, name, int(size))
    ends, ordinary = (min(first, last), max(first, last)), abs(last - first) / 4 or 1.0
    change = Change(name, f"{name}={{}}", _present(env, name, first), ends, ordinary)
    return replace(change, is_whole=is_whole, is_argument=True, has_range=True)


def _parsed(entry: str, env: Environment, known: Mapping[str, Change | str]) -> Change:
    found, flag = _ENTRY.fullmatch(entry), option("changes").rstrip("=")
    try:
        ends = [float(each) for each in (found[3], found[4] or found[3]) if each] if found else []
    except ValueError:
        found = None
    if not found or not np.isfinite(ends).all():
        raise InputError(f"{flag} takes names and ranges such as mass or mass=1:2, not {entry!r}.")
    name, change = found[1], known.get(found[1])
    if not isinstance(change, Change):
        if ends and not found[2] and name.isidentifier():
            as_whole = all(re.fullmatch(r"[+-]?\d+", each or "0") for each in found.groups()[2:])
            try:
                return _argument(env, name, ends[0], ends[1], as_whole)
            except InputError:
                if change is None:
                    raise
        if change is None:
            hint = f"For an argument of the environment, give its range, as in {name}=0:1."
            raise InputError(f"{unknown_name('change', name, known)} {hint}")
        raise InputError(f"{name} cannot be changed on {env.name}: {change}.")
    if found[2]:
        numbers = {part: n for n, part in change.parts.items()} | {str(n): n for n in change.parts}
        for part in (part for part in found[2].split("+") if part not in numbers):
            raise unknown_name(f"part of {name}", part, change.parts.values())
        change = replace(change, only=tuple(sorted({numbers[n] for n in found[2].split("+")})))
    if not ends:
        return change
    low, high = sorted(ends)
    if change.variant is not None:
        raise InputError(f"{name} is on or off, and takes no range.")
    if (low < 0 and name != "observation-bias") or (low == 0 and name == "mass"):
        raise InputError(f"{name} cannot be {low:g}.")
    if change.is_whole and (low % 1 or high % 1 or high > env.max_steps):
        raise InputError(f"{name} is in whole steps, up to the {env.max_steps:,} of an episode.")
    if name == "action-noise" and high > 1 and not isinstance(env.action_space, spaces.Box):
        raise InputError("On discrete actions, action-noise is a chance, from 0 to 1.")
    return replace(change, ends=(low, high), has_range=True)


def chosen(
    entries: Sequence[str], env: Environment, known: Mapping[str, Change | str]
) -> list[Change]:
    """Those that the user's entries name."""
    changes = [_parsed(entry, env, known) for entry in entries]
    labels = [change.label for change in changes]
    for label in (label for label in labels if labels.count(label) > 1):
        raise InputError(f"{label} is named twice. One range may go both ways, as mass=0.5:2 does.")
    return changes


def _drawn(changes: Sequence[Change], seed: int) -> tuple[int, Condition]:
    """Each change's size, evenly, from a stream apart from the task's own for that seed."""
    random, settings = np.random.default_rng([seed, 11]), []
    for change in changes:
        low, high = change.ends
        size = low + (high - low + change.is_whole) * random.random()
        settings.append(change.at(math.floor(size) if change.is_whole else size))
    return seed, tuple(settings)


def with_changes(trial: Trial, changes: ChangesSource, masked: bool = False) -> Trial:
    """The trial in which each seed draws its own sizes from ranges, such as `mass=1:1.4`."""
    if not (entries := entries_of(changes)):
        return trial
    picked = chosen(entries, trial.env, catalogue(trial, masked=masked))
    for place, change in enumerate(picked):
        if change.variant is not None:
            rest = entries[:place] + entries[place + 1 :]
            return with_changes(replace(trial, env=change.variant), rest, masked)
    for change in (each for each in picked if not each.has_range):
        example = f"{change.name}={'1:1.4' if change.is_factor else '0:1'}"
        raise InputError(f"Give {change.name} a size or a range of sizes, such as {example}.")
    return replace(trial, env=changed(trial.env, partial(_drawn, picked), entries))
