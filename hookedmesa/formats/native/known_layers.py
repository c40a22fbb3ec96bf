"""Torch's own layers, which are stored as a name and the arguments that rebuild them."""

import inspect

from torch import nn

from hookedmesa.formats.native.values import Json, decoded, encoded
from hookedmesa.policy import layers

_RNN_ARGUMENTS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")
_RNNS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.RNN: (*_RNN_ARGUMENTS, "nonlinearity"),
    nn.GRU: _RNN_ARGUMENTS,
    nn.LSTM: (*_RNN_ARGUMENTS, "proj_size"),
}
_KINDS: tuple[type[nn.Module], ...] = (
    *(nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax),
    *(*_RNNS, nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.ZeroPad2d),
    *layers.CONVOLUTIONS,
    *layers.ACTIVATIONS.values(),
    *layers.NOT_ACTIVATIONS,
)
KNOWN = {kind.__name__: kind for kind in _KINDS}
MOST_RNN_LAYERS = 64


def is_known(module: nn.Module) -> bool:
    return KNOWN.get(type(module).__name__) is type(module) and "forward" not in vars(module)


def _argument_names(kind: type[nn.Module]) -> list[str]:
    names = _RNNS.get(kind) or inspect.signature(kind).parameters
    return [n for n in names if n[0] != "_" and n not in ("args", "kwargs", "device", "dtype")]


def arguments_of(module: nn.Module) -> Json:
    options = {n: getattr(module, n) for n in _argument_names(type(module)) if hasattr(module, n)}
    if "bias" in options and not isinstance(options["bias"], bool):
        options["bias"] = options["bias"] is not None
    if isinstance(module, nn.MultiheadAttention):
        options |= {
            "bias": module.in_proj_bias is not None,
            "add_bias_kv": module.bias_k is not None,
        }
    return {name: encoded(value, lambda tensor: tensor.tolist()) for name, value in options.items()}


def rebuilt(name: str, stored: Json) -> nn.Module:
    kind = KNOWN[name]
    options = {key: decoded(stored[key], {}) for key in _argument_names(kind) if key in stored}
    if options.get("num_layers", 0) > MOST_RNN_LAYERS:
        raise ValueError(f"it declares over {MOST_RNN_LAYERS} recurrent layers")
    return kind(**options)
