"""How much each candidate seems to explain, from a few seeds. It orders them, and confirms none."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize

from hookedmesa.analyses.diff.candidates import Candidate, Inputs, Parts, Rule
from hookedmesa.analyses.diff.hybrids import Both, Hybrids, Runs, seed_effects
from hookedmesa.analyses.search import Scores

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


class Guess(NamedTuple):
    """Rescue and break; for `Inputs`, each policy's loss. Both are in units of the gap."""

    first: float
    second: float
    share: float


def _capped(score: float) -> float:
    return min(score, 1.0) + 0.05 * min(max(score - 1, 0.0), 1.0)


def hand_over_merit(rescue: float, breaking: float, share: float) -> float:
    """The score's excess over the share, which is about what handing over at random scores.

    The weaker direction counts most, since any disturbance can supply one of them.
    """
    weaker, stronger = sorted(map(_capped, (rescue, breaking)))
    excess = (0.7 * weaker + 0.3 * stronger - share) / math.sqrt(max(1 - share, 0.15))
    return min(excess, 1.5 * weaker)


def reliance_merit(better_loss: float, worse_loss: float) -> float:
    """Highest where one policy loses as much as the gap, and the other nothing."""
    difference = abs(better_loss - worse_loss)
    contrast = difference / (abs(better_loss) + abs(worse_loss) + 1e-9)
    return min(difference, 1.0) * contrast**2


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
    """

    def __init__(self, hybrids: Hybrids, seeds: Sequence[int]) -> None:
        alone = hybrids.scores(hybrids.visits.totals)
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
        self.guesses: dict[Candidate, Guess] = {}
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
        self.guesses = {each: Guess(*values[:3]) for each, values in measured.items()}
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
        self.guesses |= zip(tried, map(Guess, mean + tilt, mean - tilt, shares), strict=True)

    def _merit(self, candidate: Candidate) -> float:
        guess = self.guesses[candidate]
        if isinstance(candidate, Inputs):
            return reliance_merit(guess.first, guess.second)
        if self.shares(candidate).max() > LARGEST_SHARE:
            return -math.inf
        merit = hand_over_merit(*guess)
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
