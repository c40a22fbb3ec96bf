"""Commands as typer needs them. Options that they share are the fields of a dataclass."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from typer.core import TyperCommand, TyperGroup

from hookedmesa_cli.options import in_panel

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def _without_types(parameters: list[Any]) -> list[Any]:
    """In help, typer would show Python's types beside flags and arguments."""
    for each in parameters:
        if each.param_type_name == "argument" or each.is_flag:
            each.display_type_rich = lambda ctx: None
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class Prefixed(NamedTuple):
    """In `Annotated[Group, Prefixed("against_")]`, it goes before each of the group's flags."""

    prefix: str


def group_in(annotation: Any) -> tuple[type, str] | None:
    kind, *extras = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return None
    return kind, "".join(extra.prefix for extra in extras if isinstance(extra, Prefixed))


def _for_one_side(parameter: inspect.Parameter, prefix: str) -> inspect.Parameter:
    """Its help points to the plain option's, in a panel of its own."""
    kind, plain = get_args(parameter.annotation)
    panel = f"Reading the files of --{prefix.rstrip('_')}"
    option = in_panel(panel, plain.metavar, f"As --{parameter.name.replace('_', '-')}.")
    return parameter.replace(annotation=Annotated[kind, option])


def _flattened(function: Callable[..., Any], prefix: str = "") -> list[inspect.Parameter]:
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if (group := group_in(parameter.annotation)) is not None:
            found += _flattened(group[0], prefix + group[1])
        else:
            own = _for_one_side(parameter, prefix) if prefix else parameter
            found.append(own.replace(name=prefix + parameter.name, kind=_KEYWORD))
    return found


def _call(function: Callable[..., Any], values: dict[str, object], prefix: str = "") -> Any:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if group := group_in(parameter.annotation):
            arguments[name] = _call(group[0], values, prefix + group[1])
        else:
            arguments[name] = values[prefix + name]
    return function(**arguments)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it, with each dataclass parameter spread into its fields."""

    @functools.wraps(command)
    def run(**values: object) -> None:
        _call(command, values)

    parameters = _flattened(command)
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
