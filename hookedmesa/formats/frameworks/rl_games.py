"""rl_games's checkpoints, with the configs that it, IsaacGymEnvs and Isaac Lab keep."""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch
from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import Checkpoint, Distribution
from hookedmesa.formats.layers import (
    StateDict,
    UnknownLayoutError,
    ends,
    halves,
    layer_norm,
    linear,
)
from hookedmesa.formats.networks import Clamp, LogOfDeviation, Trunk, squashed_between
from hookedmesa.formats.normalizers import ByteEncoder, Normalizer, running_statistics
from hookedmesa.formats.options import activation_class
from hookedmesa.formats.side_files import Settings, read_settings, run_folders
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import DIVIDES_BYTES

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
    return file.state.has(r"a2c_network\.") or (is_sac and file.state.has(r"trunk\."))


def _find_params(file: Checkpoint) -> Settings:
    """A config of any name counts if it is the only one of rl_games's in its folder."""
    for folder in run_folders(file.path, 2):
        found = [read_settings(folder / n) for n in _USUAL_NAMES if (folder / n).is_file()]
        for path in [] if found else sorted(folder.glob("*.y*ml"))[:MAX_CONFIGS]:
            with suppress(InputError):
                found.append(read_settings(path))
        sections = [(each["train"] or each)["params"] for each in found]
        if len(ours := [params for params in sections if params["network"]]) == 1:
            return ours[0]
    return Settings()


def _fits(trunk: Trunk, rnn: nn.RNNBase, outputs_read: int) -> bool:
    """Whether the widths of its layers agree with their order, and with what is joined."""
    inputs, features = ends(trunk.layers)
    if not inputs:
        inputs = features = rnn.input_size // (1 + trunk.joins_input)
    reads = features + (inputs if trunk.joins_input else 0)
    gives = rnn.hidden_size + (inputs if trunk.joins_output else 0)
    after = ends(trunk.after) if trunk.after else (gives, gives)
    return (rnn.input_size, *after) == (reads, gives, outputs_read)


def _trunk(file: Checkpoint, role: str, outputs_read: int, network: Settings) -> Trunk:
    """`outputs_read` is the width that the output layer takes."""
    state, mlp = file.state, file.hidden_layers(f"{role}_mlp.")
    network["mlp"].check_widths("units", mlp)
    own = f"{role[0]}_" if file.state.has(r"a_rnn\.") else ""
    rnn = state.recurrent(f"{own}rnn.rnn.") or state.recurrent(f"{own}rnn.")
    if rnn is None:
        return Trunk(mlp)
    scales = state.take(f"{own}layer_norm.")
    norm = layer_norm(scales) if scales else None
    orders = list(product((False, True), repeat=3))
    if network:
        orders = [tuple(map(network["rnn"].flag, ("before_mlp", "concat_input", "concat_output")))]
    fitting: list[Trunk] = []
    for before_mlp, joins_input, joins_output in orders:
        first, last = ([], mlp) if before_mlp else (mlp, [])
        trunk = Trunk(first, rnn, last, norm, joins_input and not before_mlp, joins_output)
        if _fits(trunk, rnn, outputs_read) and trunk not in fitting:
            fitting.append(trunk)
    if len(fitting) != 1:
        raise InputError("its shapes do not show where its RNN goes. Put its own config beside it.")
    return fitting[0]


def _raw_clip(params: Settings, statistics: Normalizer) -> list[nn.Module]:
    """Isaac Lab's wrapper clips observations before they are normalised."""
    limit = params["env"].number("clip_observations", math.inf)
    mean, std = statistics.mean_or_0, statistics.std_or_1
    low, high = (torch.as_tensor((end - mean) / std) for end in (-limit, limit))
    bound = statistics.clip or math.inf
    if (low <= -bound).all() and (high >= bound).all():
        return []
    return [Clamp(low.clamp(-bound, bound), high.clamp(-bound, bound))]


def _activation_layer(settings: Settings, name: str) -> list[nn.Module]:
    kind = activation_class(settings.text(name) or "none")
    return [] if kind is nn.Identity else [kind()]


def _noise(state: StateDict, trunk: Trunk, params: Settings) -> Gaussian | None:
    model = params["model"].text("name") or _LOG_STD_MODELS[0]
    layers = _activation_layer(params["network"]["space"]["continuous"], "sigma_activation")
    if model == "continuous_a2c":
        layers.append(LogOfDeviation())
    if "sigma" in state:
        noise = Gaussian(nn.Sequential(*layers)(state.pop("sigma").float()[None]))
    else:
        noise = trunk.noise(state.linear("sigma"), *layers)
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
        others = "identity if its clip_actions was off, and tanh if that was its mu_activation"
        file.needs(f"{option('head', 'clip')} (rl_games's default; {others})")
    return head if file.options.head in (None, head.kind) else file.head_or(head.kind)


