"""Two policies run by themselves: which is ahead, by how much, and the states that they visit."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from hookedmesa.analyses.diff.budget import Budget, default_budget, search_seeds, seeds_from
from hookedmesa.analyses.diff.hybrids import Both, Hybrids
from hookedmesa.analyses.diff.signals import Signals, UserSignal
from hookedmesa.analyses.diff.visits import Sides, Survey, Visits
from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Agent
from hookedmesa.progress import track
from hookedmesa.stats.ratios import ALPHA, Estimate, differs, mean_estimate, t_statistic

# Seeds are added up to three times, and each look at them is a chance to be misled.
GAP_ALPHA = ALPHA / 3
GAP_PORTION = 0.45


@dataclass(frozen=True)
class DiffPlan:
    """The arguments of `diff`, and what other commands know.

    Attributes:
        only_weights: Whether to search no other kind of finding.
        one_run: Whether the two are known to be of one lineage, however unlike their weights.
    """

    budget: int | None = None
    signals: Mapping[str, UserSignal] = field(default_factory=dict)
    only_weights: bool = False
    one_run: bool = False


class Baselines:
    """The two policies' own `readouts` on `seeds`, the first few of those that are `fresh`.

    Args:
        sides: The two policies.
        trial: Its seeds come first.
        budget: Pays for the episodes.
        searched: Seeds that must never be among them.
        known: The two policies' readouts on the trial's seeds, if they have been run.
    """

    def __init__(
        self,
        sides: Sides,
        trial: Trial,
        budget: Budget,
        searched: Collection[int],
        known: Sequence[Readouts] | None = None,
    ) -> None:
        self._sides, self._trial, self._budget = sides, trial, budget
        further = seeds_from(max(trial.seeds) + 1, {*searched, *trial.seeds})
        self.seeds, self.fresh = trial.seeds, [*trial.seeds, *islice(further, budget.total // 2)]
        self.readouts = list(known or self._run(self.seeds))

    def _run(self, seeds: list[int]) -> list[Readouts]:
        found = [baseline(side, self._trial.on(seeds)) for side in self._sides]
        self._budget.spend(2 * len(seeds), sum(each["steps"].sum() for each in found))
        return found

    def extend(self, count: int) -> None:
        if added := self.fresh[len(self.seeds) : count]:
            both = zip(self.readouts, self._run(added), strict=True)
            self.seeds, self.readouts = self.fresh[:count], [join_readouts([*b]) for b in both]

    def pooled(self, others: Sequence[Readouts], readout: str) -> Both:
        both = zip(self.readouts, others, strict=True)
        return np.array([np.append(a[readout], b[readout]) for a, b in both], dtype=float)

    def settle_gap(self, searched: Sequence[Readouts], readout: str) -> None:
        """Add seeds while these and the search's leave in doubt whether there is a gap."""
        while True:
            first, second = self.pooled(searched, readout)
            count, gap = len(first), mean_estimate(first - second, GAP_ALPHA)
            negligible = max(-gap.low, gap.high) <= np.sqrt((first.var() + second.var()) / 2) / 10
            unlikely = abs(t_statistic(first - second)) < 1 and count >= 256
            settled = differs(first, second, GAP_ALPHA) or np.allclose(first, second, 1e-5, 0)
            room = int(GAP_PORTION * self._budget.total - self._budget.spent) // 2
            if settled or negligible or unlikely or room < count // 4:
                return
            self.extend(len(self.seeds) + min(count, room))


@dataclass(frozen=True)
class Comparison:
    """Where no way is known to be better, the policy with more of the readout counts as better.

    Attributes:
        baselines: Those on the scoring seeds, in the pair's order.
        better: The better policy's place in the pair. What follows has that policy first.
        surveys: Those on the `searched` seeds.
        readouts: The judged readout on every seed that settled the gap, the search's included.
        steps: The lengths of those episodes.
    """

    hybrids: Hybrids
    baselines: Baselines
    searched: list[int]
    better: int
    names: tuple[str, str]
    surveys: tuple[Survey, Survey]
    readouts: Both
    steps: Both

    @property
    def gaps(self) -> np.ndarray:
        return np.asarray(self.hybrids.sign * (self.readouts[0] - self.readouts[1]))

    @property
    def gap(self) -> Estimate:
        return mean_estimate(self.gaps, GAP_ALPHA)

    @property
    def is_real(self) -> bool:
        return differs(self.readouts[0], self.readouts[1], GAP_ALPHA)

    def alone(self, seeds: Sequence[int]) -> Both:
        """Each policy's scores on a stretch of the fresh seeds."""
        end = self.baselines.fresh.index(seeds[-1]) + 1
        self.baselines.extend(end)
        scores = self.hybrids.scores(self.baselines.readouts)
        return scores[[self.better, 1 - self.better], end - len(seeds) : end]


@contextmanager
def comparing(
    pair: Pair[Agent], trial: Trial, plan: DiffPlan, known: Sequence[Readouts] | None = None
) -> Iterator[Comparison]:
    """Within the block, a progress bar follows the budget."""
    env, searched = trial.env, search_seeds(trial.seeds, plan.budget)
    surveys = [Survey(pair.sides, side, trial.on(searched)) for side in (0, 1)]
    totals = [survey.totals for survey in surveys]
    steps = np.array([each["steps"] for each in totals])
    apart = totals[0][trial.judged_on] - totals[1][trial.judged_on]
    total = plan.budget or default_budget(pair.sides, float(steps.mean()), apart, len(trial.seeds))
    with track(f"Explaining the gap, in up to {total:,} episodes", total) as advance:
        budget = Budget(total, advance)
        budget.spend(steps.size, steps.sum())
        baselines = Baselines(pair.sides, trial, budget, searched, known)
        gaps = {n: float(np.subtract(*baselines.pooled(totals, n)).mean()) for n in env.judged}
        readout = trial.readout or env.judging.readout_for(gaps)
        baselines.settle_gap(totals, readout)
        readouts, steps = (baselines.pooled(totals, name) for name in (readout, "steps"))
        sign = float(trial.direction(readout) or 1)
        better = int(sign * (readouts[0] - readouts[1]).mean() < 0)

        ahead, behind = surveys[better], surveys[1 - better]
        sides, order = (pair.sides[better], pair.sides[1 - better]), [better, 1 - better]
        signals = Signals.of(ahead.steps + behind.steps, env.channel_names, plan.signals, sides)
        visits = Visits.of(ahead, behind, signals)
        hybrids = Hybrids(sides, replace(trial, readout=readout), sign, visits, budget)
        names = pair.names[better], pair.names[1 - better]
        yield Comparison(
            hybrids,
            baselines,
            searched,
            better,
            names,
            (ahead, behind),
            readouts[order],
            steps[order],
        )
