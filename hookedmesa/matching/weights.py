"""Weight matching: the relabelling that brings one policy's weights closest to another's.

After Git Re-Basin (arXiv 2209.04836). No step depends on how either policy's units are labelled,
so neither does the result.
"""

import copy
import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from statistics import fmean

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.errors import InputError, reading
from hookedmesa.files import cache_folder, cache_key, whole_file
from hookedmesa.matching.lineage import require_same_layout, shared_lineage
from hookedmesa.matching.search import Matrix, UnitSearch, fit_scales, one_layer_apart
from hookedmesa.matching.symmetry import (
    Relabelling,
    Symmetry,
    apply_relabelling,
    blocks,
    can_relabel,
)
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track
from hookedmesa.workers import one_thread

NEAR_EXACT = 0.99
STARTS = 3
# A start that ends further than this below the best is a failed search, not a rival reading.
RIVAL_MARGIN = 0.05
LOCKED_IN = 0.9
# Weight decay takes a dead unit's weights toward 1e-40, and scaling by those overflows float32.
NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Matching:
    """`similarity` is each layer's mean cosine between matched units' weights, in and out."""

    layers: list[Relabelling]
    similarity: list[float]


@torch.no_grad()
def _input_scaling(policy: HookedMesaPolicy, first_linear: str) -> tuple[Tensor, Tensor] | None:
    """The mean and the deviation that come before the first Linear layer: the normaliser's, and
    those of any layers such as a BatchNorm. None if those do more than shift and scale."""
    mean, std = (values.flatten().double() for values in (policy.obs_mean, policy.obs_std))
    leading = policy.wiring.stages(policy.net)[: policy.stops[first_linear] - 1]
    levels = torch.tensor([0.0, 1.0, -0.5], dtype=policy.dtype, device=policy.device)
    rows = levels[:, None].repeat(1, len(mean)).reshape(3, *policy.obs_mean.shape)
    try:
        output, _ = policy.wiring.run(policy.net, (rows,), {}, stages=leading)
    # A one-hot code, for one, takes only whole numbers.
    except (InputError, RuntimeError):
        return None
    shift, one, other = output.flatten(1).double()
    scale = one - shift
    is_affine = torch.allclose(other, shift - scale / 2, 1e-4, 1e-4)
    if scale.shape != mean.shape or not scale.all() or not is_affine:
        return None
    return mean - shift * std / scale, std / scale


def folded_matrices(policy: HookedMesaPolicy) -> list[Matrix]:
    """The Linear layers in float64, with the normaliser folded into the first."""
    matrices: list[Matrix] = []
    for block in blocks(policy):
        weight = block.linear.weight.detach().double().hardshrink(NEGLIGIBLE)
        bias = weight.new_zeros(len(weight))
        if block.linear.bias is not None:
            bias += block.linear.bias.detach().hardshrink(NEGLIGIBLE)
        if not matrices and (scaling := _input_scaling(policy, block.name)) is not None:
            weight = weight / scaling[1]
            bias -= weight @ scaling[0]
        matrices.append(torch.cat([weight, bias[:, None]], dim=1).cpu())
    return matrices


def _to_unit_scale(matrices: list[Matrix], symmetries: list[Symmetry]) -> list[Tensor]:
    """Scale each ReLU unit's incoming weights to length 1, in place. Returns the old lengths."""
    lengths = [matrix.new_ones(len(matrix)) for matrix in matrices[:-1]]
    for index, symmetry in enumerate(symmetries):
        if symmetry == "scale":
            length = matrices[index].norm(dim=1)
            matrices[index + 1][:, :-1] *= length
            lengths[index] = length.masked_fill(length == 0, 1)
            matrices[index] /= lengths[index][:, None]
    return lengths


def _inner_residuals(search: UnitSearch) -> Float[Tensor, " matrix"]:
    """How far apart the matched weights between hidden layers are."""
    inner = list(zip(search.target, search.matched_source(), strict=True))[1:-1]
    return torch.tensor([(a - b).square().sum() for a, b in inner])


def _locked_in(search: UnitSearch) -> UnitSearch | None:
    """A much better match than `search`, if counting weights by their reliability finds one.

    A large change to one layer can outweigh the next layer's exact agreement. Between networks
    with no shared origin there is no such agreement to find, and the plain search stands.
    """
    refined, before = copy.copy(search), _inner_residuals(search)
    refined.layers = list(search.layers)
    refined.settle(by_reliability=True, passes=2)
    if not (_inner_residuals(refined) < LOCKED_IN * before).any():
        return None
    refined.settle(by_reliability=True)
    return refined


