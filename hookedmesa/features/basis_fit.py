"""Fitting an orthonormal basis by gradient."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.features.basis import Basis

STEPS = 200
# Over the square root of the width, which is the scale of a direction's entries.
LEARNING_RATE = 0.5


@torch.enable_grad()
def learn_basis(loss: Callable[[Float[Tensor, "unit rank"]], Tensor], start: Basis) -> Basis:
    """The basis near `start` at which `loss`, which may draw a batch each time, is least."""
    if start.rank in (0, start.width):
        return start
    free = start.directions.clone().requires_grad_()
    # The loss may be tiny in its own units, and Adam's steps should not shrink with it.
    optimizer = torch.optim.Adam([free], LEARNING_RATE / start.width**0.5, eps=1e-20)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, STEPS)
    for _ in range(STEPS):
        value = loss(torch.linalg.qr(free).Q)
        if not value.requires_grad:
            return start
        [free.grad] = torch.autograd.grad(value, [free], materialize_grads=True)
        optimizer.step()
        schedule.step()
    return Basis.spanning(free.detach())
