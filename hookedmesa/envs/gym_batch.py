"""Gymnasium environments as a batch: one instance for each episode, and no autoreset."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa import user_code
from hookedmesa.envs.protocol import FAILURE, NO_MASKS, Batch, Stepped
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.simulators import Simulators
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows

# The readout that says whether an episode would have gone on.
CUT = "was cut"
_IMMUTABLE = (float, int, str, np.generic, type(None))
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "last": lambda values: values[-1],
    "sum": sum,
    "mean": fmean,
    "min": min,
    "max": max,
}


@dataclass
class Trajectory:
    """One episode, as a user's readout sees it.

    Attributes:
        observations: From the reset on, with the final one.
        actions: What the environment was sent.
        rewards: What each action earned.
        infos: What each action's step returned as `info`.
    """

    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[Info] = field(default_factory=list)


Readout = Callable[[Trajectory], float]


def info_entry(info: Any, key: str) -> Any:
    """A dot goes into a nested dict. None if the entry is not there."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return info_entry(info.get(outer), inner) if dot and key not in info else info.get(key)


@dataclass(frozen=True)
class InfoReadout:
    """One entry of `info`, summarised over the steps that have it."""

    key: str
    summary: str

    @property
    def name(self) -> str:
        word = re.sub(r"\W", "_", self.key).lower()
        return word if self.summary == "last" else f"{word}_{self.summary}"

    def of(self, found: list[Any]) -> float:
        values = [np.asarray(value) for value in found]
        if any(value.size != 1 or value.dtype.kind not in "biuf" for value in values):
            raise InputError(f"info[{self.key!r}] is not one number, so it cannot be a readout.")
        numbers = [float(value.item()) for value in values]
        # A cost that is given only when it is paid adds up to 0.
        if not numbers or any(map(math.isnan, numbers)):
            return 0.0 if self.summary == "sum" and not numbers else math.nan
        return _SUMMARIES[self.summary](numbers)


def parse_info_readouts(entries: Sequence[str] | str) -> dict[str, InfoReadout]:
    """By name, from `KEY` or `KEY:SUMMARY`."""
    readouts: dict[str, InfoReadout] = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        key, colon, summary = entry.rpartition(":")
        readout = InfoReadout(key, summary) if colon else InfoReadout(entry, "last")
        if readout.summary not in _SUMMARIES:
            raise unknown_name("summary", summary, _SUMMARIES)
        if readouts.setdefault(readout.name, readout) != readout:
            raise InputError(f"Two entries of info would both be called {readout.name}.")
    return readouts


def snapshot(value: Any) -> Any:
    """A copy of an observation or an info, which its environment may go on to refill."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: v if isinstance(v, _IMMUTABLE) else snapshot(v) for key, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    # Other objects may be whole simulators, and are kept as they are.
    return copy.deepcopy(value) if isinstance(value, Tensor | set | Sequence) else value


@dataclass(frozen=True)
class Setup:
    """What the episodes of an environment have in common."""

    simulators: Simulators
    entries: Mapping[str, InfoReadout]
    functions: Mapping[str, Readout]
    cap: int

    @cached_property
    def names(self) -> list[str]:
        """Of an episode's results. An unknown wrapper may go on beyond a time limit within it."""
        had = dict.fromkeys(had_column(entry.key) for entry in self.entries.values())
        return [*self.entries, *self.functions, *had, *([] if self.simulators.family else [CUT])]


class GymEpisode:
    """It keeps of its past only what its readouts need, and what it takes to be copied."""

    def __init__(self, setup: Setup, seed: int) -> None:
        self.setup, self.seed, self.env = setup, seed, setup.simulators.take()
        with user_code.running(f"The reset on seed {seed}"):
            self.obs, self.info = snapshot(self.env.reset(seed=seed))
        self.running, self.steps, self.timed_out = True, 0, False
        self.found: dict[str, list[Any]] = {e.key: [] for e in setup.entries.values()}
        self.past = Trajectory([self.obs])
        self.replays = bool(setup.simulators.family) and not setup.simulators.restores(self.env)
        self.results = [math.nan] * len(setup.names)

    def step(self, action: Any) -> float:
        try:
            return self._step(action)
        # It is anyone's simulator, and its failure need cost no other episode.
        except (Exception, SystemExit) as error:
            self.running, self.info = False, {FAILURE: error}
            return math.nan

    def _step(self, action: Any) -> float:
        if self.replays or self.setup.functions:
            self.past.actions.append(snapshot(action))
        obs, paid, terminated, truncated, info = self.env.step(action)
        reward = float(paid.item() if type(paid) is np.ndarray else paid)
        # Some environments show nothing once they have ended.
        if obs is not None:
            self.obs = obs.copy() if type(obs) is np.ndarray else snapshot(obs)
        self.info = snapshot(info) if info else {}
        self.steps += 1
        for key, values in self.found.items():
            if (value := info_entry(self.info, key)) is not None:
                values.append(value)
        if self.setup.functions:
            self.past.observations.append(self.obs)
            self.past.rewards.append(reward)
            self.past.infos.append(self.info)
        if terminated or truncated or self.steps == self.setup.cap:
            self.timed_out = not terminated
            self._end(is_cut=not (terminated or truncated))
        return reward

    def _end(self, is_cut: bool) -> None:
        self.running = False
        self.setup.simulators.give_back(self.env)
        self.results = [
            *(entry.of(self.found[entry.key]) for entry in self.setup.entries.values()),
            *(float(function(self.past)) for function in self.setup.functions.values()),
            *(float(bool(values)) for values in self.found.values()),
            float(is_cut),
        ][: len(self.results)]

    def copy(self) -> Self:
        """From its simulator's state where that can be saved, and else from its seed."""
        if self.replays or not self.steps:
            again = type(self)(self.setup, self.seed)
            for action in self.past.actions:
                again.step(action)
            return again
        other = copy.copy(self)
        other.env = self.setup.simulators.restored(self.env)
        other.found = {key: list(values) for key, values in self.found.items()}
        other.past = Trajectory(*map(list, vars(self.past).values()))
        return other

    def mask(self) -> Any:
        """As sb3-contrib finds it, or else as Gymnasium's own tasks give it."""
        if self.env.has_wrapper_attr("action_masks"):
            return self.env.get_wrapper_attr("action_masks")()
        if "action_mask" not in self.info:
            raise InputError(NO_MASKS)
        return self.info["action_mask"]


