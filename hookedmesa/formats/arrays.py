"""NumPy's .npy and .npz files: recorded observations, directions and statistics."""

import io
import math
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from hookedmesa.envs.recordings import MARKERS
from hookedmesa.errors import MAX_FILE_BYTES, InputError, reading
from hookedmesa.formats.archives import ZIP_MAGIC, open_zip

NPY_MAGIC = b"\x93NUMPY"


def _parse_npy(content: bytes) -> Shaped[np.ndarray, "..."]:
    stream, npy = io.BytesIO(content), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.kind not in "biuf":
        raise InputError(f"it holds values of type {dtype}, not numbers.")
    if math.prod(shape) * dtype.itemsize > MAX_FILE_BYTES:
        raise InputError(f"its array is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return np.asarray(np.load(io.BytesIO(content), allow_pickle=False))


def parse_arrays(content: bytes, names: tuple[str, ...]) -> dict[str, Shaped[np.ndarray, "..."]]:
    """Those of an .npz's arrays that are in `names`."""
    archive = open_zip(content)
    present = [name for name in names if f"{name}.npy" in archive.namelist()]
    return {name: _parse_npy(archive.read(f"{name}.npy")) for name in present}


def read_array(path: Path, names: tuple[str, ...]) -> Shaped[np.ndarray, "..."]:
    """An .npy's array; or an .npz's only array, or else the first of `names` that it has."""
    with reading(path, "a .npy or .npz file"):
        content = path.read_bytes()
        if not content.startswith(ZIP_MAGIC):
            return _parse_npy(content)
        stored = tuple(name.removesuffix(".npy") for name in open_zip(content).namelist())
        arrays = parse_arrays(content, stored if len(stored) == 1 else names)
        if not arrays:
            raise InputError(f"it holds {', '.join(stored)}. Name the one to use {names[0]!r}.")
        return next(iter(arrays.values()))


def read_arrays(path: Path) -> dict[str, Shaped[np.ndarray, "..."]]:
    """An .npz's arrays by name, or an .npy's under "". Beside `observations` or `obs`, only those
    that say where episodes are."""
    with reading(path, "a .npy or .npz file"):
        content = path.read_bytes()
        if not content.startswith(ZIP_MAGIC):
            return {"": _parse_npy(content)}
        stored = tuple(name.removesuffix(".npy") for name in open_zip(content).namelist())
        named = ("observations", "obs")
        return parse_arrays(content, (*named, *MARKERS) if set(named) & set(stored) else stored)
