"""The search for the order and signs that line up two networks' units."""

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.matching.assignment import best_assignment
from hookedmesa.matching.symmetry import Relabelling, Symmetry

MAX_PASSES = 40
SETTLED = 1e-3

# A Linear layer's weights, with its bias as one more column.
Matrix = Float[Tensor, "_out _in_and_bias"]
Rows = Float[Tensor, "unit weight"]


def best_relabelling(scores: Float[Tensor, "unit unit"], symmetry: Symmetry) -> Relabelling:
    """The order, and the signs if units may flip, with the largest total score."""
    signed = symmetry == "sign"
    order = best_assignment(scores.abs() if signed else scores)
    flipped = (scores[torch.arange(len(order)), order] < 0) & signed
    return Relabelling(order, 1 - 2 * flipped.double())


def whitening(residual: Rows) -> Float[Tensor, "..."]:
    """What to multiply weights by so that they count in units of how much they disagree.

    That is a matrix where there are enough units to estimate one, and otherwise a number.
    """
    units, size = residual.shape
    variance = residual.square().mean() + 1e-14
    if 4 * size > units:
        return variance.rsqrt()
    values, vectors = torch.linalg.eigh(residual.T @ residual / units)
    return torch.as_tensor(vectors * (values + 1e-3 * variance).rsqrt())


def whitened(rows: Rows, factor: Float[Tensor, "..."]) -> Rows:
    return rows @ factor if factor.ndim else rows * factor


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

    def _assign(self, index: int, *sides: tuple[Rows, Rows]) -> bool:
        """Set a layer's best assignment, and say whether it is noticeably better than the last."""
        units = torch.arange(len(self.source[index]))
        scores = torch.zeros(len(units), len(units), dtype=torch.float64)
        for target, source in sides:
            scores.addmm_(target, source.T)
        old, new = self.layers[index], best_relabelling(scores, self.symmetries[index])
        self.layers[index] = new
        before, after = (scores[units, layer.order] @ layer.factor for layer in (old, new))
        return bool(after - before > SETTLED * after.abs())

    def begin(self, start: int) -> None:
        """Start 0 goes forward and start 1 backward. Later ones weight the inputs at random."""
        hidden = range(len(self.layers))
        if start == 1:
            for index in reversed(hidden):
                self._assign(index, self._outgoing(index))
            return
        emphasis = torch.ones(self.source[0].shape[1], dtype=torch.float64)
        if start:
            emphasis = emphasis.normal_(generator=torch.Generator().manual_seed(start)).exp()
        self._assign(0, (self.target[0] * emphasis, self.source[0]))
        for index in hidden[1:]:
            self._assign(index, self._incoming(index))

    def _by_reliability(self, index: int, side: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        factor = whitening(side[0] - self._relabelled(index, side[1]))
        return whitened(side[0], factor), whitened(side[1], factor)

    def settle(self, by_reliability: bool = False, passes: int = MAX_PASSES) -> None:
        """With `by_reliability`, weights that disagree a lot count for less."""
        stale = set(range(len(self.layers)))
        for _ in range(passes):
            for index in range(len(self.layers)):
                if index in stale:
                    stale.remove(index)
                    sides = [self._incoming(index), self._outgoing(index)]
                    if by_reliability:
                        sides = [self._by_reliability(index, side) for side in sides]
                    if self._assign(index, *sides):
                        stale |= {index - 1, index + 1, *[index] * by_reliability}

    def matched_source(self) -> list[Matrix]:
        hidden = (self._relabelled(i, self._incoming(i)[1]) for i in range(len(self.layers)))
        return [*hidden, self._incoming(len(self.layers))[1]]
