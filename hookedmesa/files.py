"""Writing files and folders so that they appear whole or not at all."""

import hashlib
import shutil
import uuid
from collections.abc import Collection, Iterator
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


def require_free_folder(target: Path, replaceable: Collection[Path] = ()) -> None:
    """Refuse a target that holds a file outside `replaceable`, or that could not be created."""
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, not a folder.")
    for path in target.rglob("*"):
        if path not in replaceable and not (
            replaceable and path.is_dir() and not path.is_symlink()
        ):
            raise InputError(
                f"{target} is not empty (it holds {path.name}). Choose a new or empty folder; "
                "--overwrite replaces only the files of an earlier run."
            )
    nearest = next(parent for parent in target.resolve().parents if parent.exists())
    if not nearest.is_dir():
        raise InputError(f"Cannot create {target}: {nearest} is not a folder.")


@contextmanager
def whole_folder(target: Path, replaceable: Collection[Path] = ()) -> Iterator[Path]:
    """Yield a folder to fill; its content reaches `target` only if the block completes."""
    require_free_folder(target, replaceable)
    # An existing folder may be a mount point or a shell's working directory, so it is kept.
    existed = target.exists()
    staging = _staging_path(target / "run" if existed else target)
    new, old = staging / "new", staging / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        new.mkdir(parents=True)
        yield new
        require_free_folder(target, [*replaceable, *staging.rglob("*")])
        if existed:
            old.mkdir()
            # The manifest marks a finished run, so it leaves first and arrives last.
            leaving = sorted(target.iterdir(), key=lambda path: path.name != "manifest.json")
            arriving = sorted(new.iterdir(), key=lambda path: path.name == "manifest.json")
            moves += [(path, old / path.name) for path in leaving if path != staging]
            moves += [(path, target / path.name) for path in arriving]
        else:
            moves.append((new, target))
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if destination.exists() and not source.exists():
                destination.rename(source)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
