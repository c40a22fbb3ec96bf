"""Whether a model was trained under VecNormalize, and which statistics are its own.

Only exact evidence counts, and the names that Stable-Baselines3 and the RL Zoo give their files.
"""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers import NormalizeObservation
from jaxtyping import Float, Shaped

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, option
from hookedmesa.formats.inert_pickle import as_array
from hookedmesa.formats.normalizers import Normalizer, Statistics, keyed_arrays, read_statistics
from hookedmesa.formats.options import NO_NORMALIZER
from hookedmesa.formats.side_files import ZooRun

_NORMALIZER_WORD = re.compile(r"[_.-]?vec_?norm(alize)?(_stats)?[_.-]?")
# Of the other models in a folder, only the newest can have written a file that they all share.
_NEIGHBOURS_READ = 8


def is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def may_be_stacked(space: spaces.Box) -> bool:
    """VecFrameStack repeats each channel's bounds in place, which puts them out of order."""
    if not space.shape:
        return False
    bounds = np.stack([space.low, space.high]).reshape(-1, space.shape[-1])
    changes = np.flatnonzero((bounds[:, 1:] != bounds[:, :-1]).any(axis=0)) + 1
    return bool(len(changes) and np.gcd.reduce([*changes, space.shape[-1]]) > 1)


class LastStep:
    """What a model's attributes keep of the last step of its training.

    Attributes:
        seen: The newest observation of each environment, as the policy saw it.
        original: Off-policy, the raw twin of `seen` under VecNormalize, and else the observation
            one step earlier. On-policy, the first raw observation, kept only under VecNormalize.
        finished: Whether it was saved after `learn` returned, rather than by a callback.
        run: The time at which `learn` began, which the checkpoints of one run share.
    """

    def __init__(self, model: Mapping[str, Any]) -> None:
        self.model, self.run = model, model.get("start_time")
        self.parts = array_spaces(model["observation_space"])
        self.seen = keyed_arrays(model.get("_last_obs"))
        self.original = keyed_arrays(model.get("_last_original_obs"))
        self.off_policy = "buffer_size" in model
        self.steps, total, left = (
            float(as_array(model.get(name) or 0))
            for name in ("num_timesteps", "_total_timesteps", "_current_progress_remaining")
        )
        # A callback runs before `left` is brought up to date, and ARS never updates `seen`.
        ended = self.steps >= total > 0 and math.isclose(left, 1 - self.steps / total)
        self.finished = ended and "n_delta" not in model

    def was_normalised(self) -> bool | None:
        """Whether its observations were. None where the model does not settle it."""
        boxes = {key: part for key, part in self.parts.items() if isinstance(part, spaces.Box)}
        found = {self._was_normalised(key, box) for key, box in boxes.items()}
        return True if True in found else None if None in found else False

    def _was_normalised(self, key: str, box: spaces.Box) -> bool | None:
        seen, raw = self.seen.get(key), self.original.get(key)
        if is_image(box) and (seen is None or seen.dtype == np.uint8):
            return False
        if raw is None:
            policy = self.model.get("policy_class")
            # The `imitation` library hides its VecNormalize from the algorithm.
            hidden = getattr(policy, "origin", getattr(policy, "__module__", "")).startswith("imit")
            if seen is not None and _outside(seen, box):
                return hidden or None
            return None if hidden or self.off_policy or not (self.steps or self.seen) else False
        if seen is None:
            return None if self.off_policy else True
        # VecNormalize gives float32, which a frame stack turns back into the task's type. The
        # attribute dates the model to 1.1 or later, where that is known to hold.
        stacked = seen.shape != raw.shape
        single = (seen.astype(np.float32) == seen).all() if stacked else seen.dtype == np.float32
        if not single and "_last_episode_starts" in self.model:
            return False
        frame = _newest_frame(seen, raw.shape)
        if not self.off_policy or frame is None:
            return True
        # A normaliser changes every value, except in a channel that has always been 0.
        if (frame == raw).all() or ((frame == raw) & (raw != 0)).any():
            return False
        if stacked or seen.dtype != raw.dtype or (_outside(seen, box) and not _outside(raw, box)):
            return True
        before, after = raw.reshape(len(raw), -1), seen.reshape(len(raw), -1)
        return False if _is_one_step(before, after) else _rescaled(before, after)

    def frames(self, statistics: Statistics, recorded: int) -> int:
        """How many frames were stacked after the normaliser. 0 if it does not fit the model."""
        counts = set()
        for key, own in statistics.by_key.items():
            if key not in self.parts or own.mean is None:
                return 0
            shape, frame = self.parts[key].shape or (), own.mean.shape
            count = math.prod(shape) // max(own.mean.size, 1)
            # Statistics of another task may divide the width too, so a stack needs evidence.
            shown = count == recorded or np.shape(self.original.get(key, 0))[1:] == frame
            stacked = shown and frame and shape == (*frame[:-1], frame[-1] * count)
            counts.add(count if stacked else int(statistics.usage is None or frame == shape))
        return counts.pop() if len(counts) == 1 else int(not counts)

    def proves(self, statistics: Statistics) -> bool:
        """Whether they turn a raw observation, theirs or the model's, into the one that it saw."""

        def gives(key: str, raw: Mapping[str, Shaped[np.ndarray, "..."]]) -> bool:
            own = statistics.by_key.get(key, Normalizer())
            if key not in raw or key not in self.seen:
                return False
            frame = _newest_frame(self.seen[key], raw[key].shape)
            return frame is not None and np.allclose(own.apply(raw[key]), frame, 1e-4, 1e-4)

        if statistics.usage is None or not self.seen or not self.frames(statistics, 1):
            return False
        raws = [statistics.usage.last_raw]
        if self.off_policy and statistics.by_key:
            raws.append(self.original)
        return any(all(gives(key, raw) for key in statistics.by_key or self.seen) for raw in raws)

    def steps_until(self, statistics: Statistics) -> int:
        """How many more steps they have seen than the model took. A reset counts as none."""
        if statistics.usage is None or not statistics.by_key or not self.seen:
            return 0
        more = round(statistics.usage.observations - self.steps)
        return more if abs(more) > len(next(iter(self.seen.values()))) else 0

    def should_prove(self, statistics: Statistics) -> bool:
        """Whether both were saved at the end of a training, with no step or reset since."""
        usage = statistics.usage
        if not (self.finished and self.seen and statistics.by_key) or usage is None:
            return False
        resets = round(abs(usage.observations - usage.returns))
        unused = not usage.frozen and resets <= len(next(iter(self.seen.values())))
        return unused or (self.off_policy and not self.steps_until(statistics))


