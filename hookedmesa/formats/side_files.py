"""The YAML and JSON files that frameworks write beside a checkpoint, read as plain data."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from hookedmesa.errors import InputError, reading

MAX_DEPTH = 40
MAX_VALUES = 100_000
MAX_YAML_BYTES, MAX_JSON_BYTES = 2**20, 2**24
_TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels."


@dataclass(frozen=True)
class PythonObject:
    """What stands for a class, a function or an instance that a YAML file names.

    Attributes:
        name: Such as `torch.nn.modules.activation.ReLU`. It is never imported.
        content: Its arguments or state, as plain data.
    """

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
            raise InputError(_TOO_DEEP)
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
    """Dicts, lists, numbers, text and None."""
    with reading(path, "JSON"):
        data = json.loads(_content(path, MAX_JSON_BYTES))
        level = [data]
        for _ in range(MAX_DEPTH + 1):
            groups = (each for each in level if isinstance(each, dict | list))
            level = [v for each in groups for v in (each.values() if type(each) is dict else each)]
        if level:
            raise InputError(_TOO_DEEP)
        return data
