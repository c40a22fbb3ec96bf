"""ONNX files, which the onnx package only parses.

An operator takes a node's inputs, and its attributes as keywords. One that it does not name stops
the load. Many settings were attributes in older versions and are inputs now, so may be either.
"""

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.graphs import layers, ops
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.layers import Cell, Weight, activation, recurrent_layers
from hookedmesa.formats.graphs.nodes import Value, applied, constant, filled, unknown_operation
from hookedmesa.formats.graphs.ops import add, along, cast, clamp, div, mul, pointwise, reduce
from hookedmesa.formats.graphs.passes import GraphFile, Input, Results
from hookedmesa.formats.graphs.program import UNARY
from hookedmesa.policy.layers import ACTIVATIONS

# It marks a file of ours, whose head is in the graph even if that is the identity.
PRODUCER = "hookedmesa"
_STANDARD = ("", "ai.onnx")
# Attributes that change no result, and those that are understood only at their default.
_IGNORED = ("momentum", "stash_type", "saturate", "storage_order", "broadcast")
_DEFAULTS = {
    **dict.fromkeys(("transA", "select_last_index", "batch_dims", "training_mode"), 0),
    **{"noop_with_empty_axes": 0, "exclusive": 0, "reverse": 0, "spatial": 1, "reduction": "none"},
}
DTYPES = {
    **{1: torch.float32, 2: torch.uint8, 3: torch.int8, 5: torch.int16, 6: torch.int32},
    **{7: torch.int64, 9: torch.bool, 10: torch.float16, 11: torch.float64},
}
_POINTWISE = {
    **{name.capitalize(): name for name in f"{UNARY} add sub mul where".split()},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{"Max": "maximum", "Min": "minimum", "IsNaN": "isnan", "IsInf": "isinf"},
    **{"Equal": "eq", "Less": "lt", "Greater": "gt", "LessOrEqual": "le", "GreaterOrEqual": "ge"},
}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    **{name: partial(reduce, name.lower()) for name in ("Sum", "Mean", "Prod", "LogSumExp")},
    **{name: partial(reduce, f"a{name.lower()}") for name in ("Max", "Min")},
    "L1": lambda x, *rest: ops.norm(x, 1, *rest),
    "L2": lambda x, *rest: ops.norm(x, 2, *rest),
    "SumSquare": lambda x, *rest: reduce("sum", mul(x, x), *rest),
}
_PLAIN = ("Tanh", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish")
# Where each of torch's gates lies among ONNX's.
_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}
_GATE_FUNCTIONS = {"lstm": "Sigmoid Tanh Tanh", "gru": "Sigmoid Tanh", "rnn_tanh": "Tanh"}


