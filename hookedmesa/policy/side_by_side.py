"""Episodes run side by side as the rows of a batch. These checks refuse a network that cannot."""

import inspect
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, Self

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.trees import Tree, count, leaves, mapped, named_fields, take
from hookedmesa.policy.wiring import Forward, action_output, call_network
from hookedmesa.policy.wrapping import copied

_REMEDY = "pass any memory in and out through initial_state"


def same(first: Shaped[Tensor, "..."], second: Shaped[Tensor, "..."]) -> bool:
    """To within the rounding that another batch size brings."""
    a, b = first.double().nan_to_num(0, 0, 0), second.double().nan_to_num(0, 0, 0)
    return a.shape == b.shape and bool((a - b).norm() <= 1e-3 * b.norm() + 1e-6)


def agree(first: Tree, second: Tree) -> bool:
    return all(map(same, leaves(first), leaves(second)))


def _turned(tree: Tree) -> Tree:
    return mapped(partial(torch.roll, shifts=1, dims=0), tree)


def _unused_copy(net: nn.Module) -> nn.Module:
    """It shares the weights."""
    return copied(net, {id(weight): weight for weight in net.parameters()})


@torch.no_grad()
def check_side_by_side(run: Forward, only_compared: bool) -> None:
    """With `only_compared`, as for an argmax, all of a row's outputs may move alike.

    A ValueError says that the network may yet take its inputs in another shape.
    """

    def answer(net: nn.Module, inputs: Tree) -> Tree:
        rows = count(inputs[0])
        state = None if run.memory is None else run.memory.start(rows)
        # The first state is the same in every row, so it hides any mixing of their states.
        for _ in range(1 if state is None else 2):
            result, state = call_network(net, inputs, run.memory, state)
        output = action_output(result, rows).double()
        if (len(output), output.ndim) != (rows, 2):
            raise ValueError(f"{rows} observations give an output of shape {tuple(output.shape)}")
        return output - output.amax(dim=1, keepdim=True) if only_compared else output.clone(), state

    first, used = answer(_unused_copy(run.net), run.inputs), _unused_copy(run.net)
    turned = answer(used, _turned(run.inputs))
    before = {path: _digest(holder[key]) for path, holder, key in _attributes(vars(used))}
    if not agree(answer(used, run.inputs), first):
        raise InputError(
            "The network gives different outputs for the same input. Return the logits or the "
            f"mean rather than a sample, and {_REMEDY}."
        )
    fewer = answer(_unused_copy(run.net), take(run.inputs, slice(2)))
    if not agree(turned, _turned(first)) or not agree(fewer, take(first, slice(2))):
        raise ValueError("one observation's output depends on the others in its batch")
    if run.memory is None and (name := _state_argument(run)):
        raise InputError(
            f"{type(run.net).__name__} seems to be recurrent: its forward returns a state, and "
            f"takes it as `{name}`. Pass initial_state=lambda batch: ..., or it would forget "
            "everything at each step."
        )

    # What the module writes on itself may show only after many calls, or after a rare observation.
    changed = {}
    for scale in (1, 100, -100):
        with suppress(Exception):
            answer(used, mapped(partial(_scaled, scale), run.inputs))
        for path, holder, key in _attributes(vars(used)):
            if _digest(holder[key]) != before.get(path):
                changed[path] = key
    for path, holder, key in list(_attributes(vars(used))):
        if path in changed:
            holder[key] = _WriteOnly()
    with suppress(Exception):
        if not changed or agree(answer(used, run.inputs), first):
            return
    raise InputError(
        f"The network keeps state on itself, in {', '.join(map(str, [*changed.values()][:3]))}, "
        f"which all episodes would share. To use it, {_REMEDY}."
    )


def _scaled(scale: int, tensor: Shaped[Tensor, "..."]) -> Shaped[Tensor, "..."]:
    return scale * tensor if tensor.is_floating_point() else tensor


def _state_argument(run: Forward) -> str | None:
    """An optional argument that takes something which the network returns, and changes a step."""
    net, rows = _unused_copy(run.net), count(run.inputs[0])
    if isinstance(net, torch.jit.ScriptModule):
        return None
    arguments = list(inspect.signature(net.forward).parameters.values())[len(run.inputs) :]
    names = [each.name for each in arguments if each.default is None and "mask" not in each.name]
    if not names or len(leaves(earlier := net(*_turned(run.inputs)))) < 2:
        return None

    def answer(given: dict[str, Tree]) -> Tree:
        result = net(*mapped(Tensor.clone, run.inputs), **mapped(Tensor.clone, given))
        # One number for each row is a value, or the probability of an action that was passed.
        return action_output(result, rows), [t for t in leaves(result) if t.numel() > rows]

    parts, others = [*(named_fields(earlier) or {}).values()], leaves(earlier)[1:]
    if isinstance(earlier, tuple | list):
        parts = [*earlier[1:], earlier[1:]]
    trials = [{name: part} for name in names for part in (*parts, *others)]
    for given in (*trials, dict(zip(names[::-1], others[::-1], strict=False))):
        # Most arguments are no state, and the module fails on one.
        with suppress(Exception):
            if not agree(answer(given), answer({})):
                return next(iter(given))
    return None


class _WriteOnly:
    """Stands in for a log, a tally or a kept activation. Whatever else reads it fails."""

    def _written(self, *_: object, **__: object) -> Self:
        return self

    def _read(self, *_: object) -> bool:
        raise TypeError("It is read.")

    __add__ = __iadd__ = __setitem__ = append = extend = clear = add_ = copy_ = _written
    __bool__ = __eq__ = _read


def _contents(value: object) -> dict[Any, Any] | None:
    is_opaque = callable(value) or isinstance(value, Tensor | ModuleType)
    if isinstance(value, nn.Module) or not (is_opaque or isinstance(value, dict | list | deque)):
        return getattr(value, "__dict__", None)
    return value if isinstance(value, dict) else None


def _attributes(
    holder: dict[Any, Any], path: tuple[int | str, ...] = (), seen: set[int] | None = None
) -> Iterator[tuple[tuple[int | str, ...], dict[Any, Any], Any]]:
    """Every value in a module, its submodules, and their dicts and objects, with where it is."""
    seen = set() if seen is None else seen
    seen.add(id(holder))
    for key, value in holder.items():
        # torch's recurrent layers keep a list of their current weights.
        if isinstance(key, str) and key.startswith("_flat_weight"):
            continue
        own = (*path, key if isinstance(key, str) else hash(key))
        if (inner := _contents(value)) is None:
            yield own, holder, key
        elif id(inner) not in seen:
            yield from _attributes(inner, own, seen)


def _digest(value: object) -> object:
    if isinstance(value, list | tuple | deque):
        return [_digest(item) for item in value]
    if isinstance(value, nn.Parameter):
        return value._version
    if not callable(value):
        with suppress(Exception):
            return pickle.dumps(value.cpu().numpy() if isinstance(value, Tensor) else value)
    return id(value)
