"""Each algorithm's encoder, actor, critic and distribution, from the parts of its policy."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.envs.hints import SAW_CONTACT_FORCES, has_contact_forces
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.errors import InputError
from hookedmesa.formats.networks import ByKey, ExpectedValue, Recurrent, zero_state
from hookedmesa.formats.normalizers import Normalizer, Statistics, keyed_arrays
from hookedmesa.formats.sb3.model import Model, OneHot, QFunction, StateDependentLogStd
from hookedmesa.formats.sb3.vec_normalize import Pairing, is_image, may_be_stacked
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.memory import InitialState
from hookedmesa.policy.sites import ACTION, NORMALIZED

Layers = list[nn.Module]
_TQC_ATTRIBUTE = "top_quantiles_to_drop_per_net"
_LAST_OBSERVATIONS = ("_last_obs", "_last_original_obs")


@dataclass(frozen=True)
class Networks:
    actor: nn.Module
    head: ActionHead
    critic: Branch | None = None
    distribution: ActionDistribution | None = None

    @property
    def initial_state(self) -> InitialState | None:
        return _first_state(self.actor) if isinstance(self.actor, Recurrent) else None


def _first_state(network: nn.Module) -> InitialState:
    assert isinstance(network.lstm, nn.LSTM)
    return partial(zero_state, network.lstm)


def _around_lstm(features: Layers, lstm: nn.LSTM, mlp: Layers) -> Recurrent:
    before = {"features": nn.Sequential(*features) or None}
    return Recurrent({**before, "lstm": lstm, "hidden": nn.Identity(), "mlp": nn.Sequential(*mlp)})


def _site_after(layers: Layers, prefix: str = "net", otherwise: str = NORMALIZED) -> str:
    return f"{prefix}.{len(layers) - 1}" if layers else otherwise


def _head(model: Model, squashed: bool) -> ActionHead:
    space = model.actions
    if isinstance(space, spaces.Box):
        return ActionHead("tanh" if squashed else "clip", space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        bits = math.prod(space.shape)
        masked = ActionHead("argmax", sizes=[2] * bits, masked=True)
        return masked if model.masked else ActionHead("binary")
    sizes = category_counts(space) if isinstance(space, spaces.MultiDiscrete) else None
    return ActionHead("argmax", sizes=sizes, masked=model.masked)


def _state_dependent(model: Model, log_std: Float[Tensor, "unit _action"], site: str) -> Gaussian:
    std = log_std.exp()
    if model.settings.get("use_expln"):
        std = torch.where(log_std > 0, (log_std.clamp(min=0) + 1e-6).log1p() + 1, std)
    every_action = std.expand(-1, math.prod(model.actions.shape or ()))
    return Gaussian(Branch(StateDependentLogStd(every_action), site))


def _critics_features(
    model: Model, front: Layers, features: Layers, actors: str, critics: str, prefix: str = "net"
) -> tuple[Layers, str]:
    """The critic's own first layers, and the site that it reads: the actor's, if they share."""
    if model.same_weights(actors, critics):
        return [], _site_after(features, prefix)
    return model.extractor(critics), _site_after(front, prefix)


def _value_side(model: Model) -> str:
    # Before version 1.7 the extractor is always shared, and saved once.
    return "vf_features_extractor" if model.has("vf_features_extractor") else "features_extractor"


def _feed_forward(
    model: Model, front: Layers, pi: Layers, vf: Layers
) -> tuple[nn.Module, Branch, str]:
    features = front + model.extractor("features_extractor")
    if shared := model.layers("mlp_extractor.shared_net", True):
        own, site = Layers(), _site_after(features + shared)
    else:
        own, site = _critics_features(
            model, front, features, "features_extractor", _value_side(model)
        )
    trunk = features + shared + pi
    actor = nn.Sequential(*trunk, *model.layers("action_net", False))
    return actor, Branch(nn.Sequential(*own, *vf), site), _site_after(trunk)


def _recurrent(
    model: Model, front: Layers, pi: Layers, vf: Layers
) -> tuple[nn.Module, Branch, str]:
    features = front + model.extractor("features_extractor")
    shared = model.layers("mlp_extractor.shared_net", True)
    mlp = shared + pi + model.layers("action_net", False)
    actor = _around_lstm(features, model.lstm("lstm_actor"), mlp)
    own, site = _critics_features(
        model, front, features, "features_extractor", _value_side(model), "net.features"
    )
    if model.has("lstm_critic"):
        remembering = _around_lstm(own, model.lstm("lstm_critic"), shared + vf)
        critic = Branch(remembering, site, _first_state(remembering))
    elif model.has("critic"):
        critic = Branch(nn.Sequential(*own, *model.layers("critic", False), *shared, *vf), site)
    else:
        critic = Branch(nn.Sequential(*vf), _site_after(shared, "net.mlp", "net.hidden"))
    return actor, critic, _site_after(shared + pi, "net.mlp", "net.hidden")


def _actor_critic(model: Model, front: Layers) -> Networks:
    """PPO, A2C, TRPO, MaskablePPO and RecurrentPPO."""
    pi = model.layers("mlp_extractor.policy_net", True)
    vf = model.layers("mlp_extractor.value_net", True) + model.layers("value_net", False)
    build = _recurrent if model.has("lstm_actor") else _feed_forward
    actor, critic, latent = build(model, front, pi, vf)
    log_std, squashed = model.state.get("log_std"), bool(model.settings.get("squash_output"))
    head = _head(model, squashed)
    if log_std is None:
        return Networks(actor, head, critic, Categorical())
    if log_std.ndim == 2:
        return Networks(actor, head, critic, _state_dependent(model, log_std, latent))
    if squashed:
        raise InputError("it sets squash_output without gSDE, which has no defined action.")
    return Networks(actor, head, critic, Gaussian(log_std.cpu()))


def _q_function(model: Model, front: Layers, features: Layers) -> Branch:
    paths = takewhile(model.has, (f"critic.qf{index}" for index in count()))
    critics = [nn.Sequential(*model.layers(path, False)) for path in paths]
    own, site = _critics_features(
        model, front, features, "actor.features_extractor", "critic.features_extractor"
    )
    assert isinstance(model.actions, spaces.Box)
    of_quantiles = "n_quantiles" in model.settings or _TQC_ATTRIBUTE in model.attributes
    return Branch(QFunction(own, critics, model.actions, of_quantiles), (site, ACTION))


def _off_policy(model: Model, front: Layers) -> Networks:
    """SAC, TQC and CrossQ; or TD3 and DDPG, which have no distribution."""
    features = front + model.extractor("actor.features_extractor")
    trunk = features + model.layers("actor.latent_pi", True)
    mean, distribution = model.layers("actor.mu", False), None
    if "actor.log_std" in model.state:
        distribution = _state_dependent(model, model.state["actor.log_std"], _site_after(trunk))
        if (limit := float(model.settings.get("clip_mean", 2.0))) > 0:
            mean.append(nn.Hardtanh(-limit, limit))
    elif model.has("actor.log_std"):
        spread = nn.Sequential(*model.layers("actor.log_std", False), nn.Hardtanh(-20.0, 2.0))
        distribution = Gaussian(Branch(spread, _site_after(trunk)))
    critic = _q_function(model, front, features)
    return Networks(nn.Sequential(*trunk, *mean), _head(model, True), critic, distribution)


def _q_learning(model: Model, front: Layers, path: str) -> Networks:
    """DQN and QR-DQN."""
    layers = model.extractor(f"{path}.features_extractor") + model.layers(f"{path}.{path}", False)
    if path == "quantile_net":
        layers.append(ExpectedValue(None, True, sum(category_counts(model.actions) or ())))
    rate = model.attributes.get("exploration_rate")
    exploration = None if rate is None else EpsilonGreedy(float(rate))
    return Networks(nn.Sequential(*front, *layers), _head(model, False), None, exploration)


def _networks_of(model: Model, front: Layers) -> Networks:
    """`front` comes before everything else, for the actor and the critic alike."""
    if model.has("value_net"):
        return _actor_critic(model, front)
    if model.has("actor.mu"):
        return _off_policy(model, front)
    for path in ("q_net", "quantile_net"):
        if model.has(path):
            return _q_learning(model, front, path)
    if not model.has("action_net"):
        raise InputError("its policy is of no algorithm in Stable-Baselines3 or sb3-contrib.")
    # ARS has an actor alone.
    layers = front + model.extractor("features_extractor") + model.layers("action_net", False)
    return Networks(nn.Sequential(*layers), _head(model, model.settings["squash_output"]))


def _way_in(
    space: Space[Any], part: Normalizer, frames: int, scales_images: bool
) -> tuple[ObservationEncoder, nn.Module]:
    mean, std, clip, shape = part.mean, part.std, part.clip, space.shape or ()
    counts = category_counts(space)
    finish: nn.Module = nn.Identity()
    if is_image(space) and scales_images:
        std, clip = np.asarray(255.0 if std is None else 255 * std), clip and clip / 255
    # Stable-Baselines3 ignores a discrete space's `start`, which an encoder would take off.
    if counts is not None and np.any(getattr(space, "start", 0)):
        finish, counts = OneHot(counts), None
    elif mean is not None and std is not None and frames > 1:
        mean, std = np.tile(mean, frames), np.tile(np.broadcast_to(std, mean.shape), frames)
    transposed = is_image(space) and shape[0] == min(shape)
    frames = 1 if mean is None else frames
    return ObservationEncoder(shape, mean, std, clip, counts, None, transposed, frames), finish


def _encoding(model: Model, statistics: Statistics, frames: int) -> tuple[Encoder, list[nn.Module]]:
    """The encoder, and any layers that finish its work. `statistics` are of one of `frames`."""
    parts = array_spaces(model.observations)
    if not parts or len(parts) != len(getattr(model.observations, "spaces", parts)):
        raise InputError(f"its observations ({model.observations}) are not arrays.")
    scales, encoders, steps = bool(model.settings.get("normalize_images", True)), {}, {}
    for key, space in parts.items():
        own = statistics.by_key.get(key, Normalizer())
        encoders[key], steps[key] = _way_in(space, own, frames, scales)
    # `net.0` is the normalised stack.
    needed = frames > 1 or any(type(step) is not nn.Identity for step in steps.values())
    if "" in parts:
        return encoders[""], [steps[""]] if needed else []
    return DictEncoder(encoders), [ByKey(steps, join=False)] if needed else []


def _telling_bounds(space: Space[Any], current: bool, normalised: bool) -> Space[Any] | None:
    """The part of `space` whose bounds an environment must share, or else it lacks a wrapper.

    Args:
        space: As saved.
        current: Whether Gymnasium 1.0 or later made it. Bounds changed before that, so of older
            ones only those that are alike in every channel tell: wrappers that rescale set such.
        normalised: Whether a VecNormalize was used, which gives an image other bounds.
    """
    kept = {
        key: part
        for key, part in array_spaces(space).items()
        if isinstance(part, spaces.Box)
        and not may_be_stacked(part)
        and not (normalised and len(part.shape) == 3)
        and (current or len(np.unique(part.low)) == len(np.unique(part.high)) == 1)
    }
    return kept.get("", spaces.Dict(list(kept.items())) if kept else None)


def _actions_sent(space: Space[Any]) -> Space[Any]:
    """Stable-Baselines3 numbers its choices from 0, whatever the space says."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n))
    return spaces.MultiDiscrete(space.nvec) if isinstance(space, spaces.MultiDiscrete) else space


def assemble(model: Model, pairing: Pairing, name: str, current: bool | None) -> HookedMesaPolicy:
    """`current` is as for `_telling_bounds`, or None if the observations' bounds tell nothing."""
    encoder, front = _encoding(model, pairing.statistics, pairing.frames)
    networks, bounds = _networks_of(model, front), None
    if current is not None:
        bounds = _telling_bounds(model.observations, current, bool(pairing.statistics.by_key))
    last = [keyed_arrays(model.attributes.get(n)).get("") for n in _LAST_OBSERVATIONS]
    forces = any(has_contact_forces(batch) for batch in last if batch is not None)
    info = PolicyInfo(
        name,
        "Stable-Baselines3",
        notes=pairing.notes,
        training={SAW_CONTACT_FORCES: True} if forces else {},
        observation_space=copy.deepcopy(bounds),
        action_space=_actions_sent(model.actions),
    )
    return HookedMesaPolicy(
        networks.actor,
        head=networks.head,
        initial_state=networks.initial_state,
        critic=networks.critic,
        distribution=networks.distribution,
        encoder=encoder,
        info=info,
    )
