"""Sample Factory 2's checkpoints, with their config.json."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import NATURE_CNN, Checkpoint, Distribution
from hookedmesa.formats.layers import StateDict, halves
from hookedmesa.formats.networks import ByKey, Clamp, ScaleShift, Trunk
from hookedmesa.formats.normalizers import Normalizer, running_statistics
from hookedmesa.formats.options import head_named
from hookedmesa.formats.side_files import Settings, find_settings
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_KERNELS = {
    "convnet_simple": ((8, 4), (4, 2), (3, 2)),
    "convnet_impala": ((8, 4), (4, 2)),
    "convnet_atari": NATURE_CNN,
}
_STATISTICS = "obs_normalizer.running_mean_std.running_mean_std."
_LOG_STD_RANGE = math.log(1e-4), math.log(1e4)
_CHOICES = "argmax or argmax:3,2 for discrete actions, and identity or clip for continuous ones"
# These are there even when they are empty, or an Identity.
_OPTIONAL = r"(actor_|critic_)?(core|decoder(\.mlp)?)|\w+_normalizer[\w.]*|.*\.mlp_(head|layers)"


def wrote(file: Checkpoint) -> bool:
    return file.state.has(r"action_parameterization\.distribution_linear\.")


def _encoder_layers(file: Checkpoint, state: StateDict, config: Settings) -> list[nn.Module]:
    """Those for one key of the observation."""
    state |= state.take("enc.")
    if "conv_head.0.weight" not in state:
        layers = file.hidden_layers("mlp_head.", state)
        config.check_widths("encoder_mlp_layers", layers)
        return layers
    kind = config.text("encoder_conv_architecture")
    if kind in _KERNELS:
        layers = file.convolutions(state, "conv_head", _KERNELS[kind])
    elif kind == "resnet_impala":
        layers = []
        for at in (0, 4, 8):
            blocks = [f"conv_head.{at + block}.res_block_core" for block in (2, 3)]
            inner = [f"{block}.{index}" for block in blocks for index in (1, 3)]
            layers += file.impala_stage(state, f"conv_head.{at}", inner)
            activations = [f"{block}.{index}" for block in blocks for index in (0, 2)]
            file.expect(f"conv_head.{at + 1}", *activations, state=state)
        file.expect("conv_head.12", state=state)
        layers += [file.activation(), nn.Flatten()]
    else:
        raise InputError("its strides need a known encoder_conv_architecture in config.json.")
    return [*layers, *file.hidden_layers("mlp_layers.", state)]


def _keys(file: Checkpoint) -> list[str]:
    """Those of the observation, in the order in which their features are joined."""
    if file.state.has(r"(actor_)?encoder\.basic_encoder\."):
        measures = file.state.has(r"(actor_)?encoder\.measurements_head\.")
        return ["obs", "measurements"] if measures else ["obs"]
    pattern = rf"(?:(?:actor_)?encoder\.encoders\.|{re.escape(_STATISTICS)})([^.]+)\."
    return sorted({found[1] for key in file.state if (found := re.match(pattern, key))}) or ["obs"]


def _trunk(file: Checkpoint, role: str, keys: list[str], config: Settings) -> Trunk:
    parts, state = {}, file.state
    for key in keys:
        # The encoder of the ViZDoom examples names its two parts itself.
        measured = file.hidden_layers(f"{role}encoder.measurements_head.") if key != "obs" else []
        own = state.take(f"{role}encoder.encoders.{key}.")
        own = own or state.take(f"{role}encoder.basic_encoder.")
        parts[key] = measured or _encoder_layers(file, own, config)
        state |= own
    by_key = {key: nn.Sequential(*own) for key, own in parts.items()}
    layers = parts[keys[0]] if len(keys) == 1 else [ByKey(by_key, numbered=True)]
    decoder = file.hidden_layers(f"{role}decoder.mlp.")
    config.check_widths("decoder_mlp_layers", decoder)
    return Trunk(layers, state.recurrent(f"{role}core.core."), decoder)


def _encoder(file: Checkpoint, keys: list[str], config: Settings) -> Encoder:
    shift, scale = config.number("obs_subtract_mean", 0), config.number("obs_scale", 1)
    found = {key: running_statistics(file.state.take(f"{_STATISTICS}{key}.")) for key in keys}
    images = {k: s.mean_or_0.shape for k, s in found.items() if s and s.mean_or_0.ndim == 3}
    if (shift, scale) != (0, 1) and "obs" in keys:
        own = found["obs"] or Normalizer()
        mean, std = np.asarray(shift + scale * own.mean_or_0), np.asarray(scale * own.std_or_1)
        found["obs"] = replace(own, mean=mean, std=std)
    evidence = f"{config.path} has normalize_input" if config.flag("normalize_input") else None
    chosen = file.normalizer(next(filter(None, found.values()), None), evidence)
    if len(keys) == 1:
        return chosen.encoder(images.get(keys[0]))
    if chosen.mean is not None and not any(found.values()):
        raise InputError(f"it takes a Dict, and {option('normalizer')} is for one array.")
    return DictEncoder({k: (found[k] or Normalizer()).encoder(images.get(k)) for k in keys})


def _has_no_softmax(optimizer: Any, layer: nn.Linear) -> bool:
    """Whether the optimizer's state rules out a discrete action.

    Adding a constant to a softmax's logits changes nothing, so their gradients sum to zero, and so
    do the optimizer's averages of them. If no run of outputs has such a sum, none are logits.
    """
    slots = (optimizer or {}).get("state", {}).values()
    averages = [slot["exp_avg"].double() for slot in slots if "exp_avg" in slot]
    rows = next((each for each in reversed(averages) if each.ndim == 2), None)
    if rows is None or rows.shape != layer.weight.shape or len(rows) % 2:
        return False
    sums = torch.pdist(nn.functional.pad(rows, (0, 0, 1, 0)).cumsum(dim=0))
    # Rounding leaves a softmax's sum far below this.
    return bool(sums.min() > max(1e-6, 1e-3 * float(sums.max())))


def _acting(
    file: Checkpoint, trunk: Trunk, config: Settings
) -> tuple[list[nn.Module], ActionHead, Distribution]:
    """The output layers, the head and the noise."""
    layer = file.state.linear("action_parameterization.distribution_linear")
    log_std = file.state.pop("action_parameterization.learned_stddev", None)
    continuous = log_std is not None or _has_no_softmax(file.saved.get("optimizer"), layer)
    known = ("identity", "clip") if continuous else ("argmax", "identity", "clip")
    settled = continuous and file.options.head is None
    head = ActionHead() if settled else head_named(file.head_name(_CHOICES, known))
    if head.discrete:
        return [layer], head, "default"
    if log_std is None:
        mean, spread = halves(layer)
        return [mean], head, trunk.noise(spread, Clamp(*_LOG_STD_RANGE))
    scale = config.number("continuous_tanh_scale", 0)
    squash = [ScaleShift(1 / scale), nn.Tanh(), ScaleShift(scale)] if scale > 0 else []
    return [layer, *squash], head, Gaussian(log_std.clamp(*_LOG_STD_RANGE))


def read(file: Checkpoint) -> HookedMesaPolicy:
    # Milestones lie one folder deeper than other checkpoints.
    levels = 3 if file.path.absolute().parent.name == "milestones" else 2
    config = find_settings(file.path, ["config.json", "cfg.json"], levels)
    file.uses(config)
    # A key whose encoder is empty shows only among the modules without weights.
    keys = _keys(file)
    file.state.account_for(*file.state.without_weights(_OPTIONAL))
    file.choose_activation(config.text("nonlinearity"), "Sample Factory's default is elu")
    separate = file.state.has(r"actor_(encoder|core|decoder)\.")
    if config.path is None and ("obs" in keys or file.state.has(r".*\.learned_stddev")):
        raise InputError(
            "its config.json was not found, and obs_scale, obs_subtract_mean and "
            "continuous_tanh_scale there change the actions. Put the run's beside it, or one that "
            "holds only {} if it had Sample Factory's defaults."
        )
    trunk = _trunk(file, "actor_" if separate else "", keys, config)
    value = file.state.linear("critic_linear")
    critic = trunk.shared_by(value)
    if separate:
        critic = _trunk(file, "critic_", keys, config).critic(value)
    if file.state.take("returns_normalizer."):
        file.notes.append("Its values are in the units of its normalised returns.")
    output, head, noise = _acting(file, trunk, config)
    return file.policy(trunk, output, head, _encoder(file, keys, config), critic, noise)
