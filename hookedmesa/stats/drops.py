"""The drops in a series of checkpoints, and whether it recovers from one."""

from itertools import combinations, pairwise

import numpy as np
from jaxtyping import Bool, Float

from hookedmesa.stats.ratios import ALPHA, differs

# A drop between neighbours that is under this part of the whole fall is a slope's step.
SMALLEST_PART = 0.25
# As parts of a drop: another that is nearly as large, and how much of it a recovery regains.
NEARLY_AS_LARGE, REGAINED = 0.7, 0.9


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


def like_drops(
    scores: Float[np.ndarray, "checkpoint seed"], drop: tuple[int, int], direction: int | None = 1
) -> list[tuple[int, int]]:
    """Other real drops between neighbours that are nearly as large, or within noise of it."""

    def falls(before: int, after: int) -> Float[np.ndarray, " seed"]:
        apart = scores[before] - scores[after]
        return np.asarray(apart * (direction or np.sign(apart.mean())))

    named, found = falls(*drop), []
    for before, after in pairwise(range(len(scores))):
        own = falls(before, after)
        is_real = own.mean() > 0 and differs(
            scores[before], scores[after], ALPHA / (len(scores) - 1)
        )
        is_like = own.mean() >= NEARLY_AS_LARGE * named.mean() or not differs(named, own)
        if is_real and is_like and not drop[0] <= before < drop[1]:
            found.append((before, after))
    return sorted(found, key=lambda pair: -falls(*pair).mean())


def recovered(
    scores: Float[np.ndarray, "checkpoint seed"], drop: tuple[int, int]
) -> Bool[np.ndarray, "2 later"]:
    """Whether each checkpoint after the drop is back at the level before it, and whether it is
    clearly off that level. One that is back is clearly out of the drop, allowing for their number,
    and has regained nearly all, or else most with the rest within noise."""
    (before, after), later = scores[list(drop)], scores[drop[1] + 1 :]
    regained = (later.mean(axis=1) - after.mean()) / (before.mean() - after.mean())

    def apart(level: Float[np.ndarray, " seed"], among: int) -> Bool[np.ndarray, " later"]:
        return np.array([differs(level, own, ALPHA / among) for own in later], bool)

    is_near = (regained >= REGAINED) | ((regained >= NEARLY_AS_LARGE) & ~apart(before, 1))
    # The drop was picked partly because the checkpoint before it was lucky on these seeds.
    return np.array([is_near & apart(after, len(later)), ~is_near & apart(before, len(scores))])