def _newest_frame(
    stack: Shaped[np.ndarray, "..."], shape: tuple[int, ...]
) -> Shaped[np.ndarray, "..."] | None:
    """The end of the last axis, if that has this shape."""
    frame = stack[..., -shape[-1] :] if stack.ndim == len(shape) > 1 else stack
    return frame if frame.shape == shape else None


def _outside(obs: Shaped[np.ndarray, "..."], box: spaces.Box) -> bool:
    low, high = (box.low.min(), box.high.max()) if may_be_stacked(box) else (box.low, box.high)
    return obs.shape[1:] == box.shape and bool(np.any((obs < low - 1e-3) | (obs > high + 1e-3)))


def _is_one_step(
    raw: Float[np.ndarray, "env channel"], seen: Float[np.ndarray, "env channel"]
) -> bool:
    """Whether the first two channels keep an exact law of a classic control task, which any
    normaliser breaks: they are a cosine and a sine, or a position and its velocity."""
    if raw.shape[1] < 2:
        return False
    (position, velocity), (first, second) = raw.T[:2], seen.T[:2]
    laws = [
        (np.hypot(first, second), np.ones_like(first)),  # Pendulum and Acrobot
        (first, position + 0.02 * velocity),  # CartPole
        (first, position + second),  # MountainCar
    ]
    # A normaliser gives these too: 0 for a constant channel, and 1 if that is its clip.
    telling = ~np.isin(np.abs(seen[:, :2]), (0, 1)).any(axis=1)
    return any(np.isclose(*sides, 1e-6, 0)[telling].any() for sides in laws)


