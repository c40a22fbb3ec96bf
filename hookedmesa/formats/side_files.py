"""The YAML and JSON files that frameworks and the RL Zoo write beside a checkpoint."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from torch import nn

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.layers import linear_layers
from hookedmesa.policy.info import EnvironmentRecord, WrapperRecord

MAX_DEPTH, MAX_VALUES = 40, 100_000
MAX_YAML_BYTES, MAX_JSON_BYTES = 2**20, 2**24
_CONFIG_KEYS = {"n_timesteps", "policy", "normalize", "frame_stack", "env_wrapper", "env_kwargs"}
_CHECKPOINT = re.compile(r"best_model|rl_model_\d+_steps")
# The Zoo names a model for its environment, and puts the algorithm in front when it uploads one.
_NAMED_FOR = re.compile(
    r"(?:(?P<algo>a2c|ars|crossq|ddpg|dqn|ppo|ppo_lstm|qrdqn|sac|td3|tqc|trpo)-)?"
    r"(?P<id>(?P<task>[\w.-]+)-v\d+)"
)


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


@dataclass(frozen=True)
class ZooRun:
    """`folder` holds its side files. `normalizes` if a VecNormalize changed its observations."""

    folder: Path
    normalizes: bool
    environment: EnvironmentRecord


def _settings(path: Path) -> dict[str, Any] | None:
    """Empty if there is no such file, and None if it holds something other than settings."""
    found = read_yaml(path) if path.is_file() and path.stat().st_size else None
    return found or {} if isinstance(found, dict | None) else None


def _optional_settings(path: Path) -> dict[str, Any] | None:
    """Those that only the environment needs: damage to them must not stop the load."""
    try:
        return _settings(path)
    except InputError:
        return None


def _is_named_for(model: Path, folder: Path, args: dict[str, Any]) -> bool | None:
    """None if the model's name says nothing either way."""
    if _CHECKPOINT.fullmatch(model.stem) or (folder != model.parent and folder.name == model.stem):
        return True
    named, by_folder = _NAMED_FOR.fullmatch(model.stem), _NAMED_FOR.fullmatch(folder.name)
    recorded = args.get("env") or (by_folder and by_folder["id"])
    if named is None or not isinstance(recorded, str):
        return None
    task = re.sub(r"-v\d+$", "", recorded).replace("/", "-")
    return named["task"].endswith(task) and named["algo"] in (None, args.get("algo", named["algo"]))


def _own_folder(model: Path) -> Path | None:
    if (model.parent / model.stem / "config.yml").is_file():
        return model.parent / model.stem
    inside = [path.parent for path in sorted(model.parent.glob("*-v[0-9]*/config.yml"))]
    # A subfolder with a model of its own is another run.
    folders = [folder for folder in inside if not any(folder.glob("*.zip"))]
    if not _CHECKPOINT.fullmatch(model.stem):
        folders = [f for f in folders if not (model.parent / f"{f.name}.zip").exists()]
    others = [path for path in model.parent.glob("*.zip") if path != model]
    owned = []
    if (model.parent / "config.yml").is_file():
        folders.insert(0, model.parent)
    for folder in folders:
        args = _optional_settings(folder / "args.yml") or {}
        named = _is_named_for(model, folder, args)
        if named is None:
            named = not any(_is_named_for(other, folder, args) for other in others)
        if named and _CONFIG_KEYS & (_settings(folder / "config.yml") or {}).keys():
            owned.append(folder)
    if len(owned) > 1:
        raise InputError(
            f"it is not clear which config.yml is its own ({', '.join(map(str, owned[:4]))}). "
            f"Put its own in a folder named {model.stem} beside it."
        )
    return owned[0] if owned else None


def _normalizes(setting: Any) -> bool:
    value = setting
    # The Zoo evaluates text such as `{'norm_obs': True}` or `dict(norm_obs=True)`.
    with suppress(SyntaxError, ValueError, RecursionError):
        node = ast.parse(str(setting).strip(), mode="eval").body
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            value = {each.arg: ast.literal_eval(each.value) for each in node.keywords}
        else:
            value = ast.literal_eval(node)
    value = value.get("norm_obs", True) if isinstance(value, dict) else value
    if value not in (None, True, False):
        raise InputError(f"normalize is {str(setting)[:80]!r}, which is not true, false or a dict.")
    return bool(value)


def _plain_kwargs(value: Any) -> dict[str, Any]:
    """Raises a TypeError unless they are JSON data."""
    return dict(json.loads(json.dumps({**(value or {})})))


def _wrapper(entry: Any) -> WrapperRecord:
    [(name, kwargs)] = entry.items() if isinstance(entry, dict) else [(entry, None)]
    name = name.name if isinstance(name, PythonObject) and name.content is None else name
    if not isinstance(name, str):
        raise TypeError
    return WrapperRecord(name, _plain_kwargs(kwargs))


def _environment(model: Path, folder: Path, config: dict[str, Any]) -> EnvironmentRecord:
    files = {name: _optional_settings(folder / name) for name in ("args.yml", "env_kwargs.yml")}
    args, unreadable = files["args.yml"] or {}, [name for name in files if files[name] is None]
    try:
        given = args.get("env_kwargs") or config.get("env_kwargs") or files["env_kwargs.yml"]
        kwargs = _plain_kwargs(given)
    except TypeError:
        kwargs, unreadable = {}, [*unreadable, "env_kwargs"]
    wrappers: list[WrapperRecord] = []
    for key in ("env_wrapper", "vec_env_wrapper"):
        entries = config.get(key) or []
        try:
            wrappers += map(_wrapper, entries if isinstance(entries, list | tuple) else [entries])
        except (TypeError, ValueError):
            unreadable.append(key)
    frames = config.get("frame_stack") or 1
    if type(frames) not in (int, float) or not frames >= 1 or frames % 1:
        frames, unreadable = 1, [*unreadable, "frame_stack"]
    name = args.get("env")
    if not isinstance(name, str):
        named = _NAMED_FOR.fullmatch(model.stem if folder == model.parent else folder.name)
        name = named and re.sub("^ALE-", "ALE/", named["id"])
    return EnvironmentRecord(name, kwargs, tuple(wrappers), int(frames), tuple(unreadable))


def read_zoo_run(model: Path) -> ZooRun | None:
    """The run that wrote this zip, if its side files are beside it or in the Zoo's subfolder."""
    folder = _own_folder(model)
    if folder is None:
        return None
    config = _settings(folder / "config.yml") or {}
    with reading(folder / "config.yml", "an RL Zoo config"):
        if not _CONFIG_KEYS & config.keys():
            raise InputError("it holds none of the RL Zoo's settings, such as policy.")
        normalizes = _normalizes(config.get("normalize"))
    return ZooRun(folder, normalizes, _environment(model, folder, config))
