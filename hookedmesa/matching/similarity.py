"""How alike two layers' activations are."""

from jaxtyping import Float
from torch import Tensor


def linear_cka(first: Float[Tensor, "row a"], second: Float[Tensor, "row b"]) -> float:
    """Linear centred kernel alignment: 1 for equal activations up to rotation and scale.

    Args:
        first: One layer's values, a row for each state.
        second: Another's, on the same states.
    """
    a, b = first - first.mean(dim=0), (second - second.mean(dim=0)).to(first)
    cross, own_a, own_b = ((x.T @ y).double().norm() for x, y in ((a, b), (a, a), (b, b)))
    return float(cross**2 / (own_a * own_b))
