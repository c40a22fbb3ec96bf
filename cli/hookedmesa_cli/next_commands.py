"""A result's suggestions, as command lines that run when they are pasted."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import TYPE_CHECKING, Any

from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.groups import group_in
from hookedmesa_cli.policy_options import FileOptions

if TYPE_CHECKING:
    from hookedmesa.reports.document import Suggestion

_TAKE_A_FAILURE = ("diff", "failures", "repair", "stress")


def as_argument(path: object) -> str:
    """A leading dash would be read as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _given(group: Any, prefix: str = "") -> Iterator[list[str]]:
    """The words of each option in a group that the user gave."""
    for each in fields(group):
        flag, value = f"--{prefix}{each.name}".replace("_", "-"), getattr(group, each.name)
        if inner := group_in(each.type):
            yield from _given(value, prefix + inner[1])
        elif each.name == "policies":
            yield from ([as_argument(source)] for source in value or ())
        elif value is True:
            yield [flag]
        elif value != each.default:
            yield from ([flag, str(v)] for v in (value if isinstance(value, list) else [value]))


@dataclass(frozen=True)
class Typed:
    """How the user named things, for the next command to name them in the same way.

    Attributes:
        shared: The groups of options that the next command takes too.
        policies: In the order of the run's.
        files: How they were read.
        failing: For those commands that take it.
    """

    shared: Sequence[object] = ()
    policies: Sequence[str] = ()
    files: FileOptions = field(default_factory=FileOptions)
    failing: Failing = field(default_factory=Failing)

    def line(self, suggestion: "Suggestion") -> str:
        places = suggestion.policies
        given = {name: values for name, values in vars(self.files).items() if values}
        own_values = {k: [v[p % len(v)] for p in places] for k, v in given.items()}
        # One value serves all the files, unless it is a normaliser, which belongs to one.
        once = {k: v[:1] for k, v in own_values.items() if len(set(v)) == 1 and k != "normalizer"}
        failing = [self.failing] if suggestion.command in _TAKE_A_FAILURE else []
        groups = (*self.shared, *failing, FileOptions(**own_values | once))
        carried = chain.from_iterable(map(_given, groups))
        # What the suggestion sets itself, such as more seeds, replaces what was typed.
        replaced = {*suggestion.options, "--better" if "--readout" in suggestion.options else ""}
        kept = [words for words in carried if len(words) == 1 or words[0] not in replaced]
        policies = [as_argument(self.policies[place]) for place in places]
        if suggestion.command == "repair" and policies[1:]:
            policies.insert(1, "--teacher")
        own = ["hookedmesa", suggestion.command, *policies, *suggestion.options]
        return shlex.join([*own, *chain.from_iterable(kept)])
