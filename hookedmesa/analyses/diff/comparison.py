"""Two policies run by themselves: which is ahead, by how much, and what explaining it may cost."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from hookedmesa.analyses.diff.course import Played
from hookedmesa.analyses.diff.hybrids import Both, Budget, Hybrids
from hookedmesa.analyses.diff.visits import Survey, Visits
from hookedmesa.analyses.failures.criteria import Criterion
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.signals import Signals, UserSignal
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.trial import DEFAULT_SEEDS, FIRST_FIT_SEED, Trial, seeds_from
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.intervention import Agent, weights_in
from hookedmesa.progress import track
from hookedmesa.stats.ratios import ALPHA, Sample, differs, mean_estimate, t_statistic

SEARCH_SEEDS = 64
FEWEST_BY_DEFAULT, MOST_BY_DEFAULT, MOST_EPISODES = 1200, 3200, 1_000_000
# The default is this many steps of a small network. A step counts once more for each
# PARAMETERS_PER_STEP of the network.
DEFAULT_STEPS, PARAMETERS_PER_STEP = 1_400_000, 800_000
# A gap with a t statistic under NOISY_BELOW gets more episodes, if they are short.
NOISY_BELOW, NOISY_STEPS, MOST_IF_NOISY = 5, 800_000, 10_000
# Both policies, both directions and both controls.
RUNS_OF_A_SEED = 6
FEWEST_FOR_SEARCH = 300
# Seeds are added up to three times, and each look at them is a chance to be misled.
GAP_ALPHA = ALPHA / 3
GAP_PORTION = 0.45


@dataclass(frozen=True)
class DiffPlan:
    """The arguments of `diff`, and what other commands know.

    Attributes:
        only_weights: Whether to search no other kind of finding.
        one_run: Whether the two are known to be of one lineage, however unlike their weights.
        criterion: What counts as a failure, if that is settled already.
        prepaid: Whether the two policies' episodes on the trial's seeds are outside the budget.
    """

    budget: int | None = None
    signals: Mapping[str, UserSignal] = field(default_factory=dict)
    only_weights: bool = False
    one_run: bool = False
    criterion: Criterion | None = None
    prepaid: bool = False


def check_budget(asked: int | None, seeds: int) -> None:
    fewest = RUNS_OF_A_SEED * seeds + FEWEST_FOR_SEARCH
    if asked is not None and not fewest <= asked <= MOST_EPISODES:
        raise InputError(
            f"With {seeds:,} seeds, {option('budget')} must be between {fewest:,} and "
            f"{MOST_EPISODES:,} episodes, not {asked:,}."
        )


def default_budget(sides: Sequence[Agent], mean_steps: float, gaps: Sample, seeds: int) -> int:
    """It depends on no clock, so the same command gives the same answer on any machine."""
    parameters = sum(weights_in([side]) for side in sides) / 2
    cost = mean_steps * (1 + parameters / PARAMETERS_PER_STEP)
    episodes = min(max(DEFAULT_STEPS / cost, FEWEST_BY_DEFAULT), MOST_BY_DEFAULT)
    if abs(t_statistic(gaps)) < NOISY_BELOW:
        episodes = max(episodes, min(NOISY_STEPS / cost, MOST_IF_NOISY))
    return int(round(episodes, -2)) + RUNS_OF_A_SEED * max(0, seeds - DEFAULT_SEEDS)


class Comparison:
    """Where no way is known to be better, the policy with more of the readout counts as better.

    Attributes:
        searched: The seeds of the surveys, and of the search.
        fresh: Other seeds, starting with the trial's, in the order in which they are used.
        seeds: Those of them that both policies have been run on.
        better: The better policy's place in the pair. What follows has that policy first.
        readouts: The judged readout on every seed that settled the gap, the search's included.
        steps: The lengths of those episodes.
        played: Each policy's runs of them, in that order.
    """

    def __init__(
        self,
        pair: Pair[Agent],
        trial: Trial,
        plan: DiffPlan,
        surveys: Sequence[Survey],
        budget: Budget,
    ) -> None:
        self._sides, self._trial, self._surveys, self.budget = pair.sides, trial, surveys, budget
        self.searched, self.seeds = _search_seeds(trial, plan), trial.seeds
        further = seeds_from(max(trial.seeds) + 1, {*self.searched, *trial.seeds})
        self.fresh = [*trial.seeds, *islice(further, budget.total // 2)]
        self._runs: tuple[list[Played], list[Played]] = [], []
        self._own = self._run(self.seeds, plan.prepaid)
        gaps = {name: float(np.subtract(*self._pooled(name)).mean()) for name in trial.env.judged}
        readout = trial.readout or trial.env.judging.readout_for(gaps)
        self._settle_gap(readout)

        sign = float(trial.direction(readout) or 1)
        self.better = int(sign * np.subtract(*self._pooled(readout)).mean() < 0)
        first, second = self._order = [self.better, 1 - self.better]
        self.names = pair.names[first], pair.names[second]
        self.readouts, self.steps = (self._pooled(name)[self._order] for name in (readout, "steps"))
        self.played = [[*self._runs[side], surveys[side].played] for side in self._order]
        self.gaps: Sample = sign * (self.readouts[0] - self.readouts[1])
        self.gap = mean_estimate(self.gaps, GAP_ALPHA)
        self.is_real = differs(self.readouts[0], self.readouts[1], GAP_ALPHA)

        sides = pair.sides[first], pair.sides[second]
        signals = Signals(surveys[first].steps + surveys[second].steps, trial, plan.signals, sides)
        visits = Visits(surveys[first], surveys[second], signals)
        self.hybrids = Hybrids(sides, replace(trial, readout=readout), sign, visits, budget)

    def _run(self, seeds: list[int], prepaid: bool = False) -> list[Readouts]:
        for side, runs in zip(self._sides, self._runs, strict=True):
            runs.append(Played.of(side, self._trial.on(seeds)))
        found = [runs[-1].endings.readouts for runs in self._runs]
        if not prepaid:
            self.budget.spend(np.array([each["steps"] for each in found]))
        return found

    def _extend(self, count: int) -> None:
        if added := self.fresh[len(self.seeds) : count]:
            self._own = [join_readouts(b) for b in zip(self._own, self._run(added), strict=True)]
            self.seeds = self.fresh[:count]

    def _pooled(self, readout: str) -> Both:
        both = zip(self._own, self._surveys, strict=True)
        return np.array([np.append(own[readout], s.totals[readout]) for own, s in both], float)

    def _settle_gap(self, readout: str) -> None:
        """Add seeds while these and the search's leave in doubt whether there is a gap."""
        while True:
            first, second = self._pooled(readout)
            count, gap = len(first), mean_estimate(first - second, GAP_ALPHA)
            negligible = max(-gap.low, gap.high) <= np.sqrt((first.var() + second.var()) / 2) / 10
            unlikely = abs(t_statistic(first - second)) < 1 and count >= 256
            settled = differs(first, second, GAP_ALPHA) or np.allclose(first, second, 1e-5, 0)
            room = int(GAP_PORTION * self.budget.total - self.budget.spent) // 2
            if settled or negligible or unlikely or room < count // 4:
                return
            self._extend(len(self.seeds) + min(count, room))

    def alone(self, seeds: Sequence[int]) -> Both:
        """Each policy's scores on a stretch of the fresh seeds."""
        end = self.fresh.index(seeds[-1]) + 1
        self._extend(end)
        return self.hybrids.scores(self._own)[self._order, end - len(seeds) : end]


def _search_seeds(trial: Trial, plan: DiffPlan) -> list[int]:
    wanted = min(max(plan.budget // 40, 16), 4 * SEARCH_SEEDS) if plan.budget else SEARCH_SEEDS
    return list(islice(seeds_from(FIRST_FIT_SEED, set(trial.seeds)), wanted))


@contextmanager
def comparing(pair: Pair[Agent], trial: Trial, plan: DiffPlan) -> Iterator[Comparison]:
    """Within the block, a progress bar follows the budget."""
    surveys = [Survey(pair.sides, side, trial.on(_search_seeds(trial, plan))) for side in (0, 1)]
    steps = np.array([each.totals["steps"] for each in surveys])
    apart = surveys[0].totals[trial.judged_on] - surveys[1].totals[trial.judged_on]
    total = plan.budget or default_budget(pair.sides, float(steps.mean()), apart, len(trial.seeds))
    with track(f"Explaining the gap, in up to {total:,} episodes", total) as advance:
        budget = Budget(total, advance)
        budget.spend(steps)
        yield Comparison(pair, trial, plan, surveys, budget)
