"""From a direction and a strength to an intervention."""

import math
from collections.abc import Sequence

from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.directions.basis import Basis
from hookedmesa.errors import InputError, check_count
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import Site

MAX_STRENGTHS = 101
MAX_STRENGTH = 1000
# Arms that share a donor are run together.
_UNUSED = Constant()


def check_strengths(strengths: Sequence[float]) -> None:
    check_count("The number of strengths", len(strengths), 1, MAX_STRENGTHS)
    if not all(math.isfinite(s) and abs(s) <= MAX_STRENGTH for s in strengths):
        raise InputError(f"Strengths must be between -{MAX_STRENGTH} and {MAX_STRENGTH}.")


def single_direction(finder: Directions, direction: DirectionSource) -> tuple[str, Basis]:
    name, basis = finder.find(direction)
    if basis.rank != 1:
        raise InputError(f"{name} has {basis.rank} directions. Pick one, as in {name}:1.")
    return name, basis


def unit_length(finder: Directions) -> float:
    """The length of the vector at strength 1: the site's typical distance from its mean."""
    site = finder.site
    length = float(site.by_unit(finder.values).flatten(0, 1).var(dim=0, correction=0).sum().sqrt())
    if length == 0:
        raise InputError(f"{site.name} never varies in these episodes, so strengths have no scale.")
    return length


def dose(site: Site, basis: Basis, length: float) -> Intervention:
    return Intervention(site.name, Add(basis.directions[:, 0] * length), _UNUSED)
