"""`patch` and `subspace`: the audit of a pair, beside the study's protocol of replayed layers."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff.comparison import DiffPlan, check_budget
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch.run import (
    PatchPlan,
    audit,
    patch_replayed,
    patched_layers,
    rules_for,
    unpatched,
    whole,
    with_explanation,
)
from hookedmesa.analyses.signals import UserSignal
from hookedmesa.analyses.subspace import CONTROLS, LEARNED, METHODS, PCA, Request, patch_subspaces
from hookedmesa.directions.basis import Basis, load_basis
from hookedmesa.episodes.sweep import check_pairing
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.matching.lineage import UnmatchableError, require_same_layout
from hookedmesa.matching.weights import Matching, match, matchings_of
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.patching.registered import REGISTERED
from hookedmesa.mesa.patching.result import INTERVENED_NOTE, PatchResult, PooledPatchResult
from hookedmesa.mesa.patching.subspace import SubspaceResult, judge
from hookedmesa.policy.names import distinct
from hookedmesa.progress import announcing_to
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, DIRECTIONS, Cell, Measurements

PROTOCOLS = {"both": (REGISTERED, AUDITED), REGISTERED: (REGISTERED,), AUDITED: (AUDITED,)}


def _protocols_for(protocol: str, pair: Pair, trial: Trial, notes: list[str]) -> tuple[str, ...]:
    """Those of the named protocols that are valid in the trial's environment."""
    if protocol not in PROTOCOLS:
        raise unknown_name("protocol", protocol, PROTOCOLS)
    check_pairing(pair.protected, trial)
    if trial.env.repeats or protocol == AUDITED:
        return PROTOCOLS[protocol]
    reason = f"replays episodes by their seed, and {trial.env.name} does not repeat"
    if protocol == REGISTERED:
        raise InputError(f"The registered protocol {reason}. Use {option('protocol', AUDITED)}.")
    notes.append(f"The registered protocol was not run: it {reason}.")
    return (AUDITED,)


def registered_sweep(pair: Pair, layers: Sequence[str], trial: Trial) -> Measurements:
    every_layer = patched_layers(pair)
    sites = [layer for layer in every_layer if layer in layers]
    if not sites:
        raise InputError("Name at least one layer to patch.")
    protected, collapsed = pair.sides
    protected_alone, rescued = patch_replayed(collapsed, protected, whole(sites), trial)
    collapsed_alone, broken = patch_replayed(protected, collapsed, whole(sites), trial)
    by_layer = dict(zip(sites, zip(rescued, broken, strict=True), strict=True))
    # Overwriting a whole layer discards the one before it, so a pair equals its deeper layer.
    by_layer |= {f"{a}+{b}": by_layer[b] for a, b in pairwise(every_layer) if {a, b} <= set(sites)}
    cells = {
        Cell(REGISTERED, layer, direction): readouts
        for layer, both in by_layer.items()
        for direction, readouts in zip(DIRECTIONS, both, strict=True)
    }
    return Measurements(trial.seeds, trial.env.judged, protected_alone, collapsed_alone, cells)


def patch_pair(
    pair: Pair,
    trial: Trial,
    plan: PatchPlan,
    protocol: str,
    layers: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
) -> PatchResult:
    """For a pair and a trial from `prepare_pair`."""
    known = ["clean", "intervened"] if isinstance(trial.env, ShadowField) else ["clean"]
    conditions = list(dict.fromkeys(conditions or known))
    if unknown := set(conditions) - set(known):
        raise unknown_name("condition", unknown.pop(), known)
    notes = [INTERVENED_NOTE] if "intervened" in conditions else []
    chosen = _protocols_for(protocol, pair, trial, notes)
    plan = replace(plan, audit=AUDITED in chosen)
    hidden: list[str] = []
    matchings: list[Matching] = []
    unmatched = None
    try:
        hidden = patched_layers(pair)
        if plan.audit or plan.controls:
            matchings = matchings_of(*pair.sides)
    except UnmatchableError as error:
        if plan.explain is None:
            raise
        unmatched = str(error)
        if plan.controls:
            notes.append("No controls were run: they need matched units.")
    if matchings and not matchings[0].layers:
        notes.append("Units were taken in file order: the two networks are of one lineage.")
    swept = hidden if layers is None else layers
    if plan.audit and matchings and set(swept) != set(hidden):
        narrows = f"{option('layers')} narrows the registered sweep"
        notes.append(f"{narrows}; an audited locus needs them all.")
    for name in swept:
        if hidden and name not in hidden:
            raise unknown_name("hidden layer", name, hidden)
    replays = REGISTERED in chosen and hidden
    measured = registered_sweep(pair, swept, trial) if replays else unpatched(pair, trial)
    rules = rules_for(pair, hidden, trial, measured)
    result = PatchResult(Run(), pair.name, pair.names, rules, measured.summary, measured)
    result = audit(replace(result, unmatched=unmatched), pair, matchings, trial, plan)
    run = describe_run(pair.sides, trial, notes, protocol=protocol, layers=layers)
    result = replace(result, run=run, conditions=conditions)
    return with_explanation(result, pair, trial, plan.explain)


