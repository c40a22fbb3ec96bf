"""Fitting by gradient. Torch's optimiser classes import its compiler, which takes over a second."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adam import adam


def falling(first: float, last_part: float, steps: int) -> Callable[[int], float]:
    """A learning rate that goes in a straight line from `first` to a part of it."""
    return lambda step: first * (1 - (1 - last_part) * step / steps)


@dataclass
class Descent:
    """AdamW. `rate` is given the number of steps so far."""

    weights: Iterable[Tensor]
    rate: Callable[[int], float]
    decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    fused: bool = True

    def __post_init__(self) -> None:
        self._steps, self._states = 0, dict[Tensor, list[Tensor]]()
        for weight in (each for each in self.weights if each.requires_grad):
            count = torch.zeros((), dtype=torch.float32, device=weight.device)
            self._states[weight] = [torch.zeros_like(weight), torch.zeros_like(weight), count]

    def step(self, *losses: Float[Tensor, ""]) -> None:
        """Down their sum. A weight that they do not depend on is left as it is."""
        torch.autograd.backward(losses, inputs=[*self._states])
        found = [(w, w.grad, *state) for w, state in self._states.items() if w.grad is not None]
        weights, slopes, means, squares, counts = ([own[n] for own in found] for n in range(5))
        with torch.no_grad():
            adam(
                *(weights, slopes, means, squares, [], counts),
                fused=self.fused,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=self.betas[0],
                beta2=self.betas[1],
                lr=self.rate(self._steps),
                weight_decay=self.decay,
                eps=self.eps,
                maximize=False,
            )
        for weight in weights:
            weight.grad = None
        self._steps += 1