def _rescaled(
    raw: Float[np.ndarray, "env channel"], seen: Float[np.ndarray, "env channel"]
) -> bool | None:
    """A normaliser keeps the relative spacing of three or more environments. A step does not."""
    kept = []
    for before, after in zip(raw.T, seen.T, strict=True):
        unclipped = np.abs(after) < np.abs(seen).max()
        if len(set(before[unclipped])) > 2 and np.ptp(after[unclipped]) > 0.01:
            spacings = ((x - x.min()) / np.ptp(x) for x in (before[unclipped], after[unclipped]))
            kept.append(np.allclose(next(spacings), next(spacings), 0, 1e-3))
    return all(kept) if kept else None


def _paired(last: LastStep, statistics: Statistics, recorded_frames: int) -> Statistics:
    """These statistics, unless they cannot be the model's."""
    frames = last.frames(statistics, recorded_frames)
    if not frames:
        takes = ", ".join(f"{key} {part.shape}".strip() for key, part in last.parts.items())
        has = ", ".join(f"{k} {v.mean_or_0.shape}".strip() for k, v in statistics.by_key.items())
        raise InputError(
            f"it takes observations of shape {takes}, and {statistics.origin} normalises {has}. "
            "Those are the statistics of another task."
        )
    return replace(statistics, frames=frames)


def _is_another_runs(last: LastStep, statistics: Statistics) -> bool:
    if statistics.usage is None or last.proves(statistics):
        return False
    if not statistics.by_key:
        return last.off_policy and bool(last.was_normalised())
    at_its_step = last.should_prove(statistics) and not last.steps_until(statistics)
    return at_its_step or last.was_normalised() is False


def as_given(last: LastStep, path: str | Path, recorded_frames: int) -> Statistics:
    """What the user passed as `normalizer`."""
    if path == NO_NORMALIZER:
        return Statistics()
    statistics = read_statistics(Path(path))
    pairing = _paired(last, statistics, recorded_frames)
    if _is_another_runs(last, statistics):
        raise InputError(
            f"it was not trained with {path}, as its last observations show. Name the file that "
            f"was saved with it, or pass {option('normalizer', 'none')} if there was none. To try "
            "another run's statistics on purpose, write them to a JSON or .npz file."
        )
    return pairing


def _missing_normalizer(evidence: str) -> InputError:
    return InputError(
        f"{evidence}. Pass {option('normalizer', 'FILE')}, or "
        f"{option('normalizer', 'none')} if the policy takes raw observations."
    )


def _without_statistics(last: LastStep, known_raw: bool) -> Statistics:
    """Raw observations. `known_raw` if its config or its environment shows no normaliser."""
    normalised = last.was_normalised()
    if normalised:
        raise _missing_normalizer("it was trained under VecNormalize, and no statistics were found")
    untrained = "num_timesteps" in last.model and not (last.steps or last.seen)
    if normalised is False or known_raw or untrained:
        return Statistics()
    flag = option("normalizer", "FILE")
    return Statistics(
        remark=f"It gets raw observations: if it was trained normalised, pass {flag}."
    )


def of_live_model(model: Any, given: str | Path | None) -> Statistics:
    last, wrapper, env = LastStep(vars(model)), model.get_vec_normalize_env(), model.get_env()
    frames = getattr(getattr(env, "stacked_obs", None), "n_stack", 1)
    if given is not None:
        return as_given(last, given, frames)
    if env is not None and any(env.env_is_wrapped(NormalizeObservation)):
        raise _missing_normalizer("The model's environment has NormalizeObservation")
    if wrapper is None:
        return _without_statistics(last, known_raw=env is not None and bool(last.seen))
    statistics = Statistics.of_vec_normalize(wrapper, "the model's VecNormalize")
    assert statistics.usage is not None
    # `load(path, env)` forgets the last observation, so only the counts can be compared.
    seen = statistics.usage.observations
    if statistics.by_key and not last.seen and seen < last.steps / 2:
        raise InputError(
            f"The model trained for {last.steps:,.0f} steps, and its VecNormalize has seen "
            f"{seen:,.0f} observations, so it seems to be a new one. Pass the statistics of "
            f"its training as {option('normalizer', 'FILE')}."
        )
    return _paired(last, statistics, frames)


