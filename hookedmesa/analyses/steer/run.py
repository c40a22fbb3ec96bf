"""Adding a direction at a range of strengths."""

import math
from collections.abc import Sequence
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run, pictures_of, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.analyses.steer.result import SteeringResult
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.features.basis import Basis
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add
from hookedmesa.interventions.intervention import Intervened, Intervention

DEFAULT_STRENGTHS = (-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0)
MAX_STRENGTHS = 101
MAX_STRENGTH = 1000
RANDOM_DIRECTIONS = 3


def steer(
    policy: PolicySource,
    direction: DirectionSource,
    *,
    layer: str | None = None,
    strengths: Sequence[float] = DEFAULT_STRENGTHS,
    against: PolicySource = None,
    **options: Unpack[TrialOptions],
) -> SteeringResult:
    """Add a direction at each strength, beside random directions of the same length.

    Args:
        policy: A bundled name, a file or a policy.
        direction: `probe:TARGET`, `probe:TARGET:N`, `component:N`, `mean-difference`, a file,
            a `Basis` or a vector. In a convolution it is added at every position.
        layer: Any site of the actor. By default, the last hidden layer.
        strengths: At 1, the vector is as long as the layer's typical distance from its mean.
        against: A second policy, for directions in which the two differ.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> len(steer("small-reward", "component:1", strengths=[1], seeds=4).to_frame())
        4
    """
    strengths = sorted(set(strengths))
    check_count("The number of strengths", len(strengths), 1, MAX_STRENGTHS)
    if not all(math.isfinite(s) and abs(s) <= MAX_STRENGTH for s in strengths):
        raise InputError(f"Strengths must be between -{MAX_STRENGTH} and {MAX_STRENGTH}.")
    trial, [ready] = prepare([policy], options)
    trial, fitting = trial.held_out()
    trial.require_interval()
    site = site_to_edit(ready, layer)
    finder = Directions(ready, site, fitting, against)
    name, basis = finder.find(direction)
    if basis.rank != 1:
        raise InputError(f"{name} has {basis.rank} directions. Pick one, as in {name}:1.")

    by_unit = site.by_unit(finder.values).flatten(0, 1)
    unit_length = float(by_unit.var(dim=0, correction=0).sum().sqrt())
    if unit_length == 0:
        raise InputError(f"{site.name} never varies in these episodes, so strengths have no scale.")
    randoms = [
        (f"random {n}", Basis.random(basis.width, 1, n)) for n in range(1, RANDOM_DIRECTIONS + 1)
    ]
    doses = [(label, each, s) for label, each in [(name, basis), *randoms] for s in strengths]
    unused = Constant()
    arms = [
        [Intervention(site.name, Add(each.directions[:, 0] * strength * unit_length), unused)]
        for _, each, strength in doses
    ]
    unedited, runs = baseline(ready, trial), sweep(ready, arms, trial, label="Steering")
    rows = [
        {"layer": site.name, "direction": label, "is_random": each is not basis}
        | {"strength": strength, "readout": trial.judged_on}
        | effect_columns(run, unedited, trial)
        for (label, each, strength), run in zip(doses, runs, strict=True)
    ]
    ends = dict.fromkeys((0, len(strengths) - 1))
    drawn = [Intervened(ready, arms[end], f"strength {strengths[end]:g}") for end in ends]
    pictures = pictures_of([Intervened(ready, [], "unsteered"), *drawn], trial)
    run = describe_run(
        finder.policies,
        trial,
        inputs=finder.files,
        fit_seed_start=fitting.seeds[0],
        layer=site.name,
        direction=name,
        readout=trial.judged_on,
        unit_length=unit_length,
    )
    return SteeringResult(run, pd.DataFrame(rows), pictures)
