"""Ridge probes, classifiers and a small nonlinear probe, each scored on held-out episodes."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import pairwise_distances_argmin
from threadpoolctl import threadpool_limits
from torch import nn

from hookedmesa.directions.targets import Split, Target
from hookedmesa.stats.bootstrap import allowing_undefined, resample_counts
from hookedmesa.stats.descent import Descent, falling

MOST_ROWS, MOST_ITERATIONS = 4096, 60
# Whitening leaves directions with less variance than this small, since they are mostly noise.
SHRINKAGE = 0.01
HIDDEN_UNITS, STEPS, BATCH = 32, 400, 256
REGIONS = 256
Values = Float[np.ndarray, "row component"]
Labels = Int[np.ndarray, "row choice"]
# The estimate, and then its value on each resample of the test episodes.
Draws = Float[np.ndarray, " draw"]
NOT_FITTED = np.array([np.nan])


class Probe(NamedTuple):
    """The probes of one target at one site. `fit_probes` gives the first four, of a ridge."""

    r2_train: float = np.nan
    r2_test: Draws = NOT_FITTED
    r2_shuffled: float = np.nan
    weights: Float[np.ndarray, "..."] = NOT_FITTED
    accuracy: Draws = NOT_FITTED
    nonlinear: Draws = NOT_FITTED
    control: Draws = NOT_FITTED


def r2_draws(target: Values, predicted: Values, episode: Int[np.ndarray, " row"]) -> Draws:
    """R², averaged over the components that vary."""
    varies = np.ptp(target, axis=0) > 0
    counts = resample_counts(int(episode.max()) + 1)
    if not varies.any():
        return np.full(counts.shape[1], np.nan)
    centred = (target - target.mean(axis=0))[:, varies]
    terms = ((target - predicted)[:, varies] ** 2, centred**2, centred, np.ones_like(centred))
    error, squares, total, count = (
        counts.T @ np.stack([np.bincount(episode, column) for column in term.T], axis=1)
        for term in terms
    )
    spread = squares - total**2 / count
    # A resample can hold only episodes in which the target never moves, and then has no R².
    with allowing_undefined():
        defined = np.where(spread > 1e-12 * squares, spread, np.nan)
        return np.asarray((1 - error / defined).mean(axis=1))


def fit_probes(
    features: Float[np.ndarray, "row unit"], targets: dict[str, Values], split: Split
) -> dict[str, Probe]:
    """Every target, and a shuffled copy of each, from one factorisation."""
    real = np.hstack(list(targets.values()))
    both = np.hstack([real, np.random.default_rng(0).permutation(real)])
    features = features.astype(np.float64)
    model = Ridge(alpha=1.0, solver="cholesky", copy_X=False)
    # On narrow layers, BLAS's threads lose more to torch's than they gain.
    with threadpool_limits(1 if features.shape[1] <= 256 else None, "blas"):
        model.fit(features[split.train], both[split.train])
        predicted = features @ model.coef_.T + model.intercept_

    def r2(rows: Bool[np.ndarray, " row"], columns: slice) -> float:
        as_one_episode = np.zeros(rows.sum(), dtype=int)
        return float(r2_draws(both[rows, columns], predicted[rows, columns], as_one_episode)[0])

    probes, end = {}, 0
    for name, target in targets.items():
        start, end = end, end + target.shape[1]
        own, shuffled = slice(start, end), slice(start + real.shape[1], end + real.shape[1])
        tested = r2_draws(both[split.test, own], predicted[split.test, own], split.test_episode)
        trained, by_chance = r2(split.train, own), r2(split.test, shuffled)
        probes[name] = Probe(trained, tested, by_chance, model.coef_[own])
    return probes


def standardised(
    features: Float[np.ndarray, "row unit"], rows: Bool[np.ndarray, " row"], together: bool = False
) -> Float[np.ndarray, "row unit"]:
    """By the mean and deviation of `rows`. A unit that moves only by rounding becomes 0.

    `together`, all have one scale, so that a unit that is seldom on is not blown up.
    """
    mean, std = (f(features[rows], axis=0, dtype=np.float64) for f in (np.mean, np.std))
    spread = np.sqrt(np.mean(std**2)) if together else std
    scale = 1 / np.where(std > 1e-6 * np.abs(mean), spread, np.inf)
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


def chance(labels: Labels, split: Split) -> float:
    """The balanced accuracy of a guess."""
    counts = [len(np.unique(column[split.train])) for column in labels.T]
    return float(np.mean([1 / count for count in counts if count > 1] or [np.nan]))


def unshared(labels: Labels, split: Split) -> int:
    """How many classes occur only in the training rows, or only in the test rows."""
    return sum(len(np.setxor1d(column[split.train], column[split.test])) for column in labels.T)


def accuracy_draws(
    labels: Labels, predicted: Int[np.ndarray, "test choice"], split: Split
) -> Draws:
    """The mean recall of the classes that both parts hold, over resampled test episodes."""
    counts = resample_counts(split.test_episodes)
    scores = [np.full(counts.shape[1], np.nan)]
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
            recalls = (counts.T @ hits) / (counts.T @ totals)
            # A resample with one class left says nothing about telling classes apart.
            told_apart = np.isfinite(recalls).sum(axis=1) > 1
            scores.append(np.where(told_apart, np.nanmean(recalls, axis=1), np.nan))
        return np.asarray(np.nanmean(scores, axis=0))


def _predicted(
    features: Float[np.ndarray, "row axis"], labels: Int[np.ndarray, " row"], split: Split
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


def classify(features: Float[np.ndarray, "row axis"], labels: Labels, split: Split) -> Draws:
    """The held-out balanced accuracy of logistic regression on `whitened` features."""
    predicted = np.stack([_predicted(features, column, split) for column in labels.T], axis=1)
    return accuracy_draws(labels, predicted, split)


def _drawn_rows(
    labels: Labels | None, split: Split, count: int, seed: int
) -> Int[np.ndarray, " drawn"]:
    """Training rows, in which each class is as likely as any other."""
    rows, chances = np.flatnonzero(split.train), None
    if labels is not None:
        weights = sum(1 / np.bincount(column)[column] for column in labels[rows].T)
        chances = weights / np.sum(weights)
    return np.random.default_rng(seed).choice(rows, count, p=chances)


def control_task(inputs: Float[np.ndarray, "row input"], target: Target, split: Split) -> Target:
    """A target of the same kind that means nothing: each region of inputs gets a random step's."""
    scaled = standardised(inputs, split.train)
    anchors = scaled[_drawn_rows(None, split, REGIONS, seed=1)]
    rows = _drawn_rows(target.labels, split, REGIONS, seed=2)
    rows = rows[pairwise_distances_argmin(scaled, anchors)]
    labels = None if target.labels is None else target.labels[rows]
    return replace(target, values=target.values[rows], labels=labels)


