"""Methods 11 to 15: which units a patch needs. They are ranked on seeds that do not score them.

Method 7, and 11 to 13 again, take the main pair's components to pairs that they never saw.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from hookedmesa.analyses.pairs import Pair
from hookedmesa.directions.basis import Basis
from hookedmesa.interventions.edits import Replace
from hookedmesa.mesa.study.follow_ons.scoring import (
    COMPONENTS,
    LastLayer,
    MethodTable,
    Published,
    Resampled,
    SeedSplits,
    Successes,
    highest,
    typical,
)
from hookedmesa.stats.bootstrap import allowing_undefined

# The mean cost from which zeroing a unit counts as hurting, or, below its negative, as helping.
NOTABLE_COST = 0.01
SHUFFLES = 1000
Sets = Bool[np.ndarray, "*batch unit"]


def mean_costs(costs: Successes) -> Float[np.ndarray, "2 unit"]:
    with allowing_undefined():
        return np.asarray(np.nanmean(costs, axis=-1))


def critical_sets(costs: Successes, size: int) -> Bool[np.ndarray, "2 draw unit"]:
    """For the seeds themselves, in draw 0, and for each of their resamples."""
    return highest(Resampled.means(costs).draws.swapaxes(1, 2), size)


def jaccard(first: Sets, second: Sets) -> Float[np.ndarray, "*batch"]:
    return np.asarray((first & second).sum(axis=-1) / (first | second).sum(axis=-1))


def overlap(first: Sets, second: Sets, seeds: int) -> Resampled:
    """Its value is the median over resamples, as published."""
    draws = jaccard(first, second)
    draws[..., 0] = np.median(draws[..., 1:], axis=-1)
    return Resampled(draws, seeds)


def drops(
    layer: LastLayer, basis: Basis | None, sets: Bool[np.ndarray, "2 unit"]
) -> tuple[Resampled, Resampled, Resampled]:
    """For each direction's set: its drop in that direction, in the other, and the difference."""
    medians = Resampled.medians(layer.costs(basis, torch.from_numpy(sets)))
    own, other = (medians.draws[ways, [0, 1]] for ways in ([0, 1], [1, 0]))
    return medians.like(own), medians.like(other), medians.like(own - other)


def single_units(
    splits: SeedSplits, basis: Basis, costs: Successes, table: MethodTable, published: Published
) -> None:
    means = mean_costs(costs)
    table.add(11, "largest mean cost", means.max(axis=1), published)
    worst, levels = torch.from_numpy(highest(means, 1)), [r.mean(0) for r in splits.fitting.rows]
    for label, patch, level in (
        ("that unit on other seeds", basis, None),
        ("that unit, with no patch", None, None),
        ("that unit, set to its mean", basis, levels),
    ):
        own = splits.scoring.costs(patch, worst, level)[[0, 1], [0, 1]]
        table.control(11, label, Resampled.means(own))


def random_dissociation(layer: LastLayer, basis: Basis, table: MethodTable) -> None:
    random = typical(layer.costs(basis, layer.random_sets(layer.set_size)))
    table.control(12, "drop, random sets", random)
    difference = random.like(random.draws - random.draws[::-1])
    table.control(12, "dissociation, random sets", difference)


def _opposed(means: Float[np.ndarray, "2 *batch unit"]) -> Bool[np.ndarray, "2 *batch unit"]:
    """The units that hurt each direction and help the other."""
    return np.asarray((means >= NOTABLE_COST) & (means[::-1] <= -NOTABLE_COST))


def _signed_effects(costs: Successes, again: Successes, table: MethodTable) -> None:
    means = mean_costs(costs)
    opposed, copies = _opposed(means), np.repeat(means[:, None], SHUFFLES, axis=1)
    shuffled = _opposed(np.random.default_rng(0).permuted(copies, axis=-1))
    table.add(15, "units that hurt it and help the other", opposed.sum(1).astype(float), (9, 22))
    table.control(15, "with shuffled unit labels", shuffled.sum(axis=2).mean(axis=1))
    kept = opposed & _opposed(mean_costs(again))
    table.control(15, "those that do on other seeds too", kept.sum(axis=1).astype(float))