def _hard_sigmoid(x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if math.dist((alpha, beta), (1 / 6, 0.5)) < 1e-7:
        return activation(nn.Hardsigmoid, x)
    return clamp(add(mul(x, alpha), beta), 0.0, 1.0)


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


def _pool(kind: str, x: Value, kernel_shape: Any, ceil_mode: int = 0, **more: Any) -> Value:
    counts_padding = bool(more.pop("count_include_pad", 0))
    filler = -math.inf if kind == "Max" else 0.0 if counts_padding else None
    x, strides, padding, gaps = _padded(x, kernel_shape, more, filler)
    if kind == "Avg" and set(gaps) != {1}:
        raise unknown_operation("AveragePool with dilations")
    own = (gaps, bool(ceil_mode)) if kind == "Max" else (bool(ceil_mode), counts_padding)
    return layers.pool(kind, len(kernel_shape), x, kernel_shape, strides, padding, *own)


def _recurrent(kind: str, *given: Any, hidden_size: int = 0, **settings: Any) -> list[Value]:
    padded: list[Any] = [*given, *[None] * (8 - len(given))]
    x, inputs, hidden, biases, lengths, h, c, peepholes = padded
    directions, direction = inputs.shape[0], settings.pop("direction", "forward")
    functions = b" ".join(settings.pop("activations", ())).decode()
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
    cells, order = [], list(_GATES[kind])
    for index in range(directions):
        weights = [ops.select(weight, 0, index) for weight in (inputs, hidden)]
        if biases is not None:
            weights += ops.split(ops.select(biases, 0, index), inputs.shape[1])
        gates = [weight.tensor.unflatten(0, (len(order), -1))[order] for weight in weights]
        cells.append(Cell(kind, [constant(each.flatten(0, 1), inputs.node.name) for each in gates]))
    output, *ends = recurrent_layers(cells, x, [h, c] if kind == "lstm" else [h], directions)
    return [Value(output.node, (x.shape[0], directions, 1, cells[0].width)), *ends]


def _listed(setting: Any) -> Any:
    if not isinstance(setting, Value):
        return setting
    spend(steps=setting.node.size)
    return setting.tensor.flatten().tolist()


def _constant(**settings: Any) -> Value:
    [value] = settings.values()
    return constant(torch.tensor(value) if isinstance(value, list) else value)


def _reduce(how: Callable[..., Value], x: Value, axes: Any = None, keepdims: int = 1) -> Value:
    return how(x, _listed(axes), bool(keepdims))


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


def _gather_nd(x: Value, indices: Value) -> Value:
    return ops.rearranged(x, lambda at: at[indices.tensor.unbind(-1)])


def _scatter_nd(x: Value, indices: Value, new: Value) -> Value:
    return ops.overwritten(x, _gather_nd(ops.positions(x.shape), indices).tensor, new)


def _scatter(x: Value, index: Value, new: Value, axis: int = 0) -> Value:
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
    return pointwise("where", cast(ops.viewed(torch.movedim, hot, -1, axis), torch.bool), on, off)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, ACTIVATIONS[name.lower()]) for name in _PLAIN},
    "Elu": lambda x, alpha=1.0: activation(nn.ELU, x, alpha),
    "Celu": lambda x, alpha=1.0: activation(nn.CELU, x, alpha),
    "LeakyRelu": lambda x, alpha=0.01: activation(nn.LeakyReLU, x, alpha),
    "Gelu": lambda x, approximate="none": activation(nn.GELU, x, approximate),
    "Swish": lambda x, alpha=1.0: mul(x, activation(nn.Sigmoid, mul(x, alpha))),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: mul(activation(nn.ELU, x, alpha), gamma),
    "HardSigmoid": _hard_sigmoid,
    "PRelu": layers.prelu,
    "Gemm": lambda a, b, c=None, alpha=1.0, beta=1.0, transB=0: layers.linear(
        a, mul(b if transB else ops.transpose(b), alpha), c and mul(c, beta)
    ),
    "MatMul": layers.matmul,
    "Conv": _conv,
    "MaxPool": partial(_pool, "Max"),
    "AveragePool": partial(_pool, "Avg"),
    "GlobalMaxPool": lambda x: layers.adaptive_pool("Max", x.rank - 2, x, 1),
    "GlobalAveragePool": lambda x: layers.adaptive_pool("Avg", x.rank - 2, x, 1),
    "BatchNormalization": lambda x, *stats, epsilon=1e-5: layers.batch_norm(x, stats, epsilon),
    "LayerNormalization": lambda x, weight, bias=None, axis=-1, epsilon=1e-5: layers.layer_norm(
        x, x.shape[axis:], weight, bias, epsilon
    ),
    "RMSNormalization": lambda x, weight, axis=-1, epsilon=1e-5: layers.rms_norm(
        x, x.shape[axis:], weight, epsilon
    ),
    "InstanceNormalization": lambda x, weight, bias, epsilon=1e-5: layers.group_norm(
        x, x.shape[1], weight, bias, epsilon
    ),
    "GroupNormalization": lambda x, weight, bias, num_groups, epsilon=1e-5: layers.group_norm(
        x, num_groups, weight, bias, epsilon
    ),
    "LSTM": partial(_recurrent, "lstm"),
    "GRU": partial(_recurrent, "gru"),
    "RNN": partial(_recurrent, "rnn_tanh"),
    **{name: partial(pointwise, op) for name, op in _POINTWISE.items()},
    **{f"Reduce{name}": partial(_reduce, how) for name, how in _REDUCTIONS.items()},
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: filled(_listed(shape), value),
    "Range": lambda *bounds: ops.arange(*(bound.tensor.item() for bound in bounds)),
    "Shape": lambda x, start=0, end=None: constant(torch.tensor(x.shape[start:end]).long()),
    "Size": lambda x: constant(x.node.size),
    "Cast": lambda x, to: cast(x, DTYPES[to]),
    "CastLike": lambda x, other: cast(x, other.dtype),
    "Div": lambda a, b: ops.divide(a, b, None if a.dtype.is_floating_point else "trunc"),
    "Pow": lambda a, b: cast(pointwise("pow", a, b), a.dtype),
    "Mod": lambda a, b, fmod=0: pointwise("fmod" if fmod else "remainder", a, b),
    "Sum": lambda *values: functools.reduce(add, values),
    "Clip": lambda x, min=None, max=None: clamp(x, min, max),
    "ArgMax": lambda x, axis=0, keepdims=1: reduce("argmax", x, axis, bool(keepdims)),
    "ArgMin": lambda x, axis=0, keepdims=1: reduce("argmin", x, axis, bool(keepdims)),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "CumSum": lambda x, axis: along("cumsum", x, int(axis.tensor)),
    "LpNormalization": lambda x, axis=-1, p=2: div(x, clamp(ops.norm(x, p, axis, True), 1e-30)),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: ops.squeeze(x, _listed(axes) or list(range(x.rank))),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: ops.permute(x, perm or list(range(x.rank))[::-1]),
    "Expand": lambda x, shape: ops.expand(x, _listed(shape)),
    "Tile": lambda x, counts: ops.repeat(x, _listed(counts)),
    "Concat": lambda *values, axis: ops.cat(values, axis),
    "Slice": _slice,
    "Split": _split,
    "Gather": lambda x, at, axis=0: ops.take(x, axis, at) if axis else layers.embedding(x, at),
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
    "RandomNormal": lambda shape, mean=0.0, scale=1.0, **_: ops.gaussian(mean, scale, shape),
    "RandomNormalLike": lambda x, mean=0.0, scale=1.0, **_: ops.gaussian(mean, scale, x.shape),
    "RandomUniform": lambda shape, **_: ops.noise(shape, "uniform"),
    "RandomUniformLike": lambda x, **_: ops.noise(x.shape, "uniform"),
    "Multinomial": lambda x, sample_size=1, **_: ops.draw(along("softmax", x, -1), sample_size),
}


