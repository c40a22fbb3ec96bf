"""Search and confirm: race many candidates on some seeds, and test the best few on others.

The winner of a race is partly lucky, so a `Race` only nominates. What is reported comes from a
`Confirmation`, on seeds that the race never saw, against a control. Neither knows what a candidate
is. A NaN score stands for an episode that could not be finished, and sets its candidate aside.
"""

import math
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from hookedmesa.stats.ratios import ALPHA, Sample, critical_t, t_statistic

C = TypeVar("C", bound=Hashable)
K = TypeVar("K", bound=Hashable)
# Whatever is measured of one candidate. More is better.
Scores = Float[np.ndarray, "... seed"]
# A search is a generator, so that several share their batches. It yields how many seeds it wants
# each candidate run on, and returns candidates, best first.
Racing = Generator[dict[Any, int], None, list[K]]

# How the seeds grow at each further look. For four such looks, a third of the level at each
# (Pocock's correction) keeps about the whole level.
GROWTH, LOOK_CORRECTION = (2, 3, 4), 3
FEWEST_SEEDS, FIRST_SEEDS = 16, 32


def in_turn(*lists: Iterable[K]) -> list[K]:
    """Every list's first, then every list's second, and so on, without repeats."""
    return list(dict.fromkeys(x for row in zip_longest(*lists) for x in row if x is not None))


def first_failure(scores: Scores, seeds: Sequence[int]) -> int | None:
    """The first seed with an episode that could not be finished."""
    finished = np.isfinite(scores).reshape(-1, len(seeds)).all(axis=0)
    return None if finished.all() else seeds[int(finished.argmin())]


