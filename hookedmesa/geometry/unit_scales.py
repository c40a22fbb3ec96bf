"""The positive factors that ReLU units can trade between their incoming and outgoing weights."""

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.geometry.symmetry import Symmetry
from hookedmesa.geometry.unit_search import Matrix, whitened, whitening

PASSES = 60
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
    aa: Float[Tensor, " unit"], ab: Float[Tensor, " unit"], bb: Float[Tensor, " unit"], size: int
) -> tuple[Float[Tensor, " unit"], Float[Tensor, " unit"]]:
    """The log of the factor that makes two vectors of `size` equally long, and its weight."""
    usable = (aa > 0) & (bb > 0)
    miss = torch.where(usable, 1 - ab / (aa * bb).sqrt(), 1)
    # A few numbers can agree in direction by chance, so the layer's typical miss counts too.
    trust = (size - 1) / (miss + miss.median() + 1e-9) ** 2
    return torch.where(usable, (aa / bb).log() / 2, 0), torch.where(usable, trust, 0) + 1e-9


def fit_scales(target: list[Matrix], source: list[Matrix], symmetries: list[Symmetry]) -> Scales:
    """The factor for each matched unit.

    Its incoming and its outgoing weights each suggest one. The side whose direction agrees better
    is trusted more, so that a change to one layer does not rescale the next.
    """
    # Entry 0 is the input and the last the output; both stay at 1, as does each bias column.
    scales = [torch.ones(m.shape[1], dtype=torch.float64) for m in source]
    scales.append(torch.ones(len(source[-1]) + 1, dtype=torch.float64))
    hidden = [index for index, symmetry in enumerate(symmetries) if symmetry == "scale"]
    terms = [(a * a, a * b, b * b) for a, b in zip(target, source, strict=True)] if hidden else []
    for _ in range(PASSES if hidden else 0):
        # Correlated inputs leave some directions of the first layer free to drift.
        factor = whitening(target[0] - source[0] * scales[1][:-1, None])
        a, b = whitened(target[0], factor), whitened(source[0], factor)
        terms[0] = (a * a, a * b, b * b)
        for index in hidden:
            (aa, ab, bb), before = terms[index], 1 / scales[index]
            log_in, trust_in = _suggestion(aa.sum(dim=1), ab @ before, bb @ before**2, len(before))
            (aa, ab, bb), after = [t[:, :-1] for t in terms[index + 1]], scales[index + 2][:-1]
            log_out, trust_out = _suggestion(aa.sum(dim=0), after @ ab, after**2 @ bb, len(after))
            mixed = (trust_in * log_in - trust_out * log_out) / (trust_in + trust_out)
            scales[index + 1][:-1] = mixed.exp()
    return [scale[:-1] for scale in scales[1:-1]]
