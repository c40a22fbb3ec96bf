"""Arithmetic on a graph's values, and ways of moving their numbers about, as torch defines them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import functional

from hookedmesa.formats.graphs import nodes
from hookedmesa.formats.graphs.budget import COPY_COST, MemoryLimit, size_of, spend, this_pass
from hookedmesa.formats.graphs.nodes import MisfitError, Node, Shape, Value, constant, emit, filled

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_CASTS = {torch.float32: "float", torch.int64: "long", torch.bool: "bool"}


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def around(shape: Shape, axis: int) -> tuple[Shape, int]:
    """`shape` without its other axes of length 1, and where `axis` then is, after the rows."""
    kept = [index for index, length in enumerate(shape) if length != 1 or index == axis]
    return (tuple(shape[index] for index in kept), kept.index(axis) + 1) if shape else ((1,), 1)


def _with_axis(shape: Shape, axis: int, lengths: Sequence[int]) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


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
    if op not in _NEUTRAL:
        return None
    for kept, other in (values, values[::-1]) if op in ("add", "mul") else [values]:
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
    return Value(emit(op, [value.laid_out(aligned(value, shape)) for value in values]), shape)


add, sub, mul, div = (partial(pointwise, op) for op in ("add", "sub", "mul", "div"))


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return div(a, b)
    if rounding_mode == "trunc":
        if any(constant(operand).dtype.is_floating_point for operand in (a, b)):
            return each("trunc", div(a, b))
        a = sub(a, pointwise("fmod", a, b))
    return pointwise("floor_divide", a, b)


def each(op: str, x: Value, *settings: Any) -> Value:
    return Value(emit(op, [x.node], *settings), x.shape)


def cast(x: Value, dtype: torch.dtype) -> Value:
    wanted = nodes.working_dtype(dtype)
    is_narrow = wanted == torch.int64 and dtype.itemsize <= 2
    if nodes.working_dtype(x.dtype) == wanted and is_narrow == x.node.is_narrow:
        return x
    identity = nodes.NARROW if is_narrow else None
    return Value(emit(_CASTS[wanted], [x.node], identity=identity), x.shape)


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
        return Value(node, (1,) * x.rank if keep else ())
    for axis in chosen[::-1] or [0]:
        layout, position = around(x.shape, axis)
        node = emit(op, [x.laid_out(layout)], position, True)
        x = Value(node, _with_axis(x.shape, axis, (1,) if keep and x.rank else ()))
    return x


def norm(x: Value, order: float, axes: Any, keep: bool) -> Value:
    if math.isinf(order):
        return reduce("amax" if order > 0 else "amin", each("abs", x), axes, keep)
    if order == 0:
        return reduce("sum", cast(pointwise("ne", x, 0), x.dtype), axes, keep)
    total = reduce("sum", pointwise("pow", each("abs", x), float(order)), axes, keep)
    return pointwise("pow", total, 1 / order)


def product(left: Value, right: Value) -> Value:
    """A matrix product in which neither side is a layer's weight."""
    a = left.shape if left.rank > 1 else (1, *left.shape)
    b = right.shape if right.rank > 1 else (*right.shape, 1)
    front = np.broadcast_shapes(a[:-2], b[:-2])
    shape = (*front, *left.shape[-2:-1], *right.shape[1:][-1:])
    # torch copies each side out to the full stack of matrices.
    copied = size_of(front) * (a[-2] + b[-1]) * a[-1] if size_of(front) > 1 else 0
    spend(products=size_of(shape) * a[-1] + COPY_COST * copied)
    a, b = ((1,) * (len(front) + 2 - len(own)) + own for own in (a, b))
    return Value(emit("matmul", [left.laid_out(a), right.laid_out(b)]), shape)


def noise(shape: Sequence[int], kind: str = "normal") -> Value:
    return Value(nodes.source("noise", squeezed(tuple(shape)), kind), tuple(shape))


def gaussian(mean: Any, std: Any, shape: Sequence[int]) -> Value:
    return add(mean, mul(noise(shape), std))


