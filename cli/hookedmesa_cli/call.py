"""One use of a command: what was typed, the policies that it names, and the next command."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import hookedmesa
from hookedmesa.errors import InputError, on_the_command_line, option
from hookedmesa.registry import REGISTRY
from hookedmesa_cli import options
from hookedmesa_cli.flags import Flag, as_argument
from hookedmesa_cli.messages import note

if TYPE_CHECKING:
    from hookedmesa.reports.document import Suggestion
    from hookedmesa.reports.result import Result


class Call:
    """
    Attributes:
        stdout: Where JSON goes, while all else that is printed goes to standard error.
        given: By keyword, the API's value of each option that has one.
        carried: The options that a suggested command repeats. With None, nothing is suggested.
        carried_to: Those that only some commands take, by command.
        named: Each policy that has been read, in turn, with the options for its file.
        folder: Where the run is to be saved.
        saved_run: The folder that holds the run, if any does.
    """

    def __init__(self, flags: Sequence[Flag], typed: Mapping[str, Any], stdout: TextIO) -> None:
        self.stdout = stdout
        self._typed = {flag: typed[flag.key] for flag in flags}
        self.given: dict[str, Any] = {}
        for flag, value in self._typed.items():
            # As from a variable of the shell that was never set.
            if value == "" or value == [""]:
                raise InputError(f"{flag.name} is empty. Give it a value, or leave it out.")
            if value is not None:
                self.given[flag.key] = flag.parse(value, flag.name) if flag.parse else value
        self.carried: Sequence[Flag] | None = options.TRIAL + options.OTHER_PLACE
        self.carried_to: dict[str, Sequence[Flag]] = dict.fromkeys(
            ("diff", "failures", "repair", "stress"), (options.FAILURE,)
        )
        self.named: list[tuple[str, dict[str, str]]] = []
        self.folder: Path | None = self.given.get("out")
        self.saved_run: Path | None = None

    def keywords(self, flags: Iterable[Flag]) -> dict[str, Any]:
        """One that has no value is left to the API's default."""
        return {f.key: self.given[f.key] for f in flags if f.is_passed and f.key in self.given}

    def words(self, flags: Iterable[Flag]) -> list[str]:
        """Those of these options that the user typed."""
        return [word for f in flags if f in self._typed for word in f.words(self._typed[f])]

    def uses(self, path: Path) -> None:
        """Refuse a file or a folder that saving the run would remove."""
        from hookedmesa.reports.manifest import refuse_to_replace

        if self.folder is not None:
            refuse_to_replace(path, self.folder)

    def read(self, sources: Sequence[Any], place: int, side: str = "") -> Any:
        """One of `sources`, as a policy or a controller. `side` is the option that named them."""
        from hookedmesa.formats.sources import load_agent

        own, count = {}, len(sources)
        with on_the_command_line(side and f"{side}-"):
            for key in (flag.key for flag in options.FILES):
                values = self.given.get(f"{side}_{key}" if side else key, [])
                # Statistics belong to a single policy.
                if len(values) == 1 and (key != "normalizer" or values == ["none"]):
                    values = values * count
                if len(values) not in (0, count):
                    raise InputError(f"Give {option(key)} once for each of the {count} files.")
                if values:
                    own[key] = values[place]
            self.named.append((str(sources[place]), own))
            return load_agent(str(sources[place]), **own)

    def _read_all(self, sources: Sequence[str], side: str = "") -> list[Any]:
        return [self.read(sources, place, side) for place in range(len(sources))]

    def load(self, *sources: str) -> list[Any]:
        agents = self._read_all(sources)
        self.check_watching(agents)
        return agents

    def against(self) -> Any:
        if "against" in self.given:
            return self.read([self.given["against"]], 0, "against")
        if self.words(options.AGAINST):
            raise InputError("The --against-... options go with --against.")
        return None

    def pairs(self) -> list[Any]:
        """Those of --pair, then A B, then each --protected with its --collapsed."""
        from hookedmesa.analyses.pairs import Pair, load_pair

        keys = ("policies", "pair", "protected", "collapsed")
        two, bundled, better, worse = (self.given.get(key, []) for key in keys)
        names, root = self.given.get("names"), self.given.get("root")
        if len(two) == 1 and two[0] in REGISTRY.pairs:
            two, bundled = [], [*two, *bundled]
        if len(better) != len(worse):
            raise InputError("Each --protected FILE goes with one --collapsed FILE.")
        if not (two or bundled or better):
            raise InputError("Name two policies, or pass --pair NAME.")
        if len(two) not in (0, 2):
            raise InputError(f"Name two policies to compare, not {len(two)}.")
        if not better and self.words(options.SIDE_FILES):
            raise InputError(
                "The --protected-... and --collapsed-... options go with --protected and "
                "--collapsed."
            )
        if root is not None and not bundled:
            raise InputError("--root goes with --pair.")
        if not two and (self.words(options.FILES) or (names and not better)):
            raise InputError("--names and the options for reading files go with two policies, A B.")
        found = [load_pair(name, root) for name in bundled]
        for name in bundled:
            self.named += [(f"{name}/protected", {}), (f"{name}/collapsed", {})]
        if two:
            found.append(Pair.of(self.read(two, 0), self.read(two, 1), names))
        sides = self._read_all(better, "protected"), self._read_all(worse, "collapsed")
        found += [Pair.of(first, second, names) for first, second in zip(*sides, strict=True)]
        self.check_watching([side for pair in found for side in pair.sides])
        return found

    @property
    def _watching(self) -> dict[str, Any]:
        return {key: self.given.get(f"watch_{key}", {}) for key in ("seeds", "units")}

    def check_watching(self, agents: Sequence[object]) -> None:
        """A mistake in the viewer's options ends the run before it starts, or else never."""
        if not self.words(options.WATCHING):
            return
        if self.folder is None:
            raise InputError("--watch-seeds and --watch-units go with --out, which saves the run.")
        from hookedmesa.analyses.watch.playback import check_units
        from hookedmesa.reports.viewer.scenes import ViewerOptions

        choice = ViewerOptions.of(**self._watching)
        networks = [each for each in agents if isinstance(each, hookedmesa.HookedMesaPolicy)]
        if all(network.knows_sites for network in networks):
            check_units(choice.units, networks)

    def watched(self, result: "Result") -> "Result":
        try:
            return result.watching(**self._watching) if self.words(options.WATCHING) else result
        except InputError as error:
            note(f"--watch-seeds and --watch-units are left out. {error}")
            return result

    def line(self, suggestion: "Suggestion") -> str:
        """As a command that runs when it is pasted, and names things as this one did."""
        chosen = [self.named[place] for place in suggestion.policies]
        if suggestion.command == "repair" and "teacher" in self.given:
            chosen = self.named
        words = [as_argument(source) for source, _ in chosen]
        if suggestion.command == "repair" and words[1:]:
            words.insert(1, "--teacher")
        words += suggestion.options
        carried = [*(self.carried or ()), *self.carried_to.get(suggestion.command, ())]
        # What the suggestion sets itself, such as more seeds, replaces what was typed.
        replaced, readout = set(suggestion.options), self.given.get("readout")
        if dict(pairwise(suggestion.options)).get("--readout", readout) != readout:
            replaced.add("--better")
        words += self.words(flag for flag in carried if flag.name not in replaced)
        for flag in options.FILES:
            values = [own[flag.key] for _, own in chosen if flag.key in own]
            # One value serves all the files, unless it is a normaliser, which belongs to one.
            is_shared = len(set(values)) == 1 and flag.key != "normalizer"
            words += flag.words(values[:1] if is_shared else values)
        return shlex.join(["hookedmesa", suggestion.command, *words])
