"""TorchScript's functions on numbers, lists and dicts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hookedmesa.formats.graphs import aliases
from hookedmesa.formats.graphs.aliases import Variable
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import unknown_operation

MAX_ITEMS = 10_000


class RaisedError(ValueError):
    """The code's own `raise`."""


def as_number(kind: type, value: Any) -> Any:
    number = value.read().tensor.item() if isinstance(value, Variable) else value
    return kind(number) if isinstance(number, int | float) or kind is float else None


def _extend(items: list[Any], more: Sequence[Any]) -> list[Any]:
    spend(steps=len(more))
    if len(items) + len(more) > MAX_ITEMS:
        raise ValueError("a list is too long")
    items.extend(more)
    return items


def _joined(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return _extend(_extend([], first), second)


def _plain(value: Any) -> Any:
    """Comparing deeply nested lists could take any time."""
    if not isinstance(value, list | tuple):
        return value
    if any(isinstance(item, list | tuple | dict) for item in value):
        raise unknown_operation("a comparison of nested lists")
    return _joined(value, ())


def _raise(message: Any, *_: Any) -> None:
    raise RaisedError(f"its code raises an error: {message if isinstance(message, str) else ''}")


BUILTINS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: partial(as_number, kind) for kind in (int, float, bool)},
    "range": range,
    "torch.__is__": lambda a, b: a is b,
    "torch.__isnot__": lambda a, b: a is not b,
    "torch.__not__": lambda a: not a,
    "torch.__contains__": lambda items, item: _plain(item) in _plain(items),
    "torch.__range_length": lambda *bounds: len(range(*bounds)),
    "torch.__derive_index": lambda index, start, step: int(start) + int(index) * int(step),
    "torch.format": lambda text, *_: text,
    "torch.warn": lambda *_, **__: None,
    "torch.device": lambda *_: "cpu",
    # With gradients on, torch's attention layers take the path that is spelt out.
    "torch.is_grad_enabled": lambda: True,
    "ops.prim.requires_grad": lambda _: True,
    "ops.prim.type": lambda device: device,
    "torch.is_autocast_enabled": lambda *_: False,
    "ops.prim.RaiseException": _raise,
    "ops.prim.unchecked_unwrap_optional": lambda value: value,
}
# Where the first argument is a list, a dict or text.
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add_", "extend"), _extend),
    "len": len,
    "any": lambda items: any(_plain(items)),
    "all": lambda items: all(_plain(items)),
    "list": lambda items: _joined(items, ()),
    "add": _joined,
    "append": lambda items, item: _extend(items, [item]),
    "slice": lambda items, start=None, end=None, step=1: _joined(items[start:end:step], ()),
    "eq": lambda a, b: _plain(a) == _plain(b),
    "ne": lambda a, b: _plain(a) != _plain(b),
    "min": lambda items: min(_plain(items)),
    "max": lambda items: max(_plain(items)),
    "keys": lambda table: _joined(table.keys(), ()),
    "values": lambda table: _joined(table.values(), ()),
    "items": lambda table: _joined(table.items(), ()),
    "_set_item": lambda items, key, item: items.__setitem__(as_key(key), item),
}


def as_key(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise unknown_operation(f"a {type(key).__name__} as a key")
    return key


def operation(name: str, /, *args: Any, **keywords: Any) -> Any:
    if name in _ON_CONTAINERS and args and isinstance(args[0], list | tuple | dict | str):
        return _ON_CONTAINERS[name](*args, **keywords)
    return aliases.call(name, args, keywords)
