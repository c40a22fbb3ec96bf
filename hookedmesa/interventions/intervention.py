"""A site, an edit and a donor, which together act as a hook."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Constant, Donor
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.policy.hook_point import HookPoint, current_step


def fitted(
    donated: Float[Tensor, "..."], value: Float[Tensor, "row unit"], site: str
) -> Float[Tensor, "row unit"]:
    """A donor's number, vector or rows, as rows like `value`."""
    if donated.shape not in (torch.Size(), value.shape[-1:], value.shape):
        raise InputError(
            f"The donor gave shape {tuple(donated.shape)}, but {site} has {tuple(value.shape)}."
        )
    return donated.to(value).expand_as(value)


@dataclass(frozen=True)
class Intervention:
    """At every step of a rollout: site <- edit(site, donor(site, step)). The default zeroes it."""

    site: str
    edit: Edit = field(default_factory=Replace)
    donor: Donor = field(default_factory=Constant)

    def __call__(
        self, value: Float[Tensor, "row unit"], hook: HookPoint
    ) -> Float[Tensor, "row unit"]:
        step = current_step.get()
        if step is None:
            raise InputError("An intervention acts inside a rollout: pass it as interventions=.")
        return self.edit(value, fitted(self.donor(self.site, step), value, self.site))
