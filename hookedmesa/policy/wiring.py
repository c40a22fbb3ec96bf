"""Running a network with taps at its sites."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jaxtyping import Float, Shaped
from torch import Tensor, distributions, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.layers import has_torch_hooks, positions
from hookedmesa.policy.memory import Memory
from hookedmesa.policy.ports import Port, Tap, intercepting
from hookedmesa.policy.sites import Site
from hookedmesa.policy.trees import Tree, count, leaves, mapped

Layer = Callable[[Tensor], Tensor]
# A site, and what computes it from the one before. With no layer, the two are equal.
Stage = tuple[str, Layer | None]
_OUTPUT_KEYS = ("logits", "action", "actions", "mean", "mu", "q_values")


def as_layer(module: nn.Module) -> Layer:
    """`module` as a function that leaves its input alone."""
    if module._modules or not type(module).__module__.startswith("torch.nn."):
        return _called(module)
    return module if has_torch_hooks(module) else module.forward


def action_output(result: Tree, rows: int) -> Shaped[Tensor, "row ..."]:
    """The tensor that the head reads, out of whatever a network returns."""
    if isinstance(result, Mapping):
        keys = [key for key in _OUTPUT_KEYS if key in result] or list(result)
        if len(keys) != 1:
            raise InputError(
                f"The network returns {', '.join(map(str, result))}, and it is not clear which "
                "gives the action. Return that one alone, or first in a tuple."
            )
        return action_output(result[keys[0]], rows)
    if isinstance(result, tuple | list) and result:
        return action_output(result[0], rows)
    if not leaves(result):
        kind = "distribution" if isinstance(result, distributions.Distribution) else "value"
        raise InputError(
            f"The network returns a {kind} of type {type(result).__name__}. It must return its "
            "logits or its mean action, alone or first in a tuple."
        )
    output = leaves(result)[0]
    # `squeeze()` takes the batch axis off a single row.
    return output.reshape(rows, -1) if output.ndim < 2 else output


def call_network(
    net: nn.Module, inputs: Sequence[Tree], memory: Memory | None, state: Tensor | None
) -> tuple[Tree, Float[Tensor, "row memory"] | None]:
    """What the network returns, and its next memory."""
    copies = mapped(Tensor.clone, tuple(inputs))
    if memory is None or state is None:
        return net(*copies), None
    result = net(*copies, memory.unpack(state))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("With initial_state, the network must return (output, state).")
    return result[0], memory.pack(result[1], len(state))


@dataclass(frozen=True)
class Wiring:
    """Where a network's sites are.

    Attributes:
        is_chain: Whether it is a Sequential whose positions each pass on one tensor of rows.
            Those run one by one, so a pass can start and stop at any of them.
        ports: The other sites, which lie inside somebody's `forward`.
        hidden: The activations between weighted layers, and `pre` the layer before each.
        bottlenecks: For each depth that has one, a site that cuts the network, with the weighted
            layers since the one before. The last entry, `None`, has those that remain.
    """

    prefix: str
    is_chain: bool
    sites: dict[str, Site]
    ports: dict[str, Port]
    hidden: list[str] = field(default_factory=list)
    pre: list[str] = field(default_factory=list)
    bottlenecks: dict[str | None, list[str]] = field(default_factory=dict)

    def stages(self, net: nn.Module) -> list[Stage]:
        return [
            (site, None if module is None else as_layer(module))
            for site, module in positions(net, self.prefix)
        ]

    def run(
        self,
        net: nn.Module,
        inputs: Sequence[Tree],
        taps: Mapping[str, Tap],
        memory: Memory | None = None,
        state: Float[Tensor, "row memory"] | None = None,
        stages: Sequence[Stage] | None = None,
    ) -> tuple[Shaped[Tensor, "row ..."], Float[Tensor, "row memory"] | None]:
        """The output and the next memory. For a chain, `stages` can be a part of it."""
        if self.ports and not self.ports.keys().isdisjoint(taps):
            with intercepting(net, self.ports, taps, count(inputs[0])) as others:
                # Ports count a module's calls, which a stage's shortcut would hide from them.
                whole = [
                    (site, None if module is None else _called(module))
                    for site, module in positions(net, self.prefix)
                ]
                return self.run(net, inputs, others, memory, state, whole)
        if not self.is_chain:
            result, state = call_network(net, inputs, memory, state)
            value = action_output(result, count(inputs[0]))
            return taps[self.prefix](value) if self.prefix in taps else value, state
        [value] = inputs
        for site, layer in self.stages(net) if stages is None else stages:
            if layer is not None:
                value = layer(value)
            if site in taps:
                value = taps[site](value)
        return value, None


def _called(module: nn.Module) -> Layer:
    return lambda value: module(mapped(Tensor.clone, value))
