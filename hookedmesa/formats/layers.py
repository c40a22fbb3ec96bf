"""Rebuilding layers from the tensors of a state dict."""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError

State = Mapping[str, Any]
Activation = type[nn.Module]
Layer = TypeVar("Layer", bound=nn.Module)
_NUMBERED = r"\d{1,4}\.(weight|bias|running_mean|running_var|num_batches_tracked)"


class UnknownLayoutError(InputError):
    """The tensors do not show how they are put together. Their own class would."""


def under(state: State, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """As `under`, but it removes those keys, so that what nobody took is left over."""
    return {
        key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)
    }


def _parameter(values: Float[Tensor, "*shape"]) -> nn.Parameter:
    return nn.Parameter(values.detach().to("cpu", torch.float32).contiguous().clone())


def linear(weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None) -> nn.Linear:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise InputError(f"a layer's weight of shape {tuple(weight.shape)} does not fit its bias.")
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = _parameter(weight)
    if bias is not None:
        layer.bias = _parameter(bias)
    return layer


def layer_norm(
    width: int,
    weight: Float[Tensor, " unit"] | None,
    bias: Float[Tensor, " unit"] | None,
    eps: float,
) -> nn.LayerNorm:
    layer = nn.LayerNorm(width, eps)
    if weight is not None:
        layer.weight = _parameter(weight.reshape(width))
    if bias is not None:
        layer.bias = _parameter(bias.reshape(width))
    return layer


def named_linear(state: State, name: str) -> nn.Linear:
    return linear(state[f"{name}.weight"], state.get(f"{name}.bias"))


def take_linear(state: dict[str, Any], name: str) -> nn.Linear:
    return linear(state.pop(f"{name}.weight"), state.pop(f"{name}.bias", None))


def take_convolution(
    state: dict[str, Any], name: str, stride: int = 1, padding: int = 0
) -> nn.Conv2d:
    weight = state[f"{name}.weight"]
    outputs, inputs, *kernel = weight.shape
    layer = nn.Conv2d(inputs, outputs, tuple(kernel), stride, padding, device="meta")
    return filled(layer, take(state, f"{name}."))


def filled(layer: Layer, state: State) -> Layer:
    """A layer that was built on the meta device, with all of `state` and nothing else."""
    tensors = {key: _parameter(t).data if t.is_floating_point() else t for key, t in state.items()}
    try:
        layer.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[5:])[:160]
        raise UnknownLayoutError(f"its {type(layer).__name__} is unusual ({cause})") from error
    return layer


def batch_norm(state: State) -> nn.BatchNorm1d:
    return filled(nn.BatchNorm1d(len(state["running_mean"]), device="meta"), state)


def recurrent_layer(state: State) -> nn.LSTM | nn.GRU | None:
    """From keys like `weight_ih_l0`. None if there are no keys."""
    if not state:
        return None
    rows, width = state["weight_hh_l0"].shape
    if rows not in (3 * width, 4 * width):
        raise UnknownLayoutError("its recurrent layer is neither an LSTM nor a GRU.")
    kind = nn.LSTM if rows == 4 * width else nn.GRU
    depth = sum(key.startswith("weight_hh_l") for key in state)
    inputs, bias = state["weight_ih_l0"].shape[1], "bias_hh_l0" in state
    layer: nn.LSTM | nn.GRU = kind(inputs, width, depth, bias, device="meta")
    return filled(layer, state)


def _numbered_layer(state: State, activation: Activation) -> nn.Module:
    weight, bias = state["weight"], state.get("bias")
    if "running_mean" in state:
        return batch_norm(state)
    if weight.ndim == 2:
        return linear(weight, bias)
    if weight.ndim == 1 and bias is not None:
        return layer_norm(len(weight), weight, bias, 1e-5)
    if weight.ndim == 1 and activation is nn.PReLU:
        return filled(nn.PReLU(len(weight), device="meta"), state)
    kind = "a convolution, whose stride is not saved" if weight.ndim > 2 else "an unknown layer"
    raise UnknownLayoutError(f"a weight of shape {tuple(weight.shape)} belongs to {kind}.")


def numbered_layers(state: State, activation: Activation) -> list[nn.Module]:
    """A Sequential's modules from keys like `0.weight`, with `activation` in each empty position.

    Any other pattern of keys would need a guess, and is refused.
    """
    positions: dict[int, dict[str, Any]] = {}
    for key, tensor in state.items():
        if not re.fullmatch(_NUMBERED, key):
            raise UnknownLayoutError(f"the tensor {key!r} belongs to no layer of a Sequential.")
        number, _, name = key.partition(".")
        positions.setdefault(int(number), {})[name] = tensor
    modules: list[nn.Module] = []
    activations_since_linear = 0
    for index in sorted(positions):
        empty, layer = index - len(modules), _numbered_layer(positions[index], activation)
        activations_since_linear += empty + isinstance(layer, nn.PReLU)
        if activations_since_linear > (1 if modules else 0):
            raise UnknownLayoutError(
                f"the modules before position {index} have no weights, so the file does not say "
                "what they are."
            )
        modules += [*(activation() for _ in range(empty)), layer]
        if isinstance(layer, nn.Linear):
            activations_since_linear = 0
    return modules


def activated(modules: list[nn.Module], activation: Activation) -> list[nn.Module]:
    """With the activation that follows the last Linear layer, which no later key reveals."""
    since_linear = takewhile(lambda module: not isinstance(module, nn.Linear), reversed(modules))
    if not modules or any(isinstance(module, activation) for module in since_linear):
        return modules
    return [*modules, activation()]


def hidden_layers(state: State, activation: Activation) -> list[nn.Module]:
    """A Sequential in which every Linear layer has an activation, the last too."""
    return activated(numbered_layers(state, activation), activation)


def linear_layers(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    return [module for module in modules if isinstance(module, nn.Linear)]


def halves(layer: nn.Module) -> tuple[nn.Linear, nn.Linear]:
    """A Linear layer that gives means and then deviations, as one layer for each."""
    if not isinstance(layer, nn.Linear) or layer.out_features % 2:
        raise InputError("its last layer does not split into a mean and a deviation.")
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    first, second = map(linear, layer.weight.chunk(2), biases)
    return first, second
