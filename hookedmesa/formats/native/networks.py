"""A network as a description and tensors, and back.

Torch's own layers are stored as a name and the arguments that rebuild them. Any other module
becomes a `Program`, written down by watching it run on two sizes of batch.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import program
from hookedmesa.formats.graphs.budget import MAX_STEPS, check_limit
from hookedmesa.formats.graphs.program import Json, Program, decoded, encoded, plain_name
from hookedmesa.policy import layers
from hookedmesa.policy.trees import Tree, leaves, mapped
from hookedmesa.policy.wiring import watching

_RNN_ARGUMENTS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")
_RNNS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.RNN: (*_RNN_ARGUMENTS, "nonlinearity"),
    nn.GRU: _RNN_ARGUMENTS,
    nn.LSTM: (*_RNN_ARGUMENTS, "proj_size"),
}
_KINDS: tuple[type[nn.Module], ...] = (
    *(nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax),
    *(*_RNNS, nn.RNNCell, nn.GRUCell, nn.LSTMCell, nn.ZeroPad2d),
    *layers.CONVOLUTIONS,
    *layers.ACTIVATIONS.values(),
    *layers.NOT_ACTIVATIONS,
)
KNOWN = {kind.__name__: kind for kind in _KINDS}
Tensors = Mapping[str, Tensor]
BATCHES = (3, 5)
MAX_RNN_LAYERS = 64
MAX_MODULES = 10_000
CONSTANT = "stored_constant_"


def _is_known(module: nn.Module) -> bool:
    return KNOWN.get(type(module).__name__) is type(module) and "forward" not in vars(module)


def _argument_names(kind: type[nn.Module]) -> list[str]:
    names = _RNNS.get(kind) or inspect.signature(kind).parameters
    return [n for n in names if n[0] != "_" and n not in ("args", "kwargs", "device", "dtype")]


def _arguments_of(module: nn.Module) -> Json:
    options = {n: getattr(module, n) for n in _argument_names(type(module)) if hasattr(module, n)}
    if "bias" in options and not isinstance(options["bias"], bool):
        options["bias"] = options["bias"] is not None
    if isinstance(module, nn.MultiheadAttention):
        options["bias"] = module.in_proj_bias is not None
        options["add_bias_kv"] = module.bias_k is not None
    return {name: encoded(value) for name, value in options.items()}


def _rebuilt(name: str, stored: Json) -> nn.Module:
    kind = KNOWN[name]
    options = {key: decoded(stored[key], {}) for key in _argument_names(kind) if key in stored}
    check_limit(options.get("num_layers", 0), MAX_RNN_LAYERS, "recurrent layers")
    return kind(**options)


# A module's code, as `Program` takes it, and the tensors that it holds as constants.
Captured = tuple[Json, list[Tensor]]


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

    def _encoded(self, value: Tree, frame: _Frame) -> Json:
        self.stack.append(None)
        stored = encoded(value, frame.refer)
        self.stack.pop()
        return stored

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame, kwargs = self.stack[-1], kwargs or {}
        if frame is None or plain_name(func) in program.QUERIES:
            return func(*args, **kwargs)
        if (name := program.operation_name(func)) is None:
            raise InputError(f"its {frame.module._get_name()} calls {plain_name(func)}")
        # It would take the batch axis of a single row too, which the calls after it expect.
        if name.endswith(".squeeze") and args:
            name, func = "tensor.reshape", Tensor.reshape
            args, kwargs = (args[0], torch.squeeze(*args, **kwargs).shape), {}
        frame.steps.append({"operation": name, "arguments": encoded([args, kwargs], frame.refer)})
        result = func(*args, **kwargs)
        frame.values += leaves(result)
        return result

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if (caller := self.stack[-1]) is not None:
            paths = [path for path, inner in caller.module.named_modules() if inner is module]
            if not paths:
                raise InputError(f"its {caller.module._get_name()} calls a layer of another module")
            arguments = self._encoded([args, kwargs], caller)
            caller.steps.append({"module": paths[0], "arguments": arguments})
        as_it_is = _is_known(module) or layers.is_chain(module)
        self.stack.append(None if as_it_is else _Frame(module, leaves((args, kwargs))))

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        # A distribution may compute its parameters only now.
        results = leaves(output)
        if (frame := self.stack.pop()) is not None:
            code = {"steps": frame.steps, "returned": self._encoded(output, frame)}
            code["values_a_row"] = frame.values[0].numel() // self.rows if frame.values else 0
            if self.captured.setdefault(module, (code, frame.constants))[0] != code:
                raise InputError(f"its {module._get_name()} does something else at each call")
        if (caller := self.stack[-1]) is not None:
            caller.values += results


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
            with watching(nn.ModuleList(calls).modules(), recorder), recorder:
                for network, given in calls.items():
                    network(*mapped(Tensor.clone, given))
    small, large = (recorder.captured for recorder in recorders)
    return {each: (_merged(code, large[each][0]), held) for each, (code, held) in small.items()}


def described(
    module: nn.Module, path: str, code: Mapping[nn.Module, Captured], tensors: dict[str, Tensor]
) -> Json:
    """Its weights are added to `tensors`, under `path`."""
    if _is_known(module):
        tensors |= module.state_dict(prefix=f"{path}.")
        return {"type": type(module).__name__, "options": _arguments_of(module)}
    children = [
        [name, described(child, f"{path}.{name}", code, tensors)]
        for name, child in module._modules.items()
        if child is not None
    ]
    if layers.is_chain(module):
        return {"type": "Sequential", "children": children}
    weights = {name: v for name, v in module._parameters.items() if v is not None}
    buffers = {name: v for name, v in module._buffers.items() if v is not None}
    calls, constants = code.get(module, (None, []))
    buffers |= {f"{CONSTANT}{index}": values for index, values in enumerate(constants)}
    tensors |= {f"{path}.{name}": values for name, values in {**weights, **buffers}.items()}
    return {
        "type": "Program",
        "class": module._get_name(),
        "code": calls,
        "children": children,
        "parameters": list(weights),
        "buffers": list(buffers),
    }


def _count(description: Json) -> int:
    return 1 + sum(_count(child) for _, child in description.get("children", ()))


def _built(description: Json, path: str, tensors: Tensors) -> nn.Module:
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
            module = _rebuilt(description["type"], description["options"])
        weights = {name: tensors[f"{path}.{name}"] for name in module.state_dict()}
        module.load_state_dict(weights, assign=True)
        return module
    for name, child in description["children"]:
        module.add_module(name, _built(child, f"{path}.{name}", tensors))
    return module


def built(description: Json, path: str, tensors: Tensors) -> nn.Module:
    check_limit(_count(description), MAX_MODULES, "modules")
    network, calls = _built(description, path, tensors), Counter[nn.Module]()
    # A few modules that each call the next one twice would never finish.
    for module in reversed(list(network.modules())):
        called: list[nn.Module] = list(module.children())
        if isinstance(module, Program):
            called = [module.get_submodule(step.get("module", "")) for step in module._steps]
        calls[module] = sum(1 + calls[each] for each in called)
        check_limit(calls[module], MAX_STEPS, "calls")
    return network
