"""The two ends of a graph: its normaliser, and its action head."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.graphs import layout
from hookedmesa.formats.graphs.arithmetic import cast, pointwise
from hookedmesa.formats.graphs.chain import Affine, affine_of, computed_input, spread
from hookedmesa.formats.graphs.fusing import scalar
from hookedmesa.formats.graphs.nodes import Node, Value
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.encoder import SMALLEST_DEVIATION
from hookedmesa.policy.heads import ActionHead

_SOFTMAXES = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Ending:
    """
    Attributes:
        output: The vector that the head reads.
        head: None if the graph has none.
        logits: Whether the graph takes a softmax of `output`.
        log_std: That of the noise which the graph adds to `output`.
        assumed: Whether the graph stops at the softmax, and does not itself choose an action.
    """

    output: Node
    head: ActionHead | None = None
    logits: bool = False
    log_std: Float[Tensor, " action"] | None = None
    assumed: bool = False


def flat(node: Node) -> Value:
    return Value(node, (node.size,))


def as_vector(node: Node) -> Node:
    return cast(flat(node), torch.float32).laid_out((node.size,))


def _bare(node: Node) -> Node:
    """Without reshapes, and without casts of whole numbers."""
    while node.op == "reshape" or (node.op in ("float", "long") and _is_whole(node.inputs[0])):
        node = node.inputs[0]
    return node


def _is_whole(node: Node) -> bool:
    return not node.example.is_floating_point() or node.op == "round"


def _under_softmax(node: Node) -> Node | None:
    """The logits, if `node` is their softmax or is in the same order as it."""
    found = None
    while len((node := _bare(node)).shape) == 1 and node.inputs:
        first, last = node.inputs[0], _bare(node.inputs[-1])
        total = last.inputs[:1] == (first,) and last.op
        if node.op in _SOFTMAXES or (node.op == "sub" and total == "logsumexp"):
            found = first
        elif node.op == "add" and 0 < (scalar(last) or 0) < 1e-4:
            pass
        elif not (node.op == "log" or (node.op == "div" and total == "sum")):
            break
        node = first
    return found


def _joined(groups: Sequence[Node]) -> Node:
    whole, start = groups[0].inputs[0] if groups[0].op == "narrow" else None, 0
    for group in groups:
        if group.op != "narrow" or group.inputs != (whole,) or group.settings[1] != start:
            whole = None
        start += group.size
    if whole is not None and whole.shape == (start,):
        return whole
    return layout.cat([flat(group) for group in groups]).node


def _discrete(node: Node) -> Ending | None:
    choices = [_bare(each) for each in node.inputs] if node.op == "cat" else [node]
    if all(each.op in ("argmax", "draw") and each.size == 1 for each in choices):
        scores = [each.inputs[0] for each in choices]
        logits = [_under_softmax(each) for each in scores]
        groups = [found or each for found, each in zip(logits, scores, strict=True)]
        sizes = [group.size for group in groups] if len(groups) > 1 else None
        return Ending(_joined(groups), ActionHead("argmax", sizes=sizes), all(logits))
    if node.op == "argmax" and node.settings[0] == len(node.inputs[0].shape):
        sizes = [node.inputs[0].shape[-1]] * node.size
        return Ending(node.inputs[0], ActionHead("argmax", sizes=sizes))
    if (under := _under_softmax(node)) is not None:
        return Ending(under, ActionHead("argmax"), logits=True, assumed=True)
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
    scaled = pointwise("add", pointwise("mul", flat(ending.output), scale), shift)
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
    return end, Normalizer(note, mean, std, clip)
