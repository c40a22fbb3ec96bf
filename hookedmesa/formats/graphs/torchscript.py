"""TorchScript archives: scripted, traced or frozen. `torch.jit.load` would run their code."""

import ast
import re
import zipfile
from collections import defaultdict, namedtuple
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import Value, constant, unknown_operation
from hookedmesa.formats.graphs.passes import GraphFile, Input, Results
from hookedmesa.formats.graphs.script_code import NO_GRAD, Code, Function
from hookedmesa.formats.graphs.variables import Buffers, Variable, named_leaves, stored_tensor
from hookedmesa.formats.inert_pickle import Record, read_pickle

MAX_CODE_BYTES = 2**21
_STORAGES = {
    **{"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "Bool": torch.bool},
    **{"BFloat16": torch.bfloat16, "Long": torch.int64, "Int": torch.int32, "Byte": torch.uint8},
}
# An optional argument with such a name is a memory, which must not be left out.
_STATE = re.compile(r"(rnn_|lstm_)?(h|c|hx|cx|hidden|state|memory)(_?states?|_?in|s|0)?")
_RESET = re.compile(r"reset(?!_(parameters|noise))(_\w+)?")
# How a `reset` is told to act on the one episode: by flags, or by indices.
_RESET_ARGUMENTS = {"done": [True], "dones": [True], "env_ids": [0]}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and value.class_name == "_rebuild_tensor_v2"


def _dtype(tensor: Record) -> torch.dtype:
    return _STORAGES[tensor.args[0][1].origin.rpartition(".")[2].removesuffix("Storage")]


def _unwrapped(value: Any, leaf: Any) -> Any:
    """A pickled value with plain lists and dicts, and `leaf` of each tensor and module."""
    spend()
    if isinstance(value, Record) and value.origin.startswith("torch.jit._pickle."):
        return _unwrapped(value.args[0], leaf)
    if isinstance(value, list | tuple):
        return [_unwrapped(item, leaf) for item in value]
    if isinstance(value, dict):
        return {key: _unwrapped(item, leaf) for key, item in value.items()}
    return leaf(value) if isinstance(value, Record) else value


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
        if re.search(
            r"__forward_(pre_)?hooks__", ast.unparse(self.definitions[self.module.origin])
        ):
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


class _Pass:
    """The names that the code sees during one pass."""

    def __init__(self, archive: _Archive, given: Mapping[str, Value]) -> None:
        self.archive, self.buffers = archive, Buffers(given)
        # A list that the code changes would be a memory that nothing here keeps.
        self.lists: list[tuple[Any, Any]] = []

    def loaded(self, record: Record) -> Any:
        if not _is_tensor(record):
            return record
        path = self.archive.places[record][1]
        return self.buffers.get(path, partial(self.archive.tensor, record))

    def function(self, name: str, *bound: Any) -> Function:
        definition = self.archive.definitions.get(name)
        if isinstance(definition, ast.FunctionDef):
            checks = not name.startswith("__torch__.torch.nn.modules.rnn.")
            return Function(partial(Code(self, definition, checks), *bound))
        if isinstance(definition, ast.ClassDef) and "NamedTuple" in map(
            ast.unparse, definition.bases
        ):
            fields = [ast.unparse(line.target) for line in definition.body]  # type: ignore[attr-defined]
            return Function(namedtuple("Fields", fields))
        raise unknown_operation(name.removeprefix("__torch__."))

    def saved(self, dotted: str) -> Any:
        if dotted.startswith("CONSTANTS.c"):
            return _unwrapped(self.archive.constants[int(dotted[11:])], self.loaded)
        if dotted.startswith("__torch__.torch.autograd.grad_mode."):
            return Function(lambda *_: NO_GRAD) if dotted.endswith("__new__") else None
        return self.function(dotted)

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is NO_GRAD:
            return Function(lambda: None)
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

    def assign(self, owner: Any, name: str, value: Any) -> None:
        if not (_is_tensor(owner.state[name]) and isinstance(value, Variable)):
            raise InputError(f"it keeps {name} between steps, and only tensors can be kept.")
        self.loaded(owner.state[name])
        self.buffers.replace(self.archive.places[owner.state[name]][1], value)


def _after_reset(archive: _Archive) -> dict[str, Tensor]:
    """What the outermost module's reset methods write, or if it has none, those of its parts."""
    methods = defaultdict[str, list[ast.FunctionDef]](list)
    for path, definition in archive.definitions.items():
        if isinstance(definition, ast.FunctionDef) and _RESET.fullmatch(definition.name):
            methods[path.rpartition(".")[0]].append(definition)
    names = _Pass(archive, {})
    for owner in [archive.module] if archive.module.origin in methods else archive.places:
        for method in methods[owner.origin]:
            required = method.args.args[1 : len(method.args.args) - len(method.args.defaults)]
            # Any other argument is left out, and fails where it is used.
            given = {
                each.arg: Variable(constant(torch.tensor(_RESET_ARGUMENTS[each.arg])))
                for each in required
                if each.arg in _RESET_ARGUMENTS
            }
            names.attribute(owner, method.name).call(**given)
    return {name: new.tensor for name, (_, new) in names.buffers.results(())[1].items()}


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


def _with_values(tree: Any, values: Iterator[Value]) -> Any:
    if isinstance(tree, dict):
        return {key: _with_values(item, values) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_with_values(item, values) for item in tree]
    return Variable(next(values)) if isinstance(tree, Input) else tree


def torchscript_file(content: zipfile.ZipFile, root: str) -> GraphFile:
    archive = _Archive(content, root)
    _reset(archive)
    arguments = archive.arguments()
    leaves = named_leaves(arguments).items()
    inputs = [Input(name, leaf.shape, leaf.dtype) for name, leaf in leaves if type(leaf) is Input]

    def run(given: Mapping[str, Value]) -> Results:
        names = _Pass(archive, given)
        values = _with_values(arguments, (given[each.name] for each in inputs))
        returned = names.attribute(archive.module, "forward").call(**values)
        if any(now != before for now, before in names.lists):
            raise InputError("it keeps a list between steps, and only tensors can be kept.")
        return names.buffers.results(returned)

    shapes = [tuple(record.args[2]) for record in archive.places if _is_tensor(record)]
    takes_dict = dict in map(type, arguments.values())
    return GraphFile("TorchScript", inputs, run, shapes, takes_dict, archive.starts)
