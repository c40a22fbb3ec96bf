"""`patch`: in which layer do two policies differ?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import pandas as pd

from hookedmesa.analyses import preparation
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair
from hookedmesa.analyses.patch.protocols import (
    audited_sweep,
    protocols_named,
    registered_sweep,
    rules_for,
    run_baselines,
)
from hookedmesa.analyses.patch.result import PatchResult, PooledPatchResult
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.episodes.loop import Actor, run_episodes
from hookedmesa.episodes.record import Readouts, Recorder, assemble
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.matching.cache import matching_table, matchings_of
from hookedmesa.matching.symmetry import apply_relabelling
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.mesa.field.paths import DRAWN_SEEDS, path_table
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.sweep import AUDITED, REGISTERED, Cell, Measurements


def _conditions(asked: Sequence[str] | None, env: Environment) -> tuple[list[str], list[str]]:
    """The conditions, and a note on each one that is not run again."""
    known = ["clean", *env.judging.unobservable]
    chosen = list(dict.fromkeys(asked or known))
    for name in chosen:
        if name not in known:
            raise unknown_name("condition", name, known)
    reasons = {name: env.judging.unobservable[name] for name in chosen if name != "clean"}
    return chosen, [
        f"'{n}' equals 'clean' exactly, and is not run again: {why}." for n, why in reasons.items()
    ]


def _paths(
    pair: Pair, matched: HookedMesaPolicy, locus: str | None, env: Environment, seeds: list[int]
) -> pd.DataFrame:
    """Both policies, and the audited rescue at the locus, or else at the last hidden layer."""
    layer = str(locus) if locus in matched.hidden_layers else matched.hidden_layers[-1]
    donor, recipient = FastPolicy(pair.protected), FastPolicy(matched)
    actors: list[Actor] = [
        lambda step: donor.act(step.obs),
        lambda step: recipient.act(step.obs),
        lambda step: recipient.run(donor.act(step.obs, stop=layer), start=layer),
    ]
    runs, drawn = {}, seeds[:DRAWN_SEEDS]
    for label, actor in zip(
        preparation.distinct([*pair.names, f"rescue at {layer}"]), actors, strict=True
    ):
        world = Recorder()
        runs[label] = assemble(drawn, run_episodes(actor, env, drawn, matched.device, world), world)
    return path_table(runs)


def _patch_pair(
    pair: Pair,
    env: Environment,
    seeds: list[int],
    protocol: str,
    layers: Sequence[str] | None,
    conditions: Sequence[str] | None,
    readout: str | None,
    controls: bool,
) -> PatchResult:
    protocols, hidden = protocols_named(protocol), pair.protected.hidden_layers
    swept = [
        preparation.hidden_layer(pair.protected, n) for n in (hidden if layers is None else layers)
    ]
    conditions, notes = _conditions(conditions, env)
    preparation.check_comparable(readout, env, seeds)

    cells: dict[Cell, Readouts] = {}
    extras: dict[str, pd.DataFrame] = {}
    if REGISTERED in protocols:
        baselines, cells = registered_sweep(pair, swept, env, seeds)
    else:
        baselines = run_baselines(pair, env, seeds)
    matched = pair.collapsed
    if AUDITED in protocols or controls:
        matchings = matchings_of(pair)
        matched = apply_relabelling(pair.collapsed, matchings[0].layers)
        extras["matching"] = matching_table(pair.protected, matchings)
    if AUDITED in protocols:
        cells |= audited_sweep(pair, matchings, env, seeds)
        if set(swept) != set(hidden):
            notes.append("--layers narrows the registered sweep; an audited locus needs them all.")

    measured = Measurements(seeds, env.judging.judged, *baselines, cells)
    rules = rules_for(pair, env, measured, readout)
    settings = {"protocol": protocol, "layers": layers, "device": str(pair.protected.device)}
    run = preparation.describe_run([pair.protected, pair.collapsed], env, seeds, notes, **settings)
    result = PatchResult(
        run, pair.name, pair.names, rules, measured.summary, measured, conditions, extras
    )
    if controls:
        from hookedmesa.analyses.patch.controls import run_controls

        extras |= run_controls(pair.protected, matched, env, measured, rules)
    if result.audited is not None and isinstance(env, ShadowField):
        extras["paths"] = _paths(pair, matched, result.audited.locus, env, seeds)
    return result


@overload
def patch(pair: PairSource, **options: Any) -> PatchResult: ...
@overload
def patch(pair: list[PairSource], **options: Any) -> PatchResult | PooledPatchResult: ...
def patch(  # type: ignore[misc]
    pair: PairSource | list[PairSource],
    *,
    protocol: str = "both",
    layers: Sequence[str] | None = None,
    seeds: int | None = None,
    seed_start: int | None = None,
    conditions: Sequence[str] | None = None,
    readout: str | None = None,
    env: EnvSource = None,
    observations: preparation.Observations = None,
    controls: bool = False,
    root: str | Path | None = None,
    device: str = "cpu",
) -> PatchResult | PooledPatchResult:
    """Patch each hidden layer between two policies, in both directions, over whole episodes.

    `pair` is a bundled pair's name, a tuple (protected, collapsed), or a Pair. A list of them
    gives each pair's result and their pooled profile.
    """
    pairs = [load_pair(source, root) for source in (pair if isinstance(pair, list) else [pair])]
    if not pairs:
        raise InputError("Name at least one pair.")
    results = []
    for loaded, name in zip(pairs, preparation.distinct([p.name for p in pairs]), strict=True):
        ready = preparation.ready_pair(replace(loaded, name=name), device)
        environment = preparation.choose_environment(
            env, observations, [ready.protected, ready.collapsed]
        )
        slate = environment.slate(seeds, seed_start)
        results.append(
            _patch_pair(ready, environment, slate, protocol, layers, conditions, readout, controls)
        )
    return results[0] if len(results) == 1 else PooledPatchResult(results)
