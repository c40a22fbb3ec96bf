"""From a raw observation to a network's input."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hookedmesa.errors import InputError, NotFiniteError

SMALLEST_DEVIATION = 1e-8
Array = ArrayLike | Tensor


def as_tensor(values: Array) -> Shaped[Tensor, "..."]:
    """Python's and NumPy's 64-bit numbers keep their precision."""
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"A {type(values).__name__} is not an array of numbers.") from error


class ObservationEncoder(nn.Module):
    """One array's way into a network: one-hot codes, then clip((x - mean) / std, ±clip).

    Where a mean is so far from 0 that float32 would blur the channel, as with a clock, it
    computes in float64 and rounds only the result.

    Args:
        shape: Of one observation, as the network takes it. None to learn it from the first.
        mean: Broadcast to the network's input, as `std` is. A `std` of 255 scales an image.
        std: A deviation under 1e-8 counts as 1.
        clip: The bound on the result.
        categories: For a discrete observation, how many values each channel takes.
        raw_shape: Another shape in which observations may come, to be reshaped.
        channels_first: `shape` is (channel, height, width), and an image that comes as
            (height, width, channel) is transposed.
        frames: How many were joined on the last axis after the normaliser, oldest first. The
            frames that pad the start of an episode were never normalised, so they stay zero.
    """

    mean: Float[Tensor, "..."] | None
    std: Float[Tensor, "..."] | None
    # A discrete channel's lowest value, which its environment decides.
    first: Shaped[Tensor, " channel"] | None

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        mean: Array | None = None,
        std: Array | None = None,
        clip: float | None = None,
        categories: Sequence[int] | None = None,
        raw_shape: Sequence[int] | None = None,
        channels_first: bool = False,
        frames: int = 1,
    ) -> None:
        super().__init__()
        if clip is not None and not clip > 0:
            raise InputError(f"obs_clip must be positive, not {clip}.")
        deviation = _statistic("obs_std", std)
        if deviation is not None:
            if (deviation < 0).any():
                raise InputError("obs_std holds a negative deviation.")
            deviation = deviation.masked_fill(deviation < SMALLEST_DEVIATION, 1.0)
        centre = _statistic("obs_mean", mean)
        self.precise = centre is not None and _is_far_from_zero(centre, deviation)
        for name, values in (("mean", centre), ("std", deviation)):
            self.register_buffer(name, values if values is None or self.precise else values.float())
        self.register_buffer("first", None, persistent=False)
        self.clip, self.channels_first, self.frames = clip, channels_first, frames
        self.categories = None if categories is None else [int(n) for n in categories]
        self.raw_shape = None if raw_shape is None else tuple(raw_shape)
        # An embedding takes whole numbers as they are.
        self.keeps_integers = False
        self.shape: tuple[int, ...] | None = None
        if categories is not None or shape is not None:
            self.set_shape(tuple(shape or ()) if categories is None else (len(categories),))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `policy.float()` is meant for the weights, and must not round the statistics.
        super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)  # type: ignore[no-untyped-call]
        return self

    @property
    def input_shape(self) -> tuple[int, ...]:
        """That of one row of the result."""
        assert self.shape is not None
        return self.shape if self.categories is None else (sum(self.categories),)

    def set_shape(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        wanted = self.input_shape
        if self.frames > 1 and math.prod(wanted[-1:]) % self.frames:
            raise InputError(f"An observation of shape {wanted} is not {self.frames} frames.")
        for name in ("mean", "std"):
            values = getattr(self, name)
            if values is None:
                continue
            if values.shape != wanted and values.shape == self._channels_last:
                values = values.movedim(-1, 0).contiguous()
            if values.numel() == math.prod(wanted):
                given, taken = ([n for n in each if n > 1] for each in (values.shape, wanted))
                if given != taken and sorted(given) == sorted(taken):
                    raise InputError(f"obs_{name} has the axes of {wanted} in another order.")
                setattr(self, name, values.reshape(wanted))
            elif not _broadcasts(tuple(values.shape), wanted):
                raise InputError(
                    f"obs_{name} has {values.numel()} values, but the network takes "
                    f"{' × '.join(map(str, wanted))}."
                )

    def leading_axes(self, given: tuple[int, ...]) -> tuple[int, ...] | None:
        """What comes before one observation in the shape `given`. None if it holds none."""
        assert self.shape is not None
        forms = [self.raw_shape, self.shape, self._channels_last]
        if self.categories is not None and self.shape == (1,) and len(given) < 2:
            return given
        for form in forms:
            if form is not None and given[len(given) - len(form) :] == form:
                return given[: len(given) - len(form)]
        return None

    @property
    def _channels_last(self) -> tuple[int, ...] | None:
        return (*self.shape[1:], self.shape[0]) if self.channels_first and self.shape else None

    def takes(self, shape: tuple[int, ...]) -> bool:
        """Whether one observation can have this shape. A flat network takes any of its size."""
        assert self.shape is not None
        if len(self.shape) < 2:
            return math.prod(shape) == math.prod(self.shape)
        return shape in (self.shape, self.raw_shape, self._channels_last)

    def as_rows(self, obs: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        """Observations that it `takes`, in the network's own layout."""
        assert self.shape is not None
        if obs.shape[1:] == self.shape:
            return obs
        if obs.shape[1:] == self._channels_last:
            return obs.movedim(-1, 1)
        return obs.reshape(len(obs), *self.shape)

    def raw(self, obs: Shaped[Tensor, "row ..."], dtype: torch.dtype) -> Float[Tensor, "row ..."]:
        """The observation as the real numbers that hooks see, for a network of `dtype`."""
        wanted = torch.float64 if self.precise else dtype
        return obs if obs.dtype == wanted else obs.to(wanted)

    def forward(
        self, obs: Shaped[Tensor, "row ..."], dtype: torch.dtype
    ) -> Shaped[Tensor, "row ..."]:
        """The network's input, given what `raw` gives."""
        if self.keeps_integers:
            return obs.long()
        if self.categories is not None:
            columns = (obs if self.first is None else obs - self.first).unbind(-1)
            obs = torch.cat(list(map(_one_hot, columns, self.categories)), dim=-1)
            obs = obs.to(dtype)
        buffers, raw = self._buffers, obs
        if buffers["mean"] is not None:
            obs = obs - buffers["mean"]
        if buffers["std"] is not None:
            obs = obs / buffers["std"]
        if self.clip is not None:
            obs = obs.clamp(-self.clip, self.clip)
        if self.frames > 1:
            obs = _keeping_padding(raw, obs, self.frames)
        return obs if obs.dtype == dtype else obs.to(dtype)

    def statistics(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        """The mean and the deviation of each input, which are 0 and 1 where there are none."""
        mean = torch.zeros(()) if self.mean is None else self.mean
        std = torch.ones(()) if self.std is None else self.std
        return mean.expand(self.input_shape), std.expand(self.input_shape)

    def starting_at(self, first: ArrayLike) -> "ObservationEncoder":
        shifted = copy.deepcopy(self)
        shifted.first = as_tensor(first).flatten()
        return shifted

    def __str__(self) -> str:
        parts = [] if self.categories is None else [f"one-hot of {self.categories}"]
        shifts = self.mean is not None and bool(self.mean.any())
        if shifts or (self.std is not None and (self.std != 1).any()):
            parts.append("(obs - mean) / std")
        if self.clip is not None:
            parts.append(f"clipped to +-{self.clip:g}")
        return ", ".join(parts) or "none"


class DictEncoder(nn.Module):
    """An encoder for each key of a Dict observation. Other keys are left out."""

    def __init__(self, parts: Mapping[str, ObservationEncoder]) -> None:
        super().__init__()
        # Keys may hold dots, which module names may not.
        self.names, self.encoders = list(parts), nn.ModuleList(parts.values())

    @property
    def parts(self) -> dict[str, ObservationEncoder]:
        return dict(zip(self.names, self.encoders, strict=True))  # type: ignore[arg-type]

    def raw(self, obs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return {key: part.raw(obs[key], dtype) for key, part in self.parts.items()}

    def forward(self, obs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        return {key: part.forward(obs[key], dtype) for key, part in self.parts.items()}

    def __str__(self) -> str:
        described = [f"{key}: {part}" for key, part in self.parts.items() if str(part) != "none"]
        return "; ".join(described) or "none"


Encoder = ObservationEncoder | DictEncoder


def parts_of(encoder: Encoder) -> dict[str, ObservationEncoder]:
    """By key. A plain array has the key ""."""
    return encoder.parts if isinstance(encoder, DictEncoder) else {"": encoder}


def _broadcasts(shape: tuple[int, ...], onto: tuple[int, ...]) -> bool:
    # One number in a list is a mistake for a vector, where a bare number is not.
    pairs = zip(shape[::-1], onto[::-1], strict=False)
    return len(shape) <= len(onto) and all(a in (1, b) for a, b in pairs) and shape != (1,)


def _statistic(name: str, values: Array | None) -> Float[Tensor, "..."] | None:
    if values is None:
        return None
    tensor = as_tensor(values).detach().clone()
    if not tensor.isfinite().all():
        raise NotFiniteError(f"{name} holds NaN or infinite values.")
    return tensor.double()


def _is_far_from_zero(mean: Float[Tensor, "..."], std: Float[Tensor, "..."] | None) -> bool:
    """At 100 deviations, float32 moves a normalised value by up to 6e-6."""
    spread = mean.new_ones(()) if std is None else std
    if spread.numel() != mean.numel():
        return bool(mean.abs().max() > 100 * spread.min())
    return bool((mean.flatten().abs() > 100 * spread.flatten()).any())


def _keeping_padding(
    raw: Float[Tensor, "row ..."], normalised: Float[Tensor, "row ..."], frames: int
) -> Float[Tensor, "row ..."]:
    """Padding is the leading frames of exact zeros: `FrameStack` never lets a real one be such."""
    filled = (raw != 0).type_as(normalised).unflatten(-1, (frames, -1))
    newest = torch.arange(frames, device=raw.device).unsqueeze(-1) == frames - 1
    begun = (filled.sum([*range(1, raw.ndim - 1), raw.ndim], True).cumsum(-2) > 0) | newest
    return torch.flatten(normalised.unflatten(-1, (frames, -1)) * begun.type_as(filled), -2)


def _one_hot(column: Shaped[Tensor, " row"], count: int) -> Shaped[Tensor, "row count"]:
    hot = column[..., None] == torch.arange(count, device=column.device)
    if not hot.any(dim=-1).all():
        raise InputError(f"A discrete observation must be a whole number from 0 to {count - 1}.")
    return hot
