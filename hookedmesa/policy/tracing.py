"""Finding a network's sites, by watching it run on two rows and on three."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.attention import PARTS, Attending
from hookedmesa.policy.dataflow import with_dataflow
from hookedmesa.policy.layers import CONVOLUTIONS, is_chain, is_weighted, positions
from hookedmesa.policy.past_action import action_sites
from hookedmesa.policy.side_by_side import agree, check_side_by_side, same
from hookedmesa.policy.sites import Site
from hookedmesa.policy.trees import Tree, leaves, take
from hookedmesa.policy.wiring import (
    INPUT,
    Forward,
    Port,
    Result,
    Tap,
    Wiring,
    action_output,
    call_network,
    watching,
)

ROWS = 3
ACTOR, CRITIC = "net", "critic"


@dataclass(eq=False)
class _ModuleCall:
    """One call of a module. `given` is its first input, and `version` that tensor's before it."""

    module: nn.Module
    name: str
    number: int
    by_position: bool
    given: Tensor | None
    version: int
    children: int = 0
    in_place: bool = False
    returns_tensor: bool = False


class _Tracer:
    def __init__(self, net: nn.Module, prefix: str) -> None:
        self.prefix, self.stack, self.counts = prefix, list[_ModuleCall](), Counter[nn.Module]()
        self.paths = {module: path for path, module in net.named_modules()}
        # Copies of each call's first input and of its outputs, in the order that they came.
        self.tensors: dict[tuple[_ModuleCall, int], Tensor] = {}
        # For each call of attention: the call that it is in, its parts, and the tensors so far.
        self.attended: list[tuple[_ModuleCall, dict[str, Tensor], int]] = []

    def attention_taps(self, _: int) -> dict[str, Tap]:
        self.attended.append((self.stack[-1], parts := dict[str, Tensor](), len(self.tensors)))
        return {part: partial(parts.setdefault, part) for part in PARTS}

    def _name(self, module: nn.Module) -> str:
        if not self.stack:
            return self.prefix
        parent = self.stack[-1]
        parent.children += 1
        if is_chain(parent.module):
            position = parent.children - 1
            key = position if parent.by_position else list(parent.module._modules)[position]
            return f"{parent.name}.{key}"
        for path, child in parent.module.named_modules():
            if child is module and path:
                return f"{parent.name}.{path}"
        return f"{self.prefix}.{self.paths[module]}"

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = next(iter(leaves((args, kwargs))), None)
        parent = self.stack[-1] if self.stack else None
        by_position = is_chain(module) and (parent is None or parent.by_position)
        name, number = self._name(module), self.counts[module]
        call = _ModuleCall(module, name, number, by_position, given, _version(given))
        self.counts[module] += 1
        self.stack.append(call)
        # In a Sequential, a module's input is the site before it.
        if given is not None and parent is not None and not is_chain(parent.module):
            self.tensors[call, INPUT] = given.clone()

    def after(self, module: nn.Module, args: Any, output: Tree) -> None:
        call = self.stack.pop()
        says_so = getattr(module, "inplace", False) is True
        call.in_place = says_so or _version(call.given) != call.version
        call.returns_tensor = isinstance(output, Tensor)
        for leaf, tensor in enumerate(leaves(output)):
            self.tensors[call, leaf] = tensor.clone()


