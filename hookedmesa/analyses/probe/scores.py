"""Every probe of some targets on one set of features, and the columns that report them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Float

from hookedmesa.directions.classifier import chance, classify, whitened
from hookedmesa.directions.nonlinear import fit_nonlinear
from hookedmesa.directions.ridge import Probe, Split, fit_probes
from hookedmesa.directions.targets import Target
from hookedmesa.stats.bootstrap import interval

OVERFIT_ABOVE = 0.15
SHUFFLED_ABOVE = 0.05
Row = dict[str, object]
# The estimate, and then one for each resample of the test episodes.
Draws = Float[np.ndarray, " draw"]


@dataclass(frozen=True)
class Scores:
    """`accuracy` is for classes. `nonlinear` and `control` are there if they were asked for."""

    ridge: Probe
    accuracy: Draws | None
    nonlinear: Draws | None
    control: Draws | None


def score(
    features: Float[np.ndarray, "row unit"],
    targets: Mapping[str, Target],
    split: Split,
    nonlinear: bool,
    controls: Mapping[str, Target],
) -> dict[str, Scores]:
    whole = {name: target.values for name, target in targets.items() if target.known.all()}
    ridges, scores = fit_probes(features, whole, split) if whole else {}, {}
    white = cache(lambda: whitened(features, split))
    for name, target in targets.items():
        rows, own = slice(None) if name in whole else target.known, split.only(target.known)
        scores[name] = Scores(
            ridges.get(name) or fit_probes(features[rows], {name: target.values}, own)[name],
            None if target.labels is None else classify(white()[rows], target.labels, own),
            fit_nonlinear(white()[rows], target, own) if nonlinear else None,
            fit_nonlinear(white()[rows], controls[name], own) if name in controls else None,
        )
    return scores


def _minus(first: Draws, second: Draws | None) -> Draws:
    return np.full_like(first, np.nan) if second is None else first - second


def _estimate(draws: Draws | None) -> float:
    return np.nan if draws is None else float(draws[0])


def columns(
    own: Scores, on_input: Scores | None, untrained: Scores | None, target: Target, split: Split
) -> Row:
    split, ridge = split.only(target.known), own.ridge

    def with_intervals(**series: Draws) -> Row:
        row: Row = {}
        for name, draws in series.items():
            low, high = interval(draws, split.test_episodes)
            row |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        return row

    r2_input, r2_untrained = (None if s is None else s.ridge.r2_test for s in (on_input, untrained))
    row: Row = {"r2_train": ridge.r2_train, "r2_shuffled": ridge.r2_shuffled}
    row |= with_intervals(
        r2_test=ridge.r2_test,
        delta_r2_vs_input=_minus(ridge.r2_test, r2_input),
        delta_r2_vs_untrained=_minus(ridge.r2_test, r2_untrained),
    )
    row |= {
        "r2_untrained": _estimate(r2_untrained),
        "overfit": bool(ridge.r2_train - ridge.r2_test[0] > OVERFIT_ABOVE),
        "shuffled_flag": ridge.r2_shuffled > SHUFFLED_ABOVE,
        "n_samples": len(split.train),
    }
    if own.accuracy is not None and target.labels is not None:
        given, fresh = (None if s is None else s.accuracy for s in (on_input, untrained))
        row |= with_intervals(
            balanced_accuracy=own.accuracy,
            delta_accuracy_vs_input=_minus(own.accuracy, given),
            delta_accuracy_vs_untrained=_minus(own.accuracy, fresh),
        )
        row |= {"accuracy_untrained": _estimate(fresh), "chance": chance(target.labels, split)}
    if own.nonlinear is not None:
        # A control that does worse than a guess is no credit to the target.
        guess = 0.0 if target.labels is None else chance(target.labels, split)
        rote = None if own.control is None else np.maximum(own.control, guess)
        row |= with_intervals(nonlinear=own.nonlinear, selectivity=_minus(own.nonlinear, rote))
        row |= {
            "nonlinear_control": _estimate(own.control),
            "nonlinear_untrained": _estimate(None if untrained is None else untrained.nonlinear),
        }
    return row
