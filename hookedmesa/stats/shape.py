"""The shape call: whether a few directions of a layer carry its patch."""

from collections.abc import Mapping, Sequence

REPRODUCED_WITHIN = 0.05
MOST_VARIANCE = 0.9


def reproduces(medians: Sequence[float], whole_layer_medians: Sequence[float]) -> bool:
    pairs = zip(medians, whole_layer_medians, strict=True)
    return all(median >= whole - REPRODUCED_WITHIN for median, whole in pairs)


def shape_call(is_locus: bool, rank_for_variance: int, reproduced: Mapping[int, bool]) -> str:
    """`reproduced` holds the ranks that were swept; `rank_for_variance` reaches MOST_VARIANCE."""
    if not is_locus:
        return "GG6b-shape-C"
    working = [rank for rank, works in reproduced.items() if works]
    if any(rank_for_variance <= rank <= 10 for rank in working):
        return "GG6b-shape-A"
    fewest = min(working, default=float("inf"))
    # Needing 20 is shown only by a failure at 19 or more, below every rank that works.
    if rank_for_variance >= 30 or any(19 <= rank < fewest for rank in reproduced):
        return "GG6b-shape-B"
    return "inconclusive"
