"""Writing files and folders so that they appear whole or not at all."""

import hashlib
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hookedmesa.errors import InputError, option

MANIFEST = "manifest.json"
_STAGED = f".*.{'[0-9a-f]' * 8}.partial"


def _staging_path(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")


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


@contextmanager
def _created(folder: Path) -> Iterator[None]:
    """Make `folder` and its parents, and afterwards remove those that are still empty."""
    made: list[Path] = []
    try:
        for path in [*folder.absolute().parents[::-1], folder]:
            if not path.is_dir():
                if path.exists():
                    raise InputError(f"Cannot create {folder}: {path} is not a folder.")
                path.mkdir(exist_ok=True)
                made.append(path)
        yield
    finally:
        for path in reversed(made):
            with suppress(OSError):
                path.rmdir()


def require_writable(folder: Path) -> None:
    """Try it, since only that shows a read-only disk or a name that is too long."""
    try:
        with _created(folder), tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def require_free_folder(target: Path, replaceable: Collection[Path] = ()) -> None:
    """Refuse a target that holds a file outside `replaceable`."""
    for path in target.rglob("*"):
        holds_run = bool(replaceable) and path.is_dir() and not path.is_symlink()
        if path not in replaceable and not holds_run:
            raise InputError(
                f"{target} is not empty (it holds {path.name}). Choose a new or empty folder; "
                f"{option('overwrite')} replaces only the files of an earlier run."
            )


def undo_unfinished_saves(target: Path) -> None:
    """Put `target` back as it was before any save that was cut short, even by SIGKILL."""
    for staging in target.glob(_STAGED):
        if not staging.is_dir():
            staging.unlink()
            continue
        new, old, arriving = staging / "new", staging / "old", staging / "arriving"
        # The manifest arrives last. Once it has, the save is complete.
        if (new / MANIFEST).exists():
            for name in arriving.read_text("utf-8").splitlines() if arriving.exists() else ():
                if not (new / name).exists() and (target / name).exists():
                    (target / name).rename(new / name)
            arriving.unlink(missing_ok=True)
            for path in sorted(old.glob("*"), key=lambda path: path.name == MANIFEST):
                require_new_file(target / path.name)
                path.rename(target / path.name)
        shutil.rmtree(staging)


def write_folder(target: Path, files: Mapping[str, bytes], replaceable: Collection[Path]) -> None:
    """Write a run's `files`, a manifest among them, in place of those that are `replaceable`."""
    # An existing folder may be a mount point or a shell's working directory, so it is kept.
    with _created(target):
        require_free_folder(target, replaceable)
        leaving = sorted(target.iterdir(), key=lambda path: path.name != MANIFEST)
        staging = _staging_path(target / "run")
        new, old = staging / "new", staging / "old"
        try:
            for name, content in files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(content)
            old.mkdir()
            for path in leaving:
                path.rename(old / path.name)
            names = sorted((path.name for path in new.iterdir()), key=MANIFEST.__eq__)
            (staging / "arriving").write_text("\n".join(names), "utf-8")
            for name in names:
                (new / name).rename(target / name)
        finally:
            undo_unfinished_saves(target)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
