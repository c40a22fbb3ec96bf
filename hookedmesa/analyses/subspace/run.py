"""`subspace`: how many directions of a layer carry the difference?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.analyses import preparation
from hookedmesa.analyses.differences import live_difference, replayed_difference
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair
from hookedmesa.analyses.patch.protocols import protocols_named, roles, rules_for, run_baselines
from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.patch.run import patch
from hookedmesa.analyses.patch.tables import judged_row
from hookedmesa.analyses.subspace.choice import CONTROLS, PCA, Candidate, Choice, with_controls
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.episodes.record import Readouts, join_readouts
from hookedmesa.episodes.rollout import rollout
from hookedmesa.features.basis import Basis, Spread
from hookedmesa.formats.native import basis_to_bytes, load_basis
from hookedmesa.interventions.donors import Live, Replay
from hookedmesa.interventions.edit_sweep import sweep_edits
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.matching.cache import match
from hookedmesa.reports.result import Result
from hookedmesa.stats.audited import COUNTING, TRANSFERRED, cell_status
from hookedmesa.stats.registered import qualifies
from hookedmesa.stats.shape import MOST_VARIANCE, reproduces, shape_call
from hookedmesa.stats.sweep import AUDITED, REGISTERED, Cell, Measurements, Rules

# Replay keeps the donor's layer for every step, so seeds go through in blocks.
REPLAYED_SEEDS = 256


@dataclass(repr=False)
class SubspaceResult(Result):
    """`shapes` and `bases` are by protocol. `controls` has the random, mean and whole patches."""

    kind = "subspace"
    run: dict[str, Any]
    cells: pd.DataFrame
    controls: pd.DataFrame
    shapes: dict[str, dict[str, Any]]
    bases: dict[str, Basis]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"subspace.csv": self.cells, "subspace-controls.csv": self.controls}

    def findings(self) -> dict[str, Any]:
        return {
            "shape": self.shapes,
            "controls": self.controls,
        }

    def other_files(self) -> dict[str, bytes]:
        return {f"basis-{name}.safetensors": basis_to_bytes(b) for name, b in self.bases.items()}


def _measure(
    pair: Pair, protocol: str, layer: str, edits: list[Edit], env: Environment, seeds: list[int]
) -> list[dict[Cell, Readouts]]:
    """For each edit, the readouts of its two cells."""
    found: list[dict[Cell, Readouts]] = [{} for _ in edits]
    for direction, recipient, donor in roles(pair.protected, pair.collapsed):
        label = f"Patching subspaces ({protocol})"
        if protocol == AUDITED:
            runs = sweep_edits(recipient, layer, edits, Live(donor), env, seeds, donor, label)
        else:
            blocks = []
            for first in range(0, len(seeds), REPLAYED_SEEDS):
                block = seeds[first : first + REPLAYED_SEEDS]
                replay = Replay(rollout(donor, block, env=env, names_filter=layer))
                blocks.append(sweep_edits(recipient, layer, edits, replay, env, block, label=label))
            runs = [join_readouts(parts) for parts in zip(*blocks, strict=True)]
        for cells, readouts in zip(found, runs, strict=True):
            cells[Cell(protocol, layer, direction)] = readouts
    return found


def _judge(
    candidates: list[Candidate], runs: list[Measurements], spread: Spread, rules: Rules
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """One protocol's rows, and its shape call."""
    whole, cells = runs[0].summary, list(runs[0].patched)
    protocol, layer, _ = cells[0]
    whole_medians = [whole.cells[cell][rules.readout].median for cell in cells]
    rows, reproduced = [], {}
    for (kind, basis), measured in zip(candidates, runs, strict=True):
        medians = [measured.summary.cells[cell][rules.readout].median for cell in cells]
        counts = protocol == REGISTERED or all(
            cell_status(measured.summary, rules, cell) in COUNTING for cell in cells
        )
        rank = len(spread.mean) if basis is None else basis.rank
        about = {
            "subspace": kind,
            "rank": rank,
            "k_eff": rank,
            "variance_captured": 1.0
            if basis is None
            else float(spread.variance_shares(basis).sum()),
            "reproduced": reproduces(medians, whole_medians) and counts,
        }
        if kind == PCA:
            reproduced[rank] = bool(about["reproduced"])
        rows += [about | judged_row(measured.summary, rules, cell, measured) for cell in cells]

    if protocol == REGISTERED:
        is_locus = qualifies(whole, rules, layer)
    else:
        is_locus = all(cell_status(whole, rules, cell) == TRANSFERRED for cell in cells)
    for_variance = spread.rank_holding(MOST_VARIANCE)
    has_gap = bool(whole.baselines[rules.readout].has_gap)
    shape = {
        "layer": layer,
        "call": shape_call(is_locus, for_variance, reproduced) if has_gap and reproduced else None,
        "has_gap": has_gap,
        "rank_for_variance": for_variance,
        "rank_for_patch": min((rank for rank, works in reproduced.items() if works), default=None),
    }
    return rows, shape


