"""The audit of a pair: patch each layer from a live donor with matched units, explain the rest.

The controls show what nothing, an untrained network and a fitted map each move.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses.common import pictures_of
from hookedmesa.analyses.diff.comparison import DiffPlan
from hookedmesa.analyses.diff.hybrids import swappable_layers
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.failures.criteria import known_criterion
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.stretches import stretches_of
from hookedmesa.analyses.watch.playback import ANY_UNIT, ShownAgent
from hookedmesa.analyses.watch.replays import (
    Replays,
    both_ways,
    by_seed,
    each_alone,
    typical_replays,
)
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.comparison import ActionComparison
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Live, OwnEpisodes
from hookedmesa.interventions.edits import Edit, Replace, UnitEdit, Values
from hookedmesa.interventions.intervention import Intervened, Intervention, weights_in
from hookedmesa.matching.lineage import UnmatchableError, linear_cka, require_same_layout
from hookedmesa.matching.symmetry import apply_relabelling, blocks, can_relabel, relabel
from hookedmesa.matching.weights import Matching, find_matchings
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.variants import untrained_like, weighted_layers, with_weights
from hookedmesa.stats.audited import HEAD
from hookedmesa.stats.patching import (
    AUDITED,
    BREAK,
    DIRECTIONS,
    RESCUE,
    Cell,
    Measurements,
    Rules,
    Summary,
)

FIT_ROWS = 8192
# A smaller network's whole profile costs too little to do without.
FEWEST_WEIGHTS_TO_SKIP = 1_000_000
# A site, and what is done to it.
Patch = tuple[str, Edit]
Found = TypeVar("Found", bound=PatchFindings)


@dataclass(frozen=True)
class PatchPlan:
    """What to run on each pair.

    Attributes:
        explain: Without it, a pair whose units do not line up is refused.
        every_cell: Otherwise those that cannot change the call are left out. Rival matchings must
            all agree on a layer, so they run only while one is named. And no layer is named unless
            the last one works, so a large network's others run only then.
    """

    audit: bool = True
    controls: bool = False
    pictures: bool = True
    explain: DiffPlan | None = None
    every_cell: bool = False


def patched_layers(pair: Pair) -> list[str]:
    """A site at each depth through which everything passes. Any other would leave part of the
    recipient's trunk at work, and its transfer would say nothing of depth."""
    first, second = pair.sides
    require_same_layout(first, second, pair.names)
    layers = [site for site in first.wiring.bottlenecks if site and second.sites[site].cuts]
    if not layers:
        raise UnmatchableError(
            "These policies have no hidden layer to patch: none through which everything passes."
        )
    return layers


def rules_for(pair: Pair, layers: list[str], trial: Trial, measured: Measurements) -> Rules:
    env = trial.env
    gaps = {name: each.first - each.second for name, each in measured.summary.baselines.items()}
    better = {name: sign for name in env.judged if (sign := trial.direction(name))}
    stretches = stretches_of(pair, layers, trial.sample) if layers else {}
    readout = trial.readout or env.judging.readout_for(gaps)
    return Rules(
        readout, env.judging.main_readout, env.judging.main_range, layers, stretches, better
    )


def roles(
    first: HookedMesaPolicy, second: HookedMesaPolicy
) -> Iterator[tuple[str, HookedMesaPolicy, HookedMesaPolicy]]:
    """Each direction, with its recipient and its donor."""
    yield RESCUE, second, first
    yield BREAK, first, second


def whole(layers: Sequence[str]) -> list[Patch]:
    return [(layer, Replace()) for layer in layers]


def unpatched(pair: Pair, trial: Trial) -> Measurements:
    first, second = (baseline(side, trial) for side in pair.sides)
    return Measurements(trial.seeds, trial.env.judged, first, second, {}, trial.env.repeats)


def patch_live(
    recipient: HookedMesaPolicy,
    donor: HookedMesaPolicy,
    patches: Sequence[Patch],
    trial: Trial,
    label: str,
    source: HookedMesaPolicy | None = None,
) -> list[Readouts]:
    """Each patch's readouts, with its distances from the two policies' own actions.

    `source` computes the patched values in the donor's place.
    """
    live = Live(donor if source is None else source)
    arms = [[Intervention(site, edit, live)] for site, edit in patches]
    comparison = ActionComparison(recipient, donor, trial)
    runs = sweep(recipient, arms, trial, watchers=[comparison], tolerant=True, label=label)
    return comparison.added_to(runs)


def patch_replayed(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, patches: Sequence[Patch], trial: Trial
) -> tuple[Readouts, list[Readouts]]:
    """The donor's own readouts, and each patch's."""
    own = OwnEpisodes(donor)
    arms = [[Intervention(site, edit, own)] for site, edit in patches]
    runs = sweep(recipient, arms, trial, tolerant=True, label="Replaying layers")
    if np.isnan([own.readouts[name] for name in trial.env.judged]).any():
        # Only a patched episode may fail. This raises the error that names the seed.
        baseline(donor, trial)
    return own.readouts, runs


