"""What a repair must show on fresh seeds, and which of those that show it is chosen."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from hookedmesa.analyses.repair.goal import FAILURES, Goal, Simulator
from hookedmesa.analyses.search import Confirmation, Nominee, Outcome
from hookedmesa.interventions.intervention import Agent
from hookedmesa.stats.ratios import Sample, mean_estimate, t_statistic

# Of the best rung's gain, what a simpler one must keep.
KEEPS = 0.8
# A gain must be this part of the readout's size to be worth an edit.
SMALLEST_GAIN = 0.01
# The t statistic from which more failures rule an edit out. It is low, to err towards safety.
MORE_FAILURES = 1.3
# Seeds that show no bad episode leave room for a rate of this many among them, at 95%. Each is
# taken to lose as much as this quantile of the losses under random edits.
UNSEEN_CRASHES, CRASH_QUANTILE = 3, 0.9
# Of the steps that are left, so that it is finished even if episodes run long.
FIRST_LOOK = 0.8


@dataclass(frozen=True, eq=False)
class Rung:
    """An edit that is put up for confirmation.

    Attributes:
        agent: The policy with it built in, if it can be.
        controls: Random edits of its size. They take the seeds in turn.
        hoped: Its gain in the search, in any units.
        steps: About the length of its episodes.
        rivals: Edits as simple that did as well in the search, and whether each fits as well.
        oversteps: Whether it takes the actions out of their bounds.
        unsaved: Why no file can hold it.
    """

    agent: Agent
    controls: Sequence[Agent]
    words: str
    edits: Sequence[Mapping[str, object]]
    numbers: int
    hoped: float
    steps: float
    rivals: Mapping[str, bool] = field(default_factory=dict)
    oversteps: bool = False
    unsaved: str = ""


@dataclass
class Tested(Nominee[Rung]):
    goal: Goal = field(kw_only=True)

    @property
    def gains(self) -> Sample:
        return self.goal.signed(self.outcome.scores - self.outcome.baseline, self.goal.aim)

    @property
    def beyond_control(self) -> Sample:
        return self.goal.signed(self.outcome.scores - self.control, self.goal.aim)

    def claims(self) -> list[Sample]:
        change = self.outcome.scores - self.outcome.baseline
        held = (self.goal.signed(change, h) + self.goal.allowance(h) for h in self.goal.holds)
        return [self.gains, self.beyond_control, *held]

    def margins(self) -> list[Sample]:
        size = abs(self.goal.row(self.outcome.baseline, self.goal.aim.name).mean())
        return [self.gains - SMALLEST_GAIN * size]

    @property
    def fails_more(self) -> bool:
        more = self.goal.row(self.outcome.scores - self.outcome.baseline, FAILURES)
        return t_statistic(more) > MORE_FAILURES

    @property
    def outweighs_crashes(self) -> bool:
        """A t test knows nothing of a bad episode that is too rare to have turned up."""
        crash = np.quantile(self.beyond_control - self.gains, CRASH_QUANTILE)
        return bool(self.gains.sum() > UNSEEN_CRASHES * crash)

    @property
    def confirmed(self) -> bool:
        return super().confirmed and not self.fails_more and self.outweighs_crashes

    @property
    def is_answer(self) -> bool:
        """A simpler rung may yet do as well."""
        return self.confirmed and self.candidate.numbers == 1


class _OutOfSteps(Exception):
    """A look that cannot be finished is left out."""


def confirm(
    agent: Agent, rungs: Sequence[Rung], simulator: Simulator, seeds: Sequence[int]
) -> list[Tested]:
    """Those of `rungs` that the budget reaches, in their own order."""
    goal, places = simulator.goal, {seed: place for place, seed in enumerate(seeds)}
    alone = goal.unedited[:, :0]

    def run(jobs: Mapping[Rung, Sequence[int]]) -> list[Outcome]:
        nonlocal alone
        arms: list[tuple[Agent, Sequence[int]]] = []
        for rung, own in jobs.items():
            turns = np.array_split(own, min(len(own), len(rung.controls)))
            arms.append((rung.agent, own))
            arms += zip(rung.controls, map(np.ndarray.tolist, turns), strict=False)
        more = seeds[alone.shape[1] : 1 + max(places[own[-1]] for own in jobs.values())]
        arms += [(agent, more)] if more else []
        played, found = simulator.run(arms), []
        if len(played) < len(arms):
            raise _OutOfSteps
        alone = np.hstack([alone, played.pop()]) if more else alone
        for rung, own in jobs.items():
            scores, baseline = played.pop(0), alone[:, [places[seed] for seed in own]]
            controls = [played.pop(0) for _ in rung.controls[: len(own)]]
            found.append(goal.revised(Outcome(scores, np.hstack(controls), baseline)))
        return found

    best, usual = max(rung.hoped for rung in rungs), goal.row(goal.unedited, "steps").mean()
    favourite = next(rung for rung in rungs if rung.hoped >= KEEPS * best)
    # A control may last as long as the edit, and the last episodes need room for the time limit.
    cost = int(2 * max(usual, *(rung.steps for rung in rungs))) + 1
    steps = int(simulator.budget - simulator.steps - simulator.longest)
    first = min(len(simulator.trial.seeds), int(FIRST_LOOK * steps / (cost + usual)))
    order, tested = [favourite, *(r for r in rungs if r is not favourite)], list[Tested]()

    def nominee(rung: Rung, alpha: float, own: list[int], outcome: Outcome) -> Tested:
        tested.append(Tested(rung, alpha, own, outcome, goal=goal))
        return tested[-1]

    with suppress(_OutOfSteps):
        Confirmation(run, seeds, steps, first, cost, int(usual) + 1).test(order, nominee)
    return sorted(tested, key=lambda each: rungs.index(each.candidate))


def simplest_enough(tested: Sequence[Tested]) -> Tested | None:
    """The first that is confirmed, keeps most of each later one's gain, and does not clearly fail
    more often than that. They are compared on the seeds of both."""
    confirmed = [each for each in tested if each.confirmed]

    def keeps(own: Tested, other: Tested) -> bool:
        count = min(len(own.seeds), len(other.seeds))
        mine, theirs = (e.goal.row(e.outcome.scores, FAILURES)[:count] for e in (own, other))
        is_less_safe = mean_estimate(mine - theirs).low > 0
        return own.gains[:count].mean() >= KEEPS * other.gains[:count].mean() and not is_less_safe

    enough = (a for n, a in enumerate(confirmed) if all(keeps(a, b) for b in confirmed[n + 1 :]))
    return next(enough, None)
