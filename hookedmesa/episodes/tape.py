"""The actions of scored episodes, so that any of them can be played again.

A seed is not enough for that. Sums round differently in batches of other sizes, and in a task such
as walking, the last digit of one action decides whether the agent falls.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.envs.record import Readouts


class Reel(NamedTuple):
    """A batch's episodes end to end, each from its place among the `starts`."""

    seeds: Int[np.ndarray, " episode"]
    readouts: Readouts
    starts: Int[np.ndarray, " episode"]
    actions: Shaped[np.ndarray, "step ..."]


@dataclass(frozen=True, eq=False)
class Tape:
    """Gains every episode that is run on one of its `seeds`."""

    seeds: list[int]
    reels: list[Reel] = field(default_factory=list, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        # A worker needs to know only what to keep.
        return Tape, (self.seeds,)

    def find(self, seed: int, readout: str, score: float) -> list[Shaped[Tensor, "_step ..."]]:
        """The actions of each episode of `seed` that had this score."""
        return [
            torch.from_numpy(reel.actions[reel.starts[row] :][: int(reel.readouts["steps"][row])])
            for reel in self.reels
            for row in np.flatnonzero((reel.seeds == seed) & (reel.readouts[readout] == score))
        ]
