"""What a hand-over, or a scrambled input, must show on fresh seeds to count as a finding."""

from collections.abc import Mapping, Sequence

import numpy as np

from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.hybrids import Both, Candidate, Inputs, Runs, Schedule, seed_effects
from hookedmesa.analyses.search import Confirmation, Nominee, Outcome
from hookedmesa.stats.ratios import Estimate, Sample, mean_estimate, ratio_estimate

# What a finding must carry in both directions for the gap to count as localized.
CARRIES = 0.7
# Both directions, and both of the control's.
RUNS = 4
# In units of the gap: less is rounding, or too little to tell anyone about.
SMALLEST_EFFECT = 1e-3
# Within this factor, two policies lose alike from an input, and two places hold the gap alike.
ALIKE_WITHIN = 2
# What a place that is most of the episode must add to chance, since nearly all holds nearly all.
LEAST_LEAD = 0.1


def telling_score(chance: float) -> float:
    """The part of the gap that a place must hold, where `chance` is what any place of its size
    would, for a step inside it to hold `ALIKE_WITHIN` times as much as a step outside."""
    chance = min(max(chance, 0.0), 1.0)
    score = ALIKE_WITHIN * chance / (1 + (ALIKE_WITHIN - 1) * chance)
    return max(score, chance + LEAST_LEAD) if chance > 0.5 else score


class Scored(Nominee[Candidate]):
    """Its scores are the three arrays of `Runs`. The control of `Inputs` scrambles them all."""

    @property
    def runs(self) -> Runs:
        return Runs(*self.outcome.scores)

    @property
    def gaps(self) -> Sample:
        return np.asarray(self.outcome.baseline[0] - self.outcome.baseline[1])

    @property
    def effects(self) -> Both:
        return seed_effects(self.candidate, self.runs.scores, self.outcome.baseline)

    @property
    def control_effects(self) -> Both:
        return seed_effects(self.candidate, self.control[0], self.outcome.baseline)

    @property
    def is_minor(self) -> bool:
        return isinstance(self.candidate, Inputs)

    def claims(self) -> list[Sample]:
        effects = self.effects
        if isinstance(self.candidate, Inputs):
            difference = effects[0] - effects[1]
            return [difference * np.sign(difference.mean())]
        return [*effects, (effects - self.control_effects).mean(axis=0), self.gaps]

    def margins(self) -> list[Sample]:
        effects, gaps = self.effects, self.gaps
        found = [claim - SMALLEST_EFFECT * abs(gaps.mean()) for claim in self.claims()]
        if isinstance(self.candidate, Inputs):
            smaller, larger = effects[np.argsort(np.abs(effects.mean(axis=1)))]
            return [*found, (larger - ALIKE_WITHIN * smaller) * np.sign(larger.mean())]
        at_random = self.control_effects.mean() / (gaps.mean() or 1.0)
        # Each direction must go beyond the share. Only their mean is held against the control,
        # since any mixing may harm both hybrids, and so break everything at random.
        beyond_share = effects - telling_score(self.runs.shares().mean()) * gaps
        return [*found, *beyond_share, effects.mean(axis=0) - telling_score(at_random) * gaps]

    @property
    def had_more_to_lose(self) -> bool:
        """Whether the losses are alike as parts of each policy's loss without any input."""
        blind = np.abs(self.control_effects.mean(axis=1))
        scales = np.maximum(blind, abs(self.gaps.mean()) / 10 + 1e-12)
        smaller, larger = sorted(self.effects.mean(axis=1) / scales, key=abs)
        return bool(ALIKE_WITHIN * smaller * np.sign(larger) > abs(larger))

    @property
    def is_answer(self) -> bool:
        carries = self.effects.mean(axis=1).min() >= CARRIES * self.gaps.mean()
        return self.confirmed and not self.is_minor and bool(carries)

    def estimates(self) -> dict[str, Estimate]:
        effects, control, runs = self.effects, self.control_effects, self.runs
        if isinstance(self.candidate, Inputs):
            losses = {"better_loss": effects[0], "worse_loss": effects[1]}
            losses["difference"] = effects[0] - effects[1]
            return {name: mean_estimate(loss, self.alpha) for name, loss in losses.items()}
        parts = {"rescue": effects[0], "break": effects[1], "control": control.mean(axis=0)}
        parts |= {"control_rescue": control[0], "control_break": control[1]}
        parts["margin"] = (effects - control).mean(axis=0)
        found = {name: ratio_estimate(part, self.gaps, self.alpha) for name, part in parts.items()}
        # Each direction weighs the same, however long its episodes are.
        weights = 1 / runs.steps.mean(axis=1)
        share = ratio_estimate(weights @ runs.handed, weights @ runs.steps, self.alpha)
        return found | {"share": Estimate(*np.clip(share, 0, 1).tolist())}


def confirm(compared: Comparison, nominees: Sequence[Candidate], episodes: int) -> list[Scored]:
    """Those of `nominees` that the `episodes` reach, in order."""
    hybrids = compared.hybrids

    def control(candidate: Candidate, runs: Runs) -> Inputs | Schedule:
        if isinstance(candidate, Inputs):
            return Inputs(tuple(range(hybrids.visits.signals.step_column)))
        if runs.held:
            return Schedule(*runs.held)
        ring = np.random.default_rng(0).random(2**16) < runs.shares().mean()
        return Schedule(ring, ring)

    def run(jobs: Mapping[Candidate, Sequence[int]]) -> list[Outcome]:
        # First, since the hybrids meet these episodes' observations again.
        alone = {each: compared.alone(seeds) for each, seeds in jobs.items()}
        runs = dict(zip(jobs, hybrids.run(list(jobs.items())), strict=True))
        sound = [each for each in jobs if np.isfinite(runs[each].scores).all()]
        found = hybrids.run([(control(each, runs[each]), jobs[each]) for each in sound])
        controls = runs | dict(zip(sound, found, strict=True))
        return [
            Outcome(np.array(runs[each][:3]), np.array(controls[each][:3]), alone[each])
            for each in jobs
        ]

    first, known = len(hybrids.trial.seeds), len(compared.seeds)
    return Confirmation(run, compared.fresh, episodes, first, RUNS, 2, known).test(nominees, Scored)
