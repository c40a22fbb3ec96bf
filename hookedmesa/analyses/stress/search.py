"""Finding where a change breaks a policy, and what carries that.

A few seeds of the search's own find roughly where to look. All that is reported is measured on the
trial's seeds, against the unchanged episodes of those seeds.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, chain, pairwise, zip_longest
from operator import or_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from hookedmesa.analyses.stress.changes import MOST_DELAY, RUNGS_IN_AN_OCTAVE, Change
from hookedmesa.analyses.stress.conditions import Condition, Conditions, changed
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.trees import leaves
from hookedmesa.reports.document import listing
from hookedmesa.stats.ratios import ALPHA, Estimate, Sample, mean_estimate, ratio_estimate

T = TypeVar("T")
# A size is searched on about so many steps, and on at least so many seeds.
SEARCH_STEPS, SEARCH_SEEDS = 3200, 4
# With fewer seeds, a policy that falls in one episode of four too often shows no fall at all.
FIRST_SEEDS = 16
# Each size is looked at up to three times.
LEVEL = ALPHA / 2
# Of a change's loss: what some parts must give in the search, and on the trial's seeds.
MOST_IN_SEARCH, MOST = 0.7, 0.5
MOST_GROUPS = 12


class Point(NamedTuple):
    """Where episodes are run: under a condition or in a variant, and on which seeds."""

    condition: Condition = ()
    is_search: bool = False
    variant: Environment | None = None


# A search yields how many seeds it wants at each point, so that many searches share their batches.
Searching = Generator[Mapping[Point, int], None, T]


class Runs:
    """One agent's episodes under any conditions. None is run twice.

    Args:
        plain: Its unchanged episodes on the first of the trial's seeds.
    """

    def __init__(self, agent: Agent, trial: Trial, plain: Endings, tolerance: float) -> None:
        self.agent, self.trial, self.plain, self.tolerance = agent, trial, plain, tolerance
        self.played, self.steps = {Point(): plain}, int(plain.steps.sum())
        self._searched, self._conditions = trial.held_out()[1].seeds, Conditions()
        self.env = changed(trial.env, self._conditions)
        # Whether a better score is a larger one in size, as a return of 3,000 is and -200 is not.
        self._sign = 1 if self.scores(Point()).mean() >= 0 else -1
        self.allowed = tolerance * abs(float(self.scores(Point()).mean()))
        self.few = int(np.clip(SEARCH_STEPS // plain.steps.mean(), SEARCH_SEEDS, FIRST_SEEDS))
        self.first = self.few * FIRST_SEEDS // SEARCH_SEEDS

    def depth(self, point: Point) -> int:
        return len(self.played.get(point, ()))

    def run(self, wanted: Mapping[Point, int]) -> None:
        """Bring each point to so many seeds, and the unchanged episodes with it."""
        depths, jobs = Counter(wanted), defaultdict[Any, dict[Point, list[int]]](dict)
        for point, depth in wanted.items():
            depths |= Counter({Point(is_search=point.is_search): depth})
        for point, depth in depths.items():
            every = self._searched if point.is_search else self.trial.seeds
            if seeds := every[self.depth(point) : depth]:
                coded = self._conditions.seeds(point.condition, seeds)
                jobs[point.variant or self.env][point] = coded
        for env, own in jobs.items():
            trial = replace(self.trial, env=env, seeds=list(chain(*own.values())), notes=[])
            arms = [Arm(self.agent)]
            [endings] = play(arms, trial, "Turning changes up", sees_last=True, tolerant=True)
            self.steps += int(endings.steps.sum())
            edges = pairwise(accumulate(map(len, own.values()), initial=0))
            for point, (start, stop) in zip(own, edges, strict=True):
                earlier = [self.played[point]] if point in self.played else []
                self.played[point] = Endings.joined([*earlier, endings.only(slice(start, stop))])

    def finish(self, searches: Iterable[Searching[None]]) -> None:
        for wanted in zip_longest(*searches):
            self.run(reduce(or_, map(Counter, wanted)))

    def unfinished(self, name: str) -> list[str]:
        """A note, if any episode raised an error or gave no number."""
        counts = {point: int(np.isnan(self.scores(point)).sum()) for point in self.played}
        changes = [each.name for point in counts if counts[point] for each in point.condition]
        if not changes:
            return []
        return [
            f"{sum(counts.values()):,} episodes of {name} could not be finished under "
            f"{listing(list(dict.fromkeys(changes)))}, as when a simulator becomes unstable. "
            f"Each counts as losing {'all of its score' if self.allowed else 1}."
        ]

    def scores(self, point: Point) -> Sample:
        """More is better."""
        readout = self.played[point].readouts[self.trial.judged_on]
        return np.asarray(readout * (self.trial.direction() or 1))

    def _unchanged(self, point: Point) -> Sample:
        before = self.scores(Point(is_search=point.is_search))[: self.depth(point)]
        return np.asarray(np.where(np.isfinite(before), before, self.scores(Point()).mean()))

    def losses(self, point: Point) -> Sample:
        """An episode that could not be finished, as when the simulator blows up, loses all."""
        before, after = self._unchanged(point), self.scores(point)
        whole = np.abs(before) if self.allowed else 1.0
        return np.asarray(np.where(np.isfinite(after), before - after, whole))

    def excess(self, point: Point) -> Sample:
        """By how much each seed's loss passes the tolerance."""
        return np.asarray(self.losses(point) - self.tolerance * self._sign * self._unchanged(point))

    def row(self, point: Point) -> dict[str, float]:
        loss = mean_estimate(self.losses(point)).columns("loss")
        return {"seeds": self.depth(point), **loss, "breaks": self.breaks(point)}

    def breaks(self, point: Point) -> bool:
        return bool(self.excess(point).mean() > 0)

    def is_clear(self, point: Point, worst: float = -math.inf, among: int = 1) -> bool:
        """A t test knows nothing of outcomes that it has not met, so it is shown one that speaks
        against its verdict: an unharmed episode, or one with the `worst` excess seen nearby.
        A break allows for the number of points `among` which it was found."""
        excess = self.excess(point)
        if self.breaks(point):
            return mean_estimate(np.append(excess, -self.allowed), LEVEL / among).low > 0
        # So few seeds could all be spared by a change that ruins the tolerated share of episodes.
        is_enough = max(1 - self.tolerance, 0) ** len(excess) <= ALPHA
        unseen = max(worst, excess.max())
        return is_enough and mean_estimate(np.append(excess, unseen), LEVEL).high <= 0

    def is_unchanged(self, point: Point) -> bool:
        """Whether every episode ended just as it does without the change."""
        own, plain = self.played[point], self.played[Point()]
        plain = plain.only(slice(len(own)))
        ends = zip(leaves(own.last.obs), leaves(plain.last.obs), strict=True)
        same = (np.array_equal(own.readouts[name], plain.readouts[name]) for name in own.readouts)
        return all(same) and all(a.equal(b) for a, b in ends)


