"""The search: many candidates on a few seeds, and ever fewer on more. It only nominates.

Each kind's search is a generator that yields what it wants run, so that all share their batches.
"""

import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

import numpy as np

from hookedmesa.analyses.diff.bench import Bench
from hookedmesa.analyses.diff.candidates import Candidate, Condition, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.ledger import Ledger
from hookedmesa.analyses.diff.merit import LARGEST_SHARE, hand_over_merit, reliance_merit
from hookedmesa.analyses.diff.proposals import Proposer, in_turn

C = TypeVar("C", bound=Candidate)
# Yields how many seeds each candidate is wanted on, and returns its candidates, best first.
Racing = Generator[dict[Candidate, int], None, list[C]]
# What a second threshold must add, and the most that a rule gains by following a sharp edge in
# the disagreement, which places a threshold more finely than episodes can.
CLAUSE_COST, EDGE_BONUS = 0.03, 0.15
WORTH_SCORING = 0.1
# A search with more than this leaves enough to score one more region.
AMPLE_EPISODES = 2000
# What a candidate must carry here, to be likely to count as localized on other seeds.
ENOUGH = 0.8
# The correlation over states from which two rules are not worth running both.
SAME_FROM = 0.96
# Each round's changes to a threshold's odds, its part of the episodes, and its starting rules.
REFINEMENTS = (
    ((0.4, 2.5, 0.15), 0.5, 2),
    ((0.55, 0.3, 1.6, 3), 0.3, 1),
    ((0.7, 0.45, 1.4), 0.2, 1),
)


