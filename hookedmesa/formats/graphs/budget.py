"""Limits on the memory and the time that a network from a file can take.

`spend` counts the work of reading an exported graph. `MemoryLimit` watches torch's operations,
both while a graph is read and when a stored program first runs.
"""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hookedmesa.errors import MAX_FILE_BYTES, InputError
from hookedmesa.formats.graphs.program import QUERIES, plain_name
from hookedmesa.policy.trees import leaves, mapped

MAX_STEPS = 300_000
MAX_NODES = 10_000
MAX_ROW_VALUES = 2**24
MAX_RESULT_VALUES = 2**26
MAX_HELD_VALUES = 2**29
MAX_PRODUCTS = 2**34
# Looking at a node takes about as long as this many multiplications.
LOOKUP_COST = 2000
# Counted as multiplications, a copy that torch makes within an operation keeps to a result's limit.
COPY_COST = MAX_PRODUCTS // MAX_RESULT_VALUES
# The operations whose result the sizes of their tensors do not bound.
_GROWING = (
    *("zeros", "ones", "full", "new_", "arange", "expand", "repeat", "tile", "one_hot", "pad"),
    *("conv", "adaptive", "max_pool", "avg_pool", "einsum"),
)


def check_limit(used: int, limit: int, what: str) -> None:
    if used > limit:
        raise InputError(f"it takes more than the limit of {limit:,} {what}.")


@dataclass
class FilePass:
    """One pass through a file. Steps and products add up over all of them."""

    spent: Counter[str] = field(default_factory=Counter)
    # The size of batch that the file's shapes spell out, while it is followed on one row.
    batch: int = 1
    # Its nodes, by what they compute.
    known: dict[Hashable, Any] = field(default_factory=dict)


this_pass: ContextVar[FilePass] = ContextVar("this_pass")


def start_pass(batch: int) -> None:
    spent = this_pass.get().spent
    del spent["rows"], spent["constants"]
    this_pass.set(FilePass(spent, batch))


def spend(steps: int = 1, rows: int = 0, constants: int = 0, products: int = 0) -> None:
    """Call it before the work that it counts."""
    if min(steps, rows, constants, products) < 0:
        raise ValueError("a size is negative")
    spent = this_pass.get().spent
    products += 16 * (rows + constants)
    spent.update(steps=steps, rows=rows, constants=constants, products=products)
    check_limit(spent["steps"], MAX_STEPS, "steps to read")
    check_limit(len(this_pass.get().known), MAX_NODES, "operations")
    check_limit(spent["rows"], MAX_ROW_VALUES, "numbers for each observation")
    check_limit(spent["constants"], MAX_FILE_BYTES // 4, "constant numbers")
    check_limit(spent["products"], MAX_PRODUCTS, "multiplications")


def size_of(shape: Sequence[int]) -> int:
    """An empty axis counts as 1, so that it cannot hide huge ones."""
    if len(shape) > 16 or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a shape is not a short list of lengths")
    return math.prod(max(length, 1) for length in shape)


def _may_be_large(name: str, tensors: list[Tensor]) -> bool:
    """The meta device takes a second to warm up, which no small network should pay."""
    if name.endswith(("linear", "_cell")) and len(tensors) > 1:
        widest = max(math.prod(tensor.shape[:1]) for tensor in tensors[1:])
        return tensors[0].shape[:-1].numel() * widest > MAX_RESULT_VALUES
    sizes = sorted(tensor.numel() for tensor in tensors)
    axes = zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1)
    broadcast, product = math.prod(map(max, axes)), sum(sizes) * math.prod(sizes[-2:-1])
    return name.startswith(_GROWING) or max(broadcast, product) > MAX_RESULT_VALUES


def _result_size(function: Any, args: Any, kwargs: Any) -> int:
    given, keywords = mapped(lambda tensor: tensor.detach().to("meta"), (args, kwargs))
    keywords.pop("device", None)
    try:
        with torch.device("meta"):
            return sum(tensor.numel() for tensor in leaves(function(*given, **keywords)))
    # Either the call is wrong, and will say so, or it takes its sizes from a tensor.
    except (NotImplementedError, RuntimeError):
        counts = [each for each in leaves((args, kwargs)) if each.numel() == 1 and each.abs() > 1]
        return math.prod(abs(int(each)) for each in counts if not each.is_floating_point())


class MemoryLimit(TorchFunctionMode):
    """Sizes each operation that might be large before it runs, and counts what is still held."""

    held = 0

    def _hold(self, values: int) -> None:
        self.held += values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, plain_name(func)
        # No program can ask for a deep copy, whose arguments hold all that was copied so far.
        if name in QUERIES or name == "__deepcopy__":
            return func(*args, **kwargs)
        tensors = leaves((args, kwargs))
        if _may_be_large(name, tensors):
            limit = max([MAX_RESULT_VALUES, *(tensor.numel() for tensor in tensors)])
            check_limit(_result_size(func, args, kwargs), limit, f"numbers in one {name}")
        result = func(*args, **kwargs)
        for tensor in leaves(result):
            if tensor._base is None and not any(tensor is given for given in tensors):
                self._hold(tensor.numel())
                weakref.finalize(tensor, self._hold, -tensor.numel())
        check_limit(self.held, MAX_HELD_VALUES, "numbers at once")
        return result
