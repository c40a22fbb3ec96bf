"""The search for the order, signs and scales that line up two networks' units."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise, product

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hookedmesa.matching.symmetry import Relabelling, Symmetry

PASSES = 40
SETTLED = 1e-3
# Float32 rounding, with room for a normaliser that has been folded in.
EXACT_WITHIN = 1e-5

# A Linear layer's weights, with its bias as one more column.
Matrix = Float[Tensor, "_out _in_and_bias"]
Rows = Float[Tensor, "unit weight"]
Scores = Float[Tensor, "unit unit"]
Scales = list[Float[Tensor, " unit"]]


def best_relabelling(scores: Scores, symmetry: Symmetry) -> Relabelling:
    """The order, and the signs if units may flip, with the largest total score."""
    signed = symmetry == "sign"
    order = best_assignment(scores.abs() if signed else scores)
    flipped = (scores[torch.arange(len(order)), order] < 0) & signed
    return Relabelling(order, 1 - 2 * flipped.double())


def _whitened(target: Rows, source: Rows, residual: Rows) -> tuple[Rows, Rows]:
    """Both sides' weights, in units of how much they disagree."""
    units, size = residual.shape
    variance = residual.square().mean() + 1e-14
    # Too few units to estimate a covariance.
    if 4 * size > units:
        return target * variance.rsqrt(), source * variance.rsqrt()
    values, vectors = torch.linalg.eigh(residual.T @ residual / units)
    factor = vectors * (values + 1e-3 * variance).rsqrt()
    return target @ factor, source @ factor


def _scores(*sides: tuple[Rows, Rows]) -> Scores:
    """How well each unit of the target agrees with each of the source."""
    scores = sides[0][0] @ sides[0][1].T
    for target, source in sides[1:]:
        scores.addmm_(target, source.T)
    return scores


