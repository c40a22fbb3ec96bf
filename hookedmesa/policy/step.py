"""One step of a batch of episodes, as hooks, donors and conditions see it."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, UInt64
from torch import Tensor

from hookedmesa.policy.trees import Rows, take

Info = Mapping[str, Any]
# In an episode, the discrete action of a row whose network gave NaN.
NO_CHOICE = -(2**31)
RowIndex = slice | Int[Tensor, " _chosen"]


class Step(NamedTuple):
    """What a `when`, a donor or a signal receives: one step of a batch of episodes.

    Attributes:
        number: How many actions the episodes have taken.
        rows: Each row's position among the seeds that were asked for.
        seeds: Each row's seed.
        obs: What each row observes now, as the environment gives it.
        running: On an accelerator a finished row stays for a few steps, and is false here.
        arms: Which arm of a sweep each row belongs to.
        places: Each row's number in the whole sweep, which rises along the batch.
        infos: The `info` that came with each row's observation, if the environment has them.
        mask: The actions that each row may take, for a policy that keeps to masks.
    """

    number: int
    rows: Int[Tensor, " row"]
    seeds: Int[Tensor, " row"]
    obs: Rows
    running: Bool[Tensor, " row"]
    arms: Int[Tensor, " row"]
    places: Int[Tensor, " row"]
    infos: Sequence[Info] | None = None
    mask: Bool[Tensor, "row output"] | None = None

    def only(self, index: RowIndex) -> "Step":
        """The same step, for some of its rows."""
        infos = self.infos
        if infos is not None:
            infos = infos[index] if isinstance(index, slice) else [infos[i] for i in index.tolist()]
        return Step(
            self.number,
            self.rows[index],
            self.seeds[index],
            take(self.obs, index),
            self.running[index],
            self.arms[index],
            self.places[index],
            infos,
            None if self.mask is None else self.mask[index],
        )

    def uniform(self, width: int, stream: int = 0) -> Float[Tensor, "row width"]:
        """Random numbers between 0 and 1 that depend only on the seed, the step and `stream`.

        So every arm draws the same ones, whatever else is in its batch.
        """
        state = _mixed(self.seeds.cpu().numpy().astype(np.uint64) << np.uint64(32) | self.number)
        counters = np.arange(width, dtype=np.uint64) + np.uint64(stream << 32)
        bits = _mixed(state[:, None] ^ _mixed(counters)) >> np.uint64(12)
        return torch.from_numpy((bits + 0.5) / 2**52).to(self.seeds.device)


def _mixed(state: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """SplitMix64's output function."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(state ^ state >> np.uint64(31))


current_step: ContextVar[Step | None] = ContextVar("current_step", default=None)
