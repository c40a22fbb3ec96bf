"""Writing files and folders so that they appear whole or not at all, whoever else is writing."""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from hookedmesa.errors import InputError

MANIFEST, POLICY_FILE = "manifest.json", "policy.safetensors"
# What matches this belongs to a save that is under way, and is no part of a folder.
_UNFINISHED = ".*.partial"
_LOCK, _UNDECIDED, _DECIDED = ".lock.partial", ".saving.partial", ".saved.partial"


class SavedBeside(InputError):
    """The place was taken, and the work is at `path`.

    It is an error, since a script that went on would read someone else's results as its own.
    """

    path: Path


def saved_beside(reason: object, path: Path) -> SavedBeside:
    error = SavedBeside(f"{reason} Nothing is lost: this was saved to {path} instead.")
    error.path = path
    return error


def beside(target: Path, suffix: str = "") -> Path:
    name = target.name.removesuffix(suffix)[:50]
    return target.with_name(f"{name}-{secrets.token_hex(4)}{suffix}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for other writers, in any process or thread, and clear up after one that was killed."""
    folder.resolve().mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            _settle(folder)
            yield
        finally:
            # Those who wait start again on a new file. Windows refuses, and removes it on release.
            with suppress(OSError):
                (folder / _LOCK).unlink()


@contextmanager
def whole_file(target: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a path to write; it becomes `target` only if the block completes."""
    target.parent.resolve().mkdir(parents=True, exist_ok=True)
    staging = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield staging
        if overwrite:
            staging.replace(target)
            return
        with locked(target.parent):
            if os.path.lexists(target):
                other = staging.rename(beside(target, target.suffix))
                raise saved_beside(f"{target} was written by something else meanwhile.", other)
            staging.rename(target)
    finally:
        staging.unlink(missing_ok=True)


def require_new_file(target: Path) -> None:
    if os.path.lexists(target):
        raise InputError(f"{target} already exists. Choose another name, or remove it first.")


def require_writable(folder: Path) -> None:
    """Try it, since only that shows a read-only disk or a name that is too long."""
    whole = Path(os.path.realpath(folder))
    existing = next(filter(os.path.lexists, (whole, *whole.parents)))
    if not existing.is_dir():
        raise InputError(f"Cannot create {folder}: {existing} is not a folder.")
    try:
        # Made aside, since removing the real folders could take them from under another command.
        with tempfile.TemporaryDirectory(".partial", ".", existing) as aside:
            Path(aside, whole.relative_to(existing)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def entries(folder: Path) -> list[Path]:
    """Without unfinished saves. The manifest is last: a folder that has one is complete."""
    found = (path for path in folder.glob("*") if not path.match(_UNFINISHED))
    return sorted(found, key=lambda path: (path.name == MANIFEST, path))


def _settle(folder: Path) -> None:
    """Undo a save, or finish it if it got far enough. This can itself be cut short, and redone."""
    for staging, kept in ((folder / _UNDECIDED, "old"), (folder / _DECIDED, "new")):
        if staging.is_dir():
            for path in entries(staging / kept):
                require_new_file(folder / path.name)
                path.rename(folder / path.name)
            shutil.rmtree(staging)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put `files` in place of all that a `locked` folder holds.

    The folder itself is kept, since it may be a mount point or a shell's working directory.
    """
    new, old = folder / _UNDECIDED / "new", folder / _UNDECIDED / "old"
    try:
        old.mkdir(parents=True)
        for name, content in files.items():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            (new / name).write_bytes(content)
        for path in reversed(entries(folder)):
            path.rename(old / path.name)
        (folder / _UNDECIDED).rename(folder / _DECIDED)
    finally:
        _settle(folder)


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HOOKEDMESA_CACHE") or shared / "hookedmesa")


@cache
def _source() -> bytes:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


def cache_key(*inputs: object) -> str:
    """A name for work that is kept. Our source is part of it, so other code's is never reused."""
    return hashlib.sha256(_source() + repr(inputs).encode()).hexdigest()[:32]
