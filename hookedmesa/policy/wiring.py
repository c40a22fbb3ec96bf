"""Running a network with its memory, and with taps at its sites, also inside its own `forward`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, distributions, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.attention import PARTS, Attending
from hookedmesa.policy.layers import has_torch_hooks, positions
from hookedmesa.policy.sites import Site
from hookedmesa.policy.trees import Tree, count, leaves, mapped, named_fields, with_leaves

InitialState = Callable[[int], Tree]
# A tap gets a site's rows, and gives those that go on. It may keep them, but not change them.
Tap = Callable[[Tensor], Tensor]
State = Float[Tensor, "row memory"]
# The output, and the next memory.
Result = tuple[Shaped[Tensor, "row ..."], State | None]
INPUT = -1


class _Slot(NamedTuple):
    batch_axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    def holds(self, tensor: Shaped[Tensor, "..."], rows: int) -> bool:
        has_rows = rows == 1 or tensor.shape[self.batch_axis :][:1] == (rows,)
        return has_rows and tensor.numel() == rows * math.prod(self.shape)


class Memory(nn.Module):
    """Packs a state of any layout, such as an LSTM's (h, c), into rows and back.

    `initial_state` is called only here, so a policy that was given a lambda can be pickled.
    """

    initial: Float[Tensor, " memory"]

    def __init__(self, initial_state: InitialState) -> None:
        super().__init__()
        two, three = initial_state(2), initial_state(3)
        if not leaves(three):
            raise InputError("initial_state(batch) must give a tensor, or a tuple or dict of them.")
        self.parts = [_slot(a, b) for a, b in zip(leaves(two), leaves(three), strict=True)]
        self.layout = mapped(lambda _: torch.empty(0), three)
        rows = self.pack(three, 3).detach()
        if not (rows == self.pack(two, 2)[0]).all():
            raise InputError(
                "initial_state(batch) must start every episode from the same finite state, or "
                "the same seed would not give the same episode."
            )
        self.register_buffer("initial", rows[0].clone())

    def start(self, rows: int) -> State:
        return self.initial.repeat(rows, 1)

    def pack(self, state: Tree, rows: int) -> State:
        tensors = _in_order_of(self.layout, state)
        if len(tensors) != len(self.parts) or not all(
            part.holds(tensor, rows) for part, tensor in zip(self.parts, tensors, strict=True)
        ):
            given = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensor"
            raise InputError(
                f"The state ({given}) is not laid out as initial_state({rows}) lays it out."
            )
        blocks = [
            (tensor if rows == 1 else tensor.movedim(part.batch_axis, 0)).reshape(rows, -1)
            for tensor, part in zip(tensors, self.parts, strict=True)
        ]
        packed = torch.cat(blocks, dim=1)
        return packed if packed.is_floating_point() else packed.float()

    def unpack(self, packed: State) -> Tree:
        blocks = packed.split([math.prod(part.shape) for part in self.parts], dim=1)
        tensors = [
            block.reshape(len(packed), *part.shape)
            .movedim(0, part.batch_axis)
            .to(part.dtype or packed.dtype, memory_format=torch.contiguous_format, copy=True)
            for block, part in zip(blocks, self.parts, strict=True)
        ]
        return with_leaves(self.layout, tensors)


def _in_order_of(layout: Tree, state: Tree) -> list[Tensor]:
    """The state's tensors. A dict's are matched to the layout's by key."""
    if isinstance(state, Tensor):
        return [state]
    wanted, given = (
        dict(enumerate(each)) if isinstance(each, tuple | list) else named_fields(each)
        for each in (layout, state)
    )
    if wanted is not None and given is not None and wanted.keys() == given.keys():
        return [tensor for key in wanted for tensor in _in_order_of(wanted[key], given[key])]
    if layout is not None and not leaves(layout):
        raise InputError(
            f"The state holds a value of type {type(layout).__name__}, and only tensors are "
            "carried from step to step. Make it a tensor with one row for each episode."
        )
    return leaves(state)


def _slot(two: Shaped[Tensor, "..."], three: Shaped[Tensor, "..."]) -> _Slot:
    sizes = list(zip(two.shape, three.shape, strict=False))
    if [pair for pair in sizes if pair[0] != pair[1]] != [(2, 3)]:
        raise InputError(
            "Each tensor of initial_state(batch) needs one axis of that length, but "
            f"initial_state(3) holds one of shape {tuple(three.shape)}."
        )
    axis = sizes.index((2, 3))
    shape = tuple(three.movedim(axis, 0).shape[1:])
    return _Slot(axis, shape, None if three.is_floating_point() else three.dtype)


