"""A zip's layers, from its tensors. A class that it names is known or asked for, never imported."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.inert_pickle import Record
from hookedmesa.formats.layers import (
    Parts,
    State,
    filled,
    linear,
    named_linear,
    recurrent_layer,
    under,
)
from hookedmesa.formats.networks import ByKey
from hookedmesa.formats.options import LoadOptions, activation_class
from hookedmesa.policy.layers import ACTIVATIONS

Activation = Callable[[], nn.Module]
FRAMEWORKS = ("stable_baselines3.", "sb3_contrib.")
# Those methods of a policy that build it or train it, and take no part in choosing an action.
HARMLESS_METHODS = {"__init__", "_get_constructor_parameters", "init_weights", "evaluate_actions"}
LIVE_INSTEAD = "or load it with Stable-Baselines3 and pass the model itself"
_KNOWN_SETTINGS = {
    # These are read, or show in the tensors.
    *("activation_fn", "net_arch", "squash_output", "normalize_images", "with_bias", "clip_mean"),
    *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    *("use_sde", "full_std", "use_expln", "sde_net_arch", "n_critics", "n_quantiles"),
    *("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"),
    *("batch_norm", "batch_norm_eps"),
    # These only matter in training.
    *("ortho_init", "log_std_init", "optimizer_class", "optimizer_kwargs", "device"),
    *("batch_norm_momentum", "renorm_warmup_steps"),
}


def origin_of(saved: Any) -> str:
    """The full name of a class that is pickled by name. One that is pickled whole has none."""
    return saved.origin if isinstance(saved, type) and issubclass(saved, Record) else ""


def check_settings(settings: Mapping[str, Any]) -> None:
    lstm = set(settings.get("lstm_kwargs") or ()) - {"bias", "dropout"}
    if unknown := sorted(set(settings) - _KNOWN_SETTINGS) + sorted(lstm):
        raise InputError(
            f"its policy_kwargs set {', '.join(unknown)}, which may change its actions and is not "
            f"understood. Name a custom policy class as {option('module', 'MODULE:CLASS')}, "
            f"{LIVE_INSTEAD}."
        )


def check_custom_policy(written: Mapping[str, Any], options: LoadOptions, rebuilt: bool) -> None:
    """A zip lists the members of its policy's class, but not what `__init__` or a base does."""
    methods = [
        name
        for name, text in written.items()
        if name not in HARMLESS_METHODS
        and str(text).startswith(("<function", "<staticmethod", "<classmethod", "<property"))
        and not name.startswith(("__annotate", ":"))
    ]
    name_it = f"Name the class as {option('module', 'MODULE:CLASS')}, {LIVE_INSTEAD}."
    if methods or not rebuilt:
        has = f" has its own {', '.join(methods)}, and" if methods else ""
        raise InputError(f"its policy class is custom,{has} is not run from a file. {name_it}")
    if options.activation is None:
        raise InputError(
            "its policy class is custom, and is not run from a file. If it sets nothing but layer "
            f"sizes and the activation, pass {option('activation', 'NAME')}. Otherwise: {name_it}"
        )


def torch_activation(saved: Any) -> Activation | None:
    """One of torch's activations, alone or in a `partial` with plain arguments."""
    args, kwargs = (), dict[str, Any]()
    if isinstance(saved, Record) and saved.origin == "functools.partial":
        saved, args, kwargs = saved.state[0], saved.state[1], saved.state[2] or {}
    module, _, name = origin_of(saved).rpartition(".")
    plain = all(isinstance(value, float | int | str) for value in (*args, *kwargs.values()))
    if module != "torch.nn.modules.activation" or name.lower() not in ACTIVATIONS or not plain:
        return None
    return partial(ACTIVATIONS[name.lower()], *args, **kwargs)


def _could_be(saved: Any, activation: type[nn.Module]) -> bool:
    """False if pickled code or arguments show that it is not plainly `activation()`."""
    if isinstance(saved, Record) and saved.origin == "functools.partial":
        return False
    if not isinstance(saved, Record) or not saved.class_name.endswith("_function"):
        return not origin_of(saved).startswith("torch.")
    code, *_, closure = saved.args
    constants, names = [part for part in code.args if isinstance(part, tuple)][:2]
    arguments = any(type(value) in (float, int, str) for value in constants)
    called = set(names) - {"torch", "th", "nn", "modules", "activation"}
    return not arguments and not closure and called == {activation.__name__}


