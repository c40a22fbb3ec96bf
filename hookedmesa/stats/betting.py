"""Whether one policy loses more than is allowed to another, by a test that may be looked at often.

A t test passes a sample in which no rare crash has turned up yet. This is the test by betting of
Waudby-Smith and Ramdas, which needs no variance, only a bound on what one episode can lose.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, special

from hookedmesa.stats.bootstrap import ROUNDING
from hookedmesa.stats.ratios import Estimate, Sample

Call = Literal["pass", "fail", "undecided"]
# The parts of its wealth that each of many bettors puts at risk on every seed.
STAKES = (np.arange(64) + 0.5) / 64
# From so many seeds on, a crash that is worse than any seen is taken to be too rare to wait for.
ENOUGH_SEEDS = 1000
# A failing gate waits for no crash of the old policy that costs more than so many times its size.
DEEPEST_GAIN = 10


def _evidence(values: Sample, most: float, mean: float) -> float:
    """The log of the wealth from betting that values of up to `most` average under `mean`. If they
    do not, the chance that the wealth ever reaches 1/alpha is at most alpha."""
    if mean >= most:
        return math.inf if (values < mean).any() else 0.0
    growth = np.log1p(np.outer(STAKES, (mean - values) / (most - mean))).sum(axis=1)
    return float(special.logsumexp(growth, b=1 / len(STAKES)))


def _upper_bound(values: Sample, most: float, alpha: float) -> float:
    def surplus(mean: float) -> float:
        return min(_evidence(values, most, mean), 1e3) + math.log(alpha)

    return optimize.brentq(surplus, values.mean(), most) if surplus(most) > 0 else most


@dataclass(frozen=True)
class Margin:
    """Two policies' scores on the same seeds, of which more is better.

    Attributes:
        tolerance: The loss that is allowed, as a share of the size of the old policy's mean.
        least: The loss that is allowed in any case.
        crash: What a crash that has not been seen may score.
        alpha: The chance of a wrong pass, and that of a wrong fail, over all looks.
    """

    new: Sample
    old: Sample
    tolerance: float
    least: float
    crash: float
    alpha: float

    @property
    def allowed(self) -> float:
        return max(self.tolerance * abs(float(self.old.mean())), self.least)

    @property
    def _excess(self) -> Sample:
        """Each seed's loss beyond what is allowed. The old policy's size is uncertain too."""
        share = self.tolerance * np.sign(self.old.mean()) * self.old
        return np.asarray(
            self.old - self.new - (share if self.allowed > self.least else self.least)
        )

    @property
    def _limits(self) -> tuple[float, float]:
        """The most by which a seed may go over what is allowed, and under it."""
        both, excess = np.append(self.new, self.old), self._excess
        seen = float(np.ptp(both))
        depth = max(seen, float(both.max()) - self.crash) if len(excess) < ENOUGH_SEEDS else seen
        gain = max(seen, min(depth, DEEPEST_GAIN * abs(float(self.old.mean()))))
        return max(depth, excess.max()), max(gain + self.allowed, -excess.min())

    @property
    def is_never_worse(self) -> bool:
        return bool((self.old - self.new <= ROUNDING * np.abs(self.old).mean()).all())

    @property
    def call(self) -> Call:
        (over, under), excess, needed = self._limits, self._excess, -math.log(self.alpha)
        # Where next to nothing is allowed, no bet could clear even a copy of the old policy.
        if len(excess) >= ENOUGH_SEEDS and self.is_never_worse:
            return "pass"
        if _evidence(excess, over, 0) >= needed:
            return "pass"
        return "fail" if _evidence(-excess, under, 0) >= needed else "undecided"

    @property
    def loss(self) -> Estimate:
        """Its bounds are the allowed losses at which the call would change."""
        (over, under), excess = self._limits, self._excess
        low = self.allowed - _upper_bound(-excess, under, self.alpha)
        high = self.allowed + _upper_bound(excess, over, self.alpha)
        return Estimate(float((self.old - self.new).mean()), float(low), float(high))
