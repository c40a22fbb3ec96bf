"""What a repair aims at, what it must leave no worse, and how episodes are scored for that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.search import Scores
from hookedmesa.episodes.endings import Endings
from hookedmesa.episodes.trial import DIRECTIONS, Trial
from hookedmesa.errors import InputError, option, unknown_name

FAILURES = "failures"
# What is held may get worse by this part of its size, and by as much of its spread again as noise.
HELD_WITHIN, HELD_NOISE = 0.02, 0.1
# In the search alone, in deviations of the aim: what a failure costs beyond its own loss, and what
# the main readout counts for where the aim is to fail less, since all may fail at first.
FAILURE_COSTS, READOUT_COUNTS, HOLD_COSTS = 0.5, 0.15, 2.0


class Measure(NamedTuple):
    """A readout, or `FAILURES`. `sign` is 1 if more is better, and -1 if less is."""

    name: str
    sign: int

    @classmethod
    def of(cls, text: str, trial: Trial, keyword: str) -> Self:
        name, _, way = (part.strip() for part in text.partition(":"))
        known = [FAILURES, *trial.env.judged]
        if name not in known:
            raise unknown_name(f"value of {option(keyword).rstrip('=')}", name, known)
        if way and way not in DIRECTIONS:
            raise unknown_name("direction", way, DIRECTIONS)
        sign = DIRECTIONS.get(way) or (-1 if name == FAILURES else trial.direction(name))
        if sign is None:
            raise InputError(
                f"Which way {name} is better is not known. Pass {option(keyword, f'{name}:higher')}"
                f" or {option(keyword, f'{name}:lower')}."
            )
        return cls(name, sign)

    @property
    def label(self) -> str:
        return "failure rate" if self.name == FAILURES else self.name


@dataclass(frozen=True)
class Goal:
    """Its `scores` have a row for each of `names`, with the readouts as they are.

    Attributes:
        main: The readout that shows how well an agent does.
        signs: Those of all the readouts for which they are known.
        unedited: The scores of the policy as it is, on the search's seeds.
    """

    aim: Measure
    holds: Sequence[Measure]
    main: Measure
    criterion: Criterion | None
    names: Sequence[str]
    signs: Mapping[str, int]
    unedited: Scores

    @classmethod
    def of(cls, aim: Measure, holds: Sequence[Measure], history: History) -> Self:
        env, criterion = history.trial.env, history.criterion
        if criterion is None and FAILURES in [each.name for each in (aim, *holds)]:
            raise InputError(
                f"No way of ending on {env.name} scores clearly worse than another. Say what a "
                f"failure is with {option('failure', 'TEST')}."
            )
        names = [*dict.fromkeys([FAILURES, "steps", *env.judged])]
        main = Measure(env.judging.main_readout, env.directions.get(env.judging.main_readout, 1))
        signs = {**env.directions, **dict([*holds, aim])}
        return cls(
            aim, holds, main, criterion, names, signs, _scores(history.endings, criterion, names)
        )

    def scores(self, endings: Endings) -> Scores:
        return _scores(endings, self.criterion, self.names)

    def row(self, scores: Scores, name: str) -> Float[np.ndarray, " seed"]:
        return np.asarray(scores[self.names.index(name)])

    def signed(self, scores: Scores, measure: Measure) -> Float[np.ndarray, " seed"]:
        """So that more is better."""
        return np.asarray(measure.sign * self.row(scores, measure.name))

    def allowance(self, held: Measure) -> float:
        """By how much it may get worse."""
        own = self.row(self.unedited, held.name)
        return float(HELD_WITHIN * abs(own.mean()) + HELD_NOISE * own.std()) or HELD_WITHIN

    def _gain(self, scores: Scores, measure: Measure) -> float:
        return float(
            self.signed(scores, measure).mean() - self.signed(self.unedited, measure).mean()
        )

    def spread(self, measure: Measure) -> float:
        own = self.row(self.unedited, measure.name)
        return (
            0.5 if measure.name == FAILURES else float(max(own.std(), 0.05 * abs(own.mean()), 1e-9))
        )

    def merit(self, scores: Scores) -> float:
        """Of some episodes, in deviations of the aim. It is about 0 for the policy as it is."""
        merit = self._gain(scores, self.aim) / self.spread(self.aim)
        if self.aim.name == FAILURES:
            merit += READOUT_COUNTS * np.arcsinh(
                self._gain(scores, self.main) / self.spread(self.main)
            )
        else:
            merit += FAILURE_COSTS * self._gain(scores, Measure(FAILURES, -1))
        for held in self.holds:
            shortfall = max(0.0, -self._gain(scores, held) / self.allowance(held) - 0.5)
            merit = merit / (1 + shortfall) if merit > 0 else merit
            merit -= HOLD_COSTS * shortfall * self.allowance(held) / self.spread(held)
        return float(merit)


def _scores(endings: Endings, criterion: Criterion | None, names: Sequence[str]) -> Scores:
    failed = np.zeros(len(endings)) if criterion is None else criterion.failed(endings)
    return np.array(
        [failed if name == FAILURES else endings.readouts[name] for name in names], float
    )
