"""CleanRL's agents, and those of train-procgen-pfrl and torch-ac: each is told by the names that
its script gives its layers."""

import math
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from torch import nn

from hookedmesa.formats.frameworks.checkpoint import NATURE_CNN, Checkpoint
from hookedmesa.formats.layers import StateDict, UnknownLayoutError, ends
from hookedmesa.formats.networks import ExpectedValue, QFunction, Trunk, squashed_between
from hookedmesa.formats.normalizers import Normalizer, read_normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import Encoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, NORMALIZED

SUFFIX = ".cleanrl_model"
_NATURE_FEATURES = 64 * 7 * 7
_OBSERVATION_CLIP = 10.0
_RELU, _TANH = "CleanRL's default here is relu", "CleanRL's default here is tanh"


def wrote(file: Checkpoint) -> bool:
    """`actor` and `network` are common names, so a plain MLP needs CleanRL's suffix too."""
    keys = set(file.state)
    marks = [
        {"action_scale", "fc1.weight"},
        {"actor_mean.0.weight", "actor_logstd"},
        {"conv.4.weight", "fc_logits.weight"},
        {"network.0.weight", "atoms"},
        {"network.2.res_block1.conv0.weight"},
    ]
    if file.path.suffix == SUFFIX:
        marks += [{"network.0.weight"}, {"actor.0.weight", "critic.0.weight"}]
    return any(mark <= keys for mark in marks) or _looks_at_frames(file)


def _looks_at_frames(file: Checkpoint) -> bool:
    return "network.0.weight" in file.state and file.state["network.0.weight"].ndim == 4


def _off_policy(file: Checkpoint) -> HookedMesaPolicy:
    """DDPG, TD3 and SAC."""
    file.choose_activation(usual=_RELU)
    state, noise, critic = file.state, None, None
    trunk = Trunk(file.activated([state.linear("fc1"), state.linear("fc2")]))
    mean = state.linear("fc_mu" if "fc_mu.weight" in state else "fc_mean")
    if "fc_logstd.weight" in state:
        noise = trunk.noise(state.linear("fc_logstd"), *squashed_between(-5, 2))
    q = file.take_entry("qf1")
    if set(q) == {f"fc{n}.{p}" for n in "123" for p in ("weight", "bias")}:
        value = nn.Sequential(*file.activated([q.linear("fc1"), q.linear("fc2")]), q.linear("fc3"))
        # With bounds of ±1 it takes the action as it is sent, as CleanRL's critics do.
        critic = Branch(QFunction([], [value], -1, 1), (NORMALIZED, ACTION))
    scale, centre = (state.pop(name).float().flatten() for name in ("action_scale", "action_bias"))
    low, high = ((centre + sign * scale).expand(mean.out_features).numpy() for sign in (-1, 1))
    head = file.recorded_head(ActionHead("tanh", low, high))
    statistics, space = file.normalizer(), spaces.Box(low, high)
    return file.policy(trunk, [mean], head, statistics, critic, noise, action_space=space)


def _ppo(file: Checkpoint) -> HookedMesaPolicy:
    """Its actor and its critic are separate MLPs."""
    continuous = "actor_mean.0.weight" in file.state
    values = file.state.layers("critic.", file.choose_activation(usual=_TANH))
    actor = file.output_layers("actor_mean." if continuous else "actor.")
    critic = Trunk().critic(*values) if ends(values) == (ends(actor)[0], 1) else None
    if not continuous:
        head = file.any_head() if ends(actor)[1] == 1 else file.head_or("argmax")
        return file.policy(Trunk(), actor, head, file.normalizer(), critic)
    beside = file.path.with_name(f"{file.path.name}.norm_stats.npz")
    own = read_normalizer(beside) if file.options.normalizer is None and beside.is_file() else None
    statistics = file.normalizer(own, "CleanRL's continuous PPO trains on normalised observations")
    if statistics.mean is not None and statistics.clip is None:
        statistics = replace(statistics, clip=_OBSERVATION_CLIP)
    head, noise = file.head_or("clip"), Gaussian(file.state.pop("actor_logstd"))
    return file.policy(Trunk(), actor, head, statistics, critic, noise)


def _pixel_encoder(file: Checkpoint, image: tuple[int, ...]) -> Encoder:
    """For a network that divides its image by 255, unless the user says otherwise."""
    usual = Normalizer(std=np.array(255.0)) if file.options.normalizer is None else None
    return file.normalizer(usual).encoder(image)


