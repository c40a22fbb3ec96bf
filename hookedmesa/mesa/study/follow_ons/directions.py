"""Methods 1 to 6 and 8 to 10: patches along a sparse autoencoder's features, the mean difference,
and the difference's principal components."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace.fitting import head_rows
from hookedmesa.directions.basis import Basis, Components, Features
from hookedmesa.directions.dictionary import Dictionary, FitSettings, fit_dictionary
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.mesa.study.follow_ons.scoring import (
    COMPONENTS,
    DRAWS,
    LastLayer,
    MethodTable,
    Resampled,
    SeedSplits,
    highest,
    typical,
)

STEPS, TOP_FEATURES, TRAINING_SHARE = 2500, 10, 0.8
PUBLISHED_RANKS = {3: (0.881, 0.509), 5: (0.922, 0.830), 10: (0.960, 0.851)}
PUBLISHED_ASYMMETRY = {3: 0.373, 5: 0.092}
RANDOM_VECTORS = 20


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
        (f"{settings.active} components", Components.of(training, settings.active)),
        ("random dictionary", fit_dictionary(training, settings, random=True)),
    ):
        table.control(1, f"R², {name}", _explained(features, unseen))
    return dictionary


def dictionary_task(pair: Pair, seeds: int) -> str:
    splits, table = SeedSplits.of(pair, seeds), MethodTable()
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
    return table.text()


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


def subspaces_task(pair: Pair, seeds: int) -> str:
    splits, table = SeedSplits.of(pair, seeds), MethodTable()
    for method in (_mean_difference, _ranks, _parts, _concentration, _top_units):
        method(splits, table)
    return table.text()
