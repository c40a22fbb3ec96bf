"""One batch whose simulators are shared among processes, while its policy stays in this one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.delegates import Delegate, delegates
from hookedmesa.envs.protocol import Batch, Environment
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, Tree, concatenated, take


def _report(batch: Batch) -> tuple[Tree, Sequence[Info]]:
    return (batch.running, batch.observe()), batch.infos() or ()


def _step(batch: Batch, action: Shaped[Tensor, "row ..."]) -> tuple[Any, ...]:
    return batch.step(action), *_report(batch)


def _masks(batch: Batch) -> Bool[Tensor, "row output"] | None:
    return batch.masks()


def _readouts(batch: Batch) -> dict[str, Shaped[Tensor, " row"]]:
    return batch.readouts()


def _after_keeping(batch: Batch, kept: Tensor | None, call: Callable[..., Any], *args: Any) -> Any:
    if kept is not None:
        batch.keep(kept)
    return call(batch, *args)


class ForkedBatch(Batch):
    """It gives just what `env.start(seeds)` does, since no episode affects another."""

    def __init__(
        self, env: Environment, processes: int, seeds: list[int], device: torch.device
    ) -> None:
        makers = [partial(env.start, seeds[n::processes], device) for n in range(processes)]
        # Which of a share's rows it has yet to be told to keep.
        self._kept: dict[Delegate, Tensor] = {}
        with ExitStack() as stack:
            self._delegates = stack.enter_context(delegates(makers))
            self._assign(np.arange(len(seeds)) % processes)
            self._take_in(*zip(*self._ask(_report), strict=True))
            self._stack = stack.pop_all()

    def _assign(self, owners: Int[np.ndarray, " row"]) -> None:
        self._owners = owners
        self._rows = {
            self._delegates[n]: torch.from_numpy(np.flatnonzero(owners == n))
            for n in np.unique(owners)
        }
        self._order = torch.cat(list(self._rows.values())).argsort()

    def _ask(self, call: Callable[..., Any], *by_row: Shaped[Tensor, "row ..."]) -> list[Any]:
        for share, rows in self._rows.items():
            share.ask(_after_keeping, self._kept.pop(share, None), call, *take(by_row, rows))
        return [share.answer() for share in self._rows]

    def _joined(self, parts: Sequence[Tree]) -> Tree:
        return take(concatenated(parts), self._order)

    def _take_in(self, reports: Sequence[Tree], infos: Sequence[Sequence[Info]]) -> None:
        self._running, self._obs = self._joined(reports)
        by_share = list(chain.from_iterable(infos))
        self._infos = [by_share[row] for row in self._order.tolist()]

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return torch.as_tensor(self._running)

    def observe(self) -> Rows:
        return cast(Rows, self._obs)

    def infos(self) -> Sequence[Info]:
        return self._infos

    def masks(self) -> Bool[Tensor, "row output"]:
        return torch.cat(self._ask(_masks))[self._order]

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        return dict(self._joined(self._ask(_readouts)))

    def step(self, action: Shaped[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        rewards, *reports = zip(*self._ask(_step, action.cpu()), strict=True)
        self._take_in(*reports)
        return torch.cat(rewards)[self._order]

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        for share, own in self._rows.items():
            self._kept[share] = self._kept.get(share, torch.arange(len(own)))[torch.isin(own, rows)]
        self._running, self._obs = take((self._running, self._obs), rows)
        self._infos = [self._infos[row] for row in rows.tolist()]
        self._assign(self._owners[rows.numpy()])

    def close(self) -> None:
        self._stack.close()