def _procgen_trunk(file: Checkpoint, name: str, hidden: str) -> tuple[list[nn.Module], Encoder]:
    """IMPALA's network as Procgen agents name it, for a square image."""
    state, layers, last = file.state, list[nn.Module](), file.state.linear(hidden)
    channels = state[f"{name}.0.conv.weight"].shape[1]
    side = 8 * math.isqrt(last.in_features // len(state[f"{name}.2.conv.weight"]))
    file.state.drop(rf"{name}\.\d\.max_pool2d\.")
    for stage in range(3):
        inner = [f"{name}.{stage}.res_block{b}.conv{c}" for b in range(2) for c in range(2)]
        layers += file.impala_stage(state, f"{name}.{stage}.conv", inner)
    layers += [nn.Flatten(), file.activation(), last, file.activation()]
    return layers, _pixel_encoder(file, (channels, side, side))


def _atari(file: Checkpoint, convolutions: str, hidden: str) -> tuple[list[nn.Module], Encoder]:
    frames, layer = file.state[f"{convolutions}.0.weight"].shape[1], file.state.linear(hidden)
    # The multi-agent script has six channels, and scales only four of them.
    if layer.in_features != _NATURE_FEATURES or frames > 4:
        raise UnknownLayoutError("its convolutions are not those of CleanRL's Atari agents.")
    layers = [*file.convolutions(file.state, convolutions, NATURE_CNN), layer, file.activation()]
    return layers, _pixel_encoder(file, (frames, 84, 84))


def _with_trunk(file: Checkpoint) -> HookedMesaPolicy:
    """DQN, C51, and the PPO and SAC agents that look at images."""
    state, activation = file.state, file.choose_activation(usual=_RELU)
    if "fc_logits.weight" in state:
        layers, encoder = _atari(file, "conv", "fc1")
        return file.policy(Trunk(layers), [state.linear("fc_logits")], file.argmax(), encoder)
    if file.state.has(r"network\.0\.conv\."):
        layers, encoder = _procgen_trunk(file, "network", "network.5")
        file.expect("network.3", "network.4", "network.6")
    elif _looks_at_frames(file) and "network.7.weight" in state:
        layers, encoder = _atari(file, "network", "network.7")
        file.expect("network.6", "network.8")
    elif "actor.weight" in state:
        layers, encoder = file.hidden_layers("network."), file.normalizer().encoder()
    else:
        layers, encoder = state.layers("network.", activation), file.normalizer().encoder()
    if "actor.weight" in state:
        trunk = Trunk(layers, state.recurrent("lstm."))
        critic = trunk.shared_by(state.linear("critic"))
        # PPG's second value head only trains the trunk.
        file.state.drop(r"aux_critic\.")
        return file.policy(trunk, [state.linear("actor")], file.argmax(), encoder, critic)
    if "network.9.weight" in state:
        layers.append(state.linear("network.9"))
    if "atoms" in state:
        layers.append(ExpectedValue(state.pop("atoms")))
    return file.policy(Trunk(), layers, file.head_or("argmax"), encoder, distribution=None)


def read(file: Checkpoint) -> HookedMesaPolicy:
    if "action_scale" in file.state:
        return _off_policy(file)
    has_trunk = file.state.has(r"(network|conv)\.") and "actor_mean.0.weight" not in file.state
    return _with_trunk(file) if has_trunk else _ppo(file)


def pfrl_wrote(file: Checkpoint) -> bool:
    return all(map(file.state.has, (r"conv_seqs\.2\.res_block1\.", r"hidden_fc\.", r"logits_fc\.")))


def read_pfrl(file: Checkpoint) -> HookedMesaPolicy:
    """The IMPALA agent of train-procgen-pfrl, on which much work on Procgen builds."""
    file.choose_activation(usual="IMPALA's network has relu")
    layers, encoder = _procgen_trunk(file, "conv_seqs", "hidden_fc")
    trunk, logits = Trunk(layers), file.state.linear("logits_fc")
    critic = trunk.shared_by(file.state.linear("value_fc"))
    return file.policy(trunk, [logits], file.argmax(), encoder, critic)


def torch_ac_wrote(file: Checkpoint) -> bool:
    kernels = [file.state.get(f"image_conv.{index}.weight") for index in (0, 3, 5)]
    return all(weight is not None and weight.shape[2:] == (2, 2) for weight in kernels)


def read_torch_ac(file: Checkpoint) -> HookedMesaPolicy:
    """The MiniGrid agent of torch-ac's rl-starter-files, with or without memory."""
    file.options.refuse("activation")
    file.notes.append(
        "It is read as rl-starter-files' ACModel: convolutions with ReLU, one max-pool, and Tanh "
        "in the actor and the critic. It takes MiniGrid's image, unscaled."
    )
    first, second, third = (file.state.convolution(f"image_conv.{i}") for i in (0, 3, 5))
    layers = [first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), third, nn.ReLU(), nn.Flatten()]
    file.expect(*(f"image_conv.{index}" for index in (1, 2, 4, 6)))
    cell = StateDict({f"{key}_l0": value for key, value in file.state.take("memory_rnn.").items()})
    trunk = Trunk(layers, cell.recurrent(""))
    features = trunk.rnn.input_size if trunk.rnn else file.state["actor.0.weight"].shape[1]
    # MiniGrid's view has an odd side.
    side = 2 * math.isqrt(features // third.out_channels) + 5
    actor, critic = (file.state.layers(n, nn.Tanh) for n in ("actor.", "critic."))
    encoder = file.normalizer().encoder((first.in_channels, side, side))
    return file.policy(trunk, actor, file.argmax(), encoder, trunk.shared_by(*critic))