def _is_vec_normalize(path: Path) -> bool:
    with suppress(PermissionError, IsADirectoryError, FileNotFoundError), path.open("rb") as file:
        # A pickle begins with the name of its class.
        return bool(_NORMALIZER_WORD.search(path.stem.lower())) or b"VecNormalize" in file.read(256)
    return False


def _named_for(statistics: Path, model: Path) -> str:
    """`rl_vecnormalize_9_steps.pkl` is for `rl_9_steps`, and `run/vecnormalize.pkl` for `run`."""
    folder = statistics.parent
    if folder != model.parent and (model.parent / f"{folder.name}.zip").exists():
        return folder.name.lower()
    return _NORMALIZER_WORD.sub("_", statistics.stem.lower()).strip("_")


def _neighbours(model: Path, read: Callable[[Path], LastStep]) -> dict[str, LastStep]:
    others = [path for path in model.parent.glob("*.zip") if path != model and path.is_file()]
    found = {}
    for path in sorted(others, key=lambda path: -path.stat().st_mtime)[:_NEIGHBOURS_READ]:
        with suppress(InputError):
            found[path.stem.lower()] = read(path)
    return found


def from_folder(
    last: LastStep, model: Path, zoo: ZooRun | None, read: Callable[[Path], LastStep]
) -> Statistics:
    """The model's own statistics, from beside it or one folder down. `read` opens another zip."""
    frames, stem = zoo.environment.frame_stack if zoo else 1, model.stem.lower()
    inside = [path for path in model.parent.glob("*/*.pkl") if not any(path.parent.glob("*.zip"))]
    nearby = filter(_is_vec_normalize, sorted(model.parent.glob("*.pkl")) + sorted(inside))
    names = {path: _named_for(path, model) for path in nearby}
    own, found = [path for path in names if names[path] == stem], dict[Path, Statistics]()
    # Each checkpoint of a long run may have its own, so the others are read only if it has none.
    for path in own or names:
        found[path] = read_statistics(path)
        if last.proves(found[path]):
            return _paired(last, found[path], frames)
    if last.was_normalised() is False and not (zoo and zoo.normalizes):
        return Statistics()

    others = _neighbours(model, read) if found and not own else {}
    other_runs = {name for name, other in others.items() if other.run != last.run}

    def is_of_its_run(path: Path) -> bool:
        if re.search(r"\d+_steps", path.stem):
            return False
        owners = {name for name, other in others.items() if other.proves(found[path])}
        by_zoo = zoo is not None and path.parent == zoo.folder
        # A plain name does not show that the model had a normaliser: the file may be left over.
        needed = last.was_normalised() or not last.steps_until(found[path])
        return by_zoo or bool(owners - other_runs) or (needed and not (names[path] or other_runs))

    fitting = [p for p in found if names[p] not in other_runs and last.frames(found[p], frames)]
    candidates = own or list(filter(is_of_its_run, fitting))
    if len(candidates) == 1 and found[candidates[0]].usage is not None:
        statistics = found[candidates[0]]
        pairing, later = _paired(last, statistics, frames), last.steps_until(statistics)
        if not (_is_another_runs(last, statistics) or last.should_prove(statistics) or later < 0):
            remark = f"It was saved {later:,} steps after the model."
            return replace(pairing, remark=remark) if later and zoo is None else pairing
    if (own or fitting) and (zoo is None or zoo.normalizes):
        listed = ", ".join(map(str, (own or fitting)[:4]))
        raise _missing_normalizer(f"it is not clear whether it was trained with {listed}")
    if zoo is not None and zoo.normalizes:
        raise _missing_normalizer(
            "its config.yml says normalize: true, and no statistics were found"
        )
    return _without_statistics(last, known_raw=zoo is not None)
