"""ONNX's operators by name. Each takes a node's inputs, and its attributes as keywords.

An attribute that an operator does not name here stops the load. Many settings were attributes in
older versions and are inputs now, so those may come either way.
"""

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from hookedmesa.formats.graphs import layers, ops
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.layers import Cell, Weight, activation, recurrent_layers
from hookedmesa.formats.graphs.nodes import Value, constant, filled, unknown_operation
from hookedmesa.formats.graphs.ops import add, along, cast, clamp, div, mul, pointwise, reduce, sub
from hookedmesa.policy.layers import ACTIVATIONS

_PLAIN = ("Tanh", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish")
# Where each of torch's gates lies among ONNX's.
_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_GATE_FUNCTIONS = {"lstm": "Sigmoid Tanh Tanh", "gru": "Sigmoid Tanh", "rnn_tanh": "Tanh"}
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def _selu(x: Value, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Value:
    if math.dist((alpha, gamma), (_SELU_ALPHA, _SELU_GAMMA)) < 1e-6:
        return activation(nn.SELU, x)
    return mul(activation(nn.ELU, x, alpha), gamma)


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.dist((alpha, beta), (1 / 6, 0.5)) < 1e-7:
        return activation(nn.Hardsigmoid, x)
    return clamp(add(mul(x, alpha), beta), 0.0, 1.0)


def _gemm(
    a: Value, b: Value, c: Weight = None, alpha: float = 1.0, beta: float = 1.0, **flips: int
) -> Value:
    if flips.keys() - {"transA", "transB", "broadcast"}:
        raise unknown_operation(f"Gemm with {', '.join(flips)}")
    x = ops.transpose(a) if flips.get("transA") else a
    weight = mul(b if flips.get("transB") else ops.transpose(b), alpha)
    return layers.linear(x, weight, c and mul(c, beta))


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
    return ops.pad(x, widths, "constant", filler), strides, 0, gaps


def _conv(
    x: Value, weight: Value, bias: Weight = None, group: int = 1, kernel_shape: Any = 0, **more: Any
) -> Value:
    x, strides, padding, gaps = _padded(x, weight.shape[2:], more, 0.0)
    return layers.convolution(x, weight, bias, strides, padding, gaps, group)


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
    return layers.pool(kind, axes, x, kernel_shape, strides, padding, ceil_mode=ceil, **own)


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
    return layers.batch_norm(x, weight, bias, mean, var, epsilon)


def _layer_norm(
    x: Value, weight: Value, bias: Weight = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Value:
    return layers.layer_norm(x, x.shape[axis:], weight, bias, epsilon)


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
        weights = [ops.select(weight, 0, index) for weight in (inputs, hidden)]
        if biases is not None:
            weights += ops.split(ops.select(biases, 0, index), inputs.shape[1])
        cells.append(_cell(kind, weights, inputs.node.name))
    output, *ends = recurrent_layers(cells, x, [h, c] if kind == "lstm" else [h], directions)
    return [Value(output.node, (x.shape[0], directions, 1, cells[0].width)), *ends]


_LAYERS: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, ACTIVATIONS[name.lower()]) for name in _PLAIN},
    "Elu": lambda x, alpha=1.0: activation(nn.ELU, x, alpha),
    "Celu": lambda x, alpha=1.0: activation(nn.CELU, x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: activation(nn.LeakyReLU, x, alpha),
    "Gelu": lambda x, approximate="none": activation(nn.GELU, x, approximate),
    "Swish": lambda x, alpha=1.0: pointwise("mul", x, activation(nn.Sigmoid, mul(x, alpha))),
    "Selu": _selu,
    "HardSigmoid": _hard_sigmoid,
    "PRelu": layers.prelu,
    "Gemm": _gemm,
    "MatMul": layers.matmul,
    "Conv": _conv,
    "MaxPool": partial(_pool, "Max"),
    "AveragePool": partial(_pool, "Avg"),
    "GlobalMaxPool": lambda x: layers.adaptive_pool("Max", x.rank - 2, x, 1),
    "GlobalAveragePool": lambda x: layers.adaptive_pool("Avg", x.rank - 2, x, 1),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": lambda x, weight, axis=-1, epsilon=1e-5, stash_type=1: layers.rms_norm(
        x, x.shape[axis:], weight, epsilon
    ),
    "InstanceNormalization": lambda x, weight, bias, epsilon=1e-5: layers.group_norm(
        x, x.shape[1], weight, bias, epsilon
    ),
    "GroupNormalization": lambda x, weight, bias, num_groups, epsilon=1e-5, stash_type=1: (
        layers.group_norm(x, num_groups, weight, bias, epsilon)
    ),
    "LSTM": partial(_recurrent, "lstm"),
    "GRU": partial(_recurrent, "gru"),
    "RNN": partial(_recurrent, "rnn_tanh"),
}


