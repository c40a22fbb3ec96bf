"""The smallest set of units that restores the loss. Gradients rank the units, sampled states
propose sets, and episodes decide."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.analyses.trace.restoring import Restoration, Restorer, Unit, Units, by_site
from hookedmesa.episodes.states import centred
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.errors import InputError
from hookedmesa.policy.sites import Site, per_unit
from hookedmesa.policy.trees import Rows, concatenated, take

ENOUGH = 0.8
# A set that carries the readout this far past the clean one does something other than restore it.
OVERSHOOT = 1 / ENOUGH
# Of the widest site: in the whole sample, and in one pass over copies of it.
SAMPLE_VALUES, PASS_VALUES = 2**21, 2**23
STATES, EPISODES, MOST_STEPS = (48, 384), (4, 32), 1024
_THINNING_STREAM = 2
# Between corrupted and clean. At either end alone, units that act only together have no gradient.
POINTS = 8
# Two units cancel if together they do less than this share of what the weaker does alone.
CANCELLING = 0.05
MOST_COMPARED = 1024
# Leaving each unit out in turn takes as many arms as there are units.
MOST_TRIED_SINGLY, GROUPS, PRUNING_ROUNDS = 12, 5, 6
# Sets that grow.
Ladder = list[Units]
# Given the step's position and the site's value.
TimedTap = Callable[[int, Tensor], Tensor]
Outputs = Float[Tensor, "step sampled output"]


def _tiled(values: Shaped[Tensor, "row ..."], copies: int) -> Shaped[Tensor, "all ..."]:
    return values.repeat(copies, *[1] * (values.ndim - 1))


class CachedStates:
    """Observations to show again without a simulator, half of them from corrupted episodes.

    The logits, or the action before it is squashed, stand in for behaviour. A policy with memory
    gets whole episodes, one to a row. Any other gets single states, as rows of one step.

    Attributes:
        clean: Each site's values at each step, as `corrupted` has them under the corruption.
        gap: The clean output less the corrupted one.
    """

    def __init__(self, restorer: Restorer, sites: Sequence[Site]) -> None:
        # An epsilon-greedy policy's logits have no gradient, where its action values do.
        self.policy, self.sites = restorer.policy.variant(distribution=None), sites
        widest = max(site.size for site in restorer.policy.sites.values())
        trial, steps, share = restorer.trial, restorer.trial.env.max_steps, 1.0
        if self.policy.has_memory:
            room = 8 * SAMPLE_VALUES // widest
            steps = max(2, min(int(restorer.lengths.max()), MOST_STEPS, room // EPISODES[0]))
            trial = trial.on(trial.seeds[: max(EPISODES[0], min(room // steps, EPISODES[1])) // 2])
        else:
            share = max(STATES[0], min(SAMPLE_VALUES // widest, STATES[1])) / restorer.lengths.sum()
        sample = StepSample(share=share, stream=_THINNING_STREAM, steps=steps)
        arms = [[], restorer.corrupted.arm]
        sweep(restorer.policy, arms, trial, watchers=[sample], label="Collecting states")
        kept = [each.step for each in sample.entries]
        numbers = torch.cat([torch.full_like(step.places, step.number) for step in kept])
        columns = [(step.places, step.obs, restorer.corruption(step), step.mask) for step in kept]
        rows, clean_obs, self._corrupted_obs, self._masks = concatenated(columns)
        entries = torch.arange(len(rows), device=rows.device)
        if not self.policy.has_memory:
            numbers, rows = torch.zeros_like(entries), entries
        table = entries.new_full((int(numbers.max()) + 1, int(rows.max()) + 1), -1)
        table[numbers, rows] = entries
        self._alive, self._table = table >= 0, table.clamp(min=0)
        self.copies_at_once = max(1, PASS_VALUES // (table.numel() * widest))
        self.clean, self._clean_output = self._cached(clean_obs)
        self.corrupted, output = self._cached(self._corrupted_obs)
        self.gap = self._clean_output - output

    @torch.no_grad()
    def _cached(self, obs: Rows) -> tuple[dict[str, list[Tensor]], Outputs]:
        kept: dict[str, list[Tensor]] = {site.name: [] for site in self.sites}

        def keep(site: str, _: int, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
            kept[site].append(value.clone())
            return value

        return kept, self.outputs({site: partial(keep, site) for site in kept}, 1, obs)

    def dead_units(self, name: str) -> Bool[np.ndarray, " unit"]:
        """Those that have one value throughout, clean or corrupted."""
        values = torch.cat([*self.clean[name], *self.corrupted[name]])
        return self.policy.site(name).by_unit(values == values[0]).all(dim=(0, 1)).cpu().numpy()

    def outputs(
        self, taps: Mapping[str, TimedTap], copies: int, obs: Rows | None = None
    ) -> Outputs:
        """On `copies` of the corrupted sample, one after another. Zero once an episode is over."""
        policy, given = self.policy, self._corrupted_obs if obs is None else obs
        memory, found = policy.first_memory(copies * self._table.shape[1]), []
        for number, entries in enumerate(self._table.repeat(1, copies)):
            seen, mask = take((given, self._masks), entries)
            timed = {site: partial(tap, number) for site, tap in taps.items()}
            outcome = policy.run(policy.as_rows(seen), timed, memory)
            assert outcome.centre is not None
            memory = outcome.memory
            found.append(centred(policy.head, outcome.centre.flatten(1), mask))
        return torch.stack(found) * self._alive.repeat(1, copies)[..., None]

    @torch.no_grad()
    def fidelity(self, sets: Sequence[Units]) -> list[float]:
        """How near each set's restoration brings the output to the clean one: 1 at it, 0 as far
        off as the corrupted one, and below 0 further. Overshooting counts against it."""
        distances, rows = [], self._table.shape[1]
        for first in range(0, len(sets), self.copies_at_once):
            block = [by_site(units) for units in sets[first : first + self.copies_at_once]]
            taps: dict[str, TimedTap] = {}
            for site in (s for s in self.sites if any(s.name in units for units in block)):
                chosen = self._alive.new_zeros(len(block), site.units)
                for row, units in zip(chosen, block, strict=True):
                    row[units.get(site.name, [])] = True
                gate = per_unit(site, chosen.repeat_interleave(rows, dim=0))
                taps[site.name] = partial(self._restored, site.name, gate, len(block))
            outputs = self.outputs(taps, len(block)).unflatten(1, (len(block), rows))
            distances += (outputs - self._clean_output[:, None]).norm(dim=3).sum((0, 2)).tolist()
        whole = float(self.gap.norm(dim=2).sum())
        return [1 - distance / whole if whole else 0.0 for distance in distances]

    def _restored(self, site: str, gate: Tensor, copies: int, number: int, value: Tensor) -> Tensor:
        return torch.where(gate, _tiled(self.clean[site][number], copies), value)


class UnitRanking(NamedTuple):
    """Each unit's estimated share of the change in the output, and several ways to line them up."""

    site: Site
    attributions: list[float]
    orders: list[list[Unit]]