def as_rows(arrays: Any, is_image: bool) -> Shaped[Tensor, "row ..."]:
    """Numbers and vectors become rows of float64. Images keep their own type."""
    rows = np.array(arrays, None if is_image else np.float64, order="C")
    return torch.from_numpy(rows if is_image else rows.reshape(len(rows), -1))


def had_column(key: str) -> str:
    """The readout that says whether an episode's `info` ever had the key."""
    return f"had {key}"


@dataclass
class KeysSeen:
    """Those of `info`, in any sweep. None is called missing until all agents have run, since a
    sound one may never pay a cost."""

    agents_to_come: int = 1
    seen: set[str] = field(default_factory=set)

    def missing(self, entries: Mapping[str, InfoReadout], readouts: Readouts) -> list[str]:
        """After a sweep. It takes their columns out of the `readouts`."""
        keys = dict.fromkeys(entry.key for entry in entries.values())
        self.seen |= {key for key in keys if (readouts.pop(had_column(key)) != 0).any()}
        self.agents_to_come -= 1
        return [key for key in keys if key not in self.seen and self.agents_to_come <= 0]


class GymBatch(Batch):
    def __init__(self, setups: Sequence[Setup], seeds: list[int]) -> None:
        self._names, self._episodes = setups[0].names, list(map(GymEpisode, setups, seeds))
        if len({id(episode.env.unwrapped) for episode in self._episodes}) < len(seeds):
            raise InputError("The environment factory must make a new environment at each call.")
        first = self._episodes[0].env
        parts, self._actions = array_spaces(first.observation_space), first.action_space
        self._images = {key: len(part.shape or ()) > 1 for key, part in parts.items()}

    def observe(self) -> Rows:
        seen = [episode.obs for episode in self._episodes]
        if "" in self._images:
            return as_rows(seen, self._images[""])
        return {key: as_rows([o[key] for o in seen], kind) for key, kind in self._images.items()}

    def infos(self) -> Sequence[Info]:
        return [episode.info for episode in self._episodes]

    def timed_out(self) -> Bool[Tensor, " row"]:
        return torch.tensor([episode.timed_out for episode in self._episodes])

    def masks(self) -> Bool[Tensor, "row output"]:
        return torch.from_numpy(np.array([np.hstack(e.mask()) for e in self._episodes], bool))

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        space, dtype = self._actions, self._actions.dtype
        # A Box of whole numbers is sent what the policy gave, as its trainer sent it.
        if isinstance(space, spaces.Box) and space.dtype.kind != "f":
            dtype = np.dtype(np.float32)
        rows = action.cpu().numpy().astype(dtype).reshape(-1, *(space.shape or ()))
        sent = rows.tolist() if isinstance(space, spaces.Discrete) else rows
        rewards = [episode.step(own) for episode, own in zip(self._episodes, sent, strict=True)]
        ended = [not episode.running for episode in self._episodes]
        return torch.from_numpy(np.array(rewards)), torch.from_numpy(np.array(ended))

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        if not self._names:
            return {}
        table = torch.from_numpy(np.array([episode.results for episode in self._episodes]))
        return dict(zip(self._names, table.T, strict=True))

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        before, left = self._episodes, dict(enumerate(self._episodes))
        self._episodes = [
            left.pop(row) if row in left else before[row].copy() for row in rows.tolist()
        ]
        for episode in left.values():
            if episode.running:
                episode.env.close()

    def close(self) -> None:
        self.keep(torch.zeros(0, dtype=torch.int64))
