"""Controls for a patching sweep: what nothing, noise and a fitted map each score."""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.linear_model import Ridge
from torch import Tensor

from hookedmesa.analyses.patch.protocols import roles
from hookedmesa.analyses.patch.tables import cell_row
from hookedmesa.analyses.preparation import activations, visited_observations
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.record import Readouts
from hookedmesa.interventions.edit_sweep import run_unedited, sweep_edits
from hookedmesa.interventions.edits import Replace
from hookedmesa.interventions.live_sweep import sweep_live
from hookedmesa.interventions.replay_sweep import sweep_replay
from hookedmesa.matching.similarity import linear_cka
from hookedmesa.matching.symmetry import apply_relabelling, blocks, relabel
from hookedmesa.matching.weights import find_matchings
from hookedmesa.mesa.training.networks import untrained_like
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hook_point import Step
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.sweep import Cell, Measurements, Rules

FIT_ROWS = 8192


def _matched(donor: HookedMesaPolicy, recipient: HookedMesaPolicy) -> HookedMesaPolicy:
    return apply_relabelling(donor, find_matchings(recipient, donor, starts=1)[0].layers)


def _stitched(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, layer: str, fit: Float[Tensor, "row obs"]
) -> Callable[[str, Step], Tensor]:
    """A live donor, seen through the ridge map from its layer to the recipient's."""
    source, target = (activations(p, fit, layer).double().cpu().numpy() for p in (donor, recipient))
    ridge = Ridge(alpha=1.0, solver="cholesky").fit(source, target)
    weight, bias = fit.new_tensor(np.atleast_2d(ridge.coef_).T), fit.new_tensor(ridge.intercept_)
    fast = FastPolicy(donor)
    return lambda site, step: fast.act(step.obs, stop=site) @ weight + bias


def _with_weights(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, index: int
) -> HookedMesaPolicy:
    hybrid = copy.deepcopy(recipient)
    blocks(hybrid)[index].linear.load_state_dict(blocks(donor)[index].linear.state_dict())
    # The first layer's weights mean something only with the normaliser that they were trained on.
    if index == 0:
        hybrid.encoder = donor.encoder
    return hybrid


def _controls(
    recipient: HookedMesaPolicy,
    donor: HookedMesaPolicy,
    env: Environment,
    seeds: list[int],
    fit: Float[Tensor, "row obs"],
) -> dict[str, dict[str, Readouts]]:
    """Readouts by control and layer, for one direction."""
    hidden, fast = recipient.hidden_layers, FastPolicy(recipient)
    relabelled, untrained = relabel(recipient), untrained_like(donor)

    def live(source: HookedMesaPolicy) -> list[Readouts]:
        return sweep_live(fast, FastPolicy(source), hidden, env, seeds, "Running a control")

    def stitch(source: HookedMesaPolicy) -> list[Readouts]:
        donors = {layer: _stitched(recipient, source, layer, fit) for layer in hidden}
        return [sweep_edits(recipient, n, [Replace()], d, env, seeds)[0] for n, d in donors.items()]

    [(_, replayed)] = sweep_replay([(fast, FastPolicy(relabelled))], hidden, env, seeds)
    by_layer = {
        "self": live(recipient),
        "relabelled self, matched": live(_matched(relabelled, recipient)),
        "relabelled self, replayed": replayed,
        "untrained donor": live(_matched(untrained, recipient)),
        "ridge stitch": stitch(donor),
        "ridge stitch, untrained": stitch(untrained),
    }
    weights = {
        block.name: run_unedited(_with_weights(recipient, donor, index), env, seeds)
        for index, block in enumerate(blocks(recipient))
    }
    named = {name: dict(zip(hidden, runs, strict=True)) for name, runs in by_layer.items()}
    return named | {"weights": weights}


@torch.no_grad()
def run_controls(
    protected: HookedMesaPolicy,
    matched: HookedMesaPolicy,
    env: Environment,
    measured: Measurements,
    rules: Rules,
) -> dict[str, pd.DataFrame]:
    """The `controls` and `cka` tables. `matched` is the collapsed policy, in matched units."""
    _, fit_seeds = env.held_out_slates(len(measured.seeds), measured.seeds[0], None)
    fit = visited_observations([protected, matched], env, fit_seeds, FIT_ROWS)
    cells = {
        Cell(control, layer, direction): readouts
        for direction, recipient, donor in roles(protected, matched)
        for control, by_layer in _controls(recipient, donor, env, measured.seeds, fit).items()
        for layer, readouts in by_layer.items()
    }
    controls = replace(measured, patched=cells)
    rows = [cell_row(controls.summary, rules, cell, controls) for cell in cells]
    first, second = (
        {n: activations(p, fit, n) for n in p.hidden_layers} for p in (protected, matched)
    )
    cka = [(a, b, linear_cka(first[a], second[b])) for a in first for b in second]
    return {
        "controls": pd.DataFrame(rows).rename(columns={"protocol": "control"}),
        "cka": pd.DataFrame(cka, columns=["protected_layer", "collapsed_layer", "cka"]),
    }
