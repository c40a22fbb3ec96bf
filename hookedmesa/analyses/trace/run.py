"""Running a trace, and measuring what its search found on other seeds, beside random controls."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses.attention import attention_pictures
from hookedmesa.analyses.channels import METHODS
from hookedmesa.analyses.common import site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource, listed_directions
from hookedmesa.analyses.trace.restoring import (
    Corrupt,
    Loss,
    Restoration,
    Restorer,
    Unit,
    Units,
    by_site,
    corruption_of,
    memory_entry,
    split_around,
    windows_of,
)
from hookedmesa.analyses.trace.result import CIRCUIT, SMALLEST, UNKNOWN, WHOLE, TraceResult
from hookedmesa.analyses.trace.search import CachedStates, UnitRanking, rank_units, smallest_sets
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.directions.basis import Basis
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare, seeds_from
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.edits import ReplaceSubspace
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import ACTION, LOGITS, MEAN, MEMORY, STD, Site

CONTROL_DRAWS, OTHER_CONTROL_DRAWS = 9, 3
MOST_ATTRIBUTED, SPREAD_OUT, MOST_LEFT_OUT = 8, 4, 8
_CELL_COLUMNS = ["site", "target", "size", "steps", "first_step", "last_step"]
_CELL_COLUMNS += [*UNKNOWN.columns("restored"), *UNKNOWN.columns("control")]
_UNIT_COLUMNS = ["site", "unit", "in_circuit", "attribution"]
_UNIT_COLUMNS += [*UNKNOWN.columns("alone"), *UNKNOWN.columns("without")]


class MapRow(NamedTuple):
    """`size` is its number of units, or its rank. `controls` are random ones of that size."""

    site: str
    name: str
    size: int
    restoration: Restoration
    controls: Sequence[Restoration] = ()


def _random_like(sample: CachedStates, units: Units, seed: int) -> Restoration:
    """As many at each site: its other units as far as there are enough, and dead ones last."""
    random, drawn = np.random.default_rng(seed), list[Unit]()
    for site, members in by_site(units).items():
        dead = sample.dead_units(site)
        shuffled = random.permutation(len(dead))
        others_first = shuffled[np.lexsort([np.isin(shuffled, members), dead[shuffled]])]
        drawn += [(site, int(unit)) for unit in others_first[: len(members)]]
    return Restoration.of(drawn)


def _set_rows(
    sample: CachedStates, circuit: Units, within: Mapping[str, Units | None]
) -> Iterator[MapRow]:
    for name, units in [*((SMALLEST, units) for units in within.values()), (CIRCUIT, circuit)]:
        if units:
            draws = CONTROL_DRAWS if units == circuit else OTHER_CONTROL_DRAWS
            controls = [_random_like(sample, units, seed) for seed in range(draws)]
            sites = " + ".join(site for site in within if site in by_site(units))
            yield MapRow(sites, name, len(units), Restoration.of(units), controls)


def _direction_row(restorer: Restorer, site: Site, name: str, basis: Basis) -> MapRow:
    def restoring(label: str, span: Basis) -> Restoration:
        return Restoration(label, ((site.name, ReplaceSubspace(span.to(restorer.trial.device))),))

    randoms = (Basis.random(site.units, basis.rank, seed) for seed in range(CONTROL_DRAWS))
    controls = [restoring("a random subspace", span) for span in randoms]
    return MapRow(site.name, name, basis.rank, restoring(name, basis), controls)


def _map(restorer: Restorer, targets: Sequence[MapRow], windows: Sequence[range]) -> pd.DataFrame:
    """Each target over whole episodes, and then in each window."""
    spans: list[range | None] = [None, *(windows if len(windows) > 1 else ())]
    cells = [(t, steps) for t in targets for steps in (spans[:1] if t.name == SMALLEST else spans)]
    wanted = [target.restoration._replace(steps=steps) for target, steps in cells]
    shares = restorer.shares([*wanted, *(each for t in targets for each in t.controls)])
    rows = []
    for (target, steps), share in zip(cells, shares, strict=False):
        first, last = (0, windows[-1][-1]) if steps is None else (steps[0], steps[-1])
        label = "all" if steps is None else f"{first}-{last}" if last > first else str(first)
        controls = [] if steps else sorted(restorer.shares(target.controls))
        # One random set can wreck a policy, and a mean would then flatter any other.
        median = controls[len(controls) // 2] if controls else UNKNOWN
        rows.append((target.site, target.name, target.size, label, first, last, *share, *median))
    return pd.DataFrame(rows, columns=_CELL_COLUMNS)


def _unit_table(
    restorer: Restorer, circuit: Units, rankings: Sequence[UnitRanking]
) -> pd.DataFrame:
    """Every unit's attribution. Some are restored alone, to check it: those of a small circuit,
    the most attributed at its sites, and a few from the rest."""
    attribution = {(r.site.name, u): a for r in rankings for u, a in enumerate(r.attributions)}
    sites = set(by_site(circuit)) or {ranking.site.name for ranking in rankings}
    ranked = sorted((u for u in attribution if u[0] in sites), key=lambda u: -abs(attribution[u]))
    rest = ranked[MOST_ATTRIBUTED:]
    members = sorted(circuit) if 1 < len(circuit) <= MOST_LEFT_OUT else []
    tried = [*members, *ranked[:MOST_ATTRIBUTED], *rest[:: max(1, -(-len(rest) // SPREAD_OUT))]]
    sets = [*({unit} for unit in tried), *(circuit - {unit} for unit in members)]
    shares = restorer.shares([Restoration.of(units) for units in sets])
    alone = dict(zip(tried, shares, strict=False))
    without = dict(zip(members, shares[len(tried) :], strict=True))
    rows = [
        (*unit, unit in circuit, value, *alone.get(unit, UNKNOWN), *without.get(unit, UNKNOWN))
        for unit, value in attribution.items()
    ]
    return pd.DataFrame(rows, columns=_UNIT_COLUMNS)


def _replays(scored: Restorer, circuit: Units) -> list[Replays]:
    shown = {"corrupted": (scored.corrupted, f"With {scored.corruption.description}.")}
    shows = "the corruption changes most"
    for restored in scored.restored([Restoration.of(circuit)]) if circuit else ():
        if np.isfinite(restored.scores).all():
            role = "Corrupted too, with the circuit's units given their clean values at every step."
            shown["restored"], shows = (restored, role), "the circuit undoes the largest change"
    return scored.clearest("clean", shown, shows, by_site(circuit))


def _sites(policy: HookedMesaPolicy, layer: str | Sequence[str] | None) -> list[Site]:
    """In the order of the forward pass."""
    names = [layer] if isinstance(layer, str) else list(layer or ())
    if not names:
        names = [MEMORY, *policy.hidden_layers] if policy.has_memory else [*policy.hidden_layers]
        heads = (policy.site(name) for name in policy.wiring.heads)
        names += [e.name for e in heads if e.feeds_action and e.name.endswith((".z", ".tokens"))]
    if not names:
        raise InputError(
            f"{policy.info.name} has no hidden layer to trace. ablate with {option('channels')} "
            "shows which inputs it depends on."
        )
    for name in {ACTION, LOGITS, MEAN, STD}.intersection(names):
        raise InputError(f"{name} is the policy's output. Trace a site inside the network.")
    chosen = {site_to_edit(policy, name).name for name in names}
    return [site for name, site in policy.sites.items() if name in chosen]


def _confirming(fitting: Restorer, scored: Trial) -> Restorer:
    """On twice as many seeds, that follow the fitting ones. A recording has no more to give."""
    if isinstance(scored.env, RecordedObservations):
        return fitting
    seeds = fitting.trial.seeds
    trial = fitting.trial.on(islice(seeds_from(seeds[-1] + 1, set(scored.seeds)), 2 * len(seeds)))
    return Restorer(fitting.policy, fitting.corruption, trial)


def trace(
    policy: PolicySource,
    corrupt: Corrupt,
    *,
    method: str | None = None,
    layer: str | Sequence[str] | None = None,
    directions: Sequence[DirectionSource] = (),
    window: int | None = None,
    **options: Unpack[TrialOptions],
) -> TraceResult:
    """Corrupt some inputs, and find the units and steps whose clean values undo the damage.

    Args:
        policy: A bundled name, a file or a policy.
        corrupt: Channels by number or by name, keys of a Dict, or `patch:ROWS:COLUMNS` of an
            image; `KEY:` goes in front for part of one key. Or a function from a batch of
            observations to the corrupted batch.
        method: What named inputs are replaced with: `mean` (the default), `zero` or `resample`.
        layer: The site or sites to search. By default, every hidden layer, the memory, and
            attention's heads and tokens.
        directions: To restore as well, named as for `steer`, at the last of those layers.
        window: How many steps a window of the map holds.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> result = trace("small-signature-terminal", corrupt=[2, 3], layer="net.3", seeds=8)
        >>> list(result.circuit)
        ['net.3']
    """
    if method is not None and method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if window is not None:
        check_count("The number of steps in a window", window, 1, 10**9)
    trial, [ready] = prepare([policy], options)
    if callable(corrupt):
        # It may keep a random stream of its own, which each worker would begin again.
        trial = replace(trial, jobs=1, dask=None)
    trial, fitting = trial.held_out()
    trial.require_interval()
    sites = _sites(ready, layer)
    corruption = corruption_of(corrupt, method, ready, fitting)
    last = max(reversed(sites), key=lambda site: site.unit_name == "unit")
    finder = Directions(ready, last, fitting)
    found = [finder.find(source) for source in listed_directions(directions)]

    smallest, own, entry = Units(), dict[str, Units | None](), None
    cells, units = pd.DataFrame(columns=_CELL_COLUMNS), pd.DataFrame(columns=_UNIT_COLUMNS)
    # A user's corruption may draw noise, and the same call should give the same result.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        scored = Restorer(ready, corruption, trial)
        searched = Restorer(ready, corruption, replace(fitting, notes=[]))
        windows = windows_of(scored, window)
        loss = Loss.of(scored, searched)
        if loss.is_clear:
            sample = CachedStates(searched, sites)
            rankings = [rank_units(sample, site) for site in sites]
            smallest, own = smallest_sets(searched, _confirming(searched, trial), sample, rankings)
            entry = memory_entry(searched, scored) if ready.has_memory else None
            if entry is not None and window is None:
                windows = split_around(windows, entry.step)
            targets = [MapRow(s.name, WHOLE, s.units, Restoration.whole(s.name)) for s in sites]
            targets += _set_rows(sample, smallest, own)
            for name, (_, basis) in zip(distinct([n for n, _ in found]), found, strict=True):
                targets.append(_direction_row(scored, last, name, basis))
            cells = _map(scored, targets, windows)
            units = _unit_table(scored, smallest, rankings)
        replays = _replays(scored, smallest)
    circuit = {site: by_site(smallest)[site] for site in own if site in by_site(smallest)}
    within = {site: by_site(units)[site] if units else None for site, units in own.items()}
    settings = {"corruption": corruption.description, "layers": [site.name for site in sites]}
    run = finder.describe(trial, corruption.notes, **settings)
    kinds = {site.name: site.unit_name for site in sites if site.unit_name != "unit"}
    pictures = attention_pictures(ready, trial, sorted(kinds, key=lambda n: not within.get(n)))
    return TraceResult(run, loss, circuit, within, cells, units, entry, replays, kinds, pictures)
