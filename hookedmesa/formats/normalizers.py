"""Observation statistics that are kept apart from a policy's weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped

from hookedmesa.errors import InputError, NotFiniteError, reading
from hookedmesa.formats.archives import ZIP_MAGIC, open_zip
from hookedmesa.formats.arrays import parse_arrays
from hookedmesa.formats.inert_pickle import Record, as_array, as_mapping, attributes, read_pickle
from hookedmesa.formats.options import NO_NORMALIZER, LoadOptions

# Arrays by key. A plain array has the key "".
Keyed = dict[str, np.ndarray]
_SPELLINGS = {
    "mean": ("mean", "obs_mean", "running_mean"),
    "std": ("std", "obs_std"),
    "var": ("var", "obs_var", "running_var", "variance"),
    "epsilon": ("epsilon", "eps"),
    "clip": ("clip", "clip_obs", "obs_clip"),
}
_FIELD_OF = {spelling: field for field, spellings in _SPELLINGS.items() for spelling in spellings}
# These have no effect on an observation.
_BOOKKEEPING = {
    *("count", "obs_count", "ret_count", "ret_mean", "ret_var", "ret_rms"),
    *("norm_reward", "clip_reward", "gamma", "training"),
}


@dataclass(frozen=True)
class Normalizer:
    """With no statistics, observations pass as they are. `note` tells the user which was used."""

    note: str | None = None
    mean: Float[np.ndarray, "..."] | None = None
    std: Float[np.ndarray, "..."] | None = None
    clip: float | None = None

    @property
    def notes(self) -> tuple[str, ...]:
        return () if self.note is None else (self.note,)

    @property
    def mean_or_0(self) -> Float[np.ndarray, "..."]:
        return np.zeros(()) if self.mean is None else self.mean

    @property
    def std_or_1(self) -> Float[np.ndarray, "..."]:
        return np.ones(()) if self.std is None else self.std

    def apply(self, obs: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        limit = np.inf if self.clip is None else self.clip
        return np.asarray(np.clip((obs - self.mean_or_0) / self.std_or_1, -limit, limit))


@dataclass(frozen=True)
class Usage:
    """What a VecNormalize remembers of its run, which can tie it to a model.

    Attributes:
        last_raw: The newest observation of each environment, before it was normalised.
        observations: How many went into the statistics.
        returns: How many went into the statistics of rewards. A reset counts in only one of them.
    """

    last_raw: Keyed
    observations: float
    returns: float
    frozen: bool


@dataclass(frozen=True)
class Statistics:
    """A normaliser for each key that has one. `usage` is None unless it is a VecNormalize."""

    origin: str
    by_key: Mapping[str, Normalizer]
    usage: Usage | None = None

    @property
    def note(self) -> str:
        if self.by_key:
            return f"Observations are normalised with {self.origin}."
        return f"{self.origin} normalises rewards only, so observations stay raw."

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
    for field, array in numbers.items():
        if field != "clip" and not np.isfinite(array).all():
            raise NotFiniteError(f"{field!r} holds a value that is missing or infinite.")
        if field != "mean" and not (array >= 0).all():
            raise InputError(f"{field!r} holds a negative value.")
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
    return Normalizer(None, numbers["mean"], _deviation(numbers), None if clip == np.inf else clip)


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


def read_statistics(path: Path) -> Statistics:
    """A pickled VecNormalize or RunningMeanStd, or an .npz or JSON file of statistics."""
    with reading(path, "a normaliser (.pkl, .npz or .json)"):
        content = path.read_bytes()
        if content.startswith(ZIP_MAGIC):
            names = tuple(name.removesuffix(".npy") for name in open_zip(content).namelist())
            return _from_fields(parse_arrays(content, names), str(path))
        if not content.startswith(b"\x80"):
            return _from_fields(json.loads(content, object_pairs_hook=_without_repeats), str(path))
        pickled = read_pickle(content)
        if isinstance(pickled, Record) and pickled.class_name == "RunningMeanStd":
            own = of_running_mean_std(pickled)
            clipping = "no clip" if own.clip is None else f"clipped to ±{own.clip:g}"
            return Statistics(f"{path} ({clipping})", {"": own})
        if not (isinstance(pickled, Record) and "norm_obs" in (pickled.state or ())):
            raise InputError(
                "it is a pickle, but not of a VecNormalize or RunningMeanStd. None of it was run."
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
    part = statistics.by_key.get("", Normalizer())
    return Normalizer(statistics.note, part.mean, part.std, part.clip)


def given_normalizer(options: LoadOptions) -> Normalizer | None:
    """What the user passed, if anything."""
    if options.normalizer is None:
        return None
    if options.normalizer == NO_NORMALIZER:
        return Normalizer()
    return read_normalizer(Path(options.normalizer))
