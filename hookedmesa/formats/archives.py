"""Opening zip archives, torch files and NumPy's .npy and .npz files within limits."""

import io
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped

from hookedmesa.envs.recordings import MARKERS
from hookedmesa.errors import MAX_FILE_BYTES, InputError, reading
from hookedmesa.formats.inert_pickle import check_pickles, stand_in

MAX_MEMBERS = 10_000
ZIP_MAGIC, NPY_MAGIC = b"PK\x03\x04", b"\x93NUMPY"
OLD_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# What training scripts keep beside their weights. Each is read as a Record, and never imported.
_PLAIN_DATA = (
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")
        for name in ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
    ),
    *("numpy.dtype", "numpy.ndarray", "argparse.Namespace", "types.SimpleNamespace"),
    *("pathlib.PosixPath", "pathlib.WindowsPath", "tianshou.utils.statistics.RunningMeanStd"),
)


def is_pickle(content: bytes) -> bool:
    """One that torch did not write."""
    return content.startswith(b"\x80") and OLD_TORCH_MAGIC not in content[:32]


def open_zip(content: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = archive.infolist()
    # zipfile stops at a member's declared size, so these sizes cannot understate what is read.
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_FILE_BYTES:
        raise InputError(
            f"the archive unpacks past the limit of {MAX_FILE_BYTES >> 20} MiB "
            f"or {MAX_MEMBERS:,} entries."
        )
    # torch can be told to write no checksums, and zipfile skips one that is None.
    if not any(member.CRC for member in members):
        for member in members:
            member.CRC = None  # type: ignore[assignment]
    return archive


def load_tensors(content: bytes, any_class: bool = False) -> Any:
    """A torch file's tensors and plain values. A NumPy value is a Record, for `as_array`. With
    `any_class`, so is every other object."""
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        # torch.load does not look at checksums, so it would take damaged weights.
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        for member in archive.infolist():
            if member.filename.lower().endswith("data.pkl"):
                check_pickles(archive.read(member))
    elif OLD_TORCH_MAGIC in content[:32]:
        check_pickles(content, 5)
    else:
        raise InputError(
            "torch.save did not write it, and no other pickle is loaded, since one can run code. "
            "Save the weights with torch.save(network.state_dict(), FILE)."
        )
    names = list(_PLAIN_DATA)
    if any_class:
        names += torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    try:
        # A newer pickle protocol draws a warning, and then the error below.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            torch.serialization.safe_globals([(stand_in(name), name) for name in set(names)]),
        ):
            return torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")
    except pickle.UnpicklingError as error:
        if wanted := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise InputError(
                f"loading it would run code ({wanted[1]}), so it is refused. Save only "
                "state_dict()s, arrays and plain values, and no module or other object."
            ) from error
        raise InputError(
            "torch's safe loader cannot read it. That takes only state_dict()s, arrays and plain "
            "values, saved with torch.save's default pickle_protocol."
        ) from error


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


def parse_arrays(
    content: bytes, names: Sequence[str] = (), beside: Sequence[str] = ()
) -> dict[str, Shaped[np.ndarray, "..."]]:
    """An .npy's array under "", or an .npz's by name. If it has any of `names`, only those are
    read, and any of `beside`."""
    if not content.startswith(ZIP_MAGIC):
        return {"": _parse_npy(content)}
    archive = open_zip(content)
    stored = {member.removesuffix(".npy"): member for member in archive.namelist()}
    wanted = [*names, *beside] if stored.keys() & names else list(stored)
    return {name: _parse_npy(archive.read(stored[name])) for name in wanted if name in stored}


def read_array(path: Path, names: tuple[str, ...]) -> Shaped[np.ndarray, "..."]:
    """An .npy's array; or an .npz's only array, or else the first of `names` that it has."""
    with reading(path, "a .npy or .npz file"):
        arrays = parse_arrays(path.read_bytes(), names)
        if len(arrays) != 1 and not arrays.keys() & names:
            raise InputError(f"it holds {', '.join(arrays)}. Name the one to use {names[0]!r}.")
        return next(iter(arrays.values()))


def read_arrays(path: Path) -> dict[str, Shaped[np.ndarray, "..."]]:
    """Recorded observations, with any arrays that say where episodes are."""
    with reading(path, "a .npy or .npz file"):
        return parse_arrays(path.read_bytes(), ("observations", "obs"), MARKERS)
