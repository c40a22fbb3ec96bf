"""Any simulator that steps many episodes in one call, and starts them again by itself."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa import user_code
from hookedmesa.envs.gym_adapter import MAX_STEP_CAP, Adapter, GymEnvironment
from hookedmesa.envs.gym_batch import had_column, info_entry, parse_info_readouts, snapshot
from hookedmesa.envs.libraries import Outcome, Slots, simulator_of
from hookedmesa.envs.protocol import FIRST_SEED, Batch, Stepped, Stepping, add_note
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, leaves, take

# What libraries call the actor's part of an observation, where the rest is for a critic.
_ACTORS_KEYS = ("policy", "actor")
# About how many times as fast as Gymnasium it steps the same task.
ENVPOOL_SPEED = 4
# A batch has rows enough to simulate this long at each step, which outweighs the loop's own cost.
SECONDS_OF_A_STEP = 0.01


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)


def _columns(
    info: Any, rows: int, prefix: str = "", outer: Any = None
) -> Iterator[tuple[str, list[Any]]]:
    """Each entry that has a number for every row, with None where a mask says that it has not."""
    for key, value in info.items():
        if str(key).startswith(("_", "final_")):
            continue
        mask = info.get(f"_{key}", outer)
        if isinstance(value, Mapping):
            yield from _columns(value, rows, f"{prefix}{key}.", mask)
        elif getattr(value, "shape", ()) == (rows,) and (own := _array(value)).dtype.kind in "biuf":
            shown = own if mask is None else np.where(_array(mask), own, np.array(None))
            yield f"{prefix}{key}", shown.tolist()


def _infos(info: Any, rows: int, places: Slots) -> list[Info] | None:
    if info is None:
        return None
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
        self._found = {e.key: defaultdict[int, list[Any]](list) for e in env.entries.values()}
        self._places, self._ended = self._slots, np.zeros(len(self._slots), bool)
        self._outcome: Outcome | None = None
        # Any other keeps to its own limit, which a row's wrapper may outlast.
        limit = self._sim.time_limit if self._sim.is_pure else None
        self._cap, self._is_cut = min(env.max_steps, limit or MAX_STEP_CAP), False

    def _parts(self, obs: Any) -> dict[str, Any]:
        obs = obs if self._env.key is None else obs[self._env.key]
        return {key: obs[key] if key else obs for key in self._env.parts}

    def _tensor(self, part: Any) -> Shaped[Tensor, "row ..."]:
        """Numbers and vectors become rows of float64. Images keep their own type."""
        own = part if isinstance(part, Tensor) else torch.from_numpy(part)
        own = own.to(self._device, torch.float64 if own.ndim < 3 else None)
        return own[:, None] if own.ndim == 1 else own

    def _seen(self, obs: Any, places: Slots) -> Rows:
        """Indexing copies them, and the simulator may refill its own."""
        own = {
            key: self._tensor((part if isinstance(part, Tensor) else np.asarray(part))[places])
            for key, part in self._parts(obs).items()
        }
        return own.get("", own)

    def _last_seen(self, last: Any, places: Slots) -> Rows:
        if not isinstance(last, list) and getattr(last, "dtype", None) != np.dtype(object):
            return self._seen(last, places)
        rows = [self._parts(last[place]) for place in places]
        own = {k: self._tensor(np.stack([_array(row[k]) for row in rows])) for k in rows[0]}
        return own.get("", own)

    def _sent(self, action: Shaped[Tensor, "row ..."]) -> Any:
        space: Any = self._env.action_space
        is_box = isinstance(space, spaces.Box)
        dtype = np.float32 if is_box and space.dtype.kind != "f" else space.dtype
        own = action.numpy(force=True).reshape(-1, *space.shape)
        if not self._sim.idles:
            return own.astype(dtype, copy=False)
        idle = np.clip(0, space.low, space.high) if is_box else getattr(space, "start", 0)
        whole = np.full((self._width, *space.shape), idle, dtype)
        whole[self._slots] = own
        return whole if self._home is None else torch.from_numpy(whole).to(self._home)

    def _take_in(self, outcome: Outcome, rows: int, places: Slots, ended: np.ndarray) -> None:
        before, self._obs = self._obs, self._seen(outcome.obs, places)
        self._infos = _infos(outcome.info, rows, places)
        if not (self._sim.restarts and len(done := np.flatnonzero(ended))):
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
        if self._infos and isinstance(outcome.info, Mapping) and "final_info" in outcome.info:
            finals = _infos(outcome.info["final_info"], rows, places[done])
            for row, info in zip(done, finals or (), strict=False):
                self._infos[row] = info

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        if vars(self._sim)["turn"] is not self._turn:
            raise InputError(f"{self._env.name} is one simulator, and cannot run two batches.")
        self._steps += 1
        self._is_cut = self._steps >= self._cap
        with user_code.running(f"Step {self._steps} of {self._env.name}"):
            self._outcome = outcome = self._sim.step(self._sent(action), self._slots)
        rows = len(outcome.reward)
        places = self._places = self._slots if self._sim.idles else np.arange(rows)
        reward, ended = (_array(each).reshape(rows)[places] for each in outcome[1:3])
        self._ended = ended = ended.astype(bool)
        self._take_in(outcome, rows, places, ended)
        for key, by_slot in self._found.items():
            for slot, info in zip(self._slots.tolist(), self._infos or (), strict=False):
                if (value := info_entry(info, key)) is not None:
                    by_slot[slot].append(value)
        if self._is_cut and self._sim.one_seed and not ended.all():
            self._env.note_cut()
        return torch.from_numpy(reward.astype(float)), torch.from_numpy(ended | self._is_cut)

    def observe(self) -> Rows:
        return self._obs

    def infos(self) -> Sequence[Info] | None:
        return self._infos

    def timed_out(self) -> Bool[Tensor, " row"]:
        late: Any = self._steps >= (self._sim.time_limit or MAX_STEP_CAP)
        if self._outcome is not None and self._outcome.timed_out is not None:
            late = _array(self._outcome.timed_out).reshape(-1)[self._places].astype(bool)
        return torch.from_numpy(np.where(self._ended, late, self._is_cut))

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        entries, rows = self._env.entries, len(self._slots)
        found = {name: np.full(rows, np.nan) for name in (*entries, *map(had_column, self._found))}
        for row in np.flatnonzero(self._ended | self._is_cut) if entries else ():
            for name, entry in entries.items():
                values = self._found[entry.key][int(self._slots[row])]
                found[name][row], found[had_column(entry.key)][row] = entry.of(values), bool(values)
        return {name: torch.from_numpy(column) for name, column in found.items()}

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        kept = rows.numpy(force=True)
        self._slots, self._places = self._slots[kept], self._places[kept]
        self._ended, self._obs = self._ended[kept], take(self._obs, rows.to(self._device))
        self._infos = self._infos and [self._infos[row] for row in kept.tolist()]

    def close(self) -> None:
        if vars(self._sim)["turn"] is self._turn:
            self._sim.close()


class BatchedEnvironment(Adapter):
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
        self._settle(max_steps, own.time_limit)
        self.stepping = Stepping(own.is_pure, stays_here=True, rows_are_fixed=True)
        self._read({}, parse_info_readouts(info_readouts))

    def standing_for(self, twin: GymEnvironment) -> Self:
        """With what is known of the task that EnvPool copies, if that has its shapes."""
        if twin.observation_space.shape == self.observation_space.shape:
            self.twin, self.task, self.channel_names = twin, twin.task, twin.channel_names
        if twin.stepping.is_known:
            seconds = twin.stepping.seconds / ENVPOOL_SPEED
            self.max_rows = max(self.max_rows, round(SECONDS_OF_A_STEP / seconds))
            self.stepping = Stepping(True, seconds, self.max_rows)
        self.notes = (*twin.notes, f"This is EnvPool's {self.name}, with its own random starts.")
        return self

    def starts_of(self, seeds: Int[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
        """The seed that the simulator gets for each. The default seeds are its first rows."""
        first = np.where(seeds >= FIRST_SEED, FIRST_SEED, 0)
        return np.asarray(seeds - (seeds - first) % self.simulator.rows)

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
        for key in self.info_keys.missing(self.entries, readouts):
            raise InputError(f"No episode's info had {key!r}, as a number for each row.")
        if readouts["steps"].max() >= self.max_steps < (self.simulator.time_limit or np.inf):
            self.note_cut()
        return readouts

    def note_cut(self) -> None:
        add_note(self, f"Episodes of {self.name} were cut at {self.max_steps:,} steps.")

    def settings(self) -> dict[str, object]:
        """With one seed for all rows, their number is part of what an episode is."""
        own = super().settings() | {"simulator": type(self.simulator).__name__.lstrip("_").lower()}
        return own | ({"rows": self.max_rows} if self.simulator.one_seed else {})
