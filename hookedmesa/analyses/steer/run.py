"""Adding a direction at a range of strengths."""

import math
from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import describe_run, pictures_of, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import tested_columns
from hookedmesa.analyses.steer.result import SteeringResult
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import by_seed, each_alone, typical_replays
from hookedmesa.directions.basis import Basis
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.sites import Site

MAX_STRENGTHS = 101
MAX_STRENGTH = 1000
# Arms that share a donor are run together.
_UNUSED = Constant()


def check_strengths(strengths: Sequence[float]) -> None:
    check_count("The number of strengths", len(strengths), 1, MAX_STRENGTHS)
    if not all(math.isfinite(s) and abs(s) <= MAX_STRENGTH for s in strengths):
        raise InputError(f"Strengths must be between -{MAX_STRENGTH} and {MAX_STRENGTH}.")


def single_direction(name: str, basis: Basis) -> tuple[str, Basis]:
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


DEFAULT_STRENGTHS = (-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0)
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
        direction: `probe:TARGET` for any target that `probe` names, `component:N`, `feature:N`,
            `mean-difference`, a file, a `Basis` or a vector. In a convolution it is added at every
            position.
        layer: Any site of the actor. By default, the last hidden layer.
        strengths: At 1, the vector is as long as the layer's typical distance from its mean.
        against: A second policy, for directions in which the two differ.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> len(steer("small-reward", "component:1", strengths=[1], seeds=4).to_frame())
        4
    """
    strengths = sorted(set(strengths))
    check_strengths(strengths)
    trial, [ready] = prepare([policy], options)
    trial, fitting = trial.held_out()
    trial.require_interval()
    site = site_to_edit(ready, layer)
    finder = Directions(ready, site, fitting, against)
    (name, basis), length = single_direction(*finder.find(direction)), unit_length(finder)
    randoms = [
        (f"random {n}", Basis.random(basis.width, 1, n)) for n in range(1, RANDOM_DIRECTIONS + 1)
    ]
    doses = [(label, each, s) for label, each in [(name, basis), *randoms] for s in strengths]
    arms = [[dose(site, each, strength * length)] for _, each, strength in doses]
    [unedited] = sweep(ready, [[]], trial, label=f"Running {ready.info.name}")
    runs = sweep(ready, arms, trial, tolerant=True, label="Steering")
    among = sum(strength != 0 for strength in strengths)
    rows = [
        {"layer": site.name, "direction": label, "is_random": each is not basis}
        | {"strength": strength, "readout": trial.judged_on}
        | tested_columns(run, unedited, trial, among)
        for (label, each, strength), run in zip(doses, runs, strict=True)
    ]
    # Episodes that failed cannot be shown.
    before, pictures, replays = unedited[trial.judged_on], {}, []
    whole = [
        n for n in range(len(strengths)) if np.isfinite(runs[n][trial.judged_on] - before).all()
    ]
    if whole:
        players = each_alone([ready], ["unsteered"], trial.seeds, [before])
        role = f"With {name} added to {site.name} at every step."
        for end in dict.fromkeys((whole[0], whole[-1])):
            agent = Intervened(ready, arms[end], f"strength {strengths[end]:g}")
            players.append(
                ShownAgent(agent, role, by_seed(trial.seeds, runs[end][trial.judged_on]), 0)
            )
        pictures = pictures_of([player.agent for player in players], trial)
        replays = typical_replays(trial, players)
    run = describe_run(
        finder.policies,
        trial,
        inputs=finder.files,
        fit_seed_start=fitting.seeds[0],
        layer=site.name,
        direction=name,
        readout=trial.judged_on,
        unit_length=length,
    )
    return SteeringResult(run, pd.DataFrame(rows), float(np.nanmean(before)), pictures, replays)