@dataclass
class Race(Generic[C]):
    """Successive halving. Each candidate is run on some first few of `seeds`.

    Attributes:
        run: From candidates, each with its seeds, to their scores and those of their twins.
        merits: From all scores so far to a merit for each, so that one may inform another's.
        episodes: The most to run.
        cost: The episodes that one candidate takes on one seed.
        twin: Another candidate that the same episodes measure, if there is one.
        failed: The seed on which each candidate that was set aside could not be finished.
    """

    run: Callable[[Mapping[C, Sequence[int]]], Mapping[C, Scores]]
    merits: Callable[[Mapping[C, Scores]], Mapping[C, float]]
    seeds: Sequence[int]
    episodes: int
    cost: int = 1
    twin: Callable[[C], C | None] = lambda candidate: None
    scores: dict[C, Scores] = field(default_factory=dict, init=False)
    failed: dict[C, int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.left: float = self.episodes
        self.few = max(min(round(6 * math.sqrt(self.episodes / 1500)), len(self.seeds) // 5), 3)
        self.more, self.most = round(2.5 * self.few), 6 * self.few
        self._merits: Mapping[Any, float] = {}

    def merit(self, candidate: Hashable) -> float:
        return self._merits.get(candidate, -math.inf)

    def _depth(self, candidate: Any) -> int:
        return self.scores[candidate].shape[-1] if candidate in self.scores else 0

    def heat(self, candidates: Iterable[K], depth: int, portion: float) -> Racing[K]:
        """Bring to `depth` seeds as many, in order, as a `portion` of the episodes allows."""
        left, depth = min(portion * self.episodes, self.left), min(depth, len(self.seeds))
        chosen: dict[Any, int] = {}
        each: Any
        for each in candidates:
            cost = self.cost * max(0, depth - self._depth(each))
            if each not in chosen and each not in self.failed and cost <= left:
                left, self.left, twin = left - cost, self.left - cost, self.twin(each)
                chosen |= dict.fromkeys([each] if twin is None else [each, twin], depth)
        yield chosen
        return sorted((c for c in chosen if c not in self.failed), key=self.merit, reverse=True)

    def halving(self, candidates: Iterable[K], portion: float, held: Sequence[K] = ()) -> Racing[K]:
        """Two heats. Those that are `held` go straight to the second."""
        first = yield from self.heat(candidates, self.few, 0.6 * portion)
        ahead = [*held, *first[: max(2, len(first) // 3)]]
        second = yield from self.heat(ahead, self.more, 0.4 * portion)
        return second or [each for each in first if each not in self.failed]

    def _extend(self, depths: Mapping[C, int]) -> None:
        jobs: dict[C, Sequence[int]] = {}
        for each, depth in depths.items():
            if depth > self._depth(each) and self.twin(each) not in jobs:
                jobs[each] = self.seeds[self._depth(each) : depth]
        if not jobs:
            return
        for each, scores in self.run(jobs).items():
            if each in self.scores:
                scores = np.concatenate([self.scores[each], scores], axis=-1)
            self.scores[each] = scores
            if (seed := first_failure(scores, self.seeds[: scores.shape[-1]])) is not None:
                self.failed[each] = seed
                del self.scores[each]
        self._merits = self.merits(self.scores)

    def finish(self, *searches: Racing[Any]) -> list[C]:
        """Run searches side by side, and join what they return."""
        running, found = list(searches), list[C]()
        while running:
            wanted: dict[C, int] = {}
            for search in list(running):
                try:
                    wanted |= next(search)
                except StopIteration as finished:
                    found += finished.value
                    running.remove(search)
            self._extend(wanted)
        return [each for each in found if each not in self.failed]


class Outcome(NamedTuple):
    """On the same seeds: a candidate, its control, and the baseline that it should improve on."""

    scores: Scores
    control: Scores
    baseline: Scores


@dataclass
class Nominee(Generic[C]):
    """A candidate's episodes on fresh seeds. A subclass may say otherwise what must hold.

    Attributes:
        alpha: The level of its tests, and of any interval that is given for it.
    """

    candidate: C
    alpha: float
    seeds: list[int]
    outcome: Outcome
    looks: int = 1

    @property
    def failed_on(self) -> int | None:
        return first_failure(self.outcome.scores, self.seeds)

    @property
    def control(self) -> Scores:
        """Where the control could not be finished it ties, so that this earns nothing."""
        scores, control, _ = self.outcome
        return np.where(np.isfinite(control), control, scores)

    def claims(self) -> list[Sample]:
        """The mean of each must be above 0 by a t test."""
        scores, _, baseline = self.outcome
        return [*np.atleast_2d(scores - baseline), *np.atleast_2d(scores - self.control)]

    def margins(self) -> list[Sample]:
        """The mean of each must be at least 0, for the effect to be large enough to tell of."""
        return []

    @property
    def evidence(self) -> float:
        """The weakest claim's t statistic, as a multiple of what confirms it."""
        return min(map(t_statistic, self.claims())) / critical_t(len(self.seeds), self.alpha)

    @property
    def promise(self) -> float:
        """The evidence at its most hopeful, one standard error up, for each root of a seed."""
        count = len(self.seeds)
        if self.failed_on is not None or any(t_statistic(each) < -1 for each in self.margins()):
            return -math.inf
        return (self.evidence + 1 / critical_t(count, self.alpha)) / math.sqrt(count)

    @property
    def confirmed(self) -> bool:
        is_clear = self.failed_on is None and self.evidence > 1
        return is_clear and all(each.mean() >= 0 for each in self.margins())

    @property
    def is_answer(self) -> bool:
        """Whether it leaves the others little to add."""
        return self.confirmed

    @property
    def is_minor(self) -> bool:
        """Whether it would say less than the others, and so waits its turn for more seeds."""
        return False


N = TypeVar("N", bound=Nominee[Any])


@dataclass
class Confirmation(Generic[C]):
    """Tests a few candidates, with a chance of `ALPHA` in all that a false one is confirmed.

    Attributes:
        run: From candidates, each with its seeds, to their outcomes in that order.
        seeds: Those that no search has seen, in the order in which to use them.
        left: The episodes that may still be run.
        first: How many seeds the favourite gets at least, if the episodes reach.
        cost: The episodes that a candidate and its control take on one seed.
        baseline_cost: Those that the baseline takes on a seed, once, beyond the first `known`.
    """

    run: Callable[[Mapping[C, Sequence[int]]], Sequence[Outcome]]
    seeds: Sequence[int]
    left: int
    first: int = FIRST_SEEDS
    cost: int = 2
    baseline_cost: int = 1
    known: int = 0

    def _affordable(self, start: int) -> int:
        """How many seeds a nominee that has `start` can be brought to."""
        funds = self.left + self.cost * start
        with_baseline = (funds + self.baseline_cost * self.known) // (
            self.cost + self.baseline_cost
        )
        return min(funds // self.cost, with_baseline, len(self.seeds))

    def _run(self, spans: Mapping[C, range]) -> Sequence[Outcome]:
        for span in spans.values():
            added, self.known = max(0, span.stop - self.known), max(self.known, span.stop)
            self.left -= self.cost * len(span) + self.baseline_cost * added
        return self.run({each: self.seeds[span.start : span.stop] for each, span in spans.items()})

    def _look_again(self, nominee: Nominee[C]) -> bool:
        """Add seeds, unless the episodes left give no fair chance of confirming it."""
        have, growth = len(nominee.seeds), GROWTH[nominee.looks - 1 :]
        reach = min(self._affordable(have), have * math.prod(growth))
        if nominee.confirmed or reach < 1.2 * have or nominee.promise * math.sqrt(reach) < 1:
            return False
        count = min(reach, growth[0] * have)
        [later] = self._run({nominee.candidate: range(have, count)})
        parts = zip(nominee.outcome, later, strict=True)
        nominee.outcome = Outcome(*(np.concatenate(both, axis=-1) for both in parts))
        nominee.seeds, nominee.looks = list(self.seeds[:count]), nominee.looks + 1
        return nominee.failed_on is None

    def _priority(self, nominee: Nominee[C], is_favourite: bool) -> tuple[bool, bool, float]:
        """More seeds go to the favourite if they are likely to confirm it, and then to the most
        promising. A minor one waits, unless one small look would settle it."""
        have = len(nominee.seeds)
        reachable = nominee.evidence * math.sqrt(self._affordable(have) / have)
        nearly = nominee.looks == 1 and nominee.evidence > GROWTH[0] ** -0.5
        return is_favourite and reachable > 1.1, nearly or not nominee.is_minor, nominee.promise

    def test(
        self, candidates: Sequence[C], kind: Callable[[C, float, list[int], Outcome], N]
    ) -> list[N]:
        """Those that the episodes reach, in order, each as a `kind` of `Nominee`. The first is the
        favourite, and has half of the chance of a false finding that all share."""
        reach = self._affordable(0)
        if not candidates or reach < 2:
            return []
        # With a large budget the first look is large too, so that the last one can use it all.
        asked = min(max(self.first, FEWEST_SEEDS, reach // 16), reach)
        spare = max(0, int(0.7 * reach) - asked)
        favourite, *rest = candidates[: 1 + spare // FEWEST_SEEDS]
        others = max(min(asked, FIRST_SEEDS), reach // 32)
        spans = {favourite: range(asked)} | {
            c: range(min(others, spare // len(rest))) for c in rest
        }
        levels = [0.5, *(0.5 / len(rest) for _ in rest)] if rest else [1.0]
        nominees = [
            kind(each, level * ALPHA / LOOK_CORRECTION, list(self.seeds[: span.stop]), outcome)
            for (each, span), level, outcome in zip(
                spans.items(), levels, self._run(spans), strict=True
            )
        ]
        unsettled = [each for each in nominees if each.failed_on is None]
        while unsettled:
            nominee = max(unsettled, key=lambda each: self._priority(each, each is nominees[0]))
            answered = any(each.is_answer for each in nominees)
            needless = answered and (nominee.looks > 1 or nominee.evidence < 0.5)
            if needless or not self._look_again(nominee):
                unsettled = [other for other in unsettled if other is not nominee]
        return nominees
