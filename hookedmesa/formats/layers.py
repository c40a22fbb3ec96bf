"""Rebuilding an MLP from the tensors of a state dict."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.archives import check_size

State = Mapping[str, Any]


def under(state: State, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def refuse_non_mlp(state: State) -> None:
    """Look at the whole file, since a recurrent or convolutional actor has an MLP inside it."""
    for key, tensor in state.items():
        if re.search(r"weight_(ih|hh)", key):
            kinds = {4: "LSTM", 3: "GRU"}
            hidden = state.get(key.replace("weight_ih", "weight_hh"), tensor)
            kind = kinds.get(hidden.shape[0] // hidden.shape[1], "RNN")
            raise InputError(
                f"it is recurrent ({kind}, at {key}); only MLP policies are supported."
            )
        if key.endswith("weight") and isinstance(tensor, Tensor) and tensor.ndim > 2:
            raise InputError(
                f"it is convolutional (CNN, at {key}); only MLP policies are supported."
            )
    check_size([tensor for tensor in state.values() if isinstance(tensor, Tensor)])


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


def numbered_layers(state: State, activation: type[nn.Module]) -> list[nn.Module]:
    """A Sequential's modules from keys like `0.weight`, with `activation` in each empty position.

    Any other pattern of keys would need a guess, and is refused.
    """
    for key in state:
        if not re.fullmatch(r"\d{1,4}\.(weight|bias)", key):
            raise InputError(
                f"the tensor {key!r} belongs to no Linear or LayerNorm of a Sequential."
            )
    modules: list[nn.Module] = []
    activations_since_linear = 0
    for index in sorted({int(key.partition(".")[0]) for key in state}):
        empty = index - len(modules)
        activations_since_linear += empty
        if activations_since_linear > (1 if modules else 0):
            raise InputError(
                f"the modules before position {index} have no weights, so the file does not say "
                "what they are. Build the nn.Sequential in Python and wrap it in HookedMesaPolicy."
            )
        modules += [activation() for _ in range(empty)]
        weight, bias = state[f"{index}.weight"], state.get(f"{index}.bias")
        if weight.ndim == 1 and bias is not None:
            modules.append(layer_norm(len(weight), weight, bias, 1e-5))
        else:
            modules.append(linear(weight, bias))
            activations_since_linear = 0
    return modules
