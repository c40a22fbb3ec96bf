"""Observation statistics: reading them, and noticing those that a checkpoint may have had."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError, NotFiniteError, option, reading
from hookedmesa.formats.archives import NPY_MAGIC, ZIP_MAGIC, load_tensors, open_zip, parse_arrays
from hookedmesa.formats.inert_pickle import Record, as_array, as_mapping, attributes, read_pickle
from hookedmesa.formats.layers import State, UnknownLayoutError, is_bystander, is_network
from hookedmesa.formats.networks import Clamp, ScaleShift
from hookedmesa.formats.options import NO_NORMALIZER, LoadOptions, checked_shape
from hookedmesa.policy.encoder import Array, ObservationEncoder, as_tensor

# Arrays by key. A plain array has the key "".
Keyed = dict[str, np.ndarray]
_SPELLINGS = {
    "mean": ("mean", "obs_mean", "running_mean"),
    "std": ("std", "obs_std"),
    "var": ("var", "obs_var", "running_var", "variance"),
    "epsilon": ("epsilon", "eps"),
    "clip": ("clip", "clip_obs", "obs_clip"),
}
_FIELD_OF = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
# These have no effect on an observation.
_BOOKKEEPING = {
    *("count", "obs_count", "ret_count", "ret_mean", "ret_var", "ret_rms"),
    *("norm_reward", "clip_reward", "gamma", "training"),
}
_WRITE_THEM = "Write the statistics with np.savez(FILE, mean=..., std=...), and pass that."
_OBSERVATION = r"(?<![a-z])(obs?|observation|state|input)s?"
_STATISTICS = re.compile(
    r"normali[sz]|(?<![a-z])(norm|rms|scaler|z_?filter)(?![a-z])|preprocessor|mean_?std"
    rf"|^([sx]_)?(mean|var)$|clip_obs|({_OBSERVATION}|running)_?"
    r"(mean|std|var|stat|filter|scal|shift|offset|norm|rms|clip|divis)",
    re.IGNORECASE,
)
_MOMENT = re.compile(
    r"(?<![a-z])(mean|mu(?![a-z])|std|sigma|var|stat[si]|moment|scale)", re.IGNORECASE
)
_AMOUNT = r"(scale|shift|offset|mean|std|var|divisor)$|clip"
_OF_SOMETHING_ELSE = re.compile(
    r"rew|ret(urn)?s?(?![a-z])|adv|grad|privileged|(layer|batch|weight)_?norm|action|score|loss"
    r"|beta",
    re.IGNORECASE,
)
_READ_SUFFIXES = (".pkl", ".pickle", ".p", ".npz", ".npy", ".json")
_DATA_SUFFIXES = (
    *(*_READ_SUFFIXES, ".pt", ".pth", ".safetensors", ".joblib", ".gz"),
    *(".yaml", ".yml", ".txt", ".csv"),
)
_CHECKPOINT_FOLDER = re.compile(r"nn|(saved_)?models?|checkpoints?|ckpts?|weights")
MAX_STATISTICS_BYTES = 2**18


class ByteEncoder(ObservationEncoder):
    """rl_games's PPO divides any uint8 observation by 255, and no file says if there was one."""

    def raw(self, obs: Shaped[Tensor, "row ..."], dtype: torch.dtype) -> Float[Tensor, "row ..."]:
        return super().raw(obs / 255 if obs.dtype == torch.uint8 else obs, dtype)


