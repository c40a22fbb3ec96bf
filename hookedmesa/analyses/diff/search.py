"""Which candidates `diff` races, kind by kind, and which of them it nominates."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from hookedmesa.analyses.diff.candidates import Candidate, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.confirm import ALIKE_WITHIN
from hookedmesa.analyses.diff.hybrids import Hybrids
from hookedmesa.analyses.diff.proposals import Proposer, in_turn
from hookedmesa.analyses.diff.ranking import Ranking, complement
from hookedmesa.analyses.search import Race, Racing, Scores
from hookedmesa.stats.ratios import t_statistic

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
# The t statistic from which a rule is widened, and the further episodes that this may take.
CLEAR, WIDENING_PORTION = 2, 0.15


class Search:
    """
    Args:
        hybrids: Runs the episodes.
        seeds: Those that its visits were made on.
        episodes: The most that the search may run.
    """

    def __init__(self, hybrids: Hybrids, seeds: Sequence[int], episodes: int) -> None:
        self.hybrids, self.proposer = hybrids, Proposer(hybrids.visits)
        self.ranking = ranking = Ranking(hybrids, seeds)
        self.race = Race(self._run, ranking.merits, ranking.seeds, episodes, 2, complement)
        self.merit = self.race.merit

    def _run(self, jobs: Mapping[Candidate, Sequence[int]]) -> dict[Candidate, Scores]:
        found = {}
        for each, runs in zip(jobs, self.hybrids.run(list(jobs.items())), strict=True):
            found[each] = np.array(runs[:3])
            if (twin := complement(each)) is not None:
                found[twin] = np.array(runs.mirrored()[:3])
        return found

    def _unlike(self, rules: Iterable[Rule], limit: float = 0.7) -> list[Rule]:
        """Without those that hold on much the same states as an earlier one, or on the rest."""
        kept: dict[Rule, np.ndarray] = {}
        for rule in rules:
            inside = rule.holds(self.ranking.states).astype(float)
            inside -= inside.mean()
            inside /= np.linalg.norm(inside) or 1.0
            if all(abs(inside @ other) < limit for other in kept.values()):
                kept[rule] = inside
        return list(kept)

    def _suggested(self, columns: list[int], most: int) -> list[Rule]:
        """Where the actions disagree, and where they do so on the seeds that hold the gap."""
        visits, proposer = self.proposer.visits, self.proposer
        differ = visits.disagreement
        costly = differ * np.maximum(self.ranking.gaps, 0)[visits.episodes] * visits.drivers
        sharp = proposer.peeled(differ, columns, most)
        weighted = proposer.peeled(costly, columns, most // 2)
        by_part = [proposer.peeled(part, columns, 1) for part in visits.disagreement_by_part()]
        self.ranking.edges |= ChainMap(sharp, *by_part)
        singles = [Rule.of(split.clause) for split in proposer.splits(differ, columns)]
        return in_turn(sharp, weighted, *by_part, singles)

    def _tried_like(self, rule: Rule) -> list[Rule]:
        """The windows that were run if it is one, and otherwise the regions."""
        time, tried = {self.proposer.time}, [r for r in self.race.scores if isinstance(r, Rule)]
        return [each for each in tried if (each.columns == time) == (rule.columns == time)]

    def _overlaps(self, best: Rule) -> list[Rule]:
        """If two thresholds each carry the gap, it probably lies where both hold."""
        singles = [r for r in self._tried_like(best) if len(r.clauses) == 1]
        carrying = [r for r in singles if self.ranking.carried(r) >= ENOUGH and self.merit(r) > 0]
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
            leaders = (yield from self.race.halving(tried, part * portion, leaders[:3])) or leaders
            if leaders[0] == best and (kept == 1 or self.ranking.carried(best) >= 0.9):
                break
        return leaders

    def _gain(self, wider: Rule, rule: Rule) -> float:
        """How much more `wider` carries, beyond what states half as costly as the rule's would."""
        depth = min(map(self.ranking.depth, (wider, rule)))
        more, own = (self.ranking.effects(each, depth)[0] for each in (wider, rule))
        if min(map(t_statistic, more - own)) < CLEAR:
            return 0.0
        added, share = (each.holds(self.ranking.states).mean() for each in (wider, rule))
        return float((more - own).mean() - own.mean() * (added / (share or 1) - 1) / ALIKE_WITHIN)

    def _widened(self, rules: list[Rule]) -> Racing[Rule]:
        """If the worse policy wins some back elsewhere, a part of where it loses already makes up
        the whole gap. So thresholds move outward for as long as that adds more of the loss."""
        excess = {
            each: min(map(t_statistic, np.subtract(*self.ranking.effects(each))))
            for each in (self._tried_like(rules[0]) if rules else ())
        }
        if max(excess.values(), default=0) < CLEAR:
            return rules
        [rule], rival = rules, max(excess, key=excess.__getitem__)
        self.race.left = max(self.race.left, WIDENING_PORTION * self.race.episodes)
        for _ in range(3):
            moved = [rule, rival, *self.proposer.moved(rule, (3, 1.6))]
            ran = yield from self.race.heat(moved, self.race.more, WIDENING_PORTION)
            usable = [each for each in moved if each in ran and self.merit(each) > -math.inf]
            gains = {each: self._gain(each, rule) for each in usable if rule in ran}
            if max(gains.values(), default=0) <= 0:
                break
            rule = max(gains, key=gains.__getitem__)
        return [rule]

    def _regions(self, portion: float) -> Racing[Rule]:
        columns = self.proposer.columns
        grid = self.proposer.grid(columns, (0.5, 0.2, 0.8, 0.06, 0.94))
        rules = self._unlike(in_turn(self._suggested(columns, 4), grid), SAME_FROM)
        # A small region's effect is lost in the noise of a few seeds, so the rule that best fits
        # the disagreement is never dropped early.
        first = yield from self.race.halving(rules, 0.47 * portion, rules[:1])
        leaders = yield from self._refined(first, 0.42 * portion)
        leaders = sorted(dict.fromkeys([*leaders, *first]), key=self.merit, reverse=True)
        finalists = in_turn(self._unlike(leaders, 0.9)[:3], self._unlike(leaders)[:3])
        close = [rule for rule in finalists if self.merit(rule) > self.merit(leaders[0]) - 0.25]
        close = in_turn(close[:4], [rule for rule in rules[:1] if self.merit(rule) > 0])
        ranked = yield from self.race.heat(
            close if close[1:] else [], self.race.most, 0.3 * portion
        )
        best = self._unlike([*ranked, *leaders])
        best = [rule for rule in best if rule == best[0] or not rule.columns & best[0].columns][:2]
        # That first rule often hands over little, so it adds little noise and is easy to confirm.
        if self.race.episodes > AMPLE_EPISODES:
            best += [rule for rule in rules[:1] if rule in self.race.scores]
        return self._unlike([*(yield from self._widened(best[:1])), *best[1:]])

    def takeovers(self) -> list[Rule]:
        """The better policy acts from some step on."""
        grid = self.proposer.grid([self.proposer.time], (0.15, 0.3, 0.5, 0.05, 0.75))
        return [Rule.of(rule.clauses[0].flipped()) for rule in grid]

    def _windows(self, portion: float) -> Racing[Rule]:
        rules = in_turn(self._suggested([self.proposer.time], 2), self.takeovers())
        leaders = yield from self.race.halving(rules, portion)
        if leaders and self.merit(leaders[0]) >= 2 * WORTH_SCORING:
            leaders = yield from self._refined(leaders[:1], 0.7 * portion)
        return (yield from self._widened(leaders[:1]))

    def _actions(self, portion: float) -> Racing[Candidate]:
        singles = self.proposer.actions()
        leaders: list[Candidate] = [*(yield from self.race.halving(singles, portion))]
        parts = [each for each in singles if isinstance(each, Parts) and each in self.race.scores]
        order = [each.chosen[0] for each in sorted(parts, key=self.merit, reverse=True)]
        unions = [Parts(tuple(sorted(order[:n])), parts[0].total) for n in range(2, len(order) - 1)]
        return (yield from self.race.halving([*unions], portion / 2, leaders[:1]))[:1] or leaders[
            :1
        ]

    def _inputs(self, portion: float) -> Racing[Inputs]:
        singles = self.proposer.inputs() if self.hybrids.can_scramble else []
        leaders = yield from self.race.halving(singles, portion)
        if leaders and self.merit(leaders[0]) >= WORTH_SCORING:
            best = leaders[0].columns
            unions = [Inputs(tuple(sorted({*best, *other.columns}))) for other in leaders[1:2]]
            tried = [*unions, *(Inputs((column,)) for column in best)]
            tried = [each for each in tried if len(each.columns) < self.proposer.time]
            leaders = (yield from self.race.halving(tried, 0.4 * portion, leaders[:2])) or leaders
        close = [each for each in leaders if self.merit(each) >= 0.9 * self.merit(leaders[0])]
        return sorted(close, key=lambda each: len(each.columns))[:1]

    def _weights(self, singles: Sequence[Layers], portion: float) -> Racing[Layers]:
        """Add one layer at a time to the best sets so far, until one carries the gap."""
        sets, order, best = list(singles), [each.names[0] for each in singles], list[Layers]()
        while leaders := (yield from self.race.halving(sets, portion)):
            if carrying := [e for e in leaders if self.ranking.carried(e) >= ENOUGH]:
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
        searches: list[Racing[Any]] = [self._weights(layers, 0.15)]
        if not only_weights:
            regions = self._regions(0.62 if layers else 0.74)
            searches += [self._actions(0.08), self._inputs(0.16), self._windows(0.1), regions]
        best = self.race.finish(*searches)
        inputs = [e for e in best if isinstance(e, Inputs) and self.merit(e) >= WORTH_SCORING]
        others = [e for e in best if not isinstance(e, Inputs) and self.merit(e) > -math.inf]
        others.sort(key=self.merit, reverse=True)
        least = max([WORTH_SCORING, *(self.merit(each) / 3 for each in others)])
        rest = [each for each in others[1:] if self.merit(each) >= least or type(each) is Layers]
        rest.sort(key=lambda each: type(each) is not Layers)
        return [*others[:1], *rest[:1], *inputs, *rest[1:]]

    def untried(self) -> list[str]:
        """The signals that vary and got no threshold, and the actions never handed over alone."""
        tried, labels = [*self.race.scores, *self.race.failed], self.hybrids.visits.signals.labels
        columns = {column for each in tried if isinstance(each, Rule) for column in each.columns}
        total = self.hybrids.visits.actions.shape[2]
        parts = [n for n in range(total) if total > 1 and Parts((n,), total) not in tried]
        left = [labels[column] for column in self.proposer.varied if column not in columns]
        return [*left, *self.hybrids.visits.signals.unread, *(f"action {n}" for n in parts)]