def keeping(taps: Mapping[str, Tap], sites: Iterable[str], kept: dict[str, Tree]) -> dict[str, Tap]:
    """`taps`, which also put each of `sites` in `kept` as it is after them."""

    def keep(site: str, value: Tensor) -> Tensor:
        kept[site] = value = taps[site](value) if site in taps else value
        return value

    return {**taps, **{site: partial(keep, site) for site in sites}}


@dataclass(frozen=True)
class Port:
    """One tensor of one call to a submodule: its first input, or output number `leaf`."""

    path: str
    call: int
    calls: int
    leaf: int
    batch_axis: int
    shape: tuple[int, ...]
    # Whether the call changes its input, as `ReLU(inplace=True)` does.
    in_place: bool

    def through(self, tap: Tap, tensor: Shaped[Tensor, "..."], rows: int) -> Shaped[Tensor, "..."]:
        """The tap sees rows first. It gets a copy, and so does code that may work in place."""
        if tensor.numel() != rows * math.prod(self.shape):
            raise InputError(
                f"A shape in the module {self.path or 'net'} depends on the data, so its sites "
                "have no value for each row. Use other sites, as with names_filter."
            )
        axis = self.batch_axis
        # A single row may have been squeezed away, unless it shares its axis, as entities do.
        if rows == 1 and (axis >= tensor.ndim or tensor.movedim(axis, 0).shape != self.shape):
            axis = 0
        moved = tensor.movedim(axis, 0)
        result = tap(moved.reshape(rows, *self.shape).clone())
        # With the strides that it had, on which a later `view` may rely.
        return torch.empty_like(tensor).copy_(result.reshape(moved.shape).movedim(0, axis))


