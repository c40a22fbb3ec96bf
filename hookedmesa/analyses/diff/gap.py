"""Whether the two policies differ, and their own readouts on the scoring seeds."""

from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np

from hookedmesa.analyses.diff.budget import Budget, seeds_from
from hookedmesa.analyses.diff.mixer import Sides
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import Trial
from hookedmesa.stats.bootstrap import has_gap
from hookedmesa.stats.ratios import ALPHA, Estimate, critical_t, mean_estimate, t_statistic

# Seeds are added up to three times, and each look at them is a chance to be misled.
GAP_ALPHA = ALPHA / 3
GAP_PORTION = 0.45


class Baselines:
    """
    Args:
        sides: The two policies.
        trial: Its seeds come first, and those after them are added as they are needed.
        budget: Pays for the episodes.
        searched: Seeds that must never be among them.
        known: The two policies' readouts on the trial's seeds, if they have been run.
    """

    def __init__(
        self,
        sides: Sides,
        trial: Trial,
        budget: Budget,
        searched: Collection[int],
        known: Sequence[Readouts] | None = None,
    ) -> None:
        self._sides, self._trial, self._budget = sides, trial, budget
        self._further = seeds_from(max(trial.seeds) + 1, {*searched, *trial.seeds})
        self.seeds = list(trial.seeds)
        self.readouts = list(known or self._run(self.seeds))

    def _run(self, seeds: list[int]) -> list[Readouts]:
        found = [baseline(side, self._trial.on(seeds)) for side in self._sides]
        self._budget.spend(2 * len(seeds), sum(each["steps"].sum() for each in found))
        return found

    def extend(self, count: int) -> None:
        if added := list(islice(self._further, max(0, count - len(self.seeds)))):
            self.seeds += added
            both = zip(self.readouts, self._run(added), strict=True)
            self.readouts = [join_readouts(list(parts)) for parts in both]

    def pooled(self, others: Sequence[Readouts], readout: str) -> list[np.ndarray]:
        return [
            np.append(a[readout], b[readout]) for a, b in zip(self.readouts, others, strict=True)
        ]

    def settle_gap(self, searched: Sequence[Readouts], readout: str) -> tuple[Estimate, bool]:
        """The first policy's mean less the second's, over these and the search's seeds, and
        whether it is a gap. Seeds are added while that is in doubt."""
        while True:
            first, second = self.pooled(searched, readout)
            count, evidence = len(first), abs(t_statistic(first - second))
            gap = mean_estimate(first - second, GAP_ALPHA)
            real = bool(has_gap(first, second)) and evidence > critical_t(count, GAP_ALPHA)
            negligible = np.sqrt((first.var() + second.var()) / 2) / 10
            ruled_out = max(-gap.low, gap.high) <= negligible or (evidence < 1 and count >= 256)
            room = int(GAP_PORTION * self._budget.total - self._budget.spent) // 2
            if real or ruled_out or np.allclose(first, second, 1e-5, 0) or room < count // 4:
                return gap, real
            self.extend(len(self.seeds) + min(count, room))
