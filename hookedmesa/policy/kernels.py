"""Float32 kernels for episodes: fast, and with the same result for a row in any batch.

Torch rounds a row differently as its batch grows or shrinks, and in a task such as walking the last
digit of one action decides whether the agent falls. With these, a seed is one episode in every
command. They have no gradients, and do not follow later changes to the weights.
"""

import platform
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hookedmesa.policy.attention import FUSED, Attending
from hookedmesa.policy.layers import PASS_THROUGH, has_torch_hooks, positions, runs_as
from hookedmesa.policy.trees import mapped
from hookedmesa.policy.wiring import Layer, Stage, as_layer

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
# The functions whose rounding depends on a row's place in its batch.
_PRODUCTS = "linear matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv2d conv3d"
_RECURRENT = "gru lstm rnn_tanh rnn_relu gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"
_ATTENTION = "scaled_dot_product_attention"
_ELEMENTWISE = """sigmoid special_expit elu selu celu silu gelu softplus mish logaddexp
    sinh cosh atanh arctanh atan2 arctan2 exp2 pow __pow__ __rpow__"""
_DEPEND_ON_BATCH = frozenset(f"{_PRODUCTS} {_RECURRENT} {_ATTENTION} {_ELEMENTWISE}".split())
# For each value that goes in or out. With fewer, a look-up that misses costs too much of a row.
FEWEST_WEIGHTS_TO_LOOK_UP, MOST_VALUES_KEPT = 2**17, 2**20


def _is_float32(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.float32


def _is_plain(module: nn.Module | None, *kinds: type[nn.Module]) -> bool:
    if module is None or type(module) not in kinds:
        return False
    return runs_as(module, type(module)) and not has_torch_hooks(module)


def _single(value: Tensor) -> Tensor:
    return value.to(torch.complex64) if value.is_complex() else value.float()


def _by_onednn(weight: Float[Tensor, "out in"], bias: Tensor | None, finish: str = "none") -> Layer:
    """The weights are laid out once, and the activation is applied as each tile is finished."""
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 256)
    product = torch.ops.mkldnn._linear_pointwise.default
    bias = None if bias is None else bias.detach().contiguous()
    return lambda x: cast(Tensor, product(x, laid_out, bias, finish, [], ""))


def _padded(layers: Sequence[Layer]) -> Layer:
    """oneDNN compiles and keeps a kernel, of nearly a megabyte, for each number of rows."""

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        rows = x.shape[0]
        if spare := -rows % max(4, 1 << rows.bit_length() >> 4):
            x = torch.constant_pad_nd(x, (0, 0, 0, spare))
        for layer in layers:
            x = layer(x)
        return x[:rows] if spare else x

    return run


def _remembering(network: Layer, known: dict[bytes, bytes]) -> Layer:
    """The arms of a seed meet the same observations until an intervention first parts them."""

    def as_bytes(x: Float[Tensor, "row value"]) -> list[bytes]:
        return list(x.contiguous().numpy(force=True).view(f"V{x[0].nbytes}")[:, 0].tolist())

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        if len(known) * x.shape[1] > MOST_VALUES_KEPT:
            known.clear()
        keys = as_bytes(x)
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            rows = x if len(new) == len(x) else x[torch.tensor([*new.values()])]
            known.update(zip(new, as_bytes(network(rows)), strict=True))
        found = bytearray().join(map(known.__getitem__, keys))
        return torch.frombuffer(found, dtype=x.dtype).view(len(x), -1)

    return run


