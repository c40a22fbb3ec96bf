"""Two policies to compare."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.formats.sources import PolicySource, load_policy
from hookedmesa.mesa.zoo.catalogue import PAIRS
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

SIDE_NAMES = ("protected", "collapsed")


def _layout(policy: HookedMesaPolicy) -> str:
    """Everything that must agree for one policy's activations to fit the other."""
    stages = policy.stages()[2:-1]
    layers = [f"{type(m).__name__}({policy.width(name)})" for name, m in stages if m is not None]
    actions = f"discrete {policy.head}" if policy.head.discrete else "continuous"
    return f"{policy.width('input.obs')} inputs, {' '.join(layers)}, {actions} actions"


@dataclass(frozen=True)
class Pair:
    """`protected` is the donor of a rescue: the better policy, or the one before a change.

    `names` are what the output calls the two sides.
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
        first, second = load_policy(protected), load_policy(collapsed)
        if names is None:
            names = (first.info.name, second.info.name)
            if names[0] == names[1] and first.info.source and second.info.source:
                names = (first.info.source, second.info.source)
            names = SIDE_NAMES if names[0] == names[1] else names
        return Pair(first, second, names, " vs ".join(names))

    def __post_init__(self) -> None:
        layouts = [_layout(self.protected), _layout(self.collapsed)]
        if layouts[0] != layouts[1] or list(self.protected.hook_dict) != list(
            self.collapsed.hook_dict
        ):
            raise InputError(
                f"The two policies have different shapes. {self.names[0]}: {layouts[0]}. "
                f"{self.names[1]}: {layouts[1]}."
            )
        if not self.protected.hidden_layers:
            raise InputError("These policies have no hidden layer to patch.")


# A Pair, a bundled pair's name, or a tuple of two policy sources.
PairSource = Pair | str | tuple[Any, Any]


def load_pair(source: PairSource, root: str | Path | None = None) -> Pair:
    """With `root`, a bundled name means the study's original checkpoints under that folder."""
    if not isinstance(source, str):
        if root is not None:
            raise InputError("--root goes with a named pair, not with files.")
        return source if isinstance(source, Pair) else Pair.of(*source)
    if source not in PAIRS:
        raise unknown_name("pair", source, PAIRS)
    entry = PAIRS[source]
    bundled = [f"{source}/{side}" for side in SIDE_NAMES]
    sides = bundled if root is None else [Path(root, file) for file in entry.originals]
    return Pair(load_policy(sides[0]), load_policy(sides[1]), SIDE_NAMES, source, entry.readout)
