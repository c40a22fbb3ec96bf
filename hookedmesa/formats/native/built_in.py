"""A copy of a policy whose network applies some taps itself, so that a file can hold them."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from functools import reduce
from typing import Any

from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.program import Program
from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes
from hookedmesa.policy.distributions import Categorical, Gaussian
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder, parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import is_chain
from hookedmesa.policy.sites import LOGITS, MEAN, MEMORY, NORMALIZED, OBSERVATION
from hookedmesa.policy.trees import Tree, count, leaves, mapped, with_leaves
from hookedmesa.policy.wiring import INPUT, Port, Tap, action_output

Copies = dict[nn.Module, list[nn.Module]]


class Edited(nn.Module):
    """One call of a layer, with taps on its first input and its outputs, by `Port.leaf`."""

    def __init__(self, layer: nn.Module, taps: Mapping[int, tuple[Port, Tap]]) -> None:
        super().__init__()
        self.layer, self.taps = layer, taps

    def _tapped(self, leaf: int, tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
        if leaf not in self.taps:
            return tensor
        port, tap = self.taps[leaf]
        if tensor.shape[1:] == port.shape and not port.batch_axis:
            return tap(tensor)
        moved = tensor.movedim(port.batch_axis, 0)
        edited = tap(moved.reshape(-1, *port.shape)).reshape(moved.shape)
        return edited.movedim(0, port.batch_axis).contiguous()

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        original = leaves((args, kwargs))[0]
        in_place = any(port.in_place for port, _ in self.taps.values())
        given = self._tapped(INPUT, original.clone() if in_place else original)
        args, kwargs = mapped(lambda each: given if each is original else each, (args, kwargs))
        output = self.layer(*args, **kwargs)
        result = with_leaves(output, [self._tapped(*each) for each in enumerate(leaves(output))])
        if not in_place:
            return result
        original.copy_(result if output is given else given)
        return original if output is given else result


class EditedEnds(nn.Module):
    """A network with taps on its input, its memory and its output.

    An observation that is edited before it is normalised has its normaliser in here.
    """

    def __init__(self, policy: HookedMesaPolicy, net: nn.Module, taps: Mapping[str, Tap]) -> None:
        super().__init__()
        self.actor, self.memory, self.taps = net, policy.memory, taps
        parts, sites = parts_of(policy.encoder), policy.input_sites(OBSERVATION)
        self.keys = [key for key, site in zip(parts, sites, strict=True) if site in taps]
        self.normalizers = nn.ModuleList(parts[key] for key in self.keys)

    def _tapped(self, site: str, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        return self.taps[site](value) if site in self.taps else value

    def _input(self, key: str, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        suffix = f".{key}" if key else ""
        if key in self.keys:
            raw = self._tapped(OBSERVATION + suffix, value)
            value = self.normalizers[self.keys.index(key)](raw, value.dtype)
        return self._tapped(NORMALIZED + suffix, value)

    def forward(self, obs: Tree, *state: Tree) -> Tree:
        rows = count(obs)
        if isinstance(obs, dict):
            obs = {key: self._input(key, part) for key, part in obs.items()}
        else:
            obs = self._input("", obs)
        if not state:
            return self._tapped("net", action_output(self.actor(obs), rows))
        if self.memory is not None and MEMORY in self.taps:
            state = (self.memory.unpack(self.taps[MEMORY](self.memory.pack(state[0], rows))),)
        result, following = self.actor(obs, *state)
        return self._tapped("net", action_output(result, rows)), following


def _separate_calls(original: nn.Module, own: nn.Module, copies: Copies) -> None:
    """Give each call within `own`, a copy of `original`, a module to itself."""
    copies[original].append(own)
    if is_chain(original):
        for pair in zip(original.children(), own.children(), strict=True):
            _separate_calls(*pair, copies)
    for index, step in enumerate(own._steps if isinstance(own, Program) else ()):
        if "module" in step:
            called = original.get_submodule(step["module"])
            if called in copies:
                step["module"] = f"{step['module'].replace('.', '_')}_call_{index}"
                own.add_module(step["module"], deepcopy(called))
            _separate_calls(called, own.get_submodule(step["module"]), copies)


def _port_of(policy: HookedMesaPolicy, site: str) -> Port:
    if site in policy.wiring.heads:
        raise InputError(f"An edit of {site} lies within torch's attention, and no file holds it.")
    if site in policy.wiring.ports:
        return policy.wiring.ports[site]
    path = ""
    for position in site.split(".")[1:]:
        path = f"{path}.{list(policy.net.get_submodule(path)._modules)[int(position)]}".lstrip(".")
    return Port(path, 0, 1, 0, 0, policy.site(site).shape, False)


def edited_layers(policy: HookedMesaPolicy, taps: Mapping[str, Tap]) -> nn.Module:
    """A copy of a stored policy's network, with these taps on its layers."""
    net, copies = deepcopy(policy.net), defaultdict[nn.Module, list[nn.Module]](list)
    _separate_calls(policy.net, net, copies)
    wanted = defaultdict[nn.Module, dict[int, tuple[Port, Tap]]](dict)
    for site, tap in taps.items():
        port = _port_of(policy, site)
        wanted[copies[policy.net.get_submodule(port.path)][port.call]][port.leaf] = (port, tap)
    # Inner layers come first, while their paths still hold.
    for path, module in reversed(list(net.named_modules())):
        if path and module in wanted:
            net.set_submodule(path, Edited(module, wanted[module]))
    return Edited(net, wanted[net]) if net in wanted else net


