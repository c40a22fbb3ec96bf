"""Two policies to compare."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.registry import REGISTRY, build

SIDE_NAMES = ("protected", "collapsed")


def _by_folder(first: str, second: str, name: str) -> tuple[str, str]:
    """For two files of one name: the nearest folders that differ. A number needs the name too."""
    for ours, theirs in zip(Path(first).parents, Path(second).parents, strict=False):
        if ours.name != theirs.name:
            if ours.name[:1].isalpha() and theirs.name[:1].isalpha():
                return ours.name, theirs.name
            return Path(ours.name, name).as_posix(), Path(theirs.name, name).as_posix()
    return first, second


@dataclass(frozen=True)
class Pair:
    """Two policies, and what to call them. `Pair.of` makes one.

    Attributes:
        protected: The donor of a rescue: the better policy, or the one before a change.
        collapsed: The other.
        names: What the output calls the two sides.
        name: What it calls the pair.
        readout: The one to judge on, unless the user names another.
    """

    protected: HookedMesaPolicy
    collapsed: HookedMesaPolicy
    names: tuple[str, str]
    name: str
    readout: str | None = None

    @staticmethod
    def of(
        protected: PolicySource, collapsed: PolicySource, names: tuple[str, str] | None = None
    ) -> "Pair":
        """Load two policies as a pair.

        Args:
            protected: The better policy, or the one before a change.
            collapsed: The other.
            names: By default the files' names, or their folders' if those are alike.
        """
        first, second = load_policy(protected), load_policy(collapsed)
        if names is None:
            names = (first.info.name, second.info.name)
            if names[0] == names[1] and first.info.source and second.info.source:
                names = _by_folder(first.info.source, second.info.source, names[0])
            names = SIDE_NAMES if names[0] == names[1] else names
        return Pair(first, second, names, " vs ".join(names))

    @property
    def sides(self) -> tuple[HookedMesaPolicy, HookedMesaPolicy]:
        return self.protected, self.collapsed


# A Pair, a bundled pair's name, or a tuple of two policy sources.
PairSource = Pair | str | tuple[Any, Any]


def load_pair(source: PairSource, root: str | Path | None = None) -> Pair:
    """`root` is the folder of a named pair's original files."""
    if not isinstance(source, str):
        if root is not None:
            raise InputError(f"{option('root')} goes with a named pair, not with files.")
        return source if isinstance(source, Pair) else Pair.of(*source)
    if source not in REGISTRY.pairs:
        raise unknown_name("pair", source, REGISTRY.pairs)
    pair: Pair = build(REGISTRY.pairs, source, root)
    return pair


def with_pairs_as_sides(sources: list[PolicySource]) -> list[PolicySource]:
    """`sources`, with each bundled pair's name replaced by those of its two sides."""
    expanded = []
    for source in sources:
        is_pair = isinstance(source, str) and source in REGISTRY.pairs
        expanded += [f"{source}/{side}" for side in SIDE_NAMES] if is_pair else [source]
    return expanded


def prepare_pair(pair: Pair, options: TrialOptions) -> tuple[Trial, Pair]:
    """As `prepare`, with the pair's own readout where the user names none."""
    trial, (protected, collapsed) = prepare(pair.sides, options)
    trial.require_interval()
    if trial.readout is None and pair.readout in trial.env.judged:
        trial = replace(trial, readout=pair.readout)
    return trial, replace(pair, protected=protected, collapsed=collapsed)
