"""The classes and functions that a zip names. None is imported: each is known, or asked for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.inert_pickle import Record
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