def _at_the_ends(policy: HookedMesaPolicy, taps: Mapping[str, Tap]) -> dict[str, Tap]:
    """The taps outside the network's layers. Those on what it gives go under `net`."""
    distribution = policy.distribution
    is_output = isinstance(distribution, Categorical) and not distribution.of_probabilities
    outputs = ["net", MEAN, LOGITS] if is_output else ["net", MEAN]
    coded = zip(policy.input_sites(OBSERVATION), parts_of(policy.encoder).values(), strict=True)
    inputs = [site for site, part in coded if not (part.categories or part.keeps_integers)]
    inputs += [*policy.input_sites(NORMALIZED), MEMORY]
    for site in taps.keys() - {*inputs, *outputs, *policy.wiring.sites}:
        raise InputError(
            f"A file cannot hold an edit of {site}. Edit {NORMALIZED}, the memory or a site of "
            "the actor's network."
        )
    ends = {site: taps[site] for site in inputs if site in taps}
    if last := [taps[site] for site in outputs if site in taps]:
        ends["net"] = lambda output: reduce(lambda value, tap: tap(value), last, output)
    return ends


def with_taps_built_in(policy: HookedMesaPolicy, taps: Mapping[str, Tap]) -> HookedMesaPolicy:
    """It has no critic, and no deviation that depends on the state. Each tap must do the same
    tensor operations whatever its rows hold."""
    ends, distribution = _at_the_ends(policy, taps), policy.distribution
    if isinstance(distribution, Gaussian) and distribution.branch is not None:
        distribution = None
    # A stored forward is a list of calls, which can be pointed at other modules.
    stored = policy_from_bytes(policy_to_bytes(policy))
    inner = {site: tap for site, tap in taps.items() if site.startswith("net.")}
    net, parts = edited_layers(stored, inner), parts_of(policy.encoder)
    if ends:
        net = EditedEnds(policy, net, ends)
        for key in net.keys:
            part = parts[key]
            parts[key] = ObservationEncoder(
                part.shape, raw_shape=part.raw_shape, channels_first=part.channels_first
            )
    memory = stored.memory
    return HookedMesaPolicy(
        net,
        head=policy.head,
        encoder=parts[""] if "" in parts else DictEncoder(parts),
        initial_state=memory and (lambda rows: memory.unpack(memory.start(rows))),
        distribution=distribution,
        info=policy.info,
    )
