"""Refusing a stored network that asks for more memory than any policy needs."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookedmesa.errors import InputError
from hookedmesa.formats.native.operations import plain_name
from hookedmesa.policy.trees import leaves, mapped

MOST_VALUES = 2**26
# What can give more values than its largest input has, times the number of its inputs.
_GROWING = (
    *("zeros", "ones", "full", "new_", "arange", "expand", "repeat", "one_hot", "pad", "conv"),
    *("adaptive", "max_pool", "avg_pool", "einsum", "embedding", "index_select", "tile"),
)


def _bound(tensors: list[Tensor]) -> int:
    """On the size of a product, a concatenation or a broadcast of them."""
    sizes = sorted(tensor.numel() for tensor in tensors)
    return sum(sizes) * (sizes[-2] if len(sizes) > 1 else 1)


class Budget(TorchFunctionMode):
    """Sizes each operation that might be large on the meta device, before it is run."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, plain_name(func)
        tensors = leaves((args, kwargs))
        if name == "linear" and len(tensors) > 1:
            # The meta device takes a second to warm up, which no plain MLP should pay.
            may_grow = tensors[0].shape[:-1].numel() * len(tensors[1]) > MOST_VALUES
        else:
            may_grow = name.startswith(_GROWING) or _bound(tensors) > MOST_VALUES
        if may_grow:
            given, keywords = mapped(lambda tensor: tensor.detach().to("meta"), (args, kwargs))
            keywords.pop("device", None)
            try:
                with torch.device("meta"):
                    sized = leaves(func(*given, **keywords))
            # A few operations cannot tell their size without their values.
            except (NotImplementedError, RuntimeError):
                sized = []
            largest = max((tensor.numel() for tensor in tensors), default=0)
            if sum(tensor.numel() for tensor in sized) > max(MOST_VALUES, largest):
                raise InputError(f"its {name} passes the limit of {MOST_VALUES:,} values.")
        return func(*args, **kwargs)
