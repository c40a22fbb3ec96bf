"""rl_games's checkpoints, with the configs that it, IsaacGymEnvs and Isaac Lab keep."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import (
    Checkpoint,
    Distribution,
    head_named,
    running_statistics,
)
from hookedmesa.formats.frameworks.networks import (
    Log,
    Trunk,
    denormalising,
    squashed_between,
)
from hookedmesa.formats.frameworks.rl_games_trunk import raw_clip, trunk_of
from hookedmesa.formats.frameworks.settings import Settings, read_settings, run_folders
from hookedmesa.formats.layers import (
    Activation,
    UnknownLayoutError,
    halves,
    linear,
    numbered_layers,
    take,
    take_linear,
)
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import activation_class
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_USUAL_NAMES = ("agent.yaml", "config.yaml")
_NETWORKS = ("actor_critic", "soft_actor_critic", "amp")
_LOG_STD_MODELS = ("continuous_a2c_logstd", "continuous_amp")
_MODELS = (
    *(*_LOG_STD_MODELS, "continuous_a2c", "continuous_a2c_tanh"),
    *("discrete_a2c", "multi_discrete_a2c", "soft_actor_critic"),
)
MAX_CONFIGS = 20


def wrote(file: Checkpoint) -> bool:
    is_sac = file.entry == "actor" and "critic_target" in file.saved and "frame" in file.saved
    return file.has(r"a2c_network\.") or (is_sac and file.has(r"trunk\."))


def _find_config(file: Checkpoint) -> Settings:
    """A config of any name counts if it is the only one of rl_games's in its folder."""
    for folder in run_folders(file.path, 2):
        found = [read_settings(folder / n) for n in _USUAL_NAMES if (folder / n).is_file()]
        for path in [] if found else sorted(folder.glob("*.y*ml"))[:MAX_CONFIGS]:
            with suppress(InputError):
                found.append(read_settings(path))
        ours = [each for each in found if (each["train"] or each)["params"]["network"]]
        if len(ours) == 1:
            return ours[0]
    return Settings()


def _activation_layer(settings: Settings, name: str) -> list[nn.Module]:
    kind = activation_class(settings.text(name) or "none")
    return [] if kind is nn.Identity else [kind()]


def _noise(state: dict[str, Any], trunk: Trunk, params: Settings) -> Gaussian | None:
    model = params["model"].text("name") or _LOG_STD_MODELS[0]
    layers = _activation_layer(params["network"]["space"]["continuous"], "sigma_activation")
    layers += [Log()] * (model == "continuous_a2c")
    if "sigma" in state:
        noise = Gaussian(nn.Sequential(*layers)(state.pop("sigma").float()[None]))
    else:
        noise = Gaussian(trunk.shared_by(take_linear(state, "sigma"), *layers))
    # This model squashes its samples, though its player does not squash the mean.
    return None if model == "continuous_a2c_tanh" else noise


def _continuous_head(file: Checkpoint, params: Settings, custom: bool) -> ActionHead:
    # Isaac Lab's wrapper clips to this, and gives it to the player as the bounds.
    limit = params["env"].number("clip_actions", math.inf)
    low, high = (None, None) if limit == math.inf else (-limit, limit)
    if params["config"].flag("clip_actions", True):
        head = ActionHead("clip", low, high, unit_clip=True)
    else:
        head = ActionHead() if limit == math.inf else ActionHead("clip", low, high)
    if params and not custom:
        return file.recorded_head(head)
    if not params and file.options.head is None:
        file.notes.append(
            "No config was found, so actions are clipped to ±1 and rescaled, as rl_games does by "
            f"default. If clip_actions was off, pass {option('head', 'identity')}."
        )
    return head if file.options.head in (None, head.kind) else head_named(str(file.options.head))


def _logits(file: Checkpoint, params: Settings) -> tuple[nn.Linear, ActionHead]:
    masked = params["config"].flag("use_action_masks")
    if "logits.weight" in file.state:
        return take_linear(file.state, "logits"), ActionHead("argmax", masked=masked)
    groups: list[nn.Linear] = []
    while f"logits.{len(groups)}.weight" in file.state:
        groups.append(take_linear(file.state, f"logits.{len(groups)}"))
    if not groups:
        raise UnknownLayoutError("it has neither of rl_games's output layers, mu and logits.")
    joined = linear(torch.cat([g.weight for g in groups]), torch.cat([g.bias for g in groups]))
    return joined, ActionHead("argmax", sizes=[g.out_features for g in groups], masked=masked)


def _sac(
    file: Checkpoint, network: Settings, activation: Activation, statistics: Normalizer
) -> HookedMesaPolicy:
    *hidden, last = numbered_layers(take(file.state, "trunk."), activation)
    network["mlp"].check_widths("units", hidden)
    trunk, (mean, spread), bounds = Trunk(hidden), halves(last), network.get("log_std_bounds")
    noise = Gaussian(trunk.shared_by(spread, *squashed_between(*bounds))) if bounds else None
    head = file.recorded_head(ActionHead("tanh", -1, 1))
    return file.policy(trunk, [mean], head, statistics, distribution=noise)


def read(file: Checkpoint) -> HookedMesaPolicy:
    config = _find_config(file)
    file.uses(config)
    params, state = (config["train"] or config)["params"], file.state
    network, custom = params["network"], False
    for kind, known in (("network", _NETWORKS), ("model", _MODELS)):
        if (name := params[kind].text("name") or known[0]) not in known and not custom:
            file.confirm_usual(kind, name)
            custom = True
    activation = file.activation(
        network["mlp"].text("activation"), "rl_games's configs mostly have elu"
    )
    inside = take(state, "running_mean_std.")
    own = running_statistics(file.take_entry("running_mean_std") or inside)
    normalises = params["config"].get("normalize_input") and params["config"].flag(
        "normalize_input"
    )
    statistics = file.normalizer(own, f"{config.path} has normalize_input" if normalises else None)
    if file.entry == "actor":
        return _sac(file, network, activation, statistics)

    values = running_statistics(
        take(state, "value_mean_std.") or file.take_entry("reward_mean_std")
    )
    state |= take(state, "a2c_network.")
    file.drop(r"_disc_|_?amp_input_mean_std\.")
    # With a central critic, which reads privileged state, the network's own may be untrained.
    central = [file.saved.pop(name, None) for name in ("assymetric_vf_nets", "central_val_stats")]
    if file.has(r"actor_cnn\."):
        raise UnknownLayoutError("it has convolutions, and does not say how images are scaled.")
    output, head = (
        (take_linear(state, "mu"), _continuous_head(file, params, custom))
        if "mu.weight" in state
        else _logits(file, params)
    )
    if head.discrete:
        file.recorded_head(head)
    separate, value = file.has(r"critic_mlp\.|c_rnn\."), take_linear(state, "value")
    clip = raw_clip(params, statistics)
    trunks = [
        trunk_of(state, role, output.in_features, network, activation)
        for role in ["critic"] * separate + ["actor"]
    ]
    trunks = [replace(each, before=clip) for each in trunks]
    estimate = [value, *_activation_layer(network, "value_activation"), *denormalising(values)]
    critic = trunks[0].critic(*estimate) if separate else trunks[0].shared_by(*estimate)
    after = _activation_layer(network["space"]["continuous"], "mu_activation")
    noise: Distribution = "default" if head.discrete else _noise(state, trunks[-1], params)
    usable = value.out_features == 1 and not any(central)
    return file.policy(
        trunks[-1], [output, *after], head, statistics, critic if usable else None, noise
    )
