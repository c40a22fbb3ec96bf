"""Telling where the episodes are in an array of recorded observations."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from hookedmesa.errors import InputError

# The arrays that can stand beside the observations, to say where episodes are.
MARKERS = ("episode_starts", "lengths")
BLOCKS = 64
_MOST_COPIES = 1024
_SETTLE = (
    "Save it as (episode, step, ...) in an .npz, as `observations`, beside each episode's "
    "`lengths`; or as (step, ...), one episode after another, beside `episode_starts`."
)
Arrays = Mapping[str, Shaped[np.ndarray, "..."]]


@dataclass(frozen=True)
class Recording:
    """Steps by key, one episode after another.

    Attributes:
        are_episodes: False if nothing shows where episodes begin, and `lengths` are of blocks.
        padding: How many rows were left out as padding.
    """

    rows: dict[str, Shaped[np.ndarray, "row ..."]]
    lengths: Int[np.ndarray, " episode"]
    are_episodes: bool
    padding: int = 0


def _channels(arrays: Arrays, front: int) -> Float[np.ndarray, "... channel"]:
    """Up to 256 channels of each key, side by side."""
    flat = [array.reshape(*array.shape[:front], -1) for array in arrays.values()]
    return np.concatenate([a[..., :: -(-a.shape[-1] // 256)] for a in flat], -1, dtype=np.float64)


def standardised(arrays: Arrays) -> Float[np.ndarray, "row channel"]:
    rows = _channels(arrays, 1)
    return np.asarray(rows / np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1))


def _distance(first: Float[np.ndarray, "... c"], second: Float[np.ndarray, "... c"]) -> float:
    return float(np.median(np.abs(first - second).sum(axis=-1))) if first.size else np.inf


def _is_filler(arrays: Arrays, front: int) -> Bool[np.ndarray, "..."]:
    """Rows that are all NaN or all zero, or that have several channels and are all -1."""
    rows = np.concatenate([a.reshape(*a.shape[:front], -1) for a in arrays.values()], axis=-1)
    filler = np.isnan(rows).all(-1) | ~rows.any(-1)
    return np.asarray(filler | (rows == -1).all(-1) if rows.shape[-1] > 2 else filler)


def _unpadded_lengths(arrays: Arrays) -> Int[np.ndarray, " episode"]:
    filler = _is_filler(arrays, 2)
    trailing = np.logical_and.accumulate(filler[:, ::-1], axis=1)[:, ::-1]
    if trailing.any() and (filler & ~trailing)[:, 1:].any():
        raise InputError(
            "Some recorded episodes end in rows of zeros, which may be padding, but such rows "
            f"also occur within episodes. {_SETTLE}"
        )
    return np.asarray((~trailing).sum(axis=1))


def _by_episode(arrays: Arrays, lengths: Shaped[np.ndarray, "..."] | None) -> Recording:
    episodes, steps = next(iter(arrays.values())).shape[:2]
    declared = lengths is not None
    lengths = _unpadded_lengths(arrays) if lengths is None else lengths
    if lengths.shape != (episodes,) or not np.isin(lengths, np.arange(steps + 1)).all():
        raise InputError(f"lengths needs a whole number up to {steps} for {episodes} episodes.")
    alive = np.arange(steps) < lengths[:, None]
    if not declared and alive.any():
        values = _channels(arrays, 2)
        values /= np.where(values[alive].std(axis=0) > 0, values[alive].std(axis=0), 1)
        along, across = alive[:, 1:], alive[1:] & alive[:-1]
        in_time = _distance(values[:, 1:][along], values[:, :-1][along])
        between = _distance(values[1:][across], values[:-1][across])
        if episodes > 2 and between < 0.6 * in_time < np.inf:
            raise InputError(
                "The observations seem to be (step, environment, ...), as a vector environment "
                f"gives them: rows are more alike along the first axis than the second. {_SETTLE}"
            )
    rows = {key: array[alive] for key, array in arrays.items()}
    return Recording(rows, lengths[lengths > 0].astype(np.int64), True, int((~alive).sum()))


def _refuse_interleaved(arrays: Arrays) -> None:
    rows = standardised({key: array[: 4 * _MOST_COPIES] for key, array in arrays.items()})
    rows = rows[:, :: -(-rows.shape[1] // 32)]
    lags = range(1, min(_MOST_COPIES, len(rows) // 4) + 1)
    apart = [_distance(rows[lag:][:512], rows[:-lag][:512]) for lag in lags]
    if len(rows) < 64 or min(apart) >= 0.5 * apart[0]:
        return
    # A gait or a swing also comes back, but its neighbours are closer than the rows between.
    if apart[0] > 0.6 * np.median(apart[: (nearest := int(np.argmin(apart)))]):
        raise InputError(
            f"The observations seem to take turns between {1 + nearest} "
            f"environments: rows that far apart are more alike than neighbours. {_SETTLE}"
        )


def _by_step(arrays: Arrays, markers: Arrays, is_discrete: bool) -> Recording:
    total = len(next(iter(arrays.values())))
    if "episode_starts" in markers:
        if markers["episode_starts"].size != total:
            raise InputError(f"episode_starts needs true or false for each of the {total} rows.")
        firsts = np.union1d([0], np.flatnonzero(markers["episode_starts"]))
        return Recording(dict(arrays), np.diff(firsts, append=total), True)
    if "lengths" in markers:
        lengths = markers["lengths"].astype(np.int64).flatten()
        if lengths.sum() != total or (lengths < 1).any():
            raise InputError(f"lengths must be positive, and add up to the {total} rows.")
        return Recording(dict(arrays), lengths, True)
    filler = _is_filler(arrays, 1) & (not is_discrete)
    # One row of zeros may be a state. A run of them is padding.
    padding = filler & (np.roll(filler, 1) | np.roll(filler, -1))
    rows = {key: array[~padding] for key, array in arrays.items()}
    kept = total - int(padding.sum())
    if kept:
        _refuse_interleaved(rows)
    count = min(kept, BLOCKS)
    edges = np.arange(count + 1) * kept // max(count, 1)
    return Recording(rows, np.diff(edges), False, total - kept)


def read_layout(arrays: Arrays, markers: Arrays, front: int, is_discrete: bool) -> Recording:
    """`front` is how many axes come before one observation: (step,) or (episode, step)."""
    if len({array.shape[:front] for array in arrays.values()}) > 1:
        raise InputError("The keys of the recorded observations have different numbers of steps.")
    if front == 2 and "lengths" not in markers and next(iter(arrays.values())).shape[1] == 1:
        # A vector environment of one row gives these, and its steps are no separate episodes.
        front, arrays = 1, {key: array[:, 0] for key, array in arrays.items()}
    if front == 1:
        recording = _by_step(arrays, markers, is_discrete)
    elif "episode_starts" in markers:
        raise InputError(f"episode_starts goes with observations of shape (step, ...). {_SETTLE}")
    else:
        recording = _by_episode(arrays, markers.get("lengths"))
    if not len(recording.lengths):
        raise InputError("The recorded observations hold nothing but padding.")
    if not all(np.isfinite(rows).all() for rows in recording.rows.values()):
        raise InputError("The observations hold NaN or infinite values.")
    return recording
