"""TorchScript archives: scripted, traced or frozen.

`torch.jit.load` would run their code, so it is parsed and followed. Only the statements and names
listed here mean anything, and each costs a step of the file's budget, so no loop is endless.
"""

import ast
import re
import zipfile
from collections import defaultdict, namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import variables
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import Value, constant, unknown_operation
from hookedmesa.formats.graphs.passes import GraphFile, Input, Results
from hookedmesa.formats.graphs.variables import Buffers, Variable, named_leaves, stored_tensor
from hookedmesa.formats.inert_pickle import Record, read_pickle

MAX_CODE_BYTES = 2**21
MAX_ITEMS = 10_000
# An optional argument with such a name is a memory, which must not be left out.
_STATE = re.compile(r"(rnn_|lstm_)?(h|c|hx|cx|hidden|state|memory)(_?states?|_?in|s|0)?")
_RESET = re.compile(r"reset(?!_?(parameters|noise))\w*", re.IGNORECASE)
# With arguments, these mostly make a state and return it.
_LIKE_RESET = re.compile(
    r"[a-z]+_reset|(clear|init|zero)(_?(hidden|state|memory|history|buffer)\w*)?"
    r"|(on_)?((start|begin|new)_episode|episode_(start|begin))"
)
# How a `reset` is told to act on the one episode: by flags, or by indices.
_RESET_ARGUMENTS = {"done": [True], "dones": [True], "env_ids": [0]}
# Stands for a `torch.no_grad()` block, which changes no value.
_NO_GRAD = object()
Scope = dict[str, Any]


def _as_number(kind: type, value: Any) -> Any:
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
    raise ValueError(f"its code raises an error: {message if isinstance(message, str) else ''}")


_BUILTINS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: partial(_as_number, kind) for kind in (int, float, bool)},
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
    "_set_item": lambda items, key, item: items.__setitem__(_as_key(key), item),
}


