"""The module that runs a graph of any shape."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.kernels import compute
from hookedmesa.formats.graphs.nodes import Node, upstream
from hookedmesa.policy.layers import is_weighted

MAX_LAYERS = 400
# Which argument of `forward` holds a value, and under which key or position if it holds several.
Place = tuple[int, str | int | None]


class Step(NamedTuple):
    """`inputs` count through the arguments' values and then the steps' results."""

    op: str
    inputs: tuple[int, ...]
    settings: tuple[Any, ...]
    # That of its submodule or buffer.
    name: str


def _names(nodes: Sequence[Node]) -> dict[nn.Module, str]:
    """A layer is named as in the file, or else by its kind. An activation adds to the name of
    the layer before it, as in `actor_0_elu`."""
    names: dict[nn.Module, str] = {}
    counts, taken = Counter[str](), {*dir(nn.Module()), *dir(GraphNetwork), "steps", "places"}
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


class GraphNetwork(nn.Module):
    """Computes `output` from the nodes in `given`. With `states`, it returns (output, states)."""

    def __init__(self, given: Mapping[Node, Place], output: Node, states: Sequence[Node] = ()):
        super().__init__()
        nodes = upstream([output, *states], given)
        if sum(node.layer is not None for node in nodes) > MAX_LAYERS:
            raise InputError(f"it has more than the limit of {MAX_LAYERS} layers.")
        names, position = _names(nodes), {node: at for at, node in enumerate([*given, *nodes])}
        self.places, self.steps = list(given.values()), list[Step]()
        self.ends = [position[node] for node in (output, *states)]
        for node in nodes:
            name = "" if node.layer is None else names[node.layer]
            if node.is_constant:
                name, values = f"constant_{len(self._buffers)}", node.example.contiguous()
                self.register_buffer(name, values.float() if values.is_floating_point() else values)
            elif node.layer is not None:
                self.add_module(name, node.layer)
            inputs = tuple(position[each] for each in node.inputs)
            self.steps.append(Step(node.op, inputs, node.settings, name))

    def forward(self, *given: Any) -> Any:
        values = [given[at] if key is None else given[at][key] for at, key in self.places]
        for op, inputs, settings, name in self.steps:
            part = getattr(self, name) if name else None
            if op != "constant":
                part = compute(op, [values[at] for at in inputs], settings, part)
            values.append(part)
        output, *states = (values[at] for at in self.ends)
        return (output, tuple(states)) if states else output

    def extra_repr(self) -> str:
        """The wiring is part of a policy's fingerprint."""
        steps = (f"{name or op}{[*inputs, *settings]}" for op, inputs, settings, name in self.steps)
        return f"{self.places} > {' '.join(steps)} > {self.ends}"


def sites_of(net: GraphNetwork, nodes: Sequence[Node]) -> dict[Node, str]:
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


@torch.no_grad()
def evaluate(node: Node, inputs: Sequence[Node], rows: Sequence[Tensor]) -> Shaped[Tensor, "..."]:
    result: Tensor = GraphNetwork({each: (at, None) for at, each in enumerate(inputs)}, node)(*rows)
    return result
