"""Tensors nested in containers and distributions, as modules pass them around.

torch's pytree takes a user's dataclass or subclass of dict for a leaf, and is slower on a dict.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, distributions

# Anything that may hold tensors.
Tree = Any
# One observation for each row: an array, or a dict of them.
Rows = Shaped[Tensor, "row ..."] | dict[str, Shaped[Tensor, "row ..."]]
_PARAMETERS: dict[type, tuple[str, ...]] = {
    distributions.Categorical: ("logits",),
    distributions.Bernoulli: ("logits",),
    distributions.Normal: ("loc", "scale"),
}


def named_fields(tree: Tree) -> Mapping[Any, Tree] | None:
    """The contents of a mapping, a dataclass or a namespace."""
    if isinstance(tree, Mapping):
        return tree
    if hasattr(type(tree), "__dataclass_fields__"):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return vars(tree) if isinstance(tree, SimpleNamespace) else None


def mapped(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """`tree`, with `function` applied to each tensor in turn."""
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [mapped(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if type(tree) is distributions.Independent:
        return type(tree)(mapped(function, tree.base_dist), tree.reinterpreted_batch_ndims)
    if type(tree) in _PARAMETERS:
        parameters = {name: function(getattr(tree, name)) for name in _PARAMETERS[type(tree)]}
        return type(tree)(**parameters, validate_args=False)
    if (fields := named_fields(tree)) is None:
        return tree
    before = dict(fields.items())
    fields = mapped(function, before)
    if all(a is b for a, b in zip(leaves(before), leaves(fields), strict=True)):
        return tree
    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        return type(tree)(fields)  # type: ignore[call-arg]
    twin = copy.copy(tree)
    for key, item in fields.items():
        if isinstance(twin, dict):
            twin[key] = item
        # Some dicts hold each item as an attribute too.
        if not isinstance(twin, dict) or key in getattr(twin, "__dict__", ()):
            object.__setattr__(twin, key, item)
    return twin


def leaves(tree: Tree) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    mapped(note, tree)
    return found


def with_leaves(tree: Tree, tensors: list[Tensor]) -> Tree:
    """`tree`, with `tensors` in place of its own."""
    remaining = iter(tensors)
    return mapped(lambda _: next(remaining), tree)


def take(rows: Tree, index: Any) -> Tree:
    """The same rows of every tensor."""
    return rows[index] if isinstance(rows, Tensor) else mapped(lambda part: part[index], rows)


def count(rows: Rows) -> int:
    return (rows if isinstance(rows, Tensor) else next(iter(rows.values()))).shape[0]


def concatenated(trees: Sequence[Tree]) -> Tree:
    columns = zip(*map(leaves, trees), strict=True)
    return with_leaves(trees[0], [torch.cat(column) for column in columns])
