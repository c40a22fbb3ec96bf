"""What may be handed over: states, steps, parts of the action, or layers' weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.diff.signals import Signals, Table
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.edits import Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step

Action = Shaped[Tensor, "row ..."]
# From a step, each row's arm, and the better and the worse policy's actions if it needs them, to
# whether the condition holds on each row, or on each part of each row's action. Arm 2i is the
# rescue of condition i, and arm 2i + 1 its break.
Chooser = Callable[[Step, Int[np.ndarray, " row"], Sequence[Action]], Bool[np.ndarray, "row ..."]]
_SCHEDULE_STREAM = 2


class Condition(ABC):
    """Where the policy that does not drive acts."""

    needs_actions: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        """Decides for all of `conditions` at once."""

    def complement(self) -> Self | None:
        """The condition that holds wherever this one does not, if it can be written."""
        return None


class Clause(NamedTuple):
    column: int
    below: bool
    threshold: float

    def holds(self, table: Table) -> Bool[np.ndarray, " row"]:
        return np.asarray((table[:, self.column] < self.threshold) == self.below)

    def flipped(self) -> "Clause":
        return self._replace(below=not self.below)


@dataclass(frozen=True)
class Rule(Condition):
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
        return self.of(self.clauses[0].flipped()) if len(self.clauses) == 1 else None

    @classmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        ends = np.array([[rule.clauses[0], rule.clauses[-1]] for rule in conditions]).repeat(2, 0)
        columns, below, thresholds = ends[..., 0].astype(int), ends[..., 1] > 0, ends[..., 2]
        wanted = set(columns.ravel().tolist())

        def choose(step: Step, arms: np.ndarray, _: Sequence[Action]) -> np.ndarray:
            values = signals.table(step, wanted)[np.arange(len(arms))[:, None], columns[arms]]
            return np.asarray(((values < thresholds[arms]) == below[arms]).all(axis=1))

        return choose

    def intervention(self, donor: HookedMesaPolicy, signals: Signals) -> Intervention:
        def when(step: Step) -> Bool[np.ndarray, " row"]:
            return self.holds(signals.table(step, self.columns))

        return Intervention(ACTION, donor=Live(donor), when=when)


@dataclass(frozen=True)
class Parts(Condition):
    """Some of the `total` numbers in an action, at every step."""

    chosen: tuple[int, ...]
    total: int
    needs_actions = True

    def complement(self) -> Self:
        return replace(self, chosen=tuple(n for n in range(self.total) if n not in self.chosen))

    @classmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        masks = np.array([np.isin(range(each.total), each.chosen) for each in conditions])
        return lambda step, arms, actions: masks[arms // 2]

    def intervention(self, donor: HookedMesaPolicy, signals: Signals) -> Intervention:
        return Intervention(ACTION, Replace(self.chosen), Live(donor))


@dataclass(frozen=True)
class Choices(Condition):
    """The steps at which the worse policy picks one discrete action, and the better another."""

    worse: int
    better: int
    needs_actions = True

    @classmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        picks = np.array([(each.better, each.worse) for each in conditions])
        return lambda step, arms, actions: np.asarray(
            (torch.stack(list(actions), dim=1).flatten(1).cpu().numpy() == picks[arms // 2]).all(
                axis=1
            )
        )

    def intervention(self, donor: HookedMesaPolicy, signals: Signals) -> Intervention:
        def edit(own: Action, donated: Action) -> Action:
            return torch.where((own == self.worse) & (donated == self.better), donated, own)

        return Intervention(ACTION, edit, Live(donor))


@dataclass(frozen=True, eq=False)
class Schedule(Condition):
    """The control. Each episode reads a ring of hand-overs, from a place that its seed picks.

    A ring that joins a finding's own episodes has that finding's share and run lengths.
    """

    rescue: Bool[np.ndarray, " _rescue_step"]
    broken: Bool[np.ndarray, " _break_step"]

    @classmethod
    def at_random(cls, share: float) -> Self:
        ring = np.random.default_rng(0).random(2**16) < share
        return cls(ring, ring)

    @classmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        rings = [ring for each in conditions for ring in (each.rescue, each.broken)]
        sizes, joined = np.array(list(map(len, rings))), np.concatenate(rings)
        firsts = sizes.cumsum() - sizes

        def choose(step: Step, arms: np.ndarray, _: Sequence[Action]) -> np.ndarray:
            draws = step._replace(number=0).uniform(1, _SCHEDULE_STREAM)[:, 0].cpu().numpy()
            places = (draws * sizes[arms]).astype(int) + step.number
            return np.asarray(joined[firsts[arms] + places % sizes[arms]])

        return choose


@dataclass(frozen=True)
class Layers:
    """Those of `total` weighted layers whose weights are swapped.

    `renormalised` is the first layer, if it brings along a normaliser that differs.
    """

    names: tuple[str, ...]
    total: int
    renormalised: str | None = None


@dataclass(frozen=True)
class Inputs(Condition):
    """Columns of `Signals` that are resampled. It always holds, so each policy acts alone."""

    columns: tuple[int, ...]

    @classmethod
    def chooser(cls, conditions: Sequence[Self], signals: Signals) -> Chooser:
        return lambda step, arms, actions: np.ones(len(arms), dtype=bool)


Candidate = Rule | Parts | Choices | Layers | Inputs
