"""Interventions that do the same at every step, as taps that a file can hold."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.channels import ReplaceValues
from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add, Replace, ReplaceSubspace, UnitEdit, Values
from hookedmesa.interventions.intervention import Intervention, as_site_rows
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site
from hookedmesa.policy.wiring import Tap


@dataclass(frozen=True)
class _Masked(UnitEdit):
    """`Replace` as arithmetic, which every runtime has. `taken` is 1 for the donor's units."""

    taken: Float[Tensor, "*place unit"]

    def __call__(self, value: Values, donated: Values) -> Values:
        return value * (1 - self.taken) + donated * self.taken


def check_constant(intervention: Intervention) -> None:
    if not isinstance(intervention, Intervention):
        raise InputError(f"A {type(intervention).__name__} is not an Intervention.")
    if intervention.when is not None:
        problem = "acts only at some steps"
    elif type(intervention.edit) not in (Replace, ReplaceSubspace, Add, ReplaceValues):
        problem = "has an edit other than Replace, ReplaceSubspace and Add"
    elif type(intervention.donor) is not Constant:
        problem = "has a donor other than Constant"
    else:
        return
    raise InputError(
        f"A file holds only constant edits, and the intervention at {intervention.site} {problem}."
    )


def _donated(each: Intervention, site: Site, like: Tensor) -> Shaped[Tensor, "1 ..."]:
    assert isinstance(each.donor, Constant)
    return as_site_rows(torch.as_tensor(each.donor.value).detach().to(like), site, 1)


def _as_hooked(each: Intervention, site: Site, value: Tensor) -> Shaped[Tensor, "row ..."]:
    return each.apply(site, value, _donated(each, site, value).expand_as(value))


def _as_stored(each: Intervention, site: Site, like: Tensor) -> Tap:
    # Any misfit is refused here, in the edit's own words.
    if not _as_hooked(each, site, like.new_zeros(1, *site.shape)).isfinite().all():
        raise InputError(f"The edit of {site.name} holds NaN or infinite values.")
    donated, edit = _donated(each, site, like).contiguous(), each.edit
    if isinstance(edit, Replace):
        edit = _Masked(edit(like.new_zeros(site.units), like.new_ones(site.units)))
    elif isinstance(edit, ReplaceValues):
        edit = _Masked(edit.mask.to(like))
    stored = replace(each, edit=edit)
    return lambda value: stored.apply(site, value, donated.expand_as(value))


def _in_turn(taps: Sequence[Tap], value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
    for tap in taps:
        value = tap(value)
    return value


def _by_site(
    policy: HookedMesaPolicy,
    interventions: Sequence[Intervention],
    tap_of: Callable[[Intervention, Site], Tap],
) -> dict[str, Tap]:
    taps = defaultdict[str, list[Tap]](list)
    for each in interventions:
        site = policy.site(each.site)
        taps[site.name].append(tap_of(each, site))
    return {site: partial(_in_turn, own) for site, own in taps.items()}


def hooked_taps(policy: HookedMesaPolicy, interventions: Sequence[Intervention]) -> dict[str, Tap]:
    """The interventions as a rollout applies them."""
    return _by_site(policy, interventions, lambda each, site: partial(_as_hooked, each, site))


def stored_taps(policy: HookedMesaPolicy, interventions: Sequence[Intervention]) -> dict[str, Tap]:
    """The same, in operations that do not depend on the number of rows."""
    return _by_site(policy, interventions, partial(_as_stored, like=policy.head.low))
