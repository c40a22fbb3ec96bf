"""Which values of an observation the user means: channels, a Dict's key or a patch of an image."""

import math
import re
from collections.abc import Sequence
from numbers import Integral

import torch
from jaxtyping import Bool
from torch import Tensor

from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import image_unit_axis

_SPAN = r"\d{1,9}(?:-\d{1,9})?"
PATCH_FORM = "patch:ROWS:COLUMNS, such as patch:0-9:20-39"


def _span(text: str, what: str, size: int) -> slice:
    """`3-5` includes 5."""
    first, last = int(text.partition("-")[0]), int(text.rpartition("-")[2])
    check_count(what, first, 0, size - 1)
    check_count(what, last, first, size - 1)
    return slice(first, last + 1)


class Selection:
    """A mask for each array of an observation, in the layout that the environment gives.

    Args:
        policy: The one that reads it.
        shapes: Of one observation by key. A plain array has the key "".
        names: One for each value of the flattened observation, if they are known.
    """

    def __init__(
        self,
        policy: HookedMesaPolicy,
        shapes: dict[str, tuple[int, ...]],
        names: Sequence[str] | None,
    ) -> None:
        self._encoders, self._names = parts_of(policy.encoder), list(names or ())
        sizes = [math.prod(shape) for shape in shapes.values()]
        self._flat = torch.zeros(sum(sizes), dtype=torch.bool)
        views = zip(shapes.items(), self._flat.split(sizes), strict=True)
        self._masks: dict[str, Tensor] = {key: part.view(shape) for (key, shape), part in views}
        self._keys = [key for key in shapes if key]

    @property
    def masks(self) -> dict[str, Bool[Tensor, "..."]]:
        """For the arrays in which something is selected."""
        chosen = {key: mask for key, mask in self._masks.items() if mask.any()}
        for key in chosen.keys() - self._encoders.keys():
            raise InputError(f"The policy does not read {key!r}, so corrupting it does nothing.")
        return chosen

    def add(self, entry: int | str) -> str:
        """Select what `entry` names, and say what that is."""
        if isinstance(entry, bool) or not isinstance(entry, Integral | str):
            raise InputError(
                f"{option('corrupt')} takes channel numbers, names, or one function, not {entry!r}."
            )
        text = str(entry).strip()
        if isinstance(entry, str) and text in self._keys:
            self._masks[text].fill_(True)
            return text
        if isinstance(entry, str) and text in self._names:
            self._flat[self._names.index(text)] = True
            return text
        if patch := re.fullmatch(f"(?:(.+):)?patch:({_SPAN}):({_SPAN})", text):
            return self._add_patch(*patch.groups(""))
        if channels := re.fullmatch(f"(?:(.+):)?({_SPAN})", text):
            return self._add_channels(*channels.groups(""))
        if not self._keys and not self._names:
            raise InputError(
                f"{text!r} is neither a channel's number nor {PATCH_FORM}. To use names, pass "
                f"{option('channel_names')}."
            )
        raise unknown_name("input", text, [*self._keys, *self._names])

    def _mask_of(self, key: str) -> Bool[Tensor, "..."]:
        if key in self._masks:
            return self._masks[key]
        if not self._keys:
            raise InputError(f"The observation is not a Dict, so it has no key {key!r}.")
        if not key:
            raise InputError(f"Put KEY: in front, where KEY is one of {', '.join(self._keys)}.")
        raise unknown_name("key", key, self._keys)

    def _planes(self, key: str) -> Bool[Tensor, "channel row column"]:
        """A view of an image's mask."""
        mask, encoder = self._mask_of(key), self._encoders.get(key)
        shape = tuple(mask.shape)
        if mask.ndim not in (2, 3):
            raise InputError(
                f"An observation of shape {shape} is not an image with rows and columns. Name "
                "its channels, or corrupt it with a function."
            )
        if mask.ndim == 2:
            return mask[None]
        if encoder is not None and encoder.channels_first:
            axis = 0 if shape == encoder.shape else -1
        elif shape[0] != shape[2] and shape[1] in (shape[0], shape[2]):
            axis = 0 if shape[1] == shape[2] else -1
        else:
            axis = image_unit_axis(shape)
        return mask.movedim(axis, 0)

    def _add_patch(self, key: str, rows: str, columns: str) -> str:
        planes = self._planes(key)
        _, height, width = planes.shape
        planes[:, _span(rows, "A row", height), _span(columns, "A column", width)] = True
        return f"rows {rows} by columns {columns} of {key or 'the image'}"

    def _add_channels(self, key: str, numbers: str) -> str:
        whole = not key and all(mask.ndim < 3 for mask in self._masks.values())
        if whole:
            channels = self._flat
        else:
            mask = self._mask_of(key)
            channels = mask.view(-1) if mask.ndim < 3 else self._planes(key)
        chosen = _span(numbers, "A channel's number", len(channels))
        channels[chosen] = True
        label = f"channel{'s' * ('-' in numbers)} {numbers}"
        if whole:
            return label + (f" ({', '.join(self._names[chosen])})" if self._names else "")
        return f"{label} of {key or 'the image'}"
