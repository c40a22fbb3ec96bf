"""What may be handed over: states, steps, parts of the action, or layers' weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool

from hookedmesa.analyses.diff.signals import Signals, Table
from hookedmesa.interventions.edits import Edit
from hookedmesa.interventions.intervention import Decider, JointCondition
from hookedmesa.policy.step import Step

_SCHEDULE_STREAM = 2


class Clause(NamedTuple):
    column: int
    below: bool
    threshold: float

    def holds(self, table: Table) -> Bool[np.ndarray, " row"]:
        return np.asarray((table[:, self.column] < self.threshold) == self.below)

    def flipped(self) -> "Clause":
        return self._replace(below=not self.below)


@dataclass(frozen=True)
class Rule:
    """One or two thresholds, all of which hold."""

    clauses: tuple[Clause, ...]

    @classmethod
    def of(cls, *clauses: Clause) -> Self:
        return cls(tuple(sorted(clauses)))

    @property
    def columns(self) -> frozenset[int]:
        return frozenset(clause.column for clause in self.clauses)

    def holds(self, table: Table) -> Bool[np.ndarray, " row"]:
        return np.asarray(self.clauses[0].holds(table) & self.clauses[-1].holds(table))

    def complement(self) -> Self | None:
        """The rule that holds wherever this one does not, if it can be written."""
        return self.of(self.clauses[0].flipped()) if len(self.clauses) == 1 else None


@dataclass(frozen=True)
class Parts:
    """Some of the `total` numbers in an action, at every step."""

    chosen: tuple[int, ...]
    total: int

    @property
    def share(self) -> float:
        return len(self.chosen) / self.total

    def complement(self) -> Self:
        return replace(self, chosen=tuple(n for n in range(self.total) if n not in self.chosen))


@dataclass(frozen=True)
class Choices:
    """The steps at which the worse policy picks one discrete action, and the better another."""

    worse: int
    better: int

    def edit(self, direction: int) -> Edit:
        old, new = (self.better, self.worse) if direction else (self.worse, self.better)
        return lambda own, donated: torch.where((own == old) & (donated == new), donated, own)


@dataclass(frozen=True)
class Layers:
    """Those of `total` weighted layers whose weights are swapped.

    `renormalised` is the first layer, if it brings along a normaliser that differs.
    """

    names: tuple[str, ...]
    total: int
    renormalised: str | None = None

    @property
    def share(self) -> float:
        return len(self.names) / self.total


@dataclass(frozen=True)
class Inputs:
    """Columns of `Signals` that are resampled at every step, while each policy acts alone."""

    columns: tuple[int, ...]
    share = 1.0


Candidate = Rule | Parts | Choices | Layers | Inputs


class Schedule(NamedTuple):
    """The control. Each episode reads a ring of hand-overs, from a place that its seed picks.

    A ring that joins a finding's own episodes has that finding's share and run lengths.
    """

    rescue: Bool[np.ndarray, " _rescue_step"]
    broken: Bool[np.ndarray, " _break_step"]

    @classmethod
    def at_random(cls, share: float) -> "Schedule":
        ring = np.random.default_rng(0).random(2**16) < share
        return cls(ring, ring)


@dataclass(frozen=True, eq=False)
class Where(JointCondition):
    """The `when` of a rule, or of all other steps."""

    rule: Rule
    signals: Signals
    inside: bool = True

    def inverted(self) -> Self:
        return replace(self, inside=not self.inside)

    @classmethod
    def together(cls, conditions: Sequence[Self]) -> Decider:
        if len({id(each.signals) for each in conditions}) > 1:
            return lambda step, which: np.choose(which, [each(step) for each in conditions])
        ends = np.array([[each.rule.clauses[0], each.rule.clauses[-1]] for each in conditions])
        columns, below, thresholds = ends[..., 0].astype(int), ends[..., 1] > 0, ends[..., 2]
        wanted, inside = set(columns.ravel().tolist()), np.array([e.inside for e in conditions])

        def decide(step: Step, which: np.ndarray) -> np.ndarray:
            table = conditions[0].signals.table(step, wanted)
            values = table[np.arange(len(which))[:, None], columns[which]]
            holds = ((values < thresholds[which]) == below[which]).all(axis=1)
            return np.asarray(holds == inside[which])

        return decide


@dataclass(frozen=True, eq=False)
class OnSchedule(JointCondition):
    """The `when` of one of a schedule's rings."""

    ring: Bool[np.ndarray, " _step"]

    def inverted(self) -> Self:
        return replace(self, ring=~self.ring)

    @classmethod
    def together(cls, conditions: Sequence[Self]) -> Decider:
        rings = [each.ring for each in conditions]
        sizes, joined = np.array(list(map(len, rings))), np.concatenate(rings)
        firsts = sizes.cumsum() - sizes

        def decide(step: Step, which: np.ndarray) -> np.ndarray:
            draws = step._replace(number=0).uniform(1, _SCHEDULE_STREAM)[:, 0].cpu().numpy()
            places = (draws * sizes[which]).astype(int) + step.number
            return np.asarray(joined[firsts[which] + places % sizes[which]])

        return decide
