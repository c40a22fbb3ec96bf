"""Finding the VecNormalize that belongs to a Stable-Baselines3 zip, or noticing that it is gone."""

import base64
import re
from pathlib import Path
from typing import Any

import numpy as np

from hookedmesa.errors import InputError
from hookedmesa.formats.inert_pickle import as_array, read_pickle
from hookedmesa.formats.layers import State
from hookedmesa.formats.normalizers import Normalizer, read_normalizer
from hookedmesa.formats.options import missing_normalizer

_NORMALIZER_WORD = re.compile(r"[_.-]?vec_?norm(alize)?(_stats)?[_.-]?")


def _folders(model: Path) -> list[Path]:
    """The model's folder, and those subfolders that have no model of their own."""
    inside = [path for path in sorted(model.parent.iterdir()) if path.is_dir()]
    return [model.parent, *(folder for folder in inside if not any(folder.glob("*.zip")))]


def _owner(statistics: Path) -> str:
    """The model that a file is named for: `rl_vecnormalize_9_steps` gives `rl_9_steps`."""
    return _NORMALIZER_WORD.sub("_", statistics.stem.lower()).strip("_")


def _config_normalises(model: Path) -> bool:
    """Whether an RL Zoo config.yml turns it on. That file holds Python, so it is only searched."""
    for config in (folder / "config.yml" for folder in _folders(model)):
        if config.is_file() and (config.parent == model.parent or config.parent.name == model.stem):
            text = config.read_bytes().decode("utf-8-sig", "replace")
            setting = re.search(r"\bnormalize(?::|\s+-)\s*(.*)", text)
            if setting and not re.match(r"(?i)false|null|.*norm_obs\W+false", setting[1]):
                return True
    return False


def _unpickled(entry: State) -> Any:
    return read_pickle(base64.b64decode(entry[":serialized:"]))


def _saw_impossible_observation(data: State) -> bool:
    """Whether the model's last observation lies outside its space, as only a normalised one can."""
    space = _unpickled(data["observation_space"])
    if not data.get("_last_obs") or space.class_name != "Box":
        return False
    seen = as_array(_unpickled(data["_last_obs"]))
    low, high = as_array(space.state["low"]), as_array(space.state["high"])
    return bool(np.any((seen < low - 1e-3) | (seen > high + 1e-3)))


def find_normalizer(model: Path, data: State, on_policy: bool) -> Normalizer:
    nearby = [
        path
        for folder in _folders(model)
        for path in sorted(folder.glob("*.pkl"))
        if _NORMALIZER_WORD.search(path.stem.lower())
    ]
    stem = model.stem.lower()
    own = [path for path in nearby if stem in (_owner(path), path.parent.name.lower())]
    other_models = {path.stem.lower() for path in model.parent.glob("*.zip")} - {stem}
    unclaimed = [p for p in nearby if not other_models & {_owner(p), p.parent.name.lower()}]
    found = own or [path for path in unclaimed if not _owner(path)]

    # PPO and A2C keep the raw observation only under VecNormalize; the others always do.
    kept_raw = bool(data.get("_last_original_obs"))
    trained_by_sb3 = data["policy_class"].get("__module__", "").startswith("stable_baselines3.")
    trained_raw = on_policy and trained_by_sb3 and bool(data.get("_last_obs")) and not kept_raw
    if len(found) == 1 and (own or not trained_raw):
        return read_normalizer(found[0])
    if found or (nearby and not trained_raw):
        names = ", ".join(str(path) for path in (found or nearby)[:4])
        raise InputError(
            f"it is not clear whether it goes with the statistics beside it ({names}). Pass "
            "--normalizer FILE (normalizer= in Python), or --normalizer none."
        )
    if _config_normalises(model):
        raise missing_normalizer("its config.yml says normalize: true")
    if kept_raw and (on_policy or _saw_impossible_observation(data)):
        raise missing_normalizer("it was trained under VecNormalize")
    return Normalizer()