def _logits(file: Checkpoint, params: Settings) -> tuple[nn.Linear, ActionHead]:
    masked = params["config"].flag("use_action_masks")
    if "logits.weight" in file.state:
        return file.state.linear("logits"), ActionHead("argmax", masked=masked)
    groups: list[nn.Linear] = []
    while f"logits.{len(groups)}.weight" in file.state:
        groups.append(file.state.linear(f"logits.{len(groups)}"))
    if not groups:
        raise UnknownLayoutError("it has neither of rl_games's output layers, mu and logits.")
    joined = linear(torch.cat([g.weight for g in groups]), torch.cat([g.bias for g in groups]))
    return joined, ActionHead("argmax", sizes=[g.out_features for g in groups], masked=masked)


def _sac(file: Checkpoint, params: Settings, statistics: Normalizer) -> HookedMesaPolicy:
    *hidden, last = file.state.layers("trunk.", file.activation)
    params["network"]["mlp"].check_widths("units", hidden)
    trunk = Trunk(hidden, before=_raw_clip(params, statistics))
    (mean, spread), bounds = halves(last), params["network"].get("log_std_bounds")
    noise = trunk.noise(spread, *squashed_between(*bounds)) if bounds else None
    # Some versions rescale the tanh to the environment's bounds, and their files look the same.
    head = file.recorded_head(ActionHead("tanh"))
    return file.policy(trunk, [mean], head, statistics, distribution=noise)


def read(file: Checkpoint) -> HookedMesaPolicy:
    params, state = _find_params(file), file.state
    file.uses(params)
    network, custom = params["network"], False
    for kind, known in (("network", _NETWORKS), ("model", _MODELS)):
        if (name := params[kind].text("name") or known[0]) not in known and not custom:
            file.confirm_usual(kind, name)
            custom = True
    file.choose_activation(network["mlp"].text("activation"), "rl_games's configs mostly have elu")
    # Its empty Sequentials, and the activations that its config names.
    state.account_for(*state.without_weights(r"a2c_network\.(\w+_(cnn|mlp)|(mu|sigma|value)_act)"))
    inside = state.take("running_mean_std.")
    own = running_statistics(file.take_entry("running_mean_std") or inside)
    training = params["config"]
    normalises = training.get("normalize_input") and training.flag("normalize_input")
    statistics = file.normalizer(own, f"{params.path} has normalize_input" if normalises else None)
    if file.entry == "actor":
        return _sac(file, params, statistics)

    values = running_statistics(state.take("value_mean_std.") or file.take_entry("reward_mean_std"))
    state |= state.take("a2c_network.")
    file.state.drop(r"_disc_|_?amp_input_mean_std\.")
    # With a central critic, which reads privileged state, the network's own may be untrained.
    central = [file.saved.pop(name, None) for name in ("assymetric_vf_nets", "central_val_stats")]
    if file.state.has(r"actor_cnn\."):
        raise UnknownLayoutError("it has convolutions, and does not say how images are scaled.")
    if "mu.weight" in state:
        output, head = state.linear("mu"), _continuous_head(file, params, custom)
    else:
        output, head = _logits(file, params)
        file.recorded_head(head)
    separate, value = file.state.has(r"critic_mlp\.|c_rnn\."), state.linear("value")
    roles, clip = ["critic", "actor"] if separate else ["actor"], _raw_clip(params, statistics)
    trunks = [replace(_trunk(file, r, output.in_features, network), before=clip) for r in roles]
    unscaling = values.undoing() if values else []
    estimate = [value, *_activation_layer(network, "value_activation"), *unscaling]
    critic = trunks[0].critic(*estimate) if separate else trunks[0].shared_by(*estimate)
    after = _activation_layer(network["space"]["continuous"], "mu_activation")
    noise: Distribution = "default" if head.discrete else _noise(state, trunks[-1], params)
    usable = critic if value.out_features == 1 and not any(central) else None
    encoder = ByteEncoder(None, statistics.mean, statistics.std, statistics.clip)
    return file.policy(
        trunks[-1], [output, *after], head, encoder, usable, noise, training={DIVIDES_BYTES: True}
    )