def units_task(pair: Pair, seeds: int) -> str:
    splits, table = SeedSplits.of(pair, seeds), MethodTable()
    scoring, basis, size = splits.scoring, splits.leading(), splits.scoring.set_size
    costs, again = (layer.unit_costs(basis) for layer in (splits.ranking, splits.reranking))
    single_units(splits, basis, costs, table, (0.040, 0.096))

    sets, few = critical_sets(costs, size), costs.shape[-1]
    labels = ("drop in its own direction", "drop in the other", "dissociation")
    published = ((0.077, 0.579), (-0.097, -0.083), (0.174, 0.662))
    for row in zip(labels, drops(scoring, basis, sets[:, 0]), published, strict=True):
        table.add(12, *row)
    random_dissociation(scoring, basis, table)
    table.control(12, "dissociation, with no patch", drops(scoring, None, sets[:, 0])[2])
    in_sample = drops(splits.ranking, basis, sets[:, 0])[2]
    table.control(12, "dissociation, on the seeds that chose", in_sample)

    table.add(13, "Jaccard between directions", overlap(sets[0], sets[1], few), 0.049)
    table.add(13, "chance", size / (2 * scoring.width - size), 0.067, control=True)
    table.control(13, "between two sets of seeds", overlap(sets, critical_sets(again, size), few))
    _signed_effects(costs, again, table)
    return table.text()


def _mean_overlap(layer: LastLayer, bases: list[Basis]) -> Resampled:
    sets = [critical_sets(layer.unit_costs(basis), layer.set_size) for basis in bases]
    overlaps = [jaccard(first, second) for first, second in combinations(sets, 2)]
    return Resampled(np.mean(overlaps, axis=0), len(layer.trial.seeds))


def each_component_task(pair: Pair, seeds: int) -> str:
    splits, table = SeedSplits.of(pair, seeds), MethodTable()
    bases = [splits.leading().columns([number]) for number in range(COMPONENTS)]
    table.add(14, "mean Jaccard", _mean_overlap(splits.ranking, bases), (0.322, 0.430))
    return table.text()


def each_random_direction_task(pair: Pair, seeds: int) -> str:
    layer, table = SeedSplits.of(pair, seeds).ranking, MethodTable()
    table.control(14, "random directions", _mean_overlap(layer, layer.random_bases(1, COMPONENTS)))
    return table.text()


GAP = "gap in the readout"


class _Published(NamedTuple):
    success: Published = None
    largest_cost: Published = None
    main_sets: Published = None
    own_sets: Published = None
    overlap: Published = None


_PUBLISHED = {
    "J1": _Published(
        (0.941, 0.162), (0.114, 0.068), (0.113, 0.151), (0.128, 0.208), (0.255, 0.422)
    ),
    "J2": _Published(
        (1.001, 0.631), (0.081, 0.374), (0.096, 0.508), (0.253, 0.392), (0.067, 0.684)
    ),
}


def other_pair_task(pairs: tuple[Pair, Pair], seeds: int) -> str:
    """For the main pair and another. One that does not split gets only the row of its gap."""
    main, own = (SeedSplits.of(pair, seeds) for pair in pairs)
    table, scoring, size = MethodTable(pairs[1].name), own.scoring, own.scoring.set_size
    protected, collapsed = scoring.readouts
    table.control(7, GAP, Resampled.means(collapsed - protected))
    if not scoring.is_split:
        return table.text()
    basis, published = main.leading(), _PUBLISHED.get(pairs[1].name, _Published())
    table.add(7, "median success", typical(scoring.spanned([basis])), published.success)
    table.control(7, "its whole layer", typical(scoring.patched([Replace()])))
    table.control(7, "its own components", typical(scoring.spanned([own.leading()])))
    table.control(7, "random subspaces", typical(scoring.spanned(scoring.random_bases(COMPONENTS))))

    costs = own.ranking.unit_costs(basis)
    single_units(own, basis, costs, table, published.largest_cost)
    theirs, ours = (critical_sets(c, size) for c in (main.ranking.unit_costs(basis), costs))
    for label, sets, figures in (
        ("the main pair's sets", theirs, published.main_sets),
        ("its own sets", ours, published.own_sets),
    ):
        table.add(12, f"dissociation, {label}", drops(scoring, basis, sets[:, 0])[2], figures)
    random_dissociation(scoring, basis, table)
    table.control(12, "dissociation, with no patch", drops(scoring, None, ours[:, 0])[2])
    shared = overlap(theirs, ours, costs.shape[-1])
    table.add(13, "Jaccard with the main pair", shared, published.overlap)
    return table.text()
