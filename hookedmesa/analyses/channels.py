"""Which values of an observation the user means, and what stands in for them.

A channel is one value of the flattened observation, a Dict's key after key. In an image, which is
an array of three or more axes, it is a whole colour or frame.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.interventions.donors import Constant, Resample
from hookedmesa.interventions.edits import Edit, Replace, UnitEdit, Values
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import OBSERVATION, Site, image_unit_axis

METHODS = ("zero", "mean", "resample")
PATCH_FORM = "patch:ROWS:COLUMNS, such as patch:0-9:20-39"
_SPAN = r"\d{1,9}(?:-\d{1,9})?"
# By a Dict's keys. A plain array has the key "".
ByKey = dict[str, Tensor]


def by_key(obs: Any) -> Any:
    return dict(obs) if isinstance(obs, Mapping) else {"": obs}


def stand_in(
    values: Shaped[Tensor, "state ..."], method: str, is_discrete: bool = False
) -> Constant | Resample:
    """What replaces `values`. A mean is that of the finite readings, if there are any."""
    if method == "resample":
        return Resample(values)
    if method == "zero":
        return Constant(values.new_zeros(()))
    if is_discrete:
        # A mean of categories is no category.
        return Constant(values.mode(dim=0).values)
    total, count = (values.new_zeros(values.shape[1:], dtype=torch.float64) for _ in range(2))
    for block in values.split(256):
        finite = block.isfinite()
        total += block.where(finite, 0).sum(dim=0, dtype=torch.float64)
        count += finite.sum(dim=0)
    mean = (total / count).where(count > 0, values[0])
    return Constant(mean if values.dtype == torch.float64 else mean.float())


@dataclass(frozen=True)
class ReplaceValues(UnitEdit):
    """Take the donor's value where `mask` is true. Its units are last, as the site's are here."""

    mask: Bool[Tensor, "..."]

    def __call__(self, value: Values, donated: Values) -> Values:
        return donated.where(self.mask.to(value.device), value)


def _span(text: str, what: str, size: int) -> slice:
    """`3-5` includes 5."""
    first, last = int(text.partition("-")[0]), int(text.rpartition("-")[2])
    check_count(what, first, 0, size - 1)
    check_count(what, last, first, size - 1)
    return slice(first, last + 1)


class Channels:
    """The parts of some observations, as masks in the layout that the environment gives.

    Args:
        obs: A batch of them.
        policy: The one that reads them, unless that is a controller.
        names: One for each value of the flattened observation, if they are known.
    """

    def __init__(
        self, obs: Any, policy: HookedMesaPolicy | None, names: Sequence[str] | None
    ) -> None:
        self.seen: ByKey = by_key(obs)
        self._policy, self._names = policy, list(names or ())
        self._encoders = {} if policy is None else parts_of(policy.encoder)
        self._shapes = {key: tuple(part.shape[1:]) for key, part in self.seen.items()}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._firsts = dict(zip(self._shapes, accumulate(self._sizes, initial=0), strict=False))
        self._keys = [key for key in self._shapes if key]

    def is_discrete(self, key: str) -> bool:
        encoder = self._encoders.get(key)
        return encoder is not None and bool(encoder.categories or encoder.keeps_integers)

    def each(self) -> dict[int | str, str | None]:
        """Every channel that the policy reads, with its name if it has one."""
        found: dict[int | str, str | None] = {}
        for key in (key for key in self._shapes if key in self._encoders):
            shape, first = self._shapes[key], self._firsts[key]
            if len(shape) > 2:
                planes = range(shape[self._plane_axis(key)])
                found |= {f"{key}:{plane}" if key else plane: None for plane in planes}
                continue
            for index in range(math.prod(shape)):
                plain = f"{key}[{index}]" if key else None
                found[first + index] = self._names[first + index] if self._names else plain
        return found

    def select(self, entries: Sequence[Any]) -> tuple[list[str], dict[str, Bool[Tensor, "..."]]]:
        """What each entry is called, and a mask for each array in which they select something."""
        flat = torch.zeros(sum(self._sizes), dtype=torch.bool)
        parts = zip(self._shapes.items(), flat.split(self._sizes), strict=True)
        masks = {key: part.view(shape) for (key, shape), part in parts}
        labels = list(dict.fromkeys(self._add(entry, flat, masks) for entry in entries))
        return labels, {key: mask for key, mask in masks.items() if mask.any()}

    def site(self, key: str) -> Site:
        """Where the policy reads one array."""
        assert self._policy is not None
        if key not in self._encoders:
            raise InputError(f"The policy does not read {key!r}, so changing it does nothing.")
        sites = dict(zip(self._encoders, self._policy.input_sites(OBSERVATION), strict=True))
        return self._policy.site(sites[key])

    def as_site(self, key: str, rows: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        """From the environment's layout to the network's."""
        return self._encoders[key].as_rows(rows)

    def edit(self, key: str, mask: Bool[Tensor, "..."]) -> Edit:
        """The one that replaces the masked values at the key's `site`."""
        site, laid_out = self.site(key), self.as_site(key, mask[None])
        places = site.by_unit(laid_out)[0]
        if (places == places[0]).all():
            return Replace(places[0].nonzero()[:, 0].tolist())
        return ReplaceValues(laid_out.movedim(site.unit_axis, -1)[0])

    def unusual_readings(self, masks: Mapping[str, Tensor] | None = None) -> list[str]:
        """A note for a run that took means, if some readings were left out of them."""
        parts = (self.seen[k][:, m] for k, m in masks.items()) if masks else self.seen.values()
        if all(part.isfinite().all() for part in parts if part.is_floating_point()):
            return []
        return ["Some readings are NaN or infinite. Each mean is that of the finite ones."]

    def _add(self, entry: Any, flat: Bool[Tensor, " value"], masks: ByKey) -> str:
        """Select what `entry` names, and say what that is."""
        if isinstance(entry, bool) or not isinstance(entry, Integral | str):
            raise InputError(f"An input takes channel numbers or names, not {entry!r}.")
        text = str(entry).strip()
        if isinstance(entry, str) and text in self._keys:
            masks[text].fill_(True)
        elif isinstance(entry, str) and text in self._names:
            flat[self._names.index(text)] = True
        elif value := re.fullmatch(rf"(.*)\[({_SPAN})\]", text):
            key = "" if value[1] == "obs" and not self._keys else value[1]
            values = masks[self._checked(key)].view(-1)
            values[_span(value[2], "A value's number", len(values))] = True
        elif patch := re.fullmatch(f"(?:(.+):)?patch:({_SPAN}):({_SPAN})", text):
            return self._add_patch(masks, *patch.groups(""))
        elif channels := re.fullmatch(f"(?:(.+):)?({_SPAN})", text):
            return self._add_channels(flat, masks, *channels.groups(""))
        elif self._keys or self._names:
            raise unknown_name("channel", text, [*self._keys, *self._names, "a number"])
        else:
            raise InputError(
                f"{text!r} is neither a channel's number nor {PATCH_FORM}. To use names, pass "
                f"{option('channel_names')}."
            )
        return text

    def _checked(self, key: str) -> str:
        if key in self._shapes:
            return key
        if not self._keys:
            raise InputError(f"The observation is not a Dict, so it has no key {key!r}.")
        if not key:
            raise InputError(f"Put KEY: in front, where KEY is one of {', '.join(self._keys)}.")
        raise unknown_name("key", key, self._keys)

    def _plane_axis(self, key: str) -> int:
        shape, encoder = self._shapes[key], self._encoders.get(key)
        if encoder is not None and encoder.channels_first:
            return 0 if shape == encoder.shape else -1
        if len(shape) == 3 and shape[0] != shape[2] and shape[1] in (shape[0], shape[2]):
            return 0 if shape[1] == shape[2] else -1
        return image_unit_axis(shape)

    def _add_patch(self, masks: ByKey, key: str, rows: str, columns: str) -> str:
        mask = masks[self._checked(key)]
        if mask.ndim not in (2, 3):
            raise InputError(
                f"An observation of shape {tuple(mask.shape)} is not an image with rows and "
                "columns. Name its channels, or corrupt it with a function."
            )
        planes = mask[None] if mask.ndim == 2 else mask.movedim(self._plane_axis(key), 0)
        _, height, width = planes.shape
        planes[:, _span(rows, "A row", height), _span(columns, "A column", width)] = True
        return f"rows {rows} by columns {columns} of {key or 'the image'}"

    def _add_channels(self, flat: Tensor, masks: ByKey, key: str, numbers: str) -> str:
        label = f"channels {numbers}" if "-" in numbers else f"channel {numbers}"
        if not key and (self._keys or masks[""].ndim < 3):
            chosen = _span(numbers, "A channel's number", len(flat))
            for own, first in self._firsts.items():
                is_chosen = chosen.start < first + masks[own].numel() and chosen.stop > first
                if is_chosen and masks[own].ndim > 2:
                    raise InputError(f"{own} is an image. Name a colour or frame as {own}:N.")
            flat[chosen] = True
            return f"{label} ({', '.join(self._names[chosen])})" if self._names else label
        mask = masks[self._checked(key)]
        if mask.ndim < 3:
            mask.view(-1)[_span(numbers, "A channel's number", mask.numel())] = True
        else:
            planes = mask.movedim(self._plane_axis(key), 0)
            what = f"For one value of an image, write {key}[N]. The number of a colour or frame"
            planes[_span(numbers, what, len(planes))] = True
        return f"{label} of {key or 'the image'}"
