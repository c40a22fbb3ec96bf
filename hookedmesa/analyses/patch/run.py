"""Patching each layer between two policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run, pictures_of
from hookedmesa.analyses.diff.budget import check_budget
from hookedmesa.analyses.diff.comparison import DiffPlan
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.diff.signals import UserSignal
from hookedmesa.analyses.diff.swaps import swappable_layers
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch import protocols
from hookedmesa.analyses.patch.result import PatchResult, PooledPatchResult
from hookedmesa.analyses.patch.viewing import replays_of, rescue_at
from hookedmesa.envs.protocol import Environment, Picture
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.matching.lineage import UnmatchableError
from hookedmesa.matching.symmetry import apply_relabelling, blocks
from hookedmesa.matching.weights import Matching, matchings_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.stats.audited import audited_verdict
from hookedmesa.stats.patching import AUDITED, REGISTERED, Cell


@dataclass(frozen=True)
class PatchPlan:
    """The arguments of `patch` that say what to run on each pair."""

    protocol: str = "both"
    layers: Sequence[str] | None = None
    conditions: Sequence[str] | None = None
    controls: bool = False
    pictures: bool = True
    # Without it, a pair whose units do not line up is refused.
    explain: DiffPlan | None = None
    # A rival matching can take a layer's name away, but never give one.
    every_matching: bool = False


def _conditions(asked: Sequence[str] | None, env: Environment, notes: list[str]) -> list[str]:
    """Adds a note on each one that is not run again."""
    known = ["clean", *env.unobservable]
    chosen = list(dict.fromkeys(asked or known))
    for name in chosen:
        if name not in known:
            raise unknown_name("condition", name, known)
        if name != "clean":
            why = env.unobservable[name]
            notes.append(f"'{name}' equals 'clean' exactly, and is not run again: {why}.")
    return chosen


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


def _pictures(
    pair: Pair, matched: HookedMesaPolicy, layer: str, trial: Trial
) -> dict[str, Picture]:
    """Both policies, and the audited rescue at `layer`."""
    sides = [Intervened(side, [], name) for side, name in zip(pair.sides, pair.names, strict=True)]
    return pictures_of([*sides, rescue_at(layer, pair, matched)], trial)


def _patched(pair: Pair, trial: Trial, plan: PatchPlan) -> PatchResult:
    notes = list[str]()
    conditions = _conditions(plan.conditions, trial.env, notes)
    chosen = protocols.protocols_for(plan.protocol, trial, notes)
    layers, matchings, unmatched = list[str](), list[Matching](), None
    try:
        layers = protocols.patched_layers(pair)
        for name in set(plan.layers or ()) - set(layers):
            raise unknown_name("hidden layer", name, layers)
        if AUDITED in chosen or plan.controls:
            matchings = matchings_of(*pair.sides)
    except UnmatchableError as error:
        if plan.explain is None:
            raise
        unmatched = str(error)
        notes += ["No controls were run: they need matched units."] * plan.controls
    swept = layers if plan.layers is None else plan.layers

    cells: dict[Cell, Readouts] = {}
    extras: dict[str, pd.DataFrame] = {}
    matched = pair.collapsed
    if matchings:
        matched = apply_relabelling(pair.collapsed, matchings[0].layers)
        extras["matching"] = _matching_table(pair.protected, matchings)
        if not matchings[0].layers:
            notes.append("Units were taken in file order: the two networks are of one lineage.")
    if REGISTERED in chosen and layers:
        baselines, cells = protocols.registered_sweep(pair, swept, trial)
    else:
        baselines = protocols.run_baselines(pair, trial)
    measured = protocols.measurements(trial, baselines, cells)
    rules = protocols.rules_for(pair, trial, measured, layers)
    if AUDITED in chosen and matchings:
        for number, matching in enumerate(matchings, start=1):
            cells = cells | protocols.audited_sweep(pair, [matching], trial, number)
            measured = protocols.measurements(trial, baselines, cells)
            if not (plan.every_matching or audited_verdict(measured.summary, rules).names_a_layer):
                break
        if set(swept) != set(layers):
            narrows = f"{option('layers')} narrows the registered sweep"
            notes.append(f"{narrows}; an audited locus needs them all.")

    if plan.controls and matchings:
        # scikit-learn takes a second to import, and only the controls need it.
        from hookedmesa.analyses.patch.controls import run_controls

        extras["controls"], extras["cka"] = run_controls(
            pair.protected, matched, trial, measured, rules
        )
    run = describe_run(pair.sides, trial, notes, protocol=plan.protocol, layers=plan.layers)
    result = PatchResult(
        run, pair.name, pair.names, rules, measured.summary, measured, conditions, extras
    )
    result = replace(result, replays=replays_of(result, pair, matched, trial))
    if unmatched:
        return replace(result, unmatched=unmatched)
    if result.audited is None or not plan.pictures:
        return result
    shown = result.audited.locus if result.audited.locus in layers else layers[-1]
    return replace(result, pictures=_pictures(pair, matched, str(shown), trial))


def patch_pair(pair: Pair, trial: Trial, plan: PatchPlan) -> PatchResult:
    """For a pair and a trial from `prepare_pair`."""
    trial = trial.taped() if plan.pictures else trial
    result = _patched(pair, trial, plan)
    if plan.explain is None or result.audited is None or result.measured is None:
        return result
    trial = replace(trial, readout=result.rules.readout)
    known = result.measured.protected, result.measured.collapsed
    if result.audited.locus is None:
        return replace(result, explanation=diff_pair(pair, trial, plan.explain, known))
    if isinstance(trial.env, RecordedObservations) or not swappable_layers(pair.sides):
        return result
    swaps = replace(plan.explain, only_weights=True)
    return replace(result, weights=diff_pair(pair, trial, swaps, known))


def patch(
    pair: PairSource | list[PairSource],
    *,
    protocol: str = "both",
    layers: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
    controls: bool = False,
    explain: bool = True,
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
            With it, and without `controls`, rival matchings run only if they could change the call.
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
        protocol, layers, conditions, controls, True, explaining, controls or not explain
    )
    names = distinct([p.name for p in pairs])
    # Every pair is checked before any is run.
    ready = [prepare_pair(replace(p, name=n), options) for p, n in zip(pairs, names, strict=True)]
    check_budget(budget, len(ready[0][0].seeds))
    results = [patch_pair(each, trial, plan) for trial, each in ready]
    return results[0] if len(results) == 1 else PooledPatchResult(results)
