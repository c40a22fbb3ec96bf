"""The checkpoints in a training folder, in the order in which they were saved."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from hookedmesa.errors import InputError, reading
from hookedmesa.formats.side_files import MAX_JSON_BYTES

MAX_FOLDER_DEPTH, MAX_ENTRIES = 4, 100_000
# These stand for the folders that they are in.
BRAX_CONFIG = "ppo_network_config.json"
RLLIB_FILES = (
    "rllib_checkpoint.json",
    "algorithm_state.pkl",
    "module_state.pkl",
    "module_state.pt",
)
_EXPORTS = (".onnx", ".pt2", ".jit")
_SUFFIXES = (
    *(".zip", ".pt", ".pth", ".pt.tar", ".pth.tar", ".ckpt", ".safetensors"),
    *("model.bin", ".cleanrl_model", ".policy.json", ".msgpack", ".flax", BRAX_CONFIG),
)
_NOT_A_POLICY = re.compile(
    r"(^|[_.-])(optim(izer)?|scheduler|(replay_?)?buffer|(vec_?)?normalizer?|rms|preprocessor)"
    r"([_.-]|$)|^(best_)?(value|critic|target)([_.-]|$)",
    re.IGNORECASE,
)
# Subfolders that belong to the run above them, and those that hold none of its checkpoints.
_PART_OF_RUN = re.compile(r"nn|milestones|(saved_)?models?|checkpoints?|ckpts?|best(_model)?|eval")
_ONE_CHECKPOINT = re.compile(r"(checkpoint|ckpt|(global_)?step|epoch|iter(ation)?)[_=-]?\d+|\d{12}")
_SKIPPED = re.compile(r"\..*|exported|wandb|videos?|git|__MACOSX")
_RL_GAMES = re.compile(r"last_(?P<series>.+?)_?(ep|frame)_?\d+(_?rew.*)?")
_BEST = re.compile(r"(.*[_-])?best([_-].*)?")
_FINAL = re.compile(
    r"(.*[_.-])?(final|last|latest|end)([_.-].*)?|model|agent|policy|checkpoint|ckpt", re.IGNORECASE
)
_FIRST = re.compile(r"before|init|start|base|orig|pre_?train|untrained", re.IGNORECASE)

_NUMBER = re.compile(
    r"(\d{1,18}(?:\.\d+)?(?:e[+-]?\d\d?(?!\d)|[kKmMB](?![a-z])|[kKM](?=step))?"
    r"|(?<![a-z])(?:nan|inf)(?![a-z]))"
)
_UNITS = {"k": "e3", "m": "e6", "b": "e9"}
# What a number is, by the word before it.
_STEP = re.compile(r"(step|frame)s?$")
_EPOCH = re.compile(r"(epoch|(?<![a-z])(ep?|itr?)|iter|iteration|episode|update)s?$")
_SCORE = re.compile(r"(rew|reward|score|return|loss|acc|accuracy|success|rate|mean|avg)$")
_RUN_ID = re.compile(r"(seed|run|trial|rank|(?<![a-z])v)$")


class CheckpointFile(NamedTuple):
    """`step` is in the run's own unit: steps, iterations or epochs. None if nothing gives it."""

    path: Path
    step: int | None


class OrderError(InputError):
    """The files do not settle which was saved first."""


class _Count(NamedTuple):
    """A number in a name that may count training. `rank` is 2 for steps, 1 for epochs, else 0."""

    value: int
    rank: int


def _stem(path: Path) -> str:
    return path.stem.removesuffix(".policy")


