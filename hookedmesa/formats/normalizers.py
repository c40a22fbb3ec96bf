"""Observation statistics that are kept apart from a policy's weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.archives import ZIP_MAGIC
from hookedmesa.formats.arrays import parse_arrays
from hookedmesa.formats.inert_pickle import Record, as_array, read_pickle
from hookedmesa.formats.options import NO_NORMALIZER, LoadOptions

_FIELDS = ("mean", "std", "var", "epsilon", "clip")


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

    def arguments(self) -> dict[str, Any]:
        return {"obs_mean": self.mean, "obs_std": self.std, "obs_clip": self.clip}


def from_statistics(values: Mapping[str, Any], origin: str) -> Normalizer:
    if "mean" not in values or not {"std", "var"} & set(values):
        raise InputError("a normaliser needs 'mean', and 'std' or 'var'.")
    numbers = {name: as_array(values[name]) for name in _FIELDS if values.get(name) is not None}
    if (numbers.get("var", np.zeros(1)) < 0).any():
        raise InputError("'var' holds a negative variance.")
    std = (
        numbers["std"]
        if "std" in numbers
        else np.sqrt(numbers["var"] + numbers.get("epsilon", 1e-8))
    )
    clip = float(numbers["clip"]) if "clip" in numbers and numbers["clip"] != np.inf else None
    return Normalizer(f"Observations are normalised with {origin}.", numbers["mean"], std, clip)


def from_vec_normalize(fields: Mapping[str, Any], origin: str) -> Normalizer:
    """From a VecNormalize's attributes, pickled or live."""
    if not fields["norm_obs"]:
        return Normalizer(f"{origin} normalises rewards only, so observations stay raw.")
    moments = fields["obs_rms"]
    if isinstance(moments, dict):
        raise InputError("it normalises Dict observations, which an MLP policy does not take.")
    statistics = moments.state if isinstance(moments, Record) else vars(moments)
    extra = {"epsilon": fields["epsilon"], "clip": fields["clip_obs"]}
    return from_statistics(statistics | extra, origin)


def read_normalizer(path: Path) -> Normalizer:
    """A VecNormalize pickle, or an .npz or JSON file of statistics."""
    with reading(path, "a normaliser (VecNormalize .pkl, .npz or .json)"):
        content = path.read_bytes()
        if content.startswith(ZIP_MAGIC):
            return from_statistics(parse_arrays(content, _FIELDS), str(path))
        if not content.startswith(b"\x80"):
            return from_statistics(json.loads(content), str(path))
        pickled = read_pickle(content)
        if not (isinstance(pickled, Record) and "norm_obs" in (pickled.state or ())):
            raise InputError("it is a pickle, but not of a VecNormalize. Nothing in it was run.")
        return from_vec_normalize(pickled.state, str(path))


def given_normalizer(options: LoadOptions) -> Normalizer | None:
    """What the user passed, if anything."""
    if options.normalizer is None:
        return None
    if options.normalizer == NO_NORMALIZER:
        return Normalizer()
    return read_normalizer(Path(options.normalizer))