def audited_sweep(
    pair: Pair,
    matchings: Sequence[Matching],
    trial: Trial,
    start: int = 1,
    only: slice = slice(None),
) -> dict[Cell, Readouts]:
    """`start` is the first matching's place among its rivals. `only` picks among the layers."""
    layers, first, cells = patched_layers(pair)[only], pair.sides[0], dict[Cell, Readouts]()
    for number, matching in enumerate(matchings if layers else (), start):
        second = apply_relabelling(pair.sides[1], matching.layers)
        protocol = AUDITED if number == 1 else f"{AUDITED}-{number}"
        runs = {}
        for direction, recipient, donor in roles(first, second):
            label = f"Patching the layers of {recipient.info.name}, under matching {number}"
            runs[direction] = patch_live(recipient, donor, whole(layers), trial, label)
        for (index, layer), direction in product(enumerate(layers), DIRECTIONS):
            cells[Cell(protocol, layer, direction)] = runs[direction][index]
    return cells


def _with_audited_cells(
    found: Found, pair: Pair, matchings: Sequence[Matching], trial: Trial, every_cell: bool
) -> Found:
    alone, last, rest = found.measured, dict[Cell, Readouts](), slice(None)
    assert alone is not None

    def with_cells(cells: dict[Cell, Readouts]) -> Found:
        measured = replace(alone, patched=alone.patched | cells)
        return replace(found, summary=measured.summary, measured=measured)

    def names_a_layer(found: Found) -> bool:
        return bool(found.audited and found.audited.names_a_layer)

    if not every_cell and weights_in(pair.sides[:1]) >= FEWEST_WEIGHTS_TO_SKIP:
        last, rest = audited_sweep(pair, matchings[:1], trial, only=slice(-1, None)), slice(-1)
        early = with_cells(last)
        if not names_a_layer(early) and early.audited_call and early.audited_call.settled:
            return early
    cells = audited_sweep(pair, matchings[:1], trial, only=rest) | last
    audited = with_cells(cells)
    for number, matching in enumerate(matchings[1:], start=2):
        if not (every_cell or names_a_layer(audited)):
            break
        cells |= audited_sweep(pair, [matching], trial, number)
        audited = with_cells(cells)
    return audited


def matched_to(donor: HookedMesaPolicy, recipient: HookedMesaPolicy) -> HookedMesaPolicy:
    if not can_relabel(donor):
        return donor
    return apply_relabelling(donor, find_matchings(recipient, donor, starts=1)[0].layers)