class UnitSearch:
    """Coordinate ascent: one linear assignment for each layer, given its neighbours'."""

    def __init__(self, target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]):
        self.target, self.source, self.symmetries = target, source, symmetries
        self.layers = [
            Relabelling(torch.arange(len(matrix)), matrix.new_ones(len(matrix)))
            for matrix in source[:-1]
        ]

    def _incoming(self, index: int) -> tuple[Rows, Rows]:
        """The weights into each unit of the target, and of the source."""
        matrix = self.source[index]
        if index > 0:
            before = self.layers[index - 1]
            bias_column = before.order.new_tensor([len(before.order)])
            matrix = matrix.index_select(1, torch.cat([before.order, bias_column]))
            matrix[:, :-1] *= before.factor
        return self.target[index], matrix

    def _outgoing(self, index: int) -> tuple[Rows, Rows]:
        matrix = self.source[index + 1][:, :-1]
        if index + 1 < len(self.layers):
            matrix = self._relabelled(index + 1, matrix)
        return self.target[index + 1][:, :-1].T, matrix.T

    def _relabelled(self, index: int, rows: Rows) -> Rows:
        return rows[self.layers[index].order].mul_(self.layers[index].factor[:, None])

    def _scores_now(self, index: int, kept: dict[int, tuple[Scores, list[Relabelling]]]) -> Scores:
        """Only the neighbours' units that have moved since they were `kept` are multiplied."""
        if index not in kept:
            scores = _scores(self._incoming(index), self._outgoing(index))
        else:
            scores, then = kept[index]
            for other in sorted({index - 1, index + 1} & set(range(len(then)))):
                # With a row for each of the neighbour's units.
                target, source = (
                    side[index].T if other < index else side[other][:, :-1]
                    for side in (self.target, self.source)
                )
                old, new = then[other], self.layers[other]
                moved = ((old.order != new.order) | (old.factor != new.factor)).nonzero()[:, 0]
                was, now = (source[e.order[moved]].mul_(e.factor[moved, None]) for e in (old, new))
                scores.addmm_(target[moved].T, now.sub_(was))
        kept[index] = scores, list(self.layers)
        return scores

    def _assign(self, index: int, scores: Scores) -> bool:
        """Set a layer's best assignment, and say whether it is noticeably better than the last."""
        units = torch.arange(len(scores))
        old, new = self.layers[index], best_relabelling(scores, self.symmetries[index])
        self.layers[index] = new
        before, after = (scores[units, layer.order] @ layer.factor for layer in (old, new))
        return bool(after - before > SETTLED * after.abs())

    def begin(self, start: int) -> None:
        """Start 0 goes forward and start 1 backward. Later ones weight the inputs at random."""
        hidden = range(len(self.layers))
        if start == 1:
            for index in reversed(hidden):
                self._assign(index, _scores(self._outgoing(index)))
            return
        emphasis = torch.ones(self.source[0].shape[1], dtype=torch.float64)
        if start:
            emphasis = emphasis.normal_(generator=torch.Generator().manual_seed(start)).exp()
        self._assign(0, _scores((self.target[0] * emphasis, self.source[0])))
        for index in hidden[1:]:
            self._assign(index, _scores(self._incoming(index)))

    def _reliable_scores(self, index: int) -> Scores:
        sides = self._incoming(index), self._outgoing(index)
        return _scores(*(_whitened(a, b, a - self._relabelled(index, b)) for a, b in sides))

    def settle(
        self,
        by_reliability: bool = False,
        passes: int = PASSES,
        is_needless: Callable[[], bool] = lambda: False,
    ) -> None:
        """With `by_reliability`, weights that disagree a lot count for less."""
        stale = set(range(len(self.layers)))
        scores = self._reliable_scores if by_reliability else partial(self._scores_now, kept={})
        for _, index in product(range(passes), range(len(self.layers))):
            if index in stale and not is_needless():
                stale.remove(index)
                if self._assign(index, scores(index)):
                    stale |= {index - 1, index + 1, *([index] if by_reliability else [])}

    def matched_source(self) -> list[Matrix]:
        hidden = (self._relabelled(i, self._incoming(i)[1]) for i in range(len(self.layers)))
        return [*hidden, self._incoming(len(self.layers))[1]]

    def similarity(self) -> list[float]:
        """Each layer's mean cosine between matched units' weights, in and out."""

        def by_unit(first: list[Matrix], second: list[Matrix]) -> Scales:
            products = map(torch.mul, first, second)
            return [into.sum(dim=1) + out[:, :-1].sum(dim=0) for into, out in pairwise(products)]

        target, source = self.target, self.matched_source()
        parts = by_unit(target, source), by_unit(target, target), by_unit(source, source)
        return [
            float((ab / (aa.sqrt().clamp(min=1e-8) * bb.sqrt().clamp(min=1e-8))).mean())
            for ab, aa, bb in zip(*parts, strict=True)
        ]


def _column_prices(gain: Float[Tensor, "unit unit"]) -> Float[Tensor, " unit"]:
    """Roughly the dual solution, from a few Sinkhorn steps at falling temperatures."""
    prices = gain.new_zeros(len(gain))
    spread = (gain - gain.mean(dim=0)).sub_(gain.mean(dim=1, keepdim=True)).norm() / len(gain)
    for temperature in (spread + 1e-12) * gain.new_tensor([0.3, 0.08, 0.02]):
        net = gain - prices
        kernel = net.sub_(net.amax(dim=1, keepdim=True)).div_(temperature).clamp_(min=-50).exp_()
        weights = torch.ones_like(prices)
        for _ in range(15):
            weights = 1 / ((1 / (kernel @ weights)) @ kernel)
        prices -= temperature * weights.log()
    return prices.nan_to_num(0, 0, 0)


def best_assignment(gain: Float[Tensor, "unit unit"]) -> Int[Tensor, " unit"]:
    """For each row its own column, with the largest total gain."""
    from scipy.optimize import linear_sum_assignment

    # A price on each column leaves the optimum as it is, and makes the search ten times shorter.
    costs = (_column_prices(gain.float()).double() - gain).numpy()
    return torch.from_numpy(linear_sum_assignment(costs)[1])


