"""CleanRL's agents, each of which is told by the names that its script gives its layers."""

from dataclasses import replace

from gymnasium import spaces
from torch import nn

from hookedmesa.errors import option
from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of, head_named
from hookedmesa.formats.frameworks.images import pixel_encoder, procgen_trunk, strided
from hookedmesa.formats.frameworks.networks import OfBoth, Trunk, squashed_between
from hookedmesa.formats.layers import (
    Activation,
    UnknownLayoutError,
    activated,
    linear_layers,
    numbered_layers,
    recurrent_layer,
    take,
    take_linear,
)
from hookedmesa.formats.networks import ExpectedValue
from hookedmesa.formats.normalizers import read_normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, NORMALIZED

SUFFIX = ".cleanrl_model"
_NATURE_KERNELS, _NATURE_FEATURES = ((8, 4), (4, 2), (3, 1)), 64 * 7 * 7
_DQN_WIDTHS = [120, 84]
_OBSERVATION_CLIP = 10.0
_RELU, _TANH = "CleanRL's default here is relu", "CleanRL's default here is tanh"


def _is_discrete_ppo(file: Checkpoint) -> bool:
    """Others use these keys for continuous actions too, but CleanRL builds its critic first."""
    names = list(dict.fromkeys(key.partition(".")[0] for key in file.state))
    named = file.path.suffix == SUFFIX and set(names) == {"critic", "actor"}
    return "actor.0.weight" in file.state and (named or names == ["critic", "actor"])


def _has_usual_trunk(file: Checkpoint) -> bool:
    """`network` is a common name, so a file without CleanRL's suffix must show more."""
    weights = [file.state.get(f"network.{index}.weight") for index in (0, 2)]
    if weights[0] is None or weights[1] is None:
        return file.has(r"network\.2\.res_block1\.")
    usual = (
        weights[0].ndim == 4
        or [len(weight) for weight in weights if weight is not None] == _DQN_WIDTHS
    )
    return usual or "atoms" in file.state or file.path.suffix == SUFFIX


def wrote(file: Checkpoint) -> bool:
    keys = set(file.state)
    marks = (
        {"action_scale", "fc1.weight"},
        {"actor_mean.0.weight", "actor_logstd"},
        {"conv.4.weight", "fc_logits.weight"},
    )
    return any(mark <= keys for mark in marks) or _is_discrete_ppo(file) or _has_usual_trunk(file)


def _two_layers(state: dict[str, object], activation: Activation) -> list[nn.Module]:
    return [take_linear(state, "fc1"), activation(), take_linear(state, "fc2"), activation()]


def _off_policy(file: Checkpoint) -> HookedMesaPolicy:
    """DDPG, TD3 and SAC."""
    state, activation = file.state, file.activation(usual=_RELU)
    trunk, noise, critic = Trunk(_two_layers(state, activation)), None, None
    mean = take_linear(state, "fc_mu" if "fc_mu.weight" in state else "fc_mean")
    if "fc_logstd.weight" in state:
        noise = Gaussian(trunk.shared_by(take_linear(state, "fc_logstd"), *squashed_between(-5, 2)))
    if set(q := file.take_entry("qf1")) == {
        f"fc{n}.{p}" for n in "123" for p in ("weight", "bias")
    }:
        layers = [*_two_layers(q, activation), take_linear(q, "fc3")]
        critic = Branch(OfBoth(*layers), (NORMALIZED, ACTION))
    scale, centre = (state.pop(name).float().flatten() for name in ("action_scale", "action_bias"))
    low, high = ((centre + sign * scale).expand(mean.out_features).numpy() for sign in (-1, 1))
    head = file.recorded_head(ActionHead("tanh", low, high))
    return file.policy(trunk, [mean], head, file.normalizer(), critic, noise, spaces.Box(low, high))


def _ppo(
    file: Checkpoint, name: str, activation: Activation
) -> tuple[list[nn.Module], Branch | None]:
    actor, critic = (numbered_layers(take(file.state, n), activation) for n in (name, "critic."))
    ours, theirs = linear_layers(actor), linear_layers(critic)
    fits = theirs and (theirs[0].in_features, theirs[-1].out_features) == (ours[0].in_features, 1)
    return actor, Trunk().critic(*critic) if fits else None