class Carriers(NamedTuple):
    """The fewest parts found to give most of the loss at a size. With no `share`, they are all."""

    parts: list[int]
    size: float
    share: Estimate | None


class Direction(NamedTuple):
    """What is known of a change turned one way, such as toward less friction.

    Attributes:
        low: The last rung, or place in `sizes`, that clearly holds. -1 if none does.
        first: The first that breaks. The number of rungs if none does.
        high: The first that clearly breaks, likewise.
    """

    change: Change
    sizes: list[float]
    low: int
    first: int
    high: int

    @property
    def breaks_at(self) -> float | None:
        return self.sizes[self.first] if self.first < len(self.sizes) else None

    @property
    def holds_to(self) -> float:
        return self.sizes[self.low] if self.low >= 0 else self.change.unchanged

    @property
    def is_survived(self) -> bool:
        """Whether even the furthest size clearly holds."""
        return self.low == len(self.sizes) - 1

    @property
    def is_clear(self) -> bool:
        """Whether some size clearly breaks it."""
        return self.high < len(self.sizes)

    @property
    def broken(self) -> int:
        """The rung at which a break is looked into."""
        return self.high if self.is_clear else self.first

    @property
    def interval(self) -> tuple[float, float]:
        """Its nearer end first. The further one is infinite if nothing bounds it."""
        near, way = self.holds_to, 1 if self.sizes[-1] >= self.change.unchanged else -1
        if self.change.is_whole and not self.is_survived and near != self.sizes[self.low + 1]:
            near += way
        return near, self.sizes[self.high] if self.is_clear else way * math.inf


