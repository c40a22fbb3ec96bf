"""Which candidates `diff` races, how it ranks them from a few seeds, and which it nominates."""

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize

from hookedmesa.analyses.diff.confirm import ALIKE_WITHIN
from hookedmesa.analyses.diff.hybrids import (
    Both,
    Candidate,
    Hybrids,
    Inputs,
    Layers,
    Parts,
    Runs,
    seed_effects,
)
from hookedmesa.analyses.diff.proposals import Proposer
from hookedmesa.analyses.rules import Rule
from hookedmesa.analyses.search import Race, Racing, Scores, in_turn
from hookedmesa.interventions.intervention import members
from hookedmesa.stats.ratios import t_statistic

# Even a seed without a gap is drawn, with this part of the mean gap as its size.
SMALLEST_SIZE = 0.25
# Before any episode, in units of the gap: how far a half of the states may score from its share,
# and how much of that is its own, which no overlapping rule shares.
PRIOR_DEVIATION, OWN_DEVIATION = 0.4, 0.12
COMPARED_STATES = 2048
# To hand over more, in either direction, is to swap the two policies, which explains nothing.
LARGEST_SHARE = 0.9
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
# The t statistic from which a rule is widened, and the further episodes that this may take.
CLEAR, WIDENING_PORTION = 2, 0.15
# Two rules are about as good within this much merit, or if they fit each other this well.
ABOUT_AS_GOOD, NEARLY_THE_SAME = 0.1, 0.8


def _capped(score: float) -> float:
    return min(score, 1.0) + 0.05 * min(max(score - 1, 0.0), 1.0)


def hand_over_merit(rescue: float, breaking: float, share: float) -> float:
    """The score's excess over the share, which is about what handing over at random scores.

    The weaker direction counts most, since any disturbance can supply one of them.
    """
    weaker, stronger = sorted(map(_capped, (rescue, breaking)))
    excess = (0.7 * weaker + 0.3 * stronger - share) / math.sqrt(max(1 - share, 0.15))
    return min(excess, 1.5 * weaker)


def complement(candidate: Candidate) -> Candidate | None:
    return candidate.complement() if isinstance(candidate, Rule | Parts) else None


def spread_by_size(
    gaps: Float[np.ndarray, " seed"], sizes: Float[np.ndarray, " seed"]
) -> Int[np.ndarray, " seed"]:
    """An order in which any first few seeds span all gaps, with more of those of large size.

    Taking the widest gaps alone would mislead: on a chaotic task they are partly luck, which any
    disturbance undoes.
    """
    by_gap = np.argsort(-gaps, kind="stable")
    ends = sizes[by_gap].cumsum() / sizes.sum()
    golden = (0.3 + np.arange(64 * len(gaps)) * (5**0.5 - 1) / 2) % 1
    drawn = by_gap[ends.searchsorted(golden).clip(max=len(gaps) - 1)]
    return np.array(list(dict.fromkeys([*drawn, *by_gap])))


