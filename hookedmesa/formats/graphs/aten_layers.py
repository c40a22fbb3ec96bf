"""torch's layers by the names of their ATen operations."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import layout, modules
from hookedmesa.formats.graphs.arithmetic import along, pointwise, reduce
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.modules import Weight, activation
from hookedmesa.formats.graphs.nodes import Value, constant, unknown_operation
from hookedmesa.formats.graphs.recurrence import KINDS, Cell, recurrent_layers
from hookedmesa.policy.layers import ACTIVATIONS


def _elu(x: Value, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Value:
    inner = activation(nn.ELU, pointwise("mul", x, input_scale), float(alpha))
    if input_scale != 1:
        inner = pointwise("where", pointwise("gt", x, 0), x, inner)
    return pointwise("mul", inner, scale)


def _addmm(bias: Value, x: Value, weight: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    scaled = pointwise("mul", modules.matmul(x, weight), alpha)
    return pointwise("add", scaled, pointwise("mul", bias, beta))


def _convolution(x: Value, weight: Value, bias: Weight, *settings: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = settings[:6]
    if transposed:
        raise unknown_operation("a transposed convolution")
    return modules.convolution(x, weight, bias, stride, padding, dilation, groups)


def _max_pool(
    axes: int,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    gaps = modules.per_axis(dilation, axes)
    return modules.pool("Max", axes, x, kernel, stride, padding, dilation=gaps, ceil_mode=ceil_mode)


def _avg_pool(axes: int, x: Value, *settings: Any) -> Value:
    names = ("ceil_mode", "count_include_pad", "divisor_override")
    more = {k: v for k, v in zip(names, settings[3:], strict=False) if v is not None}
    return modules.pool("Avg", axes, x, *settings[:3], **more)


def _batch_norm(x: Value, weight: Weight, bias: Weight, *settings: Any) -> Value:
    mean, var, training, _, eps = settings[:5]
    if training or mean is None:
        raise InputError("its BatchNorm uses each batch's statistics. Export it after .eval().")
    return modules.batch_norm(x, weight, bias, mean, var, eps)


def _layer_norm(
    x: Value, shape: Any, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, _: Any = 0
) -> Value:
    return modules.layer_norm(x, shape, weight, bias, eps)


def _group_norm(
    x: Value, groups: int, weight: Weight = None, bias: Weight = None, eps: float = 1e-5, _: Any = 0
) -> Value:
    return modules.group_norm(x, groups, weight, bias, eps)


def rms_norm(x: Value, shape: Sequence[int], weight: Weight = None, eps: Any = None) -> Value:
    square = reduce("mean", pointwise("mul", x, x), range(-len(shape), 0), True)
    floor = torch.finfo(torch.float32).eps if eps is None else eps
    scaled = pointwise("mul", x, pointwise("rsqrt", pointwise("add", square, floor)))
    return scaled if weight is None else pointwise("mul", scaled, weight)


def _recurrent(kind: str, x: Value, state: Any, weights: Sequence[Value], *settings: Any) -> Any:
    has_biases, layers, _, _, bidirectional, batch_first = settings
    each, directions = 4 if has_biases else 2, 1 + bool(bidirectional)
    if len(weights) != each * layers * directions:
        raise unknown_operation("an LSTM with projections")
    cells = [Cell(kind, weights[start : start + each]) for start in range(0, len(weights), each)]
    flip = partial(layout.transpose, first=0, second=int(bool(batch_first)))
    states = state if kind == "lstm" else [state]
    output, *ends = recurrent_layers(cells, flip(x), states, directions)
    return flip(output), *ends


def _cell(kind: str, x: Value, state: Any, *weights: Weight) -> Any:
    parts = Cell(kind, weights)(x, state if kind == "lstm" else [state])
    return tuple(parts) if kind == "lstm" else parts[0]


def _bernoulli_loss(logits: Value, target: Value, *settings: Any) -> Value:
    """It is how a Bernoulli distribution computes a log probability."""
    if settings != (None, None, 0):
        raise unknown_operation("a weighted or averaged cross entropy")
    return pointwise("sub", activation(nn.Softplus, logits), pointwise("mul", logits, target))


def _attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Weight = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Value:
    scores = modules.matmul(query, layout.transpose(key, -2, -1))
    scores = pointwise("mul", scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        spend(constants=math.prod(scores.shape[-2:]))
        attn_mask = constant(torch.ones(scores.shape[-2:], dtype=torch.bool).tril())
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = pointwise("where", attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = pointwise("add", scores, attn_mask)
    return modules.matmul(along("softmax", scores, -1), value)


LAYERS: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, kind) for name, kind in ACTIVATIONS.items()},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), modules.matmul),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "_convolution_mode"), modules.convolution),
    **{f"max_pool{axes}d": partial(_max_pool, axes) for axes in (1, 2)},
    "max_pool2d_with_indices": lambda *args: (_max_pool(2, *args), None),
    "adaptive_max_pool2d": lambda x, lengths: (modules.adaptive_pool("Max", 2, x, lengths), None),
    "_adaptive_avg_pool2d": partial(modules.adaptive_pool, "Avg", 2),
    **{f"avg_pool{axes}d": partial(_avg_pool, axes) for axes in (1, 2)},
    **{f"adaptive_avg_pool{n}d": partial(modules.adaptive_pool, "Avg", n) for n in (1, 2)},
    **{kind: partial(_recurrent, kind) for kind in KINDS},
    **{f"{kind}_cell": partial(_cell, kind) for kind in KINDS},
    "leaky_relu": partial(activation, nn.LeakyReLU),
    "log_sigmoid": partial(activation, nn.LogSigmoid),
    "elu": _elu,
    "gelu": lambda x, approximate="none": activation(nn.GELU, x, approximate),
    "prelu": lambda x, slope: modules.prelu(x, layout.reshape(slope, (-1, *[1] * (x.rank - 2)))),
    "linear": modules.linear,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "embedding": lambda weight, index, *_: modules.embedding(weight, index),
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, var, _, eps: (
        modules.batch_norm(x, weight, bias, mean, var, eps),
    ),
    "layer_norm": _layer_norm,
    "native_layer_norm": lambda *args: (_layer_norm(*args),),
    "group_norm": _group_norm,
    "native_group_norm": lambda x, weight, bias, *sizes: (
        modules.group_norm(x, sizes[3], weight, bias, sizes[4]),
    ),
    "rms_norm": rms_norm,
    "binary_cross_entropy_with_logits": _bernoulli_loss,
    "scaled_dot_product_attention": _attention,
}
