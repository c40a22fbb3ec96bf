"""Relabelling a policy's hidden units in the ways that leave its function unchanged."""

import copy
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import NORMS, PASS_THROUGH, has_torch_hooks, is_mlp, positions

Symmetry = Literal["sign", "scale", "order"]
_EXTRA_SYMMETRY: dict[type[nn.Module], Symmetry] = {nn.Tanh: "sign", nn.ReLU: "scale"}


@dataclass(frozen=True)
class Relabelling:
    """New unit i is old unit `order[i]`, times `factor[i]`."""

    order: Int[Tensor, " unit"]
    factor: Float[Tensor, " unit"]


@dataclass(frozen=True)
class LinearBlock:
    """A Linear layer, and the modules between it and the next."""

    name: str
    linear: nn.Linear
    after: list[nn.Module]
    sites: list[str]

    @property
    def symmetry(self) -> Symmetry:
        """What, besides their order, can change about the units."""
        acting = [module for module in self.after if not isinstance(module, PASS_THROUGH)]
        return _EXTRA_SYMMETRY.get(type(acting[0]), "order") if len(acting) == 1 else "order"


def _follows_order(module: nn.Module, width: int) -> bool:
    """Whether reordering its input, and any weights that it has for each unit, only reorders its
    output. GroupNorm's groups, for one, tie units to their places."""
    if has_torch_hooks(module) or module.state_dict():
        return type(module) in (nn.PReLU, *NORMS) and not has_torch_hooks(module)
    if type(module) in (*PASS_THROUGH, *NORMS):
        return True
    random = torch.Generator().manual_seed(0)
    rows = 3 * torch.randn(4, width, generator=random)
    order = torch.randperm(width, generator=random)
    with torch.no_grad():
        plain, reordered = module(rows.clone()), module(rows[:, order])
    return plain.shape == rows.shape and torch.allclose(plain[:, order], reordered, atol=1e-5)


def _blocks_or_obstacle(policy: HookedMesaPolicy) -> list[LinearBlock] | str:
    flat = policy.knows_sites and isinstance(policy.encoder, ObservationEncoder)
    if not (flat and policy.wiring.is_chain and is_mlp(policy.net)):
        return "it is not a Sequential of Linear layers and activations"
    found: list[LinearBlock] = []
    for name, module in positions(policy.net):
        if isinstance(module, nn.Linear):
            if type(module) is not nn.Linear or has_torch_hooks(module):
                return f"{name} is a custom or hooked Linear layer"
            found.append(LinearBlock(name, module, [], []))
        elif module is not None and found:
            found[-1].after.append(module)
        if found:
            found[-1].sites.append(name)
    for block in found[:-1]:
        for module in block.after:
            if not _follows_order(module, block.linear.out_features):
                return f"its {type(module).__name__} ties units to their places"
    modules = [module for block in found for module in (block.linear, *block.after)]
    per_unit = [t for m in modules for t in (*m.parameters(), *m.buffers()) if t.numel() > 1]
    return "its layers share weights" if len(set(per_unit)) < len(per_unit) else found


def can_relabel(policy: HookedMesaPolicy) -> bool:
    return not isinstance(_blocks_or_obstacle(policy), str)


def blocks(policy: HookedMesaPolicy) -> list[LinearBlock]:
    found = _blocks_or_obstacle(policy)
    if isinstance(found, str):
        raise InputError(f"The units of {policy.info.name} cannot be reordered: {found}.")
    return found


def _follow(
    branch: Branch, block: LinearBlock, layer: Relabelling, like: Float[Tensor, "..."]
) -> None:
    """Give a critic or a deviation that reads relabelled units the old ones back."""
    for site, adapter in zip(branch.reads, branch.adapters, strict=True):
        if site in block.sites:
            assert isinstance(adapter, nn.Sequential)
            width = len(layer.order)
            undo = nn.Linear(width, width, bias=False, device="meta")
            undo.weight = nn.Parameter((torch.eye(width)[:, layer.order] / layer.factor).to(like))
            adapter.insert(0, undo)


@torch.no_grad()
def apply_relabelling(policy: HookedMesaPolicy, layers: list[Relabelling]) -> HookedMesaPolicy:
    """A copy that acts the same, with one relabelling for each Linear layer but the last."""
    result = copy.deepcopy(policy)
    if not layers:
        return result
    parts = blocks(result)
    branches = result.branches()
    trunk = set(result.net.parameters())
    for branch in branches:
        if trunk & set(branch.parameters()):
            branch.net = copy.deepcopy(branch.net)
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
        for branch in branches:
            _follow(branch, block, layer, block.linear.weight)
    return result


def relabel(policy: HookedMesaPolicy, seed: int = 0) -> HookedMesaPolicy:
    """A copy that acts the same, with its units shuffled, and flipped (tanh) or rescaled (ReLU).

    Args:
        policy: An MLP.
        seed: For the shuffle.
    """
    random = torch.Generator().manual_seed(seed)
    layers = []
    for block in blocks(policy)[:-1]:
        width = block.linear.out_features
        draws = 2 * torch.rand(width, generator=random, dtype=torch.float64) - 1
        factors = {"sign": draws.sign(), "scale": 2**draws, "order": torch.ones_like(draws)}
        layers.append(Relabelling(torch.randperm(width, generator=random), factors[block.symmetry]))
    return apply_relabelling(policy, layers)
