"""A module whose `forward` is a stored list of calls."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.native.operations import OPERATIONS
from hookedmesa.formats.native.values import Json, decoded
from hookedmesa.policy.trees import Tree, leaves

CONSTANT = "stored_constant_"


class Program(nn.Module):
    """It has its original's submodules and weights under the same names, and so the same sites.

    Args:
        name: Its original's class.
        code: `steps`, each a `module` or an `operation` with its `arguments`; what is
            `returned`; and where the batch size is read. None for a module that only holds others.
    """

    def __init__(self, name: str, code: Json) -> None:
        super().__init__()
        self._name, self._code = name, code
        for step in [] if code is None else code["steps"]:
            if "module" not in step and step["operation"] not in OPERATIONS:
                raise InputError(f"it uses the unknown operation {step['operation']!r}.")

    def _get_name(self) -> str:
        return self._name

    def _weight(self, path: str) -> Tensor:
        owner, _, name = path.rpartition(".")
        module = self.get_submodule(owner)
        weight = module._parameters.get(name, module._buffers.get(name))
        if weight is None:
            raise InputError(f"it has no tensor {path!r}.")
        return weight

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        values = leaves((args, kwargs))
        special: dict[str, Callable[[Any], object]] = {
            "value": values.__getitem__,
            "weight": self._weight,
            "device": lambda _: values[0].device,
            "rows": lambda form: form[0] * self._rows(values) + form[1],
        }
        for step in self._code["steps"]:
            given, keywords = decoded(step["arguments"], special)
            called = (
                self.get_submodule(step["module"])
                if "module" in step
                else OPERATIONS[step["operation"]]
            )
            values += leaves(called(*given, **keywords))
        return decoded(self._code["returned"], special)

    def _rows(self, values: list[Tensor]) -> Any:
        """Its first input holds a fixed number of values for each row. A trace gets a tensor."""
        return values[0].numel() // self._code["values_a_row"]
