"""An option, declared once: its help, its type, and how its text becomes the API's value."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Argument, Option

from hookedmesa import user_code
from hookedmesa.errors import InputError

MAX_LISTED = 10_000
REQUIRED = inspect.Parameter.empty
Repeated = list[str]


@dataclass(frozen=True)
class Flag:
    """
    Attributes:
        usage: As help shows it: `--seeds N`, `--sample` for a switch, or `policy` for an argument.
        parse: From what was typed, and the flag's name for its errors, to the API's value.
        keyword: The API's name for it, if that is not the flag's own.
        panel: Where help lists it.
        is_passed: Whether the command's function gets it. If not, it is for the `Call`.
    """

    usage: str
    help: str
    kind: Any = str
    default: Any = None
    parse: Callable[[Any, str], Any] | None = None
    keyword: str = ""
    panel: str | None = None
    is_passed: bool = True

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0].partition("/")[0]

    @property
    def key(self) -> str:
        return self.keyword or self.name.removeprefix("--").replace("-", "_")

    def parameter(self) -> inspect.Parameter:
        """As typer reads it from a signature."""
        spelling, _, shown = self.usage.partition(" ")
        if spelling.startswith("--"):
            info = Option(spelling, metavar=shown, help=self.help, rich_help_panel=self.panel)
        else:
            info = Argument(metavar=shown or None, help=self.help, show_default=False)
        kind, place = Annotated[self.kind, info], inspect.Parameter.KEYWORD_ONLY
        return inspect.Parameter(self.key, place, default=self.default, annotation=kind)

    def words(self, typed: Any) -> list[str]:
        """What gives it this value on a command line."""
        if typed == self.default:
            return []
        if typed is True:
            return [self.name]
        values = typed if isinstance(typed, list) else [typed]
        if not self.name.startswith("--"):
            return list(map(as_argument, values))
        return [word for value in values for word in (self.name, str(value))]


def switch(usage: str, help: str, default: bool = False) -> Flag:
    return Flag(usage, help, bool, default)


def group(panel: str | None, *flags: Flag, is_passed: bool = True) -> tuple[Flag, ...]:
    return tuple(replace(flag, panel=panel, is_passed=is_passed) for flag in flags)


def as_argument(path: object) -> str:
    """A leading dash would be read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def names(text: str, flag: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def two_names(text: str, flag: str) -> tuple[str, ...]:
    found = names(text, flag)
    if len(found) != 2 or found[0] == found[1] or not all(found):
        raise InputError(f"{flag} takes two different names, such as before,after.")
    return tuple(found)


def floats(text: str, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{flag} takes numbers such as -1,0,0.5, not {text!r}.") from None


def integers(text: str, flag: str) -> list[int]:
    """`1,3-5` gives 1, 3, 4 and 5."""
    numbers: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        listed = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not listed:
            raise InputError(f"{flag} takes whole numbers and ranges such as 1,3-5, not {part!r}.")
        if len(numbers) + len(listed) > MAX_LISTED:
            raise InputError(f"{flag} lists more than the limit of {MAX_LISTED:,} numbers.")
        numbers += listed
    return numbers


def unit_set(text: str, flag: str) -> list[int]:
    return integers(text.replace("+", ","), flag)


def unit_sets(text: str, flag: str) -> list[int | list[int]]:
    """`1,4-6,7+9` gives 1, 4, 5 and 6 alone, then 7 and 9 together."""
    entries: list[int | list[int]] = []
    for part in text.split(","):
        entries += [unit_set(part, flag)] if "+" in part else integers(part, flag)
    return entries


def units_by_site(entries: Repeated, flag: str) -> dict[str, list[int]]:
    units: dict[str, list[int]] = {}
    for text in entries:
        site, _, numbers = text.rpartition(":")
        if not site:
            raise InputError(f"{flag} takes a site and units, as net.3:5, not {text!r}.")
        units.setdefault(site, []).extend(integers(numbers, flag))
    return units


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
        return ast.Constant(words[node.id.lower()]) if node.id.lower() in words else node


def _value(text: str, flag: str) -> Any:
    """A Python literal, which may hold true, false, null and inf; or else the text itself."""
    try:
        return ast.literal_eval(_Words().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, TypeError, ValueError):
        if text[0] in "([{":
            raise InputError(f"{flag} cannot read {text}. Put any text in it in quotes.") from None
        return text


def assignments(entries: Repeated, flag: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in (part for text in entries for part in re.split(r"[,\s]+(?=\w+=)", text.strip())):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not (name.isidentifier() and equals and value):
            raise InputError(f"{flag} takes NAME=VALUE, such as g=9.0, not {entry!r}.")
        if found.setdefault(name, parsed := _value(value, flag)) != parsed:
            raise InputError(f"{flag} gives {name} twice, as {found[name]!r} and {value}.")
    return found


def named_groups(entries: Repeated, flag: str) -> dict[str, dict[str, list[int]]]:
    groups = {}
    for text in entries:
        if not (found := re.fullmatch(r"([^=]+)=([\d, ]*):?([\d, ]*)", text, re.ASCII)):
            raise InputError(f"{flag} takes NAME=CHANNELS:ACTIONS, as leg=5,6:3, not {text!r}.")
        channels, actions = (list(map(int, re.findall(r"\d{1,9}", found[n]))) for n in (2, 3))
        if (name := found[1].strip()) in groups:
            raise InputError(f"{flag} gives {name} twice.")
        groups[name] = {"channels": channels, "actions": actions}
    return groups


def functions(entries: Repeated, flag: str) -> dict[str, Any]:
    found = {text.partition(":")[2]: user_code.resolve(text) for text in entries}
    if len(found) < len(entries):
        raise InputError(f"Each {flag} needs a name of its own.")
    return found


def function_or_names(text: str, flag: str) -> Any:
    return user_code.resolve(text) if user_code.is_reference(text) else names(text, flag)
