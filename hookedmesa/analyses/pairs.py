"""Two policies to compare."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from hookedmesa.episodes.trial import Trial, TrialOptions, prepare, prepare_agents
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import told_apart
from hookedmesa.registry import REGISTRY, build

SIDE_NAMES = ("protected", "collapsed")
Side = TypeVar("Side", bound=Agent, default=HookedMesaPolicy, covariant=True)


@dataclass(frozen=True)
class Pair(Generic[Side]):
    """Two policies, and what to call them. `Pair.of` makes one.

    Attributes:
        protected: The donor of a rescue: the better policy, or the one before a change.
        collapsed: The other.
        names: What the output calls the two sides.
        name: What it calls the pair.
        readout: The one to judge on, unless the user names another.
    """

    protected: Side
    collapsed: Side
    names: tuple[str, str]
    name: str
    readout: str | None = None

    @staticmethod
    def of(
        protected: PolicySource, collapsed: PolicySource, names: tuple[str, str] | None = None
    ) -> "Pair[Any]":
        """Load two policies as a pair.

        Args:
            protected: The better policy, or the one before a change.
            collapsed: The other.
            names: By default the files' names, or their folders' if those are alike.
        """
        first, second = as_agent(protected), as_agent(collapsed)
        if names is None:
            infos = first.info, second.info
            ours, theirs = told_apart([i.name for i in infos], [i.source for i in infos])
            names = ("policy A", "policy B") if ours == theirs else (ours, theirs)
        return Pair(first, second, names, " vs ".join(names))

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.protected, self.collapsed


# A Pair, a bundled pair's name, or a tuple of two policy sources.
PairSource = Pair[Any] | str | tuple[Any, Any]


def load_pair(source: PairSource, root: str | Path | None = None) -> Pair[Any]:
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


def prepare_pair(
    pair: Pair[Agent], options: TrialOptions, needs_sites: bool = True
) -> tuple[Trial, Pair[Any]]:
    """As `prepare`, with the pair's own readout where the user names none."""
    trial, (protected, collapsed) = (prepare if needs_sites else prepare_agents)(
        pair.sides, options
    )
    trial.require_interval()
    if trial.readout is None and pair.readout in trial.env.judged:
        trial = replace(trial, readout=pair.readout)
    return trial, replace(pair, protected=protected, collapsed=collapsed)