def _load_external(proto: Any, folder: Path) -> None:
    entries = {entry.key: entry.value for entry in proto.external_data}
    target = (folder / entries["location"]).resolve()
    if not target.is_relative_to(folder):
        raise InputError(f"its data path {entries['location']!r} leaves the model's folder.")
    if not target.is_file():
        raise InputError(f"its weights are in {entries['location']!r}, which is not beside it.")
    length = math.prod(proto.dims) * DTYPES[proto.data_type].itemsize
    with reading(target, "ONNX weights"), target.open("rb") as file:
        file.seek(int(entries.get("offset", 0)))
        proto.raw_data = file.read(length)
    proto.ClearField("data_location")


class _OnnxModel:
    def __init__(self, model: Any, folder: Path) -> None:
        self.graph, self.folder = model.graph, folder.resolve()
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD)

    def tensor(self, proto: Any, name: str = "") -> Value:
        from onnx import numpy_helper

        spend(constants=size_of(list(proto.dims)))
        if proto.data_location == proto.EXTERNAL:
            _load_external(proto, self.folder)
        return constant(torch.tensor(numpy_helper.to_array(proto)), name)

    def settings(self, node: Any) -> dict[str, Any]:
        """Its attributes, and whatever else its meaning depends on."""
        from onnx import helper

        found: dict[str, Any] = {}
        if node.op_type in ("Softmax", "LogSoftmax"):
            found["flattens"] = self.opset < 13
        if node.op_type == "Split":
            found["num_outputs"] = len(node.output)
        for each in node.attribute:
            value = self.tensor(each.t) if each.HasField("t") else helper.get_attribute_value(each)
            value = value.decode() if isinstance(value, bytes) else value
            if each.name not in _IGNORED and (each.name, value) not in _DEFAULTS.items():
                found[each.name] = value
        return found

    def follow(self, graph: Any, values: MutableMapping[str, Any]) -> list[Value]:
        values.update({proto.name: self.tensor(proto, proto.name) for proto in graph.initializer})
        for node in graph.node:
            spend(steps=1 + len(node.input))
            kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
            given: list[Any] = [values[name] if name else None for name in node.input]
            settings = self.settings(node)
            if kind == "If":
                branch = settings["then_branch" if given[0].tensor else "else_branch"]
                results: Any = self.follow(branch, ChainMap({}, values))
            else:
                results = applied(OPERATORS.get(kind), f"the ONNX operator {kind}", given, settings)
            listed = [results] if isinstance(results, Value) else results
            values.update(zip(node.output, listed, strict=False))
        return [values[entry.name] for entry in graph.output]

    def run(self, given: Mapping[str, Value]) -> Results:
        names = [entry.name for entry in self.graph.output]
        return dict(zip(names, self.follow(self.graph, dict(given)), strict=True)), {}


def _input(entry: Any) -> Input:
    kind = entry.type.tensor_type
    lengths = [axis.dim_value for axis in kind.shape.dim]
    # A free length is that of the batch or of a sequence. Any other must be worked out.
    known = kind.HasField("shape") and (len(lengths) < 2 or min(lengths[2:] or lengths[1:]) > 0)
    shape = tuple(max(length, 1) for length in lengths) if known else None
    return Input(entry.name, shape, DTYPES[kind.elem_type])


def require_onnx() -> None:
    if find_spec("onnx") is None:
        raise InputError("ONNX needs the onnx package: pip install onnx")


def onnx_file(content: bytes, path: Path) -> GraphFile:
    require_onnx()
    import onnx

    model = onnx.load_model_from_string(content)
    weights = {proto.name for proto in model.graph.initializer}
    inputs = [_input(entry) for entry in model.graph.input if entry.name not in weights]
    run = _OnnxModel(model, path.parent).run
    return GraphFile("ONNX", inputs, run, has_head=model.producer_name == PRODUCER)
