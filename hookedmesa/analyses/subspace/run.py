"""Patching a layer's leading directions, rank by rank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.directions import live_difference, spread_of
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch import protocols
from hookedmesa.analyses.patch.run import PatchPlan, patch_pair
from hookedmesa.analyses.subspace.choice import CONTROLS, Candidate, Choice, with_controls
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.analyses.subspace.shape import judge
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import unknown_name
from hookedmesa.features.basis import Basis, Spread
from hookedmesa.features.basis_files import load_basis
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.matching.cache import match
from hookedmesa.policy.sites import Site
from hookedmesa.stats.patching import AUDITED, Cell


def _replayed_difference(pair: Pair, site: Site, trial: Trial) -> Spread:
    """Collapsed less protected, each on its own path, at matched steps while both last."""
    first, second = (record(side, trial, [site.name]) for side in pair.sides)
    steps = min(first.alive.shape[1], second.alive.shape[1])
    both = first.alive[:, :steps] & second.alive[:, :steps]
    before, after = (run.cache[site.name][:, :steps][both] for run in (first, second))
    return spread_of(site, after - before)


def _measure(
    pair: Pair, protocol: str, layer: str, candidates: list[Candidate], trial: Trial
) -> list[dict[Cell, Readouts]]:
    """For each candidate, the readouts of its two cells."""
    patches: list[protocols.Patch] = [
        (layer, Replace() if basis is None else ReplaceSubspace(basis.to(trial.device)))
        for _, basis in candidates
    ]
    found: list[dict[Cell, Readouts]] = [{} for _ in patches]
    for direction, recipient, donor in protocols.roles(*pair.sides):
        if protocol == AUDITED:
            runs = protocols.patch_live(recipient, donor, patches, trial, "Patching subspaces")
        else:
            runs = protocols.patch_replayed(recipient, donor, patches, trial)[1]
        for cells, readouts in zip(found, runs, strict=True):
            cells[Cell(protocol, layer, direction)] = readouts
    return found


def _loci(
    pair: Pair, trial: Trial, chosen: Sequence[str], notes: list[str]
) -> tuple[dict[str, str], protocols.Baselines]:
    """Each protocol's locus, and the baselines that finding it ran."""
    plan = PatchPlan("both" if len(chosen) > 1 else chosen[0], pictures=False)
    found, layers = patch_pair(pair, trial, plan), {}
    hidden = found.rules.hidden_layers
    for protocol in chosen:
        locus = getattr(found, protocol).locus
        layers[protocol] = locus if locus in hidden else hidden[-1]
        if locus not in hidden:
            notes.append(f"The {protocol} protocol names no hidden layer, so the last one is used.")
    assert found.measured is not None
    return layers, (found.measured.protected, found.measured.collapsed)


def subspace(
    pair: PairSource,
    *,
    layer: str | None = None,
    ranks: Sequence[int] | None = None,
    components: Sequence[int] = (),
    basis: Basis | str | Path | None = None,
    protocol: str = "both",
    fit_seed_start: int | None = None,
    root: str | Path | None = None,
    **options: Unpack[TrialOptions],
) -> SubspaceResult:
    """Patch only the leading directions in which two policies' activations differ.

    Args:
        pair: A bundled pair's name, a tuple (better, worse), or a `Pair`.
        layer: A site of the actor's network. By default, each protocol's locus.
        ranks: By default 1, 2, 3, 5, 10 and 20.
        components: Directions to patch together and alone, counted from 1.
        basis: Saved directions, in place of fitted ones.
        protocol: `registered`, `audited` or `both`.
        fit_seed_start: The first of the seeds to fit on. By default 30000.
        root: The folder of a named pair's original files.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> pair = ("small-signature-terminal", "small-reward")
        >>> subspace(pair, layer="net.3", ranks=[2], seeds=4).bases["audited"].rank
        2
    """
    trial, ready = prepare_pair(load_pair(pair, root), options)
    trial, fitting = trial.held_out(fit_seed_start)
    hidden, policy = protocols.patched_layers(ready), ready.protected
    overlap = bool({*trial.seeds} & {*fitting.seeds})
    notes = ["The directions were fitted on seeds that also score them."] * overlap
    given = load_basis(basis) if isinstance(basis, str | Path) else basis
    if layer is None and given is not None:
        layer = given.layer
    if layer is not None and layer not in policy.wiring.sites:
        raise unknown_name("layer", layer, policy.wiring.sites)

    def choice_at(site: str) -> Choice:
        return Choice.at(site, policy.width(site), given, ranks, components)

    # Finding the locus is slow, so first refuse a rank that no layer could hold.
    if layer is not None or given is None:
        choice_at(layer or max(hidden, key=policy.width))
    chosen = protocols.protocols_for(protocol, trial, notes)
    matched = (
        replace(ready, collapsed=match(ready.collapsed, to=policy)) if AUDITED in chosen else ready
    )
    if layer is None:
        layers, baselines = _loci(ready, trial, chosen, notes)
    else:
        layers, baselines = dict.fromkeys(chosen, layer), protocols.run_baselines(ready, trial)
        if not policy.site(layer).cuts:
            notes.append(f"Some of the network goes around {layer}, and stays the recipient's.")

    unpatched = protocols.measurements(trial, baselines, {})
    rules = protocols.rules_for(ready, trial, unpatched)
    rows, shapes, bases = [], {}, {}
    for name, site in layers.items():
        choice, used = choice_at(site), matched if name == AUDITED else ready
        if name == AUDITED:
            spread = live_difference(*used.sides, policy.site(site), fitting)
        else:
            spread = _replayed_difference(used, policy.site(site), fitting)
        directions = given or Basis(spread.principal_directions(), site, name)
        candidates = with_controls(choice.of(directions), spread)
        runs = [
            replace(unpatched, patched=c) for c in _measure(used, name, site, candidates, trial)
        ]
        judged, shapes[name] = judge(candidates, runs, spread, rules)
        rows += judged
        bases[name] = directions.columns(range(choice.directions_used))

    table = pd.DataFrame(rows).drop(columns=["health_readout", "hidden_layers"])
    is_control = table["subspace"].isin(CONTROLS)
    run = describe_run(
        ready.sides,
        trial,
        notes,
        inputs=[basis] if isinstance(basis, str | Path) else [],
        pair=ready.name,
        layers=layers,
        readout=rules.readout,
        protocol=protocol,
        fit_seeds=len(fitting.seeds),
        fit_seed_start=fitting.seeds[0],
    )
    cells, controls = (table[rows].reset_index(drop=True) for rows in (~is_control, is_control))
    return SubspaceResult(run, cells, controls, shapes, bases)
