"""A graph that is a plain MLP, as the nn.Sequential whose units can be matched."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.graphs.budget import LOOKUP_COST, spend
from hookedmesa.formats.graphs.fusing import is_activation
from hookedmesa.formats.graphs.nodes import Node
from hookedmesa.formats.layers import layer_norm, linear

MAX_MODULES = 1000


class Affine(NamedTuple):
    """x * scale + shift, on the flattened numbers."""

    scale: Float[Tensor, " unit"]
    shift: Float[Tensor, " unit"]

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.scale * other.scale, self.shift * other.scale + other.shift)

    @staticmethod
    def none(size: int) -> "Affine":
        return Affine(torch.ones(size).double(), torch.zeros(size).double())


def computed_input(node: Node) -> Node | None:
    """The one input that is no constant, if there is just one."""
    computed = [each for each in node.inputs if not each.is_constant]
    return computed[0] if len(computed) == 1 else None


def spread(fixed: Node, node: Node) -> Float[Tensor, " unit"]:
    """A constant operand of `node`, for each of that node's numbers."""
    return fixed.example.double().expand_as(node.example).flatten()


def affine_of(node: Node) -> Affine | None:
    """What `node` does to its input, if it only scales, shifts or reshapes it."""
    given = computed_input(node)
    if given is None or given.size != node.size or not given.example.is_floating_point():
        return None
    if node.op not in ("reshape", "neg", "add", "sub", "mul", "div"):
        return None
    spend(steps=0, products=16 * (LOOKUP_COST + node.size))
    one, zero = Affine.none(node.size)
    if node.op in ("reshape", "neg"):
        return Affine(one if node.op == "reshape" else -one, zero)
    first = node.inputs[0] is given
    other = spread(node.inputs[first], node)
    forms = {
        "add": Affine(one, other),
        "sub": Affine(one, -other) if first else Affine(-one, other),
        "mul": Affine(other, zero),
        "div": Affine(1 / other, zero) if first else None,
    }
    found = forms[node.op]
    return found if found and torch.stack(found).isfinite().all() else None


def _followed_by(layer: nn.Module, step: Affine) -> nn.Module:
    assert isinstance(layer, nn.Linear | nn.LayerNorm)
    bias = step.shift if layer.bias is None else layer.bias * step.scale + step.shift
    if isinstance(layer, nn.LayerNorm):
        return layer_norm(len(bias), layer.weight * step.scale, bias, layer.eps)
    return linear(layer.weight * step.scale[:, None], bias)


def _preceded_by(layer: nn.Linear, step: Affine) -> nn.Linear:
    bias = layer.weight.double() @ step.shift
    return linear(layer.weight * step.scale, bias if layer.bias is None else bias + layer.bias)


def as_chain(start: Node, nodes: Sequence[Node]) -> tuple[nn.Sequential, dict[Node, str]] | None:
    """The modules, and the site of each node that has one. None if it is no plain MLP.

    Scales and shifts between layers are folded into a Linear layer next to them.
    """
    steps: list[tuple[nn.Module, Node]] = []
    previous, waiting = start, None
    computed = [node for node in nodes if not node.is_constant]
    if len(start.shape) != 1 or len(computed) > MAX_MODULES:
        return None
    for node in computed:
        if computed_input(node) is not previous or len(node.shape) != 1:
            return None
        last, step, previous = steps[-1][0] if steps else None, affine_of(node), node
        if step and isinstance(last, nn.Linear | nn.LayerNorm):
            steps[-1] = (_followed_by(last, step), node)
        elif step:
            waiting = step if waiting is None else waiting.then(step)
        elif node.op == "narrow" and isinstance(last, nn.Linear):
            # Such as the mean, beside a log deviation.
            rows = slice(node.settings[1], node.settings[1] + node.settings[2])
            bias = None if last.bias is None else last.bias[rows]
            steps[-1] = (linear(last.weight[rows], bias), node)
        elif isinstance(node.layer, nn.Linear):
            layer = node.layer if waiting is None else _preceded_by(node.layer, waiting)
            steps.append((copy.deepcopy(layer), node))
            waiting = None
        elif not waiting and (is_activation(node.layer) or isinstance(node.layer, nn.LayerNorm)):
            steps.append((copy.deepcopy(node.layer), node))  # type: ignore[arg-type]
        else:
            return None
    if waiting or not any(isinstance(module, nn.Linear) for module, _ in steps):
        return None
    sites = {node: f"net.{index}" for index, (_, node) in enumerate(steps)}
    return nn.Sequential(*(module for module, _ in steps)), sites
