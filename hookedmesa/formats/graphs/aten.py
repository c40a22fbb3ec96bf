"""torch's own operations by name, as TorchScript and torch.export write them.

Each takes the arguments of its ATen schema, so one that it does not know stops the load.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import layers, ops
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.layers import KINDS, Cell, Weight, activation, recurrent_layers
from hookedmesa.formats.graphs.nodes import Value, constant, filled, unknown_operation
from hookedmesa.formats.graphs.ops import add, along, cast, clamp, div, mul, pointwise, reduce, sub
from hookedmesa.formats.graphs.program import ALONG_AN_AXIS, BINARY, REDUCTIONS, UNARY
from hookedmesa.policy.layers import ACTIVATIONS

_REGROUPING = "t transpose swapaxes movedim permute numpy_T mT squeeze unsqueeze flatten"
# These share their numbers with their first argument.
VIEWS: dict[str, Callable[..., Any]] = {
    **{name: partial(ops.viewed, getattr(torch.ops.aten, name)) for name in _REGROUPING.split()},
    **dict.fromkeys(("view", "_unsafe_view", "reshape"), ops.reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda x, other: ops.reshape(x, other.shape)),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), ops.split),
    **dict.fromkeys(
        ("chunk", "unsafe_chunk"), lambda x, n, dim=0: ops.split(x, -(-x.shape[dim] // n), dim)
    ),
    **dict.fromkeys(("expand", "broadcast_to"), lambda x, size, **_: ops.expand(x, size)),
    "atleast_2d": partial(ops.viewed, torch.atleast_2d),
    "contiguous": lambda x, **_: Value(x.node, x.shape),
    "unflatten": ops.unflatten,
    "select": ops.select,
    "slice": lambda x, dim=0, start=None, end=None, step=1: ops.sliced(x, dim, start, end, step),
    "narrow": lambda x, dim, start, n: ops.sliced(ops.sliced(x, dim, start, None), dim, 0, n),
    "unbind": lambda x, dim=0: [ops.squeeze(part, dim) for part in ops.split(x, 1, dim)],
    "expand_as": lambda x, other: ops.expand(x, other.shape),
}


def _elu(x: Value, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Value:
    if input_scale != 1:
        raise unknown_operation("an ELU that scales its input")
    return mul(activation(nn.ELU, x, float(alpha)), scale)


def _addmm(bias: Value, x: Value, weight: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return add(mul(layers.matmul(x, weight), alpha), mul(bias, beta))


def _convolution(x: Value, weight: Value, bias: Weight, *settings: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = settings[:6]
    if transposed:
        raise unknown_operation("a transposed convolution")
    return layers.convolution(x, weight, bias, stride, padding, dilation, groups)


def _batch_norm(x: Value, *args: Any) -> Value:
    *tensors, training, _, eps, _ = args
    if training:
        raise InputError("its BatchNorm uses each batch's statistics. Export it after .eval().")
    return layers.batch_norm(x, tensors, eps)


def _recurrent(kind: str, x: Value, state: Any, weights: Sequence[Value], *settings: Any) -> Any:
    has_biases, depth, _, _, bidirectional, batch_first = settings
    count, directions = 4 if has_biases else 2, 1 + bool(bidirectional)
    if len(weights) != count * depth * directions:
        raise unknown_operation("an LSTM with projections")
    cells = [Cell(kind, weights[start : start + count]) for start in range(0, len(weights), count)]
    flip = partial(ops.transpose, first=0, second=int(bool(batch_first)))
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
    return sub(activation(nn.Softplus, logits), mul(logits, target))


def _attention(query: Value, key: Value, value: Value, *settings: Any, scale: Any = None) -> Value:
    mask, _, is_causal = (*settings, None, None, None)[:3]
    scores = layers.matmul(query, ops.transpose(key, -2, -1))
    scores = mul(scores, query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        spend(constants=math.prod(scores.shape[-2:]))
        mask = constant(torch.ones(scores.shape[-2:], dtype=torch.bool).tril())
    if mask is not None and mask.dtype == torch.bool:
        scores = pointwise("where", mask, scores, -math.inf)
    elif mask is not None:
        scores = add(scores, mask)
    pattern = along("softmax", scores, -1)
    if mask is not None and not is_causal:
        # A query that may attend to nothing gets nothing, as in torch's own kernels.
        is_blind = pointwise("eq", reduce("amax", scores, -1, True), -math.inf)
        pattern = pointwise("where", is_blind, 0.0, pattern)
    return layers.matmul(pattern, value)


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
    wanted = kind.dtype if isinstance(kind, Value) else x.dtype if kind is None else DTYPES[kind]
    # Here a double is held as a float, but in torch the change of type makes a copy.
    copies = copy or wanted != x.dtype or [arg for arg in args if type(arg) is bool][1:2] == [True]
    return Value(cast(x, wanted).node, x.shape) if copies else x


def _full(shape: Sequence[int], value: Any, dtype: int | None = None, **_: Any) -> Value:
    return filled(shape, value, None if dtype is None else DTYPES[dtype])


def _full_like(x: Value, shape: Sequence[int], value: Any, dtype: Any = None, **_: Any) -> Value:
    return filled(shape, value, x.dtype if dtype is None else DTYPES[dtype])


def _tensor(values: Any, dtype: int | None = None, **_: Any) -> Value:
    if isinstance(values, list | tuple):
        return _typed(ops.stack([_tensor(item) for item in values]), dtype)
    return _typed(constant(values), dtype)


def _sum(op: str, a: Any, b: Any, alpha: Any = 1) -> Value:
    return pointwise(op, a, b if alpha == 1 else mul(b, alpha))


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
    centred = sub(x, reduce("mean", x, dim, True))
    total = reduce("sum", mul(centred, centred), dim, keepdim)
    count = x.node.size // total.node.size
    return div(total, float(count - (unbiased if correction is None else correction)))


def _norm(x: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return ops.norm(_typed(x, dtype), 2 if p is None else p, dim, keepdim)


def _logical(op: str, *values: Value) -> Value:
    if any(value.dtype != torch.bool for value in values):
        raise unknown_operation("a bitwise operation on integers")
    return pointwise(op, *values)


def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    key: list[Any] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            # A mask would hide the size of the result until it is made.
            key += index.tensor.nonzero(as_tuple=True)
        else:
            key.append(slice(None) if index is None else index.tensor)
    return ops.rearranged(x, lambda at: at[tuple(key)])


def _index_put(x: Value, indices: Sequence[Value | None], new: Value, sums: bool = False) -> Value:
    if sums:
        raise unknown_operation("index_put with accumulate")
    mask, *others = indices
    if mask and not others and (mask.dtype, mask.shape, new.node.size) == (torch.bool, x.shape, 1):
        return pointwise("where", mask, new, x)
    return ops.overwritten(x, _index(ops.positions(x.shape), indices).tensor, new)


def _scatter(view: str, x: Value, new: Value, *args: Any) -> Value:
    return ops.overwritten(x, VIEWS[view](ops.positions(x.shape), *args).tensor, new)


def _broadcast(values: Sequence[Value]) -> list[Value]:
    shape = ops.broadcast_shape(values)
    return [ops.expand(value, shape) for value in values]


def _copy(x: Value, new: Any, non_blocking: bool = False) -> Value:
    return cast(ops.expand(constant(new), x.shape), x.dtype)


def _normal(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Value:
    shape = size or ops.broadcast_shape([constant(mean), constant(std)])
    return ops.gaussian(mean, std, shape)


def _arange(*bounds: float, dtype: int | None = None, **_: Any) -> Value:
    return _typed(ops.arange(*((0, *bounds) if len(bounds) == 1 else bounds)), dtype)


def _glu(x: Value, dim: int = -1) -> Value:
    values, gates = ops.split(x, x.shape[dim] // 2, dim)
    return mul(values, activation(nn.Sigmoid, gates))


def _picked(method: str, x: Value, *args: Any, **keywords: Any) -> Value:
    return ops.rearranged(x, lambda at: getattr(at, method)(*args, **keywords))


def _cross(a: Value, b: Value, dim: int = -1) -> Value:
    roll = partial(_picked, "roll", dims=dim)
    return sub(mul(roll(a, -1), roll(b, 1)), mul(roll(a, 1), roll(b, -1)))


# An operation that returns its very argument stands for the same tensor.
ATEN: dict[str, Callable[..., Any]] = {
    **{name: partial(activation, kind) for name, kind in ACTIVATIONS.items()},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), layers.matmul),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "_convolution_mode"), layers.convolution),
    **{f"max_pool{axes}d": partial(layers.pool, "Max", axes) for axes in (1, 2)},
    "max_pool2d_with_indices": lambda *args: (layers.pool("Max", 2, *args), None),
    "adaptive_max_pool2d": lambda x, lengths: (layers.adaptive_pool("Max", 2, x, lengths), None),
    "_adaptive_avg_pool2d": partial(layers.adaptive_pool, "Avg", 2),
    **{f"avg_pool{axes}d": partial(layers.pool, "Avg", axes) for axes in (1, 2)},
    **{f"adaptive_avg_pool{n}d": partial(layers.adaptive_pool, "Avg", n) for n in (1, 2)},
    **{kind: partial(_recurrent, kind) for kind in KINDS},
    **{f"{kind}_cell": partial(_cell, kind) for kind in KINDS},
    "leaky_relu": partial(activation, nn.LeakyReLU),
    "log_sigmoid": partial(activation, nn.LogSigmoid),
    "elu": _elu,
    "gelu": lambda x, approximate="none": activation(nn.GELU, x, approximate),
    "prelu": lambda x, slope: layers.prelu(x, ops.reshape(slope, (-1, *[1] * (x.rank - 2)))),
    "linear": layers.linear,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "embedding": lambda weight, index, *_: layers.embedding(weight, index),
    "batch_norm": _batch_norm,
    "_native_batch_norm_legit_no_training": lambda x, *a: (layers.batch_norm(x, a[:4], a[5]),),
    "layer_norm": layers.layer_norm,
    "native_layer_norm": lambda *args: (layers.layer_norm(*args),),
    "group_norm": layers.group_norm,
    "native_group_norm": lambda x, weight, bias, *sizes: (
        layers.group_norm(x, sizes[3], weight, bias, sizes[4]),
    ),
    "rms_norm": layers.rms_norm,
    "binary_cross_entropy_with_logits": _bernoulli_loss,
    "scaled_dot_product_attention": _attention,
    **{name: partial(pointwise, name) for name in f"{UNARY} {BINARY} where".split()},
    **{name: partial(_reduce, name) for name in REDUCTIONS.split()},
    **{
        prefix + name: lambda x, dim, dtype=None, op=name: along(op, _typed(x, dtype or None), dim)
        for name in ALONG_AN_AXIS.split()
        for prefix in ("", "_")
    },
    **{
        form.format(name): partial(_logical, f"logical_{name}")
        for name in ("and", "or", "xor", "not")
        for form in ("__{}__", "bitwise_{}")
    },
    **dict.fromkeys(("detach", "alias", "cpu", "data", "lift_fresh"), lambda x: x),
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), lambda x, p, train: x),
    **dict.fromkeys(("clone", "lift_fresh_copy"), lambda x, **_: Value(x.node, x.shape)),
    **dict.fromkeys(("cat", "concat", "concatenate"), ops.cat),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: clamp(x, min, max)),
    **dict.fromkeys(("norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("tensor", "as_tensor", "scalar_tensor", "NumToTensor"), _tensor),
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"{name}_scatter": partial(_scatter, name) for name in ("slice", "select")},
    **dict.fromkeys(("to", "type_as"), _to),
    **dict.fromkeys(("div", "true_divide"), ops.divide),
    "_to_copy": partial(_to, copy=True),
    "rsub": lambda a, b, alpha=1: _sum("sub", b, a, alpha),
    "square": lambda x: mul(x, x),
    "addcmul": lambda x, a, b, value=1: _sum("add", x, mul(a, b), value),
    "lerp": lambda a, b, weight: _sum("add", a, mul(sub(b, a), weight)),
    "glu": _glu,
    "linalg_cross": _cross,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "nan_to_num": partial(ops.each, "nan_to_num"),
    "masked_fill": lambda x, mask, new: pointwise("where", mask, cast(constant(new), x.dtype), x),
    "var": _variance,
    "std": lambda *args, **options: ops.each("sqrt", _variance(*args, **options)),
    "stack": ops.stack,
    "hstack": lambda values: ops.cat(values, int(values[0].rank > 1)),
    "broadcast_tensors": _broadcast,
    "gather": lambda x, dim, index, sparse_grad=False: ops.gather(x, dim, index),
    "index_select": lambda x, dim, index: ops.take(x, dim, ops.flatten(index)),
    "index": _index,
    "index_put": _index_put,
    **{name: partial(_picked, name) for name in ("flip", "roll", "repeat_interleave")},
    "triu": lambda x, diagonal=0: constant(x.tensor.triu(diagonal)),
    "tril": lambda x, diagonal=0: constant(x.tensor.tril(diagonal)),
    "repeat": ops.repeat,
    "tile": lambda x, counts: ops.repeat(x, [*[1] * (x.rank - len(counts)), *counts]),
    "einsum": lambda equation, values, path=None: ops.einsum(equation, values),
    "pad": ops.pad,
    "constant_pad_nd": lambda x, widths, value=0: ops.pad(x, widths, "constant", value),
    "one_hot": ops.one_hot,
    "arange": _arange,
    **dict.fromkeys(("copy", "fill"), _copy),
    "zero": lambda x: filled(x.shape, 0, x.dtype),
    "full": _full,
    "full_like": lambda x, value, **options: _full_like(x, x.shape, value, **options),
    "new_full": _full_like,
    "normal": _normal,
    "normal_": lambda x, mean=0.0, std=1.0, **_: _normal(mean, std, x.shape),
    "randn": lambda size, **_: ops.noise(size),
    "randn_like": lambda x, **_: ops.noise(x.shape),
    "rand": lambda size, **_: ops.noise(size, "uniform"),
    "rand_like": lambda x, **_: ops.noise(x.shape, "uniform"),
    "multinomial": lambda x, count, replacement=False, **_: ops.draw(x, count),
}
for _name, _number in (("zeros", 0.0), ("ones", 1.0), ("empty", 0.0)):
    ATEN |= {
        _name: partial(_full, value=_number),
        f"new_{_name}": partial(_full_like, value=_number),
        f"{_name}_like": partial(ATEN["full_like"], value=_number),
    }