@torch.enable_grad()
def fit_nonlinear(features: Float[np.ndarray, "row axis"], target: Target, split: Split) -> Draws:
    """The held-out R², or for classes the balanced accuracy, on `whitened` features."""
    inputs, labels = torch.from_numpy(features), target.labels
    mean, std = (f(target.values[split.train], axis=0) for f in (np.mean, np.std))
    scaled = torch.from_numpy((target.values - mean) / np.where(std > 0, std, 1)).float()
    sizes = [scaled.shape[1]] if labels is None else (labels.max(axis=0) + 1).tolist()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        hidden = nn.Sequential(
            nn.Linear(inputs.shape[1], HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, sum(sizes))
        )
        # What is linear then needs no hidden unit.
        linear = nn.Linear(inputs.shape[1], sum(sizes))
    weights = [*hidden.parameters(), *linear.parameters()]
    descent = Descent(weights, falling(0.02, 0.01, STEPS), decay=0.1)
    for rows in _drawn_rows(labels, split, STEPS * BATCH, seed=0).reshape(STEPS, BATCH):
        outputs = linear(inputs[rows]) + hidden(inputs[rows])
        if labels is None:
            descent.step(nn.functional.mse_loss(outputs, scaled[rows]))
        else:
            wanted = torch.from_numpy(labels[rows]).unbind(1)
            descent.step(*map(nn.functional.cross_entropy, outputs.split(sizes, 1), wanted))
    outputs = (linear(inputs[split.test]) + hidden(inputs[split.test])).detach()
    if labels is None:
        predicted = outputs.numpy() * std + mean
        return r2_draws(target.values[split.test], predicted, split.test_episode)
    chosen = torch.stack([group.argmax(dim=1) for group in outputs.split(sizes, 1)], dim=1)
    return accuracy_draws(labels, chosen.numpy(), split)
