"""Scoring a few nominees on seeds that the search never saw, against their controls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hookedmesa.analyses.diff.bench import Bench, Both, Runs, seed_effects
from hookedmesa.analyses.diff.candidates import Candidate, Inputs, Schedule
from hookedmesa.analyses.diff.gap import Baselines
from hookedmesa.analyses.diff.merit import CARRIES
from hookedmesa.stats.ratios import (
    ALPHA,
    Estimate,
    critical_t,
    mean_estimate,
    ratio_estimate,
    t_statistic,
)

# How the seeds grow at each further look. For four such looks, a third of the level at each
# (Pocock's correction) keeps about the whole level.
GROWTH, LOOK_CORRECTION = (2, 3, 4), 3
FEWEST_SEEDS, FIRST_SEEDS = 16, 32
# Both directions, and both of the control's.
RUNS = 4
# In units of the gap: less is rounding, or too little to tell anyone about.
SMALLEST_EFFECT = 1e-3
# Two policies' losses are alike within this factor.
ALIKE_WITHIN = 2


@dataclass
class Scored:
    """A nominee's episodes. The `control` of `Inputs` has every channel resampled."""

    candidate: Candidate
    alpha: float
    runs: Runs
    control: Runs
    alone: Both
    looks: int = 1

    @property
    def seeds(self) -> int:
        return len(self.gaps)

    @property
    def gaps(self) -> np.ndarray:
        return np.asarray(self.alone[0] - self.alone[1])

    def effects(self, runs: Runs) -> Both:
        return seed_effects(self.candidate, runs.scores, self.alone)

    def _claims(self) -> list[np.ndarray]:
        """The finding stands if the mean of each is above 0."""
        effects = self.effects(self.runs)
        if not isinstance(self.candidate, Inputs):
            return [*effects, (effects - self.effects(self.control)).mean(axis=0), self.gaps]
        difference = effects[0] - effects[1]
        return [difference * np.sign(difference.mean())]

    @property
    def evidence(self) -> float:
        """The weakest claim's t statistic, as a multiple of what confirms it."""
        return min(map(t_statistic, self._claims())) / critical_t(self.seeds, self.alpha)

    @property
    def promise(self) -> float:
        """The evidence at its most hopeful, one standard error up, for each root of a seed."""
        return (self.evidence + 1 / critical_t(self.seeds, self.alpha)) / math.sqrt(self.seeds)

    def _are_alike(self, scales: np.ndarray | float) -> bool:
        if not isinstance(self.candidate, Inputs):
            return False
        losses = self.effects(self.runs).mean(axis=1)
        smaller, larger = (losses / scales)[np.argsort(np.abs(losses))]
        return bool(ALIKE_WITHIN * smaller * np.sign(larger) > abs(larger))

    @property
    def alike(self) -> bool:
        """Whether both policies rely on the input, even if one loses somewhat more."""
        return self._are_alike(1.0)

    @property
    def had_more_to_lose(self) -> bool:
        """Whether the losses are alike as parts of each policy's loss without any input."""
        blind = np.abs(self.effects(self.control).mean(axis=1))
        return self._are_alike(np.maximum(blind, abs(self.gaps.mean()) / 10 + 1e-12))

    @property
    def confirmed(self) -> bool:
        smallest = min(claim.mean() for claim in self._claims())
        matters = smallest > SMALLEST_EFFECT * abs(self.gaps.mean())
        return bool(self.evidence > 1 and matters and not self.alike)

    @property
    def carries(self) -> float:
        """The part of the gap that it carries in its weaker direction."""
        if isinstance(self.candidate, Inputs) or self.gaps.mean() <= 0:
            return 0.0
        return float(self.effects(self.runs).mean(axis=1).min() / self.gaps.mean())

    def estimates(self) -> dict[str, Estimate]:
        effects, control = self.effects(self.runs), self.effects(self.control)
        if isinstance(self.candidate, Inputs):
            losses = {"better_loss": effects[0], "worse_loss": effects[1]}
            losses["difference"] = effects[0] - effects[1]
            return {name: mean_estimate(loss, self.alpha) for name, loss in losses.items()}
        parts = {"rescue": effects[0], "break": effects[1], "control": control.mean(axis=0)}
        parts |= {"control_rescue": control[0], "control_break": control[1]}
        parts["margin"] = (effects - control).mean(axis=0)
        found = {name: ratio_estimate(part, self.gaps, self.alpha) for name, part in parts.items()}
        # Each direction weighs the same, however long its episodes are.
        weights = 1 / self.runs.steps.mean(axis=1)
        share = ratio_estimate(weights @ self.runs.handed, weights @ self.runs.steps, self.alpha)
        return found | {"share": Estimate(*np.clip(share, 0, 1).tolist())}


