"""Operations that only move a value's numbers about."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from hookedmesa.formats.graphs.arithmetic import (
    aligned,
    around,
    broadcast_shape,
    cast,
    pointwise,
    reduce,
    squeezed,
)
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import (
    MisfitError,
    Node,
    Value,
    constant,
    emit,
    unknown_operation,
)

# The batch size that a file's shapes spell out, while it is followed on one observation.
written_batch: ContextVar[int] = ContextVar("written_batch", default=1)


def _for_one_row(x: Value, shape: list[int]) -> list[int]:
    batch = written_batch.get()
    if batch == 1 or x.node.is_constant or math.prod(shape) == x.node.size:
        return shape
    multiples = [axis for axis, n in enumerate(shape) if n > 0 and n % batch == 0]
    if -1 in shape:
        multiples = [axis for axis in multiples if shape[axis] == batch and axis < shape.index(-1)]
    return [n // batch if [axis] == multiples[:1] else n for axis, n in enumerate(shape)]


def reshape(x: Value, shape: Sequence[int]) -> Value:
    size_of([abs(length) for length in shape])
    wanted = _for_one_row(x, list(shape))
    if -1 in wanted:
        wanted[wanted.index(-1)] = x.node.size // -math.prod(wanted)
    if min(wanted, default=0) < 0 or math.prod(wanted) != x.node.size:
        raise MisfitError(x, (1, abs(math.prod(shape))))
    return Value(x.node, tuple(wanted))


def flatten(x: Value, first: int = 0, last: int = -1) -> Value:
    start, stop = x.axis(first), x.axis(last) + 1
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def unsqueeze(x: Value, axis: int) -> Value:
    at = range(x.rank + 1)[axis]
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def squeeze(x: Value, axes: int | Sequence[int] | None = None) -> Value:
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = {x.axis(axis) for axis in listed}
    return reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen])


def permute(x: Value, axes: Sequence[int]) -> Value:
    order = [x.axis(axis) for axis in axes]
    if sorted(order) != list(range(x.rank)):
        raise ValueError(f"{order} is no order of {x.rank} axes")
    moved, node = [axis for axis in order if x.shape[axis] != 1], x.node
    if moved != sorted(moved):
        positions = (0, *(sorted(moved).index(axis) + 1 for axis in moved))
        node = emit("permute", [x.laid_out(squeezed(x.shape))], positions)
    return Value(node, tuple(x.shape[axis] for axis in order))


def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permute(x, order)


def move_axis(x: Value, start: int, end: int) -> Value:
    order = list(range(x.rank))
    order.insert(x.axis(end), order.pop(start))
    return permute(x, order)


def expand(x: Value, shape: Sequence[int]) -> Value:
    """Both shapes are broadcast, and -1 keeps a length."""
    size_of([abs(length) for length in shape])
    wanted = broadcast_shape([x, Value(x.node, tuple(1 if n == -1 else n for n in shape))])
    if math.prod(wanted) == x.node.size:
        return Value(x.node, wanted)
    node = emit("expand", [x.laid_out(aligned(x, wanted))], squeezed(wanted), size=size_of(wanted))
    return Value(node, wanted)


def sliced(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    axis = x.axis(axis)
    chosen = range(x.shape[axis])[start:stop:step]
    if chosen == range(x.shape[axis]):
        return x
    if step != 1 and chosen:
        return take(x, axis, constant(torch.arange(chosen.start, chosen.stop, step)))
    layout, position = around(x.shape, axis)
    node = emit("narrow", [x.laid_out(layout)], position, chosen.start * bool(chosen), len(chosen))
    return Value(node, (*x.shape[:axis], len(chosen), *x.shape[axis + 1 :]))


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


def with_rows(nodes: list[Node]) -> list[Node]:
    """A constant has one row, and some kernels do not broadcast it."""
    other = next((node for node in nodes if not node.is_constant), None)
    return [
        emit("for_each_row", [node, other], node.shape) if other and node.is_constant else node
        for node in nodes
    ]


def cat(values: Sequence[Value], axis: int = 0) -> Value:
    spend(steps=len(values))
    parts = [value for value in values if value.node.size] or [values[0]]
    axis, first = parts[0].axis(axis), parts[0].shape
    if any((*p.shape[:axis], first[axis], *p.shape[axis + 1 :]) != first for p in parts):
        raise ValueError(f"values of shapes {[p.shape for p in parts]} are joined")
    if len(parts) == 1:
        return parts[0]
    shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
    nodes = [part.laid_out(around(part.shape, axis)[0]) for part in parts]
    return Value(emit("cat", with_rows(nodes), around(shape, axis)[1], size=size_of(shape)), shape)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return cat([unsqueeze(value, axis) for value in values], axis)


def gather(x: Value, axis: int, index: Value) -> Value:
    nodes = [value.laid_out(value.shape) for value in (x, index)]
    return Value(emit("gather", with_rows(nodes), x.axis(axis) + 1), index.shape)


def from_the_start(index: Value, length: int) -> Value:
    """A negative index counts from the end."""
    if index.node.is_constant and not (index.tensor < 0).any():
        return index
    return pointwise("where", pointwise("lt", index, 0), pointwise("add", index, length), index)


def take(x: Value, axis: int, index: Value) -> Value:
    """The axis is replaced by those of `index`."""
    axis = x.axis(axis)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    flat = from_the_start(Value(index.node, (index.node.size,)), x.shape[axis])
    if not index.node.is_constant:
        lengths = [flat.shape[0] if at == axis else 1 for at in range(x.rank)]
        spread = [flat.shape[0] if at == axis else n for at, n in enumerate(x.shape)]
        return Value(gather(x, axis, expand(reshape(flat, lengths), spread)).node, shape)
    if flat.shape == (1,):
        return Value(select(x, axis, int(index.tensor)).node, shape)
    layout, position = around(x.shape, axis)
    nodes = [x.laid_out(layout), flat.laid_out(flat.shape)]
    return Value(emit("take", nodes, position, size=size_of(shape)), shape)


def positions(shape: Sequence[int]) -> Value:
    spend(constants=size_of(shape))
    return constant(torch.arange(math.prod(shape)).reshape(tuple(shape)))


def rearranged(x: Value, move: Callable[[Any], Any], growth: int = 1) -> Value:
    """Any way of picking numbers from `x`, which gives at most `growth` times as many."""
    spend(constants=size_of(x.shape) * growth)
    return take(flatten(x), 0, constant(move(positions(x.shape).tensor)))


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
    return rearranged(x, lambda at: at.repeat(*counts), size_of(counts))


def pad(x: Value, widths: Sequence[int], mode: str = "constant", value: Any = None) -> Value:
    """`widths` come in pairs, from the last axis back."""
    if not any(widths):
        return x
    added = [max(a, 0) + max(b, 0) for a, b in zip(widths[::2], widths[1::2], strict=True)]
    size = size_of([n + more for n, more in zip(x.shape[::-1], added + [0] * x.rank, strict=False)])
    if mode != "constant":
        growth = -(-size // size_of(x.shape))
        return rearranged(
            x, lambda at: torch.nn.functional.pad(at.double(), list(widths), mode).long(), growth
        )
    if len(added) > x.rank:
        raise ValueError("more axes are padded than there are")
    node = emit("pad", [x.laid_out(x.shape)], tuple(widths), float(value or 0), size=size)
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
        raise unknown_operation(f"the einsum {equation}")
    total = constant(1.0)
    for term, value in zip(terms, values, strict=True):
        lengths = dict(zip(term, value.shape, strict=True))
        ordered = permute(value, [term.index(letter) for letter in letters if letter in term])
        total = pointwise("mul", total, reshape(ordered, [lengths.get(n, 1) for n in letters]))
    summed = range(len(result), len(letters))
    return reduce("sum", total, summed) if summed else total