def _as_key(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise unknown_operation(f"a {type(key).__name__} as a key")
    return key


def _operation(name: str, /, *args: Any, **keywords: Any) -> Any:
    if name in _ON_CONTAINERS and args and isinstance(args[0], list | tuple | dict | str):
        return _ON_CONTAINERS[name](*args, **keywords)
    return variables.call(name, args, keywords)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.class_name == "_rebuild_tensor_v2"


def _dtype(tensor: Record) -> torch.dtype:
    storage = tensor.args[0][1].origin.rpartition(".")[2]
    return cast(torch.dtype, torch.serialization.StorageType(storage).dtype)


def _unwrapped(value: Any, leaf: Any) -> Any:
    """A pickled value with plain lists and dicts, and `leaf` of each tensor and module."""
    spend()
    if isinstance(value, Record) and value.origin.startswith("torch.jit._pickle."):
        return _unwrapped(value.args[0], leaf)
    if isinstance(value, list | tuple):
        return [_unwrapped(item, leaf) for item in value]
    if isinstance(value, dict):
        return {key: _unwrapped(item, leaf) for key, item in value.items()}
    return leaf(value) if isinstance(value, Record | Input) else value


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        self.archive, self.root = archive, root
        self.module, self.constants = self.pickled("data"), self.pickled("constants")
        files = [entry for entry in archive.infolist() if entry.filename.endswith(".py")]
        if sum(entry.file_size for entry in files) > MAX_CODE_BYTES:
            raise InputError(f"its code is longer than the limit of {MAX_CODE_BYTES >> 20} MiB.")
        self.definitions: dict[str, Any] = {}
        for entry in files:
            package = entry.filename.removeprefix(f"{root}/code/")[:-3].replace("/", ".")
            for definition in ast.parse(archive.read(entry)).body:
                name = f"{package}.{getattr(definition, 'name', '')}"
                self.definitions[name] = definition
                for member in definition.body if isinstance(definition, ast.ClassDef) else ():
                    self.definitions[f"{name}.{getattr(member, 'name', '')}"] = member
        # Each tensor's and module's folder and name. One that is shared keeps its first name.
        self.places: dict[Record, tuple[str, str]] = {}
        # The tensors that `reset` changes, as it leaves them.
        self.starts: dict[str, Tensor] = {}
        self.place("data", "", self.module)
        for index, value in enumerate(self.constants):
            _unwrapped(value, partial(self.place, "constants", f"constant{index}"))

    def pickled(self, name: str) -> Any:
        return read_pickle(self.archive.read(f"{self.root}/{name}.pkl"))

    def place(self, folder: str, path: str, record: Record) -> None:
        if record not in self.places:
            taken = _is_tensor(record) and (folder, path) in self.places.values()
            self.places[record] = (folder, f"{path}#{len(self.places)}" if taken else path)
            spend(products=len(self.places) * 64)
            for name, value in record.state.items() if isinstance(record.state, dict) else ():
                _unwrapped(value, partial(self.place, folder, f"{path}.{name}".lstrip(".")))

    def tensor(self, record: Record) -> Shaped[Tensor, "..."]:
        if (start := self.starts.get(f"self.{self.places[record][1]}")) is not None:
            return start
        storage, offset, shape, strides = record.args[:4]
        content = self.archive.read(f"{self.root}/{self.places[record][0]}/{storage[2]}")
        return stored_tensor(content, _dtype(record), shape, strides, offset)

    def arguments(self) -> dict[str, Any]:
        """Those of `forward`, with an `Input` for each tensor. Tracing records their shapes."""
        forward = self.definitions.get(f"{self.module.origin}.forward")
        if forward is None:
            raise InputError(f"its module {self.module.class_name} has no forward method.")
        source = ast.unparse(self.definitions[self.module.origin])
        if re.search(r"__forward_(pre_)?hooks__", source):
            raise unknown_operation("a forward hook on its outermost module")
        parameters, traced = forward.args.args[1:], []
        if f"{self.root}/traced_inputs.pkl" in self.archive.namelist():
            saved = _unwrapped(
                self.pickled("traced_inputs"), lambda t: Input("", tuple(t.args[2]), _dtype(t))
            )
            traced = saved.get("forward", [])
        if len(traced) == len(parameters):
            return {each.arg: tree for each, tree in zip(parameters, traced, strict=True)}
        required = len(parameters) - len(forward.args.defaults)
        return {
            each.arg: True if each.arg == "deterministic" else self.declared(each.annotation)
            for index, each in enumerate(parameters)
            if index < required
            or each.arg == "deterministic"
            or ("Tensor" in ast.unparse(each.annotation) and _STATE.fullmatch(each.arg))
        }

    def declared(self, annotation: ast.expr) -> Any:
        match annotation:
            case ast.Name("Tensor"):
                return Input("", None)
            case ast.Subscript(ast.Name("Optional"), inner):
                return self.declared(inner)
            case ast.Subscript(ast.Name("Tuple"), ast.Tuple(items)):
                return [self.declared(item) for item in items]
            case ast.Subscript(ast.Name("Dict"), ast.Tuple([_, item])):
                return {key: self.declared(item) for key in self.keys_read()}
        raise InputError(f"its forward takes a {ast.unparse(annotation)}, which is no observation.")

    def keys_read(self) -> Iterator[str]:
        for definition in self.definitions.values():
            for node in ast.walk(definition) if isinstance(definition, ast.FunctionDef) else ():
                match node:
                    case ast.Subscript(_, ast.Constant(str(key))):
                        yield key


class _Interpreter:
    """Follows the code once. All that the code may call is a `partial` that is made here."""

    def __init__(self, archive: _Archive, given: Mapping[str, Value]) -> None:
        self.archive, self.buffers = archive, Buffers(given)
        # A list that the code changes would be a memory that nothing here keeps.
        self.lists: list[tuple[Any, Any]] = []

    def loaded(self, record: Record) -> Any:
        if not _is_tensor(record):
            return record
        path = self.archive.places[record][1]
        return self.buffers.get(path, partial(self.archive.tensor, record))

    def function(self, name: str, *bound: Any) -> partial[Any]:
        match self.archive.definitions.get(name):
            case ast.FunctionDef():
                return partial(self.run, name, *bound)
            case ast.ClassDef(bases=[ast.Name("NamedTuple")], body=lines):
                fields = [ast.unparse(line).partition(":")[0] for line in lines]
                return partial(namedtuple("Fields", fields))
        raise unknown_operation(name.removeprefix("__torch__."))

    def run(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        function = self.archive.definitions[name]
        parameters = [parameter.arg for parameter in function.args.args]
        defaults = zip(parameters[::-1], function.args.defaults[::-1], strict=False)
        scope = {parameter: self.evaluate(default, {}) for parameter, default in defaults}
        scope |= dict(zip(parameters, args, strict=False)) | keywords
        # Their own errors say less of a wrong shape than the reader finds out.
        if name.startswith("__torch__.torch.nn.modules.rnn."):
            scope["ops.prim.RaiseException"] = lambda *_: None
        *body, last = function.body
        self.follow(body, scope)
        if not isinstance(last, ast.Return) or last.value is None:
            raise ValueError(f"{function.name} returns nothing")
        return self.evaluate(last.value, scope)

    def named(self, dotted: str, scope: Scope) -> Any:
        family, _, name = dotted.rpartition(".")
        if dotted in _BUILTINS:
            return partial(scope.get(dotted, _BUILTINS[dotted]))
        if family in ("torch", "ops.prim"):
            return partial(_operation, name)
        if family == "CONSTANTS":
            return _unwrapped(self.archive.constants[int(name[1:])], self.loaded)
        if dotted.startswith("__torch__.torch.autograd.grad_mode."):
            return partial(lambda *_: _NO_GRAD) if name == "__new__" else None
        return self.function(dotted)

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is _NO_GRAD:
            return partial(lambda: None)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if not isinstance(owner, Record):
            raise unknown_operation(f"the attribute {name}")
        if name not in owner.state:
            return self.function(f"{owner.origin}.{name}", owner)
        value = name != "training" and _unwrapped(owner.state[name], self.loaded)
        if isinstance(value, list | dict):
            self.lists.append((value, value.copy()))
        return value

    def keep(self, owner: Any, name: str, value: Any) -> None:
        if not (_is_tensor(owner.state[name]) and isinstance(value, Variable)):
            raise InputError(f"it keeps {name} between steps, and only tensors can be kept.")
        self.loaded(owner.state[name])
        self.buffers.replace(self.archive.places[owner.state[name]][1], value)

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
                    self.evaluate(manager, scope) is _NO_GRAD
                ):
                    self.follow(body, scope)
                case ast.Pass():
                    pass
                case _:
                    raise unknown_operation(f"`{ast.unparse(statement).splitlines()[0]}`")

    def holds(self, test: ast.expr, scope: Scope) -> bool:
        return bool(_as_number(bool, self.evaluate(test, scope)))

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                for inner, item in zip(targets, value, strict=True):
                    spend()
                    self.assign(inner, item, scope)
            case ast.Attribute(owner, name):
                self.keep(self.evaluate(owner, scope), name, value)
            case _:
                raise unknown_operation(f"an assignment to `{ast.unparse(target)}`")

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
                    _as_key(key and self.evaluate(key, scope)): self.evaluate(item, scope)
                    for key, item in zip(keys, items, strict=True)
                }
            case ast.Subscript(owner, index):
                return self.evaluate(owner, scope)[_as_key(self.evaluate(index, scope))]
            case _ if (root := _dotted(node).partition(".")[0]) and root not in scope:
                return self.named(_dotted(node), scope)
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name))]
            ):
                return self.attribute(self.evaluate(owner, scope), name)
            case ast.Call(ast.Name("annotate"), [ast.Name("int" | "float" as kind), inner]):
                return _BUILTINS[kind](self.evaluate(inner, scope))
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [_, inner]):
                return self.evaluate(inner, scope)
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(function, arguments, keywords):
                called = self.evaluate(function, scope)
                if isinstance(called, partial):
                    args = [self.evaluate(argument, scope) for argument in arguments]
                    named = {str(each.arg): self.evaluate(each.value, scope) for each in keywords}
                    return called(*args, **named)
        raise unknown_operation(f"`{ast.unparse(node)}`")


