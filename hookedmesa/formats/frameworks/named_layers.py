"""Putting layers that their author named, such as `fc1` and `out`, in the order that they run."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from torch import nn

from hookedmesa.formats.frameworks.networks import Trunk
from hookedmesa.formats.layers import (
    Activation,
    State,
    UnknownLayoutError,
    activated,
    linear,
    linear_layers,
    numbered_layers,
)
from hookedmesa.policy.branch import Branch

MAX_PARTS = 64
_CRITIC = re.compile(r"critic|(?<![a-z])(value|val|vf|v)(?![a-z])", re.IGNORECASE)
_SPREAD = re.compile(r"std|sigma|(?<![a-z])(log_?)?var", re.IGNORECASE)
_ACTOR = re.compile(r"actor|policy|action|logits|(?<![a-z])(pi|mu|mean)(?![a-z])", re.IGNORECASE)
# Layers that are no link of a plain chain, though their shapes may fit one.
_BRANCHING = re.compile(
    r"adv|target|skip|resid|shortcut|block|gate|att(n|ention)|emb|(?<![a-z])(res|old)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class _Part:
    """A Linear layer, or a Sequential."""

    name: str
    modules: list[nn.Module]

    @cached_property
    def inputs(self) -> int:
        return linear_layers(self.modules)[0].in_features

    @cached_property
    def outputs(self) -> int:
        return linear_layers(self.modules)[-1].out_features

    def follows(self, other: "_Part") -> bool:
        """Whether its number says so, as fc2 follows fc1."""
        ours, theirs = (re.fullmatch(r"(\D*)(\d{1,4})(\D*)", p.name) for p in (self, other))
        if not ours or not theirs or ours.group(1, 3) != theirs.group(1, 3):
            return False
        return int(ours[2]) > int(theirs[2])


@dataclass(frozen=True)
class Chain:
    """A network whose last module is `output`."""

    trunk: Trunk
    output: nn.Module
    critic: Branch | None

    @property
    def modules(self) -> list[nn.Module]:
        return [*self.trunk.layers, self.output]

    @property
    def inputs(self) -> int:
        return linear_layers(self.modules)[0].in_features


def _modules(name: str, state: State, activation: Activation) -> list[nn.Module]:
    if set(state) <= {"weight", "bias"} and "weight" in state and state["weight"].ndim == 2:
        return [linear(state["weight"], state.get("bias"))]
    if not all(key[0].isdigit() for key in state):
        raise UnknownLayoutError(
            f"it has a part that is not a Linear layer ({name or min(state)})."
        )
    modules = numbered_layers(state, activation)
    if not linear_layers(modules):
        raise UnknownLayoutError(f"it does not say where {name or 'its layer'} goes.")
    if name and len(linear_layers(modules)) == len(modules):
        # Numbers without gaps are those of a ModuleList, whose activations are in `forward`.
        return [each for layer in modules for each in (layer, activation())][:-1]
    return modules


def _parts(state: State, activation: Activation) -> list[_Part]:
    grouped: dict[str, dict[str, object]] = {}
    for key, tensor in state.items():
        found = re.fullmatch(r"(?:(.*?)\.)??((?:\d+\.)?[^.]+)", key)
        if found is None or _BRANCHING.search(key):
            raise UnknownLayoutError(f"it does not say where {key} goes.")
        grouped.setdefault(found[1] or "", {})[found[2]] = tensor
    if len(grouped) > MAX_PARTS:
        raise UnknownLayoutError(f"it has more than the limit of {MAX_PARTS} named layers.")
    return [_Part(name, _modules(name, own, activation)) for name, own in grouped.items()]


def _only_order(parts: list[_Part]) -> list[_Part] | None:
    """None unless widths and numbers leave exactly one way to run them all in a row."""
    earlier = {part: set(filter(part.follows, parts)) for part in parts}
    orders: list[list[_Part]] = [[]]
    for _ in parts:
        orders = [
            [*order, part]
            for order in orders
            for part in parts
            if part not in order and (not order or order[-1].outputs == part.inputs)
            if earlier[part].issubset(order)
        ]
        if len(orders) > MAX_PARTS:
            return None
    if len(orders) != 1 or not parts:
        return None
    [order] = orders
    # With as many actions as observations, a second network would seem to continue the first.
    restarts = any(a.outputs == order[0].inputs < b.outputs for a, b in pairwise(order))
    return None if restarts else order


def _joined(order: list[_Part], activation: Activation) -> list[nn.Module]:
    hidden = [module for part in order[:-1] for module in activated(part.modules, activation)]
    return [*hidden, *order[-1].modules]


def _critic(parts: list[_Part], actor: list[_Part], activation: Activation) -> Branch | None:
    order = _only_order(parts)
    if order is None or order[-1].outputs != 1:
        return None
    layers, shared = _joined(order, activation), [p for p in actor if not _ACTOR.search(p.name)]
    reads_observations = order[0].inputs == actor[0].inputs
    reads_trunk = bool(shared) and shared == actor[:-1] and order[0].inputs == actor[-1].inputs
    if reads_observations == reads_trunk:
        return None
    before = _joined(actor, activation)[: -len(actor[-1].modules)] if reads_trunk else []
    return Trunk(before).shared_by(*layers)


def chain_of(state: State, activation: Activation) -> Chain:
    """The actor in a state dict, with `activation` between its layers.

    A critic's layers, and those that give a deviation, are told by their names.
    """
    parts = _parts(state, activation)
    critics = [part for part in parts if _CRITIC.search(part.name.replace("actor_critic", ""))]
    acting = [part for part in parts if part not in critics and not _SPREAD.search(part.name)]
    order = _only_order(acting)
    # A layer is set aside only beside one whose name says that it gives the action.
    if order is None or (acting != parts and not _ACTOR.search(order[-1].name)):
        critics, order = [], None if len(parts) > 1 and _has_two_ends(parts) else _only_order(parts)
    if order is None:
        names = ", ".join(part.name for part in parts[:8])
        raise UnknownLayoutError(f"its layers ({names}) do not show one order in which they run.")
    *hidden, output = _joined(order, activation)
    return Chain(Trunk(hidden), output, _critic(critics, order, activation))


def _has_two_ends(parts: list[_Part]) -> bool:
    """Whether names show a critic or a deviation that no actor's name tells apart."""
    return any(_SPREAD.search(p.name) for p in parts) or (
        any(_CRITIC.search(p.name) for p in parts)
        and any(_ACTOR.search(p.name) for p in parts[:-1])
    )
