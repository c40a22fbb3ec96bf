"""Each algorithm's encoder, actor, critic and distribution, from the parts of its policy."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.envs.spaces import (
    SAW_CONTACT_FORCES,
    array_spaces,
    category_counts,
    has_contact_forces,
)
from hookedmesa.errors import InputError
from hookedmesa.formats.inert_pickle import as_array
from hookedmesa.formats.layers import State, under
from hookedmesa.formats.networks import ByKey, ExpectedValue, QFunction, Recurrent, first_state
from hookedmesa.formats.normalizers import Normalizer, Statistics, keyed_arrays
from hookedmesa.formats.sb3.vec_normalize import is_image, may_be_stacked
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import ACTION, NORMALIZED

Modules = list[nn.Module]
_MLP_PARTS = ("shared", "policy", "value")
_TQC_ATTRIBUTE = "top_quantiles_to_drop_per_net"


class Model(ABC):
    """What a zip and a live model have in common. A path is that of a module in the policy.

    Attributes:
        attributes: The algorithm's, such as `observation_space` and `_last_obs`.
        state: The policy's tensors.
        settings: Its `policy_kwargs`, with any default that depends on its class.
        masked: Whether it is MaskablePPO's.
    """

    attributes: Mapping[str, Any]
    state: State
    settings: dict[str, Any]
    masked: bool

    @abstractmethod
    def layers(self, path: str, hidden: bool = False) -> Modules:
        """In the order that they run. With `hidden`, the last Linear has an activation too."""

    @abstractmethod
    def extractor(self, path: str) -> Modules:
        """The layers of a features extractor, which are none for a Flatten."""

    def before_tanh(self, path: str) -> Modules:
        """Those of a Sequential that the framework ends in a Tanh, for which the head stands."""
        return self.layers(path)

    def has(self, path: str) -> bool:
        return any(key == path or key.startswith(f"{path}.") for key in self.state)

    def same_weights(self, first: str, second: str) -> bool:
        """Whether two paths hold equal tensors, as they do when one module is saved twice."""
        ours, theirs = under(self.state, f"{first}."), under(self.state, f"{second}.")
        same_keys = bool(ours) and ours.keys() == theirs.keys()
        return same_keys and all(torch.equal(ours[key], theirs[key]) for key in ours)


class StateDependentLogStd(nn.Module):
    """gSDE's noise is a random linear map of the last hidden layer, so its spread follows that."""

    def __init__(self, std: Float[Tensor, "unit action"]) -> None:
        super().__init__()
        self.variance = nn.Buffer(std.detach().float().cpu() ** 2)

    def forward(self, latent: Float[Tensor, "row unit"]) -> Float[Tensor, "row action"]:
        return 0.5 * torch.log(latent**2 @ self.variance + 1e-6)


class _Networks(NamedTuple):
    actor: nn.Module
    squashed: bool
    critic: Branch | None = None
    distribution: ActionDistribution | None = None


def _around_lstm(features: Modules, lstm: Modules, mlp: Modules) -> Recurrent:
    before = {"features": nn.Sequential(*features), "lstm": lstm[0]}
    return Recurrent({**before, "hidden": nn.Identity(), "mlp": nn.Sequential(*mlp)})


def _site_after(layers: Modules, prefix: str = "net", otherwise: str = NORMALIZED) -> str:
    return f"{prefix}.{len(layers) - 1}" if layers else otherwise


def _head(model: Model, squashed: bool) -> ActionHead:
    space = model.attributes["action_space"]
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
    every_action = std.expand(-1, math.prod(model.attributes["action_space"].shape or ()))
    return Gaussian(Branch(StateDependentLogStd(every_action), site))


def _critics_features(
    model: Model, front: Modules, features: Modules, actors: str, critics: str
) -> tuple[Modules, str]:
    """The critic's own first layers, and the site that it reads: the actor's, if they share."""
    if model.same_weights(actors, critics):
        return [], _site_after(features)
    # A first layer that gives a dict is no site that a critic can read.
    reads_front = front and not isinstance(front[0], ByKey)
    return model.extractor(critics), "net.0" if reads_front else NORMALIZED


