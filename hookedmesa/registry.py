"""How the core reaches what is bundled with it, without importing it.

An entry is `module:attribute`, as Gymnasium's are, and is imported when it is first used.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass
class Registry:
    """
    Attributes:
        loader: The function behind `from_pretrained`.
        policies: For each name, a function of that name and the load options.
        pairs: For each name, a function of that name and a root folder.
        environments: For each name, an `Environment` class.
        variants: For some of those names, a function from the environment to its changed forms.
        default_environment: The name of the one that is used when none is given.
        reserved_readouts: Names that a user's readout may not have, since tables use them.
        meanings: Readouts and probe targets in plain words, where their names do not say enough.
    """

    loader: str = "hookedmesa.formats.sources:load_policy"
    policies: dict[str, str] = field(default_factory=dict)
    pairs: dict[str, str] = field(default_factory=dict)
    environments: dict[str, str] = field(default_factory=dict)
    variants: dict[str, str] = field(default_factory=dict)
    default_environment: str = ""
    reserved_readouts: set[str] = field(default_factory=set)
    meanings: dict[str, str] = field(default_factory=dict)


REGISTRY = Registry()


def build(entries: Mapping[str, str], name: str, *arguments: object) -> Any:
    """Call the function that `entries` holds for `name`."""
    return resolve_name(entries[name])(name, *arguments)