DTYPES = {
    **{1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32},
    **{7: torch.int64, 9: torch.bool, 10: torch.float16, 11: torch.float64},
}
_SAME_NAME = (
    *("Add", "Sub", "Mul", "Neg", "Abs", "Exp", "Log", "Sqrt", "Reciprocal", "Erf", "Sign"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"),
    *("Floor", "Ceil", "Round", "IsNaN", "IsInf", "Where"),
)
_POINTWISE = {
    **{name: name.lower() for name in _SAME_NAME},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{"Equal": "eq", "Less": "lt", "Greater": "gt", "LessOrEqual": "le", "GreaterOrEqual": "ge"},
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(reduce, name.lower()) for name in ("Sum", "Mean", "Prod", "LogSumExp")},
    **{name: partial(reduce, f"a{name.lower()}") for name in ("Max", "Min")},
    "L1": lambda x, *rest: ops.norm(x, 1, *rest),
    "L2": lambda x, *rest: ops.norm(x, 2, *rest),
    "SumSquare": lambda x, *rest: reduce("sum", mul(x, x), *rest),
}


def _listed(setting: Any) -> Any:
    if not isinstance(setting, Value):
        return setting
    spend(steps=setting.node.size)
    return setting.tensor.flatten().tolist()


def _constant(**settings: Any) -> Value:
    [value] = settings.values()
    return constant(torch.tensor(value) if isinstance(value, list) else value)


def _div(a: Value, b: Value) -> Value:
    if a.dtype.is_floating_point:
        return div(a, b)
    return pointwise("floor_divide", sub(a, pointwise("fmod", a, b)), b)


def _reduce(
    how: Callable[..., Value],
    x: Value,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if noop_with_empty_axes and not _listed(axes):
        return how(ops.unsqueeze(x, 0), [0], False)
    return how(x, _listed(axes), bool(keepdims))


def _arg(op: str, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if select_last_index:
        raise unknown_operation("ArgMax with select_last_index")
    return reduce(op, x, axis, bool(keepdims))


def _flatten(x: Value, axis: int = 1) -> Value:
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _softmax(op: str, x: Value, flattens: bool, axis: int | None = None) -> Value:
    if flattens:
        return Value(along(op, _flatten(x, 1 if axis is None else axis), 1).node, x.shape)
    return along(op, x, -1 if axis is None else axis)


def _reshape(x: Value, shape: Any, allowzero: int = 0) -> Value:
    lengths = enumerate(_listed(shape))
    return ops.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in lengths])


def _unsqueeze(x: Value, axes: Any) -> Value:
    added = _listed(axes)
    places = sorted(range(x.rank + len(added))[axis] for axis in added)
    return functools.reduce(ops.unsqueeze, places, x)


def _slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    count = len(_listed(starts))
    columns = (_listed(axes) or range(count), _listed(starts), _listed(ends))
    for axis, start, end, step in zip(*columns, _listed(steps) or [1] * count, strict=True):
        x = ops.sliced(x, axis, start, end, step)
    return x


