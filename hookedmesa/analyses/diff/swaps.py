"""Which layers can be swapped between two checkpoints of one run, and each finding's hybrids."""

from collections.abc import Sequence

from torch import nn

from hookedmesa.analyses.diff.candidates import Choices, Layers, Parts, Rule
from hookedmesa.analyses.diff.mixer import Sides
from hookedmesa.analyses.diff.signals import Signals
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.matching.lineage import UnmatchableError, require_same_layout, shared_lineage
from hookedmesa.policy.variants import weighted_layers, with_weights


def _differ(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() != theirs.keys() or not all(ours[key].equal(theirs[key]) for key in ours)


def swappable_layers(sides: Sides, one_run: bool = False) -> list[Layers]:
    """Each weighted layer that differs, if the two policies are of one lineage."""
    try:
        require_same_layout(*sides, ("", ""))
        if not one_run:
            shared_lineage(*sides)
    except UnmatchableError:
        return []
    ours, theirs = map(weighted_layers, sides)
    first = next(iter(ours), None) if _differ(*(side.encoder for side in sides)) else None
    changed = [name for name in ours if name == first or _differ(ours[name], theirs[name])]
    return [Layers((name,), len(ours), first) for name in changed if len(ours) > 1]


def hybrids(
    candidate: Rule | Parts | Choices | Layers, sides: Sides, names: Sequence[str], signals: Signals
) -> dict[str, Intervened]:
    found = {}
    for direction, driver in (("rescue", 1), ("break", 0)):
        own, other, name = sides[driver], sides[1 - driver], f"{direction} of {names[driver]}"
        if isinstance(candidate, Layers):
            found[direction] = Intervened(with_weights(own, other, candidate.names), [], name)
            continue
        condition = candidate
        if isinstance(candidate, Choices) and direction == "break":
            condition = Choices(candidate.better, candidate.worse)
        found[direction] = Intervened(own, [condition.intervention(other, signals)], name)
    return found
