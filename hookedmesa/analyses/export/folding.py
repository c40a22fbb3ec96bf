"""Gains and offsets, taken into a policy's normaliser or into its layers' weights.

A layer takes an edit only if NaN, sent down the same path, shows that nothing goes around it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hookedmesa.analyses.export.check import invented
from hookedmesa.formats.layers import linear
from hookedmesa.interventions.edits import Add, Affine, Remap
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder, parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import has_torch_hooks, is_weighted
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site
from hookedmesa.policy.trees import leaves, take
from hookedmesa.policy.wiring import Tap

# The weight and the bias through which each kind of layer reads its input.
_INPUT_WEIGHTS: dict[type[nn.Module], tuple[str, str]] = {
    nn.Linear: ("weight", "bias"),
    **dict.fromkeys((nn.RNN, nn.GRU, nn.LSTM), ("weight_ih_l0", "bias_ih_l0")),
    **dict.fromkeys((nn.RNNCell, nn.GRUCell, nn.LSTMCell), ("weight_ih", "bias_ih")),
}
# No activation or clip lets rows of all these sizes through unchanged.
_SCALES = (1.0, -1.0, 1e4, -1e4)
MOST_VALUES = 4096
Hook = Callable[[Any, tuple[Any, ...], Any], Any]


class _Line(NamedTuple):
    """value[order] * gain + offset, on a site's flattened values."""

    order: Int[Tensor, " value"]
    gain: Float[Tensor, " value"]
    offset: Float[Tensor, " value"]


def _line(site: Site, edits: Sequence[Intervention]) -> _Line:
    order = torch.arange(site.size).double().reshape(1, *site.shape)
    ends = torch.cat([torch.zeros_like(order), torch.ones_like(order)])
    for each in edits:
        ends = each.apply(site, ends, ends)
        if isinstance(each.edit, Remap):
            moved = replace(each.edit, gain=torch.ones(()), offset=torch.zeros(()))
            order = replace(each, edit=moved).apply(site, order, order)
    return _Line(order.flatten().long(), (ends[1] - ends[0]).flatten(), ends[0].flatten())


def with_statistics(part: ObservationEncoder, mean: Any, std: Any) -> ObservationEncoder:
    layout = (part.categories, part.raw_shape, part.channels_first, part.frames)
    return ObservationEncoder(part.shape, mean, std, part.clip, *layout)


def _into_normaliser(policy: HookedMesaPolicy, key: str, line: _Line) -> _Line | None:
    """Gives what a normaliser cannot do, for the first layer: orders, signs and gains of 0."""
    parts = parts_of(policy.encoder)
    part, back = parts[key], line.order.argsort()
    is_coded = part.categories or part.keeps_integers or part.frames > 1
    if is_coded or type(part) is not ObservationEncoder or len(line.order.unique()) < len(back):
        return None
    mean, std = (each.double().flatten() for each in part.statistics())
    hidden, limit = line.gain == 0, part.clip or torch.inf
    gain, offset = line.gain.masked_fill(hidden, 1), line.offset.masked_fill(hidden, 0)
    parts[key] = with_statistics(part, ((mean - offset) / gain)[back], (std / gain.abs())[back])
    policy.encoder = parts[""] if "" in parts else DictEncoder(parts)
    constant = ((line.offset - mean) / std).clamp(-limit, limit)
    return _Line(line.order, line.gain.sign(), constant * hidden)


def _stays_finite(policy: HookedMesaPolicy, site: str, tap: Tap, hook: Hook) -> bool:
    """Of one whole pass, with `hook` after each layer that could take an edit."""
    obs = policy.as_rows(take(invented(policy)[0], slice(len(_SCALES))))
    layers = [m for m in policy.modules() if type(m) in _INPUT_WEIGHTS and not has_torch_hooks(m)]
    # The network may be a user's, which raises anything on NaN.
    with ExitStack() as stack, suppress(Exception):
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        outcome = policy.run(obs, {site: tap}, policy.first_memory(len(_SCALES)), whole=True)
        return not any(part.isnan().any() for part in leaves(outcome))
    return False


def _markers(policy: HookedMesaPolicy, site: Site) -> Float[Tensor, "row value"]:
    return torch.tensor(_SCALES)[:, None].to(policy.dtype) * torch.linspace(1.1, 1.9, site.size)


def _add_to_bias(layer: nn.Module, name: str, added: Float[Tensor, " unit"]) -> None:
    if (old := getattr(layer, name, None)) is not None:
        old.copy_(old + added)
    elif added.any():
        setattr(layer, name, nn.Parameter(added.to(next(layer.parameters()))))


