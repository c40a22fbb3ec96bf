"""The `.pt2` files of torch.export.

`torch.export.load` would unpickle parts of the archive and evaluate its shape expressions. Here
only its JSON graph and its raw tensors are read.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import variables
from hookedmesa.formats.graphs.aten import DTYPES
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.nodes import Value, unknown_operation
from hookedmesa.formats.graphs.passes import GraphFile, Input, Results
from hookedmesa.formats.graphs.variables import Buffers, Variable, named_leaves, stored_tensor

GRAPH = "models/model.json"
_CHECKS = ("_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size")
_STORED = ("parameter", "buffer", "tensor_constant")


def _only(union: Mapping[str, Any]) -> tuple[str, Any]:
    [(kind, content)] = union.items()
    return kind.removeprefix("as_"), content


def _dtype_number(code: int) -> int:
    """TorchScript's number for a type, from torch.export's."""
    return 15 if code == 13 else code - 1


def _argument(union: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
    spend()
    kind, content = _only(union)
    if isinstance(content, list):
        # The items of a list of optional or symbolic values say their own kinds.
        is_tagged = kind.startswith(("sym_", "optional_"))
        return [_argument(item if is_tagged else {kind[:-1]: item}, values) for item in content]
    match kind:
        case "none" | "device":
            return None
        case "name" | "tensor":
            return values[content if kind == "name" else content["name"]]
        case "sym_int" | "sym_bool" | "sym_float" | "optional_tensor":
            return _argument(content, values)
        case "float":
            return float(content)
        case "scalar_type":
            return _dtype_number(content)
        case "int" | "bool" | "string" | "memory_format" | "layout":
            return content
    raise unknown_operation(f"an argument of the kind {kind}")


def _names(union: Mapping[str, Any]) -> list[str]:
    kind, content = _only(union)
    if kind == "none":
        return [""]
    items = content if isinstance(content, list) else [content]
    return [item.get("name") or item["as_name"] for item in items]


def _tree(spec: Mapping[str, Any], leaves: Iterator[Any]) -> Any:
    """The tuples and dicts that a pytree's description puts `leaves` in."""
    if spec["type"] is None:
        return next(leaves)
    children = [_tree(child, leaves) for child in spec["children_spec"]]
    if spec["type"] in ("builtins.dict", "collections.OrderedDict"):
        return dict(zip(json.loads(spec["context"]), children, strict=True))
    return children


class _ExportedProgram:
    def __init__(self, archive: zipfile.ZipFile, root: str) -> None:
        self.archive, self.root = archive, root
        module = json.loads(archive.read(f"{root}/{GRAPH}"))["graph_module"]
        self.graph, self.signature = module["graph"], module["signature"]
        self.trees = module["module_call_graph"][0]["signature"]
        self.stored = {
            name: (folder, entry)
            for folder in ("weights", "constants")
            for name, entry in json.loads(
                archive.read(f"{root}/data/{folder}/model_{folder}_config.json")
            )["config"].items()
        }
        self.specs = [_only(spec) for spec in self.signature["input_specs"]]
        given = [
            spec["arg"]["as_tensor"]["name"] if kind == "user_input" else None
            for kind, spec in self.specs
            if kind not in _STORED
        ]
        args, keywords = _tree(json.loads(self.trees["in_spec"])[1], iter(given))
        names = self.trees.get("forward_arg_names") or map(str, range(len(args)))
        leaves = named_leaves(dict(zip(names, args, strict=False)) | keywords)
        self.takes_dict = dict in map(type, args)
        self.input_names = {own: name for name, own in leaves.items() if own is not None}

    def inputs(self) -> Iterator[Input]:
        for own, name in self.input_names.items():
            about = self.graph["tensor_values"][own]
            # A free first length is the batch. Others are as they were in the example.
            shape = [
                size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"]
                for size in about["sizes"]
            ]
            yield Input(name, tuple(shape), DTYPES[_dtype_number(about["dtype"])])

    def tensor(self, name: str) -> Shaped[Tensor, "..."]:
        folder, entry = self.stored[name]
        if entry["use_pickle"]:
            raise InputError(f"its tensor {name} is pickled, and loading that could run code.")
        about = entry["tensor_meta"]
        shape, strides = ([size["as_int"] for size in about[key]] for key in ("sizes", "strides"))
        content = self.archive.read(f"{self.root}/data/{folder}/{entry['path_name']}")
        dtype = DTYPES[_dtype_number(about["dtype"])]
        return stored_tensor(content, dtype, shape, strides, about["storage_offset"]["as_int"])

    def follow(self, graph: Mapping[str, Any], values: dict[str, Any]) -> list[Any]:
        for node in graph["nodes"]:
            results = self.call(node["target"], node["inputs"], values)
            names = [name for output in node["outputs"] for name in _names(output)]
            listed = results if isinstance(results, list | tuple) else [results]
            values.update(zip(names, listed, strict=False))
        return [_argument(output, values) for output in graph["outputs"]]

    def call(self, target: str, inputs: list[Any], values: dict[str, Any]) -> Any:
        if target == "torch.ops.higher_order.wrap_with_set_grad_enabled":
            inner = inputs[1]["arg"]["as_graph"]["graph"]
            names = [name for entry in inner["inputs"] for name in _names(entry)]
            given = [_argument(entry["arg"], values) for entry in inputs[2:]]
            return self.follow(inner, dict(zip(names, given, strict=True)))
        match target.split("."):
            case ["torch", "ops", "aten", name, _] | ["_operator" | "torch", name]:
                if name in _CHECKS:
                    return ()
            case _:
                raise unknown_operation(target)
        args = [_argument(entry["arg"], values) for entry in inputs if entry["kind"] == 1]
        keywords = {e["name"]: _argument(e["arg"], values) for e in inputs if e["kind"] != 1}
        return variables.call(name, args, keywords)

    def run(self, given: Mapping[str, Value]) -> Results:
        buffers = Buffers(given)
        values = {own: Variable(given[name]) for own, name in self.input_names.items()}
        for kind, spec in self.specs:
            if kind in _STORED:
                path = spec[f"{kind}_name"]
                values[spec["arg"]["name"]] = buffers.get(path, partial(self.tensor, path))
        outputs, results = [], self.follow(self.graph, values)
        for union, result in zip(self.signature["output_specs"], results, strict=True):
            kind, spec = _only(union)
            if kind == "buffer_mutation":
                buffers.replace(spec["buffer_name"], result)
            elif kind == "user_output":
                outputs.append(result)
            elif kind != "user_input_mutation":
                raise unknown_operation(f"an output of the kind {kind}")
        tree = _tree(json.loads(self.trees["out_spec"])[1], iter(outputs))
        return buffers.results(tree)


def exported_file(archive: zipfile.ZipFile, root: str) -> GraphFile:
    reader = _ExportedProgram(archive, root)
    return GraphFile("torch.export", list(reader.inputs()), reader.run, (), reader.takes_dict)
