"""Conditions worth trying. Where the actions disagree suggests them, and never scores them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool, Float
from scipy.sparse.csgraph import connected_components

from hookedmesa.analyses.diff.hybrids import Choices, Clause, Inputs, Parts, Rule
from hookedmesa.analyses.diff.visits import Table, Visits

Values = Float[np.ndarray, " row"]
Chosen = Bool[np.ndarray, " row"]
T = TypeVar("T")
FEWEST_ROWS = 8
MOST_SIGNALS, MOST_PARTS, MOST_CHOICES, MOST_GROUPS = 24, 8, 6, 12
CORRELATED_FROM = 0.75


class TreeSplit(NamedTuple):
    """`fit` is the share of a target's variance that lies between the two sides."""

    fit: float
    clause: Clause


def in_turn(*lists: Iterable[T]) -> list[T]:
    """Every list's first, then every list's second, and so on, without repeats."""
    return list(dict.fromkeys(x for row in zip_longest(*lists) for x in row if x is not None))


def _between(ordered: Values, below: int, above: int) -> float:
    """A short decimal between two of the `ordered` values, so that a printed rule is the rule.

    It has three digits, or as many more as a hundredth of the values' range takes.
    """
    low, high = ordered[[below, above]].tolist()
    middle = (low + high) / 2
    digits = range(-int(math.log10(abs(middle) + 1)) - 1, 17)
    exact = next((r + 0.0 for n in digits if low < (r := round(middle, n)) <= high), high)
    scale = min(abs(exact) or 1.0, ordered[-1] - ordered[0])
    short = round(exact, max(0, 2 - math.floor(math.log10(scale))))
    return float(short if ordered[0] < short <= ordered[-1] else exact)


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


class Proposer:
    def __init__(self, visits: Visits) -> None:
        self.visits, self.time = visits, visits.signals.step_column
        self.table = _finite(visits.table)
        self._orders = np.argsort(self.table, axis=0, kind="stable").T
        self.varied: list[int] = np.flatnonzero(np.ptp(self.table, axis=0)).tolist()
        splits = self.splits(visits.disagreement, [c for c in self.varied if c != self.time])
        # Those on which the disagreement depends most come first.
        self.columns = [split.clause.column for split in splits[:MOST_SIGNALS]]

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
            cuts = cuts[(cuts >= FEWEST_ROWS) & (cuts < len(rows) - FEWEST_ROWS)]
            if len(cuts):
                below = _fit(cuts + 1, sums[cuts], target)
                above = _fit(len(rows) - cuts - 1, sums[-1] - sums[cuts], target)
                side, best = divmod(int(np.append(below, above).argmax()), len(cuts))
                threshold = _between(values, int(cuts[best]), int(cuts[best]) + 1)
                found.append(
                    TreeSplit((below, above)[side][best], Clause(column, not side, threshold))
                )
        return sorted(found, reverse=True)

    def box(self, target: Values, columns: list[int]) -> Rule | None:
        """The rule of one or two clauses that best picks out high values of `target`."""
        fits: dict[Rule, float] = {}
        for fit, clause in self.splits(target, columns)[:3]:
            fits[Rule.of(clause)] = fit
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

    def _narrowed(self, rule: Rule) -> list[Rule]:
        """A rule of one clause, with each second clause that seems worth trying."""
        [clause], inside = rule.clauses, rule.holds(self.table)
        columns = [self.time] if clause.column == self.time else self.columns
        differ = self.visits.disagreement
        contrast = np.where(inside, differ - differ[inside].sum() / max(1, inside.sum()), 0)
        splits = [split.clause for split in self.splits(contrast, columns, inside)]
        own = [self.at_quantile(clause.column, q, not clause.below, inside) for q in (0.5, 0.8)]
        halves = [
            self.at_quantile(split.column, 0.5, below, inside)
            for split in splits
            for below in (split.below, not split.below)
        ]
        seconds = [second for second in in_turn(splits, own, halves) if second]
        return [Rule.of(s) if s[:2] == clause[:2] else Rule.of(clause, s) for s in seconds]

    def neighbours(self, rule: Rule, factors: Iterable[float]) -> list[Rule]:
        """With a threshold moved, or with one more or one fewer."""
        fewer = [Rule.of(clause) for clause in rule.clauses]
        return in_turn(self.moved(rule, factors), fewer if len(fewer) > 1 else self._narrowed(rule))

    def actions(self) -> list[Parts | Choices]:
        better, worse = self.visits.actions
        if (total := better.shape[1]) > 1:
            order = np.argsort(-np.abs(better - worse).mean(axis=0))[:MOST_PARTS]
            return [Parts((int(part),), total) for part in order]
        if not self.visits.discrete:
            return []
        picks = np.hstack([worse, better])[self.visits.disagreement > 0].astype(int).tolist()
        return [Choices(*both) for both, _ in Counter(map(tuple, picks)).most_common(MOST_CHOICES)]

    def inputs(self) -> list[Inputs]:
        """Channels that move together or share a Dict key, and single ones or blocks of them."""
        keys, varied = self.visits.signals.keys, np.array([c for c in self.varied if c < self.time])
        if not len(varied):
            return []
        linked = np.abs(np.atleast_2d(np.corrcoef(self.table[:, varied].T))) >= CORRELATED_FROM
        labellings = connected_components(linked)[1], np.array(keys)[varied]
        groups = [varied[labels == label] for labels in labellings for label in np.unique(labels)]
        groups = sorted((g for g in groups if 1 < len(g) < len(varied)), key=len, reverse=True)
        blocks = np.array_split(varied, min(len(varied), MOST_GROUPS))
        return list(dict.fromkeys(Inputs(tuple(g.tolist())) for g in [*groups[:3], *blocks]))
