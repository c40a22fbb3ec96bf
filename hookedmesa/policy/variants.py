"""Policies that differ from another in a known place, for testing a patching method."""

import copy
from collections.abc import Callable, Iterable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import unknown_name
from hookedmesa.matching.symmetry import blocks
from hookedmesa.mesa.field.world import BASIN
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

Observations = Float[Tensor, "row obs"]


def walk_to_basin(obs: Observations) -> Float[Tensor, "row 2"]:
    heading = obs.new_tensor(BASIN) - obs[:, :2]
    return 0.9 * torch.renorm(heading, p=2, dim=0, maxnorm=1)


@torch.enable_grad()
def fine_tune(
    policy: HookedMesaPolicy,
    observations: Observations,
    behaviour: Callable[[Observations], Float[Tensor, "row action"]],
    layers: Iterable[str] | None = None,
    steps: int = 600,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> HookedMesaPolicy:
    """A copy whose Linear `layers` (by default, all) are trained to imitate `behaviour`."""
    tuned = copy.deepcopy(policy).requires_grad_(False)
    linears = {block.name: block.linear for block in blocks(tuned)}
    parameters: list[nn.Parameter] = []
    for name in linears if layers is None else layers:
        if name not in linears:
            raise unknown_name("Linear layer", name, linears)
        parameters += linears[name].requires_grad_().parameters()
    with torch.no_grad():
        wanted = behaviour(observations)
    optimizer = torch.optim.Adam(parameters, learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, steps)
    random = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(observations), (steps, 128), generator=random):
        torch.autograd.backward(nn.functional.mse_loss(tuned(observations[rows]), wanted[rows]))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tuned.info = PolicyInfo(f"{policy.info.name}, fine-tuned", tier=policy.info.tier)
    return tuned.requires_grad_()
