"""Any simulator that steps many episodes in one call, and starts them again by itself."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa import user_code
from hookedmesa.envs.gym_adapter import (
    DEFAULT_STEP_CAP,
    MAX_STEP_CAP,
    GymEnvironment,
    check_readout_names,
)
from hookedmesa.envs.gym_batch import InfoReadout, info_entry, parse_info_readouts, snapshot
from hookedmesa.envs.libraries import Outcome, Slots, simulator_of
from hookedmesa.envs.protocol import FIRST_SEED, Batch, Environment, Stepped, Stepping, add_note
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.spaces import ARRAY_SPACES, array_spaces
from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, leaves, mapped, take

# What libraries call the actor's part of an observation, where the rest is for a critic.
_ACTORS_KEYS = ("policy", "actor")


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _columns(info: Any, rows: int, prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each entry that has a number for every row, with None where its mask says that it has not."""
    for key, value in info.items():
        if str(key).startswith(("_", "final_")):
            continue
        if isinstance(value, Mapping):
            yield from _columns(value, rows, f"{prefix}{key}.")
        elif getattr(value, "shape", ()) == (rows,) and (own := _array(value)).dtype.kind in "biuf":
            if (mask := info.get(f"_{key}")) is not None:
                own = own.astype(object)
                own[~_array(mask)] = None
            yield f"{prefix}{key}", own.tolist()


def _infos(info: Any, rows: int, places: Slots) -> list[Info]:
    if not isinstance(info, Mapping):
        return [snapshot(info[place]) for place in places]
    columns = dict(_columns(info, rows))
    return [{k: v[p] for k, v in columns.items() if v[p] is not None} for p in places.tolist()]


