"""Running candidates in both directions, and paying for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hookedmesa.analyses.diff.budget import Budget
from hookedmesa.analyses.diff.candidates import Condition, Inputs, Layers, Parts
from hookedmesa.analyses.diff.mixer import Mixed, Sides, mix
from hookedmesa.analyses.diff.visits import Visits
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.known_actions import KnownActions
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

    def then(self, later: "Runs") -> "Runs":
        scores, steps, handed = map(np.hstack, zip(self[:3], later[:3], strict=True))
        return Runs(scores, steps, handed)

    def mirrored(self) -> "Runs":
        """A condition's rescue is the same hybrid as its complement's break."""
        return Runs(self.scores[::-1], self.steps[::-1], (self.steps - self.handed)[::-1])

    def shares(self, weights: Float[np.ndarray, " seed"] | float = 1.0) -> Float[np.ndarray, "2"]:
        """The part of the steps that is handed over, in each direction."""
        return np.asarray((weights * self.handed).sum(axis=1) / (weights * self.steps).sum(axis=1))


def seed_effects(candidate: object, scores: Both, alone: Both) -> Both:
    """Each seed's rescue and break, not yet divided by the gap. For `Inputs`, its two losses."""
    if isinstance(candidate, Inputs):
        return np.asarray(alone - scores)
    return np.array([scores[0] - alone[1], alone[0] - scores[1]])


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
    known: Sequence[KnownActions] = field(default_factory=lambda: (KnownActions(), KnownActions()))

    def scores(self, readouts: Iterable[Readouts]) -> Float[np.ndarray, "arm seed"]:
        return np.array([self.sign * each[self.trial.judged_on] for each in readouts])

    def _runs(self, readouts: Readouts, share: float = 0.0) -> Runs:
        steps = readouts["steps"].reshape(2, -1)
        self.budget.spend(steps.size, steps.sum())
        return Runs(self.scores([readouts]).reshape(2, -1), steps, share * steps)

    def _swapped(self, layers: Layers, seeds: Sequence[int]) -> Runs:
        better, worse = self.sides
        hybrids = (with_weights(a, b, layers.names) for a, b in ((worse, better), (better, worse)))
        readouts = join_readouts([baseline(hybrid, self.trial.on(seeds)) for hybrid in hybrids])
        return self._runs(readouts, len(layers.names) / layers.total)

    def _handed_over(self, condition: Condition, mixed: Mixed) -> Runs:
        if isinstance(condition, Parts):
            return self._runs(mixed.readouts, len(condition.chosen) / condition.total)
        runs = self._runs(mixed.readouts)
        alive = np.arange(mixed.held.shape[1]) < runs.steps[..., None]
        held = mixed.held.reshape(alive.shape) & alive
        rings = [each[steps] for each, steps in zip(held, alive, strict=True)]
        return runs._replace(handed=held.sum(axis=2).astype(float), held=rings)

    def run(self, jobs: Sequence[tuple[Condition | Layers, Sequence[int]]]) -> list[Runs]:
        """Each candidate on its own seeds. All but swapped weights share one batch."""
        signals = self.visits.signals
        batch = [(each, seeds) for each, seeds in jobs if isinstance(each, Condition)]
        bank = self.visits.table[:, : signals.step_column]
        mixed = iter(mix(self.sides, self.trial, batch, signals, bank, self.known) if batch else ())
        return [
            self._swapped(each, seeds)
            if isinstance(each, Layers)
            else self._handed_over(each, next(mixed))
            for each, seeds in jobs
        ]
