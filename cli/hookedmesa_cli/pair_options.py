"""The options that name two policies to compare, and say how far to explain their gap."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

from hookedmesa_cli.groups import Prefixed
from hookedmesa_cli.options import Root
from hookedmesa_cli.parsing import names as listed_names
from hookedmesa_cli.policy_options import FileOptions, Repeated


@dataclass(frozen=True)
class TwoPolicies:
    files: FileOptions
    policies: Annotated[
        Repeated,
        Argument(
            metavar="[A B]",
            help="Two policies: files, training folders, bundled names or module:callable.",
            show_default=False,
        ),
    ] = None
    pair: Annotated[
        Repeated, Option(metavar="NAME", help="A bundled pair: medium-v1 or large-v3.")
    ] = None
    names: Annotated[
        str | None, Option(metavar="A,B", help="What to call the two sides, such as before,after.")
    ] = None

    def labels(self) -> Any:
        from hookedmesa.errors import InputError

        labels = listed_names(self.names)
        if labels is not None and (len(set(labels)) != 2 or len(labels) != 2 or not all(labels)):
            raise InputError("--names takes two different names, such as before,after.")
        return labels and tuple(labels)

    def sources(self) -> list[str]:
        """The two policies, as a command that takes only one of them would name them."""
        named = [*(self.policies or []), *(self.pair or [])]
        return [f"{named[0]}/protected", f"{named[0]}/collapsed"] if len(named) == 1 else named

    def load(self, root: Root = None, other_files: bool = False) -> list[Any]:
        """`other_files` says that further options name files, to which --names applies too."""
        from hookedmesa.analyses.pairs import Pair, load_pair
        from hookedmesa.errors import InputError
        from hookedmesa.registry import REGISTRY

        given, bundled = self.policies or [], self.pair or []
        if len(given) == 1 and given[0] in REGISTRY.pairs:
            given, bundled = [], [*given, *bundled]
        if len(given) not in (0, 2):
            raise InputError(f"Name two policies to compare, not {len(given)}.")
        if root is not None and not bundled:
            raise InputError("--root goes with --pair.")
        if not given and (self.files.any_given or (self.names and not other_files)):
            raise InputError("--names and the options for reading files go with two policies, A B.")
        labels, named = self.labels(), [load_pair(name, root) for name in bundled]
        if not given:
            return named
        first, second = self.files.load(given)
        return [*named, Pair.of(first, second, labels)]


@dataclass(frozen=True)
class PairOptions:
    two: TwoPolicies
    protected_files: Annotated[FileOptions, Prefixed("protected_")]
    collapsed_files: Annotated[FileOptions, Prefixed("collapsed_")]
    protected: Annotated[
        Repeated, Option(metavar="FILE", help="The better policy, or the one before a change.")
    ] = None
    collapsed: Annotated[
        Repeated, Option(metavar="FILE", help="The worse policy, or the one after a change.")
    ] = None
    root: Root = None

    def load(self) -> list[Any]:
        from hookedmesa.analyses.pairs import Pair
        from hookedmesa.errors import InputError

        first, second = self.protected or [], self.collapsed or []
        if len(first) != len(second) or not (self.two.pair or self.two.policies or first):
            raise InputError(
                "Name two policies, or pass --pair NAME, or --protected FILE with --collapsed FILE."
            )
        if not first and (self.protected_files.any_given or self.collapsed_files.any_given):
            raise InputError(
                "The --protected-... and --collapsed-... options go with --protected and "
                "--collapsed."
            )
        others = self.two.load(self.root, bool(first))
        sides = (
            self.protected_files.load(first, "protected-"),
            self.collapsed_files.load(second, "collapsed-"),
        )
        return others + [Pair.of(a, b, self.two.labels()) for a, b in zip(*sides, strict=True)]


@dataclass(frozen=True)
class Explaining:
    budget: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most episodes to spend on explaining a gap. By default 1,200 to 10,000.",
        ),
    ] = None
    signal: Annotated[
        Repeated,
        Option(
            metavar="MODULE:CALLABLE",
            help="A function of the step, whose values a region may use. Repeat it for more.",
        ),
    ] = None

    def signals(self) -> dict[str, Any]:
        from hookedmesa.errors import InputError
        from hookedmesa.user_code import resolve

        found = {text.partition(":")[2]: resolve(text) for text in self.signal or []}
        if len(found) < len(self.signal or []):
            raise InputError("Each --signal needs a name of its own.")
        return found