class Ranking:
    """Each candidate has been run on some first few of `seeds`.

    Attributes:
        edges: How well each rule fits the disagreement, if it was drawn from that.
        guesses: Rescue, break and share. For `Inputs`, each policy's loss as a part of the gap.
    """

    def __init__(self, hybrids: Hybrids, seeds: Sequence[int]) -> None:
        alone = hybrids.scores(survey.totals for survey in hybrids.visits.surveys)
        if not hybrids.trial.env.repeats:
            alone = np.repeat(alone.mean(axis=1, keepdims=True), len(seeds), axis=1)
        self.hybrids, self.gaps = hybrids, alone[0] - alone[1]
        sizes = np.abs(self.gaps) * np.where(self.gaps > 0, 1, 0.5)
        sizes += SMALLEST_SIZE * sizes.mean() + 1e-12
        order = spread_by_size(self.gaps, sizes)
        self.seeds = [seeds[i] for i in order]
        self._alone, self._sizes = alone[:, order], sizes[order]
        self.runs: dict[Candidate, Runs] = {}
        self.edges: dict[Rule, float] = {}
        self.guesses: dict[Candidate, tuple[float, float, float]] = {}
        self._weights = cache(self._weights_at)
        # At random: the table goes step by step, so a stride would skip whole episodes.
        thinned = np.random.default_rng(0).permutation(len(hybrids.visits.table))[:COMPARED_STATES]
        self.states = hybrids.visits.table[thinned]
        # The place in `seeds` of the episode that each of those states is from.
        self._places = np.argsort(order)[hybrids.visits.episodes[thinned]]

    def _weights_at(self, depth: int) -> Float[np.ndarray, " seed"]:
        """How many of all the seeds each of the first `depth` stands for."""
        if depth == len(self.seeds):
            return np.ones(depth)
        sizes = self._sizes / self._sizes.min()
        scale = optimize.brentq(lambda x: np.minimum(1, x * sizes).sum() - depth, 0, 1)
        return np.asarray(1 / np.minimum(1, scale * sizes[:depth]))

    def depth(self, candidate: Candidate) -> int:
        return len(self.runs[candidate].steps[0])

    def effects(self, candidate: Candidate, depth: int | None = None) -> tuple[Both, np.ndarray]:
        """Its two directions on each of its seeds, and the gap there, weighted to stand for all."""
        depth = depth or self.depth(candidate)
        weights, alone = self._weights(depth), self._alone[:, :depth]
        both = seed_effects(candidate, self.runs[candidate].scores[:, :depth], alone)
        return weights * both, weights * (alone[0] - alone[1])

    def carried(self, candidate: Candidate) -> float:
        """The guess at its weaker direction."""
        return min(self.guesses[candidate][:2]) if candidate in self.guesses else 0.0

    def shares(self, candidate: Candidate) -> Float[np.ndarray, "2"]:
        """For a rule, less how much more it holds on its few seeds' states than on all seeds'."""
        weights = self._weights(self.depth(candidate))
        shares = self.runs[candidate].shares(weights)
        if isinstance(candidate, Rule):
            inside = candidate.holds(self.states)
            drawn = np.pad(weights, (0, len(self.seeds) - len(weights)))[self._places] + 1e-12
            shares = shares - np.average(inside, weights=drawn) + inside.mean()
        return np.asarray(shares.clip(0, 1))

    def _measured(self, candidate: Candidate) -> tuple[float, float, float, float, float]:
        """The two directions, the share, and one seed's variance in their mean and half their
        difference."""
        depth, (both, gaps) = self.depth(candidate), self.effects(candidate)
        # A few seeds may hold next to none of the gap.
        total = max(gaps.sum(), np.abs(gaps).sum() / 3, 1e-12)
        first, second = both.sum(axis=1) / total
        errors = (both - np.outer((first, second), gaps)) / total
        sum_error, difference_error = errors[0] + errors[1], errors[0] - errors[1]
        spreads = [depth**2 / (depth - 1) * (e @ e) / 4 for e in (sum_error, difference_error)]
        return first, second, self.shares(candidate).mean(), spreads[0], spreads[1]

    def _update_guesses(self) -> None:
        """Few seeds give noisy scores, and the best of many is mostly luck. So each is drawn
        toward what handing over at random gives, and toward those of rules that overlap it."""
        measured = {each: self._measured(each) for each in self.runs}
        self.guesses = {each: values[:3] for each, values in measured.items()}
        tried = [each for each in self.runs if not isinstance(each, Inputs)]
        if not tried:
            return
        first, second, shares, *spreads = np.array([measured[each] for each in tried]).T
        depths, rules = np.array(list(map(self.depth, tried))), [isinstance(e, Rule) for e in tried]
        overlap = np.diag(np.where(rules, 0.0, 1.0))
        if sum(rules) > 1:
            inside = [each.holds(self.states) for each in tried if isinstance(each, Rule)]
            overlap[np.ix_(rules, rules)] = 4 * np.cov(inside, bias=True)
        # A condition and its complement are one measurement, which must not count twice.
        copies = [1 + (complement(each) in self.runs) for each in tried]

        def pooled(values: np.ndarray, prior: np.ndarray, spread: np.ndarray) -> np.ndarray:
            noise = (depths * spread + 2 * spread.mean()) / (depths + 2) / depths * copies
            prior = PRIOR_DEVIATION**2 * prior + OWN_DEVIATION**2 * np.eye(len(tried))
            return np.asarray(prior @ np.linalg.solve(prior + np.diag(noise), values))

        mean = shares + pooled((first + second) / 2 - shares, overlap, spreads[0])
        # Mixing may harm both directions' hybrids, which lowers rescue and raises break.
        tilt = pooled((first - second) / 2, np.abs(overlap) ** 2 / 4 + 0.25, spreads[1])
        self.guesses |= zip(tried, zip(mean + tilt, mean - tilt, shares, strict=True), strict=True)

    def _merit(self, candidate: Candidate) -> float:
        first, second, share = self.guesses[candidate]
        if isinstance(candidate, Inputs):
            # Highest where one policy loses as much as the gap, and the other nothing.
            apart = abs(first - second)
            return min(apart, 1.0) * (apart / (abs(first) + abs(second) + 1e-9)) ** 2
        if self.shares(candidate).max() > LARGEST_SHARE:
            return -math.inf
        merit = hand_over_merit(first, second, share)
        if isinstance(candidate, Rule):
            merit *= 1 + EDGE_BONUS * self.edges.get(candidate, 0.0)
            # Of two rules that do as well, that on what the policies see is the better account.
            derived = max(candidate.columns) > self.hybrids.visits.signals.step_column
            merit -= CLAUSE_COST * (len(candidate.clauses) - 1 + derived)
        return merit

    def merits(self, scores: Mapping[Candidate, Scores]) -> dict[Candidate, float]:
        self.runs = {each: Runs(*arrays) for each, arrays in scores.items()}
        self._update_guesses()
        return {each: self._merit(each) for each in scores}


