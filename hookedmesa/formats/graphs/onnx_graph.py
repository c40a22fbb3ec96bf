"""Feed-forward ONNX exports."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import MAX_FILE_BYTES, InputError
from hookedmesa.formats.graphs.chain import Argmax, Flow, arithmetic, not_supported, to_policy
from hookedmesa.formats.layers import layer_norm
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_NOT_MLP = {"LSTM": "recurrent", "GRU": "recurrent", "RNN": "recurrent", "Conv": "convolutional"}
_PLAIN_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "Tanh": nn.Tanh,
    "Relu": nn.ReLU,
    "Sigmoid": nn.Sigmoid,
    "Softplus": nn.Softplus,
    "Softsign": nn.Softsign,
    "Selu": nn.SELU,
    "Mish": nn.Mish,
    "HardSwish": nn.Hardswish,
}
_ACTION_NAMES = ("action", "actions", "continuous_actions")
_FLOAT_TYPES = (1, 11)


def _tensor(proto: Any, folder: Path) -> torch.Tensor:
    from onnx import numpy_helper

    for entry in proto.external_data:
        if entry.key == "location":
            target = (folder / entry.value).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise InputError(f"its data path {entry.value!r} leaves the model's folder.")
            if not target.is_file():
                raise InputError(f"its weights are in {entry.value!r}, which is not beside it.")
    return torch.tensor(numpy_helper.to_array(proto, str(folder)))


def _apply(operator: str, inputs: list[Any], settings: dict[str, Any], outputs: int) -> list[Any]:
    """A node's outputs."""
    padded: list[Any] = [*inputs, None, None, None]
    x, second, third = padded[:3]
    if operator in ("Add", "Sub", "Mul", "Div"):
        return [arithmetic(operator.lower(), x, second)]
    if operator == "Identity" or (operator == "Cast" and settings["to"] in _FLOAT_TYPES):
        return [x]
    if operator == "Constant":
        return list(settings.values())
    if not isinstance(x, Flow):
        raise not_supported(f"the ONNX operator {operator}")
    on_units = settings.get("axis", {"Split": 0, "ArgMax": 0}.get(operator, -1)) in (1, -1)
    match operator:
        case "Gemm" if not settings.get("transA") and not isinstance(second, Flow):
            weight = settings.get("alpha", 1.0) * (second if settings.get("transB") else second.T)
            bias = None if third is None else arithmetic("mul", third, settings.get("beta", 1.0))
            return [x.linear(weight, bias)]
        case "MatMul" if not isinstance(second, Flow):
            return [x.linear(second.T)]
        case "Flatten" if on_units:
            return [x]
        case "Elu":
            return [x.then(nn.ELU(settings.get("alpha", 1.0)))]
        case "LeakyRelu":
            return [x.then(nn.LeakyReLU(settings.get("alpha", 0.01)))]
        case "Gelu":
            return [x.then(nn.GELU(settings.get("approximate", b"none").decode()))]
        case "LayerNormalization" if on_units:
            return [
                x.then(layer_norm(second.numel(), second, third, settings.get("epsilon", 1e-5)))
            ]
        case "Clip":
            return [x.clip(settings.get("min", second), settings.get("max", third))]
        case "ArgMax" if on_units and not settings.get("select_last_index"):
            return [x.then(Argmax())]
        case "Split" if on_units:
            even = [-(-x.width() // outputs)] * outputs
            sizes = torch.as_tensor(settings.get("split", even) if second is None else second)
            ends = sizes.cumsum(0).tolist()
            return [x.part(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
        case _ if operator in _PLAIN_ACTIVATIONS and not settings:
            return [x.then(_PLAIN_ACTIVATIONS[operator]())]
    raise not_supported(f"the ONNX operator {operator}")


def from_onnx(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    try:
        import onnx
    except ImportError as error:
        raise InputError("reading ONNX needs the onnx package: pip install onnx") from error

    graph = onnx.load_model_from_string(content).graph
    for node in graph.node:
        if node.op_type in _NOT_MLP:
            kind = f"{_NOT_MLP[node.op_type]} ({node.op_type})"
            raise InputError(f"it is {kind}; only MLP policies are supported.")
        if node.domain not in ("", "ai.onnx"):
            raise not_supported(f"the ONNX operator {node.domain}.{node.op_type}")
    if 4 * sum(torch.Size(proto.dims).numel() for proto in graph.initializer) > MAX_FILE_BYTES:
        raise InputError(f"its weights are larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    values: dict[str, Any] = {
        proto.name: _tensor(proto, path.parent) for proto in graph.initializer
    }
    inputs = [entry.name for entry in graph.input if entry.name not in values]
    if len(inputs) != 1:
        raise InputError(f"it has the inputs {inputs}, and an MLP policy has one.")
    values |= {inputs[0]: Flow(), "": None}
    for node in graph.node:
        settings = {
            entry.name: _tensor(entry.t, path.parent)
            if entry.HasField("t")
            else onnx.helper.get_attribute_value(entry)
            for entry in node.attribute
        }
        results = _apply(
            node.op_type, [values[name] for name in node.input], settings, len(node.output)
        )
        values.update(zip(node.output, results, strict=False))
    outputs = [entry.name for entry in graph.output]
    actions = outputs if len(outputs) == 1 else [name for name in outputs if name in _ACTION_NAMES]
    if len(actions) != 1:
        raise InputError(f"it has the outputs {outputs}. Export one, or name one 'actions'.")
    return to_policy(values[actions[0]], "ONNX", options)
