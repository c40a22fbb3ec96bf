"""The tensors of torch's files, which can be changed in place, also through a view."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import ops
from hookedmesa.formats.graphs.aten import ATEN, DTYPES, VIEWS
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import Value, applied, constant
from hookedmesa.formats.graphs.passes import Results

_VIEWS_IF_CONTIGUOUS = ("reshape", "reshape_as", "flatten", "contiguous")
_NUMBER_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "truediv")},
    **{name: getattr(math, name) for name in ("sqrt", "log", "exp", "floor", "ceil", "pow")},
    **{"div": operator.truediv, "remainder": operator.mod, "abs": abs, "min": min, "max": max},
    **{"__and__": operator.and_, "__or__": operator.or_, "sym_max": max, "sym_min": min},
}
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "sym_size": lambda x, dim: x.shape[dim],
    **dict.fromkeys(("numel", "sym_numel"), lambda x: x.node.size),
    **dict.fromkeys(("item", "ScalarImplicit"), lambda x: x.tensor.item()),
    **dict.fromkeys(("is_nested", "is_cuda"), lambda x: False),
    "dim": lambda x: x.rank,
    "len": lambda x: x.shape[0],
    "dtype": lambda x: next(code for code, dtype in DTYPES.items() if dtype == x.dtype),
    "device": lambda x: "cpu",
    "layout": lambda x: 0,
    "is_floating_point": lambda x: x.dtype.is_floating_point,
}


@dataclass(eq=False)
class Variable:
    """A tensor of the file's code. A view has a `base`, from whose value `view` gives its own."""

    held: Value
    base: "Variable | None" = None
    view: Callable[[Value], Value] = lambda value: value
    # The value of the base from which `held` was taken.
    seen: Value | None = None
    # Whether torch may have made a copy, and not a view.
    doubtful: bool = False
    contiguous: bool = True

    def read(self) -> Value:
        if self.base is not None and (current := self.base.read()) is not self.seen:
            self.held, self.seen = self._view_of(current), current
        return self.held

    def write(self, value: Value) -> None:
        whole = (self.base or self).read()
        changed = ops.overwritten(whole, self._view_of(ops.positions(whole.shape)).tensor, value)
        if self.base is None:
            self.held = changed
        else:
            self.base.write(changed)

    def _view_of(self, value: Value) -> Value:
        if self.doubtful:
            raise InputError(
                "it changes a reshaped tensor in place, and the file does not say whether that "
                "was a copy. Write the statement without the in-place operation."
            )
        return self.view(value)


def _values(given: Any) -> Any:
    spend()
    if isinstance(given, list | tuple):
        return [_values(item) for item in given]
    return given.read() if isinstance(given, Variable) else given


def _viewed(name: str, base: Variable, view: Callable[[Value], Any]) -> Any:
    whole = base.read()
    result = view(whole)
    if isinstance(result, Value):
        doubtful = name in _VIEWS_IF_CONTIGUOUS and not base.contiguous
        contiguous = base.contiguous and result.node is whole.node
        return Variable(result, base, view, whole, doubtful, contiguous)
    return [
        Variable(part, base, partial(lambda i, value: view(value)[i], index), whole, False, False)
        for index, part in enumerate(result)
    ]


def call(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The result of `torch.<name>`, with a `Variable` for each tensor."""
    if name in _NUMBER_OPERATIONS and all(isinstance(arg, int | float) for arg in args):
        number = _NUMBER_OPERATIONS[name](*args)
        if isinstance(number, int) and abs(number) > torch.iinfo(torch.int64).max:
            raise OverflowError("a whole number is too large")
        return number
    given, options = _values(args), {key: _values(value) for key, value in keywords.items()}
    if name in _QUESTIONS:
        return _QUESTIONS[name](*given, **options)
    if view := VIEWS.get(name):
        return _viewed(name, args[0], lambda value: view(value, *given[1:], **options))
    in_place = name.endswith("_") and not name.endswith("__")
    operation = ATEN.get(name) or ATEN.get(name[:-1] if in_place else name)
    result = applied(operation, f"torch.{name}", given, options)
    if given and result is given[0]:
        return args[0]
    if in_place:
        args[0].write(result)
        return args[0]
    if isinstance(result, Value):
        # What is computed number by number keeps the order in which its operands lie in memory.
        reordered = [arg.held.shape for arg in args if type(arg) is Variable and not arg.contiguous]
        is_vector = len(ops.squeezed(result.shape)) == 1
        return Variable(result, contiguous=is_vector or result.shape not in reordered)
    # A result that is left out, such as a pool's indices, fails wherever it is used.
    return tuple(part and Variable(part) for part in result)


class Buffers:
    """A module's tensors during one pass. Those in `given` stand in for the saved ones."""

    def __init__(self, given: Mapping[str, Value]) -> None:
        self.given = given
        self.first: dict[str, Value] = {}
        self.current: dict[str, Variable] = {}

    def get(self, path: str, load: Callable[[], Tensor]) -> Variable:
        name = f"self.{path}"
        if name not in self.current:
            self.first[name] = self.given.get(name) or constant(load(), path)
            self.current[name] = Variable(self.first[name])
        return self.current[name]

    def replace(self, path: str, variable: Variable) -> None:
        self.current[f"self.{path}"] = variable

    def results(self, returned: Any) -> Results:
        """At the end of the pass, given what the file's code returned."""
        leaves = named_leaves(returned).items()
        pairs = {name: (self.first[name], each.read()) for name, each in self.current.items()}
        return (
            {name: leaf.read() for name, leaf in leaves if isinstance(leaf, Variable)},
            {name: pair for name, pair in pairs.items() if pair[0] is not pair[1]},
        )


def stored_tensor(
    content: bytes, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> Shaped[Tensor, "..."]:
    spend(constants=size_of(shape), products=len(content))
    if not content:
        return torch.empty(0, dtype=dtype).reshape(tuple(shape))
    whole = torch.frombuffer(bytearray(content), dtype=dtype)
    # A copy, so that many small views of one large storage do not each keep it.
    return whole.as_strided(tuple(shape), tuple(strides), offset).clone()


def named_leaves(tree: Any, name: str = "") -> dict[str, Any]:
    """What nested tuples and dicts hold, each by its key, or else by its position."""
    spend()
    if hasattr(tree, "_asdict"):
        return named_leaves(tree._asdict())
    if isinstance(tree, Mapping):
        items = [(str(key), item) for key, item in tree.items()]
    elif isinstance(tree, list | tuple):
        items = [(f"{name}.{index}".lstrip("."), item) for index, item in enumerate(tree)]
    else:
        return {name or "0": tree}
    found: dict[str, Any] = {}
    for key, item in items:
        for inner, leaf in named_leaves(item, key).items():
            found[f"{key}.{inner}" if inner in found else inner] = leaf
    return found
