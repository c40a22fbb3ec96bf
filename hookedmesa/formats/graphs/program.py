"""The one form in which a network from a file runs: a list of calls, as JSON.

A call is to one of the module's own layers, or to an operation in `OPERATIONS`, none of which
reaches beyond its arguments. Exported graphs are read into this form, and `save_policy` stores it.
"""

import hashlib
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from hookedmesa.errors import InputError
from hookedmesa.policy.trees import Tree, leaves

Json = Any
UNARY = """
    neg abs exp expm1 log log1p sqrt rsqrt reciprocal erf sign sin cos tan asin acos atan sinh cosh
    asinh atanh lgamma floor ceil round trunc isnan isinf isfinite logical_not
"""
BINARY = """
    add sub mul div pow maximum minimum atan2 remainder fmod floor_divide eq ne lt le gt ge
    logical_and logical_or logical_xor
"""
REDUCTIONS = "sum mean prod amax amin argmax argmin logsumexp any all"
ALONG_AN_AXIS = "softmax log_softmax cumsum"
_OTHERS = """
    true_divide square clamp clip clamp_min clamp_max where masked_fill nan_to_num lerp addcmul
    matmul mm bmm addmm einsum var std norm max min cumprod

    cat concat stack hstack split chunk unbind reshape view view_as reshape_as flatten unflatten
    squeeze unsqueeze permute transpose t movedim swapaxes expand expand_as broadcast_tensors repeat
    tile narrow select gather index_select roll flip tril triu contiguous clone detach copy to
    type_as float double long int bool zeros ones full zeros_like ones_like full_like new_zeros
    new_ones new_full new_tensor arange tensor as_tensor

    linear conv1d conv2d embedding one_hot normalize layer_norm group_norm rms_norm batch_norm tanh
    sigmoid relu leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish relu6
    hardsigmoid prelu glu logsigmoid pad max_pool1d max_pool2d avg_pool1d avg_pool2d dropout
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d scaled_dot_product_attention
"""
_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or"
_SPECIAL = "getitem setitem neg invert eq ne lt le gt ge"
_NAMES = f"{UNARY} {BINARY} {REDUCTIONS} {ALONG_AN_AXIS} {_OTHERS}".split()
_NAMES += [f"{name}_" for name in _NAMES]
_NAMES += [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
_NAMES += [f"__{name}__" for name in _SPECIAL.split()]
OPERATIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(owner, name)
    for prefix, owner in {"torch": torch, "tensor": Tensor, "functional": nn.functional}.items()
    for name in _NAMES
    if callable(getattr(owner, name, None))
}
_NAME_OF = {function: name for name, function in OPERATIONS.items()}
_VIEWS = ("T", "mT", "data")
OPERATIONS |= {f"tensor.{name}": attrgetter(name) for name in _VIEWS}
# These neither tell nor change a tensor's values.
QUERIES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "__len__", "dtype", "device"),
    *("layout", "is_floating_point", "is_nested", "is_cuda", "is_cpu", "requires_grad"),
    *("is_contiguous", "_set_grad_enabled"),
}
# How a tensor's numbers are held, as `to` takes it.
_HELD_AS = ("float32", "float64", "int64", "int32", "uint8", "bool", "contiguous_format")
_DTYPES = {f"torch.{name}": getattr(torch, name) for name in _HELD_AS}


def plain_name(function: Any) -> str:
    """That of a function, or of the property that it reads."""
    name: str = getattr(function, "__name__", str(function))
    return str(function.__self__.__name__) if name == "__get__" else name


def operation_name(function: Any) -> str | None:
    """Its key in `OPERATIONS`, if it has one."""
    return f"tensor.{name}" if (name := plain_name(function)) in _VIEWS else _NAME_OF.get(function)


class Reference(dict[str, Json]):
    """Stands for an earlier `value`, a `weight`, or a size that grows with the `rows`."""


def encoded(value: object, refer: Callable[[Tensor], Json] = Tensor.tolist) -> Json:
    """A call's arguments or results. `refer` says where a tensor came from."""
    if isinstance(value, Tensor):
        return refer(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str | Reference):
        return value
    if isinstance(value, list):
        return [encoded(item, refer) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encoded(list(value), refer)}
    # Its parameters are all that a head or a site reads of it.
    if isinstance(value, Distribution) and leaves(value):
        return encoded(tuple(leaves(value)), refer)
    if isinstance(value, Mapping):
        return {"dict": [encoded(list(pair), refer) for pair in value.items()]}
    if isinstance(value, slice):
        return {"slice": encoded([value.start, value.stop, value.step], refer)}
    if value is Ellipsis or isinstance(value, torch.device):
        return {"ellipsis" if value is Ellipsis else "device": None}
    if str(value) in _DTYPES:
        return {"dtype": str(value)}
    raise InputError(f"it passes a {type(value).__name__} between its layers")


def decoded(stored: Json, references: Mapping[str, Callable[[Any], object]]) -> Any:
    if isinstance(stored, list):
        return [decoded(item, references) for item in stored]
    if not isinstance(stored, dict):
        return stored
    [(tag, content)] = stored.items()
    if tag in references:
        return references[tag](content)
    if tag in ("dtype", "ellipsis"):
        return _DTYPES[content] if tag == "dtype" else Ellipsis
    items = decoded(content, references)
    return slice(*items) if tag == "slice" else {"tuple": tuple, "dict": dict}[tag](items)


class Program(nn.Module):
    """A module whose `forward` is a list of calls. Its layers are submodules, and so have sites.

    Args:
        name: The class that it stands for.
        code: `steps`, each a `module` or an `operation` with its `arguments`; what is `returned`;
            and the `values_a_row` of its first input. A `value` is counted through the tensors of
            its inputs and then of each step's result. None for a module that only holds others.
    """

    def __init__(self, name: str, code: Json) -> None:
        super().__init__()
        self._name, self._code = name, code
        self._steps: list[Json] = [] if code is None else code["steps"]
        for step in self._steps:
            if "module" not in step and step["operation"] not in OPERATIONS:
                raise InputError(f"it uses the unknown operation {step['operation']!r}.")

    def _get_name(self) -> str:
        return self._name

    def extra_repr(self) -> str:
        """The calls are part of a policy's fingerprint."""
        return f"calls={hashlib.sha256(repr(self._code).encode()).hexdigest()[:16]}"

    def _weight(self, path: str) -> Tensor:
        owner, _, name = path.rpartition(".")
        module = self.get_submodule(owner)
        weight = module._parameters.get(name, module._buffers.get(name))
        if weight is None:
            raise InputError(f"it has no tensor {path!r}.")
        return weight

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        values = leaves((args, kwargs))
        references: dict[str, Callable[[Any], object]] = {
            "value": values.__getitem__,
            "weight": self._weight,
            "device": lambda _: values[0].device,
            # In a trace this is a tensor, which leaves the size of the batch open.
            "rows": lambda by: by[0] * (values[0].numel() // self._code["values_a_row"]) + by[1],
        }
        for step in self._steps:
            given, keywords = decoded(step["arguments"], references)
            path = step.get("module")
            called = OPERATIONS[step["operation"]] if path is None else self.get_submodule(path)
            result = called(*given, **keywords)
            values += [result] if isinstance(result, Tensor) else leaves(result)
        return decoded(self._code["returned"], references)
