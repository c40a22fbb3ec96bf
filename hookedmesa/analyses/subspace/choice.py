"""Which subspaces of a layer are patched: those asked for, and their controls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hookedmesa.directions.basis import Basis, Spread
from hookedmesa.errors import InputError, check_count
from hookedmesa.stats.patching import BREAK

DEFAULT_RANKS = (1, 2, 3, 5, 10, 20)
MAX_RANKS = 64
PCA, WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE = "pca", "whole layer", "random", "mean difference"
LEARNED, UNTRAINED, HEAD_ROWS = "learned", "untrained donor", "head rows"
METHODS = (PCA, LEARNED)
CONTROLS = (WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE, UNTRAINED, HEAD_ROWS)


class Candidate(NamedTuple):
    """No basis is the whole layer. `for_break` is given where the two recipients' bases differ."""

    kind: str
    basis: Basis | None
    for_break: Basis | None = None

    def towards(self, direction: str) -> Basis | None:
        return self.for_break if direction == BREAK and self.for_break else self.basis


@dataclass(frozen=True)
class Choice:
    """The leading directions at each of `ranks`, and the `components` together."""

    ranks: list[int]
    components: list[int]
    kind: str

    @staticmethod
    def at(
        layer: str,
        width: int,
        saved: Basis | None,
        ranks: Sequence[int] | None,
        components: Sequence[int],
    ) -> "Choice":
        """Checked against the layer, so that a mistake is refused before any episode runs."""
        available, limit, defaults = width, f"the width of {layer}", list(DEFAULT_RANKS)
        if saved is not None:
            saved.check_width(width, layer)
            available, limit = saved.rank, "the rank of the basis"
            defaults.append(available)
        if ranks is None:
            ranks = [] if components else [rank for rank in defaults if rank <= available]
        ranks, components = sorted(set(ranks)), sorted(set(components))
        check_count("The number of ranks", len(ranks) + bool(components), 1, MAX_RANKS)
        for name, numbers, lowest in (("rank", ranks, 0), ("component", components, 1)):
            for number in (n for n in numbers if not lowest <= n <= available):
                raise InputError(
                    f"A {name} must be from {lowest} to {available}, {limit}, not {number}."
                )
        return Choice(ranks, components, PCA if saved is None else "saved basis")

    @property
    def directions_used(self) -> int:
        return max([*self.ranks, *self.components])

    def of(self, directions: Basis) -> list[Candidate]:
        chosen = [Candidate(self.kind, directions.columns(range(rank))) for rank in self.ranks]
        if self.components:
            label = f"components {' '.join(map(str, self.components))}"
            chosen.append(Candidate(label, directions.columns([n - 1 for n in self.components])))
        return chosen


def with_controls(chosen: list[Candidate], spread: Spread) -> list[Candidate]:
    """The whole layer first, then `chosen`, a random subspace of each rank, and the mean."""
    ranks = dict.fromkeys(each.basis.rank for each in chosen if each.basis is not None)
    controls = [Candidate(RANDOM, Basis.random(len(spread.mean), rank)) for rank in ranks]
    if spread.mean.any():
        controls.append(Candidate(MEAN_DIFFERENCE, Basis.spanning(spread.mean)))
    return [Candidate(WHOLE_LAYER, None), *chosen, *controls]
