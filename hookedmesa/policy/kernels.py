"""Faster forms of a chain's Linear layers, for sweeps, in which the weights do not change."""

import math
from collections.abc import Collection

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.policy.layers import PASS_THROUGH, has_torch_hooks, positions
from hookedmesa.policy.wiring import Layer, Stage, as_layer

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


class Kernels:
    """A chain's stages, with each Linear layer packed once and joined to its activation."""

    def __init__(self, net: nn.Module, on_vectors: Collection[str]) -> None:
        self._positions, self._on_vectors = positions(net), on_vectors
        self._layers: dict[tuple[int, bool], Layer] = {}
        self._spans: dict[tuple[int, int, tuple[str, ...]], list[Stage]] = {}

    def stages(self, first: int, end: int, tapped: Collection[str]) -> list[Stage]:
        """Those from position `first` to just before `end`."""
        key = (first, end, tuple(tapped))
        if key not in self._spans:
            self._spans[key] = self._prepare(first, end, tapped)
        return self._spans[key]

    def _prepare(self, index: int, end: int, tapped: Collection[str]) -> list[Stage]:
        stages: list[Stage] = []
        while index < end:
            site, module = self._positions[index]
            layer = None
            if _is_plain(module, nn.Linear) and site in self._on_vectors:
                assert isinstance(module, nn.Linear)
                following = self._positions[index + 1][1] if index + 1 < end else None
                fused = site not in tapped and _is_plain(following, nn.Tanh, nn.ReLU)
                if (index, fused) not in self._layers:
                    self._layers[index, fused] = _linear(module, following if fused else None)
                layer = self._layers[index, fused]
                index += fused
            elif module is not None and not _is_plain(module, *PASS_THROUGH):
                layer = as_layer(module)
            stages.append((self._positions[index][0], layer))
            index += 1
        return stages
