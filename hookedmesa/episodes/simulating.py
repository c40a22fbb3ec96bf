"""Starting an environment's batch for the loop, so that equal episodes are simulated once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa.envs.gym_batch import snapshot
from hookedmesa.envs.protocol import Batch, Stepped
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, leaves, take


class _Through(Batch):
    """Another batch, with each thing that it gives for its rows passed through `_given`."""

    def __init__(self, inner: Batch) -> None:
        self._inner = inner

    def _given(self, what: str, value: Any) -> Any:
        raise NotImplementedError

    def observe(self) -> Rows:
        return self._given("observe", self._inner.observe())  # type: ignore[no-any-return]

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        return dict(self._given("readouts", self._inner.readouts()))

    def state(self) -> dict[str, Shaped[Tensor, "row ..."]]:
        return dict(self._given("state", self._inner.state()))

    def masks(self) -> Bool[Tensor, "row output"] | None:
        return None if (own := self._inner.masks()) is None else self._given("masks", own).bool()

    def timed_out(self) -> Bool[Tensor, " row"] | None:
        return None if (late := self._inner.timed_out()) is None else self._given("timed_out", late)

    def close(self) -> None:
        self._inner.close()


class _UsersBatch(_Through):
    """It may give NumPy arrays, refill them later, or lose count of its rows."""

    def __init__(self, inner: Batch, rows: int) -> None:
        super().__init__(inner)
        self._rows, self._takes_tensors = rows, bool(leaves(inner.observe()))

    def _given(self, what: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._given(what, part) for key, part in value.items()}
        own = value.clone() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        if own.shape[:1] != (self._rows,) or (own.ndim > 1 and what in ("step", "readouts")):
            raise InputError(
                f"{type(self._inner).__name__}.{what} gave shape {tuple(own.shape)}, for a batch "
                f"of {self._rows} rows."
            )
        return own[:, None] if what == "observe" and own.ndim == 1 else own

    def infos(self) -> Sequence[Info] | None:
        return snapshot(self._inner.infos())  # type: ignore[no-any-return]

    def _own_kind(self, value: Tensor) -> Any:
        return value.clone() if self._takes_tensors else value.numpy(force=True).copy()

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        stepped = self._inner.step(self._own_kind(action))
        reward, ended = (self._given("step", part) for part in stepped)
        return reward.double(), ended.bool()

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._inner.keep(self._own_kind(rows))
        self._rows = len(rows)


class _SharedBatch(_Through):
    """Rows of one seed are one row of the inner batch for as long as they act alike.

    Most arms of an ablation never leave their baseline, and no branch leaves before its moment.
    """

    def __init__(self, inner: Batch, episode_of: Int[np.ndarray, " row"]) -> None:
        super().__init__(inner)
        self._assign(episode_of)

    def _assign(self, episode_of: Int[np.ndarray, " row"]) -> None:
        """Each inner row takes the action of the first row that it stands for."""
        self._episode_of, self._index = episode_of, torch.from_numpy(episode_of)
        self._leaders = np.unique(episode_of, return_index=True)[1]

    def _given(self, what: str, value: Any) -> Any:
        return take(value, self._index)

    def infos(self) -> Sequence[Info] | None:
        infos = self._inner.infos()
        return infos and [infos[episode] for episode in self._episode_of.tolist()]

    def _part_ways(self, actions: Shaped[np.ndarray, "row ..."]) -> None:
        flat = np.ascontiguousarray(actions).reshape(len(actions), -1).view(np.uint8)
        leaving = np.flatnonzero((flat != flat[self._leaders[self._episode_of]]).any(axis=1))
        episode_of, count = self._episode_of.copy(), len(self._leaders)
        copies: dict[tuple[int, bytes], int] = {}
        for row in leaving.tolist():
            way = int(episode_of[row]), flat[row].tobytes()
            episode_of[row] = copies.setdefault(way, count + len(copies))
        if copies:
            self._inner.keep(torch.tensor([*range(count), *(episode for episode, _ in copies)]))
            self._assign(episode_of)

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        actions = action.numpy()
        if len(self._leaders) < len(actions):
            self._part_ways(actions)
        reward, ended = self._inner.step(torch.from_numpy(actions[self._leaders]))
        return reward[self._index], ended[self._index]

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        episodes, episode_of = np.unique(self._episode_of[rows.numpy()], return_inverse=True)
        self._inner.keep(torch.from_numpy(episodes))
        self._assign(episode_of)


def start_batch(trial: Trial, seeds: list[int], has_branches: bool = False) -> Batch:
    env = trial.env
    # A simulator that steps all its rows in one call gains too little, short of branches.
    is_worth_it = (has_branches or env.stepping.seconds) and len(set(seeds)) < len(seeds)
    shares = is_worth_it and env.copies_rows and env.repeats and trial.device.type == "cpu"
    distinct, episode_of = np.unique(seeds, return_inverse=True)
    batch = env.start(begun := distinct.tolist() if shares else seeds, trial.device)
    if not type(batch).__module__.startswith("hookedmesa."):
        batch = _UsersBatch(batch, len(begun))
    return _SharedBatch(batch, episode_of) if shares else batch