def _is_reset(method: ast.FunctionDef) -> bool:
    is_bare = len(method.args.args) - len(method.args.defaults) == 1
    return bool(_RESET.fullmatch(method.name) or (is_bare and _LIKE_RESET.fullmatch(method.name)))


def _after_reset(archive: _Archive) -> dict[str, Tensor]:
    """What the outermost module's reset methods write, or if it has none, those of its parts."""
    methods = defaultdict[str, list[ast.FunctionDef]](list)
    for path, definition in archive.definitions.items():
        if isinstance(definition, ast.FunctionDef) and _is_reset(definition):
            methods[path.rpartition(".")[0]].append(definition)
    code = _Interpreter(archive, {})
    for owner in [archive.module] if archive.module.origin in methods else archive.places:
        for method in methods[owner.origin]:
            required = method.args.args[1 : len(method.args.args) - len(method.args.defaults)]
            # Any other argument is left out, and fails where it is used.
            given = {
                each.arg: Variable(constant(torch.tensor(_RESET_ARGUMENTS[each.arg])))
                for each in required
                if each.arg in _RESET_ARGUMENTS
            }
            code.attribute(owner, method.name)(**given)
    return {name: new.tensor for name, (_, new) in code.buffers.results(())[1].items()}


def _reset(archive: _Archive) -> None:
    """A file may be saved in the middle of an episode, so its buffers are no place to start."""
    try:
        archive.starts = _after_reset(archive)
        if any(not new.equal(archive.starts[name]) for name, new in _after_reset(archive).items()):
            raise InputError("it depends on the episode before")
    except InputError as error:
        raise InputError(
            f"its reset method cannot be followed ({str(error).rstrip('.')}). Have it set the "
            "buffers to fixed values, or pass the memory in and out of forward."
        ) from error


def torchscript_file(content: zipfile.ZipFile, root: str) -> GraphFile:
    archive = _Archive(content, root)
    _reset(archive)
    arguments = archive.arguments()
    leaves = named_leaves(arguments).items()
    inputs = [Input(name, leaf.shape, leaf.dtype) for name, leaf in leaves if type(leaf) is Input]

    def run(given: Mapping[str, Value]) -> Results:
        code = _Interpreter(archive, given)
        waiting = (given[each.name] for each in inputs)
        values = _unwrapped(arguments, lambda _: Variable(next(waiting)))
        returned = code.attribute(archive.module, "forward")(**values)
        if any(now != before for now, before in code.lists):
            raise InputError("it keeps a list between steps, and only tensors can be kept.")
        return code.buffers.results(returned)

    shapes = [tuple(record.args[2]) for record in archive.places if _is_tensor(record)]
    takes_dict = dict in map(type, arguments.values())
    return GraphFile("TorchScript", inputs, run, shapes, takes_dict, archive.starts)