def _pin(
    sample: CachedStates,
    site: Site,
    shares: Float[Tensor, "copy row"],
    moved: list[tuple[Tensor, Tensor]],
    number: int,
    _: Float[Tensor, "all ..."],
) -> Float[Tensor, "all ..."]:
    """The site, `shares` of the way from corrupted to clean. `moved` gets it and the change."""
    start, end = (
        _tiled(side[site.name][number], len(shares)) for side in (sample.corrupted, sample.clean)
    )
    between = start.lerp(end, shares.reshape(-1, *[1] * len(site.shape)).to(start))
    moved.append((between.requires_grad_(), end - start))
    return between.clone()


@torch.enable_grad()
# cuDNN's recurrent layers have no gradient in evaluation mode.
@torch.backends.cudnn.flags(enabled=False)
def _effects(
    sample: CachedStates, site: Site, probes: Float[Tensor, "probe step row output"]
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
        pin = partial(_pin, sample, site, shares, moved)
        outputs = sample.outputs({site.name: pin}, len(block))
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


def rank_units(sample: CachedStates, site: Site) -> UnitRanking:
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


def _ladder(sample: CachedStates, ranking: UnitRanking) -> Ladder:
    """At each size, the start of whichever order brings the output nearest to the clean one."""
    sizes = [1]
    while sizes[-1] < ranking.site.units:
        sizes.append(sizes[-1] + max(1, sizes[-1] // 8))
    rungs = [[frozenset(order[:size]) for order in ranking.orders] for size in sizes]
    sets = list(dict.fromkeys(units for rung in rungs for units in rung))
    fidelity = dict(zip(sets, sample.fidelity(sets), strict=True))
    return [max(rung, key=lambda units: round(fidelity[units], 4)) for rung in rungs]


def _joint_ladder(sample: CachedStates, ladders: Sequence[Ladder], most: int) -> Ladder:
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
        floors = dict(zip(groups, _floors(restorer, [units - g for g in groups]), strict=True))
        groups = sorted((g for g in groups if floors[g] >= ENOUGH), key=lambda g: -floors[g])
        if not groups:
            break
        fewer = [units.difference(*groups[:count]) for count in range(len(groups), 0, -1)]
        fewer = [kept for kept in fewer if kept]
        units = fewer[[low >= ENOUGH for low in _floors(restorer, fewer)].index(True)]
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
    restorer: Restorer, confirming: Restorer, sample: CachedStates, rankings: Sequence[UnitRanking]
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