def _actor_critic(model: Model, front: Modules) -> _Networks:
    """PPO, A2C, TRPO, MaskablePPO and RecurrentPPO."""
    # Before version 1.7 the extractor is always shared, and has one name.
    paths = ("pi_features_extractor", "vf_features_extractor")
    actors, critics = (path if model.has(path) else "features_extractor" for path in paths)
    features = front + model.extractor(actors)
    shared, pi, vf = (model.layers(f"mlp_extractor.{n}_net", True) for n in _MLP_PARTS)
    output, vf = model.layers("action_net"), vf + model.layers("value_net")
    own, site = _critics_features(model, front, features, actors, critics)
    if model.has("lstm_actor"):
        actor: nn.Module = _around_lstm(features, model.layers("lstm_actor"), shared + pi + output)
        latent = _site_after(shared + pi, "net.mlp", "net.hidden")
        site = site.replace("net.", "net.features.")
        if model.has("lstm_critic"):
            value: nn.Module = _around_lstm(own, model.layers("lstm_critic"), shared + vf)
        elif model.has("critic"):
            value = nn.Sequential(*own, *model.layers("critic"), *shared, *vf)
        else:
            value, site = nn.Sequential(*vf), _site_after(shared, "net.mlp", "net.hidden")
    else:
        actor = nn.Sequential(*features, *shared, *pi, *output)
        latent = _site_after(features + shared + pi)
        value = nn.Sequential(*vf) if shared else nn.Sequential(*own, *vf)
        site = _site_after(features + shared) if shared else site
    critic = Branch(value, site, first_state(value))
    log_std, squashed = model.state.get("log_std"), bool(model.settings.get("squash_output"))
    if log_std is None:
        return _Networks(actor, squashed, critic, Categorical())
    if log_std.ndim == 2:
        return _Networks(actor, squashed, critic, _state_dependent(model, log_std, latent))
    if squashed:
        raise InputError("it sets squash_output without gSDE, which has no defined action.")
    return _Networks(actor, squashed, critic, Gaussian(log_std.cpu()))


def _off_policy(model: Model, front: Modules) -> _Networks:
    """SAC, TQC and CrossQ; or TD3 and DDPG, which have no distribution."""
    actors, critics = "actor.features_extractor", "critic.features_extractor"
    features = front + model.extractor(actors)
    trunk = features + model.layers("actor.latent_pi", True)
    mean_of = model.layers if model.has("actor.log_std") else model.before_tanh
    mean, distribution = mean_of("actor.mu"), None
    if "actor.log_std" in model.state:
        distribution = _state_dependent(model, model.state["actor.log_std"], _site_after(trunk))
        if (limit := float(model.settings.get("clip_mean", 2.0))) > 0:
            mean.append(nn.Hardtanh(-limit, limit))
    elif model.has("actor.log_std"):
        spread = nn.Sequential(*model.layers("actor.log_std"), nn.Hardtanh(-20.0, 2.0))
        distribution = Gaussian(Branch(spread, _site_after(trunk)))
    paths = takewhile(model.has, (f"critic.qf{index}" for index in count()))
    each = [nn.Sequential(*model.layers(path)) for path in paths]
    own, site = _critics_features(model, front, features, actors, critics)
    box = model.attributes["action_space"]
    low, high = (torch.tensor(bound).float().flatten() for bound in (box.low, box.high))
    of_quantiles = "n_quantiles" in model.settings or _TQC_ATTRIBUTE in model.attributes
    critic = Branch(QFunction(own, each, low, high, of_quantiles), (site, ACTION)) if each else None
    return _Networks(nn.Sequential(*trunk, *mean), True, critic, distribution)


def _q_learning(model: Model, front: Modules, path: str) -> _Networks:
    """DQN and QR-DQN."""
    layers = model.extractor(f"{path}.features_extractor") + model.layers(f"{path}.{path}")
    if path == "quantile_net":
        layers.append(ExpectedValue(None, True, int(model.attributes["action_space"].n)))
    rate = model.attributes.get("exploration_rate")
    exploration = None if rate is None else EpsilonGreedy(float(as_array(rate)))
    return _Networks(nn.Sequential(*front, *layers), False, None, exploration)