def _exact_layers(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]
) -> list[Relabelling]:
    """Relabellings from the first layer on, for as long as they make the weights equal."""
    layers: list[Relabelling] = []
    for wanted, given, symmetry in zip(target, source, symmetries, strict=False):
        if layers:
            given, before = given.clone(), layers[-1]
            given[:, : len(before.order)] = given[:, before.order] / before.factor
        lengths = [
            m.norm(dim=1) if symmetry == "scale" else m.new_ones(len(m)) for m in (wanted, given)
        ]
        wanted_length, length = (values.masked_fill(values == 0, 1) for values in lengths)
        scores = (wanted / wanted_length[:, None]) @ (given / length[:, None]).T
        found = best_relabelling(scores, symmetry)
        order, factor = found.order, found.factor * wanted_length / length[found.order]
        if (wanted - given[order] * factor[:, None]).norm() > EXACT_WITHIN * wanted.norm():
            break
        layers.append(Relabelling(order, factor))
    return layers


def one_layer_apart(
    target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]
) -> list[Relabelling] | None:
    """Match from the input and from the output. None unless the two exact parts meet."""
    from_input = _exact_layers(target, source, symmetries)
    remaining = symmetries[len(from_input) :][::-1]
    wanted, given = ([matrix[:, :-1].T for matrix in reversed(side)] for side in (target, source))
    from_output = _exact_layers(wanted, given, remaining)
    if len(from_output) < len(remaining):
        return None
    return from_input + [Relabelling(layer.order, 1 / layer.factor) for layer in from_output[::-1]]


def _suggestion(
    products: tuple[Float[Tensor, " unit"], ...], size: int, lean: int
) -> tuple[Float[Tensor, " unit"], Float[Tensor, " unit"]]:
    """The log of the factor that brings b to a, and its weight, from a·a, a·b and b·b."""
    aa, ab, bb = products
    usable = (aa > 0) & (bb > 0)
    cosine = torch.where(usable, ab / (aa * bb).sqrt(), 0)
    # A change makes weights longer, by 1 / cosine if it is independent of them.
    log_factor = (aa / bb).log() / 2 + lean * cosine.clamp(min=0.3).log()
    # A few numbers can agree in direction by chance, so the layer's typical miss counts too.
    trust = (size - 1) / (2 - cosine - cosine.median() + 1e-9) ** 2
    return torch.where(usable, log_factor, 0), torch.where(usable, trust, 0) + 1e-9


def _fit(
    target: list[Matrix], source: list[Matrix], hidden: list[int], lean: int
) -> tuple[float, Scales]:
    """The factors, after how much the incoming and outgoing weights disagree on them."""
    # Entry 0 is the input and the last the output; both stay at 1, as does each bias column.
    scales = [torch.ones(m.shape[1], dtype=torch.float64) for m in source]
    scales.append(torch.ones(len(source[-1]) + 1, dtype=torch.float64))
    terms = [(a * a, a * b, b * b) for a, b in zip(target, source, strict=True)]
    misfit = {}
    for _ in range(PASSES):
        # Correlated inputs leave some directions of the first layer free to drift.
        a, b = _whitened(target[0], source[0], target[0] - source[0] * scales[1][:-1, None])
        terms[0] = (a * a, a * b, b * b)
        for index in hidden:
            (aa, ab, bb), before = terms[index], 1 / scales[index]
            log_in, trust_in = _suggestion(
                (aa.sum(dim=1), ab @ before, bb @ before**2), len(before), lean
            )
            (aa, ab, bb), after = [t[:, :-1] for t in terms[index + 1]], scales[index + 2][:-1]
            log_out, trust_out = _suggestion(
                (aa.sum(dim=0), after @ ab, after**2 @ bb), len(after), lean
            )
            mixed = (trust_in * log_in - trust_out * log_out) / (trust_in + trust_out)
            scales[index + 1][:-1] = mixed.exp()
            misfit[index] = float((log_in + log_out).median().abs())
    return sum(misfit.values()), [scale[:-1] for scale in scales[1:-1]]


def fit_scales(target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]) -> Scales:
    """The factor for each matched unit.

    Its incoming and its outgoing weights each suggest one. The side whose direction agrees better
    is trusted more, so that a change to one layer does not rescale the next. The changes may all
    be in the source, in the target, or in both; the reading that is most consistent is taken.
    """
    hidden = [index for index, symmetry in enumerate(symmetries) if symmetry == "scale"]
    if not hidden:
        return [matrix.new_ones(len(matrix)) for matrix in source[:-1]]
    fits = [_fit(target, source, hidden, lean) for lean in (0, -1, 1)]
    return min(fits, key=lambda fit: fit[0])[1]
