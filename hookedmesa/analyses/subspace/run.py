"""Patching a layer's leading directions, rank by rank."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.directions import live_difference
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch import protocols
from hookedmesa.analyses.patch.run import PatchPlan, patch_pair
from hookedmesa.analyses.subspace.choice import (
    CONTROLS,
    LEARNED,
    METHODS,
    PCA,
    UNTRAINED,
    Candidate,
    Choice,
    with_controls,
)
from hookedmesa.analyses.subspace.gradients import head_rows
from hookedmesa.analyses.subspace.learned import Learner, Sources
from hookedmesa.analyses.subspace.measure import measure, replayed_difference
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.analyses.subspace.shape import judge
from hookedmesa.directions.basis import Basis, load_basis
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.matching.weights import match
from hookedmesa.stats.patching import AUDITED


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
    method: str = PCA,
    layer: str | None = None,
    ranks: Sequence[int] | None = None,
    components: Sequence[int] = (),
    basis: Basis | str | Path | None = None,
    protocol: str | None = None,
    fit_seed_start: int | None = None,
    root: str | Path | None = None,
    **options: Unpack[TrialOptions],
) -> SubspaceResult:
    """Patch only a few of the directions in which two policies' activations differ.

    Args:
        pair: A bundled pair's name, a tuple (better, worse), or a `Pair`.
        method: `pca` takes the leading directions of the difference. `learned` fits each rank
            by gradient, so that the patched actions are the donor's.
        layer: A site of the actor's network. By default, each protocol's locus.
        ranks: By default 1, 2, 3, 5, 10 and 20.
        components: Directions to patch together and alone, counted from 1.
        basis: Saved directions, in place of fitted ones.
        protocol: `registered`, `audited` or `both`. By default both, or `audited` for `learned`.
        fit_seed_start: The first of the seeds to fit on. By default 30000.
        root: The folder of a named pair's original files.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> pair = ("small-signature-terminal", "small-reward")
        >>> subspace(pair, layer="net.3", ranks=[2], seeds=4).bases["audited"].rank
        2
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if method == LEARNED and (basis is not None or len(components)):
        raise InputError(
            f"{option('method', LEARNED)} fits each rank afresh, so it takes neither "
            f"{option('basis')} nor {option('components')}."
        )
    if protocol is None:
        protocol = AUDITED if method == LEARNED else "both"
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
            spread = replayed_difference(used, policy.site(site), fitting)
        directions = given or Basis(spread.principal_directions(), site, name)
        batches: list[tuple[list[Candidate], Sources | None]]
        if method == LEARNED:
            learner = Learner(used, site, name, fitting)
            fitted = {rank: learner.fit(rank) for rank in choice.ranks}
            untrained = [Candidate(UNTRAINED, learner.fit(r, untrained=True)) for r in choice.ranks]
            own = [Candidate(LEARNED, each) for each in fitted.values()]
            batches = [(with_controls(own, spread), None), (untrained, learner.untrained)]
            bases[name] = fitted[choice.directions_used]
            bases |= {f"{name}-rank-{rank}": each for rank, each in fitted.items()}
        else:
            batches = [(with_controls(choice.of(directions), spread), None)]
            bases[name] = directions.columns(range(choice.directions_used))
        if site in (hidden[-1], *policy.hidden_layers[-1:]):
            batches.append(([head_rows(used, site, fitting)], None))
        runs = [
            replace(unpatched, patched=cells)
            for batch, sources in batches
            for cells in measure(used, name, site, batch, trial, sources)
        ]
        candidates = [each for batch, _ in batches for each in batch]
        judged, shapes[name] = judge(candidates, runs, spread, rules)
        rows += judged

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
        method=method,
        protocol=protocol,
        fit_seeds=len(fitting.seeds),
        fit_seed_start=fitting.seeds[0],
    )
    cells, controls = (table[rows].reset_index(drop=True) for rows in (~is_control, is_control))
    return SubspaceResult(run, cells, controls, shapes, bases, ready.names)
