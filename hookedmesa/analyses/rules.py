"""Rules of one or two thresholds on signals: what they say, and how they are fitted."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.analyses.signals import Signals, Table
from hookedmesa.envs.channels import spoken
from hookedmesa.interventions.intervention import Decider, JointCondition
from hookedmesa.policy.step import Step

Values = Float[np.ndarray, " row"]
Chosen = Bool[np.ndarray, " row"]


class Clause(NamedTuple):
    column: int
    below: bool
    threshold: float

    def holds(self, table: Table) -> Bool[np.ndarray, " row"]:
        return np.asarray((table[:, self.column] < self.threshold) == self.below)

    def flipped(self) -> "Clause":
        return self._replace(below=not self.below)

    def to_json(self, signals: Signals) -> dict[str, object]:
        label, named = signals.labels[self.column], dict[str, object]()
        if self.column < len(signals.channels):
            named = {"channel": signals.channels[self.column], "label": label}
        test = {"op": "<" if self.below else ">=", "threshold": self.threshold}
        return (named or {"name": label}) | test

    def words(self, signals: Signals, verb: str = "is") -> str:
        """The verb `moves` stands for drops or rises."""
        if verb == "moves":
            verb = "drops" if self.below else "rises"
        side = f"{verb} {'below' if self.below else 'above'}".strip()
        return f"{spoken(signals.labels[self.column])} {side} {self.threshold:.10g}"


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

    def to_json(self, signals: Signals) -> list[dict[str, object]]:
        return [clause.to_json(signals) for clause in self.clauses]

    def words(self, signals: Signals, verb: str = "is") -> str:
        """Such as "torso height is below 0.7"."""
        return " and ".join(clause.words(signals, verb) for clause in self.clauses)


@dataclass(frozen=True, eq=False)
class Where(JointCondition):
    """The `when` of a rule, or of all other steps."""

    rule: Rule
    signals: Signals
    inside: bool

    @classmethod
    def together(cls, conditions: Sequence[Self], step: Step, own: Int[Tensor, " row"]) -> Decider:
        if len({id(each.signals) for each in conditions}) > 1:
            return lambda step: torch.stack([c(step) for c in conditions]).gather(0, own[None])[0]
        ends = [[(*e.rule.clauses[n], e.inside) for n in (0, -1)] for e in conditions]
        table = torch.tensor(ends, dtype=torch.float64, device=own.device)[own]
        columns, below, thresholds = table[..., 0].long(), table[..., 1] > 0, table[..., 2]
        inside, wanted = table[:, 0, 3] > 0, {end[0] for both in ends for end in both}

        def decide(step: Step) -> Bool[Tensor, " row"]:
            values = conditions[0].signals.on_device(step, wanted).gather(1, columns)
            return ((values < thresholds) == below).all(dim=1) == inside

        return decide


class TreeSplit(NamedTuple):
    """`fit` is the share of a target's variance that lies between the two sides."""

    fit: float
    clause: Clause


def _between(ordered: Values, below: int, above: int) -> float:
    """A short decimal between two of the `ordered` values, so that a printed rule is the rule.

    It has three digits, or as many more as it takes to resolve a hundredth of the values' range,
    and to stay inside it.
    """
    low, high = ordered[[below, above]].tolist()
    middle = (low + high) / 2
    digits = range(-int(math.log10(abs(middle) + 1)) - 1, 17)
    exact = next((r + 0.0 for n in digits if low < (r := round(middle, n)) <= high), high)
    scale = min(abs(exact) or 1.0, ordered[-1] - ordered[0])
    rounded = (round(exact, n) for n in range(max(0, 2 - math.floor(math.log10(scale))), 17))
    return float(next((each for each in rounded if ordered[0] < each <= ordered[-1]), exact))


def _finite(table: Table) -> Table:
    """With infinite readings put just beyond the others, and NaN above: no threshold is over it."""
    finite = np.isfinite(table)
    beyond = 2 * np.abs(np.where(finite, table, 0)).max(axis=0) + 1
    return np.where(finite, table, np.where(table < 0, -beyond, beyond))


def _fit(inside: np.ndarray, total: np.ndarray, target: Values) -> np.ndarray:
    """For sets of `inside` rows over which the target sums to `total`. Negative if it is low."""
    excess = total - inside * target.mean()
    scale = np.maximum(inside * (len(target) - inside) * target.var(), 1e-300)
    return np.asarray(excess * np.abs(excess) / scale)


