"""Telling a policy file's format from its content."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from hookedmesa.errors import InputError, on_reading, reading
from hookedmesa.files import sha256_of
from hookedmesa.formats import container, native, sb3
from hookedmesa.formats.archives import ZIP_MAGIC, load_tensors, open_zip
from hookedmesa.formats.frameworks import mesa
from hookedmesa.formats.frameworks.read import FRAMEWORKS, read_checkpoint
from hookedmesa.formats.graphs.read import read_graph
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_FORMATS = (
    f"hookedmesa, Stable-Baselines3, TorchScript, ONNX, {', '.join(FRAMEWORKS)} or a state dict"
)


def _parse(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    if (graph := read_graph(content, path, options)) is not None:
        options.refuse("module")
        unstated = options.head is None and graph.head.kind == "identity"
        graph.info = replace(graph.info, head_unstated=unstated)
        return graph
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        names = archive.namelist()
        if "policy.pth" in names:
            options.refuse("obs_shape")
            return sb3.from_zip(archive, path, options)
        root = names[0].partition("/")[0]
        if f"{root}/data.pkl" not in names:
            raise InputError(f"it is a zip archive, but not of a policy ({_FORMATS}).")
        if sb3.is_saved_policy(archive.read(f"{root}/data.pkl")):
            return sb3.from_saved_policy(content, path, options)
        return read_checkpoint(load_tensors(content), path, options)
    if content[4:9] == b"\0\0\0\0{":
        if container.metadata_of(content) is None:
            return read_checkpoint(safetensors.torch.load(content), path, options)
        options.refuse_all()
        return native.policy_from_bytes(content)
    if content.startswith(b"\x80"):
        return read_checkpoint(load_tensors(content), path, options)
    if content.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, not the policy itself. Run `git lfs pull`.")
    # JSON may have a byte order mark, and be UTF-16.
    if content.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        return mesa.from_json(json.loads(content), options)
    raise InputError(f"it is not a policy in a known format ({_FORMATS}).")


def read_policy(path: Path, options: LoadOptions) -> HookedMesaPolicy:
    beside: list[Path] = []
    # Tensors that are made in inference mode could never take part in a gradient.
    with reading(path, "a policy"), on_reading(beside.append), torch.inference_mode(False):
        content = path.read_bytes()
        policy = _parse(content, path, options)
    digest = hashlib.sha256(content)
    # Weights, statistics and settings in other files decide the actions too. Other zips do not.
    for each in sorted({sha256_of(other) for other in beside if other.suffix != ".zip"}):
        digest.update(each.encode())
    name = path.stem.removesuffix(".policy")
    policy.info = replace(policy.info, name=name, source=str(path), sha256=digest.hexdigest())
    return policy