def _locus_layers(found: PatchResult, protocols: Sequence[str], notes: list[str]) -> dict[str, str]:
    hidden, layers = found.rules.hidden_layers, {}
    for protocol in protocols:
        locus = getattr(found, protocol).locus
        layers[protocol] = locus if locus in hidden else hidden[-1]
        if locus not in hidden:
            notes.append(f"The {protocol} protocol names no hidden layer, so the last one is used.")
    return layers


def subspace(
    pair: PairSource,
    *,
    layer: str | None = None,
    ranks: Sequence[int] | None = None,
    components: Sequence[int] = (),
    basis: Basis | str | Path | None = None,
    protocol: str = "both",
    seeds: int | None = None,
    seed_start: int | None = None,
    fit_seed_start: int | None = None,
    readout: str | None = None,
    env: EnvSource = None,
    observations: preparation.Observations = None,
    root: str | Path | None = None,
    device: str = "cpu",
) -> SubspaceResult:
    """Patch only the leading directions in which two policies' activations differ.

    `layer` defaults to each protocol's locus. `components` patches those directions alone,
    counted from 1. `basis` takes saved directions in place of fitted ones.
    """
    ready = preparation.ready_pair(load_pair(pair, root), device)
    sides = [ready.protected, ready.collapsed]
    environment = preparation.choose_environment(env, observations, sides)
    scored, fitted = environment.held_out_slates(seeds, seed_start, fit_seed_start)
    preparation.check_comparable(readout, environment, scored)
    protocols = protocols_named(protocol)
    notes = ["The directions were fitted on seeds that also score them."] * bool(
        {*scored} & {*fitted}
    )
    given = load_basis(basis) if isinstance(basis, str | Path) else basis
    if layer is None and given is not None:
        layer = given.layer

    def choice_at(site: str) -> Choice:
        return Choice.at(site, ready.protected.width(site), given, ranks, components)

    if layer is None:
        if given is None and (hidden := ready.protected.hidden_layers):
            # Finding the locus is slow, so first refuse a rank that no layer could hold.
            choice_at(max(hidden, key=ready.protected.width))
        slate: Any = {"seeds": len(scored), "seed_start": scored[0], "env": environment}
        found = patch(ready, protocol=protocol, readout=readout, device=device, **slate)
        layers = _locus_layers(found, protocols, notes)
        assert found.measured is not None
        baselines = found.measured.protected, found.measured.collapsed
    else:
        choice_at(preparation.hidden_layer(ready.protected, layer))
        layers = dict.fromkeys(protocols, layer)
        baselines = run_baselines(ready, environment, scored)

    unpatched = Measurements(scored, environment.judging.judged, *baselines, {})
    rules = rules_for(ready, environment, unpatched, readout)
    rows, shapes, bases = [], {}, {}
    for name, site in layers.items():
        choice = choice_at(site)
        if name == AUDITED:
            used = replace(ready, collapsed=match(ready.collapsed, to=ready.protected))
            spread = live_difference(used.protected, used.collapsed, site, environment, fitted)
        else:
            used, spread = ready, replayed_difference(ready, site, environment, fitted)
        directions = given or Basis(spread.principal_directions(), site, name)
        candidates = with_controls(choice.of(directions), spread)
        edits: list[Edit] = [
            Replace() if b is None else ReplaceSubspace(b.to(device)) for _, b in candidates
        ]
        runs = [
            replace(unpatched, patched=cells)
            for cells in _measure(used, name, site, edits, environment, scored)
        ]
        judged, shapes[name] = _judge(candidates, runs, spread, rules)
        rows += judged
        bases[name] = directions.columns(range(choice.directions_used))

    table = pd.DataFrame(rows).drop(columns=["health_readout", "hidden_layers"])
    is_control = table["subspace"].isin(CONTROLS)
    settings: dict[str, Any] = {
        "pair": ready.name,
        "layers": layers,
        "readout": rules.readout,
        "device": device,
    }
    settings |= {"protocol": protocol, "fit_seeds": len(fitted), "fit_seed_start": fitted[0]}
    run = preparation.describe_run(sides, environment, scored, notes, **settings)
    cells, controls = (table[rows].reset_index(drop=True) for rows in (~is_control, is_control))
    return SubspaceResult(run, cells, controls, shapes, bases)
