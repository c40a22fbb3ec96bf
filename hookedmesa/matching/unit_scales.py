"""The positive factors that ReLU units can trade between their incoming and outgoing weights."""

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.matching.symmetry import Symmetry
from hookedmesa.matching.unit_search import Matrix, whitened, whitening

PASSES = 40
Scales = list[Float[Tensor, " unit"]]


def to_unit_scale(matrices: list[Matrix], symmetries: list[Symmetry]) -> Scales:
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
        factor = whitening(target[0] - source[0] * scales[1][:-1, None])
        a, b = whitened(target[0], factor), whitened(source[0], factor)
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
    return min((_fit(target, source, hidden, lean) for lean in (0, -1, 1)), key=lambda fit: fit[0])[
        1
    ]