def _version(tensor: Shaped[Tensor, "..."] | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def _watch(run: Forward, prefix: str, rows: int) -> tuple[_Tracer, Tree]:
    tracer = _Tracer(run.net, prefix)
    run = run._replace(inputs=take(run.inputs, slice(rows)))
    # TorchScript takes no hooks, so it has no sites inside it.
    modules = [each for each in tracer.paths if not isinstance(each, torch.jit.ScriptModule)]
    with watching(modules, tracer), torch.no_grad(), Attending(tracer.attention_taps):
        result, _ = call_network(*run, run.first_state())
    return tracer, result


def _layout(
    two: Shaped[Tensor, "..."], three: Shaped[Tensor, "..."]
) -> tuple[int, tuple[int, ...]] | None:
    """The batch axis and one row's shape. None unless rows lie apart, one after another."""
    grown = [axis for axis in range(two.ndim) if two.shape[axis] != three.shape[axis]]
    if two.ndim != three.ndim or len(grown) != 1:
        return None
    [axis] = grown
    length, *others = two.movedim(axis, 0).shape
    if length * ROWS != three.shape[axis] * 2:
        return None
    if length == 2:
        return axis, tuple(others)
    return (axis, (length // 2, *others)) if same(two, three.narrow(axis, 0, length)) else None


def _unit_axis(shape: tuple[int, ...], module: nn.Module, latest: nn.Module | None) -> int:
    """Channels come first after a convolution, and last after any other weighted layer."""
    if isinstance(module, CONVOLUTIONS):
        return -len(shape)
    if len(shape) < 2 or is_weighted(module):
        return -1
    if isinstance(latest, CONVOLUTIONS):
        if shape[0] != latest.out_channels == shape[-1]:
            return -1
        return -len(shape)
    return -len(shape) if latest is None and len(shape) > 2 else -1


def _named_events(tracer: _Tracer) -> dict[str, tuple[_ModuleCall, int]]:
    """By site. A module that is called several times gets `#0`, `#1` and so on."""
    calls = defaultdict[str, list[_ModuleCall]](list)
    for call in dict.fromkeys(call for call, _ in tracer.tensors):
        calls[call.name].append(call)
    named = {}
    for call, leaf in tracer.tensors:
        name = call.name
        if len(calls[name]) > 1:
            name += f"#{calls[name].index(call)}"
        if leaf:
            name += ".input" if leaf == INPUT else f".output{leaf}"
            # A submodule may have that name too.
            if len(calls.get(name, ())) == 1:
                name += "_"
        named[name] = (call, leaf)
    return named


@torch.no_grad()
def _check_fast_path(run: Forward, spelt_out: Shaped[Tensor, "row ..."]) -> None:
    if not same(action_output(call_network(*run, run.first_state())[0], ROWS), spelt_out):
        raise InputError(
            "The network acts differently on torch's fast path for attention than in training. "
            "That path reads a float mask as true or false, and ignores is_causal and autocast. "
            "Call torch.backends.mha.set_fastpath_enabled(False) first, also in your own loop."
        )


def _without_aliases(wiring: Wiring, run: Forward) -> Wiring:
    """Less the ports that cannot take a copy: their tensor is changed later under another name."""

    def result(names: Iterable[str]) -> Result:
        # Under a mode, torch takes no fast path that a tap would turn off.
        with Attending(lambda _: {}):
            return run(wiring, dict.fromkeys(names, Tensor.clone))

    if not wiring.ports or agree(plain := result(()), result(wiring.ports)):
        return wiring
    aliases = {name for name in wiring.ports if not agree(plain, result([name]))}
    sites = {name: site for name, site in wiring.sites.items() if name not in aliases}
    ports = {name: port for name, port in wiring.ports.items() if name not in aliases}
    return replace(wiring, sites=sites, ports=ports)


def trace(
    run: Forward, prefix: str, read: Sequence[str] = (), only_compared: bool = False
) -> Wiring:
    """The wiring of a network, given `ROWS` different rows of its inputs.

    Whatever it raises on those is passed on. Other networks read the sites in `read`.
    """
    check_side_by_side(run, only_compared)
    net, (small, _), (large, second) = run.net, _watch(run, prefix, 2), _watch(run, prefix, ROWS)
    twins = _named_events(small)
    output = action_output(second, ROWS)
    if any(isinstance(call.module, nn.MultiheadAttention) for call, *_ in large.attended):
        _check_fast_path(run, output)
    sites: dict[str, Site] = {}
    ports: dict[str, Port] = {}
    modules: dict[str, nn.Module] = {}
    plain, latest = set(), None
    for name, (call, leaf) in _named_events(large).items():
        tensor, module = large.tensors[call, leaf], call.module
        # The network's own output is named below, and its next state is `memory`.
        if name not in twins or (module is net and not 0 < leaf < len(leaves(second))):
            continue
        if (layout := _layout(small.tensors[twins[name]], tensor)) is None:
            continue
        axis, shape = layout
        if leaf == 0 and call.returns_tensor and tensor.shape == (ROWS, *shape) and axis == 0:
            plain.add(name)
        owned = leaf == 0 and (is_weighted(module) or not module._modules)
        parameters = sum(p.numel() for p in module.parameters()) if owned else 0
        kind = module._get_name() + {INPUT: " input", 0: ""}.get(leaf, " output")
        sites[name] = Site(name, shape, kind, _unit_axis(shape, module, latest), False, parameters)
        path, calls = large.paths[module], large.counts[module]
        ports[name] = Port(path, call.number, calls, leaf, axis, shape, call.in_place)
        if leaf != INPUT:
            modules[name] = module
            latest = module if is_weighted(module) else latest

    stages = [name for name, _ in positions(net, prefix)]
    has_hooks = net._forward_hooks or net._forward_pre_hooks
    chain = is_chain(net) and len(run.inputs) == 1 and bool(stages) and plain.issuperset(stages)
    chain = chain and sites[stages[-1]].shape == output.shape[1:] and not has_hooks
    if chain:
        ports = {name: port for name, port in ports.items() if name not in stages}
    else:
        sites[prefix] = Site(prefix, tuple(output.shape[1:]), net._get_name())
        modules[prefix] = net
    wiring = _without_aliases(Wiring(prefix, chain, sites, ports), run)
    wiring = with_dataflow(wiring, modules, run, read)
    if prefix == CRITIC:
        return wiring
    if run.memory is not None and not hasattr(net, "tell"):
        wiring = replace(wiring, action_sites=action_sites(run, wiring))
    return _with_heads(wiring, small, large)


def _with_heads(wiring: Wiring, small: _Tracer, large: _Tracer) -> Wiring:
    """With the sites within each call of attention, before the first site that follows it."""
    heads: dict[str, Port] = {}
    events = _named_events(large)
    names = {call: name for name, (call, leaf) in events.items() if leaf == 0}
    owners, before = [call for call, *_ in large.attended], defaultdict[str, list[Site]](list)
    both = zip(large.attended, small.attended, strict=False)
    for number, ((call, parts, earlier), (_, twins, _)) in enumerate(both):
        layer = owner = names.get(call, call.name)
        if owners.count(call) > 1:
            layer += f".attention{owners[:number].count(call)}"
        own = wiring.sites.get(owner)
        later = (name for name in list(events)[earlier:] if name in wiring.sites)
        following = next(later, list(wiring.sites)[-1])
        for part, tensor in parts.items():
            if (layout := _layout(twins[part], tensor)) is None:
                continue
            # Attention without an axis of heads has one head.
            axis, shape = layout[0], (1,) * (3 - len(layout[1])) + layout[1]
            # A submodule may have that name too.
            name = f"{layer}.{part}{'_' if f'{layer}.{part}' in wiring.sites else ''}"
            site = Site(name, shape, "attention", -2 if PARTS[part] == "token" else -3)
            site = replace(site, feeds_action=not own or own.feeds_action, unit_name=PARTS[part])
            before[following].append(site)
            place = large.paths[call.module], number, len(owners), list(PARTS).index(part)
            heads[name] = Port(*place, axis, shape, False)
    sites = {
        each.name: each for name, site in wiring.sites.items() for each in (*before[name], site)
    }
    return replace(wiring, sites=sites, heads=heads)
