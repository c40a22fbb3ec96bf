"""How alike two networks are, and whether their units line up as those of one run do."""

from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.variants import weighted_layers

# The cosine of unrelated weights is near 0, and that of a fine-tuned copy near 1.
RELATED_ABOVE = 0.5


class UnmatchableError(InputError):
    """One policy's activations mean nothing in the other."""


def _layout(policy: HookedMesaPolicy) -> str:
    sites = [site for site in policy.wiring.sites.values() if not site.module.endswith("put")]
    layers = [f"{site.module}({'×'.join(map(str, site.shape))})" for site in sites]
    inputs = sum(policy.site(name).size for name in policy.input_sites(NORMALIZED))
    choice = f"discrete {policy.head}" if policy.head.discrete else "continuous"
    return f"{inputs} inputs, {' '.join(layers)}, {choice} actions"


def require_same_layout(
    first: HookedMesaPolicy, second: HookedMesaPolicy, names: tuple[str, str]
) -> None:
    layouts = _layout(first), _layout(second)
    if layouts[0] != layouts[1] or list(first.wiring.sites) != list(second.wiring.sites):
        raise UnmatchableError(
            f"The two policies have different shapes. {names[0]}: {layouts[0]}. "
            f"{names[1]}: {layouts[1]}."
        )


@torch.no_grad()
def _cosine(first: nn.Module, second: nn.Module) -> float:
    sides = ([w.double() for w in layer.parameters() if w.ndim > 1] for layer in (first, second))
    # Each tensor is centred alone, or weight_norm's positive gains would make any two alike.
    a, b = (torch.cat([(w - w.mean()).flatten() for w in weights]) for weights in sides)
    if a.equal(b):
        return 1.0
    return float(a @ b / ((a @ a) * (b @ b)).sqrt().clamp(min=1e-16))


def shared_lineage(first: HookedMesaPolicy, second: HookedMesaPolicy) -> dict[str, float]:
    """The cosine between the two policies' weights, for each weighted layer.

    One layer may have changed beyond recognition, since its neighbours still pin its units.
    If two in a row have, the units between them cannot be matched, and that is refused.
    """
    theirs = weighted_layers(second)
    cosines = {site: _cosine(own, theirs[site]) for site, own in weighted_layers(first).items()}
    for before, after in pairwise(cosines):
        if max(cosines[before], cosines[after]) < RELATED_ABOVE:
            raise UnmatchableError(
                f"The units of {first.info.name} and {second.info.name} cannot be matched. Their "
                f"weights at {before} and {after} are unrelated (cosines {cosines[before]:.2f} and "
                f"{cosines[after]:.2f}), so they are not of one lineage, and only the units of a "
                "plain MLP can be reordered to fit."
            )
    return cosines


def linear_cka(first: Float[Tensor, "row a"], second: Float[Tensor, "row b"]) -> float:
    """Linear centred kernel alignment: 1 for equal activations up to rotation and scale.

    Args:
        first: One layer's values, a row for each state.
        second: Another's, on the same states.
    """
    a, b = first - first.mean(dim=0), (second - second.mean(dim=0)).to(first)
    cross, own_a, own_b = ((x.T @ y).double().norm() for x, y in ((a, b), (a, a), (b, b)))
    return float(cross**2 / (own_a * own_b))
