"""Bases on disk."""

from pathlib import Path

from hookedmesa.directions.basis import Basis
from hookedmesa.errors import reading
from hookedmesa.formats import container

FORMAT_VERSION = 1


def basis_to_bytes(basis: Basis) -> bytes:
    fields = {"layer": basis.layer, "protocol": basis.protocol}
    return container.encode("basis", FORMAT_VERSION, {"directions": basis.directions}, fields)


def save_basis(basis: Basis, path: str | Path, overwrite: bool = False) -> None:
    """Write a basis as safetensors.

    Args:
        basis: The directions, with the layer that they belong to.
        path: A new file.
        overwrite: Whether it may replace one.
    """
    container.write(Path(path), basis_to_bytes(basis), overwrite)


def load_basis(path: str | Path) -> Basis:
    """Read a basis.

    Args:
        path: A file from `save_basis`, or from a `subspace` run.
    """
    with reading(Path(path), "a saved basis"):
        tensors, fields = container.decode("basis", FORMAT_VERSION, Path(path).read_bytes())
        return Basis(tensors["directions"], fields["layer"], fields["protocol"])
