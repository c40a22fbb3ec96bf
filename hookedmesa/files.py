"""Writing files and folders so that they appear whole or not at all."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hookedmesa.errors import InputError


def _staging_path(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def whole_file(target: Path) -> Iterator[Path]:
    """Yield a path to write; it replaces `target` only if the block completes."""
    staging = _staging_path(target)
    try:
        yield staging
        staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


def require_new_file(target: Path) -> None:
    if target.exists():
        raise InputError(f"{target} already exists. Choose another name, or remove it first.")


def require_new_folder(target: Path) -> None:
    """Refuse a target that holds anything, or that could not be created."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists and is not an empty folder. Choose a new one.")
    nearest = next(parent for parent in target.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot create {target}: {nearest} is not a folder.")


@contextmanager
def whole_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill; it becomes `target`, new or empty, only if the block completes."""
    require_new_folder(target)
    target = target.resolve()
    # An existing folder may be a mount point or a shell's working directory, so it is kept.
    keep_folder = target.exists()
    staging = _staging_path(target / "run" if keep_folder else target)
    staging.mkdir()
    moved: list[Path] = []
    try:
        yield staging
        if keep_folder:
            # The manifest marks a finished run, so it arrives last.
            for entry in sorted(staging.iterdir(), key=lambda path: path.name == "manifest.json"):
                moved.append(entry.rename(target / entry.name))
        else:
            staging.rename(target)
    except BaseException:
        for entry in moved:
            entry.rename(staging / entry.name)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
