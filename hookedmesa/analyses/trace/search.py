"""The smallest set of units that restores the loss. Gradients rank the units, sampled states
propose sets, and episodes decide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.trace.replay import StateSample, tiled
from hookedmesa.analyses.trace.restoring import Restoration, Restorer, Unit, Units, by_site
from hookedmesa.errors import InputError
from hookedmesa.policy.sites import Site

# Between corrupted and clean. At either end alone, units that act only together have no gradient.
POINTS = 8
# Two units cancel if together they do less than this share of what the weaker does alone.
CANCELLING = 0.05
MOST_COMPARED = 1024


@dataclass(frozen=True)
class UnitRanking:
    """
    Attributes:
        attributions: The share of the change in the output that each unit is estimated to carry.
        orders: Several ways to line up all the site's units, the most promising first.
    """

    site: Site
    attributions: list[float]
    orders: list[list[Unit]]


def _pin(
    sample: StateSample,
    site: Site,
    shares: Float[Tensor, "copy row"],
    moved: list[tuple[Tensor, Tensor]],
    number: int,
    _: Float[Tensor, "all ..."],
) -> Float[Tensor, "all ..."]:
    """The site, `shares` of the way from corrupted to clean. `moved` gets it and the change."""
    start, end = (
        tiled(side[site.name][number], len(shares)) for side in (sample.corrupted, sample.clean)
    )
    between = start.lerp(end, shares.reshape(-1, *[1] * len(site.shape)).to(start))
    moved.append((between.requires_grad_(), end - start))
    return between.clone()


@torch.enable_grad()
# cuDNN's recurrent layers have no gradient in evaluation mode.
@torch.backends.cudnn.flags(enabled=False)
def _effects(
    sample: StateSample, site: Site, probes: Float[Tensor, "probe step row output"]
) -> Float[Tensor, "probe row unit"]:
    """How far restoring each unit moves each row's output along each probe: the gradient, averaged
    along the way from the corrupted site to the clean one, times the unit's change."""
    rows, random = probes.shape[2], torch.Generator().manual_seed(0)
    points = (torch.arange(POINTS)[:, None] + torch.rand(rows, generator=random)) / POINTS
    copies = torch.cartesian_prod(torch.arange(len(probes)), torch.arange(POINTS))
    effects = probes.new_zeros(len(probes), rows, site.units)
    for block in copies.split(sample.copies_at_once):
        which, shares = block[:, 0].to(probes.device), points[block[:, 1]].to(probes)
        moved: list[tuple[Tensor, Tensor]] = []
        outputs = sample.outputs(
            {site.name: partial(_pin, sample, site, shares, moved)}, len(block)
        )
        if not outputs.requires_grad:
            break
        score = (outputs * probes[which].transpose(0, 1).flatten(1, 2)).sum()
        gradients = torch.autograd.grad(score, [v for v, _ in moved], materialize_grads=True)
        for gradient, (_, change) in zip(gradients, moved, strict=True):
            each = site.by_unit(gradient * change).sum(dim=1).unflatten(0, (len(block), rows))
            effects.index_add_(0, which, each.to(effects).nan_to_num(0, 0, 0) / POINTS)
    return effects


def _cancelling(gram: Float[Tensor, "unit unit"]) -> Bool[Tensor, " unit"]:
    """Units in pairs whose effects are equal and opposite. Restoring one of a pair can mend the
    behaviour by a way that the intact policy never uses."""
    sizes = gram.diagonal()
    left = (sizes[:, None] + sizes + 2 * gram) / torch.minimum(sizes[:, None], sizes)
    pairs = (left < CANCELLING**2).triu(1).nonzero()
    paired: set[int] = set()
    for pair in pairs[left[pairs[:, 0], pairs[:, 1]].argsort(stable=True)].tolist():
        if paired.isdisjoint(pair):
            paired.update(pair)
    return torch.tensor([unit in paired for unit in range(len(gram))])


def _pursuit(
    gram: Float[Tensor, "unit unit"], overlap: Float[Tensor, " unit"], free: Bool[Tensor, " unit"]
) -> list[int]:
    """Each next unit brings the sum of the effects so far nearest to the whole change."""
    gains, order = (2 * overlap - gram.diagonal()).masked_fill(~free, -torch.inf), []
    for _ in range(int(free.sum())):
        order.append(best := int(gains.argmax()))
        gains -= 2 * gram[best]
        gains[best] = -torch.inf
    return order


