"""Stable-Baselines3 models, zipped or live, without importing Stable-Baselines3."""

import base64
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.archives import load_tensors
from hookedmesa.formats.inert_pickle import as_array, read_pickle
from hookedmesa.formats.layers import (
    State,
    named_linear,
    numbered_layers,
    refuse_non_mlp,
    under,
)
from hookedmesa.formats.normalizers import Normalizer, from_vec_normalize, given_normalizer
from hookedmesa.formats.options import LoadOptions, missing_normalizer
from hookedmesa.formats.sb3_normalizer import find_normalizer
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

# Policy classes that are known to keep the default activation.
_KNOWN_PACKAGES = ("stable_baselines3.", "sb3_contrib.", "imitation.policies.base")
_KNOWN_PARTS = re.compile(
    r"mlp_extractor\.(shared|policy|value)_net\.|(action|value)_net\.|log_std$|q_net(_target)?\.q_net\."
    r"|actor(_target)?\.(latent_pi\.|mu\.|log_std)|critic(_target)?\."
)


@dataclass(frozen=True)
class _Space:
    kind: str
    fields: State

    def array(self, name: str) -> np.ndarray:
        return as_array(self.fields[name])

    def counts(self) -> list[int]:
        return [int(n) for n in self.array("n" if self.kind == "Discrete" else "nvec").flatten()]


def _observation_arguments(space: _Space) -> dict[str, Any]:
    if space.kind in ("Discrete", "MultiDiscrete"):
        return {"obs_categories": space.counts()}
    if space.kind == "MultiBinary":
        return {}
    if space.kind != "Box":
        raise InputError(f"its observations are a {space.kind} space; an MLP takes one array.")
    high = space.array("high")
    if high.ndim == 3 and (high == 255).all():
        raise InputError("its observations are images; only MLP policies on vectors are supported.")
    return {"obs_shape": high.shape}


def _head(space: _Space, squashed: bool) -> ActionHead:
    if space.kind == "Box":
        return ActionHead("tanh" if squashed else "clip", space.array("low"), space.array("high"))
    if space.kind == "MultiBinary":
        return ActionHead("binary")
    return ActionHead("argmax", sizes=space.counts() if space.kind == "MultiDiscrete" else None)


def _refuse_other_networks(state: State, settings: State) -> None:
    refuse_non_mlp(state)
    extractor = str(settings.get("features_extractor_class", "FlattenExtractor"))
    if any("features_extractor" in key for key in state) or "FlattenExtractor" not in extractor:
        raise InputError("it has a custom features extractor; only MLP policies are supported.")
    for key in state:
        if not _KNOWN_PARTS.match(key):
            raise InputError(f"it has a network that is not supported (at {key}).")


def _recorded_activation(settings: State, module: str, default: str) -> str | None:
    if "activation_fn" not in settings:
        return default if module.startswith(_KNOWN_PACKAGES) else None
    named = re.fullmatch(
        r"<class 'torch\.nn\.modules\.activation\.(\w+)'>", str(settings["activation_fn"])
    )
    return named[1] if named else None


def _network(
    state: State, settings: State, module: str, options: LoadOptions
) -> tuple[list[nn.Module], bool]:
    """The actor's modules, and whether tanh squashes their output."""
    _refuse_other_networks(state, settings)
    options.refuse("head")
    on_policy = "action_net.weight" in state
    default = "tanh" if on_policy else "relu"
    activation = options.choose_activation(_recorded_activation(settings, module, default))

    def trunk(prefix: str) -> list[nn.Module]:
        layers = numbered_layers(under(state, prefix), activation)
        return [*layers, activation()] if layers else []

    if on_policy:
        hidden = trunk("mlp_extractor.shared_net.") + trunk("mlp_extractor.policy_net.")
        # SB3 squashes an on-policy action only under gSDE, whose deviation is a matrix.
        squashed = bool(settings.get("squash_output"))
        if squashed and state["log_std"].ndim != 2:
            raise InputError("it sets squash_output without gSDE, which has no defined action.")
        return [*hidden, named_linear(state, "action_net")], squashed
    if "q_net.q_net.0.weight" in state:
        return numbered_layers(under(state, "q_net.q_net."), activation), False
    if not any(key.startswith("actor.log_std") for key in state):  # TD3 and DDPG
        return numbered_layers(under(state, "actor.mu."), activation), True
    if "actor.mu.weight" in state:  # SAC and TQC
        return [*trunk("actor.latent_pi."), named_linear(state, "actor.mu")], True
    limit = float(settings.get("clip_mean", 2.0))  # The same two, with gSDE
    mean = [named_linear(state, "actor.mu.0"), nn.Hardtanh(-limit, limit)]
    return [*trunk("actor.latent_pi."), *mean], True


def _policy(
    network: tuple[list[nn.Module], bool], spaces: list[_Space], normalizer: Normalizer, name: str
) -> HookedMesaPolicy:
    (modules, squashed), (observations, actions) = network, spaces
    return HookedMesaPolicy(
        nn.Sequential(*modules),
        head=_head(actions, squashed),
        info=PolicyInfo(name, "Stable-Baselines3", notes=normalizer.notes),
        **_observation_arguments(observations),
        **normalizer.arguments(),
    )


def from_zip(archive: zipfile.ZipFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    data = json.loads(archive.read("data"))
    state = load_tensors(archive.read("policy.pth"))
    module = data["policy_class"].get("__module__", "")
    network = _network(state, data.get("policy_kwargs") or {}, module, options)
    spaces = []
    for name in ("observation_space", "action_space"):
        # The readable bounds beside the pickle are rounded, and may be elided.
        pickled = read_pickle(base64.b64decode(data[name][":serialized:"]))
        spaces.append(_Space(pickled.class_name, pickled.state))
    normalizer = given_normalizer(options) or find_normalizer(
        path, data, "action_net.weight" in state
    )
    return _policy(network, spaces, normalizer, path.stem)


def is_live_model(source: object) -> bool:
    return any(base.__name__ == "BaseAlgorithm" for base in type(source).__mro__)


def from_live_model(model: Any, options: LoadOptions) -> HookedMesaPolicy:
    settings = model.policy_kwargs | {"activation_fn": model.policy.activation_fn}
    network = _network(model.policy.state_dict(), settings, "", options)
    spaces = [
        _Space(type(s).__name__, vars(s)) for s in (model.observation_space, model.action_space)
    ]
    normalizer, wrapper = given_normalizer(options), model.get_vec_normalize_env()
    if normalizer is None and wrapper is not None:
        normalizer = from_vec_normalize(vars(wrapper), "the model's VecNormalize")
    on_policy = hasattr(model.policy, "action_net")
    if normalizer is None and on_policy and model._last_original_obs is not None:
        raise missing_normalizer("it was trained under VecNormalize")
    return _policy(network, spaces, normalizer or Normalizer(), type(model).__name__)
