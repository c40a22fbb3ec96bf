"""rsl_rl's checkpoints, as legged_gym and Isaac Lab write them: actors, students and critics."""

from typing import Any

import numpy as np
import torch
from torch import nn

from hookedmesa.formats.frameworks.checkpoint import (
    OWN_STATISTICS,
    Checkpoint,
    as_numbers,
)
from hookedmesa.formats.frameworks.networks import (
    Affine,
    Residual,
    Trunk,
)
from hookedmesa.formats.frameworks.rsl_rl_actions import acting
from hookedmesa.formats.frameworks.settings import Settings, find_settings
from hookedmesa.formats.layers import (
    Activation,
    State,
    UnknownLayoutError,
    batch_norm,
    filled,
    linear_layers,
    numbered_layers,
    recurrent_layer,
    take,
    take_linear,
)
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import activation_class
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

EPSILON = 0.01
_USUAL = "rsl_rl's default is elu"


def wrote(file: Checkpoint) -> bool:
    if file.entry in ("actor_state_dict", "student_state_dict"):
        return file.has(r"mlp\.") and (
            "iter" in file.saved or file.has(r"(log_)?std$|distribution\.")
        )
    # Many hand-written agents have `actor` and `log_std` too.
    runner = {"iter", "infos"} <= set(file.saved) or "obs_norm_state_dict" in file.saved
    marked = runner or file.has(r"std$|memory_[as]\.rnn\.|\w+_obs_normalizer\._mean$")
    return marked and file.has(r"(actor|student)\.0\.weight")


def _as_version_4(state: dict[str, Any], role: str) -> dict[str, Any]:
    """One role's part of an older state dict, under the names that later versions give it."""
    names = {f"{role}.": "mlp.", f"memory_{role[0]}.": "rnn."}
    names[f"{role}_obs_normalizer."] = "obs_normalizer."
    return {new + k: v for old, new in names.items() for k, v in take(state, old).items()}


def _statistics(state: State) -> Normalizer | None:
    if not state:
        return None
    mean, std = (as_numbers(state[name]).flatten() for name in ("_mean", "_std"))
    return Normalizer(OWN_STATISTICS, mean, std + EPSILON)


def _residual_mlp(state: dict[str, Any]) -> list[nn.Module]:
    layers = [batch_norm(take(state, "mlp.input_norm.")), take_linear(state, "mlp.input_layer")]
    while block := take(state, f"mlp.blocks.{len(layers) - 2}."):
        steps = [
            (take_linear(block, f"linear{n}"), batch_norm(take(block, f"norm{n}.")), nn.ReLU())
            for n in (1, 2)
        ]
        layers.append(Residual(*steps[0], *steps[1]))
        state |= block
    norm = take(state, "mlp.output_norm.")
    layers.append(filled(nn.RMSNorm(len(norm["weight"]), 1e-6, device="meta"), norm))
    return [*layers, take_linear(state, "mlp.output_layer")]


def _network(state: dict[str, Any], activation: Activation) -> tuple[Trunk, nn.Module]:
    residual = "mlp.input_layer.weight" in state
    *hidden, last = (
        _residual_mlp(state) if residual else numbered_layers(take(state, "mlp."), activation)
    )
    return Trunk((), recurrent_layer(take(state, "rnn.rnn.")), hidden), last


def _inputs(trunk: Trunk, last: nn.Module) -> int:
    return trunk.rnn.input_size if trunk.rnn else linear_layers([*trunk.after, last])[0].in_features


def _critic(
    state: dict[str, Any], activation: Activation, inputs: int, actors: Normalizer
) -> Branch | None:
    """None if it reads other observations than the actor, as a privileged critic does."""
    own = _statistics(take(state, "obs_normalizer."))
    if "mlp.0.weight" not in state:
        return None
    trunk, last = _network(state, activation)
    if state or _inputs(trunk, last) != inputs or linear_layers([last])[0].out_features != 1:
        return None
    (mean, std), (its_mean, its_std) = (
        (np.zeros(inputs), np.ones(inputs))
        if each is None or each.mean is None
        else (each.mean, each.std)
        for each in (actors, own)
    )
    assert std is not None and its_std is not None
    if np.allclose(mean, its_mean) and np.allclose(std, its_std):
        return trunk.critic(last)
    if own is not None and actors.mean is not None:
        return None
    renormalise = Affine(torch.tensor(std / its_std), torch.tensor((mean - its_mean) / its_std))
    return Trunk([renormalise], trunk.rnn, trunk.after).critic(last)


def read(file: Checkpoint) -> HookedMesaPolicy:
    role = "student" if file.has(r"student\.") or file.entry == "student_state_dict" else "actor"
    critic = file.take_entry("critic_state_dict") if file.has(r"mlp\.") else {}
    if not file.has(r"mlp\."):
        critic = _as_version_4(file.state, "critic")
        file.state |= _as_version_4(file.state, role)
        file.drop(r"teacher(_obs_normalizer)?\.|memory_t\.")
    # Version 2 keeps its statistics apart. A critic without observations of its own shares them.
    shared = {f"obs_normalizer.{k}": v for k, v in file.take_entry("obs_norm_state_dict").items()}
    file.state |= shared
    critic |= shared
    for name in ("critic_obs_norm_state_dict", "privileged_obs_norm_state_dict"):
        if (apart := file.take_entry(name)) and apart["_mean"].any():
            critic |= {f"obs_normalizer.{key}": value for key, value in apart.items()}

    run = find_settings(file.path, ["agent.yaml"], levels=1)
    file.uses(run)
    # The top level's class_name is the runner's.
    settings = run | Settings({"class_name": None}) | run["policy"] | run[role]
    residual = file.has(r"mlp\.input_layer\.")
    if settings["network_cfg"] and not residual:
        raise UnknownLayoutError(f"{run.path} gives it a network of its own (network_cfg).")
    activation = nn.ReLU if residual else file.activation(settings.text("activation"), _USUAL)
    trunk, last = _network(file.state, activation)
    for name in () if residual else (f"{role}_hidden_dims", "hidden_dims"):
        settings.check_widths(name, trunk.after)
    switches = ("empirical_normalization", f"{role}_obs_normalization", "obs_normalization")
    # Where a later switch is set, the old one no longer counts.
    switch = next((s for s in reversed(switches) if settings.get(s) not in (None, {})), None)
    evidence = f"{run.path} turns normalisation on" if switch and settings.flag(switch) else None
    statistics = file.normalizer(_statistics(take(file.state, "obs_normalizer.")), evidence)

    output, head, noise = acting(file, settings, trunk, last)
    groups = run["obs_groups"]
    own_groups = groups.get("critic") not in (None, groups.get("actor") or groups.get("policy"))
    named = run["critic"].text("activation")
    value = (
        None
        if own_groups or (residual and not named)
        else _critic(
            critic,
            activation_class(named) if named else activation,
            _inputs(trunk, last),
            statistics,
        )
    )
    return file.policy(trunk, output, head, statistics, value, noise)
