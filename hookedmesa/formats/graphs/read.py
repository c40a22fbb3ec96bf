"""Telling which kind of graph a file holds."""

from pathlib import Path

from hookedmesa.formats.archives import ZIP_MAGIC, open_zip
from hookedmesa.formats.graphs.onnx_graph import from_onnx
from hookedmesa.formats.graphs.torchscript import from_torchscript
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def read_graph(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy | None:
    """None if the file is no graph."""
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        root = archive.namelist()[0].partition("/")[0]
        if f"{root}/constants.pkl" in archive.namelist():
            return from_torchscript(archive, root, options)
    is_onnx = content.startswith(b"\x08") and content[4:9] != b"\0\0\0\0{"
    return from_onnx(content, path, options) if is_onnx else None
