"""`steer`: what happens when a direction is added to a layer?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hookedmesa.analyses import preparation
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import effect_columns
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.episodes.rollout import rollout
from hookedmesa.errors import InputError, check_count
from hookedmesa.features.basis import Basis
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edit_sweep import run_unedited, sweep_edits
from hookedmesa.interventions.edits import Add
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.field.paths import DRAWN_SEEDS, path_table
from hookedmesa.reports.result import Result

DEFAULT_STRENGTHS = (-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0)
MAX_STRENGTHS = 101
MAX_STRENGTH = 1000
RANDOM_DIRECTIONS = 3


@dataclass(repr=False)
class SteeringResult(Result):
    kind = "steer"
    run: dict[str, Any]
    cells: pd.DataFrame
    paths: pd.DataFrame | None

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"steering.csv": self.cells}


def steer(
    policy: PolicySource,
    direction: DirectionSource,
    *,
    layer: str | None = None,
    strengths: Sequence[float] = DEFAULT_STRENGTHS,
    against: PolicySource = None,
    readout: str | None = None,
    env: EnvSource = None,
    observations: preparation.Observations = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    device: str = "cpu",
) -> SteeringResult:
    """Add a direction at each strength, beside random directions of the same length.

    At strength 1 the added vector is as long as the layer's typical distance from its mean.
    """
    strengths = sorted(set(strengths))
    check_count("The number of strengths", len(strengths), 1, MAX_STRENGTHS)
    if not all(math.isfinite(s) and abs(s) <= MAX_STRENGTH for s in strengths):
        raise InputError(f"Strengths must be between -{MAX_STRENGTH} and {MAX_STRENGTH}.")
    ready = preparation.ready_policy(policy, device)
    environment = preparation.choose_environment(env, observations, [ready])
    scored, fitted = environment.held_out_slates(seeds, seed_start, None)
    preparation.check_comparable(readout, environment, scored)
    site = preparation.hidden_layer(ready, layer)
    finder = Directions(ready, site, environment, fitted, against)
    name, basis = finder.find(direction)
    if basis.rank != 1:
        raise InputError(f"{name} has {basis.rank} directions. Pick one, as in {name}:1.")

    unit_length = float(finder.values.var(dim=0, correction=0).sum().sqrt())
    if unit_length == 0:
        raise InputError(f"{site} never varies in these episodes, so strengths have no scale.")
    randoms = [
        (f"random {n}", Basis.random(basis.width, 1, n)) for n in range(1, RANDOM_DIRECTIONS + 1)
    ]
    doses = [
        (label, each, strength)
        for label, each in [(name, basis), *randoms]
        for strength in strengths
    ]
    edits = [Add(each.to(device).directions[:, 0] * s * unit_length) for _, each, s in doses]
    readout, judged = readout or environment.judging.health, environment.judging.judged
    baseline = run_unedited(ready, environment, scored)
    runs = sweep_edits(ready, site, edits, Constant(), environment, scored, label="Steering")
    rows = [
        {"layer": site, "direction": label, "is_random": each is not basis, "strength": strength}
        | {"readout": readout}
        | effect_columns(run, baseline, judged, readout)
        for (label, each, strength), run in zip(doses, runs, strict=True)
    ]
    paths = None
    if isinstance(environment, ShadowField):
        ends = {
            f"strength {strengths[i]:g}": [Intervention(site, edits[i])]
            for i in (0, len(strengths) - 1)
        }
        drawn = {"unsteered": [], **ends}
        paths = path_table(
            {
                n: rollout(ready, scored[:DRAWN_SEEDS], env=environment, interventions=each)
                for n, each in drawn.items()
            }
        )
    settings: dict[str, Any] = {
        "layer": site,
        "direction": name,
        "readout": readout,
        "unit_length": unit_length,
    }
    run = preparation.describe_run(
        finder.policies, environment, scored, device=device, fit_seed_start=fitted[0], **settings
    )
    return SteeringResult(run, pd.DataFrame(rows), paths)
