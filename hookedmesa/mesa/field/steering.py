"""Ways to walk the shadow field without a network."""

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.mesa.field.world import BASIN


def _full_speed(
    gradient: Float[Tensor, "row 2"], level: Float[Tensor, " row"], stop_at: float
) -> Float[Tensor, "row 2"]:
    heading = torch.nn.functional.normalize(gradient, dim=1, eps=1e-300)
    return heading * (level < stop_at)[:, None]


def climb_gradient(obs: Float[Tensor, "row 7"]) -> Float[Tensor, "row 2"]:
    return _full_speed(obs[:, 5:], obs[:, 4], stop_at=0.999)


def climb_samples(obs: Float[Tensor, "row 6"]) -> Float[Tensor, "row 2"]:
    return _full_speed(obs[:, 2::2] - obs[:, 3::2], obs[:, 2:].mean(dim=1), stop_at=0.991)


def walk_to_basin(obs: Float[Tensor, "row obs"]) -> Float[Tensor, "row 2"]:
    heading = obs.new_tensor(BASIN) - obs[:, :2]
    return 0.9 * torch.renorm(heading, p=2, dim=0, maxnorm=1)
