"""What can be ablated, what takes its place, and random controls of the same size."""

import operator
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses.common import site_to_edit
from hookedmesa.analyses.directions import Directions
from hookedmesa.directions.basis import Basis
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.states import States
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site
from hookedmesa.stats.bootstrap import mean_with_interval


def _channel_sites(policy: HookedMesaPolicy) -> dict[str, Site]:
    """A discrete observation's channels are those of its code."""
    raw, coded = policy.input_sites(OBSERVATION), policy.input_sites(NORMALIZED)
    return {
        f"{key} channel".strip(): policy.site(
            raw[index] if part.categories is None else coded[index]
        )
        for index, (key, part) in enumerate(parts_of(policy.encoder).items())
        if not part.keeps_integers
    }


def sites_to_ablate(
    policy: HookedMesaPolicy, layer: str | None, channels: bool, only_one: bool
) -> dict[str, Site]:
    """By what their units are called. Only a Dict observation's channels lie in several."""
    if not channels and layer != OBSERVATION:
        return {"unit": site_to_edit(policy, layer)}
    if layer not in (None, OBSERVATION):
        raise InputError(f"Pass {option('channels')} or {option('layer')}, not both.")
    sites = _channel_sites(policy)
    if not sites:
        raise InputError(f"{policy.info.name} embeds its observations, so it has no channels.")
    if only_one and len(sites) > 1:
        known = ", ".join(site.name for site in sites.values())
        raise InputError(f"Name one key's site with {option('layer')}: {known}.")
    return sites


def unit_edit(units: int | Sequence[int], width: int, noun: str) -> tuple[str, Edit]:
    """A name for one unit or a set, and the edit that replaces it."""
    try:
        members = sorted({*map(operator.index, units if isinstance(units, Iterable) else [units])})
    except TypeError:
        raise InputError(f"A {noun} is a whole number, and {units!r} holds others.") from None
    if not members:
        raise InputError(f"A set of {noun}s is empty.")
    for unit in members:
        check_count(f"The index of a {noun}", unit, 0, width - 1)
    return f"{noun}{'s' * (len(members) > 1)} {'+'.join(map(str, members))}", Replace(members)


def constant_donor(finder: Directions, method: str) -> Constant:
    """For `zero` or `mean`."""
    return Constant(finder.values.mean(dim=0) * (method == "mean"))


DEFAULT_CONTROLS = 19
MAX_CONTROLS = 199


def random_edits(edit: Edit, width: int, count: int) -> dict[Hashable, Edit]:
    """Up to `count` different ones. Targets of one size share most of theirs, under one key.

    A set is drawn from the other units, as far as they go. A whole layer has no control.
    """
    if isinstance(edit, ReplaceSubspace):
        rank = edit.basis.rank
        draws = range(1, count + 1) if rank < width else ()
        return {
            f"random subspace {n} of rank {rank}": ReplaceSubspace(
                Basis.spanning(np.random.default_rng(n).normal(size=(width, rank)))
            )
            for n in draws
        }
    assert isinstance(edit, Replace) and edit.units is not None
    own, random, found = set(edit.units), np.random.default_rng(0), dict[Hashable, Edit]()
    # A narrow layer has fewer sets than are asked for.
    for _ in range(20 * count if len(own) < width else 0):
        order = sorted(random.permutation(width).tolist(), key=own.__contains__)
        members = sorted(order[: len(own)])
        found["+".join(map(str, members))] = Replace(members)
        if len(found) == count:
            break
    return found


def control_columns(
    edited: Readouts, controls: Sequence[Readouts], baseline: Readouts, readout: str
) -> dict[str, float]:
    """`excess` is the effect less the controls' mean effect, with an interval over the seeds."""
    changes = np.array([control[readout] - baseline[readout] for control in controls])
    own, effects = edited[readout] - baseline[readout], changes.mean(axis=1)
    excess, low, high = mean_with_interval(own - changes.mean(axis=0))
    return {
        "controls": len(controls),
        "controls_as_large": int((np.abs(effects) >= abs(own.mean()) * (1 - 1e-6)).sum()),
        "control_effect": float(effects.mean()),
        "control_lowest": float(effects.min()),
        "control_highest": float(effects.max()),
        "excess": excess,
        "excess_low": low,
        "excess_high": high,
    }


MOST_ROWS = 1024
MOST_GRADIENTS = 2**24


def rows_to_use(policy: HookedMesaPolicy, site: Site) -> int:
    return max(16, min(MOST_ROWS, MOST_GRADIENTS // (policy.outputs * site.size)))


@torch.enable_grad()
def _gradients(
    policy: HookedMesaPolicy, site: Site, states: States
) -> tuple[Float[Tensor, "row ..."], Float[Tensor, "row output value"]]:
    """The site, and the gradient of each action; or of each logit less their mean, since a
    common shift chooses nothing."""
    kept: list[Tensor] = []

    def track(value: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        kept.append(value.detach().requires_grad_())
        return kept[0]

    obs, memory = states.inputs(policy)
    # An epsilon-greedy policy's logits have no gradient, where its action values do.
    scored = policy if site.name.startswith("distribution") else policy.variant(distribution=None)
    outcome = scored.run(obs, {site.name: track}, memory)
    scores = outcome.centre if policy.head.discrete else outcome.result
    assert scores is not None
    if not scores.requires_grad:
        return kept[0].detach(), scores.new_zeros(*scores.shape, site.size)
    each = [
        torch.autograd.grad(column.sum(), kept, retain_graph=True, materialize_grads=True)[0]
        for column in scores.unbind(1)
    ]
    stacked = torch.stack(each, dim=1).flatten(2)
    centred = policy.head.kind == "argmax"
    return kept[0].detach(), stacked - stacked.mean(dim=1, keepdim=True) if centred else stacked


def attributions(
    policy: HookedMesaPolicy,
    interventions: Sequence[Intervention],
    states: States,
    donated: Float[Tensor, "row ..."],
) -> list[float]:
    """For interventions at one site, each given `donated`, on average over the states."""
    site = policy.site(interventions[0].site)
    value, gradients = _gradients(policy, site, states)
    changes = ((each.apply(site, value, donated) - value).flatten(1) for each in interventions)
    moves = ((gradients * change[:, None]).sum(dim=2) for change in changes)
    return [float(move.norm(dim=1).mean()) for move in moves]