def rank_units(sample: StateSample, site: Site) -> UnitRanking:
    clean, corrupted = (torch.cat(side[site.name]) for side in (sample.clean, sample.corrupted))
    if not clean.is_floating_point():
        raise InputError(f"{site.name} holds whole numbers. Trace a later site.")
    changes = site.by_unit((clean - corrupted).abs().nan_to_num(0, 1e30)).mean(dim=(0, 1)).cpu()
    # One probe lies along the change in the output. A random one shows what else a unit moves.
    noise = torch.randn(sample.gap.shape, generator=torch.Generator().manual_seed(1))
    probes = torch.nn.functional.normalize(torch.stack([sample.gap, noise.to(sample.gap)]), dim=3)
    effects = _effects(sample, site, probes).double().cpu()
    wanted = (probes * sample.gap).sum(dim=(1, 3)).double().cpu()
    attributions = (effects[0].sum(dim=0) / wanted[0].sum()).nan_to_num(0, 0, 0)

    by_change = changes.argsort(descending=True, stable=True)
    strengths = effects.square().sum(dim=(0, 1))
    pool = strengths.argsort(descending=True, stable=True)[:MOST_COMPARED]
    pool = pool[strengths[pool] > 0]
    columns = effects.flatten(0, 1)[:, pool]
    gram, last = columns.T @ columns, torch.zeros(site.units, dtype=torch.bool)
    pursued: list[int] = []
    if len(pool):
        last[pool] = _cancelling(gram)
        pursued = pool[_pursuit(gram, wanted.flatten() @ columns, ~last[pool])].tolist()
    by_attribution = by_change[attributions[by_change].argsort(descending=True, stable=True)]
    # The size of its change is all there is to go by for a unit behind a step function.
    orders = [[*pursued, *by_attribution.tolist()], by_attribution.tolist(), by_change.tolist()]
    late = last.tolist()
    lined_up = [sorted(dict.fromkeys(order), key=late.__getitem__) for order in orders]
    return UnitRanking(site, attributions.tolist(), [[(site.name, u) for u in o] for o in lined_up])


ENOUGH = 0.8
# A set that carries the readout this far past the clean one does something other than restore it.
OVERSHOOT = 1 / ENOUGH
# Leaving each unit out in turn takes as many arms as there are units.
MOST_TRIED_SINGLY, GROUPS, PRUNING_ROUNDS = 12, 5, 6
# Sets that grow.
Ladder = list[Units]


