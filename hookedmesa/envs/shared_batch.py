"""A batch in which rows of one seed share a simulator for as long as they act alike.

Most arms of an ablation never leave their baseline. Box2D and MuJoCo cannot be copied, so a row
that does leave gets a new simulator, which is sent the same actions again. That costs what it
would have cost never to share.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.gym_batch import Episode, GymBatch, Readout
from hookedmesa.envs.protocol import DidNotRepeatError
from hookedmesa.envs.simulators import Simulators
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, take


class SharedBatch(GymBatch):
    def __init__(
        self, simulators: Simulators, seeds: list[int], readouts: Mapping[str, Readout], cap: int
    ) -> None:
        distinct, self._episode_of = np.unique(seeds, return_inverse=True)
        super().__init__(simulators, distinct.tolist(), readouts, cap)
        self._seeds, self._begin = (
            np.array(seeds),
            partial(Episode, simulators, readouts=readouts, cap=cap),
        )
        # Each row's place in each step's actions, which are kept while any rows share.
        self._places = np.arange(len(seeds))
        self._history: list[np.ndarray] = []
        self._width = len(seeds)
        self._elect()

    def _elect(self) -> None:
        """Each episode's first row gives its action."""
        self._leaders = np.unique(self._episode_of, return_index=True)[1]
        self._index = torch.from_numpy(self._episode_of)

    def _play_again(self, row: int) -> None:
        original = self._episodes[self._episode_of[row]]
        self._episodes.append(again := self._begin(int(self._seeds[row])))
        for action in self._as_sent(np.array([past[self._places[row]] for past in self._history])):
            if again.running:
                again.step(action)
        now, then = ((each.obs, each.total, each.running) for each in (again, original))
        if not data_equivalence(now, then, exact=True):
            raise DidNotRepeatError

    def _part_ways(self, actions: Shaped[np.ndarray, "row ..."]) -> None:
        flat = np.ascontiguousarray(actions).reshape(len(actions), -1).view(np.uint8)
        leaving = np.flatnonzero((flat != flat[self._leaders[self._episode_of]]).any(axis=1))
        branches: dict[tuple[int, bytes], int] = {}
        for row in leaving.tolist():
            branch = int(self._episode_of[row]), flat[row].tobytes()
            if branch not in branches:
                branches[branch] = len(self._episodes)
                self._play_again(row)
            self._episode_of[row] = branches[branch]
        if branches:
            self._elect()

    def _send(self, actions: Shaped[np.ndarray, "row ..."]) -> Float[np.ndarray, " row"]:
        if len(self._episodes) < len(actions):
            self._part_ways(actions)
            self._history.append(np.zeros((self._width, *actions.shape[1:]), actions.dtype))
            self._history[-1][self._places] = actions
        return super()._send(actions[self._leaders])[self._episode_of]

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return super().running[self._index]

    def observe(self) -> Rows:
        return take(super().observe(), self._index)  # type: ignore[no-any-return]

    def infos(self) -> Sequence[Info]:
        return [self._episodes[episode].info for episode in self._episode_of.tolist()]

    def masks(self) -> Bool[Tensor, "row output"]:
        return super().masks()[self._index]

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        return {name: values[self._index] for name, values in super().readouts().items()}

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        kept = rows.numpy()
        episodes, self._episode_of = np.unique(self._episode_of[kept], return_inverse=True)
        super().keep(torch.from_numpy(episodes))
        self._seeds, self._places = self._seeds[kept], self._places[kept]
        self._elect()