class _Rows(Batch):
    """Some rows of the simulator. The others, and those that have ended, go on idle."""

    def __init__(self, env: "BatchedEnvironment", seeds: list[int], device: torch.device) -> None:
        self._env, self._sim, self._device, self._steps = env, env.simulator, device, 0
        self._slots = np.arange(len(seeds))
        if self._sim.one_seed:
            [first] = set(env.starts_of(np.array(seeds)).tolist())
            self._slots, seeds = np.array(seeds) - first, [first]
        # The simulator is one, so only its newest batch may go on.
        self._turn = vars(self._sim)["turn"] = object()
        with user_code.running(f"The reset of {env.name} on seed {seeds[0]}"):
            obs, info = self._sim.reset(seeds)
        given = next(iter(self._parts(obs).values()))
        self._home, self._width = (given.device if isinstance(given, Tensor) else None), len(given)
        self._obs = self._seen(obs, self._slots)
        self._infos = _infos(info, self._width, self._slots)
        self._found = [{e.key: list[Any]() for e in env.entries.values()} for _ in self._slots]
        self._late, self._ended = torch.zeros(len(self._slots), dtype=torch.bool), self._slots[:0]

    def _parts(self, obs: Any) -> dict[str, Any]:
        obs = obs if self._env.key is None else obs[self._env.key]
        return {key: obs[key] if key else obs for key in self._env.parts}

    def _tensors(self, parts: Mapping[str, Any]) -> Rows:
        """Numbers and vectors become rows of float64. Images keep their own type."""
        own = {key: torch.as_tensor(part, device=self._device) for key, part in parts.items()}
        own = {k: p if p.ndim > 2 else p.double().reshape(len(p), -1) for k, p in own.items()}
        return own.get("", own)

    def _seen(self, obs: Any, places: Slots) -> Rows:
        """Indexing copies them, and the simulator may refill its own."""
        parts = self._parts(obs).items()
        return self._tensors(
            {k: (p if isinstance(p, Tensor) else _array(p))[places] for k, p in parts}
        )

    def _last_seen(self, last: Any, places: Slots) -> Rows:
        if not isinstance(last, list) and getattr(last, "dtype", None) != np.dtype(object):
            return self._seen(last, places)
        rows = [self._parts(last[place]) for place in places]
        return self._tensors({k: np.stack([_array(row[k]) for row in rows]) for k in rows[0]})

    def _sent(self, action: Shaped[Tensor, "row ..."]) -> Any:
        space: Any = self._env.action_space
        is_box = isinstance(space, spaces.Box)
        idle = np.clip(0, space.low, space.high) if is_box else getattr(space, "start", 0)
        dtype = np.float32 if is_box and space.dtype.kind != "f" else space.dtype
        whole = np.full((self._width, *space.shape), idle, dtype)
        whole[self._slots] = action.numpy(force=True).reshape(-1, *space.shape)
        return whole if self._home is None else torch.from_numpy(whole).to(self._home)

    def _take_in(self, outcome: Outcome, rows: int, places: Slots, ended: np.ndarray) -> None:
        before, self._obs = self._obs, self._seen(outcome.obs, places)
        self._infos, done = _infos(outcome.info, rows, places), np.flatnonzero(ended)
        if not (len(done) and self._sim.restarts):
            return
        if outcome.last is None:
            last = take(before, torch.from_numpy(done))
            add_note(
                self._env,
                f"{self._env.name} does not show an episode's last observation, so the one before "
                "stands for it.",
            )
        else:
            last = self._last_seen(outcome.last, places[done])
        for part, own in zip(leaves(self._obs), leaves(last), strict=True):
            part[done] = own.to(part.dtype)
        if isinstance(outcome.info, Mapping) and "final_info" in outcome.info:
            for row, info in zip(
                done, _infos(outcome.info["final_info"], rows, places[done]), strict=True
            ):
                self._infos[row] = info

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        if vars(self._sim)["turn"] is not self._turn:
            raise InputError(f"{self._env.name} is one simulator, and cannot run two batches.")
        self._steps += 1
        with user_code.running(f"Step {self._steps} of {self._env.name}"):
            outcome = self._sim.step(self._sent(action), self._slots)
        rows = len(outcome.reward)
        places = self._slots if rows == self._width else np.arange(rows)
        reward, ended = (_array(each).reshape(rows)[places] for each in outcome[1:3])
        ended, limit = ended.astype(bool), self._sim.time_limit or MAX_STEP_CAP
        self._take_in(outcome, rows, places, ended)
        late = np.full(len(places), self._steps >= limit)
        if outcome.timed_out is not None:
            late = _array(outcome.timed_out).reshape(rows)[places].astype(bool)
        is_cut = self._steps >= min(self._env.max_steps, limit)
        self._late = torch.from_numpy(np.where(ended, late, is_cut))
        self._ended = np.flatnonzero(ended | is_cut)
        for found, info in zip(self._found, self._infos, strict=True):
            for key, values in found.items():
                if (value := info_entry(info, key)) is not None:
                    values.append(value)
                    self._env.seen_keys.add(key)
        return torch.from_numpy(reward.astype(float)), torch.from_numpy(ended | is_cut)

    def observe(self) -> Rows:
        return self._obs

    def infos(self) -> Sequence[Info]:
        return self._infos

    def timed_out(self) -> Bool[Tensor, " row"]:
        return self._late

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        found = {name: np.full(len(self._slots), np.nan) for name in self._env.entries}
        for row in self._ended:
            for name, entry in self._env.entries.items():
                found[name][row] = entry.of(self._found[row][entry.key])
        return {name: torch.from_numpy(column) for name, column in found.items()}

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        kept, self._ended = rows.tolist(), self._ended[:0]
        self._slots, self._late = self._slots[kept], self._late[kept]
        self._obs = mapped(lambda part: part[kept], self._obs)
        self._infos, self._found = [self._infos[n] for n in kept], [self._found[n] for n in kept]


