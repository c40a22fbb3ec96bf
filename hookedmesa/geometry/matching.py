"""Weight matching: the relabelling that brings one policy's weights closest to another's.

After Git Re-Basin (arXiv 2209.04836). No step depends on how either policy's units are labelled,
so neither does the result.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from hookedmesa.geometry.assignment import best_assignment
from hookedmesa.geometry.symmetry import Relabelling, Symmetry, blocks
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.progress import track

NEAR_EXACT = 0.99
STARTS = 3
MAX_PASSES = 40
SETTLED = 1e-3
# A start that ends further than this below the best is a failed search, not a rival reading.
RIVAL_MARGIN = 0.05
_SCALE_PASSES = 60

# A Linear layer's weights, with its bias as one more column.
Matrix = Float[Tensor, "out in_and_bias"]


@dataclass(frozen=True)
class Matching:
    """`similarity` is each layer's mean cosine between matched units' weights, in and out."""

    layers: list[Relabelling]
    similarity: list[float]

    @property
    def score(self) -> float:
        return sum(self.similarity) / len(self.similarity)


def folded_matrices(policy: HookedMesaPolicy) -> list[Matrix]:
    """The Linear layers in float64, with the normaliser folded into the first."""
    matrices: list[Matrix] = []
    for block in blocks(policy):
        weight = block.linear.weight.detach().double()
        bias = weight.new_zeros(len(weight))
        if block.linear.bias is not None:
            bias += block.linear.bias.detach()
        if not matrices:
            weight = weight / policy.obs_std
            bias -= weight @ policy.obs_mean.double()
        matrices.append(torch.cat([weight, bias[:, None]], dim=1).cpu())
    return matrices


def _to_unit_scale(matrices: list[Matrix], symmetries: list[Symmetry]) -> list[Tensor]:
    """Scale each ReLU unit's incoming weights to length 1, in place. Returns the old lengths."""
    lengths = []
    for index, symmetry in enumerate(symmetries):
        length = torch.ones(len(matrices[index]), dtype=torch.float64)
        if symmetry == "scale":
            length = matrices[index].norm(dim=1)
            matrices[index + 1][:, :-1] *= length
            length = length.masked_fill(length == 0, 1)
            matrices[index] /= length[:, None]
        lengths.append(length)
    return lengths


class _Search:
    """Coordinate ascent: one linear assignment for each layer, given its neighbours'."""

    def __init__(self, target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]):
        self.target, self.source, self.symmetries = target, source, symmetries
        self.layers = [
            Relabelling(torch.arange(len(matrix)), matrix.new_ones(len(matrix)))
            for matrix in source[:-1]
        ]

    def _incoming(self, index: int) -> Matrix:
        matrix = self.source[index]
        if index == 0:
            return matrix
        before = self.layers[index - 1]
        return torch.cat([matrix[:, before.order] * before.factor, matrix[:, -1:]], dim=1)

    def _outgoing(self, index: int) -> Float[Tensor, "unit next"]:
        matrix = self.source[index + 1][:, :-1]
        if index + 1 == len(self.layers):
            return matrix.T
        after = self.layers[index + 1]
        return (matrix[after.order] * after.factor[:, None]).T

    def _incoming_scores(self, index: int) -> Float[Tensor, "unit unit"]:
        return self.target[index] @ self._incoming(index).T

    def _outgoing_scores(self, index: int) -> Float[Tensor, "unit unit"]:
        return self.target[index + 1][:, :-1].T @ self._outgoing(index).T

    def _assign(self, index: int, scores: Float[Tensor, "unit unit"]) -> bool:
        """Set a layer's best assignment, and say whether it is noticeably better than the last."""
        signed = self.symmetries[index] == "sign"
        order, units = (
            best_assignment(scores.abs() if signed else scores),
            torch.arange(len(scores)),
        )
        flipped = (scores[units, order] < 0) & signed
        old, new = self.layers[index], Relabelling(order, 1 - 2 * flipped.double())
        self.layers[index] = new
        before, after = (scores[units, layer.order] @ layer.factor for layer in (old, new))
        return bool(after - before > SETTLED * after.abs())

    def begin(self, start: int) -> None:
        """Start 0 goes forward and start 1 backward. Later ones weight the inputs at random."""
        hidden = range(len(self.layers))
        if start == 1:
            for index in reversed(hidden):
                self._assign(index, self._outgoing_scores(index))
            return
        emphasis = torch.ones(self.source[0].shape[1], dtype=torch.float64)
        if start:
            emphasis = emphasis.normal_(generator=torch.Generator().manual_seed(start)).exp()
        self._assign(0, self.target[0] * emphasis @ self.source[0].T)
        for index in hidden[1:]:
            self._assign(index, self._incoming_scores(index))

    def settle(self) -> None:
        stale = set(range(len(self.layers)))
        for _ in range(MAX_PASSES):
            for index in range(len(self.layers)):
                if index in stale:
                    stale.remove(index)
                    scores = self._incoming_scores(index) + self._outgoing_scores(index)
                    if self._assign(index, scores):
                        stale |= {index - 1, index + 1}

    def matched_source(self) -> list[Matrix]:
        matrices = [self._incoming(index) for index in range(len(self.source))]
        hidden = zip(matrices, self.layers, strict=False)
        return [*(m[layer.order] * layer.factor[:, None] for m, layer in hidden), matrices[-1]]


