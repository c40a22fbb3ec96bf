"""The files that `model.save` and `model.policy.save` write."""

import base64
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import nn

from hookedmesa.errors import InputError, option, reading
from hookedmesa.formats.archives import check_size, load_tensors, open_zip
from hookedmesa.formats.inert_pickle import (
    Record,
    as_array,
    as_mapping,
    attributes,
    check_pickles,
    read_pickle,
)
from hookedmesa.formats.layers import State
from hookedmesa.formats.options import NO_NORMALIZER, LoadOptions, activation_class
from hookedmesa.formats.rl_zoo import read_zoo_run
from hookedmesa.formats.sb3 import rebuild
from hookedmesa.formats.sb3.live import model_of
from hookedmesa.formats.sb3.model import Model
from hookedmesa.formats.sb3.networks import assemble
from hookedmesa.formats.sb3.rebuild import Weights, built, with_weights
from hookedmesa.formats.sb3.vec_normalize import LastStep, Pairing, from_folder, from_named_file
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

MAX_CATEGORIES = 2**20
# The policies of `imitation` only set layer sizes.
_KNOWN_POLICIES = (*rebuild.FRAMEWORKS, "imitation.policies.base.")
Extractor = Callable[[State], list[nn.Module]]


class Data(Mapping[str, Any]):
    """A zip's JSON, which reads like `vars(model)`. A pickled attribute is read inertly."""

    def __init__(self, written: dict[str, Any]) -> None:
        self.written = written

    def __getitem__(self, name: str) -> Any:
        entry = self.written[name]
        # The readable copy beside a pickle is rounded, and may be elided.
        if isinstance(entry, dict) and ":serialized:" in entry:
            pickled = read_pickle(base64.b64decode(entry[":serialized:"]))
            return _space(pickled) if name.endswith("_space") else pickled
        return entry

    def __contains__(self, name: object) -> bool:
        return name in self.written

    def __iter__(self) -> Iterator[str]:
        return iter(self.written)

    def __len__(self) -> int:
        return len(self.written)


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


def _with_users_class(data: Data, state: State, named: Callable[..., Any]) -> Model:
    """The policy, built by the user's own class as Stable-Baselines3 builds it."""
    saved = {k: v for k, v in data["policy_kwargs"].items() if not k.startswith("optimizer_")}
    kwargs = {} if isinstance(named, nn.Module) else rebuild.plain_arguments(saved)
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
    if saved is None or rebuild.origin_of(saved) in rebuild.STANDARD_EXTRACTORS:
        return partial(rebuild.standard_extractor, space=space), options
    written = data.written["policy_kwargs"]["features_extractor_class"]
    name = rebuild.origin_of(saved) or re.sub(r"<class '(.*)'>", r"\1", str(written))
    named, activation = options.user_callable(), None
    if named is None and options.activation is not None:
        activation = activation_class(options.activation)
        options = replace(options, activation=None)
    kwargs = settings.get("features_extractor_kwargs") or {}
    custom = rebuild.CustomExtractor(name[:100], space, kwargs, named, activation)
    return custom, replace(options, module=None)


def _activation(
    settings: Mapping[str, Any], default: str | None, options: LoadOptions
) -> rebuild.Activation:
    saved, named = settings.get("activation_fn"), options.user_callable()
    if named is None:
        return rebuild.activation_of(saved, default, options)
    if saved is None or rebuild.torch_activation(saved) is not None:
        raise InputError(f"it names no custom class, so {option('module')} does not apply.")
    if options.activation is not None:
        raise InputError(f"give its activation as {option('module')} or by name, not both.")
    return partial(built, named)


def _rebuilt(data: Data, state: State, options: LoadOptions, known: bool) -> tuple[Model, Weights]:
    settings, origin = dict(data["policy_kwargs"]), rebuild.origin_of(data.get("policy_class"))
    rebuild.check_settings(settings)
    is_ars = "n_delta" in data
    if not known:
        # Nothing shows which of ARS's two classes it extends, or which extractor it sets.
        plain = not is_ars and not any("features_extractor." in key for key in state)
        plain = plain and "features_extractor_class" not in settings
        rebuild.check_custom_policy(data.written["policy_class"], options, plain)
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
    if "policy_class" not in data:
        # A policy that was saved alone lists all its arguments, and MaskablePPO's has no gSDE.
        masked = on_policy and "use_sde" not in settings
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


def _last_step(path: Path) -> LastStep:
    with reading(path, "a Stable-Baselines3 model"):
        return LastStep(Data(json.loads(open_zip(path.read_bytes()).read("data"))))


def _policy(
    data: Data, saved: State, path: Path, options: LoadOptions, current: bool | None
) -> HookedMesaPolicy:
    options.refuse("head", "obs_shape")
    # `torch.compile` adds this to the keys of whatever it wraps.
    state = {key.replace("_orig_mod.", ""): tensor for key, tensor in saved.items()}
    check_size(list(state.values()))
    known = "policy_class" not in data
    known = known or rebuild.origin_of(data["policy_class"]).startswith(_KNOWN_POLICIES)
    weights = None
    if not known and (named := options.user_callable()) is not None:
        model = _with_users_class(data, state, named)
    else:
        model, weights = _rebuilt(data, state, options, known)

    zoo, last, given = read_zoo_run(path), LastStep(data), options.normalizer
    if given is None:
        pairing = from_folder(last, path, zoo, _last_step)
    elif given == NO_NORMALIZER:
        pairing = Pairing()
    else:
        pairing = from_named_file(last, Path(given), zoo.environment.frame_stack if zoo else 1)
    policy = assemble(model, pairing, path.stem, current if given is None else None)
    policy.info = replace(policy.info, environment=zoo.environment if zoo else None)
    if weights is not None:
        actors = "actor.features_extractor" if model.has("actor") else "features_extractor"
        weights.check_all_used(partial(model.same_weights, actors))
    return policy


def from_zip(archive: zipfile.ZipFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """What `model.save` wrote."""
    data, current = Data(json.loads(archive.read("data"))), None
    # gym's bounds were often not those of the same task today, and its wrappers left them alone.
    if "gymnasium." in data.written["observation_space"][":type:"]:
        listed = archive.read("system_info.txt") if "system_info.txt" in archive.namelist() else b""
        current = bool(re.search(rb"Gymnasium: [1-9]", listed))
    return _policy(data, load_tensors(archive.read("policy.pth")), path, options, current)


def is_saved_policy(pickled: bytes) -> bool:
    """Whether this is the `data.pkl` in a file that `model.policy.save` wrote."""
    return b"_dummy_schedule" in pickled and b"observation_space" in pickled


def from_saved_policy(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """It holds the weights and the arguments of the policy, but nothing of its training."""
    archive = open_zip(content)
    pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    check_pickles(pickled)
    # Its spaces and classes are read as records, and never imported.
    named = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    stand_ins: list[Any] = [(type("Record", (Record,), {"origin": n}), n) for n in named]
    with torch.serialization.safe_globals(stand_ins):
        saved = load_tensors(content)
    settings = {key: value for key, value in saved["data"].items() if key != "lr_schedule"}
    current = False if settings["observation_space"].origin.startswith("gymnasium.") else None
    both = {key: _space(settings.pop(key)) for key in ("observation_space", "action_space")}
    data = Data({**both, "policy_kwargs": settings})
    return _policy(data, saved["state_dict"], path, options, current)
