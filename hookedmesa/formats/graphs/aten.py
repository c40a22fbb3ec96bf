"""torch's own operations by name, as TorchScript and torch.export write them.

Each takes the arguments of its ATen schema, so one that it does not know stops the load.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from hookedmesa.formats.graphs import arithmetic, kernels, layout
from hookedmesa.formats.graphs.arithmetic import along, cast, clamp, each, pointwise, reduce
from hookedmesa.formats.graphs.aten_layers import LAYERS
from hookedmesa.formats.graphs.aten_views import VIEWS
from hookedmesa.formats.graphs.budget import size_of
from hookedmesa.formats.graphs.nodes import Value, constant, filled, unknown_operation

# By TorchScript's numbers.
DTYPES = {
    **{0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64},
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
}


def _typed(x: Value, dtype: int | None) -> Value:
    return x if dtype is None else cast(x, DTYPES[dtype])


def _to(x: Value, *args: Any, dtype: int | None = None, copy: bool = False, **_: Any) -> Value:
    """Among the arguments may be a device, a type, a tensor of that type, and then flags."""
    kind = next((arg for arg in args if type(arg) is int or isinstance(arg, Value)), dtype)
    result = cast(x, kind.dtype) if isinstance(kind, Value) else _typed(x, kind)
    copies = copy or [arg for arg in args if type(arg) is bool][1:2] == [True]
    return Value(result.node, result.shape) if copies else result


def _full(shape: Sequence[int], value: Any, dtype: int | None = None, **_: Any) -> Value:
    return _typed(filled(shape, value), dtype)


def _full_like(x: Value, shape: Sequence[int], value: Any, dtype: Any = None, **_: Any) -> Value:
    return filled(shape, value, x.dtype if dtype is None else DTYPES[dtype])


def _tensor(values: Any, dtype: int | None = None, **_: Any) -> Value:
    if isinstance(values, list | tuple):
        return _typed(layout.stack([_tensor(item) for item in values]), dtype)
    return _typed(constant(values), dtype)


def _sum(op: str, a: Any, b: Any, alpha: Any = 1) -> Value:
    return pointwise(op, a, b if alpha == 1 else pointwise("mul", b, alpha))


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return pointwise("div", a, b)
    if rounding_mode == "trunc":
        a = pointwise("sub", a, pointwise("fmod", a, b))
    return pointwise("floor_divide", a, b)


def _reduce(op: str, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce(op, _typed(x, dtype), dim, keepdim)


def _extreme(kind: str, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return pointwise(f"{kind}imum", x, dim)
    values = reduce(f"a{kind}", x, dim, keepdim)
    return values if dim is None else (values, reduce(f"arg{kind}", x, dim, keepdim))


def _variance(
    x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    return arithmetic.variance(x, dim, unbiased if correction is None else correction, keepdim)


def _norm(x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return arithmetic.norm(_typed(x, dtype), 2 if p is None else p, dim, keepdim)


def _logical(op: str, *values: Value) -> Value:
    if any(value.dtype != torch.bool for value in values):
        raise unknown_operation("a bitwise operation on integers")
    return pointwise(op, *values)


def _indexed(x: Value, indices: Sequence[Value | None]) -> tuple[Callable[[Any], Any], int]:
    """How constant indices pick from `x`, and at most how many times its size they pick."""
    chosen = [index for index in indices if index is not None]
    key = tuple(slice(None) if index is None else index.tensor for index in indices)
    shapes = [index for index in chosen if index.dtype != torch.bool]
    picked = size_of(arithmetic.broadcast_shape(shapes)) if shapes else 1
    lengths = [n for n, index in zip(x.shape, indices, strict=False) if index is not None]
    growth = -(-picked // size_of(lengths)) if len(shapes) == len(chosen) else picked
    return (lambda at: at[key]), growth


def _index_put(x: Value, indices: Sequence[Value | None], new: Value, add: bool = False) -> Value:
    if add:
        raise unknown_operation("index_put with accumulate")
    if indices[0] and len(indices) == 1 and indices[0].shape == x.shape and new.node.size == 1:
        return pointwise("where", indices[0], new, x)
    places = layout.rearranged(layout.positions(x.shape), *_indexed(x, indices))
    return layout.overwritten(x, places.tensor, new)


def _scatter(view: str, x: Value, new: Value, *args: Any) -> Value:
    return layout.overwritten(x, VIEWS[view](layout.positions(x.shape), *args).tensor, new)


def _broadcast(values: Sequence[Value]) -> list[Value]:
    shape = arithmetic.broadcast_shape(values)
    return [layout.expand(value, shape) for value in values]


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Value:
    shape = size or arithmetic.broadcast_shape([constant(mean), constant(std)])
    return arithmetic.gaussian(mean, std, shape)


def _arange(*bounds: float, dtype: int | None = None, **_: Any) -> Value:
    return _typed(layout.arange(*((0, *bounds) if len(bounds) == 1 else bounds)), dtype)


def _glu(x: Value, dim: int = -1) -> Value:
    values, gates = layout.split(x, x.shape[dim] // 2, dim)
    return pointwise("mul", values, LAYERS["sigmoid"](gates))


def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    def term(first: list[int], second: list[int]) -> Value:
        pairs = ((a, first), (b, second))
        return pointwise("mul", *(layout.take(x, dim, _tensor(order)) for x, order in pairs))

    return pointwise("sub", term([1, 2, 0], [2, 0, 1]), term([2, 0, 1], [1, 2, 0]))


def _dropout(x: Value, p: float, train: bool) -> Value:
    return x


# An operation that returns its very argument stands for the same tensor.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **{name: partial(pointwise, name) for name in (*kernels.UNARY, *kernels.BINARY, "where")},
    **{name: partial(_reduce, name) for name in kernels.REDUCTIONS},
    **{
        prefix + name: lambda x, dim, dtype=None, op=name: along(op, _typed(x, dtype or None), dim)
        for name in kernels.ALONG_AN_AXIS
        for prefix in ("", "_")
    },
    **{
        form.format(name): partial(_logical, f"logical_{name}")
        for name in ("and", "or", "xor", "not")
        for form in ("__{}__", "bitwise_{}")
    },
    **dict.fromkeys(("detach", "alias", "cpu", "data", "lift_fresh"), lambda x: x),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), _dropout),
    **dict.fromkeys(("clone", "lift_fresh_copy"), lambda x, **_: Value(x.node, x.shape)),
    **dict.fromkeys(("cat", "concat", "concatenate"), layout.cat),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: clamp(x, min, max)),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor", "NumToTensor"), _tensor),
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"{name}_scatter": partial(_scatter, name) for name in ("slice", "select")},
    "to": _to,
    "_to_copy": partial(_to, copy=True),
    "type_as": _to,
    "rsub": lambda a, b, alpha=1: _sum("sub", b, a, alpha),
    "div": _div,
    "true_divide": _div,
    "square": lambda x: pointwise("mul", x, x),
    "addcmul": lambda x, a, b, value=1: _sum("add", x, pointwise("mul", a, b), value),
    "lerp": lambda a, b, weight: _sum("add", a, pointwise("mul", pointwise("sub", b, a), weight)),
    "glu": _glu,
    "linalg_cross": _cross,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "nan_to_num": partial(each, "nan_to_num"),
    "masked_fill": lambda x, mask, value: pointwise(
        "where", mask, cast(constant(value), x.dtype), x
    ),
    "var": _variance,
    "std": lambda *args, **options: each("sqrt", _variance(*args, **options)),
    "stack": layout.stack,
    "hstack": lambda values: layout.cat(values, int(values[0].rank > 1)),
    "broadcast_tensors": _broadcast,
    "gather": lambda x, dim, index, sparse_grad=False: layout.gather(x, dim, index),
    "index_select": lambda x, dim, index: layout.take(x, dim, layout.flatten(index)),
    "index": lambda x, indices: layout.rearranged(x, *_indexed(x, indices)),
    "index_put": _index_put,
    "flip": lambda x, dims: layout.rearranged(x, lambda at: at.flip(dims)),
    "roll": lambda x, shifts, dims=(): layout.rearranged(x, lambda at: at.roll(shifts, dims)),
    "triu": lambda x, diagonal=0: constant(x.tensor.triu(diagonal)),
    "tril": lambda x, diagonal=0: constant(x.tensor.tril(diagonal)),
    "repeat": layout.repeat,
    "tile": lambda x, counts: layout.repeat(x, [*[1] * (x.rank - len(counts)), *counts]),
    "repeat_interleave": lambda x, count, dim=None, **_: layout.rearranged(
        x, lambda at: at.repeat_interleave(count, dim), size_of([count])
    ),
    "einsum": lambda equation, values, path=None: layout.einsum(equation, values),
    "pad": layout.pad,
    "constant_pad_nd": lambda x, widths, value=0: layout.pad(x, widths, "constant", value),
    "one_hot": layout.one_hot,
    "arange": _arange,
    "copy": lambda x, new, non_blocking=False: cast(layout.expand(constant(new), x.shape), x.dtype),
    "fill": lambda x, value: cast(layout.expand(constant(value), x.shape), x.dtype),
    "zero": lambda x: filled(x.shape, 0, x.dtype),
    "full": _full,
    "full_like": lambda x, value, **options: _full_like(x, x.shape, value, **options),
    "new_full": _full_like,
    "normal": _normal,
    "normal_": lambda x, mean=0.0, std=1.0, **_: _normal(mean, std, x.shape),
    "randn": lambda size, **_: arithmetic.noise(size),
    "randn_like": lambda x, **_: arithmetic.noise(x.shape),
    "rand": lambda size, **_: arithmetic.noise(size, "uniform"),
    "rand_like": lambda x, **_: arithmetic.noise(x.shape, "uniform"),
    "multinomial": lambda x, count, replacement=False, **_: arithmetic.draw(x, count),
}
for _name, _number in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    OPERATIONS |= {
        _name: partial(_full, value=_number),
        f"new_{_name}": partial(_full_like, value=_number),
        f"{_name}_like": partial(OPERATIONS["full_like"], value=_number),
    }
