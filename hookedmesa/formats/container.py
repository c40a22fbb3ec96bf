"""hookedmesa's own files: safetensors, with versioned JSON metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from hookedmesa.errors import InputError, check_format_version
from hookedmesa.files import require_new_file, whole_file

# safetensors orders several keys at random, so one key keeps a file's bytes reproducible.
_METADATA_KEY = "hookedmesa"
_OTHER_FORMATS = (
    *(".onnx", ".zip", ".pt", ".pth", ".pt2", ".ckpt", ".jit", ".pkl", ".npy", ".npz"),
    *(".json", ".yaml", ".yml", ".h5", ".csv"),
)


def encode(
    kind: str, version: int, tensors: Mapping[str, Tensor], fields: Mapping[str, object]
) -> bytes:
    metadata = json.dumps({"kind": kind, "version": version, **fields}, sort_keys=True)
    separate = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    return safetensors.torch.save(separate, {_METADATA_KEY: metadata})


def metadata_of(content: bytes) -> Any:
    """None for a safetensors file that something else wrote."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    text = header.get("__metadata__", {}).get(_METADATA_KEY)
    return None if text is None else dict(json.loads(text))


def decode(kind: str, newest: int, content: bytes) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the metadata, whose `version` is at most `newest`."""
    fields = metadata_of(content) or {"kind": "file from another program"}
    if fields["kind"] != kind:
        raise InputError(f"it is a {fields['kind']}, not a {kind}.")
    check_format_version(kind, fields["version"], newest)
    return safetensors.torch.load(content), fields


def write(path: Path, content: bytes, overwrite: bool) -> None:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"This is written as safetensors, and {path.name} would pass for another format. "
            f"Name it {path.stem}.safetensors."
        )
    if not overwrite:
        require_new_file(path)
    with whole_file(path, overwrite) as staging:
        staging.write_bytes(content)