def _tanh_from(sigmoid_of_double: Layer) -> Layer:
    """tanh(z) = 2·sigmoid(2z) - 1, and sigmoid takes a third of the time or less on a CPU."""
    minus_one = torch.tensor(-1.0)

    def run(x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        z = sigmoid_of_double(x)
        return torch.add(minus_one, z, alpha=2, out=z)

    return run


def _linear(layer: nn.Linear, activation: nn.Module | None) -> Layer:
    weight, bias = layer.weight, layer.bias
    if isinstance(activation, nn.Tanh):
        return _tanh_from(_by_onednn(2 * weight, None if bias is None else 2 * bias, "sigmoid"))
    product = _by_onednn(weight, bias)
    # oneDNN's own ReLU is no faster, and turns NaN into 0.
    return product if activation is None else lambda x: product(x).relu_()


class SameInAnyBatch(TorchFunctionMode):
    """For any module. Where oneDNN has no kernel, it computes in float64 and rounds once."""

    def __init__(self) -> None:
        super().__init__()
        self._products: dict[tuple[Tensor, Tensor | None], Layer] = {}
        self._doubles: dict[Tensor, Tensor] = {}

    def _double(self, value: Tensor) -> Tensor:
        if not value.is_floating_point():
            return value
        if not isinstance(value, nn.Parameter):
            return value.double()
        if value not in self._doubles:
            self._doubles[value] = value.detach().double()
        return self._doubles[value]

    def _onednn(self, name: str, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor | None:
        # A module may take a gradient within its own forward, as an energy-based policy does.
        if not _is_float32(x) or (x.requires_grad and torch.is_grad_enabled()):
            return None
        if name == "conv2d" and x.ndim == 4 and list(map(type, rest)) == [tuple] * 3 + [int]:
            stride, padding, dilation, groups = rest
            return torch.mkldnn_convolution(x, weight, bias, padding, stride, dilation, groups)
        if name == "linear" and all(isinstance(p, nn.Parameter | None) for p in (weight, bias)):
            if (weight, bias) not in self._products:
                if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
                    return None
                self._products[weight, bias] = _padded([_by_onednn(weight, bias)])
            rows = self._products[weight, bias](x.reshape(-1, x.shape[-1]))
            return rows.reshape(*x.shape[:-1], rows.shape[1])
        return None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if func in FUSED:
            # As it is where a head is read, so that reading one changes no episode.
            with self:
                return Attending(lambda _: {}).opened(func, types, args, kwargs, {})
        if name not in _DEPEND_ON_BATCH or "out" in kwargs or not any(map(_is_float32, args)):
            return func(*args, **kwargs)
        is_layer = _HAS_ONEDNN and name in ("linear", "conv2d") and len(args) > 2 and not kwargs
        if is_layer and (found := self._onednn(name, *args)) is not None:
            return found
        args_64, kwargs_64 = mapped(self._double, (tuple(args), kwargs))
        result = mapped(_single, func(*args_64, **kwargs_64))
        return args[0].copy_(result) if kwargs.get("inplace") else result

    def around(self, layer: Layer) -> Layer:
        def run(x: Tensor) -> Tensor:
            with self:
                return layer(x)

        return run


class Kernels:
    """A chain's stages, with each Linear layer packed once and joined to its activation.

    Attributes:
        mode: For all else.
    """

    def __init__(self, net: nn.Module, on_vectors: Collection[str]) -> None:
        self._net, self._on_vectors, self.mode = net, on_vectors, SameInAnyBatch()
        self._layers: dict[tuple[int, bool], Layer] = {}
        self._spans: dict[tuple[int, int, tuple[str, ...]], list[Stage]] = {}
        self._known: dict[bytes, bytes] = {}

    def stages(self, first: int, end: int, tapped: Collection[str]) -> list[Stage]:
        """Those from position `first` to just before `end`."""
        key = (first, end, tuple(tapped))
        if key not in self._spans:
            self._spans[key] = self._prepare(first, end, tapped)
        return self._spans[key]

    def _prepare(self, first: int, end: int, tapped: Collection[str]) -> list[Stage]:
        stages, chain, index = list[Stage](), positions(self._net), first
        # Products with no tap between them are padded once, and make one stage.
        products: list[Layer] = []
        usual = _HAS_ONEDNN and all(map(_is_float32, self._net.parameters()))
        while index < end:
            (site, module), layer = chain[index], None
            packs = usual and site in self._on_vectors
            if packs and isinstance(module, nn.Linear) and _is_plain(module, nn.Linear):
                following = chain[index + 1][1] if index + 1 < end else None
                fused = site not in tapped and _is_plain(following, nn.Tanh, nn.ReLU)
                if (index, fused) not in self._layers:
                    self._layers[index, fused] = _linear(module, following if fused else None)
                joins = bool(products) and stages[-1][0] not in tapped
                products = [*(products if joins else ()), self._layers[index, fused]]
                index += fused
                stages[len(stages) - joins :] = [(chain[index][0], _padded(products))]
                index += 1
                continue
            products = []
            if packs and index and _is_plain(module, nn.Tanh):
                # Digit for digit what the joined kernel gives.
                layer = _tanh_from(lambda z: (2 * z).to_mkldnn().sigmoid().to_dense())
            elif module is not None and not _is_plain(module, *PASS_THROUGH):
                layer = as_layer(module)
                if not _is_plain(module, nn.ReLU, nn.Flatten):
                    layer = self.mode.around(layer)
            stages.append((chain[index][0], layer))
            index += 1
        if products and len(stages) == 1 and (first, end) == (0, len(chain)):
            weights = [each for each in self._net.parameters() if each.ndim == 2]
            values = weights[0].shape[1] + weights[-1].shape[0]
            if sum(map(Tensor.numel, weights)) >= FEWEST_WEIGHTS_TO_LOOK_UP * values:
                return [(stages[0][0], _remembering(_padded(products), self._known))]
        return stages
