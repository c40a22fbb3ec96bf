"""ONNX files. The onnx package only parses them."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.graphs.budget import size_of, spend
from hookedmesa.formats.graphs.nodes import Value, constant, known_arguments, unknown_operation
from hookedmesa.formats.graphs.onnx_operators import DTYPES, OPERATORS
from hookedmesa.formats.graphs.passes import GraphFile, Input, Results

_STANDARD = ("", "ai.onnx")


class _OnnxModel:
    def __init__(self, model: Any, folder: Path) -> None:
        self.model, self.folder = model, folder.resolve()
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD)

    def _load_external(self, proto: Any) -> None:
        entries = {entry.key: entry.value for entry in proto.external_data}
        target = (self.folder / entries["location"]).resolve()
        if not target.is_relative_to(self.folder):
            raise InputError(f"its data path {entries['location']!r} leaves the model's folder.")
        if not target.is_file():
            raise InputError(f"its weights are in {entries['location']!r}, which is not beside it.")
        length = torch.Size(proto.dims).numel() * DTYPES[proto.data_type].itemsize
        with reading(target, "ONNX weights"), target.open("rb") as file:
            file.seek(int(entries.get("offset", 0)))
            proto.raw_data = file.read(length)
        proto.ClearField("external_data")
        proto.ClearField("data_location")

    def tensor(self, proto: Any, name: str = "") -> Value:
        from onnx import numpy_helper

        spend(constants=size_of(list(proto.dims)))
        if proto.data_location == proto.EXTERNAL:
            self._load_external(proto)
        return constant(torch.tensor(numpy_helper.to_array(proto)), name)

    def setting(self, attribute: Any) -> Any:
        from onnx import helper

        if attribute.HasField("t"):
            return self.tensor(attribute.t)
        value = helper.get_attribute_value(attribute)
        return value.decode() if isinstance(value, bytes) else value

    def follow(self, graph: Any, values: MutableMapping[str, Any]) -> list[Value]:
        values.update({proto.name: self.tensor(proto, proto.name) for proto in graph.initializer})
        for node in graph.node:
            spend(steps=1 + len(node.input))
            if node.domain not in _STANDARD or node.op_type not in (*OPERATORS, "If"):
                name = f"{node.domain}.{node.op_type}".lstrip(".")
                raise unknown_operation(f"the ONNX operator {name}")
            given = [values[name] if name else None for name in node.input]
            settings = {entry.name: self.setting(entry) for entry in node.attribute}
            if node.op_type == "If":
                branch = settings["then_branch" if values[node.input[0]].tensor else "else_branch"]
                results: Any = self.follow(branch, ChainMap({}, values))
            else:
                settings |= _implied(node.op_type, self.opset, len(node.output))
                with known_arguments(f"the ONNX operator {node.op_type}"):
                    results = OPERATORS[node.op_type](*given, **settings)
            listed = [results] if isinstance(results, Value) else results
            values.update(zip(node.output, listed, strict=False))
        return [values[entry.name] for entry in graph.output]

    def run(self, given: Mapping[str, Value]) -> Results:
        names = [entry.name for entry in self.model.graph.output]
        return dict(zip(names, self.follow(self.model.graph, dict(given)), strict=True)), {}


def _implied(operator: str, opset: int, outputs: int) -> dict[str, Any]:
    """What an operator's meaning depends on, besides its inputs and attributes."""
    if operator in ("Softmax", "LogSoftmax"):
        return {"flattens": opset < 13}
    return {"num_outputs": outputs} if operator == "Split" else {}


def _input(entry: Any) -> Input:
    kind = entry.type.tensor_type
    lengths = [axis.dim_value for axis in kind.shape.dim]
    # A free length is that of the batch or of a sequence. Any other must be worked out.
    known = kind.HasField("shape") and (len(lengths) < 2 or min(lengths[2:] or lengths[1:]) > 0)
    shape = tuple(max(length, 1) for length in lengths) if known else None
    return Input(entry.name, shape, DTYPES[kind.elem_type])


def onnx_file(content: bytes, path: Path) -> GraphFile:
    try:
        import onnx
    except ImportError as error:
        raise InputError("reading ONNX needs the onnx package: pip install onnx") from error

    model = onnx.load_model_from_string(content)
    weights = {proto.name for proto in model.graph.initializer}
    inputs = [_input(entry) for entry in model.graph.input if entry.name not in weights]
    return GraphFile("ONNX", inputs, _OnnxModel(model, path.parent).run)
