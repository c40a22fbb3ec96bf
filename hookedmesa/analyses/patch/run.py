"""Patching each layer between two policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run, distinct, pictures_of
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch import protocols
from hookedmesa.analyses.patch.result import PatchResult, PooledPatchResult
from hookedmesa.envs.protocol import Environment, Picture
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.matching.cache import matchings_of
from hookedmesa.matching.symmetry import apply_relabelling, blocks
from hookedmesa.matching.weights import Matching
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.stats.patching import AUDITED, REGISTERED, Cell


@dataclass(frozen=True)
class PatchPlan:
    """The arguments of `patch` that say what to run on each pair."""

    protocol: str = "both"
    layers: Sequence[str] | None = None
    conditions: Sequence[str] | None = None
    controls: bool = False
    pictures: bool = True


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
    rescue = [Intervention(layer, donor=Live(pair.protected))]
    sides = [Intervened(side, [], name) for side, name in zip(pair.sides, pair.names, strict=True)]
    return pictures_of([*sides, Intervened(matched, rescue, f"rescue at {layer}")], trial)


def patch_pair(pair: Pair, trial: Trial, plan: PatchPlan) -> PatchResult:
    """For a pair and a trial from `prepare_pair`."""
    layers, notes = protocols.patched_layers(pair), list[str]()
    swept = layers if plan.layers is None else plan.layers
    for name in set(swept) - set(layers):
        raise unknown_name("hidden layer", name, layers)
    conditions = _conditions(plan.conditions, trial.env, notes)
    chosen = protocols.protocols_for(plan.protocol, trial, notes)

    cells: dict[Cell, Readouts] = {}
    extras: dict[str, pd.DataFrame] = {}
    matched = pair.collapsed
    # Matching comes first, since it may refuse the pair.
    if AUDITED in chosen or plan.controls:
        matchings = matchings_of(*pair.sides)
        matched = apply_relabelling(pair.collapsed, matchings[0].layers)
        extras["matching"] = _matching_table(pair.protected, matchings)
        if not matchings[0].layers:
            notes.append("Units were taken in file order: the two networks are of one lineage.")
    if REGISTERED in chosen:
        baselines, cells = protocols.registered_sweep(pair, swept, trial)
    else:
        baselines = protocols.run_baselines(pair, trial)
    if AUDITED in chosen:
        cells |= protocols.audited_sweep(pair, matchings, trial)
        if set(swept) != set(layers):
            narrows = f"{option('layers')} narrows the registered sweep"
            notes.append(f"{narrows}; an audited locus needs them all.")

    measured = protocols.measurements(trial, baselines, cells)
    rules = protocols.rules_for(pair, trial, measured)
    if plan.controls:
        # scikit-learn takes a second to import, and only the controls need it.
        from hookedmesa.analyses.patch.controls import run_controls

        extras["controls"], extras["cka"] = run_controls(
            pair.protected, matched, trial, measured, rules
        )
    run = describe_run(pair.sides, trial, notes, protocol=plan.protocol, layers=plan.layers)
    result = PatchResult(
        run, pair.name, pair.names, rules, measured.summary, measured, conditions, extras
    )
    if result.audited is None or not plan.pictures:
        return result
    shown = result.audited.locus if result.audited.locus in layers else layers[-1]
    return replace(result, pictures=_pictures(pair, matched, str(shown), trial))


def patch(
    pair: PairSource | list[PairSource],
    *,
    protocol: str = "both",
    layers: Sequence[str] | None = None,
    conditions: Sequence[str] | None = None,
    controls: bool = False,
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
        root: The folder of a named pair's original files.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> patch(("small-reward", "small-reward"), seeds=4).audited.call
        'no-gap'
    """
    pairs = [load_pair(source, root) for source in (pair if isinstance(pair, list) else [pair])]
    if not pairs:
        raise InputError("Name at least one pair.")
    plan, names = (
        PatchPlan(protocol, layers, conditions, controls),
        distinct([p.name for p in pairs]),
    )
    # Every pair is checked before any is run.
    ready = [prepare_pair(replace(p, name=n), options) for p, n in zip(pairs, names, strict=True)]
    results = [patch_pair(each, trial, plan) for trial, each in ready]
    return results[0] if len(results) == 1 else PooledPatchResult(results)