class Search:
    """It runs at most `episodes`, on the `seeds` that the visits were made on."""

    def __init__(self, hybrids: Hybrids, seeds: Sequence[int], episodes: int) -> None:
        self.hybrids, self.proposer = hybrids, Proposer(hybrids.visits)
        self.ranking = Ranking(hybrids, seeds)
        self.race = Race(
            self._run, self.ranking.merits, self.ranking.seeds, episodes, 2, complement
        )
        self.merit = self.race.merit
        # A named group of actions, if one carries the gap.
        self._groups: list[Candidate] = []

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
            tried = self._unlike([best, *self._overlaps(best), *tried], SAME_FROM)[1:]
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
        contested = close if len(close) > 1 else []
        ranked = yield from self.race.heat(contested, self.race.most, 0.3 * portion)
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
        env, total = self.hybrids.trial.env, self.hybrids.visits.actions.shape[2]
        named = [Parts(e.actions, total) for e in env.groups.values() if 0 < len(e.actions) < total]
        carrying = (yield from self.race.halving(named, portion))[:1] if named else []
        if carrying and self.ranking.carried(carrying[0]) >= ENOUGH:
            self._groups += carrying
            return self._groups
        singles = self.proposer.actions()
        leaders: list[Candidate] = [*(yield from self.race.halving(singles, portion, carrying))]
        parts = [each for each in singles if isinstance(each, Parts) and each in self.race.scores]
        order = [each.chosen[0] for each in sorted(parts, key=self.merit, reverse=True)]
        unions = [Parts(tuple(sorted(order[:n])), parts[0].total) for n in range(2, len(order) - 1)]
        joined = yield from self.race.halving([*unions], portion / 2, leaders[:1])
        return (joined or leaders)[:1]

    def _inputs(self, portion: float) -> Racing[Inputs]:
        # Of an agent that hands over, only the driver would be shown the scrambled input.
        can_scramble = all(len(members(side)) == 1 for side in self.hybrids.sides)
        singles = self.proposer.inputs(self.hybrids.trial.env.groups) if can_scramble else []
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
        others.sort(key=lambda each: (each in self._groups, self.merit(each)), reverse=True)
        least = max([WORTH_SCORING, *(self.merit(each) / 3 for each in others)])
        rest = [each for each in others[1:] if self.merit(each) >= least or type(each) is Layers]
        rest.sort(key=lambda each: type(each) is not Layers)
        return [*others[:1], *rest[:1], *inputs, *rest[1:]]

    def rivals(self, named: Rule) -> list[Rule]:
        """Regions on other signals that the search could not tell from it: they did about as well
        on as many seeds as a finalist gets, or they hold on nearly the same states."""
        taken, ranking = {*named.columns, self.proposer.time}, self.ranking
        raced = [
            each
            for each in self.race.scores
            if isinstance(each, Rule)
            and ranking.depth(each) >= min(self.race.more, ranking.depth(named))
            and self.merit(each) >= max(self.merit(named) - ABOUT_AS_GOOD, WORTH_SCORING)
        ]
        inside = named.holds(self.proposer.table).astype(float)
        splits = self.proposer.splits(inside, self.proposer.varied)
        alike = [Rule.of(split.clause) for split in splits if split.fit >= NEARLY_THE_SAME]
        found = []
        for rule in (*alike, *sorted(raced, key=self.merit, reverse=True)):
            if not rule.columns & taken:
                found.append(rule)
                taken |= rule.columns
        return found

    def untried(self) -> list[str]:
        """The signals that vary and got no threshold, and the actions never handed over alone."""
        tried, labels = [*self.race.scores, *self.race.failed], self.hybrids.visits.signals.labels
        columns = {column for each in tried if isinstance(each, Rule) for column in each.columns}
        total = self.hybrids.visits.actions.shape[2]
        parts = [n for n in range(total) if total > 1 and Parts((n,), total) not in tried]
        left = [labels[column] for column in self.proposer.varied if column not in columns]
        return [*left, *self.hybrids.visits.signals.unread, *(f"action {n}" for n in parts)]
