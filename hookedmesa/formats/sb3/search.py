"""Finding the VecNormalize that belongs to a zip, or noticing that it is gone."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hookedmesa.errors import InputError, option, reading
from hookedmesa.formats.archives import open_zip
from hookedmesa.formats.normalizers import Statistics, read_statistics
from hookedmesa.formats.options import NO_NORMALIZER, missing_normalizer
from hookedmesa.formats.rl_zoo import ZooRun
from hookedmesa.formats.sb3.data import Data
from hookedmesa.formats.sb3.history import History
from hookedmesa.formats.sb3.pairing import Choice, Fit, chosen, fit_of, without_statistics

_NORMALIZER_WORD = re.compile(r"[_.-]?vec_?norm(alize)?(_stats)?[_.-]?")
# Of the other models in a folder, only the newest can have written a file that they all share.
_NEIGHBOURS_READ = 8


def _is_candidate(path: Path) -> bool:
    if not path.is_file():
        return False
    if _NORMALIZER_WORD.search(path.stem.lower()):
        return True
    with suppress(PermissionError), path.open("rb") as file:
        # A pickle begins with the name of its class.
        return b"VecNormalize" in file.read(256)
    return False


def _nearby(model: Path) -> list[Path]:
    """Those in the model's folder, and in subfolders that have no model of their own."""
    inside = [path for path in sorted(model.parent.glob("*/*.pkl")) if _is_candidate(path)]
    beside = [path for path in sorted(model.parent.glob("*.pkl")) if _is_candidate(path)]
    return beside + [path for path in inside if not any(path.parent.glob("*.zip"))]


def _owners(statistics: Path, model: Path) -> set[str]:
    """The models that a file is named for: `rl_vecnormalize_9_steps` gives `rl_9_steps`."""
    names = {_NORMALIZER_WORD.sub("_", statistics.stem.lower()).strip("_")}
    if statistics.parent != model.parent:
        names.add(statistics.parent.name.lower())
    return names - {""}


def _neighbours(model: Path) -> Iterator[History]:
    others = [path for path in model.parent.glob("*.zip") if path != model and path.is_file()]
    for path in sorted(others, key=lambda path: -path.stat().st_mtime)[:_NEIGHBOURS_READ]:
        if zipfile.is_zipfile(path):
            with suppress(InputError):
                with reading(path, "a Stable-Baselines3 model"):
                    history = History.of(Data(open_zip(path.read_bytes())))
                yield history


def _among_neighbours(
    history: History, statistics: Statistics, fit: Fit, others: list[History], frames: int
) -> tuple[Fit, bool]:
    """`fit`, given the other models in the folder; and whether it is of this model's own run."""
    if fit in (Fit.PROVEN, Fit.FOREIGN):
        return fit, fit is Fit.PROVEN
    owners = [other for other in others if fit_of(other, statistics, frames) is Fit.PROVEN]
    if any(owner.run == history.run for owner in owners):
        return max(fit, Fit.LATER), True
    # A run that goes on in a second call of `learn` starts a new clock, but keeps its first reset.
    for owner in owners:
        firsts = [(owner.original.get(key), own) for key, own in history.original.items()]
        restarted = any(a is None or a.shape != b.shape or (a != b).any() for a, b in firsts)
        if history.seems_raw() or (restarted and not history.off_policy):
            return Fit.FOREIGN, False
    return min(fit, Fit.DOUBTFUL) if owners else fit, False


def _search(model: Path, history: History, zoo: ZooRun | None, frames: int) -> Choice | None:
    nearby, stem = _nearby(model), model.stem.lower()
    own = [path for path in nearby if stem in _owners(path, model)]
    found: dict[Path, tuple[Statistics, Fit]] = {}
    for path in own + [path for path in nearby if path not in own]:
        statistics = read_statistics(path)
        found[path] = statistics, fit_of(history, statistics, frames)
        if found[path][1] >= (Fit.SAME_STEP if own == [path] else Fit.PROVEN):
            return chosen(history, *found[path], frames)
    if not found:
        return None

    others, usable, ruled_out = list(_neighbours(model)), [], []
    alone = all(other.run == history.run for other in others)
    for path in own or nearby:
        statistics, fit = found[path]
        fit, same_run = _among_neighbours(history, statistics, fit, others, frames)
        owners = _owners(path, model)
        # A file in a subfolder is not named for a model unless there is one of that name.
        owners -= {path.parent.name.lower()} - {p.stem.lower() for p in model.parent.glob("*.zip")}
        is_the_runs = zoo is not None and zoo.normalizes and path.parent == zoo.folder
        unnamed_checkpoint = same_run and not re.search(r"\d+_steps", path.stem)
        if fit >= Fit.LATER and (
            own or unnamed_checkpoint or is_the_runs or (alone and not owners)
        ):
            usable.append((statistics, fit))
        ruled_out.append(fit is Fit.FOREIGN or (bool(owners) and not own))
    if len(usable) == 1:
        return chosen(history, *usable[0], frames)
    if all(ruled_out) and not own and (history.seems_raw() or (zoo and not zoo.normalizes)):
        return None
    names = ", ".join(str(path) for path in (own or nearby)[:4])
    foreign = all(found[path][1] is Fit.FOREIGN for path in own or nearby)
    doubt = "it was not trained" if foreign else "it is not clear whether it was trained"
    raise InputError(
        f"{doubt} with the statistics beside it ({names}). Pass {option('normalizer', 'FILE')}, or "
        f"{option('normalizer', 'none')} if the policy takes raw observations."
    )


def statistics_for(
    model: Path, history: History, zoo: ZooRun | None, given: str | Path | None
) -> Choice:
    """Those that the user gave, or else those in the folder that are this model's."""
    frames = 1 if zoo is None else zoo.frame_stack
    if given == NO_NORMALIZER:
        return Choice()
    if given is not None:
        statistics = read_statistics(Path(given))
        fit = fit_of(history, statistics, frames)
        if statistics.usage is not None and Fit.FOREIGN < fit < Fit.SAME_STEP:
            fit, _ = _among_neighbours(history, statistics, fit, list(_neighbours(model)), frames)
        return chosen(history, statistics, fit, frames)
    if (choice := _search(model, history, zoo, frames)) is not None:
        return choice
    if zoo is not None and zoo.normalizes:
        raise missing_normalizer("its config.yml says normalize: true")
    return without_statistics(history, known_raw=zoo is not None)
