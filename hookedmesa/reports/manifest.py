"""A saved run's manifest.json, and the folders that a run may be saved in."""

import json
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, check_format_version, reading
from hookedmesa.files import MANIFEST, require_free_folder, require_writable, undo_unfinished_saves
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


def build_manifest(
    command: str, about: Mapping[str, object], files: list[str]
) -> dict[str, object]:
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


def check_output_folder(folder: Path, overwrite: bool, inputs: Iterable[str] = ()) -> list[Path]:
    """Refuse a folder that a run may not write to. Returns the earlier run's files, if any."""
    require_writable(folder)
    undo_unfinished_saves(folder)
    earlier = read_manifest(folder) if overwrite else None
    names = [] if earlier is None else [*earlier.files, MANIFEST, PAGE_FILE]
    replaceable = [folder / name for name in names]
    require_free_folder(folder, replaceable)
    for path in filter(lambda path: Path(path).exists(), inputs):
        refuse_to_replace(path, folder)
    return replaceable
