"""Means and ratios of means, with closed-form intervals at any level.

Intervals that are widened for many comparisons reach further into the tails than resampling can.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from hookedmesa.stats.bootstrap import ROUNDING

Sample = Float[np.ndarray, " episode"]
ALPHA = 0.05


class Estimate(NamedTuple):
    """A `value` and its interval from `low` to `high`, which are infinite if nothing bounds it."""

    value: float
    low: float
    high: float

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def critical_t(count: int, alpha: float) -> float:
    return float(special.stdtrit(count - 1, 1 - alpha / 2))


def fewest_seeds(alpha: float) -> int:
    """For a t test at this level. Where episodes are won or lost by the toss of a coin, one policy
    wins all of n that the other loses 2 times in 4^n, and t is then infinite."""
    return math.ceil(math.log(2 / alpha, 4))


def t_statistic(values: Sample) -> float:
    error = values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() / max(error, 1e-300 + 1e-9 * abs(values.mean())))


def differs(first: Sample, second: Sample, alpha: float = ALPHA) -> bool:
    """By a paired t test, and by more than rounding, however widely the seeds themselves vary."""
    apart = first - second
    is_clear = abs(t_statistic(apart)) > critical_t(len(apart), alpha)
    return is_clear and bool(abs(apart.mean()) > ROUNDING * np.abs(first).mean())


def mean_estimate(values: Sample, alpha: float = ALPHA) -> Estimate:
    """The t interval, which misses the mean with probability `alpha`."""
    mean = float(values.mean())
    reach = critical_t(len(values), alpha) * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, mean - reach, mean + reach)


def ratio_estimate(numerators: Sample, denominators: Sample, alpha: float = ALPHA) -> Estimate:
    """Fieller's interval: every r at which a t test accepts that numerators - r·denominators
    has a mean of 0. It is unbounded while the denominators' own interval includes 0."""
    count, scale = len(numerators), float(denominators.mean())
    if scale == 0:
        return Estimate(math.nan, -math.inf, math.inf)
    ratio = float(numerators.mean()) / scale
    # Solved for r - ratio, which keeps its precision where the two samples are nearly equal.
    spread = np.cov((numerators - ratio * denominators) / scale, denominators / scale)
    (residual, shared), (_, own) = spread * critical_t(count, alpha) ** 2 / count
    if own >= 1:
        return Estimate(ratio, -math.inf, math.inf)
    reach = math.sqrt(shared**2 + (1 - own) * residual)
    low, high = (float(ratio + (end - shared) / (1 - own)) for end in (-reach, reach))
    return Estimate(ratio, low, high)
