"""Whether a VecNormalize is the one that a model was trained with."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, option
from hookedmesa.formats.normalizers import Keyed, Normalizer, Statistics
from hookedmesa.formats.options import missing_normalizer
from hookedmesa.formats.sb3.history import History, newest_frame
from hookedmesa.formats.sb3.observations import frames_in

RAW = Statistics("", {})


class Fit(IntEnum):
    FOREIGN = 0
    # Nothing rules it out, but it is no more this model's than any other's.
    DOUBTFUL = 1
    # It may be from a later point of the same run.
    LATER = 2
    # It had seen as many steps, as when a callback saves the two together.
    SAME_STEP = 3
    PROVEN = 4


@dataclass(frozen=True)
class Choice:
    """The statistics to use, which are of one of `frames` stacked frames."""

    statistics: Statistics = RAW
    frames: int = 1
    notes: tuple[str, ...] = ()


def frame_count(history: History, statistics: Statistics, recorded: int = 1) -> int:
    """How many frames were stacked after the normaliser. 0 if it does not fit the observations."""
    parts, counts = array_spaces(history.space), set()
    for key, own in statistics.by_key.items():
        if key not in parts or own.mean is None:
            return 0
        frames = frames_in(parts[key].shape or (), own.mean.shape)
        # Statistics of another task may divide the width too, so a stack needs evidence.
        seen = key in history.original and history.original[key].shape[1:] == own.mean.shape
        if frames > 1 and (seen or frames == recorded):
            counts.add(frames)
        else:
            counts.add(int(statistics.usage is None or own.mean.shape == parts[key].shape))
    return counts.pop() if len(counts) == 1 else int(not counts)


def _gives_last(history: History, by_key: dict[str, Normalizer], raw: Keyed) -> bool:
    """Whether `raw` is normalised to what the model last saw."""
    keys = list(by_key or raw)
    for key in keys:
        if key not in raw or key not in history.last:
            return False
        frame = newest_frame(history.last[key], raw[key].shape)
        found = by_key.get(key, Normalizer()).apply(raw[key])
        if frame is None or not np.allclose(found, frame, 1e-4, 1e-4):
            return False
    return bool(keys)


def _one_step_earlier(own: Normalizer, batch: np.ndarray, count: float) -> Normalizer:
    """The running statistics as they were before `batch` went in."""
    assert own.mean is not None and own.std is not None
    new, old = len(batch), max(count - len(batch), 1e-4)
    mean = (own.mean * count - batch.sum(axis=0)) / old
    between = (batch.mean(axis=0) - mean) ** 2 * old * new / count
    variance = (own.std**2 * count - batch.var(axis=0) * new - between) / old
    return Normalizer(None, mean, np.sqrt(np.maximum(variance, 1e-16)), own.clip)


def _is_proven(history: History, statistics: Statistics) -> bool:
    by_key, usage = dict(statistics.by_key), statistics.usage
    assert usage is not None
    if _gives_last(history, by_key, usage.last_raw):
        return True
    if not history.off_policy or not by_key.keys() <= usage.last_raw.keys():
        return False
    # A callback saves the model before it takes in the step that the statistics have just seen.
    earlier = {
        k: _one_step_earlier(v, usage.last_raw[k], usage.observations) for k, v in by_key.items()
    }
    return any(_gives_last(history, each, history.original) for each in (by_key, earlier))


def _explains_last(history: History, statistics: Statistics) -> bool:
    """Whether an off-policy model's `last` is nearer to `original` normalised than to it raw."""
    normalised = plain = 0.0
    for key, own in statistics.by_key.items():
        raw = history.original.get(key)
        seen = None if raw is None else newest_frame(history.last[key], raw.shape)
        if raw is not None and seen is not None and own.std is not None:
            normalised += np.abs(own.apply(raw) - seen).sum()
            plain += (np.abs(raw - seen) / own.std).sum()
    return normalised < plain


def fit_of(history: History, statistics: Statistics, recorded_frames: int = 1) -> Fit:
    usage = statistics.usage
    if not frame_count(history, statistics, recorded_frames):
        return Fit.FOREIGN
    if usage is None or not history.last:
        return Fit.LATER
    if _is_proven(history, statistics):
        return Fit.PROVEN
    normalised = history.was_normalised()
    if not statistics.by_key:
        changed = history.saw_impossible_observation() or (history.off_policy and normalised)
        return Fit.DOUBTFUL if changed else Fit.LATER
    envs = len(next(iter(history.last.values())))
    same_step = abs(usage.observations - history.steps) < envs + 0.5
    # Any later use, such as an evaluation, begins with another reset or freezes it.
    untouched = not usage.frozen and abs(usage.observations - usage.returns) < envs + 0.5
    stale = history.finished and untouched
    if normalised is False or (same_step and (history.off_policy or stale)):
        return Fit.FOREIGN
    if not history.original:
        return Fit.FOREIGN if stale and history.seems_raw() else Fit.DOUBTFUL
    if same_step:
        return Fit.LATER if history.finished else Fit.SAME_STEP
    if stale or usage.observations < history.steps:
        return Fit.DOUBTFUL
    unexplained = history.off_policy and not _explains_last(history, statistics)
    return Fit.DOUBTFUL if unexplained else Fit.LATER


def chosen(history: History, statistics: Statistics, fit: Fit, recorded_frames: int = 1) -> Choice:
    """These statistics with their notes, unless they belong to another model."""
    frames, usage = frame_count(history, statistics, recorded_frames), statistics.usage
    if not frames:
        has = ", ".join(
            f"{k} {np.asarray(v.mean).shape}".strip() for k, v in statistics.by_key.items()
        )
        takes = ", ".join(f"{k} {v.shape}".strip() for k, v in array_spaces(history.space).items())
        raise InputError(
            f"it takes observations of shape {takes}, and {statistics.origin} normalises {has}. "
            f"Pass its own statistics as {option('normalizer', 'FILE')}."
        )
    if fit is Fit.FOREIGN:
        raise InputError(
            f"it was not trained with {statistics.origin}, as its last observations show. Pass its "
            f"own statistics as {option('normalizer', 'FILE')}, or {option('normalizer', 'none')} "
            "if it had none. To try another run's on purpose, write them to a JSON or .npz file."
        )
    note = statistics.note
    if fit < Fit.SAME_STEP and usage is not None and statistics.by_key and history.last:
        note += (
            f" The two were not saved together: the model at step {history.steps:,}, and the "
            f"statistics after {usage.observations:,.0f} observations."
        )
    return Choice(statistics, frames, (note,))


def without_statistics(history: History, known_raw: bool = False) -> Choice:
    """Raw observations, unless the model shows that it needs statistics.

    Args:
        history: The model's.
        known_raw: Whether its config or its environment shows that it has no normaliser.
    """
    normalised = history.was_normalised()
    if normalised:
        raise missing_normalizer("it was trained under VecNormalize")
    # Many environments break their own bounds, and a reset is a jump too, so neither is proof.
    impossible = history.saw_impossible_observation()
    if normalised is False or known_raw or not (impossible or history.jumps()):
        return Choice()
    sign = "lies outside its bounds" if impossible else "is far from the one before"
    note = (
        f"Observations are left raw. The last one in training {sign}, as it may be under a "
        f"normaliser. Pass {option('normalizer', 'FILE')} if there was one, or "
        f"{option('normalizer', 'none')} if not."
    )
    return Choice(notes=(note,))
