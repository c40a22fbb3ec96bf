"""A policy's parts other than its networks, as JSON and tensors, and back."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError
from hookedmesa.formats.native.values import Json, decoded, encoded
from hookedmesa.policy.encoder import DictEncoder, Encoder, ObservationEncoder, parts_of
from hookedmesa.policy.memory import InitialState, Memory

MOST_OBSERVED_VALUES = 2**22
_ENCODER_SETTINGS = ("shape", "clip", "categories", "raw_shape", "channels_first", "frames")
_SPACE_FIELDS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


def describe_encoder(encoder: Encoder, tensors: dict[str, Tensor]) -> Json:
    described = []
    for index, (key, part) in enumerate(parts_of(encoder).items()):
        tensors |= {f"encoder.{index}.{name}": v for name, v in part.state_dict().items()}
        described.append([key, {name: getattr(part, name) for name in _ENCODER_SETTINGS}])
    return described


def build_encoder(described: Json, tensors: Mapping[str, Tensor]) -> Encoder:
    parts = {}
    for index, (key, settings) in enumerate(described):
        size = sum(settings["categories"] or ()) + math.prod(settings["shape"] or ())
        if size > MOST_OBSERVED_VALUES:
            raise InputError(f"its observations pass the limit of {MOST_OBSERVED_VALUES:,} values.")
        mean, std = (tensors.get(f"encoder.{index}.{name}") for name in ("mean", "std"))
        chosen = {name: settings[name] for name in _ENCODER_SETTINGS if name in settings}
        parts[str(key)] = ObservationEncoder(mean=mean, std=std, **chosen)
    return parts[""] if "" in parts else DictEncoder(parts)


def describe_memory(memory: Memory | None, path: str, tensors: dict[str, Tensor]) -> Json:
    """The state of one row, with each tensor's batch axis."""
    if memory is None:
        return None
    axes = enumerate(part.batch_axis for part in memory.parts)

    def refer(values: Tensor) -> Json:
        index, axis = next(axes)
        tensors[f"{path}.{index}"] = values
        return {"state": [index, axis]}

    return encoded(memory.unpack(memory.start(1)), refer)


def build_memory(described: Json, path: str, tensors: Mapping[str, Tensor]) -> InitialState | None:
    def part(rows: int, place: list[int]) -> Tensor:
        return tensors[f"{path}.{place[0]}"].repeat_interleave(rows, dim=place[1])

    if described is None:
        return None
    return lambda rows: decoded(described, {"state": partial(part, rows)})


def describe_space(space: Space[Any] | None, path: str, tensors: dict[str, Tensor]) -> Json:
    described = []
    for index, (key, part) in enumerate({} if space is None else array_spaces(space).items()):
        kind = next(name for name in _SPACE_FIELDS if isinstance(part, getattr(spaces, name)))
        for name in _SPACE_FIELDS[kind]:
            tensors[f"{path}.{index}.{name}"] = torch.from_numpy(np.array(getattr(part, name)))
        described.append([key, kind])
    return described


def build_space(described: Json, path: str, tensors: Mapping[str, Tensor]) -> Space[Any] | None:
    parts: dict[str, Space[Any]] = {}
    for index, (key, kind) in enumerate(described):
        fields = {name: tensors[f"{path}.{index}.{name}"].numpy() for name in _SPACE_FIELDS[kind]}
        if kind == "Box":
            parts[key] = spaces.Box(fields["low"], fields["high"], dtype=fields["low"].dtype)
        else:
            parts[key] = getattr(spaces, kind)(**{n: v.tolist() for n, v in fields.items()})
    return parts.get("", spaces.Dict(list(parts.items())) if parts else None)
