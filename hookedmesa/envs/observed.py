"""An observation as people look at it: channels with names, and pictures."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.policy.sites import image_unit_axis
from hookedmesa.policy.trees import Rows, count, leaves

# An array with several axes and more values than this is a picture, not a list of channels.
MOST_GRID_VALUES = 128
# Unless it is a matrix with no more rows or columns than this, as a stack of vectors is.
MOST_STACKED = 10


def is_image(part: Tensor) -> bool:
    is_stack = part.ndim == 3 and min(part.shape[1:]) <= MOST_STACKED
    return part.ndim > 2 and part.shape[1:].numel() > MOST_GRID_VALUES and not is_stack


def vectors(obs: Rows) -> Float[np.ndarray, "row channel"]:
    """Everything in the observations but their images."""
    parts = [p.reshape(len(p), -1).cpu().double().numpy() for p in leaves(obs) if not is_image(p)]
    return parts[0] if len(parts) == 1 else np.hstack([np.empty((count(obs), 0)), *parts])


def labelled_channels(obs: Rows, names: Sequence[str] | None) -> dict[int, tuple[str, str]]:
    """The label and the Dict key of each of `vectors`, by its place in the flat observation."""
    channels, first = {}, 0
    for key, part in (obs if isinstance(obs, dict) else {"": obs}).items():
        size = part.shape[1:].numel()
        for index in () if is_image(part) else range(size):
            # The channels of a grid are its planes, so one of its values goes by its place.
            plain = f"{key or 'obs'}[{index}]" if key or part.ndim > 3 else f"channel {index}"
            channels[first + index] = names[first + index] if names else plain, key
        first += size
    return channels


def picture_in(obs: Rows, row: int) -> Shaped[np.ndarray, "height width ..."]:
    """A row's first image, in grey or with three colours last."""
    image = next(filter(is_image, leaves(obs)))[row].cpu().numpy()
    if image.ndim > 2:
        image = np.moveaxis(image, image_unit_axis(image.shape), -1)
        image = image.reshape(*image.shape[:2], -1)
        # Planes that are not colours are most likely frames, of which the last is newest.
        image = image if image.shape[2] == 3 else image[..., -1]
    return image
