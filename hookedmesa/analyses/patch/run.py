"""The audit of a pair: match its units, patch each layer from a live donor, explain the rest."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import pictures_of
from hookedmesa.analyses.diff.comparison import DiffPlan
from hookedmesa.analyses.diff.hybrids import swappable_layers
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.sweeps import audited_sweep, patched_layers, run_controls
from hookedmesa.analyses.watch.playback import ANY_UNIT, ShownAgent
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.selection import by_seed, clearest_seed, each_alone, typical_replays
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.matching.lineage import UnmatchableError
from hookedmesa.matching.symmetry import apply_relabelling, blocks
from hookedmesa.matching.weights import Matching, matchings_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.stats.audited import HEAD, audited_verdict
from hookedmesa.stats.patching import AUDITED, RESCUE, Cell

Found = TypeVar("Found", bound=PatchFindings)


@dataclass(frozen=True)
class PatchPlan:
    """What to run on each pair.

    Attributes:
        explain: Without it, a pair whose units do not line up is refused.
        every_matching: Otherwise rivals run only while a layer is named. They must all agree on
            it, so once none is named, no further one changes the call.
    """

    audit: bool = True
    controls: bool = False
    pictures: bool = True
    explain: DiffPlan | None = None
    every_matching: bool = False


@dataclass
class Correspondence:
    """The layers that can be patched, and the ways to match their units, best first."""

    layers: list[str] = field(default_factory=list)
    matchings: list[Matching] = field(default_factory=list)
    unmatched: str | None = None
    notes: list[str] = field(default_factory=list)


def line_up(pair: Pair, plan: PatchPlan) -> Correspondence:
    units = Correspondence()
    try:
        units.layers = patched_layers(pair)
        if plan.audit or plan.controls:
            units.matchings = matchings_of(*pair.sides)
    except UnmatchableError as error:
        if plan.explain is None:
            raise
        units.unmatched = str(error)
        if plan.controls:
            units.notes.append("No controls were run: they need matched units.")
    if units.matchings and not units.matchings[0].layers:
        units.notes.append("Units were taken in file order: the two networks are of one lineage.")
    return units


def _matching_table(policy: HookedMesaPolicy, matchings: list[Matching]) -> pd.DataFrame:
    best = matchings[0]
    if not best.layers:
        columns = {"layer": list(weighted_layers(policy)), "symmetry": "none"}
        return pd.DataFrame(
            {"matching": 1, **columns, "similarity": best.similarity, "same_as_best": 1.0}
        )
    site_after = dict(zip(policy.wiring.pre, policy.wiring.hidden, strict=True))
    return pd.DataFrame(
        {
            "matching": number,
            "layer": site_after.get(block.name, block.name),
            "symmetry": block.symmetry,
            "similarity": similarity,
            "same_as_best": float((layer.order == reference.order).double().mean()),
        }
        for number, found in enumerate(matchings, start=1)
        for block, similarity, layer, reference in zip(
            blocks(policy)[:-1], found.similarity, found.layers, best.layers, strict=True
        )
    )


def _replays(
    found: PatchFindings, pair: Pair, rescue: Intervened | None, trial: Trial
) -> list[Replays]:
    """The episodes that show the pair, and the `rescue` if that is at the locus."""
    measured, readout = found.measured, found.rules.readout
    if measured is None or isinstance(trial.env, RecordedObservations):
        return []
    trial = replace(trial, readout=readout)
    first, second = measured.first[readout], measured.second[readout]
    players = each_alone(pair.sides, pair.names, trial.seeds, (first, second))
    layer = found.audited.locus if found.audited else None
    if rescue is None or layer is None or layer == HEAD:
        return typical_replays(trial, players)
    rescued = measured.patched[Cell(AUDITED, layer, RESCUE)][readout]
    donor, driver = pair.names
    role = f"The rescue: {driver} plays, with {layer} computed by {donor} at every step."
    hybrid = replace(rescue, name="hybrid")
    players.append(ShownAgent(hybrid, role, by_seed(trial.seeds, rescued), 0, marks=True))
    sign = np.sign((first - second).mean())
    clarity = np.minimum(sign * (first - second), sign * (rescued - second))
    clarity[~np.isfinite(clarity)] = -np.inf
    chosen = clearest_seed(trial, players, clarity, "the hybrid closes the widest gap")
    return [Replays(pair.name, trial, players, *chosen, {layer: ANY_UNIT})]


def audit(found: Found, pair: Pair, units: Correspondence, trial: Trial, plan: PatchPlan) -> Found:
    """`found` holds both policies' own episodes. This adds whatever else the plan patches."""
    measured, rescue = found.measured, None
    assert measured is not None
    if not units.matchings:
        found = replace(found, unmatched=units.unmatched)
        return replace(found, replays=_replays(found, pair, None, trial))
    for number, matching in enumerate(units.matchings if plan.audit else [], start=1):
        cells = audited_sweep(pair, [matching], trial, number)
        measured = replace(measured, patched=measured.patched | cells)
        if not (
            plan.every_matching or audited_verdict(measured.summary, found.rules).names_a_layer
        ):
            break
    first, matched = pair.sides[0], apply_relabelling(pair.sides[1], units.matchings[0].layers)
    table = _matching_table(first, units.matchings)
    found = replace(found, summary=measured.summary, measured=measured, matching=table)
    if plan.controls:
        controls, cka = run_controls([first, matched], units.layers, trial, measured)
        found = replace(found, controls=controls, cka=cka)
    if plan.audit and plan.pictures:
        layer = found.shown_layer
        rescue = Intervened(matched, [Intervention(layer, donor=Live(first))], f"rescue at {layer}")
        sides = [Intervened(p, [], name) for p, name in zip(pair.sides, pair.names, strict=True)]
        found = replace(found, pictures=pictures_of([*sides, rescue], trial))
    return replace(found, replays=_replays(found, pair, rescue, trial))


def with_explanation(found: Found, pair: Pair, trial: Trial, plan: DiffPlan | None) -> Found:
    """Run `diff` if the audit names no layer, and otherwise swap weights where that can be done."""
    if plan is None or found.audited is None or found.measured is None:
        return found
    trial = replace(trial, readout=found.rules.readout)
    known = found.measured.first, found.measured.second
    if found.audited.locus is None:
        explanation = diff_pair(pair, trial, plan, known)
        return replace(found, explanation=explanation, replays=explanation.replays)
    if isinstance(trial.env, RecordedObservations) or not swappable_layers(pair.sides):
        return found
    return replace(found, weights=diff_pair(pair, trial, replace(plan, only_weights=True), known))
