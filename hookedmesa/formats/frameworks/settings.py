"""A run's config file, which holds what its checkpoint leaves out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.layers import linear_layers
from hookedmesa.formats.side_files import read_json, read_yaml


@dataclass(frozen=True)
class Settings:
    """One section of a config file. It is false where there is none."""

    values: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None

    def __bool__(self) -> bool:
        return bool(self.values)

    def __or__(self, other: "Settings") -> "Settings":
        return Settings({**self.values, **other.values}, self.path or other.path)

    def __getitem__(self, name: str) -> "Settings":
        section = self.values.get(name)
        return _section(section if isinstance(section, Mapping) else {}, self.path)

    def get(self, name: str) -> Any:
        """None for an entry that is missing, or that Hydra has still to fill in."""
        value = self.values.get(name)
        return None if isinstance(value, str) and "${" in value else value

    def text(self, name: str) -> str | None:
        return None if self.get(name) is None else str(self.get(name)).strip()

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.values.get(name)
        if value is not None and str(value).lower() not in ("true", "false", "1", "0"):
            raise self.not_understood(name)
        return default if value is None else str(value).lower() in ("true", "1")

    def number(self, name: str, default: float) -> float:
        try:
            return float(default if self.values.get(name) is None else str(self.values[name]))
        except ValueError:
            raise self.not_understood(name) from None

    def not_understood(self, name: str) -> InputError:
        return InputError(f"{self.path} has {name}: {self.values[name]}, which is not understood.")

    def check_widths(self, name: str, layers: Iterable[nn.Module]) -> None:
        """Hold a list of hidden sizes against the weights, as it may be another run's."""
        listed, found = self.get(name), [layer.out_features for layer in linear_layers(layers)]
        if not isinstance(listed, list | tuple) or not all(type(n) is int for n in listed):
            return
        # rsl_rl writes -1 for the width of the input.
        if len(listed) != len(found) or any(
            size not in (-1, width) for size, width in zip(listed, found, strict=True)
        ):
            raise InputError(
                f"{self.path} has {name} {list(listed)}, and the weights have {found}, so it is "
                "from another run. Put the right one in its place, or move it away."
            )


def _section(values: Mapping[Any, Any], path: Path | None) -> Settings:
    """A key with a stray space must not pass for a missing one."""
    return Settings({str(name).strip(): value for name, value in values.items()}, path)


def read_settings(path: Path) -> Settings:
    values = read_json(path) if path.suffix == ".json" else read_yaml(path)
    if not isinstance(values, Mapping):
        raise InputError(f"{path} holds no settings by name.")
    return _section(values, path)


def run_folders(checkpoint: Path, levels: int) -> list[Path]:
    """The checkpoint's folder and those above it, each followed by its params/."""
    folders = list(checkpoint.absolute().parents)[:levels]
    return [each for folder in folders for each in (folder, folder / "params")]


def find_settings(checkpoint: Path, names: Sequence[str], levels: int = 2) -> Settings:
    """The nearest file with one of these names."""
    paths = (folder / name for folder in run_folders(checkpoint, levels) for name in names)
    found = next(filter(Path.is_file, paths), None)
    return Settings() if found is None else read_settings(found)
