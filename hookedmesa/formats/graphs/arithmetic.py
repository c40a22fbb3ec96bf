"""Operations that compute with values, as torch defines them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import (
    MisfitError,
    Shape,
    Value,
    constant,
    emit,
    filled,
    source,
    working_dtype,
)

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_CASTS = {torch.float32: "float", torch.int64: "long", torch.bool: "bool"}


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def around(shape: Shape, axis: int) -> tuple[Shape, int]:
    """`shape` without its other axes of length 1, and where `axis` then is, after the rows."""
    kept = [index for index, length in enumerate(shape) if length != 1 or index == axis]
    return (tuple(shape[index] for index in kept), kept.index(axis) + 1) if shape else ((1,), 1)


def aligned(value: Value, shape: Shape) -> Shape:
    """The layout in which `value` broadcasts to `squeezed(shape)`."""
    own = (1,) * (len(shape) - value.rank) + value.shape
    return tuple(a for a, b in zip(own, shape, strict=True) if b != 1) or (1,)


def is_all(value: Value, number: float) -> bool:
    if not value.node.is_constant:
        return False
    spend(products=16 * value.node.size)
    return bool((value.tensor == number).all())


def broadcast_shape(values: Sequence[Value]) -> Shape:
    try:
        return np.broadcast_shapes(*(value.shape for value in values))
    except ValueError:
        computed, *_, other = sorted(values, key=lambda value: value.node.is_constant)
        raise MisfitError(computed, (*computed.shape[:-1], *other.shape[-1:])) from None


def _unchanged(op: str, values: list[Value]) -> Value | None:
    """The operand that the result is equal to, if a constant leaves it as it is."""
    if op == "where":
        return values[1] if is_all(values[0], 1) else values[2] if is_all(values[0], 0) else None
    for kept, other in (values, values[::-1])[: 1 + (op in ("add", "mul"))] * (op in _NEUTRAL):
        if kept.dtype.is_floating_point and is_all(other, _NEUTRAL[op]):
            return kept
    return None


def pointwise(op: str, *operands: Any) -> Value:
    values = [constant(operand) for operand in operands]
    shape = broadcast_shape(values)
    kept = _unchanged(op, values)
    if kept is not None and kept.dtype.is_floating_point and kept.node.size == math.prod(shape):
        return Value(kept.node, shape)
    real = all(value.dtype.is_floating_point for value in values)
    if op == "mul" and real and any(is_all(value, 0) for value in values):
        return filled(shape, 0.0)
    nodes = [value.laid_out(aligned(value, shape)) for value in values]
    return Value(emit(op, nodes, size=size_of(shape)), shape)


def each(op: str, x: Value, *settings: Any) -> Value:
    return Value(emit(op, [x.node], *settings), x.shape)


def cast(x: Value, dtype: torch.dtype) -> Value:
    wanted = working_dtype(dtype)
    if working_dtype(x.dtype) != wanted:
        x = each(_CASTS[wanted], x)
    return x


def clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    if not x.dtype.is_floating_point:
        x = x if low is None else pointwise("maximum", x, low)
        return x if high is None else pointwise("minimum", x, high)
    bounds = (-math.inf if low is None else low, math.inf if high is None else high)
    return pointwise("clamp", x, *(cast(constant(bound), x.dtype) for bound in bounds))


def along(op: str, x: Value, axis: int) -> Value:
    layout, position = around(x.shape, x.axis(axis))
    return Value(emit(op, [x.laid_out(layout)], position), x.shape)


def reduce(op: str, x: Value, axes: int | Sequence[int] | None, keep: bool = False) -> Value:
    """With no axes, over all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    chosen = sorted({x.axis(axis) for axis in listed})
    if len(chosen) == x.rank > 1:
        node = reduce(op, Value(x.node, (x.node.size,)), 0).node
        return Value(node, (1,) * x.rank * keep)
    for axis in chosen[::-1] or [0]:
        layout, position = around(x.shape, axis)
        node = emit(op, [x.laid_out(layout)], position, True)
        x = Value(node, (*x.shape[:axis], *[1] * (keep and x.rank > 0), *x.shape[axis + 1 :]))
    return x


def norm(x: Value, order: float, axes: Any, keep: bool) -> Value:
    if order == math.inf:
        return reduce("amax", each("abs", x), axes, keep)
    total = reduce("sum", pointwise("pow", each("abs", x), float(order)), axes, keep)
    return pointwise("pow", total, 1 / order)


def variance(x: Value, axes: Any, correction: float, keep: bool) -> Value:
    centred = pointwise("sub", x, reduce("mean", x, axes, True))
    total = reduce("sum", pointwise("mul", centred, centred), axes, keep)
    return pointwise("div", total, float(x.node.size // total.node.size - correction))


def product(left: Value, right: Value) -> Value:
    """A matrix product in which neither side is a layer's weight."""
    a = left.shape if left.rank > 1 else (1, *left.shape)
    b = right.shape if right.rank > 1 else (*right.shape, 1)
    front = np.broadcast_shapes(a[:-2], b[:-2])
    shape = (*front, *a[-2:-1] * (left.rank > 1), *b[-1:] * (right.rank > 1))
    spend(products=size_of(shape) * a[-1])
    nodes = [
        value.laid_out((1,) * (len(front) + 2 - len(own)) + own)
        for value, own in ((left, a), (right, b))
    ]
    # torch copies each side out to the full stack of matrices.
    copied = size_of(front) * (a[-2] + b[-1]) * a[-1] * (size_of(front) > 1)
    return Value(emit("matmul", nodes, size=size_of(shape) + copied), shape)


def noise(shape: Sequence[int], kind: str = "normal") -> Value:
    return Value(source("noise", squeezed(tuple(shape)), kind), tuple(shape))


def gaussian(mean: Any, std: Any, shape: Sequence[int]) -> Value:
    return pointwise("add", mean, pointwise("mul", noise(shape), std))


def draw(probabilities: Value, count: int) -> Value:
    if count != 1:
        return cast(noise((*probabilities.shape[:-1], count), "several draws"), torch.int64)
    return reduce("draw", probabilities, -1, True)
