"""Two policies run by themselves: which is better, by how much, and the states that they visit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from hookedmesa.analyses.diff.bench import Bench
from hookedmesa.analyses.diff.budget import Budget, default_budget, search_seeds
from hookedmesa.analyses.diff.gap import Baselines
from hookedmesa.analyses.diff.signals import Signals, UserSignal
from hookedmesa.analyses.diff.visits import Survey, Visits
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.pairs import Pair
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial
from hookedmesa.progress import track
from hookedmesa.stats.ratios import Estimate, Sample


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


@dataclass(frozen=True)
class Comparison:
    """
    Attributes:
        baselines: Those on the scoring seeds, in the pair's order.
        surveys: Those on the `searched` seeds, in the pair's order.
        better: The better policy's place in the pair.
        gap: How far it is ahead, and whether that `is_real`.
    """

    bench: Bench
    words: Wording
    baselines: Baselines
    searched: list[int]
    surveys: list[Survey]
    better: int
    gap: Estimate
    is_real: bool

    def readouts(self, name: str) -> tuple[Sample, Sample]:
        """The better and the worse policy's, on every seed so far."""
        both = self.baselines.pooled([survey.totals for survey in self.surveys], name)
        return both[self.better], both[1 - self.better]


@contextmanager
def comparing(
    pair: Pair, trial: Trial, plan: DiffPlan, known: Sequence[Readouts] | None = None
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
        readout = trial.readout or env.default_readout(gaps)
        gap, is_real = baselines.settle_gap(totals, readout)
        sign = float(trial.direction(readout) or 1)
        better = int(sign * gap.value < 0)
        gap = gap if gap.value >= 0 else Estimate(-gap.value, -gap.high, -gap.low)

        ahead, behind = surveys[better], surveys[1 - better]
        sides = pair.sides[better], pair.sides[1 - better]
        signals = Signals.of(ahead.steps + behind.steps, env.channel_names, plan.signals, sides[0])
        visits = Visits.of(ahead, behind, signals)
        bench = Bench(sides, replace(trial, readout=readout), sign, visits, budget)
        words = Wording(pair.names[better], pair.names[1 - better], readout, signals, env.max_steps)
        yield Comparison(bench, words, baselines, searched, surveys, better, gap, is_real)
