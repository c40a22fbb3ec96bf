"""ONNX's layers by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from hookedmesa.formats.graphs import layout, modules
from hookedmesa.formats.graphs.arithmetic import clamp, pointwise
from hookedmesa.formats.graphs.aten_layers import rms_norm
from hookedmesa.formats.graphs.modules import Weight, activation
from hookedmesa.formats.graphs.nodes import Value, constant, unknown_operation
from hookedmesa.formats.graphs.recurrence import Cell, recurrent_layers
from hookedmesa.policy.layers import ACTIVATIONS

_PLAIN = ("Tanh", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish")
# Where each of torch's gates lies among ONNX's.
_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_GATE_FUNCTIONS = {"lstm": "Sigmoid Tanh Tanh", "gru": "Sigmoid Tanh", "rnn_tanh": "Tanh"}
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _selu(x: Value, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Value:
    if math.dist((alpha, gamma), (_SELU_ALPHA, _SELU_GAMMA)) < 1e-6:
        return activation(nn.SELU, x)
    return pointwise("mul", activation(nn.ELU, x, alpha), gamma)


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.dist((alpha, beta), (1 / 6, 0.5)) < 1e-7:
        return activation(nn.Hardsigmoid, x)
    return clamp(pointwise("add", pointwise("mul", x, alpha), beta), 0.0, 1.0)


def _gemm(
    a: Value, b: Value, c: Weight = None, alpha: float = 1.0, beta: float = 1.0, **flips: int
) -> Value:
    if flips.keys() - {"transA", "transB", "broadcast"}:
        raise unknown_operation(f"Gemm with {', '.join(flips)}")
    x = layout.transpose(a) if flips.get("transA") else a
    weight = pointwise("mul", b if flips.get("transB") else layout.transpose(b), alpha)
    return modules.linear(x, weight, c and pointwise("mul", c, beta))


def _padded(
    x: Value, kernel: Sequence[int], settings: dict[str, Any], filler: float | None
) -> tuple[Value, Any, Any, Any]:
    """The input, stride, padding and dilation. Uneven padding is added to the input."""
    axes, mode = len(kernel), settings.pop("auto_pad", "NOTSET")
    strides, gaps = settings.pop("strides", [1] * axes), settings.pop("dilations", [1] * axes)
    pads = settings.pop("pads", [0] * 2 * axes)
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        totals = [
            max((-(-n // step) - 1) * step + (width - 1) * gap + 1 - n, 0)
            for n, step, width, gap in zip(x.shape[2:], strides, kernel, gaps, strict=True)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        pads = less + more if mode == "SAME_UPPER" else more + less
    if settings or mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise unknown_operation(f"the setting {', '.join(settings) or mode}")
    if pads[:axes] == pads[axes:]:
        return x, strides, pads[:axes], gaps
    if filler is None:
        raise unknown_operation("AveragePool with uneven padding")
    widths = [pads[axis + side] for axis in range(axes)[::-1] for side in (0, axes)]
    return layout.pad(x, widths, "constant", filler), strides, 0, gaps


def _conv(
    x: Value, weight: Value, bias: Weight = None, group: int = 1, kernel_shape: Any = 0, **more: Any
) -> Value:
    x, strides, padding, gaps = _padded(x, weight.shape[2:], more, 0.0)
    return modules.convolution(x, weight, bias, strides, padding, gaps, group)


def _pool(
    kind: str,
    x: Value,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
    **more: Any,
) -> Value:
    filler = -math.inf if kind == "Max" else 0.0 if count_include_pad else None
    x, strides, padding, gaps = _padded(x, kernel_shape, more, filler)
    if kind == "Avg" and set(gaps) != {1}:
        raise unknown_operation("AveragePool with dilations")
    own = {"dilation": gaps} if kind == "Max" else {"count_include_pad": bool(count_include_pad)}
    axes, ceil = len(kernel_shape), bool(ceil_mode)
    return modules.pool(kind, axes, x, kernel_shape, strides, padding, ceil_mode=ceil, **own)


def _batch_norm(
    *given: Any,
    epsilon: float = 1e-5,
    momentum: float = 0,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    if training_mode or not spatial:
        raise unknown_operation("BatchNormalization in training mode")
    x, weight, bias, mean, var = given
    return modules.batch_norm(x, weight, bias, mean, var, epsilon)


def _layer_norm(
    x: Value, weight: Value, bias: Weight = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Value:
    return modules.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


def _cell(kind: str, weights: Sequence[Value], name: str) -> Cell:
    count = len(_GATES[kind])
    blocks = [weight.tensor.unflatten(0, (count, -1))[list(_GATES[kind])] for weight in weights]
    return Cell(kind, [constant(block.flatten(0, 1), name) for block in blocks])


def _recurrent(
    kind: str,
    *given: Any,
    hidden_size: int = 0,
    direction: str = "forward",
    activations: Sequence[bytes] = (),
    **settings: int,
) -> list[Value]:
    padded: list[Any] = [*given, *[None] * (8 - len(given))]
    x, inputs, hidden, biases, lengths, h, c, peepholes = padded
    directions, functions = inputs.shape[0], b" ".join(activations).decode()
    if kind == "rnn_tanh" and set(functions.split()) == {"Relu"}:
        kind, functions = "rnn_relu", ""
    unusual = {
        "peepholes": peepholes is not None and peepholes.tensor.any(),
        "sequence lengths": lengths is not None and (lengths.tensor != x.shape[0]).any(),
        f"direction {direction}": direction != {1: "forward", 2: "bidirectional"}[directions],
        functions: functions and functions != " ".join([_GATE_FUNCTIONS[kind]] * directions),
        "linear_before_reset=0": kind == "gru" and not settings.pop("linear_before_reset", 0),
        **settings,
    }
    if found := [name for name, is_used in unusual.items() if is_used]:
        raise unknown_operation(f"a recurrent layer with {found[0]}")
    cells = []
    for index in range(directions):
        weights = [layout.select(weight, 0, index) for weight in (inputs, hidden)]
        if biases is not None:
            weights += layout.split(layout.select(biases, 0, index), inputs.shape[1])
        cells.append(_cell(kind, weights, inputs.node.name))
    output, *ends = recurrent_layers(cells, x, [h, c] if kind == "lstm" else [h], directions)
    return [Value(output.node, (x.shape[0], directions, 1, cells[0].width)), *ends]


LAYERS: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, ACTIVATIONS[name.lower()]) for name in _PLAIN},
    "Elu": lambda x, alpha=1.0: activation(nn.ELU, x, alpha),
    "Celu": lambda x, alpha=1.0: activation(nn.CELU, x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: activation(nn.LeakyReLU, x, alpha),
    "Gelu": lambda x, approximate="none": activation(nn.GELU, x, approximate),
    "Swish": lambda x, alpha=1.0: pointwise(
        "mul", x, activation(nn.Sigmoid, pointwise("mul", x, alpha))
    ),
    "Selu": _selu,
    "HardSigmoid": _hard_sigmoid,
    "PRelu": modules.prelu,
    "Gemm": _gemm,
    "MatMul": modules.matmul,
    "Conv": _conv,
    "MaxPool": partial(_pool, "Max"),
    "AveragePool": partial(_pool, "Avg"),
    "GlobalMaxPool": lambda x: modules.adaptive_pool("Max", x.rank - 2, x, 1),
    "GlobalAveragePool": lambda x: modules.adaptive_pool("Avg", x.rank - 2, x, 1),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda x, weight, axis=-1, epsilon=1e-5, stash_type=1: rms_norm(
        x, x.shape[axis:], weight, epsilon
    ),
    "InstanceNormalization": lambda x, weight, bias, epsilon=1e-5: modules.group_norm(
        x, x.shape[1], weight, bias, epsilon
    ),
    "GroupNormalization": lambda x, weight, bias, num_groups, epsilon=1e-5, stash_type=1: (
        modules.group_norm(x, num_groups, weight, bias, epsilon)
    ),
    "LSTM": partial(_recurrent, "lstm"),
    "GRU": partial(_recurrent, "gru"),
    "RNN": partial(_recurrent, "rnn_tanh"),
}
