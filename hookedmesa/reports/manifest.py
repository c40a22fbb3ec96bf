"""A saved run's manifest.json."""

import json
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, check_format_version, reading
from hookedmesa.files import require_free_folder

MANIFEST = "manifest.json"
FORMAT = "hookedmesa-run"
FORMAT_VERSION = 1


def build_manifest(command: str, run: dict[str, Any], files: list[str]) -> dict[str, Any]:
    """It holds no time or host, so the same run gives the same bytes."""
    packages = ("hookedmesa", "torch", "numpy", "scipy", "scikit-learn", "gymnasium")
    versions = {"python": platform.python_version()} | {name: version(name) for name in packages}
    header = {"format": FORMAT, "version": FORMAT_VERSION, "command": command}
    return header | run | {"versions": versions, "files": files}


def _check_range(ends: list[Any] | None) -> None:
    numbers = [end for end in ends or () if isinstance(end, int | float) and math.isfinite(end)]
    if ends is not None and not len(ends) == len(numbers) == 2:
        raise InputError(f"its health_range is {ends}, not two numbers.")


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder has no manifest, or another program's."""
    if not (folder / MANIFEST).exists():
        return None
    with reading(folder / MANIFEST, "a run's manifest"):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest.get("format") != FORMAT:
            return None
        check_format_version("run", manifest["version"], FORMAT_VERSION)
        missing = {"command", "policies", "settings", "notes", "versions", "files"} - set(manifest)
        if missing:
            raise InputError(f"it has no {', '.join(sorted(missing))}.")
        for pair in manifest.get("pairs", ()):
            _check_range(pair["health_range"])
        return dict(manifest)


def check_output_folder(folder: Path, overwrite: bool) -> list[Path]:
    """Refuse a folder that a run may not write to. Returns the earlier run's files, if any."""
    earlier = read_manifest(folder) if overwrite and folder.is_dir() else None
    names = [] if earlier is None else [*earlier["files"], MANIFEST, "report.html"]
    replaceable = [folder / name for name in names]
    require_free_folder(folder, replaceable)
    return replaceable
