"""From the arguments of `HookedMesaPolicy` to its parts."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from hookedmesa.errors import InputError, NotFiniteError, unknown_name
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.encoder import Array, DictEncoder, Encoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.layers import is_chain, positions

Statistic = Array | Mapping[str, Array] | None
Shape = Sequence[int] | Mapping[str, Sequence[int]] | None


def check_finite(module: nn.Module) -> None:
    for name, tensor in module.named_parameters():
        if not tensor.isfinite().all():
            raise NotFiniteError(f"The weights {name} hold NaN or infinite values.")


def working_dtype(net: nn.Module) -> torch.dtype:
    """Half-precision weights are computed with in float32, which holds them exactly."""
    doubles = any(weight.dtype == torch.float64 for weight in net.parameters())
    return torch.float64 if doubles else torch.float32


def stop_working_in_place(net: nn.Module) -> None:
    """In a Sequential each module's result is passed on, so none needs to change its input."""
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
    if len(keyed) < sum(given is not None for given in (shape, mean, std)):
        raise InputError("For dict observations, obs_shape, obs_mean and obs_std are all dicts.")
    parts = {}
    for key in dict.fromkeys(key for given in keyed for key in given):
        own = [
            given.get(key) if isinstance(given, Mapping) else None for given in (shape, mean, std)
        ]
        # As in VecNormalize, only what is normalised is clipped.
        normalised = own[1] is not None or own[2] is not None or (mean is None and std is None)
        parts[key] = ObservationEncoder(*own, clip if normalised else None)  # type: ignore[arg-type,call-arg]
    return DictEncoder(parts)


def head_for(head: ActionHead | str, action_scale: float | None) -> ActionHead:
    if action_scale is not None and head in ("tanh", "clip"):
        return ActionHead(str(head), -action_scale, action_scale)
    if action_scale not in (None, 1):
        raise InputError('action_scale goes with head="tanh" or head="clip".')
    if head == "tanh":
        return ActionHead("tanh", -1, 1)
    return ActionHead(head) if isinstance(head, str) else copy.deepcopy(head)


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
