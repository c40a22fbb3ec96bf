"""Recognising what exporters spell out: layers, a plain MLP, the action head, the normaliser."""

import copy
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.graphs import ops
from hookedmesa.formats.graphs.budget import LOOKUP_COST, spend
from hookedmesa.formats.graphs.nodes import Node, Value, compute, constant, upstream
from hookedmesa.formats.graphs.ops import add, cast, mul
from hookedmesa.formats.layers import layer_norm, linear
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.encoder import SMALLEST_DEVIATION
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.layers import ACTIVATIONS

_MAGNITUDES = torch.cat([torch.linspace(0, 8, 201), torch.logspace(1, 8, 50)]).double()
_GRID = torch.cat([-_MAGNITUDES, _MAGNITUDES])
_CURVED = ("add", "sub", "mul", "div", "pow", "erf", "abs", "neg", "where", "gt")
_COMPOSED = (
    *(nn.SiLU(), nn.Mish(), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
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
                path = bias.name.removesuffix(".bias") if ".bias" in bias.name else ""
                return become_layer(node, whole, product.inputs[0], product.name or path)
    return None


def _fuse_sample(node: Node) -> None:
    """mean + std * noise."""
    for mean, term in (node.inputs, node.inputs[::-1]):
        factors = term.inputs if term.op == "mul" else (term, constant(1.0).node)
        for noise, std in (factors, factors[::-1]):
            is_normal = noise.op == "noise" and noise.name == "normal"
            if is_normal and mean.shape == node.shape and not mean.is_constant:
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


def clamp_as_activation(clamp: Node, given: Sequence[Node]) -> None:
    """A clamp of a layer's units is one, unlike the floor under a length that is divided by."""
    x, (low, high) = clamp.inputs[0], map(scalar, clamp.inputs[1:])
    is_units = x.layer or x in given or affine_of(x)
    if is_units and low is not None and high is not None and low < high:
        become_layer(clamp, nn.Hardtanh(low, high), x)


def _followed_by(layer: nn.Module, step: Affine) -> nn.Module:
    assert isinstance(layer, nn.Linear | nn.LayerNorm)
    bias = step.shift if layer.bias is None else layer.bias * step.scale + step.shift
    if isinstance(layer, nn.LayerNorm):
        return layer_norm({"weight": layer.weight * step.scale, "bias": bias}, layer.eps)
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
        if node.op == "where" and steps and node.inputs[2] is computed_input(node):
            # Ablated units. An ablated input is not folded, since it may be infinite.
            taken, values = (spread(each, node) for each in node.inputs[:2])
            step = Affine(1 - taken, taken * values) if values.isfinite().all() else None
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


@dataclass(frozen=True)
class Ending:
    """The vector that the head reads, and the head if the graph has one."""

    output: Node
    head: ActionHead | None = None
    # Whether the graph takes a softmax of `output`.
    logits: bool = False
    # That of the noise which the graph adds to `output`.
    log_std: Float[Tensor, " action"] | None = None
    # Whether the graph stops at the softmax, and does not itself choose an action.
    assumed: bool = False


def flat(node: Node) -> Value:
    return Value(node, (node.size,))


def as_vector(node: Node) -> Node:
    return cast(flat(node), torch.float32).laid_out((node.size,))


def _bare(node: Node) -> Node:
    """Without reshapes, and without casts of whole numbers."""
    while node.op in ("reshape", "float", "long"):
        given = node.inputs[0]
        if node.op != "reshape" and given.example.is_floating_point() and given.op != "round":
            break
        node = given
    return node


def _under_softmax(end: Node) -> tuple[Node, bool]:
    """The logits, if `end` is their softmax or is in the same order as it, and otherwise `end`.
    Also whether they give its odds, which they do not if probabilities are used as logits."""
    node, found, is_logits, is_doubled = end, end, False, False
    while len((node := _bare(node)).shape) == 1 and node.inputs:
        first, last = node.inputs[0], _bare(node.inputs[-1])
        total = last.inputs[:1] == (first,) and last.op
        is_floor = node.op == "add" and 0 < (scalar(last) or 0) < 1e-4
        if node.op in ("softmax", "log_softmax") or (node.op == "sub" and total == "logsumexp"):
            is_doubled |= is_logits and node.op == "softmax"
            found, is_logits = first, True
        elif node.op == "log":
            is_logits = False
        elif not (is_floor or (node.op == "div" and total == "sum")):
            break
        node = first
    return found, found is not end and not is_doubled


def _joined(groups: Sequence[Node]) -> Node:
    whole, start = groups[0].inputs[0] if groups[0].op == "narrow" else None, 0
    for group in groups:
        if group.op != "narrow" or group.inputs != (whole,) or group.settings[1] != start:
            whole = None
        start += group.size
    if whole is not None and whole.shape == (start,):
        return whole
    return ops.cat([flat(group) for group in groups]).node


def _discrete(node: Node) -> Ending | None:
    choices = [_bare(each) for each in node.inputs] if node.op == "cat" else [node]
    if all(each.op in ("argmax", "draw") and each.size == 1 for each in choices):
        groups, logits = zip(*(_under_softmax(each.inputs[0]) for each in choices), strict=True)
        sizes = [group.size for group in groups] if len(groups) > 1 else None
        return Ending(_joined(groups), ActionHead("argmax", sizes=sizes), all(logits))
    if node.op == "argmax" and node.settings[0] == len(node.inputs[0].shape):
        sizes = [node.inputs[0].shape[-1]] * node.size
        return Ending(node.inputs[0], ActionHead("argmax", sizes=sizes))
    under, gives_odds = _under_softmax(node)
    if under is not node:
        return Ending(under, ActionHead("argmax"), gives_odds, assumed=True)
    threshold = 0.5 if node.op == "round" else scalar(node.inputs[1]) if node.op == "gt" else None
    if threshold == 0.5 and isinstance(node.inputs[0].layer, nn.Sigmoid):
        return Ending(node.inputs[0].inputs[0], ActionHead("binary"), logits=True)
    return Ending(node.inputs[0], ActionHead("binary")) if threshold == 0 else None


def _clip_of(node: Node) -> tuple[Tensor, Tensor] | None:
    if node.op != "clamp" or computed_input(node) is not node.inputs[0]:
        return None
    low, high = node.inputs[1:]
    bounds = spread(low, node), spread(high, node)
    return bounds if node.inputs[0].size == node.size and (bounds[0] <= bounds[1]).all() else None


def _listed(bound: Float[Tensor, " action"]) -> list[float]:
    values: list[float] = bound.tolist()
    return values[:1] if len(set(values)) == 1 else values


def _mean(node: Node, head: ActionHead | None) -> Ending:
    if _bare(node).op != "sample":
        return Ending(node, head)
    mean, std = (node := _bare(node)).inputs
    return Ending(mean, head, log_std=spread(std, node).log() if std.is_constant else None)


def _continuous(action: Node) -> Ending:
    node, after = action, Affine.none(action.size)
    while (step := affine_of(node)) is not None and (step.scale > 0).all():
        node, after = computed_input(node) or node, step.then(after)
    scale, shift = after
    scales = bool((scale != 1).any() or shift.any())
    if isinstance(node.layer, nn.Tanh):
        bounds = (_listed(shift - scale), _listed(shift + scale)) if scales else (None, None)
        return _mean(node.inputs[0], ActionHead("tanh", *bounds))
    if (clip := _clip_of(node)) is None:
        return _mean(action, None)
    low, high = (_listed(bound * scale + shift) for bound in clip)
    ending = _mean(node.inputs[0], ActionHead("clip", low, high))
    if not scales:
        return ending
    # Scaling before a wider clip gives the same action.
    scaled = add(mul(flat(ending.output), scale), shift)
    log_std = None if ending.log_std is None else ending.log_std + scale.log()
    return replace(ending, output=scaled.node, log_std=log_std)


def ending_of(action: Node) -> Ending:
    ending = _discrete(_bare(action)) or _continuous(action)
    return replace(ending, output=as_vector(ending.output))


def take_normalizer(given: Node, users: Mapping[Node, set[Node | None]]) -> tuple[Node, Normalizer]:
    """The node at which an input is normalised, and how. `None` among the users is an output."""
    end, node, whole, clip = given, given, Affine.none(given.size), None
    while len(users[node]) == 1 and (user := next(iter(users[node]))) is not None:
        step, bounds = affine_of(user), _clip_of(user)
        moves = bool((whole.scale != 1).any() or whole.shift.any())
        if step and (clip is None or user.op == "reshape"):
            scale = whole.scale * step.scale
            if not ((scale > 0) & (scale <= 1 / SMALLEST_DEVIATION)).all():
                break
            whole = whole.then(step)
        elif bounds and moves and clip is None and _listed(-bounds[0]) == _listed(bounds[1]):
            if len(_listed(bounds[1])) > 1 or not 0 < bounds[1][0] < math.inf:
                break
            clip = float(bounds[1][0])
        else:
            break
        node = user
        end = user if user.op != "reshape" or len(user.shape) == 1 else end
    if (whole.scale == 1).all() and not whole.shift.any():
        return end, Normalizer()
    note = "Observations are normalised with the statistics in the graph."
    mean, std = (-whole.shift / whole.scale).numpy(), (1 / whole.scale).numpy()
    return end, Normalizer((note,), mean, std, clip)