class BatchedEnvironment(Environment):
    """A batched simulator. Passing one as `env` makes this, with the defaults.

    Args:
        simulator: A Gymnasium `VectorEnv` or anything that acts as one, a `VecEnv` of
            Stable-Baselines3 or rsl_rl, an EnvPool, a gymnax environment with or without its
            parameters, or one of MuJoCo Playground's.
        observe: The one key of a dict observation that the policy is given. By default `policy`
            or `actor`, or Playground's `state`; and otherwise the whole dict.
        max_steps: Where episodes are cut. By default the time limit, or 1,000 without one.
        info_readouts: Entries of `info`, as `KEY` for the last value or as `KEY:sum`.

    Example:
        >>> import gymnasium
        >>> BatchedEnvironment(gymnasium.make_vec("CartPole-v1", 8)).max_rows
        8
    """

    # The same task in Gymnasium, which knows more of it.
    twin: GymEnvironment | None = None

    def __init__(
        self,
        simulator: object,
        *,
        observe: str | None = None,
        max_steps: int | None = None,
        info_readouts: Sequence[str] = (),
    ) -> None:
        self.simulator = own = simulator_of(simulator)
        self.name, self.max_rows, self.action_space = own.name, own.rows, own.action_space
        keys = list(getattr(own.observation_space, "keys", tuple)())
        if observe is not None and observe not in keys:
            raise unknown_name("key of the observation", observe, keys)
        usual = (*_ACTORS_KEYS, *(["state"] if set(keys) <= {"state", "privileged_state"} else []))
        self.key = observe or next((key for key in usual if key in keys), None)
        whole: Any = own.observation_space
        self.observation_space = whole if self.key is None else whole[self.key]
        self.parts = list(array_spaces(self.observation_space))
        if not self.parts or not isinstance(self.action_space, ARRAY_SPACES):
            odd = self.action_space if self.parts else self.observation_space
            raise InputError(f"{self.name} has a {type(odd).__name__} space. Flatten it.")
        limit = min(own.time_limit or DEFAULT_STEP_CAP, MAX_STEP_CAP)
        self.max_steps = limit if max_steps is None else max_steps
        check_count("The step cap", self.max_steps, 1, MAX_STEP_CAP)
        self.stepping = Stepping(own.is_pure, stays_here=True, rows_are_fixed=True)
        self.seen_keys = set[str]()
        self._read(parse_info_readouts(info_readouts))

    def _read(self, entries: Mapping[str, InfoReadout]) -> None:
        check_readout_names(list(entries))
        self.entries, self.judged = dict(entries), ("return", "steps", *entries)

    def also_reading(self, functions: object, entries: Mapping[str, InfoReadout]) -> Self:
        """The same, with more entries of `info`."""
        other = copy.copy(self)
        other._read({**self.entries, **entries})
        return other

    def standing_for(self, twin: GymEnvironment) -> Self:
        """With what is known of the task that EnvPool copies, if that has its shapes."""
        if twin.observation_space.shape == self.observation_space.shape:
            self.twin, self.task, self.channel_names = twin, twin.task, twin.channel_names
        self.notes = (
            *twin.notes,
            f"This is EnvPool's {self.name}, with its own random starts.",
        )
        return self

    def starts_of(self, seeds: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """The seed that the simulator gets for each. The default seeds are its first rows."""
        return np.asarray(
            seeds - (seeds - FIRST_SEED * (seeds >= FIRST_SEED)) % self.simulator.rows
        )

    def batches(self, seeds: Int[np.ndarray, " row"]) -> list[Int[np.ndarray, " _part"]]:
        """Where one seed starts all rows, episodes that want the same row take turns."""
        if not self.simulator.one_seed:
            return super().batches(seeds)
        turns, found = dict[int, int](), dict[tuple[int, int], list[int]]()
        for place, (seed, start) in enumerate(np.c_[seeds, self.starts_of(seeds)].tolist()):
            turns[seed] = turns.get(seed, -1) + 1
            found.setdefault((start, turns[seed]), []).append(place)
        return list(map(np.array, found.values()))

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        return _Rows(self, seeds, device)

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        return super().fit(policy) if self.twin is None else self.twin.fit(policy)

    def review(self, readouts: Readouts) -> Readouts:
        for key in {entry.key for entry in self.entries.values()} - self.seen_keys:
            raise InputError(f"No episode's info had {key!r}, as a number for each row.")
        if readouts["steps"].max() >= self.max_steps < (self.simulator.time_limit or np.inf):
            add_note(self, f"Episodes of {self.name} were cut at {self.max_steps:,} steps.")
        return readouts

    def settings(self) -> dict[str, object]:
        """With one seed for all rows, their number is part of what an episode is."""
        own = {"simulator": type(self.simulator).__name__.lstrip("_").lower()}
        return (
            super().settings() | own | ({"rows": self.max_rows} if self.simulator.one_seed else {})
        )
