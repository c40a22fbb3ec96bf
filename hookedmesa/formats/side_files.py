"""The YAML and JSON files that frameworks write beside a checkpoint, read as plain data."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch import nn

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.layers import linear_layers

MAX_DEPTH = 40
MAX_VALUES = 100_000
MAX_YAML_BYTES, MAX_JSON_BYTES = 2**20, 2**24


@dataclass(frozen=True)
class PythonObject:
    """A class, a function or an instance that a YAML file names, which is never imported."""

    name: str
    content: Any = None


def _numpy_scalar(dtype: PythonObject, raw: bytes) -> Any:
    code, order = dtype.content["args"][0], dtype.content["state"][1]
    if not re.fullmatch(r"[<>|=][biuf][1248]", order + code):
        return PythonObject(f"numpy.{code}")
    return np.frombuffer(raw, order + code).item()


def _tagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    content: Any
    if isinstance(node, yaml.SequenceNode):
        content = loader.construct_sequence(node, deep=True)
    elif isinstance(node, yaml.MappingNode):
        content = loader.construct_mapping(node, deep=True)
    else:
        content = node.value
    name = tag.rpartition(":")[2]
    if name == "python/tuple":
        return tuple(content)
    if name in ("python/list", "python/dict", "python/str", "python/unicode", "timestamp"):
        return content
    if name == "collections.OrderedDict":
        pairs = content.get("dictitems", {}) if isinstance(content, dict) else (content or [()])[0]
        return dict(pairs)
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", name):
        return _numpy_scalar(*content)
    return PythonObject(name, content or None)


class _PlainLoader(yaml.SafeLoader):
    """The safe loader, for which no tag is unknown."""


_PlainLoader.add_multi_constructor("", _tagged)
_PlainLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
# YAML 1.2, and so Hydra, takes 3e-4 for a number.
_PlainLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _check_expansion(content: bytes) -> None:
    """Measure the document as it would be with every alias written out, without building it."""
    anchored: dict[str | None, tuple[int, int]] = {}
    # For each open collection: its anchor, the count before it, and its depth so far.
    opened: list[tuple[str | None, int, int]] = [(None, 0, 0)]
    total = 0
    for event in yaml.parse(content, _PlainLoader):
        depth = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total, 0))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, below = opened.pop()
            depth = below + 1
            anchored[anchor] = total - before, depth
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, 0
            total += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise InputError(f"the alias *{event.anchor} refers to itself, or to nothing.")
            size, depth = anchored[event.anchor]
            total += size
        opened[-1] = (*opened[-1][:2], max(opened[-1][2], depth))
        if len(opened) - 1 + depth > MAX_DEPTH:
            raise InputError(f"it is nested more deeply than the limit of {MAX_DEPTH} levels.")
        if total > MAX_VALUES:
            raise InputError(f"it holds more than the limit of {MAX_VALUES:,} values.")


def _content(path: Path, limit: int) -> bytes:
    if path.stat().st_size > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20} MiB for settings.")
    return path.read_bytes()


def read_yaml(path: Path) -> Any:
    """Dicts, lists, tuples, numbers, text and None, with a `PythonObject` for anything else."""
    with reading(path, "YAML"):
        content = _content(path, MAX_YAML_BYTES)
        try:
            _check_expansion(content)
            return yaml.load(content, _PlainLoader)
        except yaml.MarkedYAMLError as error:
            line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
            raise InputError(f"{line} is not valid YAML ({error.problem}).") from error


def read_json(path: Path) -> Any:
    with reading(path, "JSON"):
        return json.loads(_content(path, MAX_JSON_BYTES))


class Settings:
    """One section of a config file. It is false where there is none."""

    def __init__(self, values: Any = None, path: Path | None = None) -> None:
        entries = values.items() if isinstance(values, Mapping) else ()
        # A key with a stray space must not pass for a missing one.
        self.values, self.path = {str(name).strip(): value for name, value in entries}, path

    def __bool__(self) -> bool:
        return bool(self.values)

    def __or__(self, other: "Settings") -> "Settings":
        return Settings({**self.values, **other.values}, self.path or other.path)

    def __getitem__(self, name: str) -> "Settings":
        return Settings(self.values.get(name), self.path)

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


def read_settings(path: Path) -> Settings:
    values = read_json(path) if path.suffix == ".json" else read_yaml(path)
    if not isinstance(values, Mapping):
        raise InputError(f"{path} holds no settings by name.")
    return Settings(values, path)


def run_folders(checkpoint: Path, levels: int) -> list[Path]:
    """The checkpoint's folder and those above it, each followed by its params/."""
    folders = list(checkpoint.absolute().parents)[:levels]
    return [each for folder in folders for each in (folder, folder / "params")]


def find_settings(checkpoint: Path, names: Sequence[str], levels: int = 2) -> Settings:
    """The nearest file with one of these names."""
    paths = (folder / name for folder in run_folders(checkpoint, levels) for name in names)
    found = next(filter(Path.is_file, paths), None)
    return Settings() if found is None else read_settings(found)
