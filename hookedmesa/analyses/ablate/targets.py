"""What can be ablated, and what takes its place."""

import operator
from collections.abc import Iterable, Sequence

from hookedmesa.analyses.common import site_to_edit
from hookedmesa.analyses.directions import Directions
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site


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
