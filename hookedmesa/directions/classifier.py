"""Linear classifiers, trained and scored so that every class counts alike."""

import warnings

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from hookedmesa.directions.ridge import Split
from hookedmesa.stats.bootstrap import allowing_undefined, resample_rows

MOST_ROWS = 4096
MOST_ITERATIONS = 60
# Whitening leaves directions with less variance than this small, since they are mostly noise.
SHRINKAGE = 0.01
Labels = Int[np.ndarray, " row"]


def standardised(
    features: Float[np.ndarray, "row unit"], rows: Bool[np.ndarray, " row"]
) -> Float[np.ndarray, "row unit"]:
    """By the mean and deviation of `rows`. A unit that moves only by rounding becomes 0."""
    mean, std = (f(features[rows], axis=0, dtype=np.float64) for f in (np.mean, np.std))
    scale = 1 / np.where(std > 1e-6 * np.abs(mean), std, np.inf)
    return np.asarray((features - mean.astype(features.dtype)) * scale.astype(features.dtype))


def whitened(
    features: Float[np.ndarray, "row unit"], split: Split
) -> Float[np.ndarray, "row axis"]:
    """Uncorrelated over the training rows, so that a fit needs few steps."""
    scaled = standardised(features, split.train).astype(np.float32, copy=False)
    train = scaled[split.train]
    train = train[:: -(-len(train) // (2 * MOST_ROWS))].astype(np.float64)
    variances, axes = np.linalg.eigh(train.T @ train / len(train))
    return np.asarray(scaled @ (axes / np.sqrt(variances + SHRINKAGE)).astype(np.float32))


def chance(labels: Int[np.ndarray, "row choice"], split: Split) -> float:
    """The balanced accuracy of a guess."""
    counts = [len(np.unique(column[split.train])) for column in labels.T]
    return float(np.mean([1 / count for count in counts if count > 1] or [np.nan]))


def unshared(labels: Int[np.ndarray, "row choice"], split: Split) -> int:
    """How many classes occur only in the training rows, or only in the test rows."""
    return sum(len(np.setxor1d(column[split.train], column[split.test])) for column in labels.T)


def accuracy_draws(
    labels: Int[np.ndarray, "row choice"], predicted: Int[np.ndarray, "test choice"], split: Split
) -> Float[np.ndarray, " draw"]:
    """The mean recall of the classes that both parts hold, over resampled test episodes."""
    rows = resample_rows(split.test_episodes)
    scores = [np.full(len(rows), np.nan)]
    with allowing_undefined():
        for column, guesses in zip(labels.T, predicted.T, strict=True):
            truth = column[split.test]
            members = [truth == label for label in np.intersect1d(column[split.train], truth)]
            if len(members) < 2:
                continue
            hits, totals = (
                np.stack([np.bincount(split.test_episode, own & kept) for own in members], axis=1)
                for kept in (guesses == truth, True)
            )
            recalls = hits[rows].sum(axis=1) / totals[rows].sum(axis=1)
            # A resample with one class left says nothing about telling classes apart.
            told_apart = np.isfinite(recalls).sum(axis=1) > 1
            scores.append(np.where(told_apart, np.nanmean(recalls, axis=1), np.nan))
        return np.asarray(np.nanmean(scores, axis=0))


def _predicted(
    features: Float[np.ndarray, "row axis"], labels: Labels, split: Split
) -> Int[np.ndarray, " test"]:
    classes, random = np.unique(labels[split.train]), np.random.default_rng(0)
    if len(classes) == 1:
        return np.full(split.test.sum(), classes[0])
    each = (np.flatnonzero(split.train & (labels == label)) for label in classes)
    rows = np.concatenate([random.permutation(own)[: MOST_ROWS // len(classes)] for own in each])
    model = LogisticRegression(class_weight="balanced", max_iter=MOST_ITERATIONS)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        model.fit(features[rows], labels[rows])
    return np.asarray(model.predict(features[split.test]))


def classify(
    features: Float[np.ndarray, "row axis"], labels: Int[np.ndarray, "row choice"], split: Split
) -> Float[np.ndarray, " draw"]:
    """The held-out balanced accuracy of logistic regression on `whitened` features."""
    predicted = np.stack([_predicted(features, column, split) for column in labels.T], axis=1)
    return accuracy_draws(labels, predicted, split)
