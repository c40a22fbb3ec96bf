"""Ridge probes, split by episode, with the R² of every resample of the test episodes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from hookedmesa.errors import InputError
from hookedmesa.stats.bootstrap import allowing_undefined, resample_rows

TRAIN_SHARE = 0.8
FEWEST_EPISODES = 6
Targets = dict[str, Float[np.ndarray, "row component"]]


@dataclass(frozen=True)
class Split:
    """Which rows train and which test, and for each test row, its test episode's number."""

    train: Bool[np.ndarray, " row"]
    test: Bool[np.ndarray, " row"]
    test_episode: Int[np.ndarray, " test_row"]
    test_episodes: int

    @staticmethod
    def by_episode(row_seeds: Int[np.ndarray, " row"]) -> "Split":
        seeds = np.unique(row_seeds)
        if len(seeds) < FEWEST_EPISODES:
            raise InputError(
                f"Probes are split by episode, and {len(seeds)} episodes are too few to leave two "
                f"for testing. Use at least {FEWEST_EPISODES} seeds."
            )
        np.random.default_rng(0).shuffle(seeds)
        train = np.isin(row_seeds, seeds[: int(TRAIN_SHARE * len(seeds))])
        return Split.of(row_seeds, train, ~train)

    @staticmethod
    def of(
        row_seeds: Int[np.ndarray, " row"],
        train: Bool[np.ndarray, " row"],
        test: Bool[np.ndarray, " row"],
    ) -> "Split":
        tested, test_episode = np.unique(row_seeds[test], return_inverse=True)
        return Split(train, test, test_episode, len(tested))

    def only(self, rows: Bool[np.ndarray, " row"]) -> "Split":
        """The same split of some of the rows."""
        episodes = np.zeros(len(rows), dtype=int)
        episodes[self.test] = self.test_episode
        return Split.of(episodes[rows], self.train[rows], self.test[rows])

    def is_constant(self, target: Float[np.ndarray, "row component"]) -> bool:
        parts = (target[self.train], target[self.test])
        return any(not len(part) or not np.ptp(part, axis=0).any() for part in parts)


@dataclass(frozen=True)
class Probe:
    """`r2_test[0]` is the estimate, and the rest are over resampled test episodes."""

    r2_train: float
    r2_test: Float[np.ndarray, " draw"]
    r2_shuffled: float
    weights: Float[np.ndarray, "component unit"]


def r2_draws(
    target: Float[np.ndarray, "row component"],
    predicted: Float[np.ndarray, "row component"],
    episode: Int[np.ndarray, " row"],
) -> Float[np.ndarray, " draw"]:
    """R², averaged over the components that vary."""
    varies = np.ptp(target, axis=0) > 0
    rows = resample_rows(int(episode.max()) + 1)
    if not varies.any():
        return np.full(len(rows), np.nan)
    centred = (target - target.mean(axis=0))[:, varies]
    terms = ((target - predicted)[:, varies] ** 2, centred**2, centred, np.ones_like(centred))
    error, squares, total, count = (
        np.stack([np.bincount(episode, column) for column in term.T], axis=1)[rows].sum(axis=1)
        for term in terms
    )
    spread = squares - total**2 / count
    # A resample can hold only episodes in which the target never moves, and then has no R².
    with allowing_undefined():
        return np.asarray(
            (1 - error / np.where(spread > 1e-12 * squares, spread, np.nan)).mean(axis=1)
        )


def fit_probes(
    features: Float[np.ndarray, "row unit"], targets: Targets, split: Split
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
    train, test = split.train, split.test

    def r2(rows: np.ndarray, columns: slice, episode: np.ndarray | None = None) -> np.ndarray:
        episode = np.zeros(rows.sum(), dtype=int) if episode is None else episode
        return r2_draws(both[rows, columns], predicted[rows, columns], episode)

    probes, start = {}, 0
    for name, target in targets.items():
        columns = slice(start, start := start + target.shape[1])
        shuffled = slice(columns.start + real.shape[1], columns.stop + real.shape[1])
        probes[name] = Probe(
            r2_train=float(r2(train, columns)[0]),
            r2_test=r2(test, columns, split.test_episode),
            r2_shuffled=float(r2(test, shuffled)[0]),
            weights=model.coef_[columns],
        )
    return probes
