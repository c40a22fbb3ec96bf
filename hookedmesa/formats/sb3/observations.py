"""From a model's observation space and statistics to the input of its network."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.errors import InputError
from hookedmesa.formats.networks import ByKey
from hookedmesa.formats.normalizers import Normalizer, Statistics
from hookedmesa.formats.sb3.model import Model
from hookedmesa.formats.sb3.modules import OneHot, ZeroPadding
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder


def is_image(space: Space[Any]) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def frames_in(shape: tuple[int, ...], frame: tuple[int, ...]) -> int:
    """How many frames, joined on the last axis, make up `shape`. 0 if no number does."""
    fits = bool(frame) and len(shape) == len(frame) and shape[:-1] == frame[:-1] and frame[-1] > 0
    return shape[-1] // frame[-1] if fits and shape[-1] % frame[-1] == 0 else 0


def may_be_stacked(space: spaces.Box) -> bool:
    """VecFrameStack repeats each channel's bounds in place, which puts them out of order."""
    if not space.shape:
        return False
    bounds = np.stack([space.low, space.high]).reshape(-1, space.shape[-1])
    changes = np.flatnonzero((bounds[:, 1:] != bounds[:, :-1]).any(axis=0)) + 1
    return bool(len(changes) and np.gcd.reduce([*changes, space.shape[-1]]) > 1)


def _way_in(
    space: Space[Any], part: Normalizer, frames: int, scales_images: bool
) -> tuple[ObservationEncoder, nn.Module]:
    mean, std, clip, shape = part.mean, part.std, part.clip, space.shape or ()
    counts = category_counts(space)
    finish: nn.Module = nn.Identity()
    if is_image(space) and scales_images:
        std, clip = np.asarray(255.0 if std is None else 255 * std), clip and clip / 255
    # Stable-Baselines3 ignores a discrete space's `start`, which an encoder would take off.
    if counts is not None and np.any(getattr(space, "start", 0)):
        finish, counts = OneHot(counts), None
    elif mean is not None and std is not None and frames > 1:
        finish, clip = ZeroPadding(torch.tensor(-mean / std), frames, clip), None
        mean, std = np.tile(mean, frames), np.tile(np.broadcast_to(std, mean.shape), frames)
    transposed = is_image(space) and shape[0] == min(shape)
    return ObservationEncoder(shape, mean, std, clip, counts, channels_first=transposed), finish


def encoding(model: Model, statistics: Statistics, frames: int) -> tuple[Encoder, list[nn.Module]]:
    """The encoder, and any layers that finish its work. `statistics` are of one of `frames`."""
    parts = array_spaces(model.observations)
    if not parts or len(parts) != len(getattr(model.observations, "spaces", parts)):
        raise InputError(f"its observations ({model.observations}) are not arrays.")
    scales, encoders, steps = bool(model.settings.get("normalize_images", True)), {}, {}
    for key, space in parts.items():
        own = statistics.by_key.get(key, Normalizer())
        encoders[key], steps[key] = _way_in(space, own, frames, scales)
    needed = any(type(step) is not nn.Identity for step in steps.values())
    if "" in parts:
        return encoders[""], [steps[""]] if needed else []
    return DictEncoder(encoders), [ByKey(steps, join=False)] if needed else []


def telling_bounds(space: Space[Any], current: bool, normalised: bool) -> Space[Any] | None:
    """The part of `space` whose bounds an environment must share, or else it lacks a wrapper.

    Args:
        space: As saved.
        current: Whether Gymnasium 1.0 or later made it. Bounds changed before that, so of older
            ones only those that are alike in every channel tell: wrappers that rescale set such.
        normalised: Whether a VecNormalize was used, which gives an image other bounds.
    """
    kept = {
        key: part
        for key, part in array_spaces(space).items()
        if isinstance(part, spaces.Box)
        and not may_be_stacked(part)
        and not (normalised and len(part.shape) == 3)
        and (current or len(np.unique(part.low)) == len(np.unique(part.high)) == 1)
    }
    return kept.get("", spaces.Dict(list(kept.items())) if kept else None)
