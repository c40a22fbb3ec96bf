import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookedmesa.stats.bootstrap import (
    Resampled,
    allowing_undefined,
    counts_of,
    has_gap,
    interval,
    mean_over_pairs,
    mean_with_interval,
    resample_rows,
    resampled_gaps,
    resampled_means,
    resampled_medians,
    share_interval,
)
from hookedmesa.stats.patching import RESCUE, Cell, Measurements

CELL = Cell("registered", "net.1", RESCUE)


def measured(first, second, patched):
    sides = [{"r": np.asarray(values, float)} for values in (first, second, patched)]
    return Measurements(list(range(len(patched))), ("r",), *sides[:2], {CELL: sides[2]})


@pytest.mark.parametrize("count", [12, 64])
def test_intervals_cover_about_95_percent(count):
    random, hits = np.random.default_rng(count), []
    for _ in range(300):
        second = random.normal(size=count)
        first = second + 3 + 0.5 * random.normal(size=count)
        patched = second + 0.6 * (first - second) + 0.5 * random.normal(size=count)
        draws = measured(first, second, patched).draws[CELL]["r"]
        bounds = [interval(draws[:, 1], count), interval(draws[:, 2], count)]
        _, low, high = mean_with_interval(second)
        hits.append([*(a <= 0.6 <= b for a, b in bounds), low <= 0 <= high])
    assert np.mean(hits, axis=0) == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_mean_of_a_few_episodes_is_covered_too(count):
    samples = np.random.default_rng(count).normal(size=(400, count))
    hits = [low <= 0 <= high for _, low, high in map(mean_with_interval, samples)]
    assert np.mean(hits) == pytest.approx(0.95, abs=0.04)


@pytest.mark.parametrize("pairs", [3, 8])
def test_pooled_intervals_cover_when_pairs_differ_more_than_episodes(pairs):
    random, hits = np.random.default_rng(0), []
    for _ in range(200):
        episodes = random.normal(size=(pairs, 1)) + 0.2 * random.normal(size=(pairs, 16))
        _, low, high = mean_over_pairs(episodes[:, resample_rows(16)].mean(axis=2))
        hits.append(low <= 0 <= high)
    assert np.mean(hits) == pytest.approx(0.95, abs=0.045)


@pytest.mark.parametrize("count", [3, 64])
def test_noise_is_a_gap_one_time_in_twenty(count):
    first, second = np.random.default_rng(0).normal(size=(2, 4000, count))
    assert np.mean(list(map(has_gap, first, second))) == pytest.approx(0.05, abs=0.015)


@given(st.lists(st.sampled_from([np.nan, -3.5, 0.0, 1.0, 2.0, 1e6]), min_size=2, max_size=9))
def test_counting_resamples_equals_drawing_them(listed):
    values, rows = np.array(listed), resample_rows(len(listed))[:40]
    counts, other = counts_of(rows, len(listed)), np.arange(len(listed)) + 0.5
    with allowing_undefined():
        means, medians = np.nanmean(values[rows], axis=1), np.nanmedian(values[rows], axis=1)
    np.testing.assert_allclose(resampled_means([values], counts)[0], means, atol=1e-9)
    np.testing.assert_array_equal(resampled_medians(values, counts.astype(np.int32)), medians)
    np.testing.assert_allclose(Resampled.means(values).draws[:40], means, atol=1e-9)
    np.testing.assert_array_equal(Resampled.medians(values).draws[:40], medians)
    gaps = [has_gap(values[row], other[row]) for row in rows]
    assert resampled_gaps(values, other, counts).tolist() == gaps


def test_tiny_steady_differences_are_no_gap():
    values = np.random.default_rng(0).normal(size=64)
    assert has_gap(values, values + 0.5)
    assert not has_gap(values, values + 0.01)
    assert not has_gap(np.ones(64), np.ones(64) - 1e-7)


def test_a_seed_without_a_gap_is_left_out_of_the_mean_and_median():
    success = measured([1, 1, 1, 0], [0, 0, 0, 0], [0.2, 0.4, 0.9, 5]).summary.cells[CELL]["r"]
    assert success[:3] == pytest.approx((0.5, 0.4, 6.5 / 3))


@given(st.integers(0, 100), st.floats(-2, 2), st.floats(0.1, 100), st.floats(-50, 50))
def test_patch_success_is_the_share_moved_in_any_units(seed, share, scale, shift):
    second = np.random.default_rng(seed).normal(size=10)
    first = second + 1 + np.arange(10)
    sides = (first, second, second + share * (first - second))
    success = measured(*(scale * side + shift for side in sides)).summary.cells[CELL]["r"]
    assert success[:3] == pytest.approx([share] * 3, abs=1e-6)


def test_exact_intervals_of_a_share():
    assert share_interval(0, 5) == pytest.approx((0, 1 - 0.025 ** (1 / 5)))
    assert share_interval(5, 10) == pytest.approx((0.187, 0.813), abs=1e-3)
