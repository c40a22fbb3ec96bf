"""Methods 1 to 3: a sparse autoencoder on both policies, and patches with its features."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.directions.basis import Basis, Components, Features
from hookedmesa.directions.dictionary import Dictionary, FitSettings, fit_dictionary
from hookedmesa.mesa.study.follow_ons.bench import DRAWS, Bench, Benches
from hookedmesa.mesa.study.follow_ons.sheet import Sheet, typical

STEPS, TOP_FEATURES, TRAINING_SHARE = 2500, 10, 0.8


def _explained(features: Features, rows: Float[Tensor, "row unit"]) -> float:
    missed = features.decode(features.encode(rows)) - rows
    return float(1 - missed.square().sum() / (rows - rows.mean(dim=0)).square().sum())


def _peaks(dictionary: Dictionary, bench: Bench) -> Float[np.ndarray, "2 seed feature"]:
    """Each feature's maximum in each side's episodes."""
    return np.array(
        [
            [
                dictionary.encode(values[alive]).amax(dim=0).numpy()
                for values, alive in zip(run.cache[bench.site.name], run.alive, strict=True)
            ]
            for run in bench.episodes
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


def _fitted(benches: Benches, sheet: Sheet) -> Dictionary:
    rows, unseen = (torch.cat(bench.rows) for bench in (benches.fitting, benches.scoring))
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    training, test = rows.tensor_split([int(TRAINING_SHARE * len(rows))])
    settings = FitSettings(4 * benches.fitting.width, benches.fitting.set_size, STEPS)
    dictionary = fit_dictionary(training, settings)
    sheet.add(1, "R², split by row", _explained(dictionary, test), 0.9998)
    dead = (dictionary.encode(training) == 0).all(dim=0)
    sheet.add(1, "dead share", float(dead.float().mean()), 0.001)
    for name, features in (
        ("split by episode", dictionary),
        (f"{settings.active} components", Components.of(training, settings.active)),
        ("random dictionary", fit_dictionary(training, settings, random=True)),
    ):
        sheet.control(1, f"R², {name}", _explained(features, unseen))
    return dictionary


def dictionary_cell(pair: Pair, seeds: int) -> str:
    benches, sheet = Benches.of(pair, seeds), Sheet()
    scoring, dictionary = benches.scoring, _fitted(benches, sheet)
    fit_peaks, peaks = _peaks(dictionary, benches.fitting), _peaks(dictionary, scoring)
    chosen_by = _correlations(np.concatenate(fit_peaks), np.concatenate(benches.fitting.readouts))
    live = np.flatnonzero(np.isfinite(chosen_by))
    ranked = live[np.argsort(-np.abs(chosen_by[live]), kind="stable")]

    def span(features: np.ndarray) -> Basis:
        return Basis.spanning(dictionary.directions[:, features[:TOP_FEATURES]])

    best = ranked[0]
    sheet.add(2, "r with the readout", float(chosen_by[best]), -0.892)
    pooled = _correlations(np.concatenate(peaks), np.concatenate(scoring.readouts))
    sheet.control(2, "r on other seeds", float(pooled[best]))
    for side, own, ends in zip(("protected", "collapsed"), peaks, scoring.readouts, strict=True):
        sheet.control(2, f"r within the {side} policy", float(_correlations(own, ends)[best]))
    sheet.add(2, "median success", typical(scoring.spanned([span(ranked[:1])])), (0.0, 0.0))
    sheet.control(2, "random directions", typical(scoring.spanned(scoring.random_bases(1))))
    sheet.add(3, "median success", typical(scoring.spanned([span(ranked)])), (0.028, 0.372))
    others = [span(np.random.default_rng(seed).permutation(live)) for seed in range(DRAWS)]
    sheet.control(3, "random live features", typical(scoring.spanned(others)))
    return sheet.text()
