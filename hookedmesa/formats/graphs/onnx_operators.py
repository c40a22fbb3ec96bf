"""ONNX's operators by name. Each takes a node's inputs, and its attributes as keywords.

An attribute that an operator does not name here stops the load. Many settings were attributes in
older versions and are inputs now, so those may come either way.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hookedmesa.formats.graphs import arithmetic, layout, modules
from hookedmesa.formats.graphs.arithmetic import along, cast, clamp, pointwise, reduce
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import Value, constant, filled, unknown_operation
from hookedmesa.formats.graphs.onnx_layers import LAYERS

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
    "L1": lambda x, *rest: arithmetic.norm(x, 1, *rest),
    "L2": lambda x, *rest: arithmetic.norm(x, 2, *rest),
    "SumSquare": lambda x, *rest: reduce("sum", pointwise("mul", x, x), *rest),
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
        return pointwise("div", a, b)
    return pointwise("floor_divide", pointwise("sub", a, pointwise("fmod", a, b)), b)


def _reduce(
    how: Callable[..., Value],
    x: Value,
    axes: Any = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    if noop_with_empty_axes and not _listed(axes):
        return how(layout.unsqueeze(x, 0), [0], False)
    return how(x, _listed(axes), bool(keepdims))


def _arg(op: str, x: Value, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    if select_last_index:
        raise unknown_operation("ArgMax with select_last_index")
    return reduce(op, x, axis, bool(keepdims))


def _flatten(x: Value, axis: int = 1) -> Value:
    return layout.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _softmax(op: str, x: Value, flattens: bool, axis: int | None = None) -> Value:
    if flattens:
        return Value(along(op, _flatten(x, 1 if axis is None else axis), 1).node, x.shape)
    return along(op, x, -1 if axis is None else axis)


def _reshape(x: Value, shape: Any, allowzero: int = 0) -> Value:
    lengths = enumerate(_listed(shape))
    return layout.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in lengths])


def _unsqueeze(x: Value, axes: Any) -> Value:
    added = _listed(axes)
    places = sorted(range(x.rank + len(added))[axis] for axis in added)
    return functools.reduce(layout.unsqueeze, places, x)


def _slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    count = len(_listed(starts))
    columns = (_listed(axes) or range(count), _listed(starts), _listed(ends))
    for axis, start, end, step in zip(*columns, _listed(steps) or [1] * count, strict=True):
        x = layout.sliced(x, axis, start, end, step)
    return x


def _split(x: Value, split: Any = None, axis: int = 0, num_outputs: int = 1) -> list[Value]:
    return layout.split(x, _listed(split) or -(-x.shape[axis] // num_outputs), axis)


def _gather(x: Value, index: Value, axis: int = 0) -> Value:
    return modules.embedding(x, index) if axis == 0 else layout.take(x, axis, index)


def _gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    if batch_dims:
        raise unknown_operation("GatherND with batch_dims")
    growth = -(-math.prod(indices.shape[:-1]) // math.prod(x.shape[: indices.shape[-1]]))
    return layout.rearranged(x, lambda at: at[indices.tensor.unbind(-1)], growth)


def _scatter_nd(x: Value, indices: Value, new: Value, reduction: str = "none") -> Value:
    if reduction != "none":
        raise unknown_operation("ScatterND with a reduction")
    return layout.overwritten(x, _gather_nd(layout.positions(x.shape), indices).tensor, new)


def _scatter(x: Value, index: Value, new: Value, axis: int = 0, reduction: str = "none") -> Value:
    if reduction != "none":
        raise unknown_operation("ScatterElements with a reduction")
    index = layout.from_the_start(index, x.shape[axis])
    return layout.overwritten(x, layout.gather(layout.positions(x.shape), axis, index).tensor, new)


def _pad(x: Value, pads: Any, value: Any = None, axes: Any = None, mode: str = "constant") -> Value:
    given, chosen = _listed(pads), [x.axis(axis) for axis in _listed(axes) or range(x.rank)]
    pairs = dict(zip(chosen, zip(given, given[len(chosen) :], strict=False), strict=True))
    widths = [width for axis in range(x.rank)[::-1] for width in pairs.get(axis, (0, 0))]
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    number = value.tensor.item() if isinstance(value, Value) else value
    return layout.pad(x, widths if any(widths[-4:]) else widths[:-4], modes[mode], number)


def _one_hot(index: Value, depth: Value, values: Value, axis: int = -1) -> Value:
    count = int(depth.tensor)
    hot = layout.one_hot(layout.from_the_start(index, count), count)
    off, on = values.tensor
    return pointwise("where", cast(layout.move_axis(hot, -1, axis), torch.bool), on, off)


def _normal(shape: Any, mean: float = 0.0, scale: float = 1.0, **_: Any) -> Value:
    return arithmetic.gaussian(mean, scale, shape)


def _all(op: str, *values: Value) -> Value:
    return functools.reduce(partial(pointwise, op), values)


OPERATORS: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **{name: partial(pointwise, op) for name, op in _POINTWISE.items()},
    **{f"Reduce{name}": partial(_reduce, how) for name, how in _REDUCTIONS.items()},
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=0.0: filled(_listed(shape), value),
    "Range": lambda *bounds: layout.arange(*(bound.tensor.item() for bound in bounds)),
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
    "LpNormalization": lambda x, axis=-1, p=2: _div(x, arithmetic.norm(x, p, axis, True)),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Squeeze": lambda x, axes=None: layout.squeeze(x, _listed(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: layout.permute(x, perm or range(x.rank)[::-1]),
    "Expand": lambda x, shape: layout.expand(x, _listed(shape)),
    "Tile": lambda x, counts: layout.repeat(x, _listed(counts)),
    "Concat": lambda *values, axis: layout.cat(values, axis),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "GatherElements": lambda x, index, axis=0: layout.gather(x, axis, index),
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "ScatterElements": _scatter,
    "Trilu": lambda x, k=None, upper=1: constant(
        (torch.triu if upper else torch.tril)(x.tensor, 0 if k is None else int(k.tensor))
    ),
    "Einsum": lambda *values, equation: layout.einsum(equation, values),
    "Pad": _pad,
    "OneHot": _one_hot,
    "RandomNormal": _normal,
    "RandomNormalLike": lambda x, **settings: _normal(x.shape, **settings),
    "RandomUniform": lambda shape, **_: arithmetic.noise(shape, "uniform"),
    "RandomUniformLike": lambda x, **_: arithmetic.noise(x.shape, "uniform"),
    "Multinomial": lambda x, sample_size=1, **_: arithmetic.draw(
        along("softmax", x, -1), sample_size
    ),
}
