"""Fitting an orthonormal basis by gradient."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.directions.basis import Basis

STEPS = 200
# Over the square root of the width, which is the scale of a direction's entries.
LEARNING_RATE = 0.2
# Of the directions, on the batch that a step's number picks.
Loss = Callable[[Tensor, int], Tensor]


class _Descent:
    def __init__(self, loss: Loss, start: Basis) -> None:
        self.loss, self.losses = loss, list[float]()
        self.free: Float[Tensor, "unit rank"] = start.directions.clone().requires_grad_()
        # The loss may be tiny in its own units, and Adam's steps should not shrink with it.
        self.optimizer = torch.optim.Adam([self.free], LEARNING_RATE / start.width**0.5, eps=1e-20)
        self.schedule = torch.optim.lr_scheduler.LinearLR(self.optimizer, 1.0, 0.02, STEPS)

    def until(self, end: int) -> float:
        """The summed loss over the later half of all its steps."""
        for step in range(len(self.losses), end):
            value = self.loss(torch.linalg.qr(self.free).Q, step)
            [self.free.grad] = torch.autograd.grad(value, [self.free], materialize_grads=True)
            self.optimizer.step()
            self.schedule.step()
            self.losses.append(value.item())
        return sum(self.losses[end // 2 :])


@torch.enable_grad()
def learn_basis(loss: Loss, starts: Sequence[Basis]) -> Basis:
    """Every start takes a quarter of the steps, and the best one goes on."""
    if starts[0].rank in (0, starts[0].width):
        return starts[0]
    best = min((_Descent(loss, start) for start in starts), key=lambda d: d.until(STEPS // 4))
    best.until(STEPS)
    return Basis.spanning(best.free.detach())
