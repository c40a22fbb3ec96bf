"""Trees of parameters, from Flax's msgpack, from a pickle or from Orbax, as dicts of arrays."""

import importlib
import math
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
from torch import nn

from hookedmesa.errors import MAX_FILE_BYTES, InputError, NotFiniteError, reading
from hookedmesa.formats.inert_pickle import Record, as_array
from hookedmesa.formats.layers import linear

Tree = Mapping[str, Any]
_ARRAYS = ("_reconstruct", "_frombuffer", "_reconstruct_array")
# Flax's codes for an array and for a scalar.
_ARRAY_CODES = (1, 3)
_MOST_ENTRIES = 100_000


def _unpacked_array(code: int, data: bytes) -> Any:
    if code not in _ARRAY_CODES:
        return None
    shape, kind, values = msgpack.unpackb(data)
    if kind == "bfloat16":
        return (np.frombuffer(values, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
    if np.dtype(kind).kind not in "biuf":
        raise InputError(f"it holds an array of {kind}, not of numbers.")
    return np.frombuffer(values, kind).reshape(shape)


def from_msgpack(content: bytes) -> Any:
    return msgpack.unpackb(content, ext_hook=_unpacked_array, strict_map_key=False)


def plain(value: Any, counted: Iterator[int] | None = None) -> Any:
    """A pickle's records and sequences as dicts, and its arrays as NumPy's."""
    if next(counted := counted or count()) > _MOST_ENTRIES:
        raise InputError(f"it has more than the limit of {_MOST_ENTRIES:,} entries.")
    if isinstance(value, Record) and value.class_name in _ARRAYS:
        return as_array(value)
    if isinstance(value, Record):
        is_wrapper = value.class_name == "FrozenDict" and value.args
        value = value.args[0] if is_wrapper else value.state or value.entries
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return value
    return {str(key): plain(part, counted) for key, part in value.items()}


def from_orbax(folder: Path) -> Any:
    """Only Orbax can read its own store, which holds arrays and JSON, and no code."""
    try:
        orbax, jax = map(importlib.import_module, ("orbax.checkpoint", "jax"))
    except ModuleNotFoundError as error:
        raise InputError(
            f'reading it needs {error.name}. Install it with: pip install "hookedmesa[playground]"'
        ) from error
    # So that they count toward the policy's SHA-256.
    for file in (each for each in folder.rglob("*") if each.is_file() and each.stat().st_size):
        with reading(file, "a part of a checkpoint"):
            pass
    reader = orbax.PyTreeCheckpointer()
    listed = reader.metadata(folder.absolute()).item_metadata
    if 4 * sum(math.prod(each.shape or ()) for each in jax.tree.leaves(listed)) > MAX_FILE_BYTES:
        raise InputError(f"its weights are larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    as_numpy = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), listed)
    return plain(reader.restore(folder.absolute(), orbax.args.PyTreeRestore(restore_args=as_numpy)))


def parameters(tree: Tree) -> dict[str, Any]:
    """Without the `params` around them, which a `TrainState` has twice."""
    while isinstance(tree.get("params"), Mapping):
        tree = tree["params"]
    return dict(tree)


def as_tensor(values: Any) -> torch.Tensor:
    if np.isnan(own := np.array(values, np.float32)).any():
        raise NotFiniteError("Its weights hold NaN values.")
    return torch.from_numpy(own)


def take_dense(tree: dict[str, Any], prefix: str) -> list[nn.Linear]:
    """Its layers `PREFIX_0`, `PREFIX_1` and so on, which are taken out of it."""
    found: list[nn.Linear] = []
    while "kernel" in tree.get(name := f"{prefix}_{len(found)}", ()):
        own = tree.pop(name)
        bias = as_tensor(own["bias"]) if "bias" in own else None
        found.append(linear(as_tensor(own["kernel"]).T, bias))
    return found
