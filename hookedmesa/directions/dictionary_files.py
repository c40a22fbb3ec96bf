"""Dictionaries on disk."""

from pathlib import Path

from hookedmesa.directions.dictionary import Dictionary
from hookedmesa.errors import reading
from hookedmesa.formats import container

KIND, FORMAT_VERSION = "dictionary", 1


def dictionary_to_bytes(dictionary: Dictionary) -> bytes:
    fields = {"layer": dictionary.layer, "active": dictionary.active}
    return container.encode(KIND, FORMAT_VERSION, dictionary.tensors(), fields)


def save_dictionary(dictionary: Dictionary, path: str | Path, overwrite: bool = False) -> None:
    """Write a dictionary as safetensors.

    Args:
        dictionary: The features, with the layer that they belong to.
        path: A new file.
        overwrite: Whether it may replace one.
    """
    container.write(Path(path), dictionary_to_bytes(dictionary), overwrite)


def load_dictionary(path: str | Path) -> Dictionary:
    """Read a dictionary.

    Args:
        path: A file from `save_dictionary`, or from a `features` run.
    """
    with reading(Path(path), "a saved dictionary"):
        tensors, fields = container.decode(KIND, FORMAT_VERSION, Path(path).read_bytes())
        return Dictionary(**tensors, active=fields["active"], layer=fields["layer"])


def holds_dictionary(path: Path) -> bool:
    """Whether a safetensors file says that it is one."""
    with reading(path, "a saved basis or dictionary"):
        return bool((container.metadata_of(path.read_bytes()) or {}).get("kind") == KIND)
