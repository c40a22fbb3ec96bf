"""An exported graph while it is read, and the `Program` that it becomes.

A file is followed on a single observation, so all its shapes are known and whatever does not
depend on the observation is computed at once. A `Value` has the shape that the file means. The
`Node` behind it holds the same numbers after a row axis of its own, which is how a graph that was
exported for one observation comes to take a batch.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import budget
from hookedmesa.formats.graphs.budget import MemoryLimit, check_limit, size_of, spend, this_pass
from hookedmesa.formats.graphs.program import OPERATIONS, Json, Program, Reference, encoded
from hookedmesa.policy.layers import is_weighted

MAX_LAYERS, NARROW = 400, "narrow"
# All whole numbers are held in 64 bits, where these would wrap round in a file's 8 or 16.
_WRAPPING = ("add", "sub", "mul", "neg", "pow")
_WIDENING = ("long", "argmax", "argmin", "sum", "cumsum", "prod")
Shape = tuple[int, ...]


@dataclass(eq=False)
class Node:
    """`op` is "input", "constant", "noise" or one of `compute`'s. `example` is one row's result."""

    op: str
    example: Shaped[Tensor, "1 ..."]
    inputs: tuple["Node", ...] = ()
    settings: tuple[Any, ...] = ()
    layer: nn.Module | None = None
    name: str = ""
    # Whether the file holds it in whole numbers of 8 or 16 bits.
    is_narrow: bool = False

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
        return torch.uint8 if self.node.is_narrow else self.node.example.dtype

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
        return node if node.shape == tuple(shape) else emit("reshape", [node], *shape)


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
        node = this_pass.get().known.setdefault(key, node)
    return Value(node, tuple(tensor.shape))


def filled(shape: Sequence[int], value: Any, dtype: torch.dtype | None = None) -> Value:
    size_of(shape)
    number = constant(value).tensor.reshape(())
    return constant(number.to(dtype or number.dtype).expand(tuple(shape)))


def source(op: str, shape: Sequence[int], name: str = "") -> Node:
    """An input, or noise."""
    spend(rows=size_of(shape))
    return Node(op, torch.zeros(1, *shape), name=name)


def _run(called: str | nn.Module, *args: Any) -> Any:
    return OPERATIONS[called](*args) if isinstance(called, str) else called(*args)


def compute(
    op: str,
    inputs: Sequence[Any],
    settings: Sequence[Any],
    layer: nn.Module | None,
    call: Callable[..., Any] = _run,
    rows: Any = 1,
) -> Any:
    """A node's result, from inputs that have a row axis. `call` makes each call, or notes it."""
    x = inputs[0]
    match op:
        case "layer":
            return call(layer, *inputs)
        case "lstm":
            return call(layer, x, tuple(inputs[1:]))
        case "images":
            folded = call(layer, call("torch.flatten", x, 0, 1))
            return call("tensor.unflatten", folded, 0, (-1, *settings))
        case "item":
            return x[settings[0]]
        case "reshape":
            # With no numbers in a row, -1 could stand for any count of rows.
            return call("tensor.reshape", x, (1 if 0 in settings else -1, *settings))
        case "expand" | "for_each_row":
            return call("tensor.expand", x, (-1 if op == "expand" else rows, *settings))
        case "cat":
            return call("torch.cat", list(inputs), *settings)
        case "take":
            return call("torch.index_select", x, *settings, call("torch.flatten", inputs[1]))
        case "gather":
            return call("torch.gather", x, *settings, inputs[1])
        case "pad":
            return call("functional.pad", x, *settings)
        case "float" | "long" | "bool":
            return call(f"tensor.{op}", x)
        # A draw from a Gaussian or from probabilities stands for its most likely result.
        case "sample":
            return x
    return call("torch.argmax" if op == "draw" else f"torch.{op}", *inputs, *settings)


