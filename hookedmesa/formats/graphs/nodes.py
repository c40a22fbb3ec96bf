"""The one form that every exported graph is read into.

A file is followed on a single observation, so all its shapes are known and whatever does not
depend on the observation is computed at once. A `Value` has the shape that the file means. The
`Node` behind it holds the same numbers after a row axis of its own, which is how a graph that was
exported for one observation comes to take a batch.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.budget import LOOKUP_COST, known_nodes, size_of, spend
from hookedmesa.formats.graphs.kernels import compute

Shape = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """`op` is a kernel, "input", "constant" or "noise". `example` is its result for one row."""

    op: str
    example: Shaped[Tensor, "1 ..."]
    inputs: tuple["Node", ...] = ()
    settings: tuple[Any, ...] = ()
    layer: nn.Module | None = None
    name: str = ""

    @property
    def shape(self) -> Shape:
        return tuple(self.example.shape[1:])

    @property
    def size(self) -> int:
        return self.example.numel()

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"


@dataclass(frozen=True, eq=False)
class Value:
    node: Node
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.example.dtype

    @property
    def tensor(self) -> Shaped[Tensor, "..."]:
        if not self.node.is_constant:
            raise InputError("its shapes, weights or control flow depend on the observation.")
        return self.node.example.reshape(self.shape)

    def axis(self, index: int) -> int:
        return range(max(self.rank, 1))[index]

    def laid_out(self, shape: Sequence[int]) -> Node:
        """A node whose rows have this shape."""
        node = self.node.inputs[0] if self.node.op == "reshape" else self.node
        return node if node.shape == tuple(shape) else emit("reshape", [node], tuple(shape))


class MisfitError(ValueError):
    """A value has the wrong shape, which may show what shape an input should have had."""

    def __init__(self, value: Value, wanted: Shape) -> None:
        super().__init__(f"a value of shape {value.shape} is used where {wanted} belongs")
        self.value, self.wanted = value, wanted


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        raise InputError("it uses complex numbers, which are not supported.")
    if dtype.is_floating_point:
        return torch.float32
    return torch.bool if dtype == torch.bool else torch.int64


def constant(values: Any, name: str = "") -> Value:
    """Doubles stay doubles, since a normaliser's mean may need them."""
    if isinstance(values, Value):
        return values
    if not isinstance(values, Tensor | bool | int | float):
        raise TypeError(f"a {type(values).__name__} is used as a tensor")
    tensor = torch.as_tensor(values)
    spend(constants=size_of(tensor.shape))
    if tensor.dtype != torch.float64:
        tensor = tensor.to(working_dtype(tensor.dtype))
    node = Node("constant", tensor[None], name=name)
    if not name and tensor.numel() <= 64:
        key = (tensor.dtype, tensor.shape, tensor.contiguous().numpy().tobytes())
        node = known_nodes().setdefault(key, node)
    return Value(node, tuple(tensor.shape))


def filled(shape: Sequence[int], value: Any, dtype: torch.dtype | None = None) -> Value:
    size_of(shape)
    number = constant(value).tensor.reshape(())
    return constant(number.to(dtype or number.dtype).expand(tuple(shape)))


def source(op: str, shape: Sequence[int], name: str = "") -> Node:
    """An input, or noise."""
    spend(rows=size_of(shape))
    return Node(op, torch.zeros(1, *shape), name=name)


def emit(
    op: str,
    inputs: Sequence[Node],
    *settings: Hashable,
    size: int = 0,
    layer: Callable[[], nn.Module] | None = None,
    identity: Hashable = None,
    name: str = "",
) -> Node:
    """The node for a kernel's result. The same work on the same inputs gives the same node.

    Args:
        op: A kernel, called with `inputs` and then `settings`.
        size: That of the result, if it can be larger than every input.
        layer: Builds the module that the kernel calls, which `identity` tells from others.
        name: What the file calls that module.
    """
    key = (op, tuple(inputs), settings, identity)
    known: dict[Hashable, Node] = known_nodes()
    if key in known:
        spend()
        return known[key]
    fixed = all(node.is_constant for node in inputs)
    size = 0 if op == "reshape" else max(size, *(node.size for node in inputs))
    spend(rows=0 if fixed else size, constants=size if fixed else 0)
    module = None if layer is None else layer().eval()
    examples = [node.example for node in inputs]
    precise = fixed and module is None and any(e.dtype == torch.float64 for e in examples)
    real = torch.float64 if precise else torch.float32
    given = [each.to(real) if each.is_floating_point() else each for each in examples]
    with torch.no_grad():
        result = compute(op, given, settings, module)
    # An LSTM gives (h, c), which have one shape.
    example = result[0] if op == "lstm" else result
    if fixed or not example.numel():
        node = Node("constant", example, name=inputs[0].name if fixed else "")
    else:
        node = Node(op, example, tuple(inputs), settings, module, name)
    known[key] = node
    return node


def upstream(ends: Iterable[Node], stops: Iterable[Node] = ()) -> list[Node]:
    """`ends` and all that they are computed from, each after its inputs. `stops` are left out."""
    seen, order = set(stops), []
    waiting = [(node, False) for node in reversed(list(ends))]
    while waiting:
        node, ready = waiting.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            waiting += [(node, True), *((earlier, False) for earlier in reversed(node.inputs))]
    spend(steps=0, products=LOOKUP_COST * len(order))
    return order


def unknown_operation(name: str) -> InputError:
    return InputError(f"it uses {name[:80]}, which hookedmesa cannot read.")


@contextmanager
def known_arguments(name: str) -> Iterator[None]:
    """An operation's Python signature lists the arguments that it understands."""
    try:
        yield
    except TypeError as error:
        raise unknown_operation(f"a form of {name}") from error