def draw(probabilities: Value, count: int) -> Value:
    if count != 1:
        return cast(noise((*probabilities.shape[:-1], count), "several draws"), torch.int64)
    return reduce("draw", probabilities, -1, True)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    size_of([abs(length) for length in shape])
    wanted, batch = list(shape), this_pass.get().batch
    if batch > 1 and not x.node.is_constant and math.prod(shape) != x.node.size:
        # The first length that can hold the batch is taken to hold it.
        for axis, length in enumerate(shape[: shape.index(-1)] if -1 in shape else shape):
            if length == batch or (length % batch == 0 and -1 not in shape):
                wanted[axis] //= batch
                break
    if -1 in wanted:
        wanted[wanted.index(-1)] = x.node.size // -math.prod(wanted)
    if min(wanted, default=0) < 0 or math.prod(wanted) != x.node.size:
        raise MisfitError(x, (1, abs(math.prod(shape))))
    return Value(x.node, tuple(wanted))


def viewed(view: Callable[..., Tensor], x: Value, *args: Any) -> Value:
    """`view` is one of torch's functions that only regroup or reorder axes."""
    result = view(torch.empty(x.shape, device="meta"), *args)
    shape = tuple(result.shape)
    size_of(shape)
    if result.is_contiguous():
        return Value(x.node, shape)
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    before = sorted(axes, key=result.stride, reverse=True)
    order = (0, *(before.index(axis) + 1 for axis in axes))
    return Value(emit("permute", [x.laid_out(squeezed(x.shape))], order), shape)


flatten = partial(viewed, torch.flatten)
squeeze = partial(viewed, torch.squeeze)
unsqueeze = partial(viewed, torch.unsqueeze)
permute = partial(viewed, torch.permute)


def unflatten(x: Value, axis: int, lengths: Sequence[int]) -> Value:
    return reshape(x, _with_axis(x.shape, x.axis(axis), lengths))


def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    return viewed(torch.transpose, x, first, second)


def expand(x: Value, shape: Sequence[int]) -> Value:
    """Both shapes are broadcast, and -1 keeps a length."""
    size_of([abs(length) for length in shape])
    wanted = broadcast_shape([x, Value(x.node, tuple(1 if n == -1 else n for n in shape))])
    if math.prod(wanted) == x.node.size:
        return Value(x.node, wanted)
    return Value(emit("expand", [x.laid_out(aligned(x, wanted))], *squeezed(wanted)), wanted)


