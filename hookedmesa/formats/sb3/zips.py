"""A model that `model.save` wrote."""

import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.archives import check_size, load_tensors
from hookedmesa.formats.layers import State
from hookedmesa.formats.options import LoadOptions, activation_class
from hookedmesa.formats.rl_zoo import read_zoo_run
from hookedmesa.formats.sb3 import classes, extractors
from hookedmesa.formats.sb3.assemble import assemble
from hookedmesa.formats.sb3.data import Data
from hookedmesa.formats.sb3.history import History
from hookedmesa.formats.sb3.live import model_of
from hookedmesa.formats.sb3.model import Model
from hookedmesa.formats.sb3.observations import telling_bounds
from hookedmesa.formats.sb3.search import statistics_for
from hookedmesa.formats.sb3.weights import Weights, built, with_weights
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

# The policies of `imitation` only set layer sizes.
_KNOWN_POLICIES = (*classes.FRAMEWORKS, "imitation.policies.base.")
Extractor = Callable[[State], list[nn.Module]]


def _with_users_class(data: Data, state: State, named: Callable[..., Any]) -> Model:
    """The policy, built by the user's own class as Stable-Baselines3 builds it."""
    saved = {k: v for k, v in data["policy_kwargs"].items() if not k.startswith("optimizer_")}
    kwargs = {} if isinstance(named, nn.Module) else classes.plain_arguments(saved)
    args = [data["observation_space"], data["action_space"]]
    if "n_delta" not in data:
        args.append(lambda _: 0.0)  # The learning rate, which ARS does not take.
    if data.get("use_sde"):
        kwargs["use_sde"] = True
    return model_of(with_weights(built(named, *args, **kwargs), state), data)


def _extractor(data: Data, options: LoadOptions) -> tuple[Extractor, LoadOptions]:
    """What builds the extractor, and the options that it leaves for the rest of the policy."""
    settings, space = data["policy_kwargs"], data["observation_space"]
    saved = settings.get("features_extractor_class")
    if saved is None or classes.origin_of(saved) in extractors.STANDARD:
        return partial(extractors.standard, space=space), options
    name = re.sub(
        r"<class '(.*)'>", r"\1", data.written["policy_kwargs"]["features_extractor_class"]
    )
    named, activation = options.user_callable(), None
    if named is None and options.activation is not None:
        activation, options = (
            activation_class(options.activation),
            replace(options, activation=None),
        )
    kwargs = settings.get("features_extractor_kwargs") or {}
    custom = extractors.CustomExtractor(name[:100], space, kwargs, named, activation)
    return custom, replace(options, module=None)


def _activation(
    settings: Mapping[str, Any], default: str | None, options: LoadOptions
) -> classes.Activation:
    saved, named = settings.get("activation_fn"), options.user_callable()
    if named is None:
        return classes.activation_of(saved, default, options)
    if saved is None or classes.torch_activation(saved) is not None:
        raise InputError(f"it names no custom class, so {option('module')} does not apply.")
    if options.activation is not None:
        raise InputError(f"give its activation as {option('module')} or by name, not both.")
    return partial(built, named)


def _rebuilt(data: Data, state: State, options: LoadOptions, known: bool) -> tuple[Model, Weights]:
    settings, origin = dict(data["policy_kwargs"]), classes.origin_of(data["policy_class"])
    classes.check_settings(settings)
    is_ars = "n_delta" in data
    if not known:
        # Nothing shows which of ARS's two classes it extends, or which extractor it sets.
        plain = not is_ars and not any("features_extractor." in key for key in state)
        plain = plain and "features_extractor_class" not in settings
        classes.check_custom_policy(data.written["policy_class"], options, plain)
    if is_ars:
        settings.setdefault("squash_output", not origin.endswith("ARSLinearPolicy"))
    extractor, options = _extractor(data, options)
    on_policy = any(key.startswith("value_net.") for key in state)
    if on_policy and not {"action_net.weight", "value_net.weight"} <= state.keys():
        raise InputError("its last layers were replaced, and a zip does not say by what.")
    default = "tanh" if on_policy else "relu"
    activation = _activation(settings, default if known else None, options)
    weights = Weights(state, activation, float(settings.get("batch_norm_eps", 0.001)))
    buffer = data.written.get("rollout_buffer_class") or {}
    masked = "maskable" in origin or "maskable" in buffer.get("__module__", "")
    model = Model(
        data,
        state,
        settings,
        masked,
        weights.layers,
        lambda path: extractor(weights.take(path)),
        weights.lstm,
    )
    return model, weights


def _gymnasium_is_current(archive: zipfile.ZipFile) -> bool:
    listed = archive.read("system_info.txt") if "system_info.txt" in archive.namelist() else b""
    return bool(re.search(rb"Gymnasium: [1-9]", listed))


def from_zip(archive: zipfile.ZipFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("head")
    data, saved = Data(archive), load_tensors(archive.read("policy.pth"))
    # `torch.compile` adds this to the keys of whatever it wraps.
    state = {key.replace("_orig_mod.", ""): tensor for key, tensor in saved.items()}
    check_size(list(state.values()))
    known = classes.origin_of(data["policy_class"]).startswith(_KNOWN_POLICIES)
    weights = None
    if not known and (named := options.user_callable()) is not None:
        model = _with_users_class(data, state, named)
    else:
        model, weights = _rebuilt(data, state, options, known)

    zoo = read_zoo_run(path)
    choice = statistics_for(path, History.of(data), zoo, options.normalizer)
    info = PolicyInfo(path.stem, environment=None if zoo is None else zoo.environment)
    # gym's bounds were often not those of the same task today, and its wrappers left them alone.
    if options.normalizer is None and "gymnasium." in data.written["observation_space"][":type:"]:
        current, normalised = _gymnasium_is_current(archive), bool(choice.statistics.by_key)
        info = replace(
            info, observation_space=telling_bounds(model.observations, current, normalised)
        )
    policy = assemble(model, choice, info)
    if weights is not None:
        actors = "actor.features_extractor" if model.has("actor") else "features_extractor"
        weights.check_all_used(partial(model.same_weights, actors))
    return policy