@dataclass(frozen=True)
class Normalizer:
    """With no statistics, observations pass as they are. `notes` tell the user which were used."""

    notes: tuple[str, ...] = ()
    mean: Float[np.ndarray, "..."] | None = None
    std: Float[np.ndarray, "..."] | None = None
    clip: float | None = None

    @classmethod
    def own(cls, mean: Array, std: Array, clip: float | None = None) -> Self:
        """The statistics that a checkpoint holds."""
        mean, std = (as_tensor(each).detach().double().numpy() for each in (mean, std))
        note = "Observations are normalised with the checkpoint's statistics."
        return cls((note,), mean, std, clip)

    @property
    def mean_or_0(self) -> Float[np.ndarray, "..."]:
        return np.zeros(()) if self.mean is None else self.mean

    @property
    def std_or_1(self) -> Float[np.ndarray, "..."]:
        return np.ones(()) if self.std is None else self.std

    def apply(self, obs: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        limit = np.inf if self.clip is None else self.clip
        return np.asarray(np.clip((obs - self.mean_or_0) / self.std_or_1, -limit, limit))

    def encoder(self, shape: tuple[int, ...] | None = None) -> ObservationEncoder:
        """An image's `shape` is (channel, height, width), and its channels may come last."""
        is_image = shape is not None and len(checked_shape(shape)) == 3 and shape[0] <= shape[-1]
        return ObservationEncoder(shape, self.mean, self.std, self.clip, channels_first=is_image)

    def undoing(self) -> list[nn.Module]:
        """From a critic's output back to the units of the return."""
        if self.clip is None:
            return []
        scale, shift = torch.as_tensor(self.std), torch.as_tensor(self.mean)
        return [Clamp(-self.clip, self.clip), ScaleShift(scale, shift)]


@dataclass(frozen=True)
class Usage:
    """What a VecNormalize remembers of its run, which can tie it to a model."""

    last_raw: Keyed
    # How many went into the statistics. A reset counts in only one of the two.
    observations: float
    returns: float
    frozen: bool


@dataclass(frozen=True)
class Statistics:
    """A normaliser for each key that has one, of one of `frames` stacked frames. `usage` is None
    unless it is a VecNormalize. `remark` is added to what the user is told."""

    origin: str = ""
    by_key: Mapping[str, Normalizer] = field(default_factory=dict)
    usage: Usage | None = None
    frames: int = 1
    remark: str = ""

    @property
    def note(self) -> str:
        used = f"Observations are normalised with {self.origin}." if self.by_key else ""
        return f"{used} {self.remark}".strip()

    @classmethod
    def of_vec_normalize(cls, wrapper: Any, origin: str) -> Self:
        """From a VecNormalize, pickled or live."""
        fields = attributes(wrapper)
        running = fields["obs_rms"] if fields["norm_obs"] else {}
        keyed = as_mapping(running)
        moments = {k: attributes(v) for k, v in ({"": running} if keyed is None else keyed).items()}
        if keyed is not None and fields.get("norm_obs_keys") is not None:
            moments = {key: moments[key] for key in moments if key in fields["norm_obs_keys"]}
        shared = {"epsilon": fields["epsilon"], "clip": fields["clip_obs"]}
        usage = Usage(
            keyed_arrays(fields.get("old_obs")),
            max((float(as_array(own["count"])) for own in moments.values()), default=0.0),
            float(as_array(attributes(fields["ret_rms"])["count"])),
            not fields["training"],
        )
        return cls(origin, {key: _normalizer(own | shared) for key, own in moments.items()}, usage)


def keyed_arrays(value: Any) -> Keyed:
    """A batch of observations, pickled or not, in its own dtype. Empty if there is none."""
    parts = as_mapping(value)
    parts = {"": value} if parts is None else parts
    arrays = {k: v if isinstance(v, np.ndarray) else as_array(v) for k, v in parts.items()}
    return {key: array for key, array in arrays.items() if parts[key] is not None and array.size}


def _numbers(values: Mapping[str, Any]) -> Keyed:
    numbers: Keyed = {}
    for name, value in values.items():
        if name not in _FIELD_OF and name not in _BOOKKEEPING:
            raise InputError(
                f"its field {name!r} is not understood, and may change the observations. The "
                f"fields of a normaliser are {', '.join(_SPELLINGS)}."
            )
        if name in _FIELD_OF and value is not None:
            if _FIELD_OF[name] in numbers:
                raise InputError(f"it gives {_FIELD_OF[name]!r} twice, once as {name!r}.")
            numbers[_FIELD_OF[name]] = as_array(value).astype(np.float64)
    if "mean" not in numbers or not {"std", "var"} & set(numbers):
        raise InputError("a normaliser needs 'mean', and 'std' or 'var'.")
    for name, array in numbers.items():
        if name != "clip" and not np.isfinite(array).all():
            raise NotFiniteError(f"{name!r} holds a value that is missing or infinite.")
        if name != "mean" and not (array >= 0).all():
            raise InputError(f"{name!r} holds a negative value.")
    return numbers


def _deviation(numbers: Keyed) -> Float[np.ndarray, "..."]:
    std, epsilon = numbers.get("std"), numbers.get("epsilon")
    if "var" in numbers:
        found = np.sqrt(numbers["var"] + (1e-8 if epsilon is None else epsilon))
        twins = (found, np.sqrt(numbers["var"]))
        if std is not None and not any(np.allclose(std, twin, 1e-4, 0) for twin in twins):
            raise InputError("its 'std' is not the square root of its 'var'. Keep only one.")
        return np.asarray(std if std is not None and epsilon is None else found)
    assert std is not None
    if epsilon is not None and not np.allclose(std + epsilon, np.sqrt(std**2 + epsilon), 1e-5, 0):
        raise InputError(
            "it gives 'epsilon' beside 'std', and some frameworks add it to the deviation, others "
            "to the variance. Give 'var' with 'epsilon', or a 'std' that includes it."
        )
    return np.asarray(std if epsilon is None else std + epsilon)


def _normalizer(values: Mapping[str, Any]) -> Normalizer:
    numbers = _numbers(values)
    clip = float(numbers.get("clip", np.inf))
    return Normalizer((), numbers["mean"], _deviation(numbers), None if clip == np.inf else clip)


def _from_fields(values: dict[str, Any], origin: str) -> Statistics:
    """Fields at the top apply to every key. VecNormalize's `obs_rms` may hold the others."""
    if not (switch := values.pop("norm_obs", True)):
        return Statistics(origin, {})
    if isinstance(switch, str):
        raise InputError(f"'norm_obs' is true or false, not the text {switch!r}.")
    values = _without_repeats([*values.pop("obs_rms", {}).items(), *values.items()])
    keyed = {k: v for k, v in values.items() if isinstance(v, dict) and k not in _BOOKKEEPING}
    shared = {name: value for name, value in values.items() if name not in keyed}
    parts = keyed or {"": {}}
    return Statistics(origin, {key: _normalizer(shared | own) for key, own in parts.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise InputError("it gives one field twice.")
    return found


def of_running_mean_std(pickled: Record) -> Normalizer:
    """Tianshou's keeps its clip. Stable-Baselines3's leaves that to VecNormalize, which has 10."""
    fields = attributes(pickled)
    usual = 10.0 if pickled.origin.startswith("stable_baselines") else None
    if clip := fields.pop("clip_max", usual):
        fields["clip"] = clip
    return _normalizer(fields)


def _parsed(content: bytes) -> Any:
    if content.startswith(ZIP_MAGIC) and any("data.pkl" in n for n in open_zip(content).namelist()):
        return load_tensors(content)
    if content.startswith((ZIP_MAGIC, NPY_MAGIC)):
        return parse_arrays(content)
    if content.startswith(b"\x80"):
        return read_pickle(content)
    return json.loads(content, object_pairs_hook=_without_repeats)


def read_statistics(path: Path) -> Statistics:
    """A pickled VecNormalize or RunningMeanStd, or a file of statistics by name."""
    with reading(path, "a normaliser (.pkl, .npz or .json)"):
        pickled = _parsed(path.read_bytes())
        if (fields := as_mapping(pickled)) is not None:
            if "" in fields or is_network(fields) or any(map(is_network, fields.values())):
                raise InputError(f"it is not a file of statistics alone. {_WRITE_THEM}")
            return _from_fields(fields, str(path))
        if isinstance(pickled, Record) and pickled.class_name == "RunningMeanStd":
            own = of_running_mean_std(pickled)
            clipping = "no clip" if own.clip is None else f"clipped to ±{own.clip:g}"
            return Statistics(f"{path} ({clipping})", {"": own})
        if not (isinstance(pickled, Record) and "norm_obs" in (pickled.state or ())):
            raise InputError(
                f"it is not a VecNormalize or RunningMeanStd, and none of it was run. {_WRITE_THEM}"
            )
        if not pickled.origin.startswith("stable_baselines"):
            raise InputError(
                f"it holds a subclass of VecNormalize ({pickled.origin or 'defined in a script'}), "
                "whose code is not read. Write its mean, var, epsilon and clip to a JSON file."
            )
        return Statistics.of_vec_normalize(pickled, str(path))


def read_normalizer(path: Path) -> Normalizer:
    """The statistics of a policy that takes one array."""
    statistics = read_statistics(path)
    if keys := [key for key in statistics.by_key if key]:
        raise InputError(f"{path} normalises a Dict ({', '.join(keys)}), not one array.")
    note = statistics.note or f"{path} normalises rewards only, so observations stay raw."
    return replace(statistics.by_key.get("", Normalizer()), notes=(note,))


def given_normalizer(options: LoadOptions) -> Normalizer | None:
    """What the user passed, if anything."""
    if options.normalizer is None:
        return None
    if options.normalizer == NO_NORMALIZER:
        return Normalizer()
    return read_normalizer(Path(options.normalizer))


def running_statistics(state: State) -> Normalizer | None:
    """rl_games's running mean and variance, which Sample Factory shares."""
    if not state:
        return None
    if unknown := set(state) - {"running_mean", "running_var", "count"}:
        raise UnknownLayoutError(f"its normaliser has an unknown part ({min(unknown)}).")
    return Normalizer.own(state["running_mean"], (state["running_var"].double() + 1e-5).sqrt(), 5.0)


def named_values(saved: Any, depth: int = 6) -> Iterator[tuple[str, Any]]:
    """A checkpoint's entries, and what lies within those that may be about its observations."""
    for key, value in saved.items():
        name = about = str(key)
        # These words also name networks that only help to train.
        if math.prod(_shape(value)) > 1:
            about = re.sub(r"(?<![a-z])(value|v|ema|old)(?![a-z])", "", name)
        if is_bystander(about) or _OF_SOMETHING_ELSE.search(name):
            continue
        yield name, value
        inner = value.state if isinstance(value, Record) else value
        if isinstance(inner, list | tuple):
            inner = {f"{name}[{index}]": each for index, each in enumerate(inner[:8])}
        if depth and isinstance(inner, Mapping) and not is_network(inner):
            yield from named_values(inner, depth - 1)


def _shape(value: Any) -> tuple[int, ...]:
    """That of an array of real numbers, or else ()."""
    if isinstance(value, Record) and value.class_name in ("_reconstruct", "_frombuffer"):
        with suppress(ValueError, TypeError):
            return as_array(value).shape
    # Whole numbers alone are mostly the sizes of layers.
    if isinstance(value, list | tuple) and not all(isinstance(each, int) for each in value):
        numbers = (
            isinstance(v, int | float) or getattr(v, "class_name", "") == "scalar" for v in value
        )
        return (len(value),) if all(numbers) else ()
    return tuple(value.shape) if isinstance(value, Tensor | np.ndarray) else ()


def _is_as_wide(value: Any, widths: set[int]) -> bool:
    """One number for each channel, or a few stacked, or a matrix that whitens."""
    shape = _shape(value)
    size = math.prod(shape)
    return bool(shape) and any(
        size == width or (width > 1 and width in shape and size in (2 * width, 3 * width, width**2))
        for width in widths
    )


def input_widths(state: State) -> set[int]:
    """Those that a layer takes and no layer gives, and that of the first layer."""
    shapes = [v.shape for k, v in state.items() if "weight" in k and getattr(v, "ndim", 0) == 2]
    fed = {outputs for outputs, _ in shapes}
    return {inputs for n, (_, inputs) in enumerate(shapes) if n == 0 or inputs not in fed}


def statistics_in(saved: State, widths: set[int]) -> str | None:
    """An entry that may hold observation statistics, or turns them on, in words."""
    for name, value in named_values(saved):
        if _is_as_wide(value, widths):
            return f"its entry {name} is as wide as an observation, and may have normalised it"
        holds = value is True or isinstance(value, Tensor | Record)
        holds = holds or (isinstance(value, Mapping | list | tuple) and len(value) > 0)
        if type(value) in (int, float, str) and re.search(f"{_OBSERVATION}.*norm|norm.*_obs", name):
            holds = str(value).lower() not in ("", "0", "0.0", "none", "false")
        elif type(value) in (int, float) and re.search(_AMOUNT, name):
            holds = value not in (0, math.inf) and (value != 1 or "clip" in name)
        # Mixed-precision training saves a "scaler" of gradients.
        of_gradients = isinstance(value, Mapping) and "growth_factor" in value
        if holds and _STATISTICS.search(name) and not of_gradients:
            return f"its entry {name} shows a normaliser, but not how it was applied"
    return None


def _holds_moments(path: Path, widths: set[int]) -> bool:
    """Whether it has something like a mean that is as wide as an observation."""
    # It may be anyone's file, and broken in any way.
    with suppress(Exception):
        if path.suffix in _READ_SUFFIXES and path.stat().st_size < MAX_STATISTICS_BYTES:
            entries = named_values({path.stem: _parsed(path.read_bytes())})
            names = [name or path.stem for name, value in entries if _is_as_wide(value, widths)]
            return any(map(_MOMENT.search, names))
    return False


def statistics_beside(path: Path, widths: set[int]) -> str | None:
    """A file of what may be observation statistics, which is no checkpoint of the same series."""
    series, others = re.sub(r"\d+", "", path.name), sorted(path.parent.iterdir())
    if _CHECKPOINT_FOLDER.fullmatch(path.absolute().parent.name):
        others += sorted(path.absolute().parent.parent.glob("*.*"))
    for other in others:
        name = other.stem.removeprefix(path.stem)
        if other.suffix not in _DATA_SUFFIXES or re.sub(r"\d+", "", other.name) == series:
            continue
        if is_bystander(name) or _OF_SOMETHING_ELSE.search(name):
            continue
        if _STATISTICS.search(name) or _holds_moments(other, widths):
            return f"{other.name} lies beside it, and does not say how it was applied"
    return None


def normalizer_request(evidence: str) -> str:
    return (
        f"{option('normalizer', 'FILE')} ({evidence}; {option('normalizer', 'none')} if it takes "
        "raw observations)"
    )