def _units(policy: HookedMesaPolicy, states: States, layer: str) -> Float[Tensor, "row unit"]:
    """Each place of an image or a sequence is one more row."""
    rows = activations(policy, states, layer, policy.site(layer).by_unit).flatten(0, 1)
    return rows[:: max(1, len(rows) // (4 * FIT_ROWS)) | 1]


class _Stitch(UnitEdit):
    """Takes the donor's units through the ridge map that best gives the recipient's."""

    def __init__(self, source: Float[Tensor, "row unit"], target: Float[Tensor, "row unit"]):
        x, y = source.double(), target.double()
        centred, penalty = x - x.mean(dim=0), torch.eye(x.shape[1]).to(x)
        weight = torch.linalg.solve(centred.T @ centred + penalty, centred.T @ y)
        self.weight: Tensor = weight.to(target)
        self.bias: Tensor = (y - x @ weight).mean(dim=0).to(target)

    def __call__(self, value: Values, donated: Values) -> Values:
        return donated @ self.weight + self.bias


def _controls(
    recipient: HookedMesaPolicy,
    donor: HookedMesaPolicy,
    untrained: HookedMesaPolicy,
    layers: Sequence[str],
    trial: Trial,
    fit: States,
) -> dict[str, dict[str, Readouts]]:
    """Readouts by control and layer, for one direction."""
    label = "Running a control"

    def live(source: HookedMesaPolicy) -> list[Readouts]:
        return patch_live(recipient, source, whole(layers), trial, label)

    def stitch(source: HookedMesaPolicy) -> list[Readouts]:
        maps = [(n, _Stitch(_units(source, fit, n), _units(recipient, fit, n))) for n in layers]
        return patch_live(recipient, source, maps, trial, label)

    by_layer = {"self": live(recipient)}
    if can_relabel(recipient):
        relabelled = relabel(recipient)
        by_layer["relabelled self, matched"] = live(matched_to(relabelled, recipient))
        if trial.env.repeats:
            replayed = patch_replayed(recipient, relabelled, whole(layers), trial)[1]
            by_layer["relabelled self, replayed"] = replayed
    by_layer["untrained donor"] = live(matched_to(untrained, recipient))
    by_layer["ridge stitch"] = stitch(donor)
    by_layer["ridge stitch, untrained"] = stitch(untrained)
    named = {name: dict(zip(layers, runs, strict=True)) for name, runs in by_layer.items()}
    named["weights"] = {}
    for name in weighted_layers(recipient):
        swapped = with_weights(recipient, donor, [name])
        [named["weights"][name]] = sweep(swapped, [[]], trial, tolerant=True, label=label)
    return named


@torch.no_grad()
def run_controls(
    sides: Sequence[HookedMesaPolicy], layers: Sequence[str], trial: Trial, measured: Measurements
) -> tuple[Summary, dict[tuple[str, str], float]]:
    """For two policies with matched units: the cells, with a control's name as their protocol,
    and the linear CKA of each layer of the first with each of the second."""
    untrained = {side: untrained_like(side) for side in sides}
    fit = visited_states(sides, trial.held_out()[1], FIT_ROWS, layers, list(untrained.values()))
    cells = {
        Cell(control, layer, direction): readouts
        for direction, recipient, donor in roles(*sides)
        for control, by_layer in _controls(
            recipient, donor, untrained[donor], layers, trial, fit
        ).items()
        for layer, readouts in by_layer.items()
    }
    first, second = (
        {n: activations(side, fit, n, side.site(n).unit_means) for n in layers} for side in sides
    )
    cka = {(a, b): linear_cka(first[a], second[b]) for a in first for b in second}
    return replace(measured, patched=cells).summary, cka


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
    """The episodes that show the pair, and the `rescue` and its reverse if at the locus."""
    measured, readout = found.measured, found.rules.readout
    if measured is None or isinstance(trial.env, RecordedObservations):
        return []
    trial = replace(trial, readout=readout)
    first, second = measured.first[readout], measured.second[readout]
    players = each_alone(pair.sides, pair.names, trial.seeds, (first, second))
    layer = found.audited.locus if found.audited else None
    if rescue is None or layer is None or layer == HEAD:
        return typical_replays(trial, players, known_criterion(trial))
    broken = Intervened(pair.sides[0], [Intervention(layer, donor=Live(rescue.policy))], "")
    mixes = []
    for side, (way, mix) in enumerate({RESCUE: rescue, BREAK: broken}.items()):
        scores = by_seed(trial.seeds, measured.patched[Cell(AUDITED, layer, way)][readout])
        role = f"{pair.names[1 - side]} plays, with {layer} computed by {pair.names[side]}."
        mixes.append(
            ShownAgent(replace(mix, name=("rescue", "break")[side]), role, scores, 0, True)
        )
    ways = both_ways(f"{layer} in {pair.name}", trial, players, mixes)
    return [
        replace(each, units={layer: ANY_UNIT}, criterion=known_criterion(trial)) for each in ways
    ]


def audit(
    found: Found, pair: Pair, matchings: list[Matching], trial: Trial, plan: PatchPlan
) -> Found:
    """`found` holds both policies' own episodes. This adds whatever else the plan patches."""
    if not matchings:
        return replace(found, replays=_replays(found, pair, None, trial))
    if plan.audit:
        found = _with_audited_cells(found, pair, matchings, trial, plan.every_cell)
    first, matched = pair.sides[0], apply_relabelling(pair.sides[1], matchings[0].layers)
    found, rescue = replace(found, matching=_matching_table(first, matchings)), None
    if plan.controls and found.measured:
        layers = found.rules.hidden_layers
        controls, cka = run_controls([first, matched], layers, trial, found.measured)
        found = replace(found, controls=controls, cka=cka)
    # Otherwise the explanation draws a rescue that works.
    if found.audited and plan.pictures and (found.audited.locus or not plan.explain):
        layer = found.shown_layer
        rescue = Intervened(matched, [Intervention(layer, donor=Live(first))], f"rescue at {layer}")
        sides = [Intervened(p, [], name) for p, name in zip(pair.sides, pair.names, strict=True)]
        found = replace(found, pictures=pictures_of([*sides, rescue], trial))
    return replace(found, replays=_replays(found, pair, rescue, trial))


def with_explanation(found: Found, pair: Pair, trial: Trial, plan: DiffPlan | None) -> Found:
    """Run `diff` if the audit names no layer, and otherwise swap weights where that can be done."""
    if plan is None or found.audited is None or found.measured is None:
        return found
    trial, plan = replace(trial, readout=found.rules.readout), replace(plan, prepaid=True)
    if found.audited.locus is None:
        explanation = diff_pair(pair, trial, plan)
        return replace(found, explanation=explanation, replays=explanation.replays)
    if isinstance(trial.env, RecordedObservations) or not swappable_layers(pair.sides):
        return found
    return replace(found, weights=diff_pair(pair, trial, replace(plan, only_weights=True)))
