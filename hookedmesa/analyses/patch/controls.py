"""Controls for a patching sweep: what nothing, noise and a fitted map each score."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from sklearn.linear_model import Ridge
from torch import Tensor

from hookedmesa.analyses.patch.sweeps import patch_live, patch_replayed, roles, whole
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.edits import UnitEdit, Values
from hookedmesa.matching.lineage import linear_cka
from hookedmesa.matching.symmetry import apply_relabelling, can_relabel, relabel
from hookedmesa.matching.weights import find_matchings
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.variants import untrained_like, weighted_layers, with_weights
from hookedmesa.stats.patching import Cell, Measurements, Summary

FIT_ROWS = 8192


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
        ridge = Ridge(alpha=1.0, solver="cholesky")
        ridge.fit(source.double().cpu().numpy(), target.double().cpu().numpy())
        self.weight = target.new_tensor(np.atleast_2d(ridge.coef_).T)
        self.bias = target.new_tensor(ridge.intercept_)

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
