"""Following TorchScript's code, which is parsed and never run.

Only the statements, names and functions listed here mean anything, and each costs a step of the
file's budget, so no loop is endless.
"""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import unknown_operation
from hookedmesa.formats.graphs.script_builtins import BUILTINS, as_key, as_number, operation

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
