"""From a raw observation to a network's input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hookedmesa.errors import InputError

SMALLEST_DEVIATION = 1e-8


class ObservationEncoder(nn.Module):
    """One-hot encodes discrete channels, then takes clip((x - mean) / std, ±clip)."""

    mean: Float[Tensor, " input"]
    std: Float[Tensor, " input"]

    def __init__(
        self,
        inputs: int,
        mean: ArrayLike | Tensor | None,
        std: ArrayLike | Tensor | None,
        clip: float | None,
        categories: Sequence[int] | None,
        shape: Sequence[int] | None,
    ) -> None:
        super().__init__()
        self.clip = clip
        self.categories = None if categories is None else list(categories)
        self.shape = None if shape is None or len(shape) < 2 else tuple(shape)
        self.obs_dim = inputs if categories is None else len(categories)
        declared = sum(categories) if categories else math.prod(shape or [inputs])
        if declared != inputs:
            raise InputError(f"Observations give {declared} values; the network takes {inputs}.")
        if clip is not None and not clip > 0:
            raise InputError(f"obs_clip must be positive, not {clip}.")
        deviation = _statistic("obs_std", std, 1.0, inputs)
        if (deviation < 0).any():
            raise InputError("obs_std holds a negative deviation.")
        self.register_buffer("mean", _statistic("obs_mean", mean, 0.0, inputs))
        self.register_buffer("std", deviation.masked_fill(deviation < SMALLEST_DEVIATION, 1.0))

    def as_rows(self, obs: ArrayLike | Tensor) -> Float[Tensor, "*batch obs"]:
        """`obs` as a tensor on the policy's device, with one last axis of channels."""
        mean = self.mean
        if not isinstance(obs, Tensor):
            obs = torch.tensor(obs)
        if obs.dtype != mean.dtype or obs.device != mean.device:
            obs = obs.to(mean)
        if self.shape is not None and obs.shape[-len(self.shape) :] == self.shape:
            obs = obs.flatten(-len(self.shape))
        if self.categories is not None and self.obs_dim == 1 and obs.ndim < 2:
            obs = obs[..., None]
        if obs.ndim == 0 or obs.shape[-1] != self.obs_dim:
            raise InputError(
                f"The policy takes observations of {self.obs_dim} values, but got shape "
                f"{tuple(obs.shape)}."
            )
        return obs

    def forward(self, obs: Float[Tensor, "*batch obs"]) -> Float[Tensor, "*batch input"]:
        if self.categories is not None:
            columns = zip(obs.unbind(-1), self.categories, strict=True)
            obs = torch.cat([_one_hot(column, count) for column, count in columns], dim=-1)
        normalized = (obs - self.mean) / self.std
        return normalized if self.clip is None else normalized.clamp(-self.clip, self.clip)

    def settings(self) -> dict[str, Any]:
        """The policy's arguments that rebuild this encoder, less the statistics."""
        return {"obs_clip": self.clip, "obs_categories": self.categories, "obs_shape": self.shape}

    def __str__(self) -> str:
        parts = [] if self.categories is None else [f"one-hot of {self.categories}"]
        if self.mean.any() or (self.std != 1).any():
            parts.append("(obs - mean) / std")
        if self.clip is not None:
            parts.append(f"clipped to +-{self.clip:g}")
        return ", ".join(parts) or "none"


def _statistic(
    name: str, values: ArrayLike | Tensor | None, default: float, size: int
) -> Float[Tensor, " input"]:
    if values is None:
        return torch.full((size,), default)
    tensor = torch.as_tensor(values, dtype=torch.float32).detach().flatten().clone()
    if len(tensor) != size:
        raise InputError(f"{name} has {len(tensor)} values, but the network takes {size}.")
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinite values.")
    return tensor


def _one_hot(column: Float[Tensor, "*batch"], count: int) -> Float[Tensor, "*batch count"]:
    hot = column[..., None] == torch.arange(count, device=column.device)
    if not hot.any(dim=-1).all():
        raise InputError(f"A discrete observation must be a whole number from 0 to {count - 1}.")
    return hot.to(column.dtype)