def _searches(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry], starts: int
) -> list[tuple[UnitSearch, list[float]]]:
    """The searches worth keeping, best first, each with its similarity."""
    enough, found = threading.Event(), dict[float, tuple[UnitSearch, list[float]]]()

    def searched(start: int) -> tuple[UnitSearch, list[float]]:
        search = UnitSearch(target, source, symmetries)
        search.begin(start)
        search.settle(is_needless=enough.is_set)
        return search, search.similarity()

    # An assignment takes one core however many there are, so the starts run side by side.
    with (
        track("Matching units", starts + 1) as advance,
        one_thread(),
        ThreadPoolExecutor(starts + 1) as threads,
    ):
        locking = cache(lambda search: threads.submit(_locked_in, search))
        try:
            for search, similarity in threads.map(searched, range(starts)):
                score = fmean(similarity)
                if min(similarity) >= NEAR_EXACT:
                    found = {score: (search, similarity)}
                    break
                if not found:
                    # The first start is mostly the best, and the others keep a core idle.
                    locking(search)
                if all(abs(score - other) > 1e-9 for other in found):
                    found[score] = search, similarity
                advance(1)
        finally:
            enough.set()
        best = max(found)
        if (refined := locking(found[best][0]).result()) is not None:
            return [(refined, refined.similarity())]
    return [found[score] for score in sorted(found, reverse=True) if score >= best - RIVAL_MARGIN]


def find_matchings(
    target: HookedMesaPolicy, source: HookedMesaPolicy, starts: int = STARTS
) -> list[Matching]:
    """Relabellings of `source` toward `target`, best first.

    An exact or near-exact match is the only one. Otherwise several starts are searched, and
    every distinct result that is about as good as the best is kept.
    """
    symmetries = [block.symmetry for block in blocks(target)[:-1]]
    goal, matrices = folded_matrices(target), folded_matrices(source)
    exact = one_layer_apart(goal, matrices, symmetries)
    goal_lengths, lengths = (_to_unit_scale(m, symmetries) for m in (goal, matrices))
    if symmetries[-1:] == ["scale"]:
        # Unit scaling leaves the network's whole gain in the last layer, where it would dominate.
        gain = goal[-1].norm(dim=1).mean().clamp(min=1e-12)
        goal[-1] /= gain
        matrices[-1] /= gain
    if exact is not None:
        search = UnitSearch(goal, matrices, symmetries)
        search.layers = [Relabelling(layer.order, layer.factor.sign()) for layer in exact]
        return [Matching(exact, search.similarity())]
    matchings = []
    for search, similarity in _searches(goal, matrices, symmetries, starts):
        scales = fit_scales(goal, search.matched_source(), symmetries)
        parts = zip(search.layers, scales, goal_lengths, lengths, strict=True)
        layers = [
            Relabelling(layer.order, layer.factor * scale * wanted / own[layer.order])
            for layer, scale, wanted, own in parts
        ]
        matchings.append(Matching(layers, similarity))
    return matchings


def _decode(stored: bytes) -> list[Matching]:
    def layer(order: list[int], factor: list[float]) -> Relabelling:
        return Relabelling(torch.tensor(order), torch.tensor(factor, dtype=torch.float64))

    return [
        Matching([layer(**each) for each in found["layers"]], found["similarity"])
        for found in json.loads(gzip.decompress(stored))
    ]


def matchings_of(target: HookedMesaPolicy, source: HookedMesaPolicy) -> list[Matching]:
    """Relabellings of `source` toward `target`, best first.

    Networks that cannot be relabelled must be of one lineage, and then get one with no layers.
    """
    require_same_layout(target, source, (target.info.name, source.info.name))
    if not (can_relabel(target) and can_relabel(source)):
        return [Matching([], list(shared_lineage(target, source).values()))]
    path = cache_folder() / "matchings" / cache_key(target.fingerprint(), source.fingerprint())
    # The cache only saves time: a missing, damaged or read-only one must not stop a run.
    with suppress(InputError, OSError), reading(path, "a matching"):
        return _decode(path.read_bytes())
    found = find_matchings(target, source)
    text = json.dumps(list(map(asdict, found)), default=Tensor.tolist)
    with suppress(OSError), whole_file(path) as staging:
        # gzip adds a checksum.
        staging.write_bytes(gzip.compress(text.encode()))
    return found


def match(policy: HookedMesaPolicy, to: HookedMesaPolicy) -> HookedMesaPolicy:
    """A copy of `policy` that acts the same, with its units lined up with those of `to`.

    Args:
        policy: An MLP, whose units are reordered; or any other network of one lineage with `to`.
        to: A policy of the same shape.
    """
    return apply_relabelling(policy, matchings_of(to, policy)[0].layers)
