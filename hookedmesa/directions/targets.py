"""What probes decode, as one row for each recorded step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.record import Episodes
from hookedmesa.errors import InputError, unknown_name

TargetFunction = Callable[[Episodes], Tensor | ArrayLike]
Kind = Literal["number", "class"]
MOST_CLASSES = 64
MOST_REAL_CLASSES = 16
MOST_COMPONENTS = 1024
TRAIN_SHARE = 0.8
FEWEST_EPISODES = 6


@dataclass(frozen=True)
class Target:
    """
    Attributes:
        known: The recorded steps at which it has a value. The other arrays hold only those.
        values: What a ridge probe fits. Classes are coded one-hot; of two, only the second is.
        labels: For classes, each step's, with a column for each separate choice.
        classes: What the classes of a single choice are called.
    """

    known: Bool[np.ndarray, " step"]
    values: Float[np.ndarray, "row component"]
    labels: Int[np.ndarray, "row choice"] | None = None
    classes: tuple[str, ...] = ()

    @staticmethod
    def of(
        name: str,
        rows: Shaped[np.ndarray, "row column"],
        kind: Kind,
        known: Bool[np.ndarray, " step"] | None = None,
    ) -> "Target":
        known = np.ones(len(rows), dtype=bool) if known is None else known
        if rows.dtype.kind not in ("biuf" if kind == "number" else "biufU"):
            raise InputError(f"The target {name!r} holds something other than numbers.")
        if not 1 <= rows.shape[1] <= MOST_COMPONENTS:
            raise InputError(
                f"The target {name!r} has {rows.shape[1]:,} values at each step, and the limit is "
                f"{MOST_COMPONENTS:,}."
            )
        if kind == "number":
            return Target(known, rows.astype(np.float64))
        if (count := class_count(rows)) > MOST_CLASSES:
            raise InputError(
                f"The target {name!r} has {count:,} classes, and the limit is {MOST_CLASSES}. If "
                f"it is a quantity, ask for {name}:number; for one class, {name}=VALUE."
            )
        names, labels = zip(*(np.unique(c, return_inverse=True) for c in rows.T), strict=True)
        codes = [
            own[:, None] == np.arange(int(len(seen) == 2), len(seen))
            for seen, own in zip(names, labels, strict=True)
        ]
        classes = tuple(map(_label, names[0].tolist())) if len(names) == 1 else ()
        return Target(known, np.hstack(codes).astype(np.float64), np.stack(labels, 1), classes)


def _label(value: object) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def class_count(rows: Shaped[np.ndarray, "row column"]) -> int:
    """The most different values in a column."""
    return max((len(np.unique(column)) for column in rows.T), default=0)


def has_few_whole_values(rows: Shaped[np.ndarray, "row column"]) -> bool:
    """Whether real numbers look like the numbers of classes, as a Box observation holds them."""
    is_whole = rows.dtype.kind == "f" and bool((rows == rows.round()).all())
    return is_whole and class_count(rows) <= MOST_REAL_CLASSES


def likely_kind(rows: Shaped[np.ndarray, "row column"]) -> Kind:
    """Text, truth values and integers are classes, as is anything with just two values."""
    is_real = rows.dtype.kind not in "biuU"
    return "number" if is_real and (rows.dtype.kind != "f" or class_count(rows) > 2) else "class"


def is_value(
    name: str, rows: Shaped[np.ndarray, "row column"], label: str
) -> Bool[np.ndarray, "row 1"]:
    """Whether the target has the value that `label` spells."""
    if rows.shape[1] != 1:
        raise InputError(f"{name} has {rows.shape[1]} values at each step, so none is {label!r}.")
    seen, index = np.unique(rows, return_inverse=True)
    labels = list(map(_label, seen.tolist()))
    if label not in labels:
        raise unknown_name(f"value of {name}", label, labels[:MOST_CLASSES])
    return np.asarray(index.reshape(-1, 1) == labels.index(label))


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


def split_of(episodes: Episodes, env: Environment) -> Split:
    row_seeds = np.repeat(episodes.seeds, episodes.alive.sum(dim=1).numpy())
    by_episode, steps = Split.by_episode(row_seeds), env.probing.split(episodes)
    return by_episode if steps is None else Split.of(row_seeds, *steps[:, episodes.alive.numpy()])


def steps_of(name: str, given: object, episodes: Episodes) -> Shaped[np.ndarray, "row column"]:
    """From values for each episode and step, or one for each episode, to the steps that ran."""
    if isinstance(given, Tensor):
        given = (given.double() if given.is_floating_point() else given).numpy(force=True)
    try:
        values, alive = np.asarray(given), episodes.alive.numpy()
    except ValueError:
        raise InputError(f"The target {name!r} is not an array: its rows differ in size.") from None
    if values.shape == alive.shape[:1]:
        values = np.broadcast_to(values[:, None], alive.shape)
    if values.shape[:2] != alive.shape:
        raise InputError(
            f"The target {name!r} has shape {values.shape}. It must begin with "
            f"(episode, step) = {alive.shape}, or have one value an episode."
        )
    kept = values[alive]
    return np.asarray(kept.reshape(len(kept), -1))
