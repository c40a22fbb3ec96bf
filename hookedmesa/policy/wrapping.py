"""From the arguments of `HookedMesaPolicy` to parts of its own, which can be copied and pickled."""

import copy
import io
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.backends import mha
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from hookedmesa.errors import InputError, NotFiniteError, unknown_name
from hookedmesa.policy.attention import TransformerEncoder
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.encoder import Array, DictEncoder, Encoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.layers import is_chain, positions

Statistic = Array | Mapping[str, Array] | None
Shape = Sequence[int] | Mapping[str, Sequence[int]] | None
Copied = TypeVar("Copied")


class _Detaching(TorchFunctionMode):
    """deepcopy refuses a computed tensor, such as `weight_norm` leaves on its module."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(original: Copied, memo: dict[int, Any] | None = None) -> Copied:
    """A deep copy whose tensors can take gradients, and whose modules can be pickled."""
    memo = {} if memo is None else memo
    with torch.inference_mode(False), torch.no_grad(), _Detaching():
        twin = copy.deepcopy(original, memo)
    for module in [each for each in memo.values() if isinstance(each, nn.Module)]:
        if isinstance(module, torch.jit.ScriptModule):
            _picklable_script(module)
        elif parametrize.is_parametrized(module):
            module.__class__ = type(_parametrized(*_reduce_parametrized(module)[1]))
    return twin


def _parametrized(kind: type[nn.Module], names: list[str]) -> nn.Module:
    """An empty module with a class of its own, as torch makes one, but one that can be pickled."""
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    for name, method in (("__reduce_ex__", _reduce_parametrized), ("__deepcopy__", None)):
        setattr(type(module), name, method)
    return module


def _reduce_parametrized(module: Any, protocol: int = 0) -> tuple[Any, ...]:
    kind: Any = parametrize.type_before_parametrizations(module)
    # `weight_norm` adds a local function there, which renames the keys of older files.
    state = kind.__getstate__(module) | {"_load_state_dict_pre_hooks": OrderedDict()}
    return _parametrized, (kind, list(module.parametrizations)), state


def _picklable_script(module: nn.Module | io.BytesIO) -> Any:
    script: Any = module if isinstance(module, nn.Module) else torch.jit.load(module)
    vars(script)["__reduce_ex__"] = partial(_reduce_script, script)
    return script


def _reduce_script(script: torch.jit.ScriptModule, protocol: int) -> tuple[Any, ...]:
    return _picklable_script, (io.BytesIO(script.save_to_buffer()),)


def check_finite(module: nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if not tensor.isfinite().all():
            raise NotFiniteError(f"The weights {name} hold NaN or infinite values.")


def working_dtype(net: nn.Module) -> torch.dtype:
    """Half-precision weights are computed with in float32, which holds them exactly."""
    doubles = any(weight.dtype == torch.float64 for weight in net.parameters())
    return torch.float64 if doubles else torch.float32


def drop_shortcuts(net: nn.Module) -> None:
    """Make it pass on plain tensors, which hooks can keep."""
    for module in net.modules():
        if isinstance(module, nn.TransformerEncoder):
            nests = getattr(module, "use_nested_tensor", False) and mha.get_fastpath_enabled()
            if nests and type(module) is nn.TransformerEncoder:
                module.__class__ = TransformerEncoder
            module.use_nested_tensor = False
    # In a Sequential each module's result is passed on, so none needs to change its input.
    steps = [module for _, module in positions(net) if module is not None] if is_chain(net) else []
    inner = {child for step in steps for child in step.modules() if child is not step}
    for module in steps:
        if getattr(module, "inplace", False) and module not in inner:
            module.inplace = False  # type: ignore[assignment]


def encoder_for(
    mean: Statistic,
    std: Statistic,
    clip: float | None,
    categories: Sequence[int] | None,
    shape: Shape,
) -> Encoder:
    keyed = [given for given in (shape, mean, std) if isinstance(given, Mapping)]
    if not keyed:
        return ObservationEncoder(shape, mean, std, clip, categories)  # type: ignore[arg-type]
    if categories is not None:
        raise InputError("obs_categories is for an array, and not for dict observations.")
    if len(keyed) < sum(given is not None for given in (shape, mean, std)):
        raise InputError("For dict observations, obs_shape, obs_mean and obs_std are all dicts.")
    shapes, means, stds = (cast(Mapping[str, Any], given or {}) for given in (shape, mean, std))
    parts = {}
    for key in {**shapes, **means, **stds}:
        own = shapes.get(key), means.get(key), stds.get(key)
        # As in VecNormalize, only what is normalised is clipped.
        normalised = own[1] is not None or own[2] is not None or (mean is None and std is None)
        parts[key] = ObservationEncoder(*own, clip if normalised else None)
    return DictEncoder(parts)


def head_for(head: ActionHead | str, action_scale: float | None) -> ActionHead:
    if action_scale is not None and head in ("tanh", "clip"):
        return ActionHead(str(head), -action_scale, action_scale)
    if action_scale not in (None, 1):
        raise InputError('action_scale goes with head="tanh" or head="clip".')
    if head == "tanh":
        return ActionHead("tanh", -1, 1)
    return ActionHead(head) if isinstance(head, str) else copied(head)


def critic_for(critic: nn.Module | str | None) -> Branch | None:
    if critic is None or isinstance(critic, Branch):
        return critic
    return Branch(nn.Identity(), critic) if isinstance(critic, str) else Branch(critic)


def resolve_device(name: str | torch.device) -> torch.device:
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise unknown_name("device", str(name), ("cpu", "cuda"))
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"Device {name} is not available to this build of torch. Use cpu.")
    return torch.device(name)
