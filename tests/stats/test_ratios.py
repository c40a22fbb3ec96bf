import numpy as np
import pytest

from hookedmesa.stats.drops import largest_drop
from hookedmesa.stats.ratios import mean_estimate, ratio_estimate


@pytest.mark.parametrize("alpha", [0.05, 0.2])
def test_a_ratios_interval_misses_as_often_as_it_says(alpha):
    random, misses = np.random.default_rng(0), 0
    for _ in range(2000):
        gaps = random.normal(1, 1, 24)
        found = ratio_estimate(0.3 * gaps + random.normal(0.4, 1, 24), gaps, alpha)
        misses += not found.low <= 0.7 <= found.high
    assert misses / 2000 == pytest.approx(alpha, rel=0.25)


def test_a_ratio_is_above_zero_just_when_its_numerator_is():
    random = np.random.default_rng(1)
    samples = [(random.normal(0.4, 1, 24), random.normal(3, 1, 24)) for _ in range(100)]
    above = [ratio_estimate(*sample).low > 0 for sample in samples]
    assert above == [mean_estimate(sample[0]).low > 0 for sample in samples]
    assert 10 < sum(above) < 90


def test_a_ratio_to_what_may_be_nothing_is_unbounded():
    gaps = np.array([1.0, -1.0, 2.0, -1.5])
    assert ratio_estimate(gaps, gaps) == (1, -np.inf, np.inf)


@pytest.mark.parametrize(
    ("means", "drop"),
    [
        ([0, 9, 8, 2, 9], (2, 3)),
        ([0, 3, 6, 9], None),
        ([9 - 0.3 * n for n in range(20)], (0, 19)),
    ],
    ids=["sudden", "rising", "gradual"],
)
def test_the_largest_drop(means, drop):
    noise = np.random.default_rng(0).normal(0, 0.5, (len(means), 64))
    assert largest_drop(np.array(means)[:, None] + noise) == drop


def test_noise_between_many_checkpoints_is_seldom_a_drop():
    random = np.random.default_rng(0)
    assert sum(largest_drop(random.normal(size=(12, 32))) is not None for _ in range(100)) <= 8
