"""A policy's layers, prepared for sweeps that need no hooks."""

import math
from collections.abc import Callable

import torch
from einops import rearrange
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.structure import PASS_THROUGH, has_torch_hooks, may_work_in_place

Layer = Callable[[Tensor], Tensor]
FEWEST_SHARED_COLUMNS = 64


def _is_plain(module: nn.Module | None, *kinds: type[nn.Module]) -> bool:
    return module is not None and type(module) in kinds and not has_torch_hooks(module)


def _affine(weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"]) -> Layer:
    """x -> x·Wᵀ + b. On a CPU each thread gets its own share of the columns, which scales better
    on the few rows of a rollout than BLAS's own division of the work."""
    outputs, inputs = weight.shape
    shares = math.gcd(torch.get_num_threads(), outputs)
    if shares == 1 or not weight.is_cpu or min(inputs, outputs // shares) < FEWEST_SHARED_COLUMNS:
        transposed = weight.T.contiguous()
        return lambda x: torch.mm(x, transposed).add_(bias)
    blocks = rearrange(
        weight, "(share column) input -> share input column", share=shares
    ).contiguous()
    biases = bias.view(shares, -1)

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        parts = torch.bmm(x.expand(shares, -1, -1), blocks).transpose(0, 1)
        return torch.add(parts, biases, out=x.new_empty(parts.shape)).flatten(1)

    return run


def _linear(layer: nn.Linear, activation: nn.Module | None) -> Layer:
    """A Linear layer, with Tanh or ReLU applied in place."""
    weight = layer.weight.detach()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    if not isinstance(activation, nn.Tanh):
        affine = _affine(weight, bias)
        return affine if activation is None else lambda x: affine(x).relu_()
    doubled, minus_one = _affine(2 * weight, 2 * bias), weight.new_tensor(-1.0)

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        # tanh(z) = 2·sigmoid(2z) - 1, and sigmoid takes a third of the time on a CPU.
        z = doubled(x).sigmoid_()
        return torch.add(minus_one, z, alpha=2, out=z)

    return run


def _on_a_copy(module: nn.Module) -> Layer:
    return lambda x: module(x.clone())


class FastPolicy:
    """Runs the layers between any two hook points, on rows, and never changes its input."""

    def __init__(self, policy: HookedMesaPolicy) -> None:
        self.policy = policy
        self._stages = policy.stages()
        self._order = {name: index for index, (name, _) in enumerate(self._stages)}
        self._layers: dict[tuple[int, bool], Layer] = {}
        self._spans: dict[tuple[str, str], list[Layer]] = {}

    def act(
        self, obs: Shaped[Tensor, "row obs"], stop: str = "action"
    ) -> Shaped[Tensor, "row ..."]:
        """The action, or the value at `stop`, for raw observations."""
        return self.run(self.policy.encoder.as_rows(obs), "input.obs", stop)

    def run(
        self, x: Shaped[Tensor, "row ..."], start: str, stop: str = "action"
    ) -> Shaped[Tensor, "row ..."]:
        """The value at `stop`, given the value `x` at `start`."""
        if (start, stop) not in self._spans:
            self._spans[start, stop] = self._prepare(self._order[start] + 1, self._order[stop] + 1)
        for layer in self._spans[start, stop]:
            x = layer(x)
        return x

    def _prepare(self, first: int, end: int) -> list[Layer]:
        layers: list[Layer] = []
        index = first
        while index < end:
            module = self._stages[index][1]
            if isinstance(module, nn.Linear) and _is_plain(module, nn.Linear):
                following = self._stages[index + 1][1] if index + 1 < end else None
                fused = _is_plain(following, nn.Tanh, nn.ReLU)
                if (index, fused) not in self._layers:
                    self._layers[index, fused] = _linear(module, following if fused else None)
                layers.append(self._layers[index, fused])
                index += fused
            elif module is not None and not _is_plain(module, *PASS_THROUGH):
                layers.append(_on_a_copy(module) if may_work_in_place(module) else module)
            index += 1
        return layers
