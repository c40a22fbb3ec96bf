"""A site, an edit, a donor, and when to act."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Constant, Donor
from hookedmesa.interventions.edits import Edit, Replace, UnitEdit
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookPoint
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import Site
from hookedmesa.policy.step import Step

Condition = Callable[[Step], bool | Bool[Tensor, " row"] | Bool[np.ndarray, " row"]]


@dataclass(frozen=True)
class Intervention:
    """During a rollout: site <- edit(site, donor(site, step)). The default zeroes the site.

    Args:
        site: A hook point's name.
        edit: Any function of (value, donated).
        donor: Any function of (site, step).
        when: A function of the step that gives true or false, for all rows or for each. By
            default it acts at every step.

    Example:
        >>> forget = Intervention("memory", when=lambda step: step.number == 3)
    """

    site: str
    edit: Edit = field(default_factory=Replace)
    donor: Donor = field(default_factory=Constant)
    when: Condition | None = None

    @property
    def replaces_all(self) -> bool:
        """Whether nothing of the recipient's own value is left where it acts."""
        return type(self.edit) is Replace and self.edit.units is None

    def chosen_rows(self, step: Step) -> bool | Int[Tensor, " chosen"]:
        """Those on which it acts at this step: all, none, or some."""
        answer = True if self.when is None else self.when(step)
        if isinstance(answer, bool):
            return answer
        chosen = torch.as_tensor(answer if answer is not None else 0.0, device=step.rows.device)
        if chosen.dtype != torch.bool or chosen.shape not in ((), step.rows.shape):
            raise InputError(
                f"`when` at {self.site} must give true or false, for all {len(step.rows)} rows or "
                f"for each, not {type(answer).__name__} of {chosen.dtype}, {tuple(chosen.shape)}."
            )
        if not chosen.ndim:
            return bool(chosen)
        rows = chosen.nonzero()[:, 0]
        return rows if 0 < len(rows) < len(chosen) else bool(len(rows))

    def apply(
        self, site: Site, value: Shaped[Tensor, "row ..."], donated: Shaped[Tensor, "row ..."]
    ) -> Shaped[Tensor, "row ..."]:
        if not isinstance(self.edit, UnitEdit):
            given = value.clone()
            return HookPoint(site.name).checked(self.edit(given, donated.clone()), given)
        if site.unit_axis == -1 and site.shape:
            return self.edit(value, donated)
        if not site.shape:
            return self.edit(value[:, None], donated[:, None])[:, 0]
        last = (part.movedim(site.unit_axis, -1) for part in (value, donated))
        return self.edit(*last).movedim(-1, site.unit_axis)


def as_site_rows(
    donated: Shaped[Tensor, "..."], site: Site, rows: int
) -> Shaped[Tensor, "row ..."]:
    """A donor's number, vector of units, single value or rows, as rows of the site."""
    shape = (rows, *site.shape)
    if not isinstance(donated, Tensor):
        raise InputError(
            f"The donor for {site.name} gave a {type(donated).__name__}, not a tensor."
        )
    if donated.shape == shape:
        return donated
    if site.shape and donated.shape == (site.units,):
        donated = donated.reshape(-1, *[1] * (-site.unit_axis - 1))
    elif donated.shape not in ((), site.shape):
        raise InputError(
            f"The donor gave shape {tuple(donated.shape)}, but {site.name} has {shape}."
        )
    return donated.expand(shape)


@dataclass(frozen=True)
class Intervened:
    """A policy together with interventions, which `rollout` and `evaluate` take as one.

    Args:
        policy: The one that drives.
        interventions: Applied in every episode, before any that the rollout adds.
        name: What results call it.
    """

    policy: HookedMesaPolicy
    interventions: Sequence[Intervention]
    name: str

    @property
    def info(self) -> PolicyInfo:
        return PolicyInfo(self.name, "policy with interventions", inputs=self.policy.info.inputs)
