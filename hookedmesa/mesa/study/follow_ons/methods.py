"""The methods. Directions are fitted, and units ranked, on seeds that do not score them.

1 to 3 patch a sparse autoencoder's features, and 4 to 10 the mean and the principal components of
the difference. 11 to 15 ask which units a patch needs. 7 takes the components to other pairs.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace.run import head_rows
from hookedmesa.directions.basis import Basis, Features, PrincipalComponents
from hookedmesa.directions.dictionary import Dictionary, FitSettings, fit_dictionary
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.mesa.study.follow_ons.scoring import (
    COMPONENTS,
    DRAWS,
    GAP,
    HELD_OUT,
    OTHER_SEED,
    STEPS,
    LastLayer,
    MethodTable,
    Published,
    Resampled,
    Rows,
    SeedSplits,
    Successes,
    highest,
    typical,
)
from hookedmesa.mesa.study.tasks import Task
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.bootstrap import allowing_undefined

TOP_FEATURES, TRAINING_SHARE = 10, 0.8
PUBLISHED_RANKS = {3: (0.881, 0.509), 5: (0.922, 0.830), 10: (0.960, 0.851)}
PUBLISHED_ASYMMETRY = {3: 0.373, 5: 0.092}
RANDOM_VECTORS = 20
# The mean cost from which zeroing a unit counts as hurting, or, below its negative, as helping.
NOTABLE_COST = 0.01
SHUFFLES = 1000
# Median success, largest cost, dissociation of the main pair's sets and of its own, and Jaccard.
PUBLISHED_PAIRS: dict[str, list[Published]] = {
    "J1": [(0.941, 0.162), (0.114, 0.068), (0.113, 0.151), (0.128, 0.208), (0.255, 0.422)],
    "J2": [(1.001, 0.631), (0.081, 0.374), (0.096, 0.508), (0.253, 0.392), (0.067, 0.684)],
    "J3": [None] * 5,
}
Sets = Bool[np.ndarray, "*batch unit"]


def _explained(features: Features, rows: Float[Tensor, "row unit"]) -> float:
    missed = features.decode(features.encode(rows)) - rows
    return float(1 - missed.square().sum() / (rows - rows.mean(dim=0)).square().sum())


def _peaks(dictionary: Dictionary, layer: LastLayer) -> Float[np.ndarray, "2 seed feature"]:
    """Each feature's maximum in each side's episodes."""
    return np.array(
        [
            [
                dictionary.encode(values[alive]).amax(dim=0).numpy()
                for values, alive in zip(run.cache[layer.site.name], run.alive, strict=True)
            ]
            for run in layer.episodes
        ],
        dtype=float,
    )


def _correlations(
    peaks: Float[np.ndarray, "episode feature"], readouts: Float[np.ndarray, " episode"]
) -> Float[np.ndarray, " feature"]:
    """NaN for a feature that does not vary."""
    peaks, readouts = peaks - peaks.mean(axis=0), readouts - readouts.mean()
    scale = np.linalg.norm(peaks, axis=0) * np.linalg.norm(readouts)
    return np.asarray(readouts @ peaks / np.where(scale > 0, scale, np.nan))


def _fitted(splits: SeedSplits, table: MethodTable) -> Dictionary:
    rows, unseen = (torch.cat(layer.rows) for layer in (splits.fitting, splits.scoring))
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    training, test = rows.tensor_split([int(TRAINING_SHARE * len(rows))])
    settings = FitSettings(4 * splits.fitting.width, splits.fitting.set_size, STEPS)
    dictionary = fit_dictionary(training, settings)
    table.add(1, "R², split by row", _explained(dictionary, test), 0.9998)
    dead = (dictionary.encode(training) == 0).all(dim=0)
    table.add(1, "dead share", float(dead.float().mean()), 0.001)
    for name, features in (
        ("split by episode", dictionary),
        (f"{settings.active} components", PrincipalComponents.of(training, settings.active)),
        ("random dictionary", fit_dictionary(training, settings, random=True)),
    ):
        table.control(1, f"R², {name}", _explained(features, unseen))
    return dictionary


def _dictionary(splits: SeedSplits, table: MethodTable) -> None:
    scoring, dictionary = splits.scoring, _fitted(splits, table)
    fit_peaks, peaks = _peaks(dictionary, splits.fitting), _peaks(dictionary, scoring)
    chosen_by = _correlations(np.concatenate(fit_peaks), np.concatenate(splits.fitting.readouts))
    live = np.flatnonzero(np.isfinite(chosen_by))
    ranked = live[np.argsort(-np.abs(chosen_by[live]), kind="stable")]

    def span(features: np.ndarray) -> Basis:
        return Basis.spanning(dictionary.directions[:, features[:TOP_FEATURES]])

    best = ranked[0]
    table.add(2, "r with the readout", float(chosen_by[best]), -0.892)
    pooled = _correlations(np.concatenate(peaks), np.concatenate(scoring.readouts))
    table.control(2, "r on other seeds", float(pooled[best]))
    for side, own, ends in zip(("protected", "collapsed"), peaks, scoring.readouts, strict=True):
        table.control(2, f"r within the {side} policy", float(_correlations(own, ends)[best]))
    table.add(2, "median success", typical(scoring.spanned([span(ranked[:1])])), (0.0, 0.0))
    table.control(2, "random directions", typical(scoring.spanned(scoring.random_bases(1))))
    table.add(3, "median success", typical(scoring.spanned([span(ranked)])), (0.028, 0.372))
    others = [span(np.random.default_rng(seed).permutation(live)) for seed in range(DRAWS)]
    table.control(3, "random live features", typical(scoring.spanned(others)))


def _asymmetry(medians: Resampled) -> Resampled:
    return medians.like(medians.draws[0] - medians.draws[1])


def _mean_difference(splits: SeedSplits, table: MethodTable) -> None:
    scoring, (protected, collapsed) = splits.scoring, splits.fitting.rows
    mean = Basis.spanning(collapsed.mean(dim=0) - protected.mean(dim=0))

    def turned(towards: Basis) -> Edit:
        """An edit as long as that of the mean difference, along another direction."""
        return lambda value, donated: value + towards.decode(mean.encode(donated - value))

    table.add(4, "median success", typical(scoring.spanned([mean])), (0.437, 0.070))
    controls = scoring.patched([turned(each) for each in scoring.random_bases(1)])
    table.control(4, "random directions, equal edit norm", typical(controls))


def _ranks(splits: SeedSplits, table: MethodTable) -> None:
    scoring = splits.scoring
    whole = typical(scoring.patched([Replace()]))
    table.add(0, "median success", whole, (0.944, 0.860))
    for rank, published in PUBLISHED_RANKS.items():
        medians = typical(scoring.spanned([splits.leading(rank)]))
        table.add(5, f"median success, rank {rank}", medians, published)
        random = typical(scoring.spanned(scoring.random_bases(rank)))
        table.control(5, f"random subspaces, rank {rank}", random)
        if rank in PUBLISHED_ASYMMETRY:
            label = f"rescue less break, rank {rank}"
            table.add(9, label, _asymmetry(medians), PUBLISHED_ASYMMETRY[rank])
    table.add(9, "the whole layer's", _asymmetry(whole), 0.084, control=True)
    head = head_rows(scoring.pair, scoring.site.name, splits.fitting.trial)
    edits = [[ReplaceSubspace(basis)] for basis in head]
    table.control(5, "the head's own rows", typical(scoring.patched(*edits)))


def _parts(splits: SeedSplits, table: MethodTable) -> None:
    leading, numbers = splits.leading(), range(COMPONENTS)
    for label, subsets, published in (
        ("PC {} alone", [[n] for n in numbers], (0.006, 0.008)),
        ("all but PC {}", [[m for m in numbers if m != n] for n in numbers], (0.291, 0.121)),
    ):
        successes = splits.scoring.spanned([leading.columns(subset) for subset in subsets])
        for n in numbers:
            medians = typical(successes[:, n : n + 1])
            table.add(6, label.format(n + 1), medians, None if n else published, control=n > 0)


def _concentration(splits: SeedSplits, table: MethodTable) -> None:
    fitting = splits.fitting

    def shares(basis: Basis) -> Float[Tensor, " rank"]:
        return basis.directions.square().topk(fitting.set_size, dim=0).values.sum(dim=0)

    own, random = shares(splits.leading()), map(shares, fitting.random_bases(1, RANDOM_VECTORS))
    table.add(8, f"least share on {fitting.set_size} units", float(own.min()), 0.377)
    table.add(8, f"greatest share on {fitting.set_size} units", float(own.max()), 0.663)
    table.control(8, "random unit vectors", float(torch.cat(list(random)).mean()))


def _top_units(splits: SeedSplits, table: MethodTable) -> None:
    scoring, patch = splits.scoring, ReplaceSubspace(splits.leading())
    loadings, size = patch.basis.directions.square().sum(dim=1).numpy(), scoring.set_size

    def within(units: Bool[Tensor, " unit"]) -> Edit:
        return lambda value, donated: patch(value, donated).where(units, value)

    share = float(np.sort(loadings)[-size:].sum() / loadings.sum())
    table.add(10, f"share of loadings on {size} units", share, 0.336)
    for count in (size, 2 * size, 4 * size, 6 * size):
        top = typical(scoring.patched([within(torch.from_numpy(highest(loadings, count)))]))
        published = (-0.006, 0.001) if count == size else None
        table.add(10, f"median success, top {count} units", top, published, control=count > size)
        random = scoring.patched([within(units) for units in scoring.random_sets(count)])
        table.control(10, f"random sets of {count}", typical(random))


def mean_costs(costs: Successes) -> Float[np.ndarray, "2 unit"]:
    with allowing_undefined():
        return np.asarray(np.nanmean(costs, axis=-1))


def critical_sets(costs: Successes, size: int) -> Bool[np.ndarray, "2 draw unit"]:
    """For the seeds themselves, in draw 0, and for each of their resamples."""
    return highest(Resampled.of(np.nanmean, costs).draws.swapaxes(1, 2), size)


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
    medians = Resampled.of(np.nanmedian, layer.costs(basis, torch.from_numpy(sets)))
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
        table.control(11, label, Resampled.of(np.nanmean, own))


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


def _units(splits: SeedSplits, table: MethodTable) -> None:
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


def _mean_overlap(layer: LastLayer, bases: list[Basis]) -> Resampled:
    sets = [critical_sets(layer.unit_costs(basis), layer.set_size) for basis in bases]
    overlaps = [jaccard(first, second) for first, second in combinations(sets, 2)]
    return Resampled(np.mean(overlaps, axis=0), len(layer.trial.seeds))


def _each_component(splits: SeedSplits, table: MethodTable) -> None:
    bases = [splits.leading().columns([number]) for number in range(COMPONENTS)]
    table.add(14, "mean Jaccard", _mean_overlap(splits.ranking, bases), (0.322, 0.430))


def _each_random_direction(splits: SeedSplits, table: MethodTable) -> None:
    bases = splits.ranking.random_bases(1, COMPONENTS)
    table.control(14, "random directions", _mean_overlap(splits.ranking, bases))


# The longest come first, so that workers finish together.
_TASKS = {
    "components": [_each_component],
    "random directions": [_each_random_direction],
    "dictionary": [_dictionary],
    "units": [_units],
    "subspaces": [_mean_difference, _ranks, _parts, _concentration, _top_units],
}


def main_pair_task(name: str, pair: Pair, seeds: int) -> Rows:
    splits, table = SeedSplits.of(pair, seeds), MethodTable()
    for method in _TASKS[name]:
        method(splits, table)
    return table.rows


def other_pair_task(main_pair: Pair, pair: Pair, seeds: int) -> Rows:
    """A pair that does not split gets only the row of its gap."""
    main, own = SeedSplits.of(main_pair, seeds), SeedSplits.of(pair, seeds)
    table, scoring, size = MethodTable(pair.name), own.scoring, own.scoring.set_size
    protected, collapsed = scoring.readouts
    table.control(7, GAP, Resampled.of(np.nanmean, collapsed - protected))
    if not scoring.is_split:
        return table.rows
    success, largest_cost, main_sets, own_sets, shared = PUBLISHED_PAIRS[pair.name]
    basis = main.leading()
    table.add(7, "median success", typical(scoring.spanned([basis])), success)
    table.control(7, "its whole layer", typical(scoring.patched([Replace()])))
    table.control(7, "its own components", typical(scoring.spanned([own.leading()])))
    table.control(7, "random subspaces", typical(scoring.spanned(scoring.random_bases(COMPONENTS))))

    costs = own.ranking.unit_costs(basis)
    single_units(own, basis, costs, table, largest_cost)
    theirs, ours = (critical_sets(c, size) for c in (main.ranking.unit_costs(basis), costs))
    for label, sets, figures in (
        ("the main pair's sets", theirs, main_sets),
        ("its own sets", ours, own_sets),
    ):
        table.add(12, f"dissociation, {label}", drops(scoring, basis, sets[:, 0])[2], figures)
    random_dissociation(scoring, basis, table)
    table.control(12, "dissociation, with no patch", drops(scoring, None, ours[:, 0])[2])
    table.add(13, "Jaccard with the main pair", overlap(theirs, ours, costs.shape[-1]), shared)
    return table.rows


def follow_on_tasks(
    pair: Pair, by_role: Mapping[str, HookedMesaPolicy], other_seed: HookedMesaPolicy | None = None
) -> dict[str, Task]:
    """`other_seed`, a run from another training seed, stands in for the protected side in J3."""
    tasks: dict[str, Task] = {name: (main_pair_task, name, pair) for name in _TASKS}
    others = {name: [by_role.get(role) for role in roles] for name, roles in HELD_OUT.items()}
    others[OTHER_SEED] = [other_seed, pair.collapsed]
    for name, (first, second) in others.items():
        if first is not None and second is not None:
            tasks[name] = (other_pair_task, pair, replace(Pair.of(first, second), name=name))
    return tasks
