"""A saved run's manifest.json, and the folders that a run may be saved in."""

import json
import os
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, check_format_version, option, reading
from hookedmesa.files import (
    MANIFEST,
    beside,
    entries,
    locked,
    require_writable,
    saved_beside,
    write_folder,
)
from hookedmesa.reports.run import Run

FORMAT = "hookedmesa-run"
FORMAT_VERSION = 1
SUMMARY_FILE = "reports/summary.json"
PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Manifest:
    """`stored` is the whole file, with whatever its command added."""

    command: str
    run: Run
    versions: Mapping[str, str]
    files: list[str]
    stored: Any


def build_manifest(command: str, about: dict[str, object], files: list[str]) -> dict[str, object]:
    """It holds no time or host, so the same run gives the same bytes."""
    packages = ("hookedmesa", "torch", "numpy", "scipy", "scikit-learn", "gymnasium")
    versions = {"python": platform.python_version()} | {name: version(name) for name in packages}
    header = {"format": FORMAT, "version": FORMAT_VERSION, "command": command}
    return {**header, **about, "versions": versions, "files": files}


def read_manifest(folder: Path) -> Manifest | None:
    """None if the folder has no manifest, or another program's."""
    if not (folder / MANIFEST).exists():
        return None
    with reading(folder / MANIFEST, "a run's manifest"):
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored.get("format") != FORMAT:
            return None
        check_format_version("run", stored["version"], FORMAT_VERSION)
        missing = {"command", "policies", "settings", "notes", "versions", "files"} - set(stored)
        if missing:
            raise InputError(f"it has no {', '.join(sorted(missing))}.")
        files = [str(name) for name in stored["files"]]
        run = Run.from_json(stored)
        return Manifest(str(stored["command"]), run, dict(stored["versions"]), files, stored)


def refuse_to_replace(path: str | Path, folder: Path) -> None:
    """Saving into `folder` clears it, so nothing that a command needs may be there."""
    if Path(path).resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"This command uses {path}, and saving into {folder} would remove it. Choose another "
            "folder."
        )


def _stamp(folder: Path) -> object:
    found = (folder / MANIFEST).stat() if (folder / MANIFEST).exists() else None
    return found and (found.st_ino, found.st_mtime_ns)


def present_run(folder: Path) -> object:
    """What tells the run that is now in `folder` from any later one. None if there is none."""
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        return None
    with locked(folder):
        return _stamp(folder)


def _require_free(folder: Path, replacing: object) -> None:
    """Refuse a folder that holds anything but the `present_run` that may be replaced."""
    earlier = read_manifest(folder) if replacing and replacing == _stamp(folder) else None
    own = [folder / name for name in (*earlier.files, MANIFEST, PAGE_FILE)] if earlier else []
    for path in (each for top in entries(folder) for each in (top, *top.rglob("*"))):
        if path not in own and not (own and path.is_dir() and not path.is_symlink()):
            raise InputError(
                f"{folder} is not empty (it holds {path.name}). Choose a new or empty folder; "
                f"{option('overwrite')} replaces only a run that was there at the start."
            )


def check_output_folder(folder: Path, overwrite: bool) -> object:
    """Before the work, refuse a folder that it could not be saved in. Returns its `present_run`."""
    require_writable(folder)
    present = present_run(folder)
    _require_free(folder, present if overwrite else None)
    return present


def write_run(
    folder: Path, files: Mapping[str, bytes], replacing: object, inputs: Iterable[str]
) -> None:
    """If the folder is taken, the run goes beside it, and the error says where."""
    try:
        require_writable(folder)
        with locked(folder):
            _require_free(folder, replacing)
            for path in filter(os.path.exists, inputs):
                refuse_to_replace(path, folder)
            write_folder(folder, files)
    except InputError as refusal:
        other = beside(folder.resolve())
        require_writable(other)
        write_folder(other, files)
        raise saved_beside(refusal, other) from None
