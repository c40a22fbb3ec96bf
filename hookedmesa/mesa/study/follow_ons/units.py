"""Methods 11 to 15: which units a patch needs. They are ranked on seeds that do not score them."""

from itertools import combinations

import numpy as np
import torch
from jaxtyping import Bool, Float

from hookedmesa.analyses.pairs import Pair
from hookedmesa.directions.basis import Basis
from hookedmesa.mesa.study.follow_ons.bench import COMPONENTS, Bench, Benches, Successes, highest
from hookedmesa.mesa.study.follow_ons.sheet import Published, Resampled, Sheet, typical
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
    bench: Bench, basis: Basis | None, sets: Bool[np.ndarray, "2 unit"]
) -> tuple[Resampled, Resampled, Resampled]:
    """For each direction's set: its drop in that direction, in the other, and the difference."""
    medians = Resampled.medians(bench.costs(basis, torch.from_numpy(sets)))
    own, other = (medians.draws[ways, [0, 1]] for ways in ([0, 1], [1, 0]))
    return medians.like(own), medians.like(other), medians.like(own - other)


def single_units(
    benches: Benches, basis: Basis, costs: Successes, sheet: Sheet, published: Published
) -> None:
    means = mean_costs(costs)
    sheet.add(11, "largest mean cost", means.max(axis=1), published)
    worst, levels = torch.from_numpy(highest(means, 1)), [r.mean(0) for r in benches.fitting.rows]
    for label, patch, level in (
        ("that unit on other seeds", basis, None),
        ("that unit, with no patch", None, None),
        ("that unit, set to its mean", basis, levels),
    ):
        own = benches.scoring.costs(patch, worst, level)[[0, 1], [0, 1]]
        sheet.control(11, label, Resampled.means(own))


def random_dissociation(bench: Bench, basis: Basis, sheet: Sheet) -> None:
    random = typical(bench.costs(basis, bench.random_sets(bench.set_size)))
    sheet.control(12, "drop, random sets", random)
    difference = random.like(random.draws - random.draws[::-1])
    sheet.control(12, "dissociation, random sets", difference)


def _opposed(means: Float[np.ndarray, "2 *batch unit"]) -> Bool[np.ndarray, "2 *batch unit"]:
    """The units that hurt each direction and help the other."""
    return np.asarray((means >= NOTABLE_COST) & (means[::-1] <= -NOTABLE_COST))


def _signed_effects(costs: Successes, again: Successes, sheet: Sheet) -> None:
    means = mean_costs(costs)
    opposed, copies = _opposed(means), np.repeat(means[:, None], SHUFFLES, axis=1)
    shuffled = _opposed(np.random.default_rng(0).permuted(copies, axis=-1))
    sheet.add(15, "units that hurt it and help the other", opposed.sum(1).astype(float), (9, 22))
    sheet.control(15, "with shuffled unit labels", shuffled.sum(axis=2).mean(axis=1))
    kept = opposed & _opposed(mean_costs(again))
    sheet.control(15, "those that do on other seeds too", kept.sum(axis=1).astype(float))


def units_cell(pair: Pair, seeds: int) -> str:
    benches, sheet = Benches.of(pair, seeds), Sheet()
    scoring, basis, size = benches.scoring, benches.leading(), benches.scoring.set_size
    costs, again = (bench.unit_costs(basis) for bench in (benches.ranking, benches.reranking))
    single_units(benches, basis, costs, sheet, (0.040, 0.096))

    sets, few = critical_sets(costs, size), costs.shape[-1]
    labels = ("drop in its own direction", "drop in the other", "dissociation")
    published = ((0.077, 0.579), (-0.097, -0.083), (0.174, 0.662))
    for row in zip(labels, drops(scoring, basis, sets[:, 0]), published, strict=True):
        sheet.add(12, *row)
    random_dissociation(scoring, basis, sheet)
    sheet.control(12, "dissociation, with no patch", drops(scoring, None, sets[:, 0])[2])
    in_sample = drops(benches.ranking, basis, sets[:, 0])[2]
    sheet.control(12, "dissociation, on the seeds that chose", in_sample)

    sheet.add(13, "Jaccard between directions", overlap(sets[0], sets[1], few), 0.049)
    sheet.add(13, "chance", size / (2 * scoring.width - size), 0.067, control=True)
    sheet.control(13, "between two sets of seeds", overlap(sets, critical_sets(again, size), few))
    _signed_effects(costs, again, sheet)
    return sheet.text()


def _mean_overlap(bench: Bench, bases: list[Basis]) -> Resampled:
    sets = [critical_sets(bench.unit_costs(basis), bench.set_size) for basis in bases]
    overlaps = [jaccard(first, second) for first, second in combinations(sets, 2)]
    return Resampled(np.mean(overlaps, axis=0), len(bench.trial.seeds))


def each_component_cell(pair: Pair, seeds: int) -> str:
    benches, sheet = Benches.of(pair, seeds), Sheet()
    bases = [benches.leading().columns([number]) for number in range(COMPONENTS)]
    sheet.add(14, "mean Jaccard", _mean_overlap(benches.ranking, bases), (0.322, 0.430))
    return sheet.text()


def each_random_direction_cell(pair: Pair, seeds: int) -> str:
    bench, sheet = Benches.of(pair, seeds).ranking, Sheet()
    sheet.control(14, "random directions", _mean_overlap(bench, bench.random_bases(1, COMPONENTS)))
    return sheet.text()