def sliced(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    axis = x.axis(axis)
    chosen = range(x.shape[axis])[start:stop:step]
    if chosen == range(x.shape[axis]):
        return x
    if step != 1 and chosen:
        return take(x, axis, constant(torch.arange(chosen.start, chosen.stop, step)))
    layout, position = around(x.shape, axis)
    node = emit("narrow", [x.laid_out(layout)], position, next(iter(chosen), 0), len(chosen))
    return Value(node, _with_axis(x.shape, axis, [len(chosen)]))


def select(x: Value, axis: int, index: int) -> Value:
    start = range(x.shape[axis])[index]
    return squeeze(sliced(x, axis, start, start + 1), axis)


def split(x: Value, sizes: int | Sequence[int], axis: int = 0) -> list[Value]:
    length = x.shape[axis]
    spend(steps=length // max(sizes, 1) if isinstance(sizes, int) else len(sizes))
    starts = [*range(0, length, sizes)] if isinstance(sizes, int) else [0, *accumulate(sizes)][:-1]
    if not isinstance(sizes, int) and sum(sizes) != length:
        raise ValueError(f"parts of {sum(sizes)} numbers in all are split from {length}")
    return [sliced(x, axis, a, b) for a, b in zip(starts, [*starts[1:], length], strict=True)]


def with_rows(inputs: list[Node]) -> list[Node]:
    """A constant has one row, and some operations do not broadcast it."""
    other = next((node for node in inputs if not node.is_constant), None)
    return [
        emit("for_each_row", [node, other], *node.shape) if other and node.is_constant else node
        for node in inputs
    ]


def cat(values: Sequence[Value], axis: int = 0) -> Value:
    spend(steps=len(values))
    parts = [value for value in values if value.node.size] or [values[0]]
    axis, first = parts[0].axis(axis), parts[0].shape
    if any(_with_axis(part.shape, axis, [first[axis]]) != first for part in parts):
        raise ValueError(f"values of shapes {[p.shape for p in parts]} are joined")
    if len(parts) == 1:
        return parts[0]
    shape = _with_axis(first, axis, [sum(part.shape[axis] for part in parts)])
    inputs = [part.laid_out(around(part.shape, axis)[0]) for part in parts]
    return Value(emit("cat", with_rows(inputs), around(shape, axis)[1]), shape)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return cat([unsqueeze(value, axis) for value in values], axis)


def gather(x: Value, axis: int, index: Value) -> Value:
    index = from_the_start(index, x.shape[axis])
    inputs = with_rows([x.laid_out(x.shape), index.laid_out(index.shape)])
    return Value(emit("gather", inputs, x.axis(axis) + 1), index.shape)


def from_the_start(index: Value, length: int) -> Value:
    """A negative index counts from the end."""
    if index.node.is_constant and not (index.tensor < 0).any():
        return index
    return pointwise("where", pointwise("lt", index, 0), add(index, length), index)


def take(x: Value, axis: int, index: Value) -> Value:
    """The axis is replaced by those of `index`."""
    axis = x.axis(axis)
    shape = _with_axis(x.shape, axis, index.shape)
    flat = Value(index.node, (index.node.size,))
    if not index.node.is_constant:
        lengths, spread = (_with_axis(own, axis, flat.shape) for own in ((1,) * x.rank, x.shape))
        return Value(gather(x, axis, expand(reshape(flat, lengths), spread)).node, shape)
    if flat.shape == (1,):
        return Value(select(x, axis, int(index.tensor)).node, shape)
    layout, position = around(x.shape, axis)
    places = from_the_start(flat, x.shape[axis]).laid_out(flat.shape)
    return Value(emit("take", [x.laid_out(layout), places], position), shape)


def positions(shape: Sequence[int]) -> Value:
    spend(constants=size_of(shape))
    return constant(torch.arange(math.prod(shape)).reshape(tuple(shape)))


def rearranged(x: Value, move: Callable[[Any], Any]) -> Value:
    """Any way of picking numbers from `x`, as `move` does it to a tensor."""
    places = positions(x.shape).tensor
    with MemoryLimit():
        picked = move(places)
    return take(flatten(x), 0, constant(picked))


def overwritten(x: Value, places: Int[Tensor, "..."], new: Value) -> Value:
    """`x` with `new` at these of its `positions`."""
    spread = cast(expand(new, places.shape), x.dtype)
    if spread.node.size != places.numel():
        raise ValueError(f"a value of shape {new.shape} is written to {tuple(places.shape)}")
    order = positions([x.node.size]).tensor.clone()
    if order.equal(places.flatten()):
        return Value(spread.node, x.shape)
    order[places.flatten()] = len(order) + torch.arange(places.numel())
    return Value(take(cat([flatten(x), flatten(spread)]), 0, constant(order)).node, x.shape)


def repeat(x: Value, counts: Sequence[int]) -> Value:
    if size_of(counts) == 1 and 0 not in counts:
        return expand(x, counts)
    return rearranged(x, lambda at: at.repeat(*counts))


def pad(x: Value, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    """`widths` come in pairs, from the last axis back."""
    if not any(widths):
        return Value(x.node, x.shape)
    if mode != "constant":
        return rearranged(x, lambda at: functional.pad(at.double(), list(widths), mode).long())
    if len(widths) > 2 * x.rank:
        raise ValueError("more axes are padded than there are")
    node = emit("pad", [x.laid_out(x.shape)], tuple(widths), mode, float(value or 0))
    return Value(node, node.shape)


def arange(start: float, stop: float, step: float = 1) -> Value:
    spend(constants=max(math.ceil((stop - start) / step), 0))
    return constant(torch.arange(start, stop, step))


def one_hot(index: Value, count: int) -> Value:
    return cast(pointwise("eq", unsqueeze(index, -1), arange(0, count)), torch.int64)


def einsum(equation: str, values: Sequence[Value]) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms, letters = given.split(","), list(dict.fromkeys(result + given.replace(",", "")))
    if not arrow or "." in equation or any(len(set(term)) < len(term) for term in terms):
        raise nodes.unknown_operation(f"the einsum {equation}")
    total = constant(1.0)
    for term, value in zip(terms, values, strict=True):
        lengths = dict(zip(term, value.shape, strict=True))
        ordered = permute(value, [term.index(letter) for letter in letters if letter in term])
        total = mul(total, reshape(ordered, [lengths.get(n, 1) for n in letters]))
    summed = range(len(result), len(letters))
    return reduce("sum", total, summed) if summed else total
