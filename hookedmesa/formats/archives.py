"""Opening zip archives and torch files within limits."""

import io
import pickle
import re
import warnings
import zipfile
from typing import Any

import torch

from hookedmesa.errors import MAX_FILE_BYTES, InputError
from hookedmesa.formats.inert_pickle import Record, check_pickles

MAX_MEMBERS = 10_000
ZIP_MAGIC = b"PK\x03\x04"
_OLD_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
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
_STAND_INS: list[Any] = [(type("Record", (Record,), {"origin": n}), n) for n in _PLAIN_DATA]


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


def load_tensors(content: bytes) -> Any:
    """A torch file's tensors and plain values. A NumPy value is a Record, for `as_array`."""
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        # torch.load does not look at checksums, so it would take damaged weights.
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        for member in archive.infolist():
            if member.filename.lower().endswith("data.pkl"):
                check_pickles(archive.read(member))
    elif _OLD_TORCH_MAGIC in content[:32]:
        check_pickles(content, 5)
    else:
        raise InputError(
            "torch.save did not write it, and no other pickle is loaded, since one can run code. "
            "Save the weights with torch.save(network.state_dict(), FILE)."
        )
    try:
        # A newer pickle protocol draws a warning, and then the error below.
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),
            torch.serialization.safe_globals(_STAND_INS),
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


def check_size(tensors: list[torch.Tensor]) -> None:
    """A strided tensor can claim far more values than its file holds."""
    if sum(tensor.numel() for tensor in tensors) * 4 > MAX_FILE_BYTES:
        raise InputError(f"its weights are larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
