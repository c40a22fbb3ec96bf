"""Neighbouring arms whose interventions can be applied in one call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from hookedmesa.interventions.edits import Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import Site, per_unit

Arm = Sequence[Intervention]
Values = Shaped[Tensor, "row ..."]


@dataclass
class Span:
    """Arms from `first` to just before `end`.

    Attributes:
        intervention: The first one's. The others have the same, or differ only in their `units`.
        units: Which each arm replaces, if they differ.
    """

    intervention: Intervention
    site: Site
    first: int
    end: int
    units: Bool[Tensor, "arm unit"] | None = None

    def apply(self, arms: Int[Tensor, " row"], value: Values, donated: Values) -> Values:
        if self.units is None:
            return self.intervention.apply(self.site, value, donated)
        chosen = self.units.to(arms.device)[arms - self.first]
        return donated.where(per_unit(self.site, chosen), value)


def _differ_in_units(first: Intervention, second: Intervention) -> bool:
    alike = first.site == second.site and first.donor is second.donor and first.when is second.when
    return alike and all(type(e.edit) is Replace and not e.replaces_all for e in (first, second))


def spans_of(arms: Sequence[Arm], site_of: Callable[[str], Site]) -> list[Span]:
    """Every arm's first intervention, then every arm's second, and so on."""
    spans: list[Span] = []
    for position in range(max(map(len, arms))):
        level: list[Span] = []
        for number, arm in enumerate(arms):
            if position >= len(arm):
                continue
            each, last = arm[position], level[-1] if level and level[-1].end == number else None
            if last and (last.intervention is each or _differ_in_units(last.intervention, each)):
                last.end += 1
            else:
                level.append(Span(each, site_of(each.site), number, number + 1))
        for span in level:
            own = [arm[position] for arm in arms[span.first : span.end]]
            if any(each is not span.intervention for each in own):
                none = torch.zeros(span.site.units, dtype=torch.bool)
                span.units = torch.stack([each.edit(none, ~none) for each in own])
        spans += level
    return spans
