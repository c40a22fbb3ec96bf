"""All that a graph can do when it runs. Every tensor here has a row axis in front."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

UNARY = (
    *("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "erf", "sign"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh", "lgamma"),
    *("floor", "ceil", "round", "trunc", "isnan", "isinf", "isfinite", "logical_not"),
)
BINARY = (
    *("add", "sub", "mul", "div", "pow", "maximum", "minimum", "atan2", "remainder", "fmod"),
    *("floor_divide", "eq", "ne", "lt", "le", "gt", "ge"),
    *("logical_and", "logical_or", "logical_xor"),
)
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "any", "all")
ALONG_AN_AXIS = ("softmax", "log_softmax", "cumsum")
_OTHERS = ("where", "clamp", "nan_to_num", "matmul", "permute", "narrow")

_KERNELS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name)
        for name in (*UNARY, *BINARY, *REDUCTIONS, *ALONG_AN_AXIS, *_OTHERS)
    },
    # With no numbers in a row, -1 could stand for any count of rows.
    "reshape": lambda x, shape: x.reshape((1 if 0 in shape else -1, *shape)),
    "expand": lambda x, shape: x.expand((-1, *shape)),
    "for_each_row": lambda x, other, shape: x.expand((other.shape[0], *shape)),
    "cat": lambda *parts: torch.cat(parts[:-1], parts[-1]),
    "take": lambda x, index, axis: torch.index_select(x, axis, index[0]),
    "gather": lambda x, index, axis: torch.gather(x, axis, index),
    "pad": lambda x, widths, value: nn.functional.pad(x, widths, value=value),
    "float": lambda x: x.float(),
    "long": lambda x: x.long(),
    "bool": lambda x: x.bool(),
    "item": lambda pair, index: pair[index],
    # A draw from a Gaussian or from probabilities stands for its most likely result.
    "sample": lambda mean, std: mean,
    "draw": torch.argmax,
}


def compute(
    op: str, inputs: Sequence[Any], settings: Sequence[Any], layer: nn.Module | None
) -> Any:
    if layer is None:
        return _KERNELS[op](*inputs, *settings)
    if op == "images":
        return layer(inputs[0].flatten(0, 1)).unflatten(0, (-1, *settings))
    return layer(inputs[0], tuple(inputs[1:])) if op == "lstm" else layer(*inputs)