class Thresholds:
    """Fits rules to the rows of a table. Each side of a threshold has over `margin` rows."""

    def __init__(self, table: Table, margin: int = 8) -> None:
        self.table, self._margin = _finite(table), margin
        self._orders = np.argsort(self.table, axis=0, kind="stable").T
        self.varied: list[int] = np.flatnonzero(np.ptp(self.table, axis=0)).tolist()

    def fit(self, rule: Rule, target: Values) -> float:
        inside = rule.holds(self.table)
        return float(_fit(inside.sum(), target[inside].sum(), target))

    def splits(
        self, target: Values, columns: Iterable[int], within: Chosen | None = None
    ) -> list[TreeSplit]:
        """For each column, the clause that best picks out high values of `target`, best first."""
        found = []
        for column in columns:
            rows = self._orders[column]
            rows = rows if within is None else rows[within[rows]]
            values, sums = self.table[rows, column], target[rows].cumsum()
            cuts = np.flatnonzero(values[1:] > values[:-1])
            cuts = cuts[(cuts >= self._margin) & (cuts < len(rows) - self._margin)]
            if len(cuts):
                below = _fit(cuts + 1, sums[cuts], target)
                above = _fit(len(rows) - cuts - 1, sums[-1] - sums[cuts], target)
                side, best = divmod(int(np.append(below, above).argmax()), len(cuts))
                threshold = _between(values, int(cuts[best]), int(cuts[best]) + 1)
                found.append(
                    TreeSplit((below, above)[side][best], Clause(column, not side, threshold))
                )
        return sorted(found, reverse=True)

    def beyond(self, column: int, below: bool, excluded: Chosen) -> Clause | None:
        """The widest clause that holds on none of the `excluded` rows, if it holds on any."""
        order = self._orders[column]
        values, own = self.table[order, column], self.table[excluded, column]
        if not len(own):
            return None
        cut = int(
            values.searchsorted(own.min()) if below else values.searchsorted(own.max(), "right")
        )
        return (
            Clause(column, below, _between(values, cut - 1, cut)) if 0 < cut < len(values) else None
        )

    def box(self, target: Values, columns: list[int], starts: Sequence[Clause] = ()) -> Rule | None:
        """The rule of one or two clauses that best picks out high values of `target`.

        Second clauses are sought for the best single ones, and for each of `starts`.
        """
        fits: dict[Rule, float] = {}
        best = {clause: fit for fit, clause in self.splits(target, columns)[:3]}
        for clause in (*best, *starts):
            fits[Rule.of(clause)] = best.get(clause, -math.inf)
            pair = [clause]
            for _ in range(3):
                inner = self.splits(target, columns, pair[0].holds(self.table))
                pair = [split.clause for split in inner[:1]] + pair[:1]
            if len({each[:2] for each in pair}) == 2:
                fits[Rule.of(*pair)] = 0.9 * self.fit(Rule.of(*pair), target)
        return max(fits, key=fits.__getitem__, default=None)

    def peeled(self, target: Values, columns: list[int], most: int) -> dict[Rule, float]:
        """Rules with their fits, each to the part of `target` that those before it leave."""
        found: dict[Rule, float] = {}
        while len(found) < most and target.any() and (rule := self.box(target, columns)):
            if rule in found or (fit := self.fit(rule, target)) < 0.02:
                break
            found[rule] = fit
            target = np.where(rule.holds(self.table), 0.0, target)
        return found

    def at_quantile(
        self, column: int, quantile: float, below: bool = True, within: Chosen | None = None
    ) -> Clause | None:
        """The clause that holds on about that share of the rows `within`."""
        values = np.sort(self.table[:, column] if within is None else self.table[within, column])
        cuts = np.flatnonzero(values[1:] > values[:-1])
        if not len(cuts):
            return None
        place = (quantile if below else 1 - quantile) * len(values)
        cut = int(cuts[np.abs(cuts - place).argmin()])
        # Any threshold within a hundredth of the rows will do, so a round one is taken.
        slack = int(0.02 * min(cut, len(values) - cut - 2))
        return Clause(column, below, _between(values, cut - slack, cut + 1 + slack))

    def grid(self, columns: list[int], quantiles: Iterable[float]) -> list[Rule]:
        clauses = (self.at_quantile(column, q) for q in quantiles for column in columns)
        return list(dict.fromkeys(Rule.of(clause) for clause in clauses if clause))

    def moved(self, rule: Rule, factors: Iterable[float]) -> Iterator[Rule]:
        """With one threshold moved, so that the odds of its holding change by each factor."""
        for factor in factors:
            for clause in rule.clauses:
                others = [other for other in rule.clauses if other != clause]
                within = others[0].holds(self.table) if others else np.ones(len(self.table), bool)
                share = clause.holds(self.table)[within].sum() / max(1, within.sum())
                odds = factor * share / (1 - share + factor * share)
                if new := self.at_quantile(clause.column, odds, clause.below, within):
                    yield Rule.of(new, *others)