@dataclass(eq=False)
class Side:
    """The search of one change, turned in one direction.

    Attributes:
        rivals: How many are searched in all, of which any might seem to break by chance.
        tried: The rungs that have been run on the trial's seeds.
        carriers: What carries its break, once that has been looked for.
    """

    runs: Runs
    change: Change
    sizes: list[float]
    rivals: int
    tried: set[int] = field(default_factory=set)
    carriers: Carriers | None = None

    def point(self, rung: int, is_search: bool = False, parts: Any = None) -> Point:
        if self.change.variant is not None:
            return Point((), is_search, self.change.variant)
        return Point((self.change.at(self.sizes[rung], parts),), is_search)

    def _strides(self, octaves: float) -> int:
        """A short ladder is of whole numbers, which lie further apart."""
        is_short = len(self.sizes) <= MOST_DELAY + 1
        return max(1, round(octaves * (1 if is_short else RUNGS_IN_AN_OCTAVE)))

    def locate(self) -> Searching[None]:
        """Climb from a mild size until it breaks, and then halve the gap."""
        distances = np.array([self.change.distance(size) for size in self.sizes])
        top, low, high = len(self.sizes) - 1, -1, len(self.sizes)
        rung = min(int(distances.searchsorted(self.change.ordinary / 2)), top)
        while low < top and high > 0 and (low < 0 or high > top or high - low > self._strides(0.5)):
            yield {self.point(rung, True): self.runs.few}
            low, high = (low, rung) if self.runs.breaks(self.point(rung, True)) else (rung, high)
            if high > top:
                rung = min(low + self._strides(2), top)
            else:
                rung = max(high - self._strides(2), 0) if low < 0 else (low + high) // 2
        self.tried = {rung for rung in (low, high) if 0 <= rung <= top}

    @property
    def known(self) -> Direction:
        rungs, beyond = sorted(self.tried), len(self.sizes)
        broken = [rung for rung in rungs if self.runs.breaks(self.point(rung))]
        first = min(broken, default=beyond)
        clear, among = (
            [n for n in broken if self.runs.is_clear(self.point(n))],
            self.rivals * len(rungs),
        )
        # That it breaks at all must stand out from every size tried. Where it does is one question.
        is_real = any(self.runs.is_clear(self.point(n), among=among) for n in clear)
        high = clear[0] if is_real else beyond
        low, worst = -1, -math.inf
        for rung, above in pairwise([*rungs, rungs[-1]]):
            worst = max(worst, self.runs.excess(self.point(above)).max())
            if rung < first and self.runs.is_clear(self.point(rung), worst):
                low = rung
        return Direction(self.change, self.sizes, low, first, high)

    def _next(self, gap: int) -> set[int]:
        """Rungs that widen the bracket until it has ends, or else that split its gaps."""
        (*_, low, first, high), rungs = self.known, sorted(self.tried)
        top, reach = len(self.sizes) - 1, max(self._strides(0.5), rungs[-1] - rungs[0])
        found = {max(rungs[0] - reach, 0)} if low < 0 else set()
        found |= {min(rungs[-1] + reach, top)} if high > top else set()
        for below, above in pairwise(rungs):
            is_edge = below == low or above in (first, high)
            if is_edge and above - below > (1 if self.change.is_whole else gap):
                found.add((below + above) // 2)
        return found - self.tried

    def narrow(self, times: int, gap: int, steps: float) -> Searching[None]:
        """With `times` the first seeds on each size in doubt, until so many steps have run."""
        yield {self.point(rung): self.runs.first for rung in self.tried}
        while self.runs.steps < steps:
            *_, low, _, high = self.known
            depth = min(times * self.runs.first, len(self.runs.trial.seeds))
            doubted = (n for n in self.tried if low < n < high)
            wanted = {n: depth for n in doubted if self.runs.depth(self.point(n)) < depth}
            wanted = wanted or dict.fromkeys(self._next(gap), self.runs.first)
            if not wanted:
                return
            yield {self.point(rung): seeds for rung, seeds in wanted.items()}
            self.tried |= set(wanted)

    def _fewest(self, rung: int, groups: list[list[int]]) -> Searching[list[list[int]]]:
        """The groups in the order of their own losses, up to where they have most of the whole."""
        whole = self.point(rung, True)
        points = [self.point(rung, True, group) for group in groups]
        yield dict.fromkeys([whole, *points], self.runs.few)
        losses = [self.runs.losses(point).mean() for point in points]
        ranked = [groups[place] for place in np.argsort(losses)[::-1]]
        # The search's few seeds may show less than the trial's did.
        enough = MOST_IN_SEARCH * max(self.runs.losses(whole).mean(), self.runs.allowed)
        for count in (count for count in (1, 2, 3, 4, 6, 8) if count < len(groups)):
            point = self.point(rung, True, chain(*ranked[:count]))
            yield {point: self.runs.few}
            if self.runs.losses(point).mean() >= enough:
                return ranked[:count]
        return ranked

    def find_carriers(self) -> Searching[None]:
        if self.carriers or self.known.breaks_at is None:
            return
        every, rung = list(self.change.only or self.change.parts), self.known.broken
        narrowed = [every]
        while len(kept := narrowed[-1]) > 1:
            groups = [g.tolist() for g in np.array_split(kept, min(len(kept), MOST_GROUPS))]
            fewer = sorted(chain(*(yield from self._fewest(rung, groups))))
            if len(fewer) < len(kept):
                narrowed.append(fewer)
            if len(fewer) == len(kept) or len(groups) == len(kept):
                break
        size, whole = self.sizes[rung], self.point(rung)
        self.carriers = Carriers(every, size, None)
        for parts in narrowed[:0:-1][:2]:
            yield {(point := self.point(rung, parts=parts)): self.runs.first}
            lost = self.runs.losses(point)[: self.runs.depth(whole)]
            share = ratio_estimate(lost, self.runs.losses(whole)[: len(lost)])
            if share.value > MOST:
                self.carriers = Carriers(parts, size, share)
                return

    @property
    def nearness(self) -> tuple[float, float]:
        """The weakest first: by its size against an ordinary mismatch, and then by its loss."""
        if (size := self.known.breaks_at) is None:
            return math.inf, 0.0
        loss = self.runs.losses(self.point(self.known.first)).mean()
        distance = self.change.distance(size)
        if self.change.is_whole and loss > self.runs.allowed:
            # One step of delay may be far more than it takes.
            distance = max(distance - 1 + self.runs.allowed / loss, 0)
        return distance / self.change.ordinary, -loss

    def rank(self) -> tuple[bool, float, float]:
        """A break that may be chance comes after every clear one."""
        return not self.known.is_clear, *self.nearness

    def curve(self) -> pd.DataFrame:
        """The readout at each size that was run on the trial's seeds."""
        runs, rows = self.runs, []
        way, unchanged = runs.trial.direction() or 1, runs.scores(Point()).mean()
        for rung in sorted(self.tried):
            row, size = runs.row(self.point(rung)), self.sizes[rung]
            mean, *ends = (way * (unchanged - row[f"loss{end}"]) for end in ("", "_low", "_high"))
            means = Estimate(mean, *sorted(ends)).columns("mean")
            rows.append({"size": size, "seeds": row["seeds"]} | means | row)
        return pd.DataFrame(rows)