class Jury:
    """
    Args:
        bench: Runs the episodes, as long as its budget lasts.
        baselines: Gives the seeds, and the two policies' own readouts.
        better: The better policy's place among those.
    """

    def __init__(self, bench: Bench, baselines: Baselines, better: int) -> None:
        self.bench, self.baselines, self.better = bench, baselines, better

    def _affordable(self, start: int) -> int:
        """How many seeds a nominee that has `start` can be brought to."""
        left, known = self.bench.budget.left, len(self.baselines.seeds)
        return min(start + left // RUNS, (left + RUNS * start + 2 * known) // (RUNS + 2))

    def _control(self, candidate: Candidate, runs: Runs) -> Inputs | Schedule:
        if isinstance(candidate, Inputs):
            return Inputs(tuple(range(self.bench.visits.signals.step_column)))
        return Schedule(*runs.held) if runs.held else Schedule.at_random(runs.shares().mean())

    def _run(self, spans: Mapping[Candidate, slice]) -> list[tuple[Runs, Runs, Both]]:
        """Each nominee and its control on a span of the seeds, and the policies up to its end."""
        self.baselines.extend(max((span.stop for span in spans.values()), default=0))
        alone = self.bench.scores(self.baselines.readouts)[[self.better, 1 - self.better]]
        jobs = [(each, self.baselines.seeds[span]) for each, span in spans.items()]
        runs = self.bench.run(jobs)
        controls = [(self._control(c, r), seeds) for (c, seeds), r in zip(jobs, runs, strict=True)]
        own = [alone[:, : span.stop] for span in spans.values()]
        return list(zip(runs, self.bench.run(controls), own, strict=True))

    def _look_again(self, scored: Scored) -> bool:
        """Add seeds, unless the budget has too few to give a fair chance of confirming it."""
        have, most = scored.seeds, self._affordable(scored.seeds)
        reach = min(most, have * math.prod(GROWTH[scored.looks - 1 :]))
        hope = scored.promise * math.sqrt(reach)
        if scored.confirmed or scored.alike or reach < 1.2 * have or hope < 1:
            return False
        [(runs, control, scored.alone)] = self._run(
            {scored.candidate: slice(have, min(most, GROWTH[scored.looks - 1] * have))}
        )
        scored.runs, scored.control = scored.runs.then(runs), scored.control.then(control)
        scored.looks += 1
        return True

    def _priority(self, scored: Scored, is_favourite: bool) -> tuple[bool, bool, float]:
        """More seeds go to the favourite if they are likely to confirm it, and then to the most
        promising. An input, which says less, waits unless one small look would settle it."""
        reachable = scored.evidence * math.sqrt(self._affordable(scored.seeds) / scored.seeds)
        nearly = scored.looks == 1 and scored.evidence > GROWTH[0] ** -0.5
        in_turn = nearly or not isinstance(scored.candidate, Inputs)
        return is_favourite and reachable > 1.1, in_turn, scored.promise

    def score(self, nominees: Sequence[Candidate]) -> list[Scored]:
        """Those that the budget reaches, in order. The first gets at least the trial's seeds,
        and half of the chance of a false finding that all share."""
        reach = self._affordable(0)
        # With a large budget the first look is large too, so that the last one can use it all.
        asked = min(max(len(self.bench.trial.seeds), FEWEST_SEEDS, reach // 16), reach)
        spare = max(0, int(0.7 * reach) - asked)
        nominees = nominees[: 1 + spare // FEWEST_SEEDS]
        rest = len(nominees) - 1
        others = min(max(min(asked, FIRST_SEEDS), reach // 32), spare // max(1, rest))
        parts = [0.5, *[0.5 / rest] * rest] if rest > 0 else [1.0]
        spans = {each: slice(0, others if place else asked) for place, each in enumerate(nominees)}
        scored = [
            Scored(nominee, part * ALPHA / LOOK_CORRECTION, *episodes)
            for nominee, part, episodes in zip(nominees, parts, self._run(spans), strict=False)
        ]
        open_cases = list(scored)
        while open_cases:
            case = max(open_cases, key=lambda each: self._priority(each, each is scored[0]))
            answered = any(s.confirmed and s.carries >= CARRIES for s in scored)
            minor = answered and (case.looks > 1 or case.evidence < 0.5)
            if minor or not self._look_again(case):
                open_cases = [other for other in open_cases if other is not case]
        return scored
