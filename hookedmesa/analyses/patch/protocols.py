"""The two sweeps over a pair's layers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.record import Readouts
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.interventions.edit_sweep import run_unedited
from hookedmesa.interventions.live_sweep import sweep_live
from hookedmesa.interventions.replay_sweep import sweep_replay
from hookedmesa.matching.symmetry import apply_relabelling
from hookedmesa.matching.weights import Matching
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.sweep import (
    AUDITED,
    BREAK,
    DIRECTIONS,
    REGISTERED,
    RESCUE,
    Cell,
    Measurements,
    Rules,
)

PROTOCOLS = {"both": (REGISTERED, AUDITED), REGISTERED: (REGISTERED,), AUDITED: (AUDITED,)}
Baselines = tuple[Readouts, Readouts]


def protocols_named(protocol: str) -> tuple[str, ...]:
    if protocol not in PROTOCOLS:
        raise unknown_name("protocol", protocol, PROTOCOLS)
    return PROTOCOLS[protocol]


def roles(
    protected: HookedMesaPolicy, collapsed: HookedMesaPolicy
) -> Iterator[tuple[str, HookedMesaPolicy, HookedMesaPolicy]]:
    """Each direction, with its recipient and its donor."""
    yield RESCUE, collapsed, protected
    yield BREAK, protected, collapsed


def run_baselines(pair: Pair, env: Environment, seeds: list[int]) -> Baselines:
    return run_unedited(pair.protected, env, seeds), run_unedited(pair.collapsed, env, seeds)


def registered_sweep(
    pair: Pair, layers: Sequence[str], env: Environment, seeds: list[int]
) -> tuple[Baselines, dict[Cell, Readouts]]:
    hidden = pair.protected.hidden_layers
    sites = [layer for layer in hidden if layer in layers]
    if not sites:
        raise InputError("Name at least one layer to patch.")
    protected, collapsed = FastPolicy(pair.protected), FastPolicy(pair.collapsed)
    both_ways = sweep_replay([(collapsed, protected), (protected, collapsed)], sites, env, seeds)
    (protected_alone, rescued), (collapsed_alone, broken) = both_ways
    by_layer = dict(zip(sites, zip(rescued, broken, strict=True), strict=True))
    # Overwriting a whole layer discards the one before it, so a pair equals its deeper layer.
    by_layer |= {f"{a}+{b}": by_layer[b] for a, b in pairwise(hidden) if {a, b} <= set(sites)}
    cells = {
        Cell(REGISTERED, layer, direction): readouts
        for layer, both in by_layer.items()
        for direction, readouts in zip(DIRECTIONS, both, strict=True)
    }
    return (protected_alone, collapsed_alone), cells


def audited_sweep(
    pair: Pair, matchings: list[Matching], env: Environment, seeds: list[int]
) -> dict[Cell, Readouts]:
    hidden, protected = pair.protected.hidden_layers, FastPolicy(pair.protected)
    cells = {}
    for number, matching in enumerate(matchings, start=1):
        collapsed = FastPolicy(apply_relabelling(pair.collapsed, matching.layers))
        protocol = AUDITED if number == 1 else f"{AUDITED}-{number}"
        label = f"Live donor, matching {number} of {len(matchings)}"
        rescued = sweep_live(collapsed, protected, hidden, env, seeds, f"{label}: rescue")
        broken = sweep_live(protected, collapsed, hidden, env, seeds, f"{label}: break")
        for layer, rescue, breaking in zip(hidden, rescued, broken, strict=True):
            cells[Cell(protocol, layer, RESCUE)] = rescue
            cells[Cell(protocol, layer, BREAK)] = breaking
    return cells


def rules_for(pair: Pair, env: Environment, measured: Measurements, readout: str | None) -> Rules:
    judging = env.judging
    if readout is None and pair.readout in judging.judged:
        readout = pair.readout
    gaps = {
        n: float(measured.protected[n].mean() - measured.collapsed[n].mean())
        for n in judging.judged
    }
    readout = readout or judging.choose_readout(gaps)
    return Rules(readout, judging.health, judging.health_range, pair.protected.hidden_layers)
