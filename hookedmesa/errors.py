"""The one error for input that cannot be used, and helpers that word it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 512 * 2**20
# Options whose flag is a word that Python reserves.
_FLAGS = {"mix": "lambda"}
_flag_prefix: ContextVar[str | None] = ContextVar("flag_prefix", default=None)
_listeners: ContextVar[tuple[Callable[[Path], None], ...]] = ContextVar("listeners", default=())


class InputError(ValueError):
    """Input that cannot be used. The message names the cause; the CLI prints it and exits 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


class NotFiniteError(InputError):
    """Weights that hold NaN or infinite values, as those of a run that diverged do."""


@contextmanager
def set_within(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def on_the_command_line(prefix: str = "") -> AbstractContextManager[None]:
    """Within this block, messages name options as flags, such as `--{prefix}normalizer`."""
    return set_within(_flag_prefix, prefix)


def option(keyword: str, value: str = "") -> str:
    """An option as its user would type it: `--seed-start N`, or `seed_start=N` in Python.

    An upper-case `value` is a placeholder.
    """
    prefix = _flag_prefix.get()
    if prefix is not None:
        flag = _FLAGS.get(keyword, keyword.replace("_", "-"))
        value = f"'{value}'" if {"<", ">"} & set(value) else value
        return f"--{prefix}{flag} {value}".strip()
    return f'{keyword}="{value}"' if value and not value.isupper() else f"{keyword}={value}"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest one and the full choice."""
    choices = list(known)
    nearest = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def printable(text: str) -> str:
    """Names come from users' files, and must not send control codes to a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def encodable(text: str) -> str:
    """A file's name need not be UTF-8, and such text can be neither saved nor put in a table."""
    return text.encode(errors="backslashreplace").decode()


def check_count(name: str, value: int, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise InputError(f"{name} must be between {lowest:,} and {highest:,}, not {value:,}.")


def check_format_version(kind: str, version: object, newest: int) -> None:
    if not isinstance(version, int) or version < 1:
        raise InputError(f"This {kind} has no valid format version.")
    if version > newest:
        raise InputError(
            f"This {kind} has format version {version}, and this hookedmesa reads up to "
            f"version {newest}. Upgrade hookedmesa."
        )


def on_reading(listener: Callable[[Path], None]) -> AbstractContextManager[None]:
    """Tell `listener` of each file that is read within this block."""
    return set_within(_listeners, (*_listeners.get(), listener))


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Report any failure to parse a user's file as bad input, under the file's name."""
    if not path.is_file():
        raise InputError(f"{path} is a folder." if path.is_dir() else f"{path} does not exist.")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    for listener in _listeners.get():
        listener(path)
    try:
        yield
    except InputError as error:
        kept = NotFiniteError if isinstance(error, NotFiniteError) else InputError
        raise kept(f"{path}: {error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except PermissionError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    # Parsers raise almost any exception on a damaged file.
    except Exception as error:
        detail = f"no entry {error}" if isinstance(error, KeyError) else str(error)
        cause = detail.partition("\n")[0][:160] or type(error).__name__
        raise InputError(f"{path} is damaged, or is not {kind} ({cause}).") from error
