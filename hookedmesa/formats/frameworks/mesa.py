"""The Mesa study's two formats: `.pt` checkpoints and `.policy.json` exports."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.inert_pickle import as_array
from hookedmesa.formats.layers import State, linear, linear_layers
from hookedmesa.formats.options import LoadOptions, agreed_activation
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

JSON_FORMAT = "mesa-policy-json-v1"
_CONFIG = ("tier", "obs_dim", "act_dim", "hidden_size", "depth", "action_scale", "activation")
_STATISTICS = ("obs_mean", "obs_std")


def _refuse_unknown(entries: State, known: Collection[str], where: str) -> None:
    for name in entries:
        if name not in known:
            raise InputError(
                f"its {where} has {name}, which is not understood and may change its actions."
            )


def _policy(
    modules: list[nn.Module],
    config: State,
    statistics: State,
    kind: str,
    critic: nn.Module | None = None,
) -> HookedMesaPolicy:
    layers = linear_layers(modules)
    found = {"obs_dim": layers[0].in_features, "hidden_size": layers[0].out_features}
    found |= {"depth": len(layers) - 1, "act_dim": layers[-1].out_features}
    for name, size in found.items():
        if config.get(name, size) != size:
            raise InputError(f"it declares {name} {config[name]}, but its weights have {size}.")
    if any(statistics[name] is None for name in _STATISTICS):
        raise InputError("its obs_mean or obs_std is empty.")
    tier = config.get("tier")
    return HookedMesaPolicy(
        nn.Sequential(*modules),
        as_array(statistics["obs_mean"]),
        as_array(statistics["obs_std"]),
        action_scale=float(as_array(config["action_scale"])),
        critic=critic,
        info=PolicyInfo(format=kind, tier=None if tier is None else str(tier).lower()),
    )


def wrote(file: Checkpoint) -> bool:
    return "policy_config" in file.saved and file.entry == "model_state_dict"


def read(file: Checkpoint) -> HookedMesaPolicy:
    file.options.refuse("normalizer", "head")
    config, state = file.saved["policy_config"], file.state
    _refuse_unknown(config, _CONFIG, "policy_config")
    activation = file.choose_activation(config.get("activation", "tanh"))
    layers = state.layers("net." if file.state.has(r"net\.") else "actor.net.", activation)
    if not layers:
        raise InputError("its model_state_dict has no net.* or actor.net.* weights.")
    values = state.layers("critic.net.", activation)
    values = values or file.take_entry("critic_state_dict").layers("net.", activation)
    file.state.drop(r"critic\.|log_std$")
    file.check_complete()
    critic = nn.Sequential(*values) if values else None
    return _policy(layers, config, file.saved, "Mesa checkpoint", critic)


def from_json(saved: Any, options: LoadOptions) -> HookedMesaPolicy:
    declared = saved.get("format") if isinstance(saved, dict) else None
    if declared != JSON_FORMAT:
        raise InputError(f"it is JSON, but its format is {declared!r}, not {JSON_FORMAT!r}.")
    options.refuse("normalizer", "head", "module", "obs_shape")
    activation = agreed_activation(saved["activation"], options.activation)
    _refuse_unknown(saved["normalization"], _STATISTICS, "normalization")
    modules: list[nn.Module] = []
    for layer in saved["layers"]:
        _refuse_unknown(layer, ("weight", "bias"), "list of layers")
        weight, bias = torch.tensor(layer["weight"]), torch.tensor(layer["bias"])
        modules += [linear(weight, bias), activation()]
    return _policy(modules[:-1], saved, saved["normalization"], "Mesa JSON")
