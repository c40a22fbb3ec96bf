"""The Mesa study's two formats: `.pt` checkpoints and `.policy.json` exports."""

from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.layers import State, linear, numbered_layers, refuse_non_mlp, under
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

JSON_FORMAT = "mesa-policy-json-v1"


def _policy(
    modules: list[nn.Module], config: State, statistics: State, kind: str
) -> HookedMesaPolicy:
    widths = [module.out_features for module in modules if isinstance(module, nn.Linear)]
    found = {"depth": len(widths) - 1, "hidden_size": widths[0], "act_dim": widths[-1]}
    for name, size in found.items():
        if config.get(name, size) != size:
            raise InputError(f"it declares {name} {config[name]}, but its weights have {size}.")
    if statistics["obs_mean"] is None or statistics["obs_std"] is None:
        raise InputError("its obs_mean or obs_std is empty.")
    tier = config.get("tier")
    return HookedMesaPolicy(
        nn.Sequential(*modules),
        statistics["obs_mean"],
        statistics["obs_std"],
        action_scale=float(config["action_scale"]),
        info=PolicyInfo(format=kind, tier=None if tier is None else str(tier).lower()),
    )


def from_checkpoint(saved: State, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("normalizer", "head")
    config, state = saved["policy_config"], saved["model_state_dict"]
    refuse_non_mlp(state)
    weights = under(state, "net.") or under(state, "actor.net.")
    if not weights:
        raise InputError("its model_state_dict has no net.* or actor.net.* weights.")
    activation = options.choose_activation(config.get("activation", "tanh"))
    return _policy(numbered_layers(weights, activation), config, saved, "Mesa checkpoint")


def from_json(saved: Any, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("normalizer", "head")
    declared = saved.get("format") if isinstance(saved, dict) else None
    if declared != JSON_FORMAT:
        raise InputError(f"it is JSON, but its format is {declared!r}, not {JSON_FORMAT!r}.")
    activation = options.choose_activation(saved["activation"])
    modules: list[nn.Module] = []
    for layer in saved["layers"]:
        modules += [
            linear(torch.tensor(layer["weight"]), torch.tensor(layer["bias"])),
            activation(),
        ]
    return _policy(modules[:-1], saved, saved["normalization"], "Mesa JSON")
