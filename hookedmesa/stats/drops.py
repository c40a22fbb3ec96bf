"""The largest real drop in a series of checkpoints."""

from itertools import combinations, pairwise

import numpy as np
from jaxtyping import Float

from hookedmesa.stats.ratios import ALPHA, differs

# A drop between neighbours that is under this part of the whole fall is a slope's step.
SMALLEST_PART = 0.25


def largest_drop(
    scores: Float[np.ndarray, "checkpoint seed"], direction: int | None = 1
) -> tuple[int, int] | None:
    """The checkpoints before and after it. They are neighbours, unless the decline is gradual.
    The test is widened for the number of drops that could have been picked.

    `direction` is 1 if more is better, -1 if less is, and None for a change either way.
    """
    means, places = scores.mean(axis=1), range(len(scores))

    def size(pair: tuple[int, int]) -> float:
        fall = float(means[pair[0]] - means[pair[1]])
        return abs(fall) if direction is None else direction * fall

    def largest(pairs: list[tuple[int, int]]) -> tuple[int, int] | None:
        for before, after in sorted(pairs, key=lambda pair: (-size(pair), pair[1] - pair[0])):
            is_worse = size((before, after)) > 0
            if is_worse and differs(scores[before], scores[after], ALPHA / len(pairs)):
                return before, after
        return None

    sudden, whole = largest(list(pairwise(places))), largest(list(combinations(places, 2)))
    if sudden and (not whole or size(sudden) >= SMALLEST_PART * size(whole)):
        return sudden
    return whole
