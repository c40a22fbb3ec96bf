"""Sample Factory 2's checkpoints, with their config.json."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.frameworks.checkpoint import (
    Checkpoint,
    Distribution,
    encoder_of,
    head_named,
    running_statistics,
)
from hookedmesa.formats.frameworks.images import impala_stage, strided
from hookedmesa.formats.frameworks.networks import Affine, Clamp, Trunk
from hookedmesa.formats.frameworks.settings import Settings, find_settings
from hookedmesa.formats.layers import (
    Activation,
    UnknownLayoutError,
    halves,
    hidden_layers,
    recurrent_layer,
    take,
    take_linear,
)
from hookedmesa.formats.networks import ByKey
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_KERNELS = {
    "convnet_simple": ((8, 4), (4, 2), (3, 2)),
    "convnet_impala": ((8, 4), (4, 2)),
    "convnet_atari": ((8, 4), (4, 2), (3, 1)),
}
_STATISTICS = "obs_normalizer.running_mean_std.running_mean_std."
_LOG_STD_RANGE = math.log(1e-4), math.log(1e4)
_CHOICES = "argmax for discrete actions, or identity or clip for continuous ones"


def wrote(file: Checkpoint) -> bool:
    return file.has(r"action_parameterization\.distribution_linear\.")


def _encoder_layers(
    state: dict[str, Any], config: Settings, activation: Activation
) -> list[nn.Module]:
    """Those for one key of the observation."""
    state |= take(state, "enc.")
    if "conv_head.0.weight" not in state:
        layers = hidden_layers(take(state, "mlp_head."), activation)
        config.check_widths("encoder_mlp_layers", layers)
        return layers
    kind = config.text("encoder_conv_architecture")
    if kind is None:
        raise InputError("its strides and pixel scale are in config.json, which was not found.")
    if kind in _KERNELS:
        layers = strided(state, "conv_head", _KERNELS[kind], activation)
    elif kind == "resnet_impala":
        layers = []
        for at in (0, 4, 8):
            inner = [f"conv_head.{at + b}.res_block_core.{c}" for b in (2, 3) for c in (1, 3)]
            layers += impala_stage(state, f"conv_head.{at}", inner, activation)
        layers += [activation(), nn.Flatten()]
    else:
        raise config.not_understood("encoder_conv_architecture")
    return [*layers, *hidden_layers(take(state, "mlp_layers."), activation)]


def _keys(file: Checkpoint) -> list[str]:
    """Those of the observation, in the order in which their features are joined."""
    if file.has(r"(actor_)?encoder\.basic_encoder\."):
        return ["obs", *["measurements"] * file.has(r"(actor_)?encoder\.measurements_head\.")]
    pattern = rf"(?:(?:actor_)?encoder\.encoders\.|{re.escape(_STATISTICS)})([^.]+)\."
    return sorted({found[1] for key in file.state if (found := re.match(pattern, key))}) or ["obs"]


def _trunk(
    file: Checkpoint, role: str, keys: list[str], config: Settings, activation: Activation
) -> Trunk:
    parts, state = {}, file.state
    for key in keys:
        # The encoder of the ViZDoom examples names its two parts itself.
        measured = take(state, f"{role}encoder.measurements_head.") if key != "obs" else {}
        own = take(state, f"{role}encoder.encoders.{key}.") or take(
            state, f"{role}encoder.basic_encoder."
        )
        parts[key] = hidden_layers(measured, activation) or _encoder_layers(own, config, activation)
        if own:
            raise UnknownLayoutError(f"its encoder has a part that is not understood ({min(own)}).")
    by_key = {key: nn.Sequential(*own) for key, own in parts.items()}
    layers = parts[keys[0]] if len(keys) == 1 else [ByKey(by_key, numbered=True)]
    decoder = hidden_layers(take(state, f"{role}decoder.mlp."), activation)
    config.check_widths("decoder_mlp_layers", decoder)
    return Trunk(layers, recurrent_layer(take(state, f"{role}core.core.")), decoder)


def _encoder(file: Checkpoint, keys: list[str], config: Settings) -> Encoder:
    shift, scale = config.number("obs_subtract_mean", 0), config.number("obs_scale", 1)
    found = {key: running_statistics(take(file.state, f"{_STATISTICS}{key}.")) for key in keys}
    shapes = {k: s.mean.shape for k, s in found.items() if s is not None and s.mean is not None}
    if (shift, scale) != (0, 1) and "obs" in keys:
        own = found["obs"] or Normalizer(None, np.zeros(()), np.ones(()))
        assert own.mean is not None and own.std is not None
        mean, std = np.asarray(shift + scale * own.mean), np.asarray(scale * own.std)
        found["obs"] = Normalizer(own.note, mean, std, own.clip)
    evidence = f"{config.path} has normalize_input" if config.flag("normalize_input") else None
    chosen = file.normalizer(next(filter(None, found.values()), None), evidence)
    parts = {
        key: encoder_of(
            chosen if len(keys) == 1 else found[key] or Normalizer(),
            shapes[key] if len(shapes.get(key, ())) == 3 else None,
        )
        for key in keys
    }
    return parts[keys[0]] if len(keys) == 1 else DictEncoder(parts)


def _softmax_sizes(optimizer: Any, layer: nn.Linear) -> list[int] | None:
    """The sizes of the softmaxes over the outputs: none for a Gaussian, and None if unclear.

    Nothing records the action space. But adding a constant to a softmax's logits changes
    nothing, so their gradients sum to zero, and so does the optimizer's average of them.
    """
    slots = optimizer.get("state") if isinstance(optimizer, Mapping) else None
    averages = [slot.get("exp_avg") for slot in (slots or {}).values()]
    rows = next((a for a in reversed(averages) if a is not None and a.ndim == 2), None)
    if rows is None or rows.shape != layer.weight.shape or not rows.isfinite().all():
        return None
    rows, sizes, start = rows.double(), [], 0
    totals, norms = rows.cumsum(dim=0), rows.norm(dim=1).tolist()
    largest = 0.0
    for index, norm in enumerate(norms):
        largest = max(largest, norm)
        if (totals[index] - (totals[start - 1] if start else 0)).norm() < 1e-3 * largest:
            sizes.append(index + 1 - start)
            start, largest = index + 1, 0.0
    imbalance = float(totals[-1].norm())
    if imbalance < 1e-3 * max(norms):
        # An action that is never taken has no gradient, and can only lengthen the last group.
        return [*sizes[:-1], len(rows) - sum(sizes[:-1])]
    return [] if not sizes and imbalance > 0.05 * max(norms) else None


def _acting(
    file: Checkpoint, trunk: Trunk, config: Settings
) -> tuple[list[nn.Module], ActionHead, Distribution]:
    """The output layers, the head and the noise."""
    layer = take_linear(file.state, "action_parameterization.distribution_linear")
    log_std = file.state.pop("action_parameterization.learned_stddev", None)
    sizes = [] if log_std is not None else _softmax_sizes(file.saved.get("optimizer"), layer)
    if file.options.head is not None or sizes is None:
        known = ("argmax",) * (sizes != []) + ("identity", "clip") * (not sizes)
        head = head_named(file.head_name(_CHOICES, known))
    else:
        head = (
            ActionHead("argmax", sizes=sizes if len(sizes) > 1 else None) if sizes else ActionHead()
        )
    if head.discrete:
        return [layer], head, "default"
    if log_std is None:
        mean, spread = halves(layer)
        return [mean], head, Gaussian(trunk.shared_by(spread, Clamp(*_LOG_STD_RANGE)))
    scale = config.number("continuous_tanh_scale", 0)
    squash = [Affine(1 / scale), nn.Tanh(), Affine(scale)] if scale > 0 else []
    return [layer, *squash], head, Gaussian(log_std.clamp(*_LOG_STD_RANGE))


def read(file: Checkpoint) -> HookedMesaPolicy:
    # Milestones lie one folder deeper than other checkpoints.
    levels = 3 if file.path.absolute().parent.name == "milestones" else 2
    config = find_settings(file.path, ["config.json", "cfg.json"], levels)
    file.uses(config)
    if not config:
        file.notes.append("Without config.json, obs_scale and the like have their defaults.")
    activation = file.activation(config.text("nonlinearity"), "Sample Factory's default is elu")
    keys, separate = _keys(file), file.has(r"actor_(encoder|core|decoder)\.")
    trunk = _trunk(file, "actor_" * separate, keys, config, activation)
    value = take_linear(file.state, "critic_linear")
    critic = (
        _trunk(file, "critic_", keys, config, activation).critic(value)
        if separate
        else trunk.shared_by(value)
    )
    if take(file.state, "returns_normalizer."):
        file.notes.append("Its values are in the units of its normalised returns.")
    output, head, noise = _acting(file, trunk, config)
    return file.policy(trunk, output, head, _encoder(file, keys, config), critic, noise)
