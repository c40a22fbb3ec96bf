"""Following TorchScript's code, which is parsed and never run.

Only the statements, names and functions listed here mean anything, and each costs a step of the
file's budget, so no loop is endless.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from hookedmesa.formats.graphs import variables
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import unknown_operation
from hookedmesa.formats.graphs.variables import Variable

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
    return variables.call(name, args, keywords)


Scope = dict[str, Any]
# Stands for a `torch.no_grad()` block, which changes no value.
NO_GRAD = object()


@dataclass(frozen=True)
class Function:
    """Something that the code may call."""

    call: Callable[..., Any]


class Names(Protocol):
    """What the code can reach beyond its own variables."""

    def attribute(self, owner: Any, name: str) -> Any: ...
    def assign(self, owner: Any, name: str, value: Any) -> None: ...
    def saved(self, dotted: str) -> Any: ...


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _is_global(node: ast.expr, scope: Scope) -> bool:
    first = _dotted(node).partition(".")[0]
    return bool(first) and first not in scope


class Code:
    """`checks` is false for code whose own errors only repeat what the reader finds out."""

    def __init__(self, names: Names, function: ast.FunctionDef, checks: bool = True) -> None:
        self.names, self.function, self.checks = names, function, checks

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        parameters = [parameter.arg for parameter in self.function.args.args]
        defaults = zip(parameters[::-1], self.function.args.defaults[::-1], strict=False)
        scope = {name: self.evaluate(default, {}) for name, default in defaults}
        scope |= dict(zip(parameters, args, strict=False)) | keywords
        *body, last = self.function.body
        self.follow(body, scope)
        if not isinstance(last, ast.Return) or last.value is None:
            raise ValueError(f"{self.function.name} returns nothing")
        return self.evaluate(last.value, scope)

    def follow(self, statements: Sequence[ast.stmt], scope: Scope) -> None:
        spend()
        for statement in statements:
            spend()
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self.assign(target, self.evaluate(value, scope), scope)
                case ast.Expr(value):
                    self.evaluate(value, scope)
                case ast.If(test, body, otherwise):
                    self.follow(body if self.holds(test, scope) else otherwise, scope)
                case ast.For(target, items, body, []):
                    for item in self.evaluate(items, scope):
                        self.assign(target, item, scope)
                        self.follow(body, scope)
                case ast.While(test, body, []):
                    while self.holds(test, scope):
                        self.follow(body, scope)
                case ast.With([ast.withitem(manager, _)], body) if (
                    self.evaluate(manager, scope) is NO_GRAD
                ):
                    self.follow(body, scope)
                case ast.Pass():
                    pass
                case _:
                    raise unknown_operation(f"`{ast.unparse(statement).splitlines()[0]}`")

    def holds(self, test: ast.expr, scope: Scope) -> bool:
        return bool(as_number(bool, self.evaluate(test, scope)))

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                for inner, item in zip(targets, value, strict=True):
                    spend()
                    self.assign(inner, item, scope)
            case ast.Attribute(owner, name):
                self.names.assign(self.evaluate(owner, scope), name, value)
            case _:
                raise unknown_operation(f"an assignment to `{ast.unparse(target)}`")

    def named(self, dotted: str) -> Any:
        if dotted == "ops.prim.RaiseException" and not self.checks:
            return Function(lambda *_: None)
        if dotted in BUILTINS:
            return Function(BUILTINS[dotted])
        family, _, name = dotted.rpartition(".")
        if family in ("torch", "ops.prim"):
            return Function(partial(operation, name))
        return self.names.saved(dotted)

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        spend()
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                return -self.evaluate(operand, scope)
            case ast.Name(name) if name in scope:
                return scope[name]
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.List(items) | ast.Tuple(items):
                return [self.evaluate(item, scope) for item in items]
            case ast.Dict(keys, items):
                return {
                    as_key(key and self.evaluate(key, scope)): self.evaluate(item, scope)
                    for key, item in zip(keys, items, strict=True)
                }
            case ast.Subscript(owner, index):
                return self.evaluate(owner, scope)[as_key(self.evaluate(index, scope))]
            case ast.Name() | ast.Attribute() if _is_global(node, scope):
                return self.named(_dotted(node))
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name))]
            ):
                return self.names.attribute(self.evaluate(owner, scope), name)
            case ast.Call(ast.Name("annotate"), [ast.Name("int" | "float" as kind), inner]):
                return BUILTINS[kind](self.evaluate(inner, scope))
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [_, inner]):
                return self.evaluate(inner, scope)
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(function, arguments, keywords):
                called = self.evaluate(function, scope)
                if isinstance(called, Function):
                    args = [self.evaluate(argument, scope) for argument in arguments]
                    named = {str(each.arg): self.evaluate(each.value, scope) for each in keywords}
                    return called.call(*args, **named)
        raise unknown_operation(f"`{ast.unparse(node)}`")
