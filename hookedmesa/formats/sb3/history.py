"""What a model remembers of its training, and what that shows about a normaliser."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Float

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.formats.inert_pickle import as_array
from hookedmesa.formats.normalizers import Keyed, keyed_arrays
from hookedmesa.formats.sb3.classes import origin_of
from hookedmesa.formats.sb3.observations import is_image, may_be_stacked

# VecNormalize's default `clip_obs`.
USUAL_CLIP = 10
_COUNTS = ("num_timesteps", "_total_timesteps")
Channel = Float[np.ndarray, " env"]


@dataclass(frozen=True)
class History:
    """
    Attributes:
        last: The newest observation of each environment, as the policy saw it.
        original: Off-policy, the raw twin of `last` under VecNormalize, and else the observation
            one step earlier. On-policy, the first raw observation, kept only under VecNormalize.
        finished: Whether it was saved after `learn` returned, rather than by a callback.
        mid_episode: Whether `last` is known not to follow a reset.
        run: The time at which `learn` began, which checkpoints of one run share.
        by_imitation: Whether the `imitation` library trained it, which keeps no `original`.
    """

    space: Space[Any]
    last: Keyed
    original: Keyed
    off_policy: bool
    steps: int
    finished: bool
    mid_episode: bool
    run: object
    by_imitation: bool

    @classmethod
    def of(cls, model: Mapping[str, Any]) -> Self:
        """From the algorithm's attributes."""
        steps, total = (float(as_array(model.get(n) or 0)) for n in _COUNTS)
        # A callback runs before this is brought up to date.
        left = float(as_array(model.get("_current_progress_remaining", 1)))
        finished = steps >= total > 0 and math.isclose(left, 1 - steps / total, abs_tol=1e-12)
        policy = model["policy_class"]
        return cls(
            model["observation_space"],
            keyed_arrays(model.get("_last_obs")),
            keyed_arrays(model.get("_last_original_obs")),
            "buffer_size" in model,
            int(steps),
            # ARS steps its environment by itself, and leaves `last` at the first reset.
            finished and "n_delta" not in model,
            _mid_episode(model, steps),
            model.get("start_time"),
            (origin_of(policy) or policy.__module__).startswith("imitation."),
        )

    @property
    def boxes(self) -> dict[str, spaces.Box]:
        """The parts of an observation that VecNormalize may have changed."""
        parts = array_spaces(self.space).items()
        return {
            key: part
            for key, part in parts
            if isinstance(part, spaces.Box)
            and not (is_image(part) and key in self.last and (self.last[key] % 1 == 0).all())
        }

    def twins(self) -> tuple[Float[np.ndarray, "env channel"], Float[np.ndarray, "env channel"]]:
        """`original` and the newest frame of `last`. Empty unless it is off-policy."""
        raw, seen = [], []
        for key in self.boxes if self.off_policy else ():
            if key in self.original and key in self.last:
                frame = newest_frame(self.last[key], self.original[key].shape)
                if frame is not None:
                    raw.append(self.original[key].reshape(len(frame), -1))
                    seen.append(frame.reshape(len(frame), -1))
        return (np.hstack(raw), np.hstack(seen)) if raw else (np.zeros((0, 0)), np.zeros((0, 0)))

    def saw_impossible_observation(self) -> bool:
        """Whether `last` lies outside bounds that the environment is seen to keep."""
        return any(
            _outside(self.last.get(key), box) and not _outside(self.original.get(key), box)
            for key, box in self.boxes.items()
        )

    def was_normalised(self) -> bool | None:
        """Whether its observations were. None where the model does not settle it."""
        if not self.boxes:
            return False
        if not self.off_policy:
            hidden = self.by_imitation and self.saw_impossible_observation()
            return True if self.original or hidden else None
        raw, seen = self.twins()
        if not raw.size:
            return None
        if (raw == seen).all():
            return False
        if (across := _rescaled_across_environments(raw, seen)) is not None:
            return across
        shrunk = np.abs(raw).max() > 2 * USUAL_CLIP >= 2 * np.abs(seen).max()
        if self.saw_impossible_observation() or (shrunk and self.mid_episode and self.jumps()):
            return True
        return None

    def jumps(self) -> bool:
        """Whether `last` is further from `original` than one step usually takes an observation."""
        raw, seen = self.twins()
        far = np.abs(seen - raw) > 0.25 * (np.abs(seen) + np.abs(raw))
        return bool(raw.size and 2 * far.sum() >= (raw != seen).sum() > 0)

    def seems_raw(self) -> bool:
        """Whether it has been trained, and shows no sign of a normaliser."""
        if (known := self.was_normalised()) is not None:
            return not known
        if self.off_policy:
            return bool(self.twins()[0].size) and not self.jumps()
        return bool(self.last) and not self.saw_impossible_observation()


def newest_frame(
    stack: Float[np.ndarray, "..."], shape: tuple[int, ...]
) -> Float[np.ndarray, "..."] | None:
    """The end of the last axis, if that has this shape."""
    frame = stack[..., -shape[-1] :] if stack.ndim == len(shape) > 1 else stack
    return frame if frame.shape == shape else None


def _mid_episode(model: Mapping[str, Any], steps: float) -> bool:
    if model.get("n_envs") != 1 or "buffer_size" not in model:
        return False
    logged = model.get("ep_info_buffer") or ()
    lengths = [float(as_array(episode["l"])) for episode in getattr(logged, "elements", logged)]
    return len(lengths) == model.get("_episode_num") and sum(lengths) < steps


def _outside(obs: Float[np.ndarray, "..."] | None, box: spaces.Box) -> bool:
    if obs is None or obs.shape[1:] != box.shape:
        return False
    low, high = (box.low.min(), box.high.max()) if may_be_stacked(box) else (box.low, box.high)
    return bool(np.any((obs < low - 1e-3) | (obs > high + 1e-3)))


def _slope(raw: Channel, seen: Channel) -> float:
    """That of the rising line through all the points. NaN if there is none."""
    x, y = raw - raw.mean(), seen - seen.mean()
    slope = float(x @ y / (x @ x))
    exact = np.abs(y - slope * x).max() <= 1e-5 * max(np.abs(seen).max(), 1e-3)
    return slope if exact and slope > 0 else math.nan


def _rescaled_across_environments(
    raw: Float[np.ndarray, "env channel"], seen: Float[np.ndarray, "env channel"]
) -> bool | None:
    """A normaliser maps each channel by one straight line. One step of an environment does not."""
    # The largest value may have been clipped, and then it is a round number.
    top = np.abs(seen).max()
    usable = (np.abs(seen) < top) | (abs(top - round(top, 2)) > 1e-6 * top)
    slopes = np.array(
        [
            _slope(before[rows], after[rows])
            for before, after, rows in list(zip(raw.T, seen.T, usable.T, strict=True))[:4096]
            # Two points always lie on a line.
            if len(np.unique(before[rows])) > 2
        ]
    )
    bent, rescaled = np.isnan(slopes).sum(), (np.abs(slopes - 1) > 1e-3).sum()
    if bent:
        return False if bent >= rescaled else None
    return True if rescaled else None