def emit(
    op: str,
    inputs: Sequence[Node],
    *settings: Hashable,
    layer: Callable[[], nn.Module] | None = None,
    identity: Hashable = None,
    name: str = "",
) -> Node:
    """The node for an operation's result. The same work on the same inputs gives the same node.

    `layer` builds the module that it calls, which `identity` tells from others.
    """
    key = (op, tuple(inputs), settings, identity)
    known: dict[Hashable, Node] = this_pass.get().known
    if key in known:
        spend()
        return known[key]
    fixed = all(node.is_constant for node in inputs)
    module = None if layer is None else layer().eval()
    examples = [node.example for node in inputs]
    precise = fixed and module is None and any(e.dtype == torch.float64 for e in examples)
    real = torch.float64 if precise else torch.float32
    given = [each.to(real) if each.is_floating_point() else each for each in examples]
    with torch.no_grad(), MemoryLimit():
        result = compute(op, given, settings, module)
    # An LSTM gives (h, c), which have one shape.
    example = result[0] if op == "lstm" else result
    size = 0 if op == "reshape" else max(example.numel(), *(node.size for node in inputs))
    spend(rows=0 if fixed else size, constants=size if fixed else 0)
    if fixed or not example.numel():
        node = Node("constant", example, name=inputs[0].name if fixed else "")
    else:
        whole = [n for n in inputs if n.example.dtype == example.dtype == torch.int64]
        kept = op not in _WIDENING and {n.is_narrow for n in whole if not n.is_constant} == {True}
        if kept and op in _WRAPPING:
            raise InputError(
                "it adds, subtracts or multiplies bytes, which wrap round. Convert them to floats "
                "first, and export it again."
            )
        node = Node(op, example, tuple(inputs), settings, module, name, kept or identity == NARROW)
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
    spend(steps=0, products=budget.LOOKUP_COST * len(order))
    return order


def unknown_operation(name: str) -> InputError:
    return InputError(f"it uses {name[:80]}, which hookedmesa cannot read.")


def applied(operation: Callable[..., Any] | None, name: str, args: Any, keywords: Any) -> Any:
    """An operation's Python signature lists the arguments that it understands."""
    if operation is None:
        raise unknown_operation(name)
    try:
        return operation(*args, **keywords)
    except TypeError as error:
        raise unknown_operation(f"a form of {name}") from error


def _names(nodes: Sequence[Node]) -> dict[nn.Module, str]:
    """A layer is named as in the file, or else by its kind. An activation adds to the name of
    the layer before it, as in `actor_0_elu`."""
    names: dict[nn.Module, str] = {}
    counts, taken = Counter[str](), {*dir(nn.Module()), "steps", "places"}
    for node in nodes:
        if node.layer is None or node.layer in names:
            continue
        kind, before = type(node.layer).__name__.lower().removesuffix("cell"), node.inputs[0].layer
        name = re.sub(r"[\W_]+", "_", node.name, flags=re.ASCII).strip("_")[-80:]
        if not name and before is not None and is_weighted(before) and not is_weighted(node.layer):
            name = f"{names.get(before, '')}_{kind}".lstrip("_")
        name = f"{kind}_{name}" if name[:1].isdigit() else name
        stem = name or kind
        while not name or name in taken or name.startswith("constant_"):
            name = f"{stem.replace('constant_', '')}_{counts[stem]}"
            counts[stem] += 1
        names[node.layer] = name
        taken.add(name)
    return names


def as_program(given: Sequence[Node], output: Node, states: Sequence[Node] = ()) -> Program:
    """It takes the values of `given`. With `states`, it returns (output, states)."""
    nodes = upstream([output, *states], given)
    check_limit(sum(node.layer is not None for node in nodes), MAX_LAYERS, "layers")
    names, constants, steps = _names(nodes), dict[str, Tensor](), list[Json]()
    results = (Reference(value=index) for index in itertools.count())

    def call(called: str | nn.Module, *args: Any) -> Any:
        target = {"operation": called} if isinstance(called, str) else {"module": names[called]}
        steps.append(target | {"arguments": encoded([list(args), {}])})
        return (next(results), next(results)) if isinstance(called, nn.LSTMCell) else next(results)

    values, rows = {node: next(results) for node in given}, Reference(rows=[1, 0])
    for node in nodes:
        if node.is_constant:
            values[node] = Reference(weight=(name := f"constant_{len(constants)}"))
            constants[name] = node.example.to(working_dtype(node.example.dtype)).contiguous()
        else:
            inputs = [values[each] for each in node.inputs]
            values[node] = compute(node.op, inputs, node.settings, node.layer, call, rows)
    returned = (values[output], tuple(map(values.get, states))) if states else values[output]
    code = {"steps": steps, "returned": encoded(returned), "values_a_row": given[0].size}
    program = Program("GraphNetwork", code)
    for layer, name in names.items():
        program.add_module(name, layer)
    for name, tensor in constants.items():
        program.register_buffer(name, tensor)
    return program


def sites_of(net: Program, nodes: Sequence[Node]) -> dict[Node, str]:
    """The site that holds each node's value, for layers that run once."""
    calls = Counter(node.layer for node in nodes)
    names = {layer: f"net.{name}" for name, layer in net.named_children() if calls[layer] == 1}
    sites = {}
    for node in nodes:
        is_output = node.op == "layer" or (node.op == "item" and node.settings == (0,))
        layer = node.inputs[0].layer if node.op == "item" else node.layer
        if is_output and layer in names:
            sites[node] = names[layer]
    return sites
