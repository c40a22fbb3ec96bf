"""Writing down what custom modules do, by watching a policy run on two batch sizes."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from hookedmesa.errors import InputError
from hookedmesa.formats.native.known_layers import is_known
from hookedmesa.formats.native.operations import is_query, operation_name, plain_name
from hookedmesa.formats.native.program import CONSTANT
from hookedmesa.formats.native.values import Json, encoded
from hookedmesa.policy.layers import is_chain
from hookedmesa.policy.trees import Tree, leaves, mapped

BATCHES = (3, 5)


@dataclass
class Captured:
    """A module's code, as `Program` takes it, and the tensors that it holds as constants."""

    code: Json
    constants: list[Tensor]


@dataclass
class _Frame:
    """One call of a custom module."""

    module: nn.Module
    values: list[Tensor]
    steps: list[Json] = field(default_factory=list)
    constants: list[Tensor] = field(default_factory=list)

    def refer(self, tensor: Tensor) -> Json:
        for index in reversed(range(len(self.values))):
            if self.values[index] is tensor:
                return {"value": index}
        for path, weight in (*self.module.named_parameters(), *self.module.named_buffers()):
            if weight is tensor:
                return {"weight": path}
        self.constants.append(tensor.detach().clone())
        return {"weight": f"{CONSTANT}{len(self.constants) - 1}"}


class _Recorder(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.captured = rows, dict[nn.Module, Captured]()
        # None stands for a layer that is stored as it is, and for this class's own work.
        self.stack: list[_Frame | None] = [None]

    def _quietly(self, work: Callable[[], Any]) -> Any:
        self.stack.append(None)
        try:
            return work()
        finally:
            self.stack.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, kwargs = self.stack[-1], kwargs or {}
        if frame is None or is_query(func):
            return func(*args, **kwargs)
        if (name := operation_name(func)) is None:
            raise InputError(f"its {frame.module._get_name()} calls {plain_name(func)}")
        frame.steps.append({"operation": name, "arguments": encoded([args, kwargs], frame.refer)})
        result = func(*args, **kwargs)
        frame.values += leaves(result)
        return result

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (caller := self.stack[-1]) is not None:
            paths = [path for path, inner in caller.module.named_modules() if inner is module]
            if not paths:
                raise InputError(f"its {caller.module._get_name()} calls a layer of another module")
            arguments = self._quietly(lambda: encoded([args, kwargs], caller.refer))
            caller.steps.append({"module": paths[0], "arguments": arguments})
        as_it_is = is_known(module) or is_chain(module)
        self.stack.append(None if as_it_is else _Frame(module, leaves((args, kwargs))))

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        # A distribution may compute its parameters only now.
        results = leaves(output)
        if (frame := self.stack.pop()) is not None:
            code = self._quietly(lambda: self._code(frame, output))
            if self.captured.setdefault(module, Captured(code, frame.constants)).code != code:
                raise InputError(f"its {module._get_name()} does something else at each call")
        if (caller := self.stack[-1]) is not None:
            caller.values += results

    def _code(self, frame: _Frame, output: Any) -> Json:
        code = {"steps": frame.steps, "returned": encoded(output, frame.refer)}
        return code | {"values_a_row": frame.values[0].numel() // self.rows if frame.values else 0}


def _merged(small: Json, large: Json) -> Json:
    """What two runs share. A whole number that grows with the batch is stored as a rule."""
    if type(small) is type(large) is dict and small.keys() == large.keys():
        return {key: _merged(small[key], large[key]) for key in small}
    if type(small) is type(large) is list and len(small) == len(large):
        return list(map(_merged, small, large))
    if small == large:
        return small
    if type(small) is type(large) is int:
        slope, remainder = divmod(large - small, BATCHES[1] - BATCHES[0])
        if not remainder:
            return {"rows": [slope, small - slope * BATCHES[0]]}
    raise InputError("what it does depends on the size of the batch")


def capture(inputs_for: Callable[[int], Mapping[nn.Module, Tree]]) -> Mapping[nn.Module, Captured]:
    """The code of each custom module that runs, given each network's arguments for some rows."""
    recorders = [_Recorder(rows) for rows in BATCHES]
    for recorder in recorders:
        calls = inputs_for(recorder.rows)
        with ExitStack() as stack, torch.no_grad():
            # A distribution's checks on its arguments are no part of the action.
            stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
            Distribution.set_default_validate_args(False)
            for module in nn.ModuleList(calls).modules():
                stack.enter_context(
                    module.register_forward_pre_hook(recorder.before, with_kwargs=True)
                )
                stack.enter_context(module.register_forward_hook(recorder.after))
            with recorder:
                for network, given in calls.items():
                    network(*mapped(Tensor.clone, given))
    small, large = (recorder.captured for recorder in recorders)
    return {
        module: Captured(_merged(own.code, large[module].code), own.constants)
        for module, own in small.items()
    }
