"""The search: many candidates on a few seeds, and ever fewer on more. It only nominates."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from hookedmesa.analyses.diff.bench import Bench, Ledger
from hookedmesa.analyses.diff.candidates import Candidate, Condition, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.merit import CARRIES, hand_over_merit, reliance_merit
from hookedmesa.analyses.diff.proposals import Proposer, in_turn

C = TypeVar("C", bound=Candidate)
# What a second threshold must add, and the most that a rule gains by following a sharp edge in
# the disagreement, which places a threshold more finely than episodes can.
CLAUSE_COST, EDGE_BONUS = 0.03, 0.15
WORTH_SCORING = 0.1


class Search:
    """
    Args:
        bench: Runs the episodes.
        seeds: Those that its visits were made on.
        episodes: The most that the search may run.
    """

    def __init__(self, bench: Bench, seeds: Sequence[int], episodes: int) -> None:
        alone = bench.scores(bench.visits.totals)
        if not bench.trial.env.repeats:
            alone = np.repeat(alone.mean(axis=1, keepdims=True), len(seeds), axis=1)
        self.gaps = alone[0] - alone[1]
        # Seeds with a wide gap say the most about it.
        order = np.argsort(-self.gaps, kind="stable")
        self.ledger = Ledger(bench, [seeds[index] for index in order], alone[:, order])
        self.bench, self.episodes, self._end = bench, episodes, bench.budget.spent + episodes
        first = min(max(round(6 * math.sqrt(episodes / 1500)), 3), len(seeds) // 5)
        self.few, self.more, self.most = first, round(2.5 * first), min(6 * first, len(seeds))
        self.proposer = Proposer(bench.visits)
        self.edges: dict[Rule, float] = {}

    def merit(self, candidate: Candidate, depth: int) -> float:
        directions = self.ledger.directions(candidate, depth)
        if isinstance(candidate, Inputs):
            return reliance_merit(*directions) - 0.02 * math.log2(len(candidate.columns))
        merit = hand_over_merit(*directions, self.ledger.runs[candidate].first(depth).share)
        if isinstance(candidate, Rule):
            merit *= 1 + EDGE_BONUS * self.edges.get(candidate, 0.0)
            merit -= CLAUSE_COST * (len(candidate.clauses) - 1)
        return merit

    def ranked(self, candidates: Iterable[C], depth: int, portion: float) -> list[C]:
        """Run as many as a `portion` of the episodes allows, in order, and put the best first."""
        left = min(portion * self.episodes, self._end - self.bench.budget.spent)
        chosen: dict[C, None] = {}
        for each in candidates:
            other = each.complement() if isinstance(each, Condition) else None
            cost = 0 if each in chosen or other in chosen else self.ledger.cost(each, depth)
            if cost <= left:
                left -= cost
                chosen |= dict.fromkeys([each] if other is None else [each, other])
        self.ledger.extend(chosen, depth)
        return sorted(chosen, key=lambda each: -self.merit(each, depth))

    def race(self, candidates: Iterable[C], portion: float, held: Sequence[C] = ()) -> list[C]:
        """Two rounds, in which the second also has the `held` ones."""
        first = self.ranked(candidates, self.few, 0.6 * portion)
        ahead = [*held, *first[: max(2, len(first) // 3)]]
        return self.ranked(ahead, self.more, 0.4 * portion) or first

    def _suggested(self, columns: list[int], most: int) -> list[Rule]:
        """Where the actions disagree, and where they do so on the seeds that hold the gap."""
        visits, proposer = self.bench.visits, self.proposer
        differ = visits.disagreement
        costly = differ * np.maximum(self.gaps, 0)[visits.episodes] * visits.drivers
        sharp = proposer.peeled(differ, columns, most)
        self.edges |= sharp
        weighted = proposer.peeled(costly, columns, most // 2)
        singles = [Rule.of(split.clause) for split in proposer.splits(differ, columns)]
        return in_turn(sharp, weighted, singles)

    def _refined(self, leaders: list[Rule], portion: float) -> list[Rule]:
        """Move the leaders' thresholds and add a second one, then move them again by less."""
        proposer = self.proposer
        for factors, part, kept in (((0.4, 2.5, 0.15), 0.6, 2), ((0.6, 1.6, 0.3, 3), 0.4, 1)):
            neighbours = [
                in_turn(
                    proposer.moved(rule, factors),
                    [Rule.of(clause) for clause in rule.clauses]
                    if len(rule.clauses) > 1
                    else proposer.narrowed(rule),
                )
                for rule in _unlike(leaders)[:kept]
            ]
            leaders = self.race(in_turn(*neighbours), part * portion, leaders[:3]) or leaders
        return leaders

    def regions(self, portion: float) -> list[Rule]:
        columns = self.proposer.columns
        grid = self.proposer.grid(columns, (0.5, 0.2, 0.8, 0.06, 0.94))
        leaders = self.race(in_turn(self._suggested(columns, 4), grid), 0.5 * portion)
        leaders = self._refined(leaders, 0.4 * portion)
        finalists = in_turn(leaders[:2], _unlike(leaders)[:3])
        return _unlike(self.ranked(finalists, self.most, 0.12 * portion) or leaders)

    def takeovers(self) -> list[Rule]:
        """The better policy acts from some step on."""
        grid = self.proposer.grid([self.proposer.time], (0.05, 0.15, 0.3, 0.5, 0.75))
        return [Rule.of(rule.clauses[0].flipped()) for rule in grid]

    def windows(self, portion: float) -> list[Rule]:
        rules = in_turn(self.takeovers(), self._suggested([self.proposer.time], 2))
        leaders = self.race(rules, 0.6 * portion)
        if not leaders or self.merit(leaders[0], self.more) < WORTH_SCORING:
            return leaders
        return self._refined(leaders[:1], 0.6 * portion)

    def actions(self, portion: float) -> Sequence[Candidate]:
        leaders = self.race(self.proposer.actions(), portion)
        parts = [p for p in self.ledger.runs if isinstance(p, Parts) and len(p.chosen) == 1]
        if len(parts) < 4:
            return leaders
        order = [p.chosen[0] for p in sorted(parts, key=lambda p: -self.merit(p, self.few))]
        unions = [Parts(tuple(sorted(order[:n])), parts[0].total) for n in range(2, len(order) - 1)]
        return self.ranked([*leaders[:1], *unions], self.more, portion / 2) or leaders

    def inputs(self, portion: float) -> list[Inputs]:
        leaders = self.race(self.proposer.inputs(), 1.3 * portion)
        if not leaders or self.merit(leaders[0], self.more) < WORTH_SCORING:
            return leaders
        best = leaders[0].columns
        singles = [Inputs((column,)) for column in best]
        unions = [Inputs(tuple(sorted({*best, *other.columns}))) for other in leaders[1:2]]
        tried = [each for each in [*unions, *singles] if len(each.columns) < self.proposer.time]
        return self.race(tried, 0.4 * portion, leaders[:1]) or leaders

    def weights(self, singles: Sequence[Layers], portion: float) -> list[Layers]:
        """Add one layer at a time to the best sets so far, until one carries the gap."""
        sets, order = list(singles), [each.names[0] for each in singles]
        while leaders := self.race(sets, portion):
            carrying = [e for e in leaders if min(self.ledger.directions(e, self.more)) >= CARRIES]
            if carrying:
                return carrying
            grown = (
                replace(base, names=tuple(n for n in order if n in (*base.names, name)))
                for base in leaders[:2]
                for name in order
                if name not in base.names
            )
            sets, portion = [each for each in grown if len(each.names) < each.total], 0.6 * portion
        tried = [each for each in self.ledger.runs if isinstance(each, Layers)]
        return sorted(tried, key=lambda each: -self.merit(each, self.more))

    def nominees(self, layers: Sequence[Layers], only_weights: bool) -> list[Candidate]:
        """The best of each kind, and a second region, if they seem worth scoring. Best first."""
        best: list[Candidate] = [*self.weights(layers, 0.15)[:1]]
        if not only_weights:
            best += [*self.actions(0.07)[:1], *self.inputs(0.14)[:1], *self.windows(0.1)[:1]]
            left = (self._end - self.bench.budget.spent) / self.episodes
            best += self.regions(left)[:2]
        merits = {each: self.merit(each, self.most) for each in best}
        ordered = sorted(best, key=lambda each: (isinstance(each, Inputs), -merits[each]))
        return [each for n, each in enumerate(ordered) if n < 2 or merits[each] >= WORTH_SCORING]


def _unlike(rules: Sequence[Rule]) -> list[Rule]:
    """Without those that share a signal and a side with an earlier one."""
    kept: list[Rule] = []
    for rule in rules:
        taken = {clause[:2] for other in kept for clause in other.clauses}
        mirrors = any(rule.complement() == other for other in kept)
        kept += [rule] * (not mirrors and taken.isdisjoint(c[:2] for c in rule.clauses))
    return kept
