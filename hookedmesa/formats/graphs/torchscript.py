"""Feed-forward TorchScript exports.

`torch.jit.load` would run the archive's code. Here `forward` is only parsed, and followed
statement by statement to learn which layers it applies, in what order.
"""

import ast
import re
import zipfile
from typing import Any, NamedTuple

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.chain import Argmax, Flow, arithmetic, not_supported, to_policy
from hookedmesa.formats.inert_pickle import Record, read_pickle
from hookedmesa.formats.layers import layer_norm
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import ACTIVATIONS

MAX_EXPRESSIONS = 100_000
_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}
_TORCH_FUNCTION = re.compile(
    r"(?:torch|__torch__\.torch\.nn\.functional(?:\.___torch_mangle_\d+)?)\.(\w+?)_?"
)
_NOT_MLP = {r"LSTM|GRU|RNN": "recurrent", r"Conv\dd": "convolutional"}


def _call_torch(name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    x, *rest = args
    second, third, *_ = (*rest, None, None)
    if name in ("add", "sub", "mul", "div") and len(args) == 2 and not keywords:
        return arithmetic(name, x, second)
    if name in ("detach", "clone", "contiguous", "dropout"):
        return x
    activation = ACTIVATIONS.get(name.replace("_", ""))
    if isinstance(x, Flow):
        match name:
            case "linear":
                return x.linear(second, third)
            case "flatten" if second == 1:
                return x
            case "clamp" | "clip":
                return x.clip(keywords.get("min", second), keywords.get("max", third))
            case "argmax" if keywords.get("dim", second) in (1, -1):
                return x.then(Argmax())
            case "layer_norm" if len(second) == 1:
                arguments: Any = [*rest, *[None, None, None, 1e-5][len(rest) :]]
                return x.then(layer_norm(second[0], *arguments[1:4]))
            case _ if activation is not None and activation is not nn.PReLU:
                # The functions take the modules' own arguments, in order, and then `inplace`.
                settings = [value for value in rest if not isinstance(value, bool)]
                return x.then(activation(*settings, **keywords))
    raise not_supported(f"torch.{name}")


class _Function(NamedTuple):
    name: str
    in_place: bool


class _Method(NamedTuple):
    module: Record
    name: str


def _is_global(node: ast.expr) -> bool:
    return ast.unparse(node).partition(".")[0] in ("__torch__", "torch", "ops")


class _Reader:
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        self.archive, self.root = archive, root
        self.sources: dict[str, ast.Module] = {}
        self.expressions = 0
        self.constants = read_pickle(archive.read(f"{root}/constants.pkl"))

    def stored(self, value: Any, folder: str) -> Any:
        """A pickled attribute, with a tensor's bytes read from the archive."""
        if not (isinstance(value, Record) and value.class_name == "_rebuild_tensor_v2"):
            return value
        (_, kind, key, *_), offset, size, stride = value.args[:4]
        content = bytearray(self.archive.read(f"{self.root}/{folder}/{key}"))
        dtype = _STORAGES[kind.origin.rpartition(".")[2]]
        return torch.frombuffer(content, dtype=dtype).as_strided(size, stride, offset)

    def method(self, module: Record, name: str) -> ast.FunctionDef:
        file = f"{self.root}/code/{module.origin.rpartition('.')[0].replace('.', '/')}.py"
        if file not in self.sources:
            self.sources[file] = ast.parse(self.archive.read(file))
        for definition in self.sources[file].body:
            if isinstance(definition, ast.ClassDef) and definition.name == module.class_name:
                for member in definition.body:
                    if isinstance(member, ast.FunctionDef) and member.name == name:
                        return member
        raise InputError(f"its module {module.class_name} has no {name} method.")

    def call(self, module: Record, name: str, args: list[Any]) -> Any:
        function = self.method(module, name)
        names = [parameter.arg for parameter in function.args.args]
        if len(names) != len(args) + 1:
            raise InputError(f"its {name} takes {', '.join(names[1:])}; an MLP takes one input.")
        scope = dict(zip(names, [module, *args], strict=True))
        for statement in function.body:
            match statement:
                case ast.Assign([ast.Name(target)], value):
                    scope[target] = self.evaluate(value, scope)
                case ast.Return(value) if value is not None:
                    return self.evaluate(value, scope)
                case _:
                    raise not_supported(f"the statement `{ast.unparse(statement).splitlines()[0]}`")
        return None

    def evaluate(self, node: ast.expr, scope: dict[str, Any]) -> Any:
        self.expressions += 1
        if self.expressions > MAX_EXPRESSIONS:
            raise InputError(f"its code is longer than the limit of {MAX_EXPRESSIONS:,} steps.")
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                return -self.evaluate(operand, scope)
            case ast.Name(name):
                return scope[name]
            case ast.List(items) | ast.Tuple(items):
                return [self.evaluate(item, scope) for item in items]
            case ast.Attribute(ast.Name("CONSTANTS"), name):
                return self.stored(self.constants[int(name[1:])], "constants")
            case ast.Attribute() if known := _TORCH_FUNCTION.fullmatch(ast.unparse(node)):
                return _Function(known[1], in_place=node.attr.endswith("_"))
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr"), [owner, ast.Constant(str(name))]
            ) if not _is_global(owner):
                module = self.evaluate(owner, scope)
                if isinstance(module, Record):
                    is_stored = name in module.state
                    return (
                        self.stored(module.state[name], "data")
                        if is_stored
                        else _Method(module, name)
                    )
            case ast.Call(function, arguments, keywords) if (
                not isinstance(function, ast.Name) or function.id in scope
            ):
                called = self.evaluate(function, scope)
                args = [self.evaluate(argument, scope) for argument in arguments]
                if isinstance(called, _Method) and not keywords:
                    return self.call(called.module, called.name, args)
                if isinstance(called, _Function):
                    options = {str(k.arg): self.evaluate(k.value, scope) for k in keywords}
                    result = _call_torch(called.name, args, options)
                    # An in-place call changes a value that later statements may read.
                    if called.in_place:
                        scope.update({key: result for key, old in scope.items() if old is args[0]})
                    return result
        raise not_supported(f"`{ast.unparse(node)[:60]}`")


def from_torchscript(archive: zipfile.ZipFile, root: str, options: LoadOptions) -> HookedMesaPolicy:
    pickled = archive.read(f"{root}/data.pkl")
    for pattern, kind in _NOT_MLP.items():
        if found := re.search(rf"torch\.nn\.modules\.[\w.]+\n({pattern})".encode(), pickled):
            raise InputError(
                f"it is {kind} ({found[1].decode()}); only MLP policies are supported."
            )
    output = _Reader(archive, root).call(read_pickle(pickled), "forward", [Flow()])
    return to_policy(output, "TorchScript", options)