def _continuous_ppo(file: Checkpoint) -> HookedMesaPolicy:
    actor, critic = _ppo(file, "actor_mean.", file.activation(usual=_TANH))
    beside = file.path.with_name(f"{file.path.name}.norm_stats.npz")
    own = read_normalizer(beside) if file.options.normalizer is None and beside.is_file() else None
    statistics = file.normalizer(own, "CleanRL's continuous PPO trains on normalised observations")
    if statistics.mean is not None and statistics.clip is None:
        statistics = replace(statistics, clip=_OBSERVATION_CLIP)
    head, noise = head_named(file.options.head or "clip"), Gaussian(file.state.pop("actor_logstd"))
    return file.policy(Trunk(), actor, head, statistics, critic, noise)


def _discrete_ppo(file: Checkpoint) -> HookedMesaPolicy:
    actor, critic = _ppo(file, "actor.", file.activation(usual=_TANH))
    single = linear_layers(actor)[-1].out_features == 1
    head = file.any_head() if single or file.options.head else ActionHead("argmax")
    if file.options.head is None and file.path.suffix != SUFFIX:
        file.notes.append(
            "It has the layout of CleanRL's discrete PPO, so the action is the argmax. If its "
            f"actions are continuous, pass {option('head', 'NAME')}."
        )
    return file.policy(Trunk(), actor, head, file.normalizer(), critic)


def _atari(
    file: Checkpoint, convolutions: str, hidden: str, activation: Activation
) -> tuple[list[nn.Module], ObservationEncoder]:
    frames, layer = file.state[f"{convolutions}.0.weight"].shape[1], take_linear(file.state, hidden)
    # The multi-agent script has six channels, and scales only four of them.
    if layer.in_features != _NATURE_FEATURES or frames > 4:
        raise UnknownLayoutError("its convolutions are not those of CleanRL's Atari agents.")
    layers = [*strided(file.state, convolutions, _NATURE_KERNELS, activation), layer, activation()]
    return layers, pixel_encoder(file, (frames, 84, 84))


def _with_trunk(file: Checkpoint) -> HookedMesaPolicy:
    """DQN, C51, and the PPO and SAC agents that look at images."""
    state, activation = file.state, file.activation(usual=_RELU)
    if "fc_logits.weight" in state:
        layers, encoder = _atari(file, "conv", "fc1", activation)
        return file.policy(Trunk(layers), [take_linear(state, "fc_logits")], file.argmax(), encoder)
    if file.has(r"network\.0\.conv\."):
        layers, image = procgen_trunk(state, "network", take_linear(state, "network.5"), activation)
        encoder = pixel_encoder(file, image)
    elif state["network.0.weight"].ndim == 4 and "network.7.weight" in state:
        layers, encoder = _atari(file, "network", "network.7", activation)
    else:
        layers = numbered_layers(take(state, "network."), activation)
        layers = activated(layers, activation) if "actor.weight" in state else layers
        encoder = encoder_of(file.normalizer())
    if "actor.weight" in state:
        trunk = Trunk(layers, recurrent_layer(take(state, "lstm.")))
        critic = trunk.shared_by(take_linear(state, "critic"))
        # PPG's second value head only trains the trunk.
        file.drop(r"aux_critic\.")
        return file.policy(trunk, [take_linear(state, "actor")], file.argmax(), encoder, critic)
    output: list[nn.Module] = (
        [take_linear(state, "network.9")] if "network.9.weight" in state else []
    )
    output += [ExpectedValue(state.pop("atoms"))] if "atoms" in state else []
    head = head_named(file.options.head or "argmax")
    return file.policy(Trunk(layers), output, head, encoder, distribution=None)


def read(file: Checkpoint) -> HookedMesaPolicy:
    if "action_scale" in file.state:
        return _off_policy(file)
    if "actor_logstd" in file.state and "actor_mean.0.weight" in file.state:
        return _continuous_ppo(file)
    return _discrete_ppo(file) if _is_discrete_ppo(file) else _with_trunk(file)
