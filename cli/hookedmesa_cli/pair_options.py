"""The options that name two policies to compare."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from hookedmesa_cli.groups import Prefixed
from hookedmesa_cli.options import Root
from hookedmesa_cli.parsing import names as listed_names
from hookedmesa_cli.policy_options import FileOptions, Repeated


@dataclass(frozen=True)
class PairOptions:
    protected_files: Annotated[FileOptions, Prefixed("protected_")]
    collapsed_files: Annotated[FileOptions, Prefixed("collapsed_")]
    pair: Annotated[
        Repeated, Option(metavar="NAME", help="A bundled pair: medium-v1 or large-v3.")
    ] = None
    protected: Annotated[
        Repeated, Option(metavar="FILE", help="The better policy, or the one before a change.")
    ] = None
    collapsed: Annotated[
        Repeated, Option(metavar="FILE", help="The worse policy, or the one after a change.")
    ] = None
    names: Annotated[
        str | None, Option(metavar="A,B", help="What to call the two sides, such as before,after.")
    ] = None
    root: Root = None

    def load(self) -> list[Any]:
        from hookedmesa.analyses.pairs import Pair, load_pair
        from hookedmesa.errors import InputError

        first, second = self.protected or [], self.collapsed or []
        if len(first) != len(second) or not (self.pair or first):
            raise InputError("Pass --pair NAME, or --protected FILE with --collapsed FILE.")
        if self.root is not None and not self.pair:
            raise InputError("--root goes with --pair.")
        about_files = self.protected_files.any_given or self.collapsed_files.any_given
        if not first and (self.names or about_files):
            raise InputError(
                "--names and the options for reading files go with --protected and --collapsed."
            )
        labels: Any = listed_names(self.names)
        if labels is not None and (len(set(labels)) != 2 or len(labels) != 2 or not all(labels)):
            raise InputError("--names takes two different names, such as before,after.")
        named = [load_pair(name, self.root) for name in self.pair or []]
        sides = (
            self.protected_files.load(first, "protected-"),
            self.collapsed_files.load(second, "collapsed-"),
        )
        return named + [
            Pair.of(a, b, labels and tuple(labels)) for a, b in zip(*sides, strict=True)
        ]
