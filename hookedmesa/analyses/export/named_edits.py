"""The edits that `ablate` and `steer` try, under the same names, for a file to hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hookedmesa.analyses.ablate.targets import Targets
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.steer.run import check_strengths, dose, single_direction, unit_length
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


class FittedEdits(NamedTuple):
    """Interventions by what each does, with the other policies and the files that gave them."""

    interventions: dict[str, Intervention]
    others: list[HookedMesaPolicy]
    files: list[Path]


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
        for name in (name for name, is_idle in needs.items() if is_idle):
            partner = "direction" if name in ("strength", "against") else "units"
            raise InputError(f"{option(name)} does nothing here. It goes with {option(partner)}.")

    @property
    def any_given(self) -> bool:
        return self.units is not None or self.direction is not None

    def fit(self, policy: HookedMesaPolicy, fitting: Trial) -> FittedEdits:
        """Ablations come first, then steering."""
        method = self.method or "mean"
        targets = Targets(policy, self.layer, self.channels, method, fitting, self.against)
        finder, site = targets.finder, targets.site
        ablated = [] if self.units is None else [targets.units(self.units)]
        if self.direction is not None and self.strength is None:
            ablated.append(targets.subspace(*targets.find(self.direction)))
        edits = {f"{method} ablation of {a.name} at {e.site}": e for a in ablated for e in a.arm}
        if self.direction is not None and self.strength is not None:
            name, basis = single_direction(*targets.find(self.direction))
            words = f"{name} added to {site.name} at strength {self.strength:g}"
            edits[words] = dose(site, basis, self.strength * unit_length(finder))
        return FittedEdits(edits, finder.policies[1:], finder.files)
