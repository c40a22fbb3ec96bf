"""Relabelling a policy's hidden units in the ways that leave its function unchanged."""

import copy
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.structure import NORMS, PASS_THROUGH, has_torch_hooks, positions

Symmetry = Literal["sign", "scale", "order"]
_EXTRA_SYMMETRY: dict[type[nn.Module], Symmetry] = {nn.Tanh: "sign", nn.ReLU: "scale"}


@dataclass(frozen=True)
class Relabelling:
    """New unit i is old unit `order[i]`, times `factor[i]`."""

    order: Int[Tensor, " unit"]
    factor: Float[Tensor, " unit"]


@dataclass(frozen=True)
class Block:
    """A Linear layer, and the modules between it and the next."""

    name: str
    linear: nn.Linear
    after: list[nn.Module]

    @property
    def symmetry(self) -> Symmetry:
        """What, besides their order, can change about the units."""
        acting = [module for module in self.after if not isinstance(module, PASS_THROUGH)]
        return _EXTRA_SYMMETRY.get(type(acting[0]), "order") if len(acting) == 1 else "order"


def blocks(policy: HookedMesaPolicy) -> list[Block]:
    found: list[Block] = []
    for name, module in positions(policy.net):
        if isinstance(module, nn.Linear):
            found.append(Block(name, module, []))
        elif module is not None and found:
            found[-1].after.append(module)
    weighted = [m for b in found for m in (b.linear, *b.after) if m.state_dict()]
    for module in weighted:
        if type(module) not in (nn.Linear, nn.PReLU, *NORMS) or has_torch_hooks(module):
            kind = type(module).__name__
            raise InputError(f"Units cannot be matched across a custom or hooked {kind} layer.")
    per_unit = [m for m in weighted if any(t.numel() > 1 for t in m.state_dict().values())]
    if len(set(per_unit)) < len(per_unit):
        raise InputError("Units cannot be matched in a network whose layers share weights.")
    return found


@torch.no_grad()
def apply_relabelling(policy: HookedMesaPolicy, layers: list[Relabelling]) -> HookedMesaPolicy:
    """A copy that acts the same, with one relabelling for each Linear layer but the last."""
    result = copy.deepcopy(policy)
    parts = blocks(result)
    for block, following, layer in zip(parts[:-1], parts[1:], layers, strict=True):
        order, factor = layer.order.to(policy.device), layer.factor.to(policy.device)
        block.linear.weight.copy_(block.linear.weight[order] * factor[:, None])
        if block.linear.bias is not None:
            block.linear.bias.copy_(block.linear.bias[order] * factor)
        for module in block.after:
            for values in module.state_dict().values():
                if values.shape == order.shape:
                    values.copy_(values[order])
        following.linear.weight.copy_(following.linear.weight[:, order] / factor)
    return result


def relabel(policy: HookedMesaPolicy, seed: int = 0) -> HookedMesaPolicy:
    """A copy that acts the same, with its units shuffled, and flipped (tanh) or rescaled (ReLU)."""
    random = torch.Generator().manual_seed(seed)
    layers = []
    for block in blocks(policy)[:-1]:
        width = block.linear.out_features
        draws = 2 * torch.rand(width, generator=random, dtype=torch.float64) - 1
        factors = {"sign": draws.sign(), "scale": 2**draws, "order": torch.ones_like(draws)}
        layers.append(Relabelling(torch.randperm(width, generator=random), factors[block.symmetry]))
    return apply_relabelling(policy, layers)
