"""Scoring a few nominees on seeds that the search never saw, against their controls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hookedmesa.analyses.diff.bench import Bench, Both, Runs
from hookedmesa.analyses.diff.candidates import Candidate, Inputs, Schedule
from hookedmesa.analyses.diff.gap import Baselines
from hookedmesa.stats.ratios import (
    ALPHA,
    Estimate,
    critical_t,
    mean_estimate,
    ratio_estimate,
    t_statistic,
)

# Seeds are at most doubled at each look. Pocock's correction for four such looks is just under 3.
MOST_LOOKS, LOOK_CORRECTION = 4, 3
FEWEST_SEEDS, FIRST_SEEDS = 16, 32
# Both directions, and both of the control's.
RUNS = 4
# In units of the gap: less is rounding, or too little to tell anyone about.
SMALLEST_EFFECT = 1e-3
# By how much two policies' losses must differ, each as a part of its loss without any input.
SMALLEST_CONTRAST = 0.25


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
        """Each seed's rescue and break, before they are divided by the gap; or its two losses."""
        if isinstance(self.candidate, Inputs):
            return np.asarray(self.alone - runs.scores)
        return np.array([runs.scores[0] - self.alone[1], self.alone[0] - runs.scores[1]])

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
    def both_wrecked(self) -> bool:
        """Whether resampling costs each policy a like part of what it has to lose."""
        if not isinstance(self.candidate, Inputs):
            return False
        losses, blind = (self.effects(runs).mean(axis=1) for runs in (self.runs, self.control))
        parts = losses / np.maximum(np.abs(blind), abs(self.gaps.mean()) / 10 + 1e-12)
        return bool((parts[0] - parts[1]) * np.sign(losses[0] - losses[1]) < SMALLEST_CONTRAST)

    @property
    def confirmed(self) -> bool:
        smallest = min(claim.mean() for claim in self._claims())
        matters = smallest > SMALLEST_EFFECT * abs(self.gaps.mean())
        return bool(self.evidence > 1 and matters and not self.both_wrecked)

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

    def _affordable(self, start: int, wanted: int) -> int:
        """How many seeds a nominee that has `start` can be brought to."""
        left, known = self.bench.budget.left, len(self.baselines.seeds)
        with_baselines = (left + RUNS * start + 2 * known) // (RUNS + 2)
        return min(wanted, start + left // RUNS, with_baselines)

    def _run(self, candidate: Candidate, start: int, end: int) -> tuple[Runs, Runs, Both]:
        self.baselines.extend(end)
        seeds, bench = self.baselines.seeds[start:end], self.bench
        alone = bench.scores(self.baselines.readouts)[[self.better, 1 - self.better], :end]
        if isinstance(candidate, Inputs):
            blind = Inputs(tuple(range(bench.visits.signals.step_column)))
            runs, control = bench.run([candidate, blind], seeds)
            return runs, control, alone
        [runs] = bench.run([candidate], seeds)
        schedule = Schedule(*runs.held) if runs.held else Schedule.at_random(runs.share)
        return runs, bench.run([schedule], seeds)[0], alone

    def _look_again(self, scored: Scored) -> bool:
        """Add seeds, unless the budget has too few to give a fair chance of confirming it."""
        have, most = scored.seeds, self._affordable(scored.seeds, 10**9)
        reach = min(most, have * 2 ** (MOST_LOOKS - scored.looks))
        hope = (scored.evidence + 1 / critical_t(have, scored.alpha)) * math.sqrt(reach / have)
        if scored.confirmed or scored.both_wrecked or reach < 1.2 * have or hope < 1:
            return False
        runs, control, scored.alone = self._run(scored.candidate, have, min(most, 2 * have))
        scored.runs, scored.control = scored.runs.then(runs), scored.control.then(control)
        scored.looks += 1
        return True

    def score(self, nominees: Sequence[Candidate]) -> list[Scored]:
        """Those that the budget reaches, in order. The first gets at least the trial's seeds."""
        asked, left = max(len(self.bench.trial.seeds), FEWEST_SEEDS), self.bench.budget.left
        others = min(asked, FIRST_SEEDS)
        nominees = nominees[: 1 + max(0, (int(0.8 * left) // RUNS - asked) // others)]
        alpha, scored = ALPHA / LOOK_CORRECTION / max(1, len(nominees)), list[Scored]()
        for nominee in nominees:
            if (seeds := self._affordable(0, others if scored else asked)) >= 2:
                scored.append(Scored(nominee, alpha, *self._run(nominee, 0, seeds)))
        # Seeds go to one hand-over at a time, starting with that which the search liked best.
        open_cases = list(scored)
        while open_cases:
            none_yet = not any(s.confirmed and not isinstance(s.candidate, Inputs) for s in scored)
            hand_overs = [s for s in open_cases if not isinstance(s.candidate, Inputs)]
            likeliest = max(hand_overs, key=lambda s: s.evidence, default=open_cases[0])
            case = likeliest if none_yet else open_cases[0]
            if not self._look_again(case):
                open_cases = [other for other in open_cases if other is not case]
        return scored
