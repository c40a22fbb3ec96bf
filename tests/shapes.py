"""Checks the jaxtyping shapes and dtypes in hookedmesa's signatures while the tests run."""

import functools
import inspect
import types
import typing
from collections import Counter

import jaxtyping
from beartype import beartype

# In each test, only a function's first calls are checked, so that episodes stay quick.
CHECKED_CALLS = 20
calls = Counter()
_jaxtyped = jaxtyping.jaxtyped


def _is_shaped(annotation):
    """The tensors in a list may differ in size, so only bare and optional ones count."""
    if isinstance(annotation, type) and issubclass(annotation, jaxtyping.AbstractArray):
        return True
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return is_union and any(map(_is_shaped, typing.get_args(annotation)))


def _only_shapes(function):
    hints = function.__annotations__
    function.__annotations__ = {name: hint for name, hint in hints.items() if _is_shaped(hint)}
    return beartype(function)


def _sampled(function):
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
        return function
    if "<locals>" in function.__qualname__ or not any(
        map(_is_shaped, function.__annotations__.values())
    ):
        return function
    checked = functools.cache(lambda: _jaxtyped(typechecker=_only_shapes)(function))

    @functools.wraps(function)
    def run(*args, **kwargs):
        calls[function] += 1
        return (checked() if calls[function] <= CHECKED_CALLS else function)(*args, **kwargs)

    return run


def install():
    # The import hook puts `@jaxtyping.jaxtyped(...)` on every definition.
    jaxtyping.jaxtyped = lambda typechecker: _sampled
    jaxtyping.install_import_hook("hookedmesa", None)
