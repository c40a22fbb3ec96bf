"""Rebuilding a zip's layers from its tensors."""

import copy
import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.layers import State, linear, under
from hookedmesa.formats.sb3.classes import Activation

# Copies of other weights, and those that `networks_of` reads as they are.
_SPARE = re.compile(r"(\w+_target|pi_features_extractor)\.|(actor\.)?log_std$")
Module = TypeVar("Module", bound=nn.Module)


def filled(module: Module, state: State) -> Module:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"its weights do not fit {type(module).__name__}: {cause}") from error
    return module


def built(named: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """What the user named as `module`, called with these arguments."""
    with user_code.running(option("module")), torch.random.fork_rng(devices=[]):
        module = copy.deepcopy(named) if isinstance(named, nn.Module) else named(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{option('module')} gives a {type(module).__name__}, not an nn.Module.")
    return module


def batch_norm(renorm: State, eps: float) -> nn.BatchNorm1d:
    """Outside training, CrossQ's BatchRenorm is a plain BatchNorm."""
    names = {"scale": "weight", "ra_mean": "running_mean", "ra_var": "running_var"}
    names["steps"] = "num_batches_tracked"
    state = {names.get(key, key): tensor for key, tensor in renorm.items()}
    return filled(nn.BatchNorm1d(len(renorm["scale"]), eps), state)


class Weights:
    """Builds layers from a policy's tensors, and keeps track of those that nothing has used."""

    def __init__(self, state: State, activation: Activation, batch_norm_eps: float) -> None:
        self.state, self.activation, self.batch_norm_eps = state, activation, batch_norm_eps
        self.unused = {key for key in state if not _SPARE.match(key)}

    def take(self, path: str) -> dict[str, Any]:
        found = under(self.state, f"{path}.")
        self.unused -= {f"{path}.{key}" for key in found}
        return found

    def _layer(self, state: State) -> nn.Module:
        if "ra_mean" in state:
            return batch_norm(state, self.batch_norm_eps)
        if "weight" in state and state.keys() <= {"weight", "bias"} and state["weight"].ndim == 2:
            return linear(state["weight"], state.get("bias"))
        return filled(self.activation(), state)

    def layers(self, path: str, hidden: bool) -> list[nn.Module]:
        state = self.take(path)
        if "weight" in state:
            return [self._layer(state)]
        modules: list[nn.Module] = []
        while state:
            own = under(state, f"{len(modules)}.")
            # The only module without weights is the activation, which follows a Linear layer.
            if not own and not (modules and isinstance(modules[-1], nn.Linear)):
                raise InputError(f"it has a layer that is not understood ({path}.{min(state)}).")
            state = {k: v for k, v in state.items() if not k.startswith(f"{len(modules)}.")}
            modules.append(self._layer(own))
        if hidden and modules and isinstance(modules[-1], nn.Linear):
            modules.append(self._layer({}))
        return modules

    def lstm(self, path: str) -> nn.LSTM:
        state = self.take(path)
        depth = sum(key.startswith("weight_ih_l") for key in state)
        sizes = (state["weight_ih_l0"].shape[1], state["weight_hh_l0"].shape[1])
        lstm = nn.LSTM(*sizes, depth, "bias_ih_l0" in state, device="meta")
        if any(state[key].shape != blank.shape for key, blank in lstm.state_dict().items()):
            raise InputError(f"the weights at {path} are not those of an LSTM.")
        return filled(lstm.to_empty(device="cpu"), state)

    def check_all_used(self, shared: Callable[[str], bool]) -> None:
        """`shared` tells whether the extractor at a path is a copy of the actor's."""
        for key in sorted(self.unused):
            copied = re.match(r"(vf_|critic\.)features_extractor", key)
            if not (copied and shared(copied[0])):
                raise InputError(f"it has a network that is not understood (at {key}).")
