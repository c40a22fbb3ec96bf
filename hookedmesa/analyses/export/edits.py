"""The edits that a file can hold: constant ones, such as those that `ablate` and `steer` try."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.ablate.run import Targets
from hookedmesa.analyses.channels import ReplaceValues
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.steer import check_strengths, dose, single_direction, unit_length
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add, Replace, ReplaceSubspace, UnitEdit, Values
from hookedmesa.interventions.intervention import Intervention, as_site_rows
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site
from hookedmesa.policy.wiring import Tap

_EDITS = (Replace, ReplaceSubspace, Add, ReplaceValues)


@dataclass(frozen=True)
class _Masked(UnitEdit):
    """`Replace` as arithmetic, which every runtime has. `taken` is 1 for the donor's units."""

    taken: Float[Tensor, "*place unit"]

    def __call__(self, value: Values, donated: Values) -> Values:
        return value * (1 - self.taken) + donated * self.taken


def check_constant(each: Intervention) -> None:
    if not isinstance(each, Intervention):
        raise InputError(f"A {type(each).__name__} is not an Intervention.")
    problems = {
        "acts only at some steps": each.when is not None,
        "has an edit other than Replace, ReplaceSubspace and Add": type(each.edit) not in _EDITS,
        "has a donor other than Constant": type(each.donor) is not Constant,
    }
    for problem in filter(problems.get, problems):
        raise InputError(f"A file holds only constant edits, and that of {each.site} {problem}.")


def _applied(
    edits: Sequence[tuple[Intervention, Tensor]], site: Site, value: Shaped[Tensor, "row ..."]
) -> Shaped[Tensor, "row ..."]:
    for each, donated in edits:
        value = each.apply(site, value, donated.to(value).expand_as(value))
    return value


def as_taps(policy: HookedMesaPolicy, arm: Sequence[Intervention], stored: bool) -> dict[str, Tap]:
    """As a rollout applies them, or if `stored` in operations that suit any number of rows."""
    edits, like = defaultdict[str, list[tuple[Intervention, Tensor]]](list), policy.head.low
    for each in arm:
        assert isinstance(each.donor, Constant)
        site = policy.site(each.site)
        donated = as_site_rows(torch.as_tensor(each.donor.value).detach(), site, 1).contiguous()
        # Any misfit is refused here, in the edit's own words.
        if not _applied([(each, donated)], site, like.new_zeros(1, *site.shape)).isfinite().all():
            raise InputError(f"The edit of {site.name} holds NaN or infinite values.")
        if stored and isinstance(each.edit, Replace):
            taken = each.edit(like.new_zeros(site.units), like.new_ones(site.units))
            each = replace(each, edit=_Masked(taken))
        elif stored and isinstance(each.edit, ReplaceValues):
            each = replace(each, edit=_Masked(each.edit.mask.to(like)))
        edits[site.name].append((each, donated))
    return {name: partial(_applied, own, policy.site(name)) for name, own in edits.items()}


@dataclass(frozen=True)
class NamedEdits:
    """The keywords of `export` that name edits, checked against one another."""

    layer: str | None
    units: Sequence[int] | None
    channels: bool
    method: str | None
    direction: DirectionSource | None
    strength: float | None
    against: PolicySource

    def __post_init__(self) -> None:
        if self.method not in (None, "zero", "mean"):
            raise InputError(f"A file can hold zero or mean ablation, not {self.method!r}.")
        if self.strength is not None:
            check_strengths([self.strength])
        if self.direction is not None and self.strength is None and self.method is None:
            raise InputError(
                f"Pass {option('strength', 'S')} to add the direction, or "
                f"{option('method', 'mean')} to ablate it."
            )
        steers, ablates = self.strength is not None, self.method is not None
        needs = {
            "strength": steers and self.direction is None,
            "against": self.against is not None and self.direction is None,
            "method": ablates and self.units is None and (steers or self.direction is None),
            "channels": self.channels and not self.any_given,
            "layer": self.layer is not None and not self.any_given,
        }
        for name in filter(needs.get, needs):
            partner = "direction" if name in ("strength", "against") else "units"
            raise InputError(f"{option(name)} does nothing here. It goes with {option(partner)}.")

    @property
    def any_given(self) -> bool:
        return self.units is not None or self.direction is not None

    def fit(
        self, policy: HookedMesaPolicy, on: Trial
    ) -> tuple[dict[str, Intervention], Directions]:
        """By what each does, ablations before steering; and what found their directions."""
        method = self.method or "mean"
        targets = Targets(policy, self.layer, self.channels, method, on, self.against)
        finder, site = targets.finder, targets.site
        ablated = [] if self.units is None else [targets.units(self.units)]
        if self.direction is not None and self.strength is None:
            ablated.append(targets.subspace(*targets.find(self.direction)))
        edits = {f"{method} ablation of {a.name} at {e.site}": e for a in ablated for e in a.arm}
        if self.direction is not None and self.strength is not None:
            name, basis = single_direction(*targets.find(self.direction))
            words = f"{name} added to {site.name} at strength {self.strength:g}"
            edits[words] = dose(site, basis, self.strength * unit_length(finder))
        return edits, finder