def _fit_scales(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]
) -> list[Tensor]:
    """The positive factor for each matched ReLU unit.

    Its incoming and its outgoing weights each suggest one. The side whose direction agrees better
    is trusted more, so that a change to one layer does not rescale the next.
    """
    # Entry 0 is the input and the last the output; both stay at 1, as does each bias column.
    scales = [torch.ones(m.shape[1], dtype=torch.float64) for m in source]
    scales.append(torch.ones(len(source[-1]) + 1, dtype=torch.float64))
    hidden = [index for index, symmetry in enumerate(symmetries) if symmetry == "scale"]
    terms = [(a * a, a * b, b * b) for a, b in zip(target, source, strict=True)] if hidden else []

    def suggestion(aa: Tensor, ab: Tensor, bb: Tensor) -> tuple[Tensor, Tensor]:
        usable = (aa > 0) & (bb > 0)
        trust = 1 / (1 - ab / (aa * bb).sqrt() + 1e-9)
        return torch.where(usable, (aa / bb).log() / 2, 0), torch.where(usable, trust, 1e-9)

    for _ in range(_SCALE_PASSES):
        for index in hidden:
            (aa, ab, bb), before = terms[index], 1 / scales[index]
            log_in, trust_in = suggestion(aa.sum(dim=1), ab @ before, bb @ before**2)
            (aa, ab, bb), after = terms[index + 1], scales[index + 2][:-1]
            log_out, trust_out = suggestion(aa.sum(dim=0), after @ ab, after**2 @ bb)
            # A few numbers agree in direction by chance; a single one always does.
            trust_in = trust_in * (len(before) - 1)
            trust_out = trust_out[:-1] * (len(after) - 1)
            mixed = (trust_in * log_in - trust_out * log_out[:-1]) / (trust_in + trust_out)
            scales[index + 1][:-1] = mixed.exp()
    return [scale[:-1] for scale in scales[1:-1]]


def _similarity(target: list[Matrix], source: list[Matrix], index: int) -> float:
    a, b = (torch.cat([m[index], m[index + 1][:, :-1].T], dim=1) for m in (target, source))
    return float(cosine_similarity(a, b, dim=1).mean())


def find_matchings(
    target: HookedMesaPolicy, source: HookedMesaPolicy, starts: int = STARTS
) -> list[Matching]:
    """Relabellings of `source` toward `target`, best first.

    A near-exact match is the only one. Otherwise several starts are searched, and every distinct
    result that is about as good as the best is kept.
    """
    symmetries = [block.symmetry for block in blocks(target)[:-1]]
    goal, matrices = folded_matrices(target), folded_matrices(source)
    goal_lengths, lengths = (_to_unit_scale(m, symmetries) for m in (goal, matrices))
    if symmetries[-1] == "scale":
        # Unit scaling leaves the network's whole gain in the last layer, where it would dominate.
        gain = goal[-1].norm(dim=1).mean().clamp(min=1e-12)
        goal[-1] /= gain
        matrices[-1] /= gain
    found: list[Matching] = []
    with track("Matching units", starts) as advance:
        for start in range(starts):
            search = _Search(goal, matrices, symmetries)
            search.begin(start)
            search.settle()
            matched = search.matched_source()
            scales = _fit_scales(goal, matched, symmetries)
            layers = [
                Relabelling(layer.order, layer.factor * scale * wanted / own[layer.order])
                for layer, scale, wanted, own in zip(
                    search.layers, scales, goal_lengths, lengths, strict=True
                )
            ]
            matching = Matching(layers, [_similarity(goal, matched, i) for i in range(len(layers))])
            if min(matching.similarity) >= NEAR_EXACT:
                return [matching]
            if all(abs(matching.score - other.score) > 1e-9 for other in found):
                found.append(matching)
            advance(1)
    found.sort(key=lambda matching: -matching.score)
    return [matching for matching in found if matching.score >= found[0].score - RIVAL_MARGIN]
