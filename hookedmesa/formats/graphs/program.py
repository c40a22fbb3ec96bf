"""What the reader of each kind of file gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.formats.graphs.aliases import Variable
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import Shape, Value, constant


@dataclass(frozen=True)
class Input:
    """`shape` has the batch axis, if the file's has. It is None where the file does not say."""

    name: str
    shape: Shape | None
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Results:
    """
    Attributes:
        outputs: By name, or by position where they have none.
        written: For each buffer that the pass changed, its saved value and its new one.
    """

    outputs: Mapping[str, Value]
    written: Mapping[str, tuple[Value, Value]] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """
    Attributes:
        run: Follows the file, given a value for each input and for any buffers by name.
        weight_shapes: Hints at the inputs' shapes, for a file that does not record them.
        takes_dict: Whether the observation is a dict even if only one key is read.
        reset: The buffers whose first value the file's own code sets.
    """

    kind: str
    inputs: Sequence[Input]
    run: Callable[[Mapping[str, Value]], Results]
    weight_shapes: Sequence[Shape] = ()
    takes_dict: bool = False
    reset: Collection[str] = ()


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
        return Results(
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
