"""The smallest set of units that restores the loss. Replays propose sets, and episodes decide."""

import math
from collections.abc import Sequence

import numpy as np

from hookedmesa.analyses.trace.bench import Bench, Restoration, Unit, Units, by_site
from hookedmesa.analyses.trace.ranking import Ranking
from hookedmesa.analyses.trace.replay import Replay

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


def _ladder(replay: Replay, ranking: Ranking) -> Ladder:
    """At each size, the start of whichever order brings the output nearest to the clean one."""
    rungs = [[frozenset(o[:size]) for o in ranking.orders] for size in _sizes(ranking.site.units)]
    sets = list(dict.fromkeys(units for rung in rungs for units in rung))
    fidelity = dict(zip(sets, replay.fidelity(sets), strict=True))
    return [max(rung, key=lambda units: round(fidelity[units], 4)) for rung in rungs]


def _joint_ladder(replay: Replay, ladders: Sequence[Ladder], most: int) -> Ladder:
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
        fidelity = np.array(replay.fidelity(sets))
        best = int(np.argmax((fidelity - reached) / [len(s) - len(joint[-1]) for s in sets]))
        heights, reached = moves[best], fidelity[best]
        joint.append(sets[best])


def _floors(bench: Bench, sets: Sequence[Units]) -> list[float]:
    """The lower ends of their intervals. A set whose mean only just reached ENOUGH on the seeds
    that chose it would fall short on others more often than not."""
    shares = bench.shares(list(map(Restoration.of, sets)))
    return [share.low if share.value <= OVERSHOOT else -math.inf for share in shares]


def _lowest_rungs(bench: Bench, ladders: Sequence[Ladder]) -> list[Units | None]:
    """The lowest rung of each that is enough: by doubling, and then by halving the interval."""
    failed, passed = [-1] * len(ladders), [len(ladder) for ladder in ladders]
    while open_ := [index for index in range(len(ladders)) if passed[index] - failed[index] > 1]:
        tried = [
            (failed[i] + passed[i]) // 2
            if passed[i] < len(ladders[i])
            else min(max(0, 2 * failed[i] + 1), passed[i] - 1)
            for i in open_
        ]
        floors = _floors(bench, [ladders[i][rung] for i, rung in zip(open_, tried, strict=True)])
        for index, rung, floor in zip(open_, tried, floors, strict=True):
            (passed if floor >= ENOUGH else failed)[index] = rung
    return [each[at] if at < len(each) else None for each, at in zip(ladders, passed, strict=True)]


def _pruned(bench: Bench, units: Units, ladder: Ladder) -> Units:
    """Less the units that real episodes can do without, such as those behind an action that earns
    nothing. A large set is tried in groups of units that joined the ladder one after another."""
    spare = sorted(units, key=lambda unit: (sum(unit not in rung for rung in ladder), unit))
    for _ in range(PRUNING_ROUNDS):
        if len(units) < 2 or not spare:
            break
        singly = len(spare) <= MOST_TRIED_SINGLY
        each = 1 if singly else math.ceil(len(spare) / GROUPS)
        groups = [frozenset(spare[first : first + each]) for first in range(0, len(spare), each)]
        floors = dict(zip(groups, _floors(bench, [units - group for group in groups]), strict=True))
        groups = sorted((g for g in groups if floors[g] >= ENOUGH), key=lambda g: -floors[g])
        if not groups:
            break
        fewer = [units.difference(*groups[:count]) for count in range(len(groups), 0, -1)]
        fewer = [kept for kept in fewer if kept]
        units = next(
            s for s, low in zip(fewer, _floors(bench, fewer), strict=True) if low >= ENOUGH
        )
        spare = [u for u in spare if u in units and (not singly or frozenset([u]) in groups)]
    return units


def _onward(units: Units | None, ladder: Ladder) -> Ladder:
    """From `units` on, with what each rung adds to them."""
    if units is None:
        return []
    grown = [units]
    for rung in ladder:
        grown += [units | rung] * (len(units | rung) > len(grown[-1]))
    return grown


def smallest_sets(
    bench: Bench, confirming: Bench, replay: Replay, rankings: Sequence[Ranking]
) -> tuple[Units, dict[str, Units | None]]:
    """The circuit, which is empty if nothing is enough, and the smallest set within each site.

    The best of many sets owes something to luck, so each grows until it is enough on the seeds of
    `confirming` too.
    """
    ladders = [_ladder(replay, ranking) for ranking in rankings]
    found = _lowest_rungs(bench, ladders)
    sizes = [len(units) for units in found if units]
    if len(ladders) > 1:
        everything = frozenset[Unit]().union(*(ladder[-1] for ladder in ladders))
        joint = _joint_ladder(replay, ladders, min(sizes, default=len(everything)) - 1)
        ladders.append(joint if sizes else [*joint, everything])
        found += _lowest_rungs(bench, ladders[-1:])
    found = [u and _pruned(bench, u, ladder) for u, ladder in zip(found, ladders, strict=True)]
    found = _lowest_rungs(confirming, list(map(_onward, found, ladders)))
    # Of equally small sets, that of the earliest site.
    circuit = min((units for units in found if units), key=len, default=frozenset[Unit]())
    within = {ranking.site.name: units for ranking, units in zip(rankings, found, strict=False)}
    if len(sites := by_site(circuit)) == 1:
        within |= dict.fromkeys(sites, circuit)
    return circuit, within
