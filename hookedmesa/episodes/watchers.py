"""What looks on while episodes run, and what keeps some of it."""

import copy
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.runner import Move
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, Tree, concatenated, leaves, mapped, take


class Watcher:
    """Sees every step of a sweep, and changes nothing.

    Attributes:
        sites: Those that it wants in each move.
        followers: Agents that see every step and do not act, whose moves it wants too.
        follows_critics: Whether their memory must include that of their critics.
        stride: How many steps apart it looks. Its followers then have no memory.
        sees_last: Whether `ended` is to be given the observations after the last steps.
    """

    sites: Sequence[str] = ()
    followers: Sequence[Agent] = ()
    follows_critics: bool = False
    stride: int = 1
    sees_last: bool = False

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        """The environment has not yet been sent the action."""

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        """It has."""

    def ended(
        self,
        step: Step,
        rows: Int[Tensor, " ended"],
        reward: Float[Tensor, " row"],
        seen: Rows | None,
        batch: Batch,
    ) -> None:
        """That was the last step of these rows. `seen` is what every row observes after it."""


class Log(Watcher):
    """A watcher that keeps nothing but `entries` and `sums`, and so can go to a worker.

    Each batch is given a `blank` one, which is handed to `take_in` afterwards.
    """

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.sums: dict[str, Float[np.ndarray, " _place"]] = {}

    def blank(self) -> Self:
        other = copy.copy(self)
        Log.__init__(other)
        return other

    def finish(self) -> None:
        """Its batch has ended. A few large tensors travel far more quickly than many small."""

    def take_in(self, other: Self) -> None:
        self.entries += other.entries
        for name, values in other.sums.items():
            self.add(name, np.arange(len(values)), values)

    def add(self, name: str, places: Int[np.ndarray, " row"], values: Any) -> None:
        """To the sums of the episodes at `places`, which rise."""
        self.sums[name] = self.total(name, int(places[-1]) + 1)
        with np.errstate(invalid="ignore"):
            self.sums[name][places] += values

    def total(self, name: str, episodes: int) -> Float[np.ndarray, " _place"]:
        """At least that many episodes' sums."""
        known = self.sums.get(name, np.zeros(0))
        return known if len(known) >= episodes else np.pad(known, (0, episodes - len(known)))


class RowLog(Log):
    """Each entry has the places of some rows, and what it keeps of them."""

    def finish(self) -> None:
        self.entries = [concatenated(self.entries)] if self.entries else []

    def by_episode(self) -> tuple[Int[Tensor, " row"], Tree]:
        """Both, with each episode's steps end to end."""
        places, values = mapped(Tensor.cpu, concatenated(self.entries))
        places, order = places.sort(stable=True)
        return places, take(values, order)


class ActionLog(RowLog):
    def before(self, step: Step, move: Move, batch: Batch) -> None:
        self.entries.append((step.places, move.action))


def bytes_in(value: object) -> int:
    """Roughly, of an `info`."""
    inner = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return getattr(value, "nbytes", 0) or sys.getsizeof(value) + sum(map(bytes_in, inner))


class Sampled(NamedTuple):
    step: Step
    draws: Float[Tensor, " row"]
    values: Tree

    def below(self, share: float) -> "Sampled":
        rows = ((self.draws < share) & self.step.running).nonzero()[:, 0]
        if len(rows) == len(self.draws):
            return self
        return Sampled(self.step.only(rows), self.draws[rows], take(self.values, rows))

    @property
    def row_bytes(self) -> int:
        parts = leaves((self.step.obs, self.values))
        return sum(part[0].nbytes for part in parts) + sum(
            map(bytes_in, (self.step.infos or ())[:1])
        )


class StepSample(Log):
    """Keeps every step of every episode, or an even share of them once they no longer fit.

    Which it keeps depends on their seeds and numbers, and not on how they were batched.

    Args:
        most_bytes: Of what it keeps.
        most_rows: Likewise.
        share: The most that it keeps, of all steps.
        stream: Of `Step.uniform`.
        steps: How many of each episode's first steps may be kept.
    """

    entries: list[Sampled]
    keeps_infos = False

    def __init__(
        self,
        most_bytes: int = 2**62,
        most_rows: int = 2**62,
        share: float = 1.0,
        stream: int = 1,
        steps: int = 2**62,
    ) -> None:
        super().__init__()
        self._most_bytes, self._most_rows = most_bytes, most_rows
        self._share, self._stream, self._steps = share, stream, steps

    def read(self, step: Step, move: Move) -> Tree:
        """What it keeps beside each step."""
        return ()

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        kept = step if self.keeps_infos else step._replace(infos=None)
        draws = step.uniform(1, self._stream)[:, 0]
        # The very first is always kept, so that there is one.
        if step.number == 0 and step.places[0] == 0:
            draws[0] = 0
        if step.number < self._steps:
            self._keep([Sampled(kept, draws, self.read(step, move))])

    def _keep(self, entries: Sequence[Sampled]) -> None:
        self._rows: int = self._rows if self.entries else 0
        for entry in (each.below(self._share) for each in entries):
            if len(entry.draws):
                self.entries.append(entry)
                self._rows += len(entry.draws)
        if self.entries:
            room = min(self._most_rows, self._most_bytes // self.entries[-1].row_bytes)
            if self._rows > max(1, room):
                earlier, self.entries, self._share = self.entries, [], 0.6 * self._share
                self._keep(earlier)

    def take_in(self, other: Self) -> None:
        self._share = min(self._share, other._share)
        arrived, self.entries, other.entries = [*self.entries, *other.entries], [], []
        self._keep(arrived)
        super().take_in(other)

    def joined(self) -> tuple[Int[Tensor, " row"], Int[Tensor, " row"], Tree]:
        """Each step's place and number, with its observation, mask and values, by episode."""
        rows = (
            (s.places, torch.full_like(s.places, s.number), (s.obs, s.mask, values))
            for s, _, values in self.entries
        )
        places, numbers, rest = concatenated(list(rows))
        return take((places, numbers, rest), (places * 2**20 + numbers).argsort())  # type: ignore[no-any-return]
