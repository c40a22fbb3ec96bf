"""`patch`: the audit of each pair, beside the study's sweep of replayed layers."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Unpack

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
from hookedmesa.episodes.sweep import check_pairing
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.matching.lineage import UnmatchableError
from hookedmesa.matching.weights import Matching, matchings_of
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.patching.registered import REGISTERED
from hookedmesa.mesa.patching.result import INTERVENED_NOTE, PatchResult, PooledPatchResult
from hookedmesa.policy.names import distinct
from hookedmesa.progress import announcing_to
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, DIRECTIONS, Cell, Measurements

PROTOCOLS = {"both": (REGISTERED, AUDITED), REGISTERED: (REGISTERED,), AUDITED: (AUDITED,)}


def protocols_for(protocol: str, pair: Pair, trial: Trial, notes: list[str]) -> tuple[str, ...]:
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
    chosen = protocols_for(protocol, pair, trial, notes)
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