class Search:
    """
    Args:
        bench: Runs the episodes.
        seeds: Those that its visits were made on.
        episodes: The most that the search may run.
    """

    def __init__(self, bench: Bench, seeds: Sequence[int], episodes: int) -> None:
        self.ledger, self.proposer = Ledger(bench, seeds), Proposer(bench.visits)
        self.episodes = self._left = episodes
        first = min(max(round(6 * math.sqrt(episodes / 1500)), 3), len(seeds) // 5)
        self.few, self.more, self.most = first, round(2.5 * first), min(6 * first, len(seeds))
        self.edges: dict[Rule, float] = {}

    def merit(self, candidate: Candidate) -> float:
        guess = self.ledger.guesses[candidate]
        if isinstance(candidate, Inputs):
            return reliance_merit(guess.first, guess.second)
        if self.ledger.shares(candidate).max() > LARGEST_SHARE:
            return -math.inf
        merit = hand_over_merit(*guess)
        if isinstance(candidate, Rule):
            merit *= 1 + EDGE_BONUS * self.edges.get(candidate, 0.0)
            # Of two rules that do as well, that on what the policies see is the better account.
            derived = max(candidate.columns) > self.proposer.time
            merit -= CLAUSE_COST * (len(candidate.clauses) - 1 + derived)
        return merit

    def _unlike(self, rules: Iterable[Rule], limit: float = 0.7) -> list[Rule]:
        """Without those that hold on much the same states as an earlier one, or on the rest."""
        kept: dict[Rule, np.ndarray] = {}
        for rule in rules:
            inside = rule.holds(self.ledger.states).astype(float)
            inside -= inside.mean()
            inside /= np.linalg.norm(inside) or 1.0
            if all(abs(inside @ other) < limit for other in kept.values()):
                kept[rule] = inside
        return list(kept)

    def _ranked(self, candidates: Iterable[C], depth: int, portion: float) -> Racing[C]:
        """Run as many as a `portion` of the episodes allows, in order."""
        left, chosen = min(portion * self.episodes, self._left), dict[C, int]()
        for each in candidates:
            mirror = each.complement() if isinstance(each, Condition) else None
            if each not in chosen and (cost := self.ledger.cost(each, depth)) <= left:
                left, self._left = left - cost, self._left - cost
                chosen |= dict.fromkeys([each] if mirror is None else [each, mirror], depth)
        yield {**chosen}  # type: ignore[dict-item]
        return sorted(chosen, key=self.merit, reverse=True)

    def _race(self, candidates: Iterable[C], portion: float, held: Sequence[C] = ()) -> Racing[C]:
        """Two rounds. Those that are `held` go straight to the second."""
        first = yield from self._ranked(candidates, self.few, 0.6 * portion)
        ahead = [*held, *first[: max(2, len(first) // 3)]]
        return (yield from self._ranked(ahead, self.more, 0.4 * portion)) or first

    def _suggested(self, columns: list[int], most: int) -> list[Rule]:
        """Where the actions disagree, and where they do so on the seeds that hold the gap."""
        visits, proposer = self.proposer.visits, self.proposer
        differ = visits.disagreement
        costly = differ * np.maximum(self.ledger.gaps, 0)[visits.episodes] * visits.drivers
        sharp = proposer.peeled(differ, columns, most)
        self.edges |= sharp
        weighted = proposer.peeled(costly, columns, most // 2)
        by_part = [proposer.peeled(part, columns, 1) for part in visits.disagreement_by_part()]
        self.edges = {rule: fit for found in by_part for rule, fit in found.items()} | self.edges
        singles = [Rule.of(split.clause) for split in proposer.splits(differ, columns)]
        return in_turn(sharp, weighted, *by_part, singles)

    def _overlaps(self, best: Rule) -> list[Rule]:
        """If two thresholds each carry the gap, it probably lies where both hold."""
        time, guesses = {self.proposer.time}, self.ledger.guesses
        singles = [each for each in guesses if isinstance(each, Rule) and len(each.clauses) == 1]
        alike = [rule for rule in singles if (rule.columns == time) == (best.columns == time)]
        carrying = [r for r in alike if min(guesses[r][:2]) >= ENOUGH and self.merit(r) > 0]
        ranked = sorted(carrying, key=self.merit, reverse=True)
        sides = {rule.clauses[0][:2]: rule.clauses[0] for rule in self._unlike(ranked)[2::-1]}
        return [Rule.of(*both) for both in combinations(sides.values(), 2)]

    def _refined(self, leaders: list[Rule], portion: float) -> Racing[Rule]:
        """Move the leaders' thresholds, and add or drop one. If that helps, do it again."""
        for factors, part, kept in REFINEMENTS:
            if not leaders:
                break
            best, rules = leaders[0], self._unlike(leaders)[:kept]
            tried = in_turn(*(self.proposer.neighbours(rule, factors) for rule in rules))
            tried = [
                rule
                for rule in self._unlike([best, *self._overlaps(best), *tried], SAME_FROM)
                if rule != best
            ]
            leaders = (yield from self._race(tried, part * portion, leaders[:3])) or leaders
            if leaders[0] == best and (kept == 1 or min(self.ledger.guesses[best][:2]) >= 0.9):
                break
        return leaders

    def _regions(self, portion: float) -> Racing[Rule]:
        columns = self.proposer.columns
        grid = self.proposer.grid(columns, (0.5, 0.2, 0.8, 0.06, 0.94))
        rules = self._unlike(in_turn(self._suggested(columns, 4), grid), SAME_FROM)
        # A small region's effect is lost in the noise of a few seeds, so the rule that best fits
        # the disagreement is never dropped early.
        first = yield from self._race(rules, 0.47 * portion, rules[:1])
        leaders = yield from self._refined(first, 0.42 * portion)
        leaders = sorted(dict.fromkeys([*leaders, *first]), key=self.merit, reverse=True)
        finalists = in_turn(self._unlike(leaders, 0.9)[:3], self._unlike(leaders)[:3])
        close = [rule for rule in finalists if self.merit(rule) > self.merit(leaders[0]) - 0.25]
        close = in_turn(close[:4], [rule for rule in rules[:1] if self.merit(rule) > 0])
        ranked = yield from self._ranked(close * (len(close) > 1), self.most, 0.3 * portion)
        best = self._unlike([*ranked, *leaders])
        best = [rule for rule in best if rule == best[0] or not rule.columns & best[0].columns][:2]
        # That first rule often hands over little, so it adds little noise and is easy to confirm.
        spare = [rule for rule in rules[:1] if rule in self.ledger.runs]
        return self._unlike([*best, *spare * (self.episodes > AMPLE_EPISODES)])

    def takeovers(self) -> list[Rule]:
        """The better policy acts from some step on."""
        grid = self.proposer.grid([self.proposer.time], (0.15, 0.3, 0.5, 0.05, 0.75))
        return [Rule.of(rule.clauses[0].flipped()) for rule in grid]

    def _windows(self, portion: float) -> Racing[Rule]:
        rules = in_turn(self._suggested([self.proposer.time], 2), self.takeovers())
        leaders = yield from self._race(rules, portion)
        if leaders and self.merit(leaders[0]) >= 2 * WORTH_SCORING:
            leaders = yield from self._refined(leaders[:1], 0.7 * portion)
        return leaders[:1]

    def _actions(self, portion: float) -> Racing[Candidate]:
        singles = self.proposer.actions()
        leaders: list[Candidate] = [*(yield from self._race(singles, portion))]
        parts = [each for each in singles if isinstance(each, Parts) and each in self.ledger.runs]
        order = [each.chosen[0] for each in sorted(parts, key=self.merit, reverse=True)]
        unions = [Parts(tuple(sorted(order[:n])), parts[0].total) for n in range(2, len(order) - 1)]
        return (yield from self._race([*unions], portion / 2, leaders[:1]))[:1] or leaders[:1]

    def _inputs(self, portion: float) -> Racing[Inputs]:
        leaders = yield from self._race(self.proposer.inputs(), portion)
        if leaders and self.merit(leaders[0]) >= WORTH_SCORING:
            best = leaders[0].columns
            unions = [Inputs(tuple(sorted({*best, *other.columns}))) for other in leaders[1:2]]
            tried = [*unions, *(Inputs((column,)) for column in best)]
            tried = [each for each in tried if len(each.columns) < self.proposer.time]
            leaders = (yield from self._race(tried, 0.4 * portion, leaders[:2])) or leaders
        close = [each for each in leaders if self.merit(each) >= 0.9 * self.merit(leaders[0])]
        return sorted(close, key=lambda each: len(each.columns))[:1]

    def _weights(self, singles: Sequence[Layers], portion: float) -> Racing[Layers]:
        """Add one layer at a time to the best sets so far, until one carries the gap."""
        sets, order, best = list(singles), [each.names[0] for each in singles], list[Layers]()
        while leaders := (yield from self._race(sets, portion)):
            if carrying := [e for e in leaders if min(self.ledger.guesses[e][:2]) >= ENOUGH]:
                return carrying[:1]
            grown = (
                replace(base, names=tuple(n for n in order if n in (*base.names, name)))
                for base in leaders[:2]
                for name in order
                if name not in base.names
            )
            sets, portion = [each for each in grown if len(each.names) < each.total], 0.7 * portion
            best = sorted([*best, leaders[0]], key=self.merit)[-1:]
        return best

    def nominees(self, layers: Sequence[Layers], only_weights: bool) -> list[Candidate]:
        """The best of each kind, and a second region, if they seem worth scoring. Best first."""
        searches: list[Racing[Candidate]] = [self._weights(layers, 0.15)]  # type: ignore[list-item]
        if not only_weights:
            regions = self._regions(0.62 if layers else 0.74)
            searches += [self._actions(0.08), self._inputs(0.16), self._windows(0.1), regions]  # type: ignore[list-item]
        best: list[Candidate] = []
        while searches:
            wanted: dict[Candidate, int] = {}
            for search in list(searches):
                try:
                    wanted |= next(search)
                except StopIteration as finished:
                    best += finished.value
                    searches.remove(search)
            self.ledger.extend(wanted)
        inputs = [e for e in best if isinstance(e, Inputs) and self.merit(e) >= WORTH_SCORING]
        others = [e for e in best if not isinstance(e, Inputs) and self.merit(e) > -math.inf]
        others.sort(key=self.merit, reverse=True)
        least = max([WORTH_SCORING, *(self.merit(each) / 3 for each in others)])
        rest = [each for each in others[1:] if self.merit(each) >= least or type(each) is Layers]
        rest.sort(key=lambda each: type(each) is not Layers)
        return [*others[:1], *rest[:1], *inputs, *rest[1:]]