def _sizes(most: int) -> list[int]:
    """Each up to 16, and then steps of an eighth."""
    sizes = [1]
    while sizes[-1] < most:
        sizes.append(min(most, sizes[-1] + max(1, sizes[-1] // 8)))
    return sizes


def _ladder(sample: StateSample, ranking: UnitRanking) -> Ladder:
    """At each size, the start of whichever order brings the output nearest to the clean one."""
    rungs = [[frozenset(o[:size]) for o in ranking.orders] for size in _sizes(ranking.site.units)]
    sets = list(dict.fromkeys(units for rung in rungs for units in rung))
    fidelity = dict(zip(sets, sample.fidelity(sets), strict=True))
    return [max(rung, key=lambda units: round(fidelity[units], 4)) for rung in rungs]


def _joint_ladder(sample: StateSample, ladders: Sequence[Ladder], most: int) -> Ladder:
    """Sets of at most `most` units across sites. Each step climbs the ladder of the site that
    gains the most for each unit, by up to four rungs, since units may act only together."""
    heights, reached = [0] * len(ladders), 0.0
    joint: Ladder = [frozenset()]

    def union(at: list[int]) -> Units:
        return frozenset().union(*(each[h - 1] for each, h in zip(ladders, at, strict=True) if h))

    while True:
        moves = [
            [*heights[:index], height, *heights[index + 1 :]]
            for index, ladder in enumerate(ladders)
            for height in sorted({min(heights[index] + by, len(ladder)) for by in (1, 2, 4)})
        ]
        moves = [move for move in moves if len(joint[-1]) < len(union(move)) <= most]
        if not moves or reached > 0.999:
            return [units for units in joint if len(by_site(units)) > 1]
        sets = [union(move) for move in moves]
        fidelity = np.array(sample.fidelity(sets))
        best = int(np.argmax((fidelity - reached) / [len(s) - len(joint[-1]) for s in sets]))
        heights, reached = moves[best], fidelity[best]
        joint.append(sets[best])


def _floors(restorer: Restorer, sets: Sequence[Units]) -> list[float]:
    """The lower ends of their intervals. A set whose mean only just reached ENOUGH on the seeds
    that chose it would fall short on others more often than not."""
    shares = restorer.shares(list(map(Restoration.of, sets)))
    return [share.low if share.value <= OVERSHOOT else -math.inf for share in shares]


def _lowest_rungs(restorer: Restorer, ladders: Sequence[Ladder]) -> list[Units | None]:
    """The lowest rung of each that is enough: by doubling, and then by halving the interval."""
    failed, passed = [-1] * len(ladders), [len(ladder) for ladder in ladders]
    while open_ := [index for index in range(len(ladders)) if passed[index] - failed[index] > 1]:
        tried = [
            (failed[i] + passed[i]) // 2
            if passed[i] < len(ladders[i])
            else min(max(0, 2 * failed[i] + 1), passed[i] - 1)
            for i in open_
        ]
        floors = _floors(restorer, [ladders[i][rung] for i, rung in zip(open_, tried, strict=True)])
        for index, rung, floor in zip(open_, tried, floors, strict=True):
            (passed if floor >= ENOUGH else failed)[index] = rung
    return [each[at] if at < len(each) else None for each, at in zip(ladders, passed, strict=True)]


def _pruned(restorer: Restorer, units: Units, ladder: Ladder) -> Units:
    """Less the units that real episodes can do without, such as those behind an action that earns
    nothing. A large set is tried in groups of units that joined the ladder one after another."""
    spare = sorted(units, key=lambda unit: (sum(unit not in rung for rung in ladder), unit))
    for _ in range(PRUNING_ROUNDS):
        if len(units) < 2 or not spare:
            break
        singly = len(spare) <= MOST_TRIED_SINGLY
        each = 1 if singly else math.ceil(len(spare) / GROUPS)
        groups = [frozenset(spare[first : first + each]) for first in range(0, len(spare), each)]
        floors = dict(
            zip(groups, _floors(restorer, [units - group for group in groups]), strict=True)
        )
        groups = sorted((g for g in groups if floors[g] >= ENOUGH), key=lambda g: -floors[g])
        if not groups:
            break
        fewer = [units.difference(*groups[:count]) for count in range(len(groups), 0, -1)]
        fewer = [kept for kept in fewer if kept]
        units = next(
            s for s, low in zip(fewer, _floors(restorer, fewer), strict=True) if low >= ENOUGH
        )
        spare = [u for u in spare if u in units and (not singly or frozenset([u]) in groups)]
    return units


def _onward(units: Units | None, ladder: Ladder) -> Ladder:
    """From `units` on, with what each rung adds to them."""
    if units is None:
        return []
    grown = [units]
    for rung in ladder:
        if len(units | rung) > len(grown[-1]):
            grown.append(units | rung)
    return grown


def smallest_sets(
    restorer: Restorer, confirming: Restorer, sample: StateSample, rankings: Sequence[UnitRanking]
) -> tuple[Units, dict[str, Units | None]]:
    """The circuit, which is empty if nothing is enough, and the smallest set within each site.

    The best of many sets owes something to luck, so each grows until it is enough on the seeds of
    `confirming` too.
    """
    ladders = [_ladder(sample, ranking) for ranking in rankings]
    found = _lowest_rungs(restorer, ladders)
    sizes = [len(units) for units in found if units]
    if len(ladders) > 1:
        everything = frozenset[Unit]().union(*(ladder[-1] for ladder in ladders))
        joint = _joint_ladder(sample, ladders, min(sizes, default=len(everything)) - 1)
        ladders.append(joint if sizes else [*joint, everything])
        found += _lowest_rungs(restorer, ladders[-1:])
    found = [u and _pruned(restorer, u, ladder) for u, ladder in zip(found, ladders, strict=True)]
    found = _lowest_rungs(confirming, list(map(_onward, found, ladders)))
    # Of equally small sets, that of the earliest site.
    circuit = min((units for units in found if units), key=len, default=frozenset[Unit]())
    within = {ranking.site.name: units for ranking, units in zip(rankings, found, strict=False)}
    if len(sites := by_site(circuit)) == 1:
        within |= dict.fromkeys(sites, circuit)
    return circuit, within
