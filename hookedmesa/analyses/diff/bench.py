"""Running candidates on a list of seeds, of which each has been run on some first few."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hookedmesa.analyses.diff.budget import Budget
from hookedmesa.analyses.diff.candidates import Candidate, Condition, Inputs, Layers, Parts
from hookedmesa.analyses.diff.mixer import Sides, mix, resampled
from hookedmesa.analyses.diff.visits import Visits
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.variants import with_weights

Both = Float[np.ndarray, "2 seed"]


class Runs(NamedTuple):
    """A candidate's rescue and break; for `Inputs`, the better and the worse policy.

    Attributes:
        scores: The readout, with the sign that makes more better.
        handed: How many of each episode's `steps` were handed over.
        held: Which ones, with the episodes end to end.
    """

    scores: Both
    steps: Both
    handed: Both
    held: Sequence[Bool[np.ndarray, " _step"]] = ()

    def first(self, seeds: int) -> "Runs":
        return Runs(self.scores[:, :seeds], self.steps[:, :seeds], self.handed[:, :seeds])

    def then(self, later: "Runs") -> "Runs":
        scores, steps, handed = map(np.hstack, zip(self[:3], later[:3], strict=True))
        return Runs(scores, steps, handed)

    def mirrored(self) -> "Runs":
        """A condition's rescue is the same hybrid as its complement's break."""
        return Runs(self.scores[::-1], self.steps[::-1], (self.steps - self.handed)[::-1])

    @property
    def share(self) -> float:
        return float((self.handed.sum(axis=1) / self.steps.sum(axis=1)).mean())


@dataclass(frozen=True)
class Bench:
    """
    Attributes:
        sides: The better policy, and the worse.
        sign: -1 if less of the trial's readout is better.
    """

    sides: Sides
    trial: Trial
    sign: float
    visits: Visits
    budget: Budget

    def scores(self, readouts: Iterable[Readouts]) -> Float[np.ndarray, "arm seed"]:
        return np.array([self.sign * each[self.trial.judged_on] for each in readouts])

    def _runs(self, readouts: Sequence[Readouts], share: float = 0.0) -> Runs:
        steps = np.array([each["steps"] for each in readouts])
        self.budget.spend(steps.size, steps.sum())
        return Runs(self.scores(readouts), steps, share * steps)

    def _swapped(self, layers: Layers, trial: Trial) -> Runs:
        better, worse = self.sides
        hybrids = (with_weights(a, b, layers.names) for a, b in ((worse, better), (better, worse)))
        return self._runs([baseline(h, trial) for h in hybrids], len(layers.names) / layers.total)

    def _handed_over(self, conditions: Sequence[Condition], trial: Trial) -> list[Runs]:
        choose = conditions[0].chooser(conditions, self.visits.signals)
        mixed = mix(self.sides, trial, 2 * len(conditions), choose, conditions[0].needs_actions)
        found = []
        for index, condition in enumerate(conditions):
            arms = slice(2 * index, 2 * index + 2)
            if isinstance(condition, Parts):
                found += [self._runs(mixed.readouts[arms], len(condition.chosen) / condition.total)]
                continue
            runs = self._runs(mixed.readouts[arms])
            alive = np.arange(trial.env.max_steps) < runs.steps[..., None]
            held = mixed.held[arms] & alive
            rings = [each[steps] for each, steps in zip(held, alive, strict=True)]
            found.append(runs._replace(handed=held.sum(axis=2).astype(float), held=rings))
        return found

    def run(self, candidates: Sequence[Candidate | Condition], seeds: Sequence[int]) -> list[Runs]:
        """Those of one type share a batch."""
        trial, found = self.trial.on(seeds), dict[object, Runs]()
        conditions = [each for each in candidates if isinstance(each, Condition)]
        for _, alike in groupby(sorted(conditions, key=lambda c: type(c).__name__), key=type):
            batch = list(alike)
            found |= zip(batch, self._handed_over(batch, trial), strict=True)
        if groups := [each for each in candidates if isinstance(each, Inputs)]:
            bank = self.visits.table[:, : self.visits.signals.step_column]
            readouts = resampled(self.sides, trial, groups, bank)
            found |= {g: self._runs(readouts[2 * i : 2 * i + 2]) for i, g in enumerate(groups)}
        found |= {c: self._swapped(c, trial) for c in candidates if isinstance(c, Layers)}
        return [found[candidate] for candidate in candidates]


@dataclass
class Ledger:
    """What the search has run so far. `alone` holds the two policies' own scores on `seeds`."""

    bench: Bench
    seeds: list[int]
    alone: Both
    runs: dict[Candidate, Runs] = field(default_factory=dict)

    def depth(self, candidate: Candidate) -> int:
        return self.runs[candidate].steps.shape[1] if candidate in self.runs else 0

    def cost(self, candidate: Candidate, depth: int) -> int:
        return 2 * max(0, min(depth, len(self.seeds)) - self.depth(candidate))

    def extend(self, candidates: Iterable[Candidate], depth: int) -> None:
        """Run each on those of the first `depth` seeds that it lacks."""
        lacking: dict[Candidate, Candidate | None] = {}
        for each in candidates:
            if self.cost(each, depth) and each not in lacking.values():
                lacking[each] = each.complement() if isinstance(each, Condition) else None
        by_start = [(d, list(g)) for d, g in groupby(sorted(lacking, key=self.depth), self.depth)]
        for start, batch in by_start:
            for each, runs in zip(
                batch, self.bench.run(batch, self.seeds[start:depth]), strict=True
            ):
                self.runs[each] = self.runs[each].then(runs) if start else runs.first(depth)
                if (complement := lacking[each]) is not None:
                    self.runs[complement] = self.runs[each].mirrored()

    def directions(self, candidate: Candidate, depth: int) -> tuple[float, float]:
        """Rescue and break; for `Inputs`, each policy's loss. All are in units of the gap."""
        scores = self.runs[candidate].scores[:, :depth]
        (first, second), (better, worse) = scores.mean(1), self.alone[:, : scores.shape[1]].mean(1)
        gap = max(better - worse, 1e-12)
        if isinstance(candidate, Inputs):
            return (better - first) / gap, (worse - second) / gap
        return (first - worse) / gap, (better - second) / gap
