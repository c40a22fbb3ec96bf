"""Attribution patching: which units of a site are worth trying, and in what order."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.trace.bench import Unit
from hookedmesa.analyses.trace.replay import Replay, tiled
from hookedmesa.errors import InputError
from hookedmesa.policy.sites import Site

# Between corrupted and clean. At either end alone, units that act only together have no gradient.
POINTS = 8
# Two units cancel if together they do less than this share of what the weaker does alone.
CANCELLING = 0.05
MOST_COMPARED = 1024


@dataclass(frozen=True)
class Ranking:
    """
    Attributes:
        attributions: The share of the change in the output that each unit is estimated to carry.
        orders: Several ways to line up all the site's units, the most promising first.
    """

    site: Site
    attributions: list[float]
    orders: list[list[Unit]]


def _pin(
    replay: Replay,
    site: Site,
    shares: Float[Tensor, "copy row"],
    moved: list[tuple[Tensor, Tensor]],
    number: int,
    _: Float[Tensor, "all ..."],
) -> Float[Tensor, "all ..."]:
    """The site, `shares` of the way from corrupted to clean. `moved` gets it and the change."""
    start, end = (
        tiled(side[site.name][number], len(shares)) for side in (replay.corrupted, replay.clean)
    )
    between = start.lerp(end, shares.reshape(-1, *[1] * len(site.shape)).to(start))
    moved.append((between.requires_grad_(), end - start))
    return between.clone()


@torch.enable_grad()
# cuDNN's recurrent layers have no gradient in evaluation mode.
@torch.backends.cudnn.flags(enabled=False)
def _effects(
    replay: Replay, site: Site, probes: Float[Tensor, "probe step row output"]
) -> Float[Tensor, "probe row unit"]:
    """How far restoring each unit moves each row's output along each probe: the gradient, averaged
    along the way from the corrupted site to the clean one, times the unit's change."""
    rows, random = probes.shape[2], torch.Generator().manual_seed(0)
    points = (torch.arange(POINTS)[:, None] + torch.rand(rows, generator=random)) / POINTS
    copies = torch.cartesian_prod(torch.arange(len(probes)), torch.arange(POINTS))
    effects = probes.new_zeros(len(probes), rows, site.units)
    for block in copies.split(replay.copies_at_once):
        which, shares = block[:, 0].to(probes.device), points[block[:, 1]].to(probes)
        moved: list[tuple[Tensor, Tensor]] = []
        outputs = replay.outputs(
            {site.name: partial(_pin, replay, site, shares, moved)}, len(block)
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


def rank_units(replay: Replay, site: Site) -> Ranking:
    clean, corrupted = (torch.cat(side[site.name]) for side in (replay.clean, replay.corrupted))
    if not clean.is_floating_point():
        raise InputError(f"{site.name} holds whole numbers. Trace a later site.")
    changes = site.by_unit((clean - corrupted).abs()).mean(dim=(0, 1)).cpu()
    # One probe lies along the change in the output. A random one shows what else a unit moves.
    noise = torch.randn(replay.gap.shape, generator=torch.Generator().manual_seed(1))
    probes = torch.nn.functional.normalize(torch.stack([replay.gap, noise.to(replay.gap)]), dim=3)
    effects = _effects(replay, site, probes).double().cpu()
    wanted = (probes * replay.gap).sum(dim=(1, 3)).double().cpu()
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
    return Ranking(site, attributions.tolist(), [[(site.name, u) for u in o] for o in lined_up])
