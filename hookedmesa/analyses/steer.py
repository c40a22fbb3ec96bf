"""`steer`: what happens when a direction is added to a layer?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import pandas as pd

from hookedmesa.analyses.common import pictures_of, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.analyses.effects import (
    Experiment,
    change_text,
    effect_text,
    excludes_zero,
    failure_text,
)
from hookedmesa.directions.basis import Basis
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import Site
from hookedmesa.reports.canvas import BLUE, GREY, Figures, band, legend_below, panels, span_at_least
from hookedmesa.reports.document import Block, amounts, meanings, number, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STRENGTHS, MAX_STRENGTH, RANDOM_SEEDS = 101, 1000, (1, 2, 3)
DEFAULT_STRENGTHS = (-1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 1.0)
# Arms that share a donor are run together.
_UNUSED = Constant()


@dataclass(frozen=True, repr=False)
class SteeringResult(Result):
    """`cells` has the `effect` on the readout for each strength, also of the random directions."""

    kind = "steer"
    run: Run
    cells: pd.DataFrame
    baseline: float
    pictures: Figures
    replays: Sequence[Replayable] = ()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"steering.csv": self.cells}

    def _sentence(self) -> str:
        """Of the strength with the largest effect that can be told from none."""
        settings, cells = self.run.settings, self.cells
        deed = f"Adding {settings['direction']} to {settings['layer']}"
        own, said = cells[~cells["is_random"]].to_dict("records"), []
        if failing := sorted((r for r in own if r["failed"]), key=lambda r: abs(r["strength"])):
            at = f"{deed} at strength {failing[0]['strength']:g}"
            said.append(failure_text(at, failing[0]["failed"], settings["seeds"], len(failing) - 1))
        measured = [f"{row['strength']:g}" for row in own if not math.isnan(row["effect"])]
        if apparent := list(filter(excludes_zero, own)):
            row = max(apparent, key=lambda row: (row["is_clear"], abs(row["effect"])))
            random = cells[cells["is_random"] & (cells["strength"] == row["strength"])]
            smaller = (random["effect"].abs() < abs(row["effect"])) & (random["failed"] == 0)
            doubt = "with these seeds and strengths, that could be chance"
            said.append(
                f"{deed} at strength {row['strength']:g} {change_text(row, self.baseline)}: "
                f"{'its largest clear effect' if row['is_clear'] else doubt}. Of {len(random)} "
                f"random directions, {(~smaller).sum()} did as much at that strength."
            )
        elif measured:
            tried = f"strength {measured[0]}" + (f" to {measured[-1]}" if measured[1:] else "")
            said.append(f"{deed} does not measurably change {settings['readout']} at {tried}.")
            ends = (abs(row[end]) for row in own for end in ("effect_low", "effect_high"))
            if reach := max((end for end in ends if end > 0), default=0):
                size, mean = amounts(reach, self.baseline)
                said.append(f"These seeds leave room for a change of up to {size}, from {mean}.")
        return " ".join(said)

    def describe(self) -> list[Block]:
        settings, cells = self.run.settings, self.cells
        readout, own = str(settings["readout"]), cells[~cells["is_random"]].to_dict("records")
        random = cells[cells["is_random"]].groupby("strength")["effect"]
        means = [number(row[f"mean_{readout}"], 3) for row in own]
        rows = [
            (f"{row['strength']:g}", mean, effect_text(row), " to ".join(amounts(low, high)))
            for row, mean, low, high in zip(own, means, random.min(), random.max(), strict=True)
        ]
        length = f"{settings['unit_length']:.3g}, the layer's typical distance from its mean"
        terms = {"strength": f"1 adds a vector of length {length}"} | meanings(readout)
        header = ("strength", readout, "change [95%]", "random directions")
        lead = Block("lead", self._sentence())
        return [lead, table("", header, rows, terms), *provenance(self.run)]

    def _draw(self) -> "Figure":
        title = f"{self.run.names[0]}, with a direction added to {self.run.settings['layer']}"
        figure, [axes] = panels(height=3.9, title=title)
        faint = {"label": "random directions", "marker": ".", "linestyle": ":"}
        for (is_random, name), rows in self.cells.groupby(["is_random", "direction"]):
            colour, style = (GREY, faint) if is_random else (BLUE, {"label": f" {name}"})
            band(axes, rows["strength"], rows, "effect", colour, **style)
        axes.set(xlabel="strength", ylabel=f"change in {self.run.settings['readout']}")
        axes.axhline(0, color=GREY, linewidth=0.6)
        axes.axvline(0, color=GREY, linewidth=0.6)
        span_at_least(axes, "y", self.baseline)
        legend_below(figure)
        return figure

    def figures(self) -> Figures:
        return {"dose-response": self._draw} | self.pictures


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
    name, basis = single_direction(*finder.find(direction))
    length, experiment = unit_length(finder), Experiment(ready, trial)
    randoms = [(f"random {n}", Basis.random(basis.width, 1, n)) for n in RANDOM_SEEDS]
    doses = [(label, each, s) for label, each in [(name, basis), *randoms] for s in strengths]
    edits = [(f"with {n} at strength {s:g}", [dose(site, b, s * length)]) for n, b, s in doses]
    runs, among = experiment.run(edits, "Steering"), sum(strength != 0 for strength in strengths)
    cells = pd.DataFrame(
        {"layer": site.name, "direction": label, "is_random": each is not basis}
        | {"strength": strength, "readout": trial.judged_on}
        | experiment.columns(run, among)
        for (label, each, strength), run in zip(doses, runs, strict=True)
    )
    # Episodes that failed cannot be shown.
    whole = [place for place in range(len(strengths)) if not cells["failed"][place]]
    role = f"With {name} added to {site.name} at every step."
    ends = {f"strength {strengths[n]:g}": (runs[n], role) for n in whole[:1] + whole[-1:]}
    replays = experiment.typical("unsteered", ends) if ends else []
    pictures = pictures_of([each.agent for each in replays[0].agents], trial) if replays else {}
    run = finder.describe(trial, layer=site.name, direction=name, unit_length=length)
    return SteeringResult(run, cells, experiment.baseline, pictures, replays)
