"""95% intervals from resampling episodes, and the test for a gap."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

RESAMPLES = 1000
# Two copies of one policy can differ by float32 rounding, consistently, and that is no gap.
ROUNDING = 1e-5


@contextmanager
def allowing_undefined() -> Iterator[None]:
    """Statistics of nothing are NaN, without a warning."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


@lru_cache(maxsize=2)
def resample_rows(count: int) -> Int[np.ndarray, "draw count"]:
    """Row 0 is the sample itself, and the rest are resamples."""
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    rows = np.vstack([np.arange(count), draws])
    rows.flags.writeable = False
    return rows


def interval(draws: Float[np.ndarray, " draw"], count: int) -> tuple[float, float]:
    """The percentile interval of a statistic over `resample_rows(count)`.

    The tails are widened as a t interval's are, since plain percentiles cover too little in
    small samples.
    """
    finite = draws[1:][np.isfinite(draws[1:])]
    if count < 2 or not len(finite):
        return np.nan, np.nan
    tail = special.ndtr(-np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.975))
    low, high = np.quantile(finite, [tail, 1 - tail])
    return float(low), float(high)


def mean_with_interval(values: Float[np.ndarray, " episode"]) -> tuple[float, float, float]:
    means = values[resample_rows(len(values))].mean(axis=1)
    return float(means[0]), *interval(means, len(values))


def smallest_gap(
    first: Float[np.ndarray, "*draw episode"], second: Float[np.ndarray, "*draw episode"]
) -> Float[np.ndarray, "*draw"]:
    """A tenth of the pooled deviation."""
    both = np.isfinite(first) & np.isfinite(second)
    variance = (first.var(-1, ddof=1, where=both) + second.var(-1, ddof=1, where=both)) / 2
    return np.asarray(np.sqrt(variance) / 10)


def has_gap(
    first: Float[np.ndarray, "*draw episode"], second: Float[np.ndarray, "*draw episode"]
) -> Bool[np.ndarray, "*draw"]:
    """By the paired t interval, over the episodes in which both readings are finite."""
    both = np.isfinite(first) & np.isfinite(second)
    count = both.sum(axis=-1)
    with allowing_undefined():
        size = np.abs((first - second).mean(axis=-1, where=both))
        error = np.sqrt((first - second).var(-1, ddof=1, where=both) / count)
        return np.asarray(
            (size > special.stdtrit(count - 1, 0.975) * error)
            & (size >= smallest_gap(first, second))
            & (size > ROUNDING * np.abs(first).mean(axis=-1, where=both))
        )


def share_interval(successes: int, trials: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a share."""
    failures = trials - successes
    low = special.betaincinv(successes, failures + 1, 0.025) if successes else 0.0
    high = special.betaincinv(successes + 1, failures, 0.975) if failures else 1.0
    return float(low), float(high)


def mean_over_pairs(draws: Float[np.ndarray, "pair draw"]) -> tuple[float, float, float]:
    """The mean of a statistic over pairs, with an interval that resamples pairs, then episodes."""
    count, columns = draws.shape
    episodes = np.random.default_rng(1).integers(1, columns, size=(RESAMPLES + 1, count))
    episodes[0] = 0
    means = draws[resample_rows(count), episodes].mean(axis=1)
    return float(means[0]), *(interval(means, count) if count > 1 else (np.nan, np.nan))
