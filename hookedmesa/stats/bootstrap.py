"""95% intervals from resampling episodes, and the test for a gap."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from numpy.typing import ArrayLike
from scipy import special

RESAMPLES = 1000
# Five episodes all fall on one side of the truth more than one time in 20.
FEWEST_TO_RESAMPLE = 6
# Two copies of one policy can differ by float32 rounding, consistently, and that is no gap.
ROUNDING = 1e-5
# How often each resample holds each episode. A sum over all resamples is then one matrix product.
Counts = Float[np.ndarray, "episode draw"]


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


def counts_of(rows: Int[np.ndarray, "draw _drawn"], episodes: int) -> Counts:
    return np.array([np.bincount(row, minlength=episodes) for row in rows], float).T


@lru_cache(maxsize=2)
def resample_counts(count: int) -> Counts:
    return counts_of(resample_rows(count), count)


def resampled_means(runs: ArrayLike, counts: Counts) -> Float[np.ndarray, "_run draw"]:
    """Each run's, over the episodes in which all the runs are finite."""
    finite = np.isfinite(runs).all(axis=0)
    sums = np.vstack([np.where(finite, runs, 0), finite]) @ counts
    with allowing_undefined():
        return np.asarray(sums[:-1] / sums[-1])


def resampled_medians(
    values: Float[np.ndarray, " episode"], counts: Real[np.ndarray, "episode draw"]
) -> Float[np.ndarray, " draw"]:
    """Of those that are not NaN. One sort serves all resamples."""
    order = values.argsort()[: np.count_nonzero(~np.isnan(values))]
    up_to, ordered = counts[order].cumsum(axis=0, dtype=counts.dtype), [*values[order], np.nan]
    total = up_to[-1:].sum(axis=0, dtype=counts.dtype)
    middles = [(up_to <= rank).sum(axis=0) for rank in ((total - 1) // 2, total // 2)]
    return np.asarray(np.take(ordered, middles).mean(axis=0))


class Resampled(NamedTuple):
    """A statistic of so many `episodes`, along the last axis for them and for their resamples."""

    draws: Float[np.ndarray, "*batch draw"]
    episodes: int

    @staticmethod
    def means(values: Float[np.ndarray, "*batch episode"]) -> "Resampled":
        """Of those that are not NaN."""
        counts = resample_counts(values.shape[-1])
        with allowing_undefined():
            draws = np.nan_to_num(values) @ counts / (~np.isnan(values) @ counts)
        return Resampled(draws, len(counts))

    @staticmethod
    def medians(values: Float[np.ndarray, "*batch episode"]) -> "Resampled":
        counts = resample_counts(values.shape[-1])
        return Resampled(np.apply_along_axis(resampled_medians, -1, values, counts), len(counts))

    def like(self, draws: Float[np.ndarray, "*batch draw"]) -> "Resampled":
        return Resampled(draws, self.episodes)


def interval(draws: Float[np.ndarray, " draw"], count: int) -> tuple[float, float]:
    """The percentile interval of a statistic over `resample_rows(count)`.

    The tails are widened as a t interval's are, since plain percentiles cover too little in
    small samples. No resample leaves its episodes' range, so for a few it is at least a t interval.
    """
    finite = draws[1:][np.isfinite(draws[1:])]
    if count < 2 or not len(finite):
        return np.nan, np.nan
    errors = np.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 0.975)
    low, high = np.quantile(finite, special.ndtr([-errors, errors]))
    if count < FEWEST_TO_RESAMPLE:
        reach = errors * finite.std()
        low, high = np.fmin(low, draws[0] - reach), np.fmax(high, draws[0] + reach)
    return float(low), float(high)


def mean_with_interval(values: Float[np.ndarray, " episode"]) -> tuple[float, float, float]:
    means = values @ resample_counts(len(values)) / len(values)
    return float(values.mean()), *interval(means, len(values))


def smallest_gap(variances: Float[np.ndarray, "2 ..."]) -> Float[np.ndarray, "..."]:
    """A tenth of the pooled deviation."""
    return np.asarray(np.sqrt(variances.mean(axis=0)) / 10)


def resampled_gaps(
    first: Float[np.ndarray, " episode"], second: Float[np.ndarray, " episode"], counts: Counts
) -> Bool[np.ndarray, " draw"]:
    """Whether the paired t interval leaves out 0, and the gap is at least the `smallest_gap`.

    Only episodes in which both readings are finite count.
    """
    both = np.isfinite(first) & np.isfinite(second)
    count = both @ counts
    with allowing_undefined():
        runs = np.array([first - second, first, second])
        # Squares about the sample's own means keep their precision.
        centres = runs.mean(axis=1, where=both, keepdims=True)
        means = resampled_means([*(runs - centres), *(runs - centres) ** 2, abs(first)], counts)
        variances = (means[3:6] - means[:3] ** 2).clip(0) * count / (count - 1)
        size = np.abs(means[0] + centres[0])
        return np.asarray(
            (size > special.stdtrit(count - 1, 0.975) * np.sqrt(variances[0] / count))
            & (size >= smallest_gap(variances[1:]))
            & (size > ROUNDING * means[6])
        )


def has_gap(first: Float[np.ndarray, " episode"], second: Float[np.ndarray, " episode"]) -> bool:
    return bool(resampled_gaps(first, second, np.ones((len(first), 1)))[0])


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
    return float(means[0]), *interval(means, count)
