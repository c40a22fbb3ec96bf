"""The two sweeps over a pair's layers."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.stretches import stretches
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.comparison import ActionComparison
from hookedmesa.episodes.sweep import baseline, sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.interventions.donors import Live, OwnEpisodes
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.matching.lineage import UnmatchableError, require_same_layout
from hookedmesa.matching.symmetry import apply_relabelling
from hookedmesa.matching.weights import Matching
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.stats.patching import (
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
# A site, and what is done to it.
Patch = tuple[str, Edit]


def protocols_for(protocol: str, trial: Trial, notes: list[str]) -> tuple[str, ...]:
    """Those of the named protocols that are valid in the trial's environment."""
    if protocol not in PROTOCOLS:
        raise unknown_name("protocol", protocol, PROTOCOLS)
    trial.env.check_repeats()
    if trial.env.repeats or protocol == AUDITED:
        return PROTOCOLS[protocol]
    reason = f"replays episodes by their seed, and {trial.env.name} does not repeat"
    if protocol == REGISTERED:
        raise InputError(f"The registered protocol {reason}. Use {option('protocol', AUDITED)}.")
    notes.append(f"The registered protocol was not run: it {reason}.")
    return (AUDITED,)


def patched_layers(pair: Pair) -> list[str]:
    """A site at each depth through which everything passes. Any other would leave part of the
    recipient's trunk at work, and its transfer would say nothing of depth."""
    require_same_layout(*pair.sides, pair.names)
    theirs = pair.collapsed.sites
    layers = [site for site in pair.protected.wiring.bottlenecks if site and theirs[site].cuts]
    if not layers:
        raise UnmatchableError(
            "These policies have no hidden layer to patch: none through which everything passes."
        )
    return layers


def roles(
    protected: HookedMesaPolicy, collapsed: HookedMesaPolicy
) -> Iterator[tuple[str, HookedMesaPolicy, HookedMesaPolicy]]:
    """Each direction, with its recipient and its donor."""
    yield RESCUE, collapsed, protected
    yield BREAK, protected, collapsed


def run_baselines(pair: Pair, trial: Trial) -> Baselines:
    return baseline(pair.protected, trial), baseline(pair.collapsed, trial)


def patch_live(
    recipient: HookedMesaPolicy,
    donor: HookedMesaPolicy,
    patches: Sequence[Patch],
    trial: Trial,
    label: str,
) -> list[Readouts]:
    """Each patch's readouts, with its distances from the two policies' own actions."""
    live = Live(donor)
    arms = [[Intervention(site, edit, live)] for site, edit in patches]
    comparison = ActionComparison(recipient, donor, trial, len(arms))
    return sweep(recipient, arms, trial, watchers=[comparison], label=label)


def patch_replayed(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, patches: Sequence[Patch], trial: Trial
) -> tuple[Readouts, list[Readouts]]:
    """The donor's own readouts, and each patch's."""
    own = OwnEpisodes(donor)
    arms = [[Intervention(site, edit, own)] for site, edit in patches]
    runs = sweep(recipient, arms, trial, label="Replaying layers")
    return own.readouts, runs


def whole(layers: Sequence[str]) -> list[Patch]:
    return [(layer, Replace()) for layer in layers]


def registered_sweep(
    pair: Pair, layers: Sequence[str], trial: Trial
) -> tuple[Baselines, dict[Cell, Readouts]]:
    every_layer, (protected, collapsed) = patched_layers(pair), pair.sides
    sites = [layer for layer in every_layer if layer in layers]
    if not sites:
        raise InputError("Name at least one layer to patch.")
    protected, collapsed = protected.packed(), collapsed.packed()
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
    return (protected_alone, collapsed_alone), cells


def audited_sweep(
    pair: Pair, matchings: list[Matching], trial: Trial, first: int = 1
) -> dict[Cell, Readouts]:
    """`first` is the first matching's place among its rivals."""
    layers, protected, cells = patched_layers(pair), pair.protected.packed(), dict[Cell, Readouts]()
    for number, matching in enumerate(matchings, start=first):
        collapsed = apply_relabelling(pair.collapsed, matching.layers).packed()
        protocol = AUDITED if number == 1 else f"{AUDITED}-{number}"
        runs = {}
        for direction, recipient, donor in roles(protected, collapsed):
            label = f"Patching the layers of {recipient.info.name}, under matching {number}"
            runs[direction] = patch_live(recipient, donor, whole(layers), trial, label)
        for (index, layer), direction in product(enumerate(layers), DIRECTIONS):
            cells[Cell(protocol, layer, direction)] = runs[direction][index]
    return cells


def measurements(trial: Trial, baselines: Baselines, cells: dict[Cell, Readouts]) -> Measurements:
    return Measurements(trial.seeds, trial.env.judged, *baselines, cells, trial.env.repeats)


def rules_for(
    pair: Pair, trial: Trial, measured: Measurements, layers: list[str] | None = None
) -> Rules:
    """`layers` are by default the pair's `patched_layers`."""
    env, layers = trial.env, patched_layers(pair) if layers is None else layers
    gaps = {
        n: float(measured.protected[n].mean() - measured.collapsed[n].mean()) for n in env.judged
    }
    readout = trial.readout or env.default_readout(gaps)
    return Rules(
        readout, env.main_readout, env.main_range, layers, stretches(pair, layers) if layers else {}
    )
