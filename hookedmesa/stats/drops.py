"""The largest real drop in a series of checkpoints."""

from itertools import combinations

import numpy as np
from jaxtyping import Float

from hookedmesa.stats.bootstrap import has_gap
from hookedmesa.stats.ratios import ALPHA, critical_t, t_statistic

# A drop between neighbours that is under this part of the whole fall is a slope's step.
SMALLEST_PART = 0.25


def largest_drop(scores: Float[np.ndarray, "checkpoint seed"]) -> tuple[int, int] | None:
    """The checkpoints before and after it, where more is better. They are neighbours, unless the
    decline is gradual. The test is widened for the number of drops that could have been picked."""
    means, count = scores.mean(axis=1), len(scores)

    def size(pair: tuple[int, int]) -> float:
        return float(means[pair[0]] - means[pair[1]])

    def largest(pairs: list[tuple[int, int]]) -> tuple[int, int] | None:
        needed = critical_t(scores.shape[1], ALPHA / len(pairs))
        for before, after in sorted(pairs, key=lambda pair: (-size(pair), pair[1] - pair[0])):
            first, second = scores[before], scores[after]
            if t_statistic(first - second) > needed and has_gap(first, second):
                return before, after
        return None

    sudden = largest([(index, index + 1) for index in range(count - 1)])
    whole = largest(list(combinations(range(count), 2)))
    return (
        sudden if sudden and (not whole or size(sudden) >= SMALLEST_PART * size(whole)) else whole
    )