def _into_writer(policy: HookedMesaPolicy, site: Site, line: _Line) -> bool:
    """Into the Linear layer that gives the site, or that gives quantiles whose mean it is."""
    called, before, markers = list[nn.Module](), list[nn.Module](), _markers(policy, site)
    seen: list[Tensor] = []

    def noting(value: Tensor) -> Tensor:
        before.extend(called[-1:])
        seen.append(value.flatten(1))
        return torch.zeros_like(value)

    _stays_finite(policy, site.name, noting, lambda layer, *_: called.append(layer))
    layer = next(iter(before), None)
    if type(layer) is not nn.Linear or called.count(layer) > 1 or layer.out_features % site.size:
        return False
    copies = layer.out_features // site.size

    def giving(values: Tensor) -> Hook:
        tiled = values.repeat(1, copies)
        return lambda module, _, output: tiled.reshape(output.shape) if module is layer else None

    passes = (giving(markers * torch.nan), giving(markers))
    is_finite = all(_stays_finite(policy, site.name, noting, each) for each in passes)
    if not (is_finite and torch.allclose(seen[-1], markers)):
        return False
    for each in (own for own in (layer.weight, layer.bias) if own is not None):
        rows = each.view(copies, site.size, -1)
        rows.copy_(rows[:, line.order] * line.gain[:, None])
    _add_to_bias(layer, "bias", line.offset.repeat(copies))
    return True


def _into_readers(policy: HookedMesaPolicy, site: Site, line: _Line) -> bool:
    """Into every layer that reads the site, the critic's too."""
    markers, inputs = _markers(policy, site), defaultdict[nn.Module, list[Tensor]](list)
    for branch in policy.branches():
        # gSDE's deviation has no layer of its own.
        if branch.reads == (site.name,) and not any(map(is_weighted, branch.modules())):
            added = linear(torch.eye(site.size), None).to(policy.dtype)
            branch.adapters[0] = nn.Sequential(added, branch.adapters[0])

    def noting(layer: nn.Module, args: tuple[Any, ...], _: Any) -> None:
        inputs[layer].append(args[0].clone())

    _stays_finite(policy, site.name, lambda value: markers.reshape(value.shape), noting)
    columns: dict[nn.Module, Tensor] = {}
    for layer, (given, *again) in inputs.items():
        rows = given.reshape(-1, given.shape[-1])
        if not again and len(rows) == len(markers):
            found = (rows[:, :, None] == markers[:, None]).all(dim=0).long()
            if (found.sum(dim=0) == 1).all():
                columns[layer] = found.argmax(dim=0)

    def mending(layer: nn.Module, args: tuple[Any, ...], _: Any) -> Any:
        if layer not in columns:
            return None
        return layer.forward(args[0].index_fill(-1, columns[layer], 0), *args[1:])

    if not columns or not _stays_finite(policy, site.name, lambda v: v * torch.nan, mending):
        return False
    for layer, own in columns.items():
        weight_name, bias_name = _INPUT_WEIGHTS[type(layer)]
        weight = getattr(layer, weight_name)
        old = weight[:, own].double()
        weight[:, own] = torch.zeros_like(old).index_add(1, line.order, old * line.gain).to(weight)
        _add_to_bias(layer, bias_name, old @ line.offset)
    return True


def _folds(policy: HookedMesaPolicy, name: str, line: _Line) -> bool:
    if name.startswith(OBSERVATION):
        rest = _into_normaliser(policy, name.removeprefix(OBSERVATION).removeprefix("."), line)
        return rest is not None and _folds(policy, name.replace(OBSERVATION, NORMALIZED, 1), rest)
    site = policy.site(name)
    if all(map(torch.equal, line, _line(site, []))):
        return True
    if site.size > MOST_VALUES or not site.feeds_action or not name.startswith(("net", "input")):
        return False
    return _into_writer(policy, site, line) or _into_readers(policy, site, line)


@torch.no_grad()
def folded(policy: HookedMesaPolicy, arm: Sequence[Intervention]) -> HookedMesaPolicy | None:
    """A copy with all these edits in its numbers, or None if one of them does not fold."""
    by_site = defaultdict[str, list[Intervention]](list)
    for each in arm:
        if type(each.edit) not in (Add, Affine, Remap) or getattr(each.edit, "bounds", None):
            return None
        by_site[policy.site(each.site).name].append(each)
    policy, last = deepcopy(policy), list(policy.wiring.sites)[-1]
    # A layer must take the edit that is nearest to it first.
    for name in [name for name in reversed(policy.sites) if name in by_site]:
        line = _line(policy.site(name), by_site[name])
        if _folds(policy, name, line):
            continue
        if name != last or not policy.wiring.is_chain:
            return None
        # It ends in something else than a Linear layer, so it gets one more.
        policy.net.add_module("edit", linear(torch.eye(policy.outputs), None).to(policy.dtype))
        kept = ("head", "encoder", "critic", "distribution", "info")
        policy = HookedMesaPolicy(policy.net, **{part: getattr(policy, part) for part in kept})
        if not _folds(policy, list(policy.wiring.sites)[-1], line):
            return None
    return policy
