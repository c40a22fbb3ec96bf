"""Telling which kind of graph a file holds."""

from pathlib import Path

import torch

from hookedmesa.errors import InputError
from hookedmesa.formats.archives import ZIP_MAGIC, open_zip
from hookedmesa.formats.graphs.assembly import to_policy
from hookedmesa.formats.graphs.budget import within_limits
from hookedmesa.formats.graphs.exported_program import GRAPH, exported_program
from hookedmesa.formats.graphs.inputs import read_inputs
from hookedmesa.formats.graphs.onnx_graph import onnx_program
from hookedmesa.formats.graphs.passes import set_up
from hookedmesa.formats.graphs.program import Program
from hookedmesa.formats.graphs.torchscript import torchscript_program
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def _program(content: bytes, path: Path) -> Program | None:
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/constants.pkl" in names:
            return torchscript_program(archive, root)
        if f"{root}/{GRAPH}" in names and f"{root}/data/weights/model.pt" not in names:
            return exported_program(archive, root)
        if f"{root}/{GRAPH}" in names or "serialized_exported_program.json" in names:
            raise InputError(
                "it is a .pt2 file with pickled weights. Export it with a newer torch."
            )
    is_onnx = content.startswith(b"\x08") and content[4:9] != b"\0\0\0\0{"
    return onnx_program(content, path) if is_onnx else None


def read_graph(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy | None:
    """None if the file is no graph."""
    with within_limits(), torch.inference_mode(False):
        if (program := _program(content, path)) is None:
            return None
        options.refuse("activation")
        return to_policy(read_inputs(set_up(program, options)), options)
