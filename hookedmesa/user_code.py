"""Code that the user names as `module:callable`. A name found in a file never comes here."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hookedmesa.errors import InputError

_DOTTED = r"(?!\d)\w+(\.(?!\d)\w+)*"


def is_reference(text: str) -> bool:
    """Whether the text has the form `module:callable`."""
    return re.fullmatch(f"{_DOTTED}:{_DOTTED}", text) is not None


@contextmanager
def running(what: str) -> Iterator[None]:
    """Report a failure of the user's own code in one line, under its name."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{what} failed with {type(error).__name__}: {cause}") from error


def resolve(text: str) -> Any:
    """The object that `module:callable` names. The current folder is searched first.

    Args:
        text: Such as `my_agents:make_actor`, for `make_actor` in my_agents.py.
    """
    if not is_reference(text):
        raise InputError(f"{text!r} is not module:callable, such as my_code:make for my_code.py.")
    module, _, name = text.partition(":")
    module, folder = module.removesuffix(".py"), str(Path.cwd())
    # It stays last on the path for worker processes, where it can hide no installed package.
    if folder not in sys.path:
        sys.path.append(folder)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        with running(f"Importing {module}"):
            importlib.import_module(module)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and f"{module}.".startswith(f"{cause.name}."):
            raise InputError(f"No module {module} is in {folder}, or installed.") from None
        raise
    finally:
        sys.path.remove(folder)
    try:
        return resolve_name(f"{module}:{name}")
    except AttributeError:
        raise InputError(f"The module {module} has no {name}.") from None
