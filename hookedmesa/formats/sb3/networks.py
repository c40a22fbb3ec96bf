"""Each algorithm's actor, critic and distribution, from the parts of its policy."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile

import torch
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.envs.spaces import category_counts
from hookedmesa.errors import InputError
from hookedmesa.formats.networks import ExpectedValue, Recurrent, zero_state
from hookedmesa.formats.sb3.model import Model
from hookedmesa.formats.sb3.modules import QFunction, StateDependentLogStd
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, EpsilonGreedy, Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.memory import InitialState
from hookedmesa.policy.sites import ACTION, NORMALIZED

Layers = list[nn.Module]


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
    of_quantiles = "top_quantiles_to_drop_per_net" in model.attributes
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
    exploration = EpsilonGreedy(float(model.attributes["exploration_rate"]))
    return Networks(nn.Sequential(*front, *layers), _head(model, False), None, exploration)


def networks_of(model: Model, front: Layers) -> Networks:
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