def activation_of(saved: Any, default: str | None, options: LoadOptions) -> Activation:
    """`saved` is `activation_fn`, or None if the policy's class left it at `default`."""
    if saved is None:
        return options.choose_activation(default)
    if isinstance(known := torch_activation(saved), partial):
        options.choose_activation(known.func.__name__)
        return known
    name_it = f"name it as {option('module', 'MODULE:CALLABLE')}, {LIVE_INSTEAD}."
    if options.activation is None:
        raise InputError(
            "its activation is custom code, which is not run from a file. If it is one of torch's, "
            f"with no arguments, pass {option('activation', 'NAME')}. Otherwise {name_it}"
        )
    if not _could_be(saved, activation_class(options.activation)):
        raise InputError(
            f"its activation is not a plain {options.activation}: it has arguments, or calls "
            f"something else. Leave out {option('activation')} and {name_it}"
        )
    return activation_class(options.activation)


def plain_arguments(saved: Any) -> Any:
    """Saved keyword arguments as they were, for a class that the user has named."""
    if isinstance(saved, dict):
        return {key: plain_arguments(value) for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(map(plain_arguments, saved))
    if (known := torch_activation(saved)) is not None:
        return known
    if isinstance(saved, Record) or origin_of(saved):
        raise InputError(
            f"the arguments of its custom class hold code ({saved.origin}), which is not run from "
            "a file. Load it with Stable-Baselines3, and pass the model itself."
        )
    return saved


# Copies of other weights, and those that `assemble` reads as they are.
_SPARE = re.compile(r"(\w+_target|pi_features_extractor)\.|(actor\.)?log_std$")


def with_weights(module: nn.Module, state: State) -> nn.Module:
    """The user's own module keeps its tensors, to which it may hold other references."""
    with user_code.running(f"Giving {type(module).__name__} the zip's weights"):
        module.load_state_dict(state)
    return module


def built(named: Callable[..., Any], /, *args: Any, **kwargs: Any) -> nn.Module:
    """What the user named as `module`, called with these arguments."""
    with user_code.running(option("module")), torch.random.fork_rng(devices=[]):
        module = copy.deepcopy(named) if isinstance(named, nn.Module) else named(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise InputError(f"{option('module')} gives a {type(module).__name__}, not an nn.Module.")
    return module


def from_renorm(renorm: State, eps: float) -> nn.BatchNorm1d:
    """Outside training, CrossQ's BatchRenorm is a plain BatchNorm."""
    names = {"scale": "weight", "ra_mean": "running_mean", "ra_var": "running_var"}
    names["steps"] = "num_batches_tracked"
    state = {names.get(key, key): tensor for key, tensor in renorm.items()}
    return filled(nn.BatchNorm1d(len(renorm["scale"]), eps), state)


class Weights:
    """Builds layers from a policy's tensors, and keeps track of those that nothing has used."""

    def __init__(self, state: State, activation: Activation, batch_norm_eps: float) -> None:
        self.state, self.activation, self.batch_norm_eps = state, activation, batch_norm_eps
        self.unused = {key for key in state if not _SPARE.match(key)}

    def take(self, path: str) -> dict[str, Any]:
        found = under(self.state, f"{path}.")
        self.unused -= {f"{path}.{key}" for key in found}
        return found

    def _layer(self, state: State) -> nn.Module:
        if "ra_mean" in state:
            return from_renorm(state, self.batch_norm_eps)
        if "weight" in state and state.keys() <= {"weight", "bias"} and state["weight"].ndim == 2:
            return linear(state["weight"], state.get("bias"))
        return with_weights(self.activation(), state)

    def layers(self, path: str, hidden: bool) -> list[nn.Module]:
        state = self.take(path)
        if "weight" in state:
            return [self._layer(state)]
        modules: list[nn.Module] = []
        while state:
            own = under(state, f"{len(modules)}.")
            # The only module without weights is the activation, which follows a Linear layer.
            if not own and not (modules and isinstance(modules[-1], nn.Linear)):
                raise InputError(f"it has a layer that is not understood ({path}.{min(state)}).")
            state = {k: v for k, v in state.items() if not k.startswith(f"{len(modules)}.")}
            modules.append(self._layer(own))
        if hidden and modules and isinstance(modules[-1], nn.Linear):
            modules.append(self._layer({}))
        return modules

    def lstm(self, path: str) -> nn.LSTM:
        lstm = recurrent_layer(self.take(path))
        if not isinstance(lstm, nn.LSTM):
            raise InputError(f"the weights at {path} are not those of an LSTM.")
        return lstm

    def check_all_used(self, shared: Callable[[str], bool]) -> None:
        """`shared` tells whether the extractor at a path is a copy of the actor's."""
        for key in sorted(self.unused):
            copied = re.match(r"(vf_|critic\.)features_extractor", key)
            if not (copied and shared(copied[0])):
                raise InputError(f"it has a network that is not understood (at {key}).")


STANDARD_EXTRACTORS = {
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
_NATURE_STRIDES = (4, 2, 1)
_MAX_STRIDE = 8


def flattened(space: Space[Any]) -> list[nn.Module]:
    """The encoder flattens other arrays, so that an MLP stays a plain one."""
    is_volume = isinstance(space, spaces.Box) and len(space.shape) > 2
    return [nn.Flatten()] if is_volume else []


def joined(parts: Mapping[str, list[nn.Module]]) -> list[nn.Module]:
    each = {key: nn.Sequential(*own) if own else nn.Flatten() for key, own in parts.items()}
    return [ByKey(each)]


def _cnn(state: State, strides: tuple[int, ...], activation: Activation) -> list[nn.Module]:
    names = [f"cnn.{2 * depth}" for depth in range(len(strides))]
    if {key.rpartition(".")[0] for key in state} != {*names, "linear.0"}:
        raise InputError("the weights of its features extractor are not those of a NatureCNN.")
    layers: list[nn.Module] = []
    for name, stride in zip(names, strides, strict=True):
        layers += [Parts(state).convolution(name, stride), activation()]
    return [*layers, nn.Flatten(), named_linear(state, "linear.0"), activation()]


def standard_extractor(state: State, space: Space[Any]) -> list[nn.Module]:
    """Stable-Baselines3's own extractors, which their weights and the space tell apart."""
    if not isinstance(space, spaces.Dict):
        return _cnn(state, _NATURE_STRIDES, nn.ReLU) if state else flattened(space)
    owned = {key: under(state, f"extractors.{key}.") for key in space.spaces}
    if sum(map(len, owned.values())) != len(state):
        raise InputError("its features extractor has weights that belong to no key.")
    return joined({key: standard_extractor(owned[key], part) for key, part in space.spaces.items()})


def _only_strides(state: State, space: Space[Any]) -> tuple[int, ...] | None:
    """For a CNN laid out as in Stable-Baselines3's guide, the strides if only one reading fits.

    The readings tried have any stride up to the kernel's size, padding that keeps the size or
    none, and pooling at the end or none. Only one without padding or pooling is taken.
    """
    depth = sum(bool(re.fullmatch(r"cnn\.\d+\.weight", key)) for key in state)
    names = [f"cnn.{2 * index}" for index in range(depth)]
    layout = {key.rpartition(".")[0] for key in state} == {*names, "linear.0"}
    kernels = [state[f"{name}.weight"].shape for name in names] if layout else []
    if not kernels or len(space.shape or ()) != 3 or any(len(kernel) != 4 for kernel in kernels):
        return None
    # For each size so far, up to two ways to reach it. A padded layer has a negative stride.
    ways: dict[tuple[int, ...], list[tuple[int, ...]]] = {(space.shape or ())[1:]: [()]}
    for _, _, *kernel in kernels:
        reached: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        strides = range(1, min(max(kernel), _MAX_STRIDE) + 1)
        for size, stride, pad in product(ways, strides, {0, (min(kernel) - 1) // 2}):
            after = tuple(
                (n + 2 * pad - k) // stride + 1 for n, k in zip(size, kernel, strict=True)
            )
            new = [(*way, -stride if pad else stride) for way in ways[size]]
            reached[after] = (reached.get(after, []) + new)[:2]
        ways = {size: found for size, found in reached.items() if min(size) > 0}
    places = state["linear.0.weight"].shape[-1] / kernels[-1][0]
    fitting = [way for (h, w), found in ways.items() if h * w == places for way in found]
    pooled = places == 1 or any((h // 2) * (w // 2) == places for h, w in ways)
    return fitting[0] if len(fitting) == 1 and not pooled and min(fitting[0]) > 0 else None


@dataclass(frozen=True)
class CustomExtractor:
    """A class that a zip names and does not hold. The user names it, or gives its activation."""

    name: str
    space: Space[Any]
    kwargs: Mapping[str, Any]
    named: Callable[..., Any] | None
    activation: Activation | None

    def __call__(self, state: State) -> list[nn.Module]:
        if self.named is not None:
            kwargs = {} if isinstance(self.named, nn.Module) else plain_arguments(self.kwargs)
            return [with_weights(built(self.named, self.space, **kwargs), state)]
        strides = _only_strides(state, self.space)
        if strides is not None and self.activation is not None:
            return _cnn(state, strides, self.activation)
        plain = (
            f" If it only runs its convolutions (strides {strides}, no padding) and its Linear "
            f"layer, each with one activation, pass that as {option('activation', 'NAME')}."
        )
        raise InputError(
            f"its features extractor is custom ({self.name}), and is not run from a file. Name "
            f"the class as {option('module', 'MODULE:CLASS')}, {LIVE_INSTEAD}."
            + ("" if strides is None else plain)
        )
