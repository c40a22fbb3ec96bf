"""The parts of Stable-Baselines3's networks that are not one of torch's own layers."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from jaxtyping import Float, Int
from torch import Tensor, nn

# A batch of arrays, or a dict of them.
Batch = Any


class ZeroPadding(nn.Module):
    """Keeps at zero the empty frames that begin an episode's stack.

    They were added after the normaliser in training, but here they have passed through it. It
    also does the normaliser's clipping, after which a real frame could look like an empty one.

    Args:
        blank: What the normaliser makes of one frame of zeros.
        frames: How many are joined on the last axis, oldest first.
        clip: The bound on the result.
    """

    blank: Float[Tensor, "..."]

    def __init__(self, blank: Float[Tensor, "..."], frames: int, clip: float | None) -> None:
        super().__init__()
        self.register_buffer("blank", blank.float().unsqueeze(-2))
        self.register_buffer("older", (torch.arange(frames) < frames - 1).float().unsqueeze(-1))
        self.clip = torch.inf if clip is None else clip
        self.frames, self.frame_axes = frames, [*range(1, blank.ndim), -1]

    def forward(self, stack: Batch) -> Batch:
        frames = stack.unflatten(-1, (self.frames, -1))
        gap = ((frames - self.blank).abs() / (1 + self.blank.abs())).amax(self.frame_axes, True)
        padding = ((gap < 1e-6) * self.older).cumprod(-2)
        return (frames * (1 - padding)).flatten(-2).clamp(-self.clip, self.clip)


class OneHot(nn.Module):
    """Codes the values 0 to count - 1 of each channel."""

    channel: Int[Tensor, " code"]
    value: Int[Tensor, " code"]

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("channel", torch.repeat_interleave(torch.tensor(counts)))
        self.register_buffer("value", torch.cat([torch.arange(count) for count in counts]))

    def forward(self, obs: Batch) -> Batch:
        channels = obs.unsqueeze(-1).flatten(1).index_select(1, self.channel)
        return (channels == self.value).type_as(obs)


class StateDependentLogStd(nn.Module):
    """gSDE's noise is a random linear map of the last hidden layer, so its spread follows that."""

    variance: Float[Tensor, "unit action"]

    def __init__(self, std: Float[Tensor, "unit action"]) -> None:
        super().__init__()
        self.register_buffer("variance", std.detach().float().cpu() ** 2)

    def forward(self, latent: Batch) -> Batch:
        return 0.5 * torch.log(latent**2 @ self.variance + 1e-6)


class QFunction(nn.Module):
    """The critics' value of an action: their minimum, or for TQC the mean of their quantiles."""

    centre: Float[Tensor, " action"]
    half_range: Float[Tensor, " action"]

    def __init__(
        self,
        features: Sequence[nn.Module],
        critics: Sequence[nn.Module],
        actions: spaces.Box,
        average: bool,
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(*features) if features else None
        self.q, self.average = nn.ModuleList(critics), average
        low, high = (torch.tensor(bound).float().flatten() for bound in (actions.low, actions.high))
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("half_range", (high - low) / 2)

    def forward(self, obs: Batch, action: Batch) -> Batch:
        features = obs if self.features is None else self.features(obs)
        both = torch.cat([features, (action - self.centre) / self.half_range], dim=1)
        values = torch.cat([critic(both) for critic in self.q], dim=1)
        return values.mean(1, True) if self.average else values.amin(1, True)


class Method(nn.Module):
    """One method of a module, such as the actor's side of a custom `mlp_extractor`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name

    def forward(self, features: Batch) -> Batch:
        return getattr(self.owner, self.name)(features)
