"""A module tree as a description and tensors, and back."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.native import known_layers
from hookedmesa.formats.native.capture import Captured
from hookedmesa.formats.native.program import CONSTANT, Program
from hookedmesa.formats.native.values import Json
from hookedmesa.policy.layers import is_chain

MOST_MODULES = 10_000


def described(
    module: nn.Module, path: str, code: Mapping[nn.Module, Captured], tensors: dict[str, Tensor]
) -> Json:
    """Its weights are added to `tensors`, under `path`."""
    if known_layers.is_known(module):
        tensors |= {f"{path}.{name}": values for name, values in module.state_dict().items()}
        return {"type": type(module).__name__, "options": known_layers.arguments_of(module)}
    children = [
        [name, described(child, f"{path}.{name}", code, tensors)]
        for name, child in module._modules.items()
        if child is not None
    ]
    if is_chain(module):
        return {"type": "Sequential", "children": children}
    weights = {name: v for name, v in module._parameters.items() if v is not None}
    buffers = {name: v for name, v in module._buffers.items() if v is not None}
    if module in code:
        buffers |= {f"{CONSTANT}{i}": values for i, values in enumerate(code[module].constants)}
    tensors |= {f"{path}.{name}": values for name, values in {**weights, **buffers}.items()}
    return {
        "type": "Program",
        "class": module._get_name(),
        "code": code[module].code if module in code else None,
        "children": children,
        "parameters": list(weights),
        "buffers": list(buffers),
    }


def _count(description: Json) -> int:
    return 1 + sum(_count(child) for _, child in description.get("children", ()))


def _built(description: Json, path: str, tensors: Mapping[str, Tensor]) -> nn.Module:
    module: nn.Module
    if description["type"] == "Sequential":
        module = nn.Sequential()
    elif description["type"] == "Program":
        module = Program(str(description["class"]), description["code"])
        for name in description["parameters"]:
            values = tensors[f"{path}.{name}"]
            module.register_parameter(name, nn.Parameter(values, values.is_floating_point()))
        for name in description["buffers"]:
            module.register_buffer(name, tensors[f"{path}.{name}"])
    else:
        # Sizes in the description allocate nothing here; they only have to fit the tensors.
        with torch.device("meta"):
            module = known_layers.rebuilt(description["type"], description["options"])
        module.load_state_dict(
            {n: tensors[f"{path}.{n}"] for n in module.state_dict()}, assign=True
        )
        return module
    for name, child in description["children"]:
        module.add_module(name, _built(child, f"{path}.{name}", tensors))
    return module


def built(description: Json, path: str, tensors: Mapping[str, Tensor]) -> nn.Module:
    if _count(description) > MOST_MODULES:
        raise InputError(f"it has more than the limit of {MOST_MODULES:,} modules.")
    return _built(description, path, tensors)
