"""Which layers of a pair can be patched, and the episodes that patch them.

The controls show what nothing, an untrained network and a fitted map each move.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.comparison import ActionComparison
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Live, OwnEpisodes
from hookedmesa.interventions.edits import Edit, Replace, UnitEdit, Values
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.matching.lineage import UnmatchableError, linear_cka, require_same_layout
from hookedmesa.matching.symmetry import apply_relabelling, can_relabel, relabel
from hookedmesa.matching.weights import Matching, find_matchings
from hookedmesa.policy.heads import ActionHead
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
# A site, and what is done to it.
Patch = tuple[str, Edit]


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


def _same_state(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return list(ours) == list(theirs) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-6, 0)
        for a, b in zip(ours.values(), theirs.values(), strict=True)
    )


def _same_head(first: ActionHead, second: ActionHead) -> bool:
    bounds = ((first.low, second.low), (first.high, second.high))
    same_kind = (first.kind, first.unit_clip) == (second.kind, second.unit_clip)
    return same_kind and all(bool((a.float() == b.float()).all()) for a, b in bounds)


def _stretches(pair: Pair, layers: list[str]) -> dict[str, str]:
    """For each place that stands for more than one Linear layer, the parts that differ there."""
    first, second = pair.sides
    ours, theirs = weighted_layers(first), weighted_layers(second)
    weights: dict[str, list[str]] = {}
    waiting: list[str] = []
    for site, group in first.wiring.bottlenecks.items():
        waiting += group
        if site is None or site in layers:
            weights[site or HEAD], waiting = waiting, []
    others: dict[str, list[str]] = {place: [] for place in weights}
    encoders = first.encoder, second.encoder
    if str(encoders[0]) != str(encoders[1]) or not _same_state(*encoders):
        others[layers[0]].append("the observation normalisers")
    if not _same_head(first.head, second.head):
        others[HEAD].append(f"the action scale or bounds ({first.head}, against {second.head})")
    found = {}
    for place, sites in weights.items():
        differing = [s for s in sites if s not in ours or not _same_state(ours[s], theirs[s])]
        single = len(sites) == 1 and (place != HEAD or isinstance(ours.get(sites[0]), nn.Linear))
        if others[place] or not single:
            parts = [f"the weights of {', '.join(differing)}"] if differing else []
            found[place] = " or ".join(parts + others[place]) or "what has no weights there"
    return found


def rules_for(pair: Pair, layers: list[str], trial: Trial, measured: Measurements) -> Rules:
    env = trial.env
    gaps = {name: each.first - each.second for name, each in measured.summary.baselines.items()}
    better = {name: sign for name in env.judged if (sign := trial.direction(name))}
    stretches = _stretches(pair, layers) if layers else {}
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
    return comparison.added_to(sweep(recipient, arms, trial, watchers=[comparison], label=label))


def patch_replayed(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, patches: Sequence[Patch], trial: Trial
) -> tuple[Readouts, list[Readouts]]:
    """The donor's own readouts, and each patch's."""
    own = OwnEpisodes(donor)
    arms = [[Intervention(site, edit, own)] for site, edit in patches]
    runs = sweep(recipient, arms, trial, label="Replaying layers")
    return own.readouts, runs


def audited_sweep(
    pair: Pair, matchings: Sequence[Matching], trial: Trial, start: int = 1
) -> dict[Cell, Readouts]:
    """`start` is the first matching's place among its rivals."""
    layers, first, cells = patched_layers(pair), pair.sides[0], dict[Cell, Readouts]()
    for number, matching in enumerate(matchings, start):
        second = apply_relabelling(pair.sides[1], matching.layers)
        protocol = AUDITED if number == 1 else f"{AUDITED}-{number}"
        runs = {}
        for direction, recipient, donor in roles(first, second):
            label = f"Patching the layers of {recipient.info.name}, under matching {number}"
            runs[direction] = patch_live(recipient, donor, whole(layers), trial, label)
        for (index, layer), direction in product(enumerate(layers), DIRECTIONS):
            cells[Cell(protocol, layer, direction)] = runs[direction][index]
    return cells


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

    def live(source: HookedMesaPolicy) -> list[Readouts]:
        return patch_live(recipient, source, whole(layers), trial, "Running a control")

    def stitch(source: HookedMesaPolicy) -> list[Readouts]:
        maps = [(n, _Stitch(_units(source, fit, n), _units(recipient, fit, n))) for n in layers]
        return patch_live(recipient, source, maps, trial, "Running a control")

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
    weights = {
        name: baseline(with_weights(recipient, donor, [name]), trial)
        for name in weighted_layers(recipient)
    }
    named = {name: dict(zip(layers, runs, strict=True)) for name, runs in by_layer.items()}
    return named | {"weights": weights}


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
