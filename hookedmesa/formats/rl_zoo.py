"""What the RL Baselines3 Zoo records beside a model: config.yml and args.yml."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.side_files import PythonObject, read_yaml
from hookedmesa.policy.info import EnvironmentRecord, WrapperRecord

_CONFIG_KEYS = {"n_timesteps", "policy", "normalize", "frame_stack", "env_wrapper", "env_kwargs"}
_CHECKPOINT = re.compile(r"best_model|rl_model_\d+_steps")
# The Zoo names a model for its environment, and puts the algorithm in front when it uploads one.
_NAMED_FOR = re.compile(
    r"(?:(?P<algo>a2c|ars|crossq|ddpg|dqn|ppo|ppo_lstm|qrdqn|sac|td3|tqc|trpo)-)?"
    r"(?P<id>(?P<task>[\w.-]+)-v\d+)"
)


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
