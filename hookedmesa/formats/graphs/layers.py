"""Operations that become torch modules, and so get hook points."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import ops
from hookedmesa.formats.graphs.budget import COPY_COST, size_of, spend
from hookedmesa.formats.graphs.nodes import MisfitError, Node, Shape, Value, emit, filled
from hookedmesa.formats.graphs.ops import add, is_all, mul, pointwise, product, reduce, squeezed

Weight = Value | None


def _with_weights(layer: nn.Module, weights: dict[str, Weight]) -> nn.Module:
    """Fill a module that was made on the meta device."""
    for name, weight in weights.items():
        if weight is not None:
            spend(constants=weight.node.size)
            values = weight.tensor.reshape(getattr(layer, name).shape)
            setattr(layer, name, nn.Parameter(values.float().contiguous().clone()))
    return layer


def layer_name(weight: Weight) -> str:
    """`actor.0` for the tensor `actor.0.weight`, and `rnn_l1` for `rnn.weight_ih_l1`."""
    path, _, last = ("" if weight is None else weight.node.name).rpartition(".")
    place = "".join(re.findall(r"_l[1-9]\d*|_reverse", last))
    return path + place if path and last.startswith("weight") else ""


def _apply(make: Callable[[], nn.Module], x: Value, row: Shape, **weights: Weight) -> Node:
    """The module takes rows of the shape `row`, of which `x` may hold several."""
    count = x.node.size // size_of(row)
    with torch.device("meta"):
        layer = make()
    given = tuple(weight and weight.node for weight in weights.values())
    options = tuple(getattr(layer, name) for name in getattr(layer, "__constants__", ()))
    op, several = ("layer", ()) if count == 1 else ("images", (count,))
    return emit(
        op,
        [x.laid_out((*several, *row))],
        *several,
        layer=lambda: _with_weights(layer, weights),
        identity=(f"{type(layer)}{options}", given),
        name=layer_name(weights.get("weight")),
    )


def _on_images(make: Callable[[], nn.Module], x: Value, axes: int, **weights: Weight) -> Value:
    node = _apply(make, x, x.shape[-axes - 1 :], **weights)
    return Value(node, (*x.shape[: -axes - 1], *node.shape[-axes - 1 :]))


def _vectors(x: Value, axes: int = 1) -> Shape:
    """The layout for a module that works on the last axes."""
    return (*(length for length in x.shape[:-axes] if length != 1), *x.shape[-axes:])


def activation(kind: type[nn.Module], x: Value, *settings: Any) -> Value:
    return Value(_apply(lambda: kind(*settings), x, x.node.shape), x.shape)


def prelu(x: Value, slope: Value) -> Value:
    """`slope` broadcasts against `x`."""
    row, count = squeezed(x.shape), slope.node.size
    if count == 1 or (count == row[0] and slope.shape[-len(row) :] == (count, *[1] * len(row[1:]))):
        return Value(_apply(lambda: nn.PReLU(count), x, row, weight=slope), x.shape)
    return pointwise("where", pointwise("lt", x, 0.0), mul(x, slope), x)


def linear(x: Value, weight: Value, bias: Weight = None) -> Value:
    if not weight.node.is_constant or x.node.is_constant or weight.rank != 2:
        result = product(x, ops.transpose(weight))
        return result if bias is None else add(result, bias)
    outputs, inputs = weight.shape
    if bias and not (bias.node.is_constant and bias.node.size == outputs and bias.rank < 2):
        return add(linear(x, weight), bias)
    if x.shape[-1:] != (inputs,):
        raise MisfitError(x, (*x.shape[:-1], inputs))
    shape = (*x.shape[:-1], outputs)
    spend(products=size_of(shape) * inputs)
    make = partial(nn.Linear, inputs, outputs, bias is not None)
    return Value(_apply(make, x, _vectors(x), weight=weight, bias=bias), shape)


def matmul(left: Value, right: Value) -> Value:
    if right.node.is_constant and right.rank == 2:
        return linear(left, ops.transpose(right))
    if left.node.is_constant and left.rank == 2 and right.rank <= 2:
        return ops.transpose(linear(ops.transpose(right), left))
    return product(left, right)


def per_axis(setting: Any, axes: int) -> Any:
    listed = (setting,) if isinstance(setting, int) else tuple(setting)
    size_of(listed)
    return listed * axes if len(listed) == 1 else listed


def _padded_size(row: Shape, padding: Sequence[int]) -> int:
    return size_of([n + 2 * more for n, more in zip(row[1:], padding, strict=True)])


def convolution(
    x: Value,
    weight: Value,
    bias: Weight = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    outputs, inputs, *kernel = weight.shape
    axes = len(kernel)
    if x.shape[-axes - 1 : -axes] != (inputs * groups,):
        raise MisfitError(x, (1, inputs * groups, *x.shape[-1:] * axes))
    row, strides, gaps = x.shape[-axes - 1 :], per_axis(stride, axes), per_axis(dilation, axes)
    if isinstance(padding, str):
        reach = [gap * length for gap, length in zip(gaps, kernel, strict=True)]
    else:
        padding = reach = per_axis(padding, axes)
    places = math.prod(
        -(-(n + 2 * more) // step) for n, more, step in zip(row[1:], reach, strides, strict=True)
    )
    # torch may copy out the padded image, and the patch under every place.
    copied = row[0] * max(places * size_of(kernel), _padded_size(row, reach))
    images = size_of(x.shape[: -axes - 1])
    spend(products=images * (places * weight.node.size + COPY_COST * copied))
    kind: Any = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}[axes]
    make = partial(kind, row[0], outputs, tuple(kernel), strides, padding, gaps, groups, bool(bias))
    return _on_images(make, x, axes, weight=weight, bias=bias)


def pool(kind: str, axes: int, x: Value, kernel: Any, stride: Any = (), *more: Any) -> Value:
    """`kind` is Max or Avg. `more` begins with the padding, as in the function of that name."""
    row, kernel = x.shape[-axes - 1 :], per_axis(kernel, axes)
    padding, strides = per_axis(more[0] if more else 0, axes), per_axis(stride or kernel, axes)
    size = row[0] * _padded_size(row, padding)
    spend(products=size * size_of(kernel) * size_of(x.shape[: -axes - 1]))
    rest = list(more[1:])
    if kind == "Max":
        # The module takes `return_indices` after the dilation.
        rest = [per_axis(rest[0] if rest else 1, axes), False, *rest[1:]]
    module = getattr(nn, f"{kind}Pool{axes:d}d")
    return _on_images(lambda: module(kernel, strides, padding, *rest), x, axes)


def adaptive_pool(kind: str, axes: int, x: Value, lengths: Any) -> Value:
    lengths = per_axis(lengths, axes)
    module = getattr(nn, f"Adaptive{kind}Pool{axes:d}d")
    spend(products=x.node.size * max(lengths))
    return _on_images(lambda: module(lengths), x, axes)


def layer_norm(
    x: Value, shape: Any, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, _: Any = 0
) -> Value:
    if x.shape[-len(shape) :] != tuple(shape):
        raise MisfitError(x, (*x.shape[: -len(shape)], *shape))
    row = _vectors(x, len(shape))
    weight, bias = weight or filled(shape, 1.0), bias or filled(shape, 0.0)
    made = _apply(lambda: nn.LayerNorm(list(shape), eps), x, row, weight=weight, bias=bias)
    return Value(made, x.shape)


def group_norm(
    x: Value, groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, _: Any = 0
) -> Value:
    row = x.shape[1:]
    weight, bias = weight or filled(row[:1], 1.0), bias or filled(row[:1], 0.0)
    made = _apply(lambda: nn.GroupNorm(groups, row[0], eps), x, row, weight=weight, bias=bias)
    return Value(made, x.shape)


def rms_norm(x: Value, shape: Sequence[int], weight: Weight = None, eps: Any = None) -> Value:
    square = reduce("mean", mul(x, x), range(-len(shape), 0), True)
    floor = torch.finfo(torch.float32).eps if eps is None else eps
    scaled = mul(x, pointwise("rsqrt", add(square, floor)))
    return scaled if weight is None else mul(scaled, weight)


def batch_norm(x: Value, tensors: Sequence[Any], eps: float) -> Value:
    """With its running statistics it is only a scale and a shift for each channel."""
    weight, bias, mean, var = tensors
    if x.shape[1:2] != mean.shape:
        raise MisfitError(x, (*x.shape[:1], *mean.shape, *x.shape[2:]))
    deviation = pointwise("sqrt", add(var, eps))
    for op, operand in (("sub", mean), ("div", deviation), ("mul", weight), ("add", bias)):
        if operand is not None:
            x = pointwise(op, x, ops.reshape(operand, (-1, *[1] * (x.rank - 2))))
    return x


def embedding(weight: Value, index: Value) -> Value:
    if index.node.is_constant or not weight.node.is_constant or weight.rank != 2:
        return ops.take(weight, 0, index)
    count, width = weight.shape
    shape, row = (*index.shape, width), tuple(n for n in index.shape if n != 1)
    made = _apply(lambda: nn.Embedding(count, width), index, row, weight=weight)
    return Value(made, shape)


_CELLS: dict[str, Callable[[int, int], nn.Module]] = {
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "rnn_tanh": partial(nn.RNNCell, nonlinearity="tanh"),
    "rnn_relu": partial(nn.RNNCell, nonlinearity="relu"),
}
KINDS = tuple(_CELLS)


def _or_zeros(state: Value | None, shape: Shape) -> Value:
    """Zeros may have been written out for a larger batch."""
    return filled(shape, 0.0) if state is None or is_all(state, 0) else state


class Cell:
    """`weights` are in torch's order: input, hidden, and then perhaps the bias of each."""

    def __init__(self, kind: str, weights: Sequence[Weight]) -> None:
        first, second, *biases = weights
        assert first is not None and second is not None
        self.inputs, self.width, self.name = first.shape[1], second.shape[1], layer_name(first)
        with torch.device("meta"):
            cell = _CELLS[kind](self.inputs, self.width)
        zeros = filled(first.shape[:1], 0.0)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        given = (first, second, *(bias or zeros for bias in biases or (None, None)))
        self.module = _with_weights(cell, dict(zip(names, given, strict=True)))
        self.op = "lstm" if kind == "lstm" else "layer"

    def __call__(self, x: Value, state: Sequence[Value]) -> list[Value]:
        widths = (self.inputs, *[self.width] * len(state))
        if x.node.is_constant:
            raise InputError("one of its recurrent layers does not read the observation.")
        nodes, state = [], [_or_zeros(part, (1, self.width)) for part in state]
        for value, width in zip((x, *state), widths, strict=True):
            if value.shape[-1] != width or value.node.size != width:
                raise MisfitError(value, (1, width))
            nodes.append(value.laid_out((width,)))
        spend(products=4 * self.width * sum(widths))
        inputs, cell = ops.with_rows(nodes), self.module
        node = emit(self.op, inputs, layer=lambda: cell, identity=cell, name=self.name)
        results = [node]
        if self.op == "lstm":
            results = [Node("item", node.example, (node,), (index,)) for index in (0, 1)]
        return [Value(result, (*x.shape[:-1], self.width)) for result in results]


def recurrent_layers(
    cells: Sequence[Cell], x: Value, states: Sequence[Value | None], directions: int
) -> list[Value]:
    """Stacked layers on (step, batch, input). Gives the outputs, then each part of the state."""
    wanted = (len(cells), 1, cells[0].width)
    if x.shape[1:] != (1, cells[0].inputs):
        raise MisfitError(x, (x.shape[0], 1, cells[0].inputs))
    starts = [_or_zeros(state, wanted) for state in states]
    for state in starts:
        if state.shape != wanted:
            raise MisfitError(state, wanted)
    steps, ends = [ops.squeeze(step, 0) for step in ops.split(x, 1)], []
    for first in range(0, len(cells), directions):
        passes = []
        for index, order in zip(range(first, first + directions), (1, -1), strict=False):
            parts, outputs = [ops.select(state, 0, index) for state in starts], []
            for step in steps[::order]:
                parts = cells[index](step, parts)
                outputs.append(parts[0])
            passes.append(outputs[::order])
            ends.append(parts)
        steps = [ops.cat(both, -1) for both in zip(*passes, strict=True)]
    return [ops.stack(steps), *map(ops.stack, zip(*ends, strict=True))]