def networks_of(model: Model, front: Modules) -> _Networks:
    """`front` comes before everything else, for the actor and the critic alike."""
    if model.has("value_net"):
        return _actor_critic(model, front)
    if model.has("actor.mu"):
        return _off_policy(model, front)
    if model.has("q_net") or model.has("quantile_net"):
        return _q_learning(model, front, "q_net" if model.has("q_net") else "quantile_net")
    if not model.has("action_net"):
        raise InputError("its policy is of no algorithm in Stable-Baselines3 or sb3-contrib.")
    # ARS has an actor alone.
    squashed = model.settings["squash_output"]
    last = model.before_tanh("action_net") if squashed else model.layers("action_net")
    return _Networks(nn.Sequential(*front, *model.extractor("features_extractor"), *last), squashed)


def _array_encoder(
    space: Space[Any], own: Normalizer, frames: int, scales: bool
) -> ObservationEncoder:
    """`own` is of one of `frames`. `scales` is whether an image is divided by 255."""
    if np.any(getattr(space, "start", 0)):
        raise InputError(f"it observes {space}, and Stable-Baselines3 can code only values from 0.")
    mean, std, clip, shape = own.mean, own.std, own.clip, space.shape or ()
    if is_image(space) and scales:
        std, clip = np.asarray(255 * own.std_or_1), clip and clip / 255
    frames = 1 if mean is None else frames
    if mean is not None and std is not None and frames > 1:
        mean, std = np.tile(mean, frames), np.tile(np.broadcast_to(std, mean.shape), frames)
    counts, transposed = category_counts(space), is_image(space) and shape[0] == min(shape)
    return ObservationEncoder(shape, mean, std, clip, counts, None, transposed, frames)


def _encoding(model: Model, pairing: Statistics) -> tuple[Encoder, Modules]:
    """The encoder; and for a stack of normalised frames, a first layer that makes it `net.0`."""
    space = model.attributes["observation_space"]
    scales = model.settings.get("normalize_images", True)
    parts = {
        key: _array_encoder(part, pairing.by_key.get(key, Normalizer()), pairing.frames, scales)
        for key, part in array_spaces(space).items()
    }
    if not parts or len(parts) != len(getattr(space, "spaces", parts)):
        raise InputError(f"its observations ({space}) are not arrays.")
    if "" in parts:
        return parts[""], [nn.Identity()] if pairing.frames > 1 else []
    first = ByKey({key: nn.Identity() for key in parts}, join=False)
    return DictEncoder(parts), [first] if pairing.frames > 1 else []


def _telling_bounds(space: Space[Any], current: bool, normalised: bool) -> Space[Any] | None:
    """The part of `space` whose bounds an environment must share, or else it lacks a wrapper.

    Bounds changed with Gymnasium 1.0, so unless they are `current`, only those that are alike in
    every channel tell: wrappers that rescale set such. VecNormalize gives an image other bounds.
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


def assemble(
    model: Model, pairing: Statistics, name: str, current: bool | None
) -> HookedMesaPolicy:
    """`current` is as for `_telling_bounds`, or None if the observations' bounds tell nothing."""
    encoder, front = _encoding(model, pairing)
    networks, fields, bounds = networks_of(model, front), model.attributes, None
    if current is not None:
        bounds = _telling_bounds(fields["observation_space"], current, bool(pairing.by_key))
    last = [keyed_arrays(fields.get(name)).get("") for name in ("_last_obs", "_last_original_obs")]
    forces = any(has_contact_forces(batch) for batch in last if batch is not None)
    info = PolicyInfo(
        name,
        "Stable-Baselines3",
        notes=(pairing.note,) if pairing.note else (),
        training={SAW_CONTACT_FORCES: True} if forces else {},
        observation_space=copy.deepcopy(bounds),
        action_space=_actions_sent(fields["action_space"]),
    )
    return HookedMesaPolicy(
        networks.actor,
        head=_head(model, networks.squashed),
        initial_state=first_state(networks.actor),
        critic=networks.critic,
        distribution=networks.distribution,
        encoder=encoder,
        info=info,
    )
