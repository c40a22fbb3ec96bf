"""The files that `model.save` and `model.policy.save` write. A class that they name is known or
asked for, and never imported."""

import base64
import json
import re
import zipfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option, reading
from hookedmesa.formats.archives import load_tensors, open_zip
from hookedmesa.formats.inert_pickle import Record, as_array, as_mapping, attributes, read_pickle
from hookedmesa.formats.layers import Activation, State, StateDict, parts_in
from hookedmesa.formats.options import LoadOptions, activation_class, agreed_activation
from hookedmesa.formats.sb3 import live, sbx
from hookedmesa.formats.sb3.live import LiveModel
from hookedmesa.formats.sb3.networks import Model, Modules, assemble
from hookedmesa.formats.sb3.vec_normalize import LastStep, as_given, from_folder
from hookedmesa.formats.side_files import read_zoo_run
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import ACTIVATIONS

MAX_CATEGORIES = 2**20
# The policies of `imitation` only set layer sizes.
_KNOWN_POLICIES = (*live.FRAMEWORK_MODULES, "imitation.policies.base.")
_SPACES = ("observation_space", "action_space")
# The attributes that are read, and may be pickled.
_PICKLED = (
    *(*_SPACES, "policy_class", "policy_kwargs", "_last_obs", "_last_original_obs"),
    *("num_timesteps", "_total_timesteps", "_current_progress_remaining", "exploration_rate"),
)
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
_STANDARD_EXTRACTORS = {
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
# Copies of other weights, and those that `assemble` reads as they are.
_SPARE = r"\w+_target\.|(actor\.)?log_std$"
_MAX_STRIDE = 8


def _space(pickled: Any) -> Space[Any]:
    """Today's Gymnasium space, from the record of any version's, or of gym's."""
    kind, fields = pickled.class_name, attributes(pickled)
    if kind == "Dict":
        parts = as_mapping(fields["spaces"]) or {}
        # A list keeps the saved order, in which features are joined.
        return spaces.Dict([(key, _space(part)) for key, part in parts.items()])
    if kind == "Box":
        low, high = as_array(fields["low"]), as_array(fields["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if kind not in ("Discrete", "MultiDiscrete", "MultiBinary"):
        raise InputError(f"it has a space of the kind {kind or 'custom'}, which is not supported.")
    counts = as_array(fields["nvec" if kind == "MultiDiscrete" else "n"]).astype(int)
    if (counts.prod if kind == "MultiBinary" else counts.sum)(dtype=float) > MAX_CATEGORIES:
        raise InputError(f"its {kind} space is past the limit of {MAX_CATEGORIES:,} values.")
    if kind == "MultiBinary":
        return spaces.MultiBinary(counts.tolist())
    start = as_array(fields.get("start", 0)).astype(int)
    if kind == "Discrete":
        return spaces.Discrete(int(counts), start=int(start))
    return spaces.MultiDiscrete(counts, start=start + 0 * counts)


def _attributes(written: State) -> dict[str, Any]:
    """A zip's JSON, as `vars(model)`. The readable copy beside a pickle is rounded, or elided."""
    data = dict(written)
    for name in _PICKLED:
        if isinstance(data.get(name), dict) and ":serialized:" in data[name]:
            data[name] = read_pickle(base64.b64decode(data[name][":serialized:"]))
    return data | {name: _space(data[name]) for name in _SPACES}


def _origin(saved: Any) -> str:
    """The full name of a pickled class, and nothing for any other value."""
    return saved.origin if isinstance(saved, type) and issubclass(saved, Record) else ""


def _ask_for_code(problem: str, by_activation: str = "") -> InputError:
    """`by_activation` says when naming an activation is enough."""
    ways = f"Name its code as {option('module', 'MODULE:CLASS')}, or load it with "
    ways += "Stable-Baselines3 and pass the model itself."
    if by_activation:
        ways += f" If {by_activation}, it is enough to pass {option('activation', 'NAME')}."
    return InputError(f"{problem}. {ways}")


def _torch_activation(saved: Any) -> partial[nn.Module] | None:
    """One of torch's activations, alone or in a `partial` with plain arguments."""
    if isinstance(saved, partial):  # From `sbx`. No file can give one.
        return saved
    args, kwargs = (), dict[str, Any]()
    if isinstance(saved, Record) and saved.origin == "functools.partial":
        saved, args, kwargs = saved.state[0], saved.state[1], saved.state[2] or {}
    module, _, name = _origin(saved).rpartition(".")
    plain = all(isinstance(value, float | int | str) for value in (*args, *kwargs.values()))
    if module != "torch.nn.modules.activation" or name.lower() not in ACTIVATIONS or not plain:
        return None
    return partial(ACTIVATIONS[name.lower()], *args, **kwargs)


def _could_be(saved: Any, activation: type[nn.Module]) -> bool:
    """False if pickled code or arguments show that it is not plainly `activation()`."""
    if isinstance(saved, Record) and saved.origin == "functools.partial":
        return False
    if not isinstance(saved, Record) or not saved.class_name.endswith("_function"):
        return not _origin(saved).startswith("torch.")
    code, *_, closure = saved.args
    constants, names = [part for part in code.args if isinstance(part, tuple)][:2]
    arguments = any(type(value) in (float, int, str) for value in constants)
    called = set(names) - {"torch", "th", "nn", "modules", "activation"}
    return not arguments and not closure and called == {activation.__name__}


def _activation(saved: Any, default: str | None, options: LoadOptions) -> Activation:
    """`saved` is `activation_fn`, or None if the policy's class left it at `default`."""
    known = _torch_activation(saved)
    if options.module is not None:
        if saved is None or known:
            raise InputError(f"it names no custom class, so {option('module')} does not apply.")
        if options.activation is not None:
            raise InputError(f"give its activation as {option('module')} or by name, not both.")
        return options.build_module
    if saved is None:
        return agreed_activation(default, options.activation)
    if known:
        agreed_activation(known.func.__name__, options.activation)
        return known
    if options.activation is None:
        raise _ask_for_code("its activation is custom", "it is one of torch's, with no arguments")
    if not _could_be(saved, activation_class(options.activation)):
        raise _ask_for_code(f"its activation is not a plain {options.activation}")
    return activation_class(options.activation)


def _plain(saved: Any) -> Any:
    """Saved keyword arguments as they were, for a class that the user has named."""
    if isinstance(saved, dict):
        return {key: _plain(value) for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(map(_plain, saved))
    if (known := _torch_activation(saved)) is not None:
        return known
    if isinstance(saved, Record) or _origin(saved):
        raise InputError(
            f"the arguments of its custom class hold code ({saved.origin}), which is not run from "
            "a file. Load it with Stable-Baselines3, and pass the model itself."
        )
    return saved


def _with_weights(module: nn.Module, state: State) -> nn.Module:
    """The user's own module keeps its tensors, to which it may hold other references."""
    with user_code.running(f"Giving {type(module).__name__} the zip's weights"):
        module.load_state_dict(state)
    return module


def _cnn(state: StateDict, strides: tuple[int, ...], activation: Activation) -> Modules:
    layers: Modules = []
    for depth, stride in enumerate(strides):
        layers += [state.convolution(f"cnn.{2 * depth}", stride), activation()]
    return [*layers, nn.Flatten(), state.linear("linear.0"), activation()]


def _standard_extractor(state: StateDict, prefix: str, space: Space[Any]) -> Modules:
    """Stable-Baselines3's own extractors, which their weights and the space tell apart."""
    if isinstance(space, spaces.Dict):
        parts, inner = space.spaces.items(), f"{prefix}extractors"
        return live.joined({k: _standard_extractor(state, f"{inner}.{k}.", v) for k, v in parts})
    own = state.take(prefix)
    layers = _cnn(own, (4, 2, 1), nn.ReLU) if "cnn.4.weight" in own else live.flattened(space)
    state |= {prefix + key: tensor for key, tensor in own.items()}
    return layers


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


def _check_custom_policy(written: State, rebuilt: bool, options: LoadOptions) -> None:
    """A zip lists the members of its policy's class, but not what `__init__` or a base does."""
    methods = [
        name
        for name, text in written.items()
        if name not in live.HARMLESS_METHODS
        and str(text).startswith(("<function", "<staticmethod", "<classmethod", "<property"))
        and not name.startswith(("__annotate", ":"))
    ]
    problem = "its policy class is custom, and is not run from a file"
    if methods or not rebuilt:
        raise _ask_for_code(f"{problem} (it has {', '.join(methods)})" if methods else problem)
    if options.activation is None:
        raise _ask_for_code(problem, "it sets nothing but layer sizes and the activation")


class _SavedModel(Model):
    """Builds layers from a policy's tensors. Those that nothing has taken stay in `unused`."""

    def __init__(self, written: State, state: StateDict, options: LoadOptions, known: bool) -> None:
        self.attributes = data = _attributes(written)
        self.state, self.settings = state, dict(data["policy_kwargs"])
        self.unused, self.options = StateDict(state), options
        self.unused.drop(_SPARE)
        if self.has("pi_features_extractor"):
            self.unused.drop(r"features_extractor\.")
        settings, origin = self.settings, _origin(data.get("policy_class"))
        lstm = set(settings.get("lstm_kwargs") or ()) - {"bias", "dropout"}
        if unknown := ", ".join(sorted(set(settings) - _KNOWN_SETTINGS | lstm)):
            raise _ask_for_code(f"its policy_kwargs set {unknown}, which may change its actions")
        is_ars, extractor = "n_delta" in data, settings.get("features_extractor_class")
        if not known:
            # Nothing shows which of ARS's two classes it extends, or which extractor it sets.
            plain = not (is_ars or extractor or state.has(r".*features_extractor\."))
            _check_custom_policy(written["policy_class"], plain, options)
        if is_ars:
            settings.setdefault("squash_output", not origin.endswith("ARSLinearPolicy"))
        # The options describe a custom extractor if there is one, and else the activation.
        self.is_custom = extractor is not None and _origin(extractor) not in _STANDARD_EXTRACTORS
        if self.is_custom:
            options = LoadOptions(activation=options.activation if options.module else None)
        on_policy = self.has("value_net")
        last = ["action_net", "value_net"] if on_policy else []
        last += ["actor.mu", "actor.log_std"] if state.has(r"actor\.log_std\.") else []
        if any(f"{name}.weight" not in state for name in last):
            raise InputError("its last layers were replaced, and a zip does not say by what.")
        default = ("tanh" if on_policy else "relu") if known else None
        self.activation = _activation(settings.get("activation_fn"), default, options)
        buffer = written.get("rollout_buffer_class") or {}
        self.masked = "maskable" in origin or "maskable" in buffer.get("__module__", "")
        if "policy_class" not in data:
            # A policy that was saved alone lists all its arguments, and MaskablePPO's has no gSDE.
            self.masked = on_policy and "use_sde" not in settings

    def _layer(self, state: StateDict) -> nn.Module:
        if "ra_mean" in state:
            return live.from_renorm(state, float(self.settings.get("batch_norm_eps", 0.001)))
        if "weight" in state and state.keys() <= {"weight", "bias"} and state["weight"].ndim == 2:
            return state.linear("")
        lstm = state.recurrent("") if "weight_hh_l0" in state else None
        return lstm or _with_weights(self.activation(), state)

    def layers(self, path: str, hidden: bool = False) -> Modules:
        state = self.unused.take(f"{path}.")
        if state.has("weight"):
            return [self._layer(state)]
        modules: Modules = []
        while state:
            own = state.take(f"{len(modules)}.")
            # The only module without weights is the activation, which follows a Linear layer.
            if not own and not (modules and isinstance(modules[-1], nn.Linear)):
                raise InputError(f"it has a layer that is not understood ({path}.{min(state)}).")
            modules.append(self._layer(own))
        if hidden and modules and isinstance(modules[-1], nn.Linear):
            modules.append(self._layer(StateDict()))
        return modules

    def extractor(self, path: str) -> Modules:
        space, options = self.attributes["observation_space"], self.options
        if not self.is_custom:
            return _standard_extractor(self.unused, f"{path}.", space)
        state = self.unused.take(f"{path}.")
        if options.module is not None:
            saved = self.settings.get("features_extractor_kwargs") or {}
            kwargs = {} if isinstance(options.module, nn.Module) else _plain(saved)
            return [_with_weights(options.build_module(space, **kwargs), state)]
        strides = _only_strides(state, space)
        if strides and options.activation is not None:
            return _cnn(state, strides, activation_class(options.activation))
        plain = f"it only runs convolutions (strides {strides}, no padding) and a Linear layer"
        raise _ask_for_code(
            "its features extractor is custom, and is not run from a file",
            f"{plain}, each with one activation" if strides else "",
        )

    def check_all_used(self) -> None:
        actors = "actor.features_extractor" if self.has("actor") else "pi_features_extractor"
        for key in sorted(self.unused):
            copy = re.match(r"(vf_|critic\.)features_extractor", key)
            if not (copy and self.same_weights(actors, copy[0])):
                raise InputError(f"it has a network that is not understood (at {key}).")


def _with_users_class(data: State, state: State, options: LoadOptions) -> Model:
    """The policy, built by the user's own class as Stable-Baselines3 builds it."""
    saved = {k: v for k, v in data["policy_kwargs"].items() if not k.startswith("optimizer_")}
    kwargs = {} if isinstance(options.module, nn.Module) else _plain(saved)
    args = [data[name] for name in _SPACES]
    if "n_delta" not in data:
        args.append(lambda _: 0.0)  # The learning rate, which ARS does not take.
    if data.get("use_sde"):
        kwargs["use_sde"] = True
    return LiveModel(_with_weights(options.build_module(*args, **kwargs), state), data)


def _last_step(path: Path) -> LastStep:
    with reading(path, "a Stable-Baselines3 model"):
        return LastStep(_attributes(json.loads(open_zip(path.read_bytes()).read("data"))))


def _policy(
    written: State, saved: State, path: Path, options: LoadOptions, current: bool | None
) -> HookedMesaPolicy:
    options.refuse("head", "obs_shape")
    # As a plain dict, it lists no modules without weights: the settings say what those are.
    data, state = _attributes(written), parts_in(dict(saved))
    if options.module is None and state.has(r".*\.(weight|bias)_mask$"):
        raise InputError(
            "it was saved with pruning masks. Call torch.nn.utils.prune.remove on each pruned "
            "layer before saving, or pass the model itself."
        )
    known = "policy_class" not in data or _origin(data["policy_class"]).startswith(_KNOWN_POLICIES)
    if known or options.module is None:
        model: Model = _SavedModel(written, state, options, known)
    else:
        model = _with_users_class(data, state, options)
    zoo, last = read_zoo_run(path), LastStep(data)
    if options.normalizer is None:
        policy = assemble(model, from_folder(last, path, zoo, _last_step), path.stem, current)
    else:
        pairing = as_given(last, options.normalizer, zoo.environment.frame_stack if zoo else 1)
        policy = assemble(model, pairing, path.stem, None)
    if isinstance(model, _SavedModel):
        model.check_all_used()
    policy.info = replace(policy.info, environment=zoo.environment if zoo else None)
    return policy


def from_zip(archive: zipfile.ZipFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """What `model.save` wrote."""
    written, current = json.loads(archive.read("data")), None
    # gym's bounds were often not those of the same task today, and its wrappers left them alone.
    if "gymnasium." in written["observation_space"][":type:"]:
        listed = archive.read("system_info.txt") if "system_info.txt" in archive.namelist() else b""
        current = bool(re.search(rb"Gymnasium: [1-9]", listed))
    if "policy.pth" in archive.namelist():
        return _policy(written, load_tensors(archive.read("policy.pth")), path, options, current)
    written, weights = sbx.as_baselines(written)
    sbx.check_observes_numbers(_attributes(written)["observation_space"])
    policy = _policy(written, weights, path, options, current)
    policy.info = replace(policy.info, format="SBX")
    return policy


def from_saved_policy(saved: State, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """What `model.policy.save` wrote: its weights and arguments, but nothing of its training."""
    settings = {key: value for key, value in saved["data"].items() if key != "lr_schedule"}
    current = False if settings["observation_space"].origin.startswith("gymnasium.") else None
    written = {name: settings.pop(name) for name in _SPACES} | {"policy_kwargs": settings}
    return _policy(written, saved["state_dict"], path, options, current)
