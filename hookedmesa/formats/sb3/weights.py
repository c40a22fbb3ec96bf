"""Rebuilding a zip's layers from its tensors."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.layers import State, filled, linear, recurrent_layer, under
from hookedmesa.formats.sb3.classes import Activation

# Copies of other weights, and those that `networks_of` reads as they are.
_SPARE = re.compile(r"(\w+_target|pi_features_extractor)\.|(actor\.)?log_std$")


def with_weights(module: nn.Module, state: State) -> nn.Module:
    """The user's own module keeps its tensors, to which it may hold other references."""
    with user_code.running(f"Giving {type(module).__name__} the zip's weights"):
        module.load_state_dict(state)
    return module


def built(named: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """What the user named as `module`, called with these arguments."""
    with user_code.running(option("module")), torch.random.fork_rng(devices=[]):
        module = copy.deepcopy(named) if isinstance(named, nn.Module) else named(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{option('module')} gives a {type(module).__name__}, not an nn.Module.")
    return module


def from_renorm(renorm: State, eps: float) -> nn.BatchNorm1d:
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
            return from_renorm(state, self.batch_norm_eps)
        if "weight" in state and state.keys() <= {"weight", "bias"} and state["weight"].ndim == 2:
            return linear(state["weight"], state.get("bias"))
        return with_weights(self.activation(), state)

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
        lstm = recurrent_layer(self.take(path))
        if not isinstance(lstm, nn.LSTM):
            raise InputError(f"the weights at {path} are not those of an LSTM.")
        return lstm

    def check_all_used(self, shared: Callable[[str], bool]) -> None:
        """`shared` tells whether the extractor at a path is a copy of the actor's."""
        for key in sorted(self.unused):
            copied = re.match(r"(vf_|critic\.)features_extractor", key)
            if not (copied and shared(copied[0])):
                raise InputError(f"it has a network that is not understood (at {key}).")
