"""CleanRL's agents, each of which is told by the names that its script gives its layers."""

from dataclasses import replace

from gymnasium import spaces
from torch import nn

from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of, head_named
from hookedmesa.formats.frameworks.images import NATURE_CNN, pixel_encoder, procgen_trunk, strided
from hookedmesa.formats.frameworks.networks import OfBoth, Trunk, squashed_between
from hookedmesa.formats.layers import Parts, UnknownLayoutError, linear_layers
from hookedmesa.formats.networks import ExpectedValue
from hookedmesa.formats.normalizers import read_normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import ObservationEncoder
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


def _two_layers(file: Checkpoint, state: Parts) -> list[nn.Module]:
    return [each for n in ("fc1", "fc2") for each in (state.linear(n), file.activation())]


def _off_policy(file: Checkpoint) -> HookedMesaPolicy:
    """DDPG, TD3 and SAC."""
    file.choose_activation(usual=_RELU)
    state, trunk, noise, critic = file.state, Trunk(_two_layers(file, file.state)), None, None
    mean = state.linear("fc_mu" if "fc_mu.weight" in state else "fc_mean")
    if "fc_logstd.weight" in state:
        noise = Gaussian(trunk.shared_by(state.linear("fc_logstd"), *squashed_between(-5, 2)))
    q = file.take_entry("qf1")
    if set(q) == {f"fc{n}.{p}" for n in "123" for p in ("weight", "bias")}:
        layers = [*_two_layers(file, q), q.linear("fc3")]
        critic = Branch(OfBoth(*layers), (NORMALIZED, ACTION))
    scale, centre = (state.pop(name).float().flatten() for name in ("action_scale", "action_bias"))
    low, high = ((centre + sign * scale).expand(mean.out_features).numpy() for sign in (-1, 1))
    head = file.recorded_head(ActionHead("tanh", low, high))
    statistics, space = file.normalizer(), spaces.Box(low, high)
    return file.policy(trunk, [mean], head, statistics, critic, noise, action_space=space)


def _ppo(file: Checkpoint, name: str) -> tuple[list[nn.Module], Branch | None]:
    critic = file.state.layers("critic.", file.choose_activation(usual=_TANH))
    actor = file.output_layers(name)
    ours, theirs = linear_layers(actor), linear_layers(critic)
    fits = theirs and (theirs[0].in_features, theirs[-1].out_features) == (ours[0].in_features, 1)
    return actor, Trunk().critic(*critic) if fits else None


def _continuous_ppo(file: Checkpoint) -> HookedMesaPolicy:
    actor, critic = _ppo(file, "actor_mean.")
    beside = file.path.with_name(f"{file.path.name}.norm_stats.npz")
    own = read_normalizer(beside) if file.options.normalizer is None and beside.is_file() else None
    statistics = file.normalizer(own, "CleanRL's continuous PPO trains on normalised observations")
    if statistics.mean is not None and statistics.clip is None:
        statistics = replace(statistics, clip=_OBSERVATION_CLIP)
    head, noise = head_named(file.options.head or "clip"), Gaussian(file.state.pop("actor_logstd"))
    return file.policy(Trunk(), actor, head, statistics, critic, noise)


def _discrete_ppo(file: Checkpoint) -> HookedMesaPolicy:
    actor, critic = _ppo(file, "actor.")
    single = linear_layers(actor)[-1].out_features == 1
    head = file.any_head() if single or file.options.head else ActionHead("argmax")
    return file.policy(Trunk(), actor, head, file.normalizer(), critic)


def _atari(
    file: Checkpoint, convolutions: str, hidden: str
) -> tuple[list[nn.Module], ObservationEncoder]:
    frames, layer = file.state[f"{convolutions}.0.weight"].shape[1], file.state.linear(hidden)
    # The multi-agent script has six channels, and scales only four of them.
    if layer.in_features != _NATURE_FEATURES or frames > 4:
        raise UnknownLayoutError("its convolutions are not those of CleanRL's Atari agents.")
    layers = [*strided(file, file.state, convolutions, NATURE_CNN), layer, file.activation()]
    return layers, pixel_encoder(file, (frames, 84, 84))


def _with_trunk(file: Checkpoint) -> HookedMesaPolicy:
    """DQN, C51, and the PPO and SAC agents that look at images."""
    state, activation = file.state, file.choose_activation(usual=_RELU)
    if "fc_logits.weight" in state:
        layers, encoder = _atari(file, "conv", "fc1")
        return file.policy(Trunk(layers), [state.linear("fc_logits")], file.argmax(), encoder)
    if file.state.has(r"network\.0\.conv\."):
        layers, encoder = procgen_trunk(file, "network", "network.5")
        file.expect("network.3", "network.4", "network.6")
    elif _looks_at_frames(file) and "network.7.weight" in state:
        layers, encoder = _atari(file, "network", "network.7")
        file.expect("network.6", "network.8")
    elif "actor.weight" in state:
        layers, encoder = file.hidden_layers("network."), encoder_of(file.normalizer())
    else:
        layers, encoder = state.layers("network.", activation), encoder_of(file.normalizer())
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
    head = head_named(file.options.head or "argmax")
    return file.policy(Trunk(), layers, head, encoder, distribution=None)


def read(file: Checkpoint) -> HookedMesaPolicy:
    if "action_scale" in file.state:
        return _off_policy(file)
    if "actor_mean.0.weight" in file.state:
        return _continuous_ppo(file)
    return _with_trunk(file) if file.state.has(r"(network|conv)\.") else _discrete_ppo(file)
