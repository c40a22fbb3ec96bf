"""Conditions worth trying. Where the actions disagree suggests them, and never scores them."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
from scipy.sparse.csgraph import connected_components

from hookedmesa.analyses.diff.hybrids import Choices, Inputs, Parts
from hookedmesa.analyses.diff.visits import Visits
from hookedmesa.analyses.rules import Rule, Thresholds
from hookedmesa.analyses.search import in_turn
from hookedmesa.envs.protocol import Group

MOST_SIGNALS, MOST_PARTS, MOST_CHOICES, MOST_GROUPS = 24, 8, 6, 12
CORRELATED_FROM = 0.75


class Proposer(Thresholds):
    def __init__(self, visits: Visits) -> None:
        super().__init__(visits.table)
        self.visits, self.time = visits, visits.signals.step_column
        splits = self.splits(visits.disagreement, [c for c in self.varied if c != self.time])
        # Those on which the disagreement depends most come first.
        self.columns = [split.clause.column for split in splits[:MOST_SIGNALS]]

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
        better, worse = self.visits.scaled
        if (total := better.shape[1]) > 1:
            order = np.argsort(-np.abs(better - worse).mean(axis=0))[:MOST_PARTS]
            return [Parts((int(part),), total) for part in order]
        if not self.visits.discrete:
            return []
        picks = np.hstack([worse, better])[self.visits.disagreement > 0].astype(int).tolist()
        return [Choices(*both) for both, _ in Counter(map(tuple, picks)).most_common(MOST_CHOICES)]

    def inputs(self, named: Mapping[str, Group]) -> list[Inputs]:
        """Channels that are named together, move together or share a Dict key, and single ones or
        blocks of them."""
        keys, varied = self.visits.signals.keys, np.array([c for c in self.varied if c < self.time])
        if not len(varied):
            return []
        linked = np.abs(np.atleast_2d(np.corrcoef(self.table[:, varied].T))) >= CORRELATED_FROM
        labellings = connected_components(linked)[1], np.array(keys)[varied]
        groups = [varied[labels == label] for labels in labellings for label in np.unique(labels)]
        groups = sorted((g for g in groups if 1 < len(g) < len(varied)), key=len, reverse=True)
        blocks = np.array_split(varied, min(len(varied), MOST_GROUPS))
        places = self.visits.signals.channels
        given = (np.flatnonzero(np.isin(places, each.channels)) for each in named.values())
        every = (*filter(len, given), *groups[:3], *blocks)
        return list(dict.fromkeys(Inputs(tuple(each.tolist())) for each in every))
