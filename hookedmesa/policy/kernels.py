"""Faster forms of a chain's Linear layers, for sweeps, in which the weights do not change."""

import platform
from collections.abc import Collection
from typing import cast

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.policy.layers import PASS_THROUGH, has_torch_hooks, positions
from hookedmesa.policy.wiring import Layer, Stage, as_layer

# Below this, a call of oneDNN costs more than it saves.
FEWEST_PACKED_WEIGHTS = 2**15
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
_IN_PLACE: dict[str, Layer] = {"none": lambda x: x, "relu": torch.relu_, "sigmoid": torch.sigmoid_}


def _is_plain(module: nn.Module | None, *kinds: type[nn.Module]) -> bool:
    return module is not None and type(module) in kinds and not has_torch_hooks(module)


def _by_blas(weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"], finish: str) -> Layer:
    transposed = weight.T.contiguous()
    in_place = _IN_PLACE[finish]
    return lambda x: in_place(torch.mm(x, transposed).add_(bias))


def _by_onednn(weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"], finish: str) -> Layer:
    """The weights are laid out once, and the activation is applied as each tile is finished."""
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    product, bias = torch.ops.mkldnn._linear_pointwise.default, bias.contiguous()

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        # oneDNN compiles and keeps a kernel, of nearly a megabyte, for each number of rows.
        rows = len(x)
        if spare := -rows % max(4, 1 << rows.bit_length() >> 4):
            x = nn.functional.pad(x, (0, 0, 0, spare))
        return cast(Tensor, product(x, laid_out, bias, finish, [], ""))[:rows]

    return run


def _in_float64(
    weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"], activation: nn.Module | None
) -> Layer:
    """Rounded once, at the end, so that a row's result does not depend on the rest of its batch."""
    transposed, bias = weight.T.double().contiguous(), bias.double()
    finish = torch.as_tensor if activation is None else activation.forward
    return lambda x: finish(torch.addmm(bias, x.double(), transposed).float())


def _linear(layer: nn.Linear, activation: nn.Module | None, steady: bool) -> Layer:
    """A Linear layer, with Tanh or ReLU applied in place."""
    weight = layer.weight.detach()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    is_wide = weight.numel() >= FEWEST_PACKED_WEIGHTS
    is_usual = weight.is_cpu and weight.dtype == torch.float32
    if is_usual and steady and not is_wide:
        return _in_float64(weight, bias, activation)
    kernel = _by_onednn if is_usual and is_wide and _HAS_ONEDNN else _by_blas
    if not isinstance(activation, nn.Tanh):
        return kernel(weight, bias, "none" if activation is None else "relu")
    # tanh(z) = 2·sigmoid(2z) - 1, and sigmoid takes a third of the time or less on a CPU.
    sigmoid, minus_one = kernel(2 * weight, 2 * bias, "sigmoid"), weight.new_tensor(-1.0)

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        z = sigmoid(x)
        return torch.add(minus_one, z, alpha=2, out=z)

    return run


class Kernels:
    """A chain's stages, with each Linear layer packed once and joined to its activation."""

    def __init__(self, net: nn.Module, on_vectors: Collection[str], steady: bool) -> None:
        self._positions, self._on_vectors = positions(net), on_vectors
        self.steady = steady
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
                    self._layers[index, fused] = _linear(
                        module, following if fused else None, self.steady
                    )
                layer = self._layers[index, fused]
                index += fused
            elif module is not None and not _is_plain(module, *PASS_THROUGH):
                layer = as_layer(module)
            stages.append((self._positions[index][0], layer))
            index += 1
        return stages
