"""What the search found, measured on seeds that it never saw, beside random controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hookedmesa.analyses.trace.restoring import Restoration, Restorer, Unit, Units, by_site
from hookedmesa.analyses.trace.search import UnitRanking
from hookedmesa.directions.basis import Basis
from hookedmesa.interventions.edits import ReplaceSubspace
from hookedmesa.policy.sites import Site
from hookedmesa.stats.ratios import Estimate

CONTROL_DRAWS, OTHER_CONTROL_DRAWS = 9, 3
MOST_ATTRIBUTED, SPREAD_OUT, MOST_LEFT_OUT = 8, 4, 8
UNKNOWN = Estimate(math.nan, math.nan, math.nan)
WHOLE, SMALLEST, CIRCUIT = "whole site", "smallest set", "circuit"
CELL_COLUMNS = [
    *("site", "target", "size", "steps", "first_step", "last_step"),
    *UNKNOWN.columns("restored"),
    *UNKNOWN.columns("control"),
]
UNIT_COLUMNS = [
    *("site", "unit", "in_circuit", "attribution"),
    *UNKNOWN.columns("alone"),
    *UNKNOWN.columns("without"),
]


@dataclass(frozen=True)
class MapRow:
    """A row of the map.

    Attributes:
        size: Its number of units, or its rank.
        controls: Random restorations of that size.
        by_window: Whether it is also restored one window at a time.
    """

    site: str
    name: str
    size: int
    restoration: Restoration
    controls: Sequence[Restoration] = ()
    by_window: bool = True


def whole_sites(restorer: Restorer, sites: Sequence[Site]) -> list[MapRow]:
    """Without memory, every site that cuts the network gives the clean action, so the episodes of
    the first stand for them all. A sampled action may take its deviation from any site."""
    alike = not (restorer.policy.has_memory or restorer.trial.sample)
    cuts = [site for site in sites if site.cuts and alike]
    return [
        MapRow(s.name, WHOLE, s.units, Restoration.whole((cuts[0] if s in cuts else s).name))
        for s in sites
    ]


def _random_like(restorer: Restorer, units: Units, seed: int) -> Restoration:
    """As many at each site, from among its other units as far as there are enough."""
    random, drawn = np.random.default_rng(seed), list[Unit]()
    for site, members in by_site(units).items():
        shuffled = random.permutation(restorer.policy.width(site))
        others_first = shuffled[np.isin(shuffled, members).argsort(kind="stable")]
        drawn += [(site, int(unit)) for unit in others_first[: len(members)]]
    return Restoration.of(drawn)


def unit_sets(
    restorer: Restorer, circuit: Units, within: Mapping[str, Units | None]
) -> list[MapRow]:
    def target(name: str, units: Units) -> MapRow:
        draws = CONTROL_DRAWS if units == circuit else OTHER_CONTROL_DRAWS
        controls = [_random_like(restorer, units, seed) for seed in range(draws)]
        sites = " + ".join(site for site in within if site in by_site(units))
        return MapRow(sites, name, len(units), Restoration.of(units), controls, name == CIRCUIT)

    named = [*((SMALLEST, units) for units in within.values()), (CIRCUIT, circuit)]
    return [target(name, units) for name, units in named if units]


def direction_row(restorer: Restorer, site: Site, name: str, basis: Basis) -> MapRow:
    def restoring(span: Basis) -> Restoration:
        return Restoration(((site.name, ReplaceSubspace(span.to(restorer.trial.device))),))

    randoms = [Basis.random(site.units, basis.rank, seed) for seed in range(CONTROL_DRAWS)]
    return MapRow(site.name, name, basis.rank, restoring(basis), list(map(restoring, randoms)))


def map_cells(
    restorer: Restorer, targets: Sequence[MapRow], windows: Sequence[range]
) -> pd.DataFrame:
    """Each target over whole episodes, and then in each window."""
    spans: list[range | None] = [None, *(windows if len(windows) > 1 else ())]
    cells = [(t, steps) for t in targets for steps in (spans if t.by_window else spans[:1])]
    wanted = [target.restoration.during(steps) for target, steps in cells]
    shares = restorer.shares([*wanted, *(each for t in targets for each in t.controls)])
    rows = []
    for (target, steps), share in zip(cells, shares, strict=False):
        first, last = (0, windows[-1][-1]) if steps is None else (steps[0], steps[-1])
        label = "all" if steps is None else f"{first}-{last}" if last > first else str(first)
        control = (
            restorer.median_share(target.controls) if target.controls and not steps else UNKNOWN
        )
        rows.append((target.site, target.name, target.size, label, first, last, *share, *control))
    return pd.DataFrame(rows, columns=CELL_COLUMNS)


def unit_table(restorer: Restorer, circuit: Units, rankings: Sequence[UnitRanking]) -> pd.DataFrame:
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
    return pd.DataFrame(rows, columns=UNIT_COLUMNS)