def patch(
    pair: PairSource | list[PairSource],
    *,
    protocol: str = "both",
    layers: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
    controls: bool = False,
    explain: bool = True,
    every_cell: bool = False,
    budget: int | None = None,
    signals: Mapping[str, UserSignal] | None = None,
    root: str | Path | None = None,
    **options: Unpack[TrialOptions],
) -> PatchResult | PooledPatchResult:
    """Patch each hidden layer between two policies, in both directions, over whole episodes.

    Args:
        pair: A bundled pair's name, a tuple (better, worse), or a `Pair`. A list of them gives
            each pair's result and their pooled profile.
        protocol: `registered`, `audited` or `both`.
        layers: For the registered sweep. By default, all.
        conditions: Those of the environment's that the tables have rows for. By default, all.
        controls: Whether to run self-patches, an untrained donor, stitches and weight swaps too.
        explain: Whether to run `diff` where the audit names no layer, and otherwise to swap the
            weights of checkpoints of one run. The registered protocol alone does neither.
        every_cell: Whether to run what cannot change the call, too: rival matchings once no layer
            is named, and in a network of a million weights, the other layers once the last has
            failed. `--details` asks for it, and so do `controls` and `explain=False`.
        budget: As for `diff`.
        signals: As for `diff`.
        root: The folder of a named pair's original files.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> patch(("small-reward", "small-reward"), seeds=4).audited.call
        'no-gap'
    """
    pairs = [load_pair(source, root) for source in (pair if isinstance(pair, list) else [pair])]
    if not pairs:
        raise InputError("Name at least one pair.")
    explaining = DiffPlan(budget, signals or {}) if explain and protocol != REGISTERED else None
    plan = PatchPlan(
        controls=controls, explain=explaining, every_cell=every_cell or controls or not explain
    )
    names = distinct([p.name for p in pairs])
    # Every pair is checked before any is run.
    ready = [prepare_pair(replace(p, name=n), options) for p, n in zip(pairs, names, strict=True)]
    check_budget(budget, len(ready[0][0].seeds))
    # Several pairs have one answer between them, which opens otherwise.
    with announcing_to(None) if ready[1:] else nullcontext():
        results = [patch_pair(p, trial, plan, protocol, layers, conditions) for trial, p in ready]
    return results[0] if len(results) == 1 else PooledPatchResult(results)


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
    policy, notes = ready.protected, []
    require_same_layout(*ready.sides, ready.names)
    is_branched = policy.hidden_layers and not any(policy.wiring.bottlenecks)
    hidden = [] if is_branched else patched_layers(ready)
    if {*trial.seeds} & {*fitting.seeds}:
        notes.append("The directions were fitted on seeds that also score them.")
    saved = load_basis(basis) if isinstance(basis, str | Path) else basis
    if layer is None and saved is not None:
        layer = saved.layer
    if layer is None and is_branched:
        raise InputError(
            "Some of the network goes around each hidden layer, as in a team, so there is no "
            f"locus. Name one with {option('layer')}: {', '.join(policy.hidden_layers)}."
        )
    if layer is not None and layer not in policy.wiring.sites:
        raise unknown_name("layer", layer, policy.wiring.sites)
    request = Request(method, saved, ranks, list(components))
    # Finding the locus is slow, so first refuse a rank that no layer could hold.
    if layer is not None or saved is None:
        widest = layer or max(hidden, key=policy.width)
        request.ranks_at(widest, policy.width(widest))
    pairs = dict.fromkeys(_protocols_for(protocol, ready, trial, notes), ready)
    if AUDITED in pairs:
        pairs[AUDITED] = replace(ready, collapsed=match(ready.collapsed, to=policy))

    layers = dict.fromkeys(pairs, layer or hidden[-1])
    if layer is None:
        located = patch_pair(ready, trial, PatchPlan(pictures=False), protocol)
        assert located.measured is not None
        alone = replace(located.measured, patched={})
        for name in pairs:
            if (locus := getattr(located, name).locus) in hidden:
                layers[name] = locus
            else:
                notes.append(f"The {name} protocol names no hidden layer, so the last one is used.")
    else:
        alone = unpatched(ready, trial)
        if not policy.site(layer).cuts:
            notes.append(f"Some of the network goes around {layer}, and stays the recipient's.")

    rules, rows, shapes, bases = rules_for(ready, hidden, trial, alone), [], {}, dict[str, Basis]()
    last = hidden[-1] if hidden else None
    for name, site in layers.items():
        found = patch_subspaces(pairs[name], name, site, request, (trial, fitting), alone, last)
        judged, shapes[name] = judge(found, replace(rules, hidden_layers=hidden or [site]))
        rows += judged
        bases |= found.bases
    table = pd.DataFrame(rows)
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
