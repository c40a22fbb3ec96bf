"""The checkpoints in a training folder, in the order in which they were saved."""

import json
import math
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.side_files import MAX_JSON_BYTES

MAX_FOLDER_DEPTH, MAX_ENTRIES = 4, 100_000
_EXPORTS = (".onnx", ".pt2", ".jit")
_SUFFIXES = (".zip", ".pt", ".pth", ".ckpt", ".safetensors", ".cleanrl_model", ".policy.json")
_NOT_A_POLICY = re.compile(
    r"(^|[_.-])(optim(izer)?|scheduler|(replay_?)?buffer|(vec_?)?normalizer?|rms|preprocessor)"
    r"([_.-]|$)|^(best_)?(value|critic|target)([_.-]|$)",
    re.IGNORECASE,
)
# Subfolders that belong to the run above them, and those that hold none of its checkpoints.
_PART_OF_RUN = re.compile(r"nn|milestones|(saved_)?models?|checkpoints?|ckpts?|best(_model)?|eval")
_SKIPPED = re.compile(r"\..*|exported|wandb|videos?|git|__MACOSX")
_RL_GAMES = re.compile(r"last_(?P<series>.+?)_?(ep|frame)_?(?P<step>\d+)(_?rew.*)?")
_NUMBERED = (
    # Sample Factory counts updates, and then frames.
    re.compile(r"(?P<series>checkpoint|best)_\d{9}_(?P<step>\d+)(_.*)?"),
    _RL_GAMES,
    re.compile(
        r"(?P<series>.*?(steps?|epoch|iter(ation)?|episode|update))[_=-]?(?P<step>\d+)([_-]\D.*)?"
    ),
    re.compile(
        r"(?!.*(seed|run|trial|rank)[_-]?\d+$)(?P<series>|.*[_-]|model|checkpoint|ckpt)"
        r"(?P<step>\d+)(?P<unit>[kKM]?)(_?(time)?steps?)?"
    ),
)


def _stem(path: Path) -> str:
    return path.stem.removesuffix(".policy")


def _numbered(path: Path) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(_stem(path)) for pattern in _NUMBERED)), None)


def training_step(path: Path) -> int | None:
    """The number in a checkpoint's name, or else the steps that a Stable-Baselines3 zip records.

    It is in the framework's own unit: steps, or iterations for rsl_rl and epochs for rl_games.
    """
    if (named := _numbered(path)) is not None:
        unit = named.groupdict().get("unit") or ""
        return int(named["step"]) * {"": 1, "k": 1000, "m": 10**6}[unit.lower()]
    if path.suffix != ".zip" or not zipfile.is_zipfile(path):
        return None
    with reading(path, "a policy"), zipfile.ZipFile(path) as archive:
        if "data" not in archive.namelist() or archive.getinfo("data").file_size > MAX_JSON_BYTES:
            return None
        steps = json.loads(archive.read("data")).get("num_timesteps")
    return steps if isinstance(steps, int) else None


def _entries(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not _SKIPPED.fullmatch(path.name):
            yield path
            if depth and path.is_dir():
                yield from _entries(path, depth - 1)


def _policy_files(folder: Path) -> list[Path]:
    try:
        entries = list(islice(_entries(folder, MAX_FOLDER_DEPTH), MAX_ENTRIES + 1))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"{folder} holds more than the limit of {MAX_ENTRIES:,} files.")
    files = [path for path in entries if path.name.endswith(_SUFFIXES + _EXPORTS)]
    files = [path for path in files if path.is_file() and not _NOT_A_POLICY.search(_stem(path))]
    # ML-Agents writes Name/Name-500.onnx, with the trainer's state beside it and a copy above.
    unity = [p for p in files if re.fullmatch(rf"{re.escape(_folder_name(p))}-\d+\.onnx", p.name)]
    owned = {path.parent for path in unity}
    rest = [p for p in files if p.parent not in owned and p.with_suffix("") not in owned]
    return unity + ([path for path in rest if path.suffix not in _EXPORTS] or rest)


def _folder_name(path: Path) -> str:
    return path.absolute().parent.name


def _run_of(path: Path, top: Path) -> Path:
    folder = path.parent
    while folder != top and _PART_OF_RUN.fullmatch(folder.name):
        folder = folder.parent
    return folder


def _several(folder: Path, names: list[str]) -> InputError:
    more = f" and {len(names) - 8} more" * (len(names) > 8)
    return InputError(f"{folder} holds several runs: {', '.join(names[:8])}{more}. Name one.")


def _without_best(files: list[Path]) -> list[Path]:
    """A copy of the best model so far has no place in the order, and counts only by itself."""
    # rl_games calls it by the run's name, and Tianshou's examples call it policy.pth.
    bare = {found["series"] for path in files if (found := _RL_GAMES.fullmatch(path.stem))}
    best = re.compile(r"(.*[_-])?best([_-].*)?|policy")
    return [p for p in files if not best.fullmatch(_stem(p)) and p.stem not in bare] or files


def checkpoints_in(folder: str | Path) -> list[Path]:
    """The policies that one training run saved in or below `folder`, oldest first."""
    top = Path(folder)
    files = _policy_files(top)
    if not files:
        raise InputError(f"{top} is a folder, and holds no checkpoint.")
    if len(runs := sorted({_run_of(path, top) for path in files})) > 1:
        raise _several(top, [str(run) for run in runs])
    files = _without_best(files)
    # One run has one series of numbered files, and at most one final model.
    series = {(named["series"], p.suffix): p for p in files if (named := _numbered(p))}
    finals = [path for path in files if _numbered(path) is None]
    if len(series) > 1 or len(finals) > 1:
        raise _several(top, [str(p) for p in (series.values() if len(series) > 1 else finals)])
    # Of two files from one step, the final model is kept.
    steps = {training_step(path): path for path in sorted(files, key=finals.__contains__)}
    return [steps[step] for step in sorted(steps, key=lambda n: math.inf if n is None else n)]


def newest_checkpoint(folder: str | Path) -> Path:
    """The last of `checkpoints_in`."""
    return checkpoints_in(folder)[-1]