def _recorded_step(path: Path) -> int | None:
    """What a Stable-Baselines3 zip records."""
    if path.suffix != ".zip" or not zipfile.is_zipfile(path):
        return None
    with reading(path, "a policy"), zipfile.ZipFile(path) as archive:
        if "data" not in archive.namelist() or archive.getinfo("data").file_size > MAX_JSON_BYTES:
            return None
        steps = json.loads(archive.read("data")).get("num_timesteps")
    return steps if isinstance(steps, int) else None


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path from the folder where they part, with its numbers written plainly."""
    top, names = os.path.commonpath([path.absolute().parent for path in paths]), []
    for path in paths:
        folders = path.absolute().parent.relative_to(top).parts
        # Sample Factory counts updates, and then frames.
        stem = re.sub(r"^(checkpoint|best)_\d{9}_", r"\1_frames_", _stem(path))
        # Older rl_games names its final checkpoint without the underscores of the others.
        stem = re.sub(r"^(last_.+?)_?ep_?(\d+)_?rew.*", r"\1_ep_\2", stem)
        names.append("/".join([*(f for f in folders if not _PART_OF_RUN.fullmatch(f)), stem]))
    # 500_000 is one number, and 500_120 may be two.
    separators = "[,_]" if any(re.search(r"\d_0\d\d(?!\d)", name) for name in names) else ","
    grouped = re.compile(rf"(?<![\dv])\d{{1,3}}({separators}\d{{3}}(?!\d))+")
    return [grouped.sub(lambda found: re.sub(r"\D", "", found[0]), name) for name in names]


def _rank(word: str) -> int:
    return 2 if _STEP.search(word) else 1 if _EPOCH.search(word) else 0


def _parse(name: str) -> tuple[str, list[_Count]]:
    """What a name shares with the rest of its series, and the numbers that may count training."""
    parts = _NUMBER.split(name)
    words = [re.sub(r"[\W_]+", " ", part).strip().lower() for part in parts[::2]]
    series, counts, is_named = "", list[_Count](), False
    for place, text in enumerate(parts[1::2]):
        before, after = words[place], words[place + 1]
        unit = text[-1].lower()
        value = round(float(text[:-1] + _UNITS[unit] if unit in _UNITS else text), 6)
        # In model_100_steps_95, the word has already named the number before it.
        rank = 0 if is_named else _rank(before.rpartition(" ")[2])
        follows = after.partition(" ")[0]
        is_unit = follows.endswith("s") or place == len(words) - 2
        is_named = not rank and is_unit and bool(_rank(follows))
        rank = _rank(follows) if is_named else rank
        is_score = _SCORE.search(before) or any(count.rank for count in counts)
        is_fraction = re.fullmatch(r"\d+\.\d+|.+e-\d+", text)
        # As in a2c and td3.
        in_word = re.search(r"(?<![a-z])[a-z]{1,2}$", parts[2 * place], re.IGNORECASE)
        if not rank and (_RUN_ID.search(before) or (in_word and len(text) == 1)):
            series += before + text
        elif value.is_integer() and (rank or not (is_score or is_fraction)):
            series += before + "#"
            counts.append(_Count(int(value), rank))
        elif not counts:
            series += before + text
    return series + words[-1], counts


def _in_order(series: dict[Path, list[_Count]]) -> list[CheckpointFile]:
    """Files whose names differ only in numbers, all of which must agree on the order."""
    paths = sorted(series, key=series.__getitem__)
    columns = list(zip(*(series[path] for path in paths), strict=True))
    varying = [column for column in dict.fromkeys(columns) if len(set(column)) > 1]
    if any(list(column) != sorted(column) for column in varying):
        raise OrderError(f"The numbers in names such as {paths[-1]} give more than one order.")
    rank = max((column[0].rank for column in varying or columns), default=0)
    counters = [column for column in varying or columns if column[0].rank == rank]
    steps: list[int | None] = [None] * len(paths)
    if len(counters) == 1:
        steps = [count.value for count in counters[0]]
    # The numbers of folders need not be steps.
    if len({path.name for path in paths}) == 1 and (not columns or (varying and not rank)):
        recorded = [_recorded_step(path) for path in paths]
        if all(recorded) and all((a or 0) < (b or 0) for a, b in pairwise(recorded)):
            steps = recorded
    return [CheckpointFile(*each) for each in zip(paths, steps, strict=True)]


def _series(paths: Sequence[Path]) -> tuple[list[list[CheckpointFile]], list[CheckpointFile]]:
    """Each series in its order, by first mention; and apart, the model saved at the end, if any."""
    found: dict[tuple[str, str], dict[Path, list[_Count]]] = {}
    for path, name in zip(paths, _names(paths), strict=True):
        words, counts = _parse(name)
        found.setdefault((words, path.suffix), {})[path] = counts
    ordered = [_in_order(each) for each in found.values()]
    bare = {path for each in found.values() for path, counts in each.items() if not counts}
    numbered = [each for each in ordered if each[0].path not in bare]
    last = max((each[-1].step or 0 for each in numbered), default=0)
    finals = [
        CheckpointFile(path, step if step and step >= last else None)
        for path, step in (each[0] for each in ordered if numbered and each[0].path in bare)
        if _FINAL.fullmatch(_stem(path))
        or (step and step >= last and not _FIRST.search(path.stem))
        or re.fullmatch(rf"{re.escape(_stem(path))}[_-]?\d+", _stem(numbered[0][0].path))
    ]
    if len(finals) != 1:
        return ordered, []
    return [each for each in ordered if each[0].path != finals[0].path], finals


def in_training_order(paths: Sequence[Path]) -> list[CheckpointFile]:
    """Files that the user named. Series, such as those of a resumed run, stay in the order given,
    which their steps must bear out. So do files that have no numbers."""
    series, final = _series(paths)
    ordered = [checkpoint for each in series for checkpoint in each]
    unknown = [each.path for each in ordered if each.step is None]
    is_bare = not any(re.search(r"(?<![a-zA-Z\d])\d", name) for name in _names(paths))
    if unknown and len(series) > 1 and not (is_bare and len(unknown) == len(paths)):
        raise OrderError(f"Nothing says when {unknown[0]} was saved.")
    patterns = {_NUMBER.sub("#", name) for name in _names(paths)}
    if len(patterns) > len({re.sub(r"#[a-zA-Z]+", "#", each) for each in patterns}):
        raise OrderError(f"The numbers in names such as {paths[-1]} have different units.")
    # A shell puts v10 before v9.
    numbers = [list(map(int, re.findall(r"\d+", name))) for name in _names(paths)]
    if unknown and len(series) > 1 and len(patterns) == 1 and numbers != sorted(numbers):
        raise OrderError(f"Names such as {paths[-1]} are not in the order of their numbers.")
    for before, after in pairwise(ordered):
        if (before.step or 0) > (after.step or 0):
            raise OrderError(
                f"{after.path} is named after {before.path} and has fewer steps, as if a resumed "
                "run counted from 0 again."
            )
    return ordered + final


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
    if rllib := [path for path in entries if path.name in RLLIB_FILES]:
        return rllib[:1]
    files = [path for path in entries if path.name.lower().endswith(_SUFFIXES + _EXPORTS)]
    files = [path for path in files if path.is_file()]
    files = [path for path in files if not _NOT_A_POLICY.search(_stem(path))] or files
    # ML-Agents writes Name/Name-500.onnx, with the trainer's state beside it and a copy above.
    unity = [p for p in files if re.search(r"/([^/]+)/\1-\d+\.onnx$", p.absolute().as_posix())]
    owned = {path.parent for path in unity}
    rest = [p for p in files if p.parent not in owned and p.with_suffix("") not in owned]
    return unity + ([path for path in rest if path.suffix not in _EXPORTS] or rest)


def _run_of(path: Path, top: Path) -> Path:
    folder = path.parent
    while folder != top and any(p.fullmatch(folder.name) for p in (_PART_OF_RUN, _ONE_CHECKPOINT)):
        folder = folder.parent
    return folder


def _several(folder: Path, names: Sequence[Path]) -> InputError:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    listed = ", ".join(map(str, names[:8]))
    return InputError(f"{folder} holds several runs: {listed}{more}. Name one, or its files.")


def checkpoints_in(folder: str | Path) -> tuple[list[CheckpointFile], list[Path]]:
    """What one training run saved in or below `folder`, oldest first; and apart, its copies of
    the best model so far, which have no place in that order."""
    top = Path(folder)
    files = _policy_files(top)
    if not files:
        raise InputError(f"{top} is a folder, and holds no checkpoint.")
    if len(runs := sorted({_run_of(path, top) for path in files})) > 1:
        raise _several(top, runs)
    # rl_games calls the best by the run's name, and Tianshou's examples call it policy.pth.
    bare = {found["series"] for path in files if (found := _RL_GAMES.fullmatch(path.stem))}
    if not any(re.match(r"policy[_-]?\d", path.name) for path in files):
        bare.add("policy")
    kept = [p for p in files if not _BEST.fullmatch(_stem(p)) and _stem(p) not in bare] or files
    series, final = _series(kept)
    if len(series) > 1:
        raise _several(top, [each[-1].path for each in series])
    return series[0] + final, sorted(set(files) - set(kept))