@contextmanager
def watching(modules: Iterable[nn.Module], watcher: Any) -> Iterator[None]:
    """Call the watcher's `before` and `after` around each call of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(watcher.before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(watcher.after))
        yield


class _Interceptor:
    """The torch hooks that apply taps at their ports, for one pass."""

    def __init__(self, rows: int) -> None:
        self.rows, self.calls = rows, Counter[nn.Module]()
        # By module and call, and then by leaf.
        self.taps = defaultdict[tuple[nn.Module, int], dict[int, tuple[Port, Tap]]](dict)
        self.borrowed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        # By call of attention, and then by part.
        self.heads = defaultdict[int, dict[str, Tap]](dict)
        self.attending = Attending(self.heads.__getitem__, lambda: _active.get() is self)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _active.get() is not self:
            return None
        here = self.taps[module, self.calls[module]]
        self.calls[module] += 1
        in_place = any(port.in_place for port, _ in here.values())
        if INPUT not in here and not in_place:
            return None
        original = leaves((args, kwargs))[0]
        if INPUT in here:
            port, tap = here[INPUT]
            given = port.through(tap, original, self.rows)
        else:
            given = original.clone()
        if in_place:
            self.borrowed[module] = (original, given)
        # Self-attention is given one tensor three times.
        return mapped(lambda tensor: given if tensor is original else tensor, (args, kwargs))

    def after(self, module: nn.Module, args: Any, output: Tree) -> Tree:
        if _active.get() is not self:
            return None
        result = output
        for leaf, (port, tap) in sorted(self.taps[module, self.calls[module] - 1].items()):
            if leaf != INPUT:
                tensors = leaves(result)
                tensors[leaf] = port.through(tap, tensors[leaf], self.rows)
                result = with_leaves(result, tensors)
        if module not in self.borrowed:
            return result
        # The caller may drop what an in-place call returns, and read its own tensor instead.
        original, given = self.borrowed.pop(module)
        original.copy_(result if output is given else given)
        return original if output is given else result


# A hook may run the same policy again, and that pass must not set off this one's taps.
_active: ContextVar[_Interceptor | None] = ContextVar("active_interceptor", default=None)


def _under(interceptor: _Interceptor | None, function: Callable[..., Any], *args: Any) -> Any:
    token = _active.set(interceptor)
    try:
        return function(*args)
    finally:
        _active.reset(token)


Layer = Callable[[Tensor], Tensor]
# A site, and what computes it from the one before. With no layer, the two are equal.
Stage = tuple[str, Layer | None]
_OUTPUT_KEYS = ("logits", "action", "actions", "mean", "mu", "q_values")


def as_layer(module: nn.Module) -> Layer:
    """`module` as a function that leaves its input alone."""
    is_torchs = type(module).__module__.startswith("torch.nn.")
    if is_torchs and not (
        module._modules or has_torch_hooks(module) or vars(module).get("inplace")
    ):
        return module.forward
    return lambda value: module(mapped(Tensor.clone, value))


def action_output(result: Tree, rows: int) -> Shaped[Tensor, "row ..."]:
    """The tensor that the head reads, out of whatever a network returns."""
    if (fields := named_fields(result)) is not None:
        given = [key for key, value in fields.items() if value is not None]
        keys = [key for key in _OUTPUT_KEYS if key in given] or given
        if len(keys) != 1:
            raise InputError(
                f"The network returns {', '.join(map(str, given))}, and it is not clear which "
                "gives the action. Return that one alone, or first in a tuple."
            )
        return action_output(fields[keys[0]], rows)
    if isinstance(result, tuple | list) and result:
        named = [key for key in getattr(result, "_fields", ()) if key in _OUTPUT_KEYS]
        return action_output(getattr(result, named[0]) if named else result[0], rows)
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
) -> tuple[Tree, State | None]:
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
        heads: Those within attention. A port's `call` counts all calls of attention in the pass,
            and its `leaf` is a place in `PARTS`.
        hidden: The activations between weighted layers, and `pre` the layer before each.
        bottlenecks: For each depth that has one, a site that cuts the network, with the weighted
            layers since the one before. The last entry, `None`, has those that remain.
        idle: The ports that feed nothing. They can be read, but an edit is refused.
        action_sites: Where an edit changes the action after the module has put it in its state.
    """

    prefix: str
    is_chain: bool
    sites: dict[str, Site]
    ports: dict[str, Port]
    hidden: list[str] = field(default_factory=list)
    pre: list[str] = field(default_factory=list)
    bottlenecks: dict[str | None, list[str]] = field(default_factory=dict)
    idle: set[str] = field(default_factory=set)
    action_sites: frozenset[str] = frozenset()
    heads: dict[str, Port] = field(default_factory=dict)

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
        state: State | None = None,
        stages: Sequence[Stage] | None = None,
    ) -> Result:
        """For a chain, `stages` can be a part of it."""
        if (self.ports or self.heads) and any(n in self.ports or n in self.heads for n in taps):
            return self._intercepted(net, inputs, taps, memory, state)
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

    def _intercepted(
        self, net: nn.Module, inputs: Sequence[Tree], taps: Mapping[str, Tap], *memory: Any
    ) -> Result:
        interceptor, others = _Interceptor(count(inputs[0])), {}
        tapped: dict[str, nn.Module] = {}
        for name, tap in taps.items():
            tap = partial(_under, None, partial(_unedited, name, tap) if name in self.idle else tap)
            if port := self.ports.get(name):
                tapped[name] = net.get_submodule(port.path)
                interceptor.taps[tapped[name], port.call][port.leaf] = (port, tap)
            elif port := self.heads.get(name):
                tapped[name] = net.get_submodule(port.path)
                through = partial(port.through, tap, rows=interceptor.rows)
                interceptor.heads[port.call][list(PARTS)[port.leaf]] = through
            else:
                others[name] = tap
        # With torch hooks on it, a module is no longer run by a shortcut that they would miss.
        attending = interceptor.attending if interceptor.heads else nullcontext()
        with watching(set(tapped.values()), interceptor), attending:
            result: Result = _under(interceptor, self.run, net, inputs, others, *memory)
        for name, module in tapped.items():
            ran = interceptor.attending.calls if name in self.heads else interceptor.calls[module]
            usual = (self.heads.get(name) or self.ports[name]).calls
            if ran != usual:
                raise InputError(
                    f"The module at {name} ran {ran} times on these observations, and {usual} on "
                    "others, so that site has no one value. Use a site outside the part of the "
                    "network that depends on the data."
                )
        return result


class Forward(NamedTuple):
    """A network with some inputs, to be run again and again without gradients."""

    net: nn.Module
    inputs: tuple[Tree, ...]
    memory: Memory | None

    def first_state(self) -> State | None:
        return None if self.memory is None else self.memory.start(count(self.inputs[0]))

    def __call__(
        self, wiring: Wiring, taps: Mapping[str, Tap], state: State | None = None
    ) -> Result:
        """Without `state`, as the first step of an episode."""
        state = self.first_state() if state is None else state
        # TorchScript would otherwise change its operations from one pass to the next.
        with torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return wiring.run(self.net, self.inputs, taps, self.memory, state)


def _unedited(site: str, tap: Tap, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
    result = tap(value)
    if not torch.allclose(result, value, 0, 0, equal_nan=True):
        raise InputError(
            f"Nothing that decides the action reads {site}, so an edit there would have no effect. "
            "Edit a site that feeds the action, such as one of the policy's hidden_layers."
        )
    return result
