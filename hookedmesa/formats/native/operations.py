"""The tensor operations that a stored `forward` may use. None reaches beyond its arguments."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ARITHMETIC = """
    add sub mul div true_divide neg pow sqrt rsqrt exp expm1 log log1p abs sign square reciprocal
    sin cos atan atan2 erf floor ceil round remainder clamp clip clamp_min clamp_max minimum maximum
    tanh sigmoid relu softmax log_softmax logsumexp matmul mm bmm addmm addcmul einsum lerp where
    eq ne lt le gt ge logical_and logical_or logical_not masked_fill nan_to_num
    sum mean prod var std norm amax amin max min argmax argmin cumsum cumprod
    fmod floor_divide trunc tan asin acos sinh cosh asinh atanh lgamma isnan isinf isfinite
    logical_xor any all
"""
_LAYOUT = """
    cat concat stack split chunk unbind reshape view view_as reshape_as flatten unflatten squeeze
    unsqueeze permute transpose t movedim swapaxes expand expand_as repeat narrow select gather
    index_select roll flip tril triu contiguous clone detach copy to type_as float double long int
    bool zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full new_tensor
    arange tensor as_tensor broadcast_tensors tile repeat_interleave hstack
"""
_LAYERS = """
    linear conv1d conv2d embedding one_hot normalize layer_norm group_norm rms_norm batch_norm
    leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish hardsigmoid relu6
    prelu glu logsigmoid pad max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_max_pool2d dropout scaled_dot_product_attention
"""
_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or"
_NAMES = [*_ARITHMETIC.split(), *_LAYOUT.split(), *_LAYERS.split()]
_NAMES += [f"{name}_" for name in _NAMES]
_NAMES += [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
_NAMES += [f"__{name}__" for name in "getitem setitem neg invert eq ne lt le gt ge".split()]  # noqa: SIM905
_OWNERS = {"torch": torch, "tensor": Tensor, "functional": functional}

OPERATIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(owner, name)
    for prefix, owner in _OWNERS.items()
    for name in _NAMES
    if callable(getattr(owner, name, None))
}
_NAME_OF = {function: name for name, function in OPERATIONS.items()}
_VIEWS = ("T", "mT", "data")
OPERATIONS |= {f"tensor.{name}": attrgetter(name) for name in _VIEWS}
# These neither tell nor change a tensor's values.
_QUERIES = {
    *(
        "shape",
        "size",
        "dim",
        "ndim",
        "ndimension",
        "numel",
        "__len__",
        "dtype",
        "device",
        "layout",
    ),
    *("is_floating_point", "is_nested", "is_cuda", "is_cpu", "requires_grad", "is_contiguous"),
    "_set_grad_enabled",
}


def plain_name(function: Any) -> str:
    """That of a function, or of the property that it reads."""
    name: str = getattr(function, "__name__", str(function))
    return str(function.__self__.__name__) if name == "__get__" else name


def is_query(function: Any) -> bool:
    return plain_name(function) in _QUERIES


def operation_name(function: Any) -> str | None:
    """Its key in `OPERATIONS`, if it has one."""
    return f"tensor.{name}" if (name := plain_name(function)) in _VIEWS else _NAME_OF.get(function)
