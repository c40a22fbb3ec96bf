"""Operations that become torch modules, and so get hook points."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from hookedmesa.formats.graphs import layout
from hookedmesa.formats.graphs.arithmetic import pointwise, product, squeezed
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import MisfitError, Shape, Value, emit, filled

Weight = Value | None


def with_weights(layer: nn.Module, weights: dict[str, Weight]) -> nn.Module:
    """Fill a module that was made on the meta device."""
    for name, weight in weights.items():
        if weight is None:
            setattr(layer, name, None)
            continue
        spend(constants=weight.node.size)
        old = getattr(layer, name)
        values = weight.tensor.reshape(old.shape).float().contiguous().clone()
        setattr(layer, name, nn.Parameter(values) if isinstance(old, nn.Parameter) else values)
    return layer


def layer_name(weight: Weight) -> str:
    """`actor.0` for the tensor `actor.0.weight`."""
    path, _, last = ("" if weight is None else weight.node.name).rpartition(".")
    return path if last.startswith("weight") else ""


def _apply(
    make: Callable[[], nn.Module], x: Value, row: Shape, size: int = 0, **weights: Weight
) -> Value:
    """The result has the shape of one of the module's rows, of which `x` may hold several."""
    count = x.node.size // size_of(row)
    with torch.device("meta"):
        layer = make()
    given = tuple(None if weight is None else weight.node for weight in weights.values())
    options = tuple(getattr(layer, name) for name in getattr(layer, "__constants__", ()))
    node = emit(
        "layer" if count == 1 else "images",
        [x.laid_out(row if count == 1 else (count, *row))],
        *[count] * (count != 1),
        size=size * count,
        layer=lambda: with_weights(layer, weights),
        identity=(f"{type(layer)}{options}", given),
        name=layer_name(weights.get("weight")),
    )
    return Value(node, node.shape[count != 1 :])


def _vectors(x: Value, axes: int = 1) -> Shape:
    """The layout for a module that works on the last axes."""
    return (*(length for length in x.shape[:-axes] if length != 1), *x.shape[-axes:])


def activation(kind: type[nn.Module], x: Value, *settings: Any) -> Value:
    return Value(_apply(lambda: kind(*settings), x, x.node.shape).node, x.shape)


def prelu(x: Value, slope: Value) -> Value:
    """`slope` broadcasts against `x`."""
    row, count = squeezed(x.shape), slope.node.size
    if count == 1 or (count == row[0] and slope.shape[-len(row) :] == (count, *[1] * len(row[1:]))):
        return Value(_apply(lambda: nn.PReLU(count), x, row, weight=slope).node, x.shape)
    return pointwise("where", pointwise("lt", x, 0.0), pointwise("mul", x, slope), x)


def linear(x: Value, weight: Value, bias: Weight = None) -> Value:
    if not weight.node.is_constant or x.node.is_constant or weight.rank != 2:
        result = product(x, layout.transpose(weight))
        return result if bias is None else pointwise("add", result, bias)
    outputs, inputs = weight.shape
    if bias and not (bias.node.is_constant and bias.node.size == outputs and bias.rank < 2):
        return pointwise("add", linear(x, weight), bias)
    if x.shape[-1:] != (inputs,):
        raise MisfitError(x, (*x.shape[:-1], inputs))
    shape = (*x.shape[:-1], outputs)
    spend(products=size_of(shape) * inputs)
    made = _apply(
        lambda: nn.Linear(inputs, outputs), x, _vectors(x), size_of(shape), weight=weight, bias=bias
    )
    return Value(made.node, shape)


def matmul(left: Value, right: Value) -> Value:
    if right.node.is_constant and right.rank == 2:
        return linear(left, layout.transpose(right))
    if left.node.is_constant and left.rank == 2 and right.rank <= 2:
        return layout.transpose(linear(layout.transpose(right), left))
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
    padded = _padded_size(row, reach)
    places = math.prod(
        -(-(n + 2 * more) // step) for n, more, step in zip(row[1:], reach, strides, strict=True)
    )
    # torch may copy out the patch under every place.
    patches = places * size_of(x.shape[: -axes - 1])
    spend(products=patches * (weight.node.size + 256 * row[0] * size_of(kernel)))
    kind: Any = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}[axes]
    made = _apply(
        lambda: kind(row[0], outputs, tuple(kernel), strides, padding, gaps, groups),
        x,
        row,
        max(places * outputs, padded * row[0]),
        weight=weight,
        bias=bias,
    )
    return Value(made.node, (*x.shape[: -axes - 1], *made.shape))


def pool(
    kind: str, axes: int, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, **more: Any
) -> Value:
    """`kind` is Max or Avg."""
    row, kernel, padding = x.shape[-axes - 1 :], per_axis(kernel, axes), per_axis(padding, axes)
    size = row[0] * _padded_size(row, padding)
    spend(products=size * size_of(kernel) * size_of(x.shape[: -axes - 1]))
    module = getattr(nn, f"{kind}Pool{axes:d}d")
    strides = per_axis(stride or kernel, axes)
    made = _apply(lambda: module(kernel, strides, padding, **more), x, row, size)
    return Value(made.node, (*x.shape[: -axes - 1], *made.shape))


def adaptive_pool(kind: str, axes: int, x: Value, lengths: Any) -> Value:
    row, lengths = x.shape[-axes - 1 :], per_axis(lengths, axes)
    module = getattr(nn, f"Adaptive{kind}Pool{axes:d}d")
    spend(products=x.node.size * max(lengths))
    made = _apply(lambda: module(lengths), x, row, row[0] * size_of(lengths))
    return Value(made.node, (*x.shape[: -axes - 1], *made.shape))


def layer_norm(x: Value, shape: Sequence[int], weight: Weight, bias: Weight, eps: float) -> Value:
    if x.shape[-len(shape) :] != tuple(shape):
        raise MisfitError(x, (*x.shape[: -len(shape)], *shape))
    row = _vectors(x, len(shape))
    weight, bias = weight or filled(shape, 1.0), bias or filled(shape, 0.0)
    made = _apply(lambda: nn.LayerNorm(list(shape), eps), x, row, weight=weight, bias=bias)
    return Value(made.node, x.shape)


def group_norm(x: Value, groups: int, weight: Weight, bias: Weight, eps: float) -> Value:
    row = x.shape[1:]
    made = _apply(lambda: nn.GroupNorm(groups, row[0], eps), x, row, weight=weight, bias=bias)
    return Value(made.node, x.shape)


def batch_norm(
    x: Value, weight: Weight, bias: Weight, mean: Value, var: Value, eps: float
) -> Value:
    """With its running statistics it is only a scale and a shift for each channel."""
    if x.shape[1:2] != mean.shape:
        raise MisfitError(x, (*x.shape[:1], *mean.shape, *x.shape[2:]))
    deviation = pointwise("sqrt", pointwise("add", var, eps))
    for op, operand in (("sub", mean), ("div", deviation), ("mul", weight), ("add", bias)):
        if operand is not None:
            x = pointwise(op, x, layout.reshape(operand, (-1, *[1] * (x.rank - 2))))
    return x


def embedding(weight: Value, index: Value) -> Value:
    if index.node.is_constant or not weight.node.is_constant or weight.rank != 2:
        return layout.take(weight, 0, index)
    count, width = weight.shape
    shape, row = (*index.shape, width), tuple(n for n in index.shape if n != 1)
    made = _apply(lambda: nn.Embedding(count, width), index, row, size_of(shape), weight=weight)
    return Value(made.node, shape)