def _split(x: Value, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Value]:
    return ops.split(x, _listed(split) or -(-x.shape[axis] // num_outputs), axis)


def _gather(x: Value, index: Value, axis: int = 0) -> Value:
    return layers.embedding(x, index) if axis == 0 else ops.take(x, axis, index)


def _gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    if batch_dims:
        raise unknown_operation("GatherND with batch_dims")
    return ops.rearranged(x, lambda at: at[indices.tensor.unbind(-1)])


def _scatter_nd(x: Value, indices: Value, new: Value, reduction: str = "none") -> Value:
    if reduction != "none":
        raise unknown_operation("ScatterND with a reduction")
    return ops.overwritten(x, _gather_nd(ops.positions(x.shape), indices).tensor, new)


def _scatter(x: Value, index: Value, new: Value, axis: int = 0, reduction: str = "none") -> Value:
    if reduction != "none":
        raise unknown_operation("ScatterElements with a reduction")
    index = ops.from_the_start(index, x.shape[axis])
    return ops.overwritten(x, ops.gather(ops.positions(x.shape), axis, index).tensor, new)


def _pad(x: Value, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Value:
    given, chosen = _listed(pads), [x.axis(axis) for axis in _listed(axes) or range(x.rank)]
    pairs = dict(zip(chosen, zip(given, given[len(chosen) :], strict=False), strict=True))
    widths = [width for axis in range(x.rank)[::-1] for width in pairs.get(axis, (0, 0))]
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    number = value.tensor.item() if isinstance(value, Value) else value
    return ops.pad(x, widths if any(widths[-4:]) else widths[:-4], modes[mode], number)


def _one_hot(index: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    count = int(depth.tensor)
    hot = ops.one_hot(ops.from_the_start(index, count), count)
    off, on = values.tensor
    return pointwise("where", cast(ops.move_axis(hot, -1, axis), torch.bool), on, off)


def _normal(shape: Any, mean: float = 0.0, scale: float = 1.0, **_: Any) -> Value:
    return ops.gaussian(mean, scale, shape)


def _all(op: str, *values: Value) -> Value:
    return functools.reduce(partial(pointwise, op), values)


OPERATORS: dict[str, Callable[..., Any]] = {
    **_LAYERS,
    **{name: partial(pointwise, op) for name, op in _POINTWISE.items()},
    **{f"Reduce{name}": partial(_reduce, how) for name, how in _REDUCTIONS.items()},
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: filled(_listed(shape), value),
    "Range": lambda *bounds: ops.arange(*(bound.tensor.item() for bound in bounds)),
    "Shape": lambda x, start=0, end=None: constant(torch.tensor(x.shape[start:end]).long()),
    "Size": lambda x: constant(x.node.size),
    "Cast": lambda x, to, saturate=1: cast(x, DTYPES[to]),
    "CastLike": lambda x, other, saturate=1: cast(x, other.dtype),
    "Div": _div,
    "Pow": lambda a, b: cast(pointwise("pow", a, b), a.dtype),
    "Mod": lambda a, b, fmod=0: pointwise("fmod" if fmod else "remainder", a, b),
    "Sum": partial(_all, "add"),
    "Max": partial(_all, "maximum"),
    "Min": partial(_all, "minimum"),
    "Clip": lambda x, min=None, max=None: clamp(x, min, max),
    "ArgMax": partial(_arg, "argmax"),
    "ArgMin": partial(_arg, "argmin"),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "CumSum": lambda x, axis: along("cumsum", x, int(axis.tensor)),
    "LpNormalization": lambda x, axis=-1, p=2: _div(x, ops.norm(x, p, axis, True)),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: ops.squeeze(x, _listed(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: ops.permute(x, perm or range(x.rank)[::-1]),
    "Expand": lambda x, shape: ops.expand(x, _listed(shape)),
    "Tile": lambda x, counts: ops.repeat(x, _listed(counts)),
    "Concat": lambda *values, axis: ops.cat(values, axis),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: ops.gather(x, axis, index),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter,
    "Trilu": lambda x, k=None, upper=1: constant(
        (torch.triu if upper else torch.tril)(x.tensor, 0 if k is None else int(k.tensor))
    ),
    "Einsum": lambda *values, equation: ops.einsum(equation, values),
    "Pad": _pad,
    "OneHot": _one_hot,
    "RandomNormal": _normal,
    "RandomNormalLike": lambda x, **settings: _normal(x.shape, **settings),
    "RandomUniform": lambda shape, **_: ops.noise(shape, "uniform"),
    "RandomUniformLike": lambda x, **_: ops.noise(x.shape, "uniform"),
    "Multinomial": lambda x, sample_size=1, **_: ops.draw(along("softmax", x, -1), sample_size),
}
