"""What a repair aims at, what it must leave no worse, and running episodes to score that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.search import Outcome, Scores
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.trial import DIRECTIONS, Trial
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.interventions.intervention import Agent

FAILURES = "failures"
# What is held may get worse by this part of its size, and by as much of its spread again as noise.
HELD_WITHIN, HELD_NOISE = 0.02, 0.1
# In the search alone, in deviations of the aim: what a failure costs beyond its own loss, and what
# the main readout counts for where the aim is to fail less, since all may fail at first.
FAILURE_COSTS, READOUT_COUNTS, HOLD_COSTS = 0.5, 0.15, 2.0
# A late fall loses little beside a large gain, so a failure also costs this part of that.
FAILURE_PART = 0.5
# Where the time limit is further off, episodes are taken to last on average at most this many times
# the policy's own longest, and this part of the budget.
LONGEST_TIMES, LONGEST_PART = 50, 0.05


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
    """Scores have a row for each of `names`, with the readouts as they are.

    `main` shows how well an agent does, `signs` are those of the readouts that have one, and
    `unedited` are the scores of the policy as it is, on the search's seeds.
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
        trial, env, criterion = history.trial, history.trial.env, history.criterion
        if criterion is None and FAILURES in [each.name for each in (aim, *holds)]:
            raise InputError(
                f"No way of ending on {env.name} scores clearly worse than another. Say what a "
                f"failure is with {option('failure', 'TEST')}."
            )
        names = [*dict.fromkeys([FAILURES, "steps", *env.judged])]
        known = {name: sign for name in env.judged if (sign := trial.direction(name))}
        shown = trial.judged_on if trial.judged_on in known else env.judging.main_readout
        main, signs = Measure(shown, known.get(shown, 1)), known | dict([*holds, aim])
        unedited = _scores(history.endings, criterion, names)
        return cls(aim, holds, main, criterion, names, signs, unedited)

    def row(self, scores: Scores, name: str) -> Float[np.ndarray, " seed"]:
        return np.asarray(scores[self.names.index(name)])

    def signed(self, scores: Scores, measure: Measure) -> Float[np.ndarray, " seed"]:
        """So that more is better."""
        return np.asarray(measure.sign * self.row(scores, measure.name))

    def revised(self, outcome: Outcome) -> Outcome:
        """An edit may show where the task itself ends episodes, and reaching that is no failure."""
        steps = self.row(outcome.scores, "steps")
        if self.criterion and (horizon := self.criterion.horizon_in(steps)):
            for scores in outcome:
                self.row(scores, FAILURES)[self.row(scores, "steps") == horizon] = 0
        return outcome

    def allowance(self, held: Measure) -> float:
        """By how much it may get worse."""
        own = self.row(self.unedited, held.name)
        return float(HELD_WITHIN * abs(own.mean()) + HELD_NOISE * own.std()) or HELD_WITHIN

    def _gain(self, scores: Scores, measure: Measure) -> float:
        own, unedited = (self.signed(each, measure).mean() for each in (scores, self.unedited))
        return float(own - unedited)

    def spread(self, measure: Measure) -> float:
        own = self.row(self.unedited, measure.name)
        least = max(0.05 * abs(own.mean()), 1e-9)
        return 0.5 if measure.name == FAILURES else float(max(own.std(), least))

    def merit(self, scores: Scores) -> float:
        """Of some episodes, in deviations of the aim. It is about 0 for the policy as it is."""
        merit = self._gain(scores, self.aim) / self.spread(self.aim)
        if self.aim.name == FAILURES:
            main = self._gain(scores, self.main) / self.spread(self.main)
            merit += READOUT_COUNTS * np.arcsinh(main)
        else:
            merit -= FAILURE_PART * max(merit, 0) * self.row(scores, FAILURES).mean()
            merit += FAILURE_COSTS * self._gain(scores, Measure(FAILURES, -1))
        for held in self.holds:
            shortfall = max(0.0, -self._gain(scores, held) / self.allowance(held) - 0.5)
            merit = merit / (1 + shortfall) if merit > 0 else merit
            merit -= HOLD_COSTS * shortfall * self.allowance(held) / self.spread(held)
        return float(merit)


def _scores(endings: Endings, criterion: Criterion | None, names: Sequence[str]) -> Scores:
    failed = np.zeros(len(endings)) if criterion is None else criterion.failed(endings)
    return np.array([failed if n == FAILURES else endings.readouts[n] for n in names], float)


@dataclass
class Simulator:
    """It starts only episodes that could all run to the time limit within the `budget`."""

    trial: Trial
    goal: Goal
    advance: Callable[[float], None]
    budget: int
    steps: int = 0

    def count(self, steps: int) -> None:
        self.steps += steps
        self.advance(steps)

    def spend(self, scores: Scores) -> None:
        self.count(int(np.nansum(self.goal.row(scores, "steps"))))

    @property
    def longest(self) -> float:
        own = LONGEST_TIMES * self.goal.row(self.goal.unedited, "steps").max()
        return float(min(self.trial.env.max_steps, own, LONGEST_PART * self.budget))

    def room(self, part: float) -> int:
        """How many episodes are sure to fit in that part of the budget."""
        return max(0, int((part * self.budget - self.steps) / self.longest))

    def run(self, jobs: Sequence[tuple[Agent, Sequence[int]]], part: float = 1.0) -> list[Scores]:
        """For as many of the `jobs`, in order, as there is room for."""
        waiting = [(job, seed) for job, (_, seeds) in enumerate(jobs) for seed in seeds]
        found: dict[int, list[Scores]] = {}
        while waiting and (room := self.room(part)):
            wave = {n: [s for _, s in own] for n, own in groupby(waiting[:room], lambda e: e[0])}
            arms, waiting = [Arm(jobs[n][0], seeds=own) for n, own in wave.items()], waiting[room:]
            # An edit that breaks the simulator is set aside, and is no news.
            played = play(arms, replace(self.trial, notes=[]), "Trying edits", tolerant=True)
            for job, endings in zip(wave, played, strict=True):
                scores = _scores(endings, self.goal.criterion, self.goal.names)
                found.setdefault(job, []).append(scores)
                self.spend(scores)
        return [np.hstack(found[job]) for job in range(waiting[0][0] if waiting else len(jobs))]
