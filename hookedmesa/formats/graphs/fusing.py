"""Putting back together the layers that exporters write as several operations."""

import copy
from collections import Counter
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.kernels import compute
from hookedmesa.formats.graphs.nodes import Node, constant, upstream
from hookedmesa.formats.layers import linear
from hookedmesa.policy.layers import ACTIVATIONS

_MAGNITUDES = torch.cat([torch.linspace(0, 8, 201), torch.logspace(1, 8, 50)]).double()
_GRID = torch.cat([-_MAGNITUDES, _MAGNITUDES])
_CURVED = ("add", "sub", "mul", "div", "pow", "erf", "abs", "neg", "where", "gt")
_COMPOSED = (
    *(nn.SiLU(), nn.Mish(), nn.GELU(), nn.GELU("tanh")),
    *(nn.Softsign(), nn.Softplus(), nn.Hardswish(), nn.Tanhshrink()),
)
_CURVES = [(module, module(_GRID)) for module in _COMPOSED]
# The node that a value is a function of, number by number, and that function on the grid.
Curve = tuple[Node, Float[Tensor, " point"]]


def is_activation(layer: nn.Module | None) -> bool:
    return type(layer) in ACTIVATIONS.values()


def scalar(node: Node) -> float | None:
    return float(node.example) if node.is_constant and node.size == 1 else None


def become_layer(node: Node, layer: nn.Module, given: Node, name: str = "") -> None:
    node.op, node.layer, node.inputs, node.settings, node.name = "layer", layer, (given,), (), name


def _curve(node: Node, curves: dict[Node, Curve]) -> Curve | None:
    plain = is_activation(node.layer) and not isinstance(node.layer, nn.PReLU)
    if not (plain or node.op in _CURVED):
        return None
    roots, points = set(), []
    for each in node.inputs:
        if each.is_constant and each.size == 1:
            points.append(each.example.reshape(()))
        elif each.is_constant or each.shape != node.shape:
            return None
        elif each in curves or each.example.is_floating_point():
            root, values = curves.get(each, (each, _GRID))
            roots.add(root)
            points.append(values)
        else:
            return None
    return (roots.pop(), compute(node.op, points, (), node.layer)) if len(roots) == 1 else None


def _fuse_activation(node: Node, curves: dict[Node, Curve]) -> None:
    """Exporters spell one activation in many ways, so it is known by its values."""
    if (curve := _curve(node, curves)) is None:
        return
    curves[node] = root, values = curve
    if node.layer is None and values.is_floating_point():
        for module, expected in _CURVES:
            if torch.allclose(values.double(), expected, rtol=1e-6, atol=1e-7):
                become_layer(node, copy.deepcopy(module), root)
                del curves[node]
                return


def _fuse_bias(node: Node, uses: Counter[Node]) -> None:
    for product, bias in (node.inputs, node.inputs[::-1]):
        layer = product.layer
        if isinstance(layer, nn.Linear) and layer.bias is None and uses[product] == 1:
            per_unit = bias.is_constant and bias.size == bias.shape[-1] == layer.out_features
            if per_unit and product.shape == node.shape:
                spend(products=16 * layer.weight.numel())
                whole = linear(layer.weight, bias.example.flatten())
                name = product.name or bias.name.removesuffix(".bias") * (".bias" in bias.name)
                return become_layer(node, whole, product.inputs[0], name)
    return None


def _is_normal(node: Node) -> bool:
    return node.op == "noise" and node.name == "normal"


def _fuse_sample(node: Node) -> None:
    """mean + std * noise."""
    for mean, term in (node.inputs, node.inputs[::-1]):
        factors = term.inputs if term.op == "mul" else (term, constant(1.0).node)
        for noise, std in (factors, factors[::-1]):
            if _is_normal(noise) and mean.shape == node.shape and not mean.is_constant:
                node.op, node.inputs = "sample", (mean, std)
                return


def _fuse_layer_norm(node: Node) -> None:
    match node.inputs:
        case (
            Node("sub", _, (x, Node("mean", _, (averaged,)))) as centred,
            Node("sqrt", _, (Node("add", _, (Node("mean", _, (squares,)), eps)),)),
        ) if x is averaged and len(x.shape) == 1 and squares.op == "pow":
            floor = scalar(eps)
            if squares.inputs[0] is centred and scalar(squares.inputs[1]) == 2 and floor:
                become_layer(node, nn.LayerNorm(x.size, floor), x)


def fuse(ends: Sequence[Node]) -> None:
    """Changes the nodes in place, and none of their values."""
    nodes, curves = upstream(ends), dict[Node, Curve]()
    uses = Counter([*ends, *(each for node in nodes for each in node.inputs)])
    for node in nodes:
        if node.op == "add":
            _fuse_sample(node)
        if node.op == "add":
            _fuse_bias(node, uses)
        if node.op == "div":
            _fuse_layer_norm(node)
        _fuse_activation(node, curves)
