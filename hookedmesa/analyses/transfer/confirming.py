"""Whole episodes with differences undone in the second place, or made in the first."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from hookedmesa.analyses.search import Confirmation, Nominee, Outcome
from hookedmesa.analyses.stress.conditions import Condition, changed
from hookedmesa.analyses.stress.physics import Setting
from hookedmesa.analyses.transfer.comparing import Pay
from hookedmesa.analyses.transfer.mistakes import (
    ACTUATION,
    OBSERVATION,
    Mistake,
    controls_of,
    edited,
)
from hookedmesa.analyses.transfer.ordering import Map
from hookedmesa.analyses.transfer.probing import Layout
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Agent, Intervened
from hookedmesa.stats.ratios import Estimate, Sample, ratio_estimate

# Of what is at stake: less is too little to blame anything for.
LEAST_PART = 0.15
Mistakes = frozenset[Mistake]


class Case(NamedTuple):
    """The first place (0) with these made, or the second (1) with them undone."""

    place: int
    mistakes: Mistakes = frozenset()


def _always(condition: Condition, seed: int) -> tuple[int, Condition]:
    return seed, condition


@dataclass
class Cases:
    """Runs them, and none twice on a seed.

    Attributes:
        pay: What the second place's returns are converted by.
        sign: -1 if the second place is the better one, so that the gap is above 0.
    """

    agent: Agent
    trials: tuple[Trial, Trial]
    layout: Layout
    pay: Pay = Pay()  # noqa: RUF009
    sign: int = 1
    played: dict[tuple[Case, int], tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._env = cache(self._changed)

    def _changed(self, place: int, condition: Condition) -> Environment:
        env = self.trials[place].env
        return changed(env, partial(_always, condition)) if condition else env

    def _edits(self, case: Case) -> list[tuple[str, Map | Setting | None]]:
        listed = sorted(case.mistakes, key=lambda each: (each.words, list(each.values)))
        return [(each.kind, each.undo if case.place else each.make) for each in listed]

    def agent_of(self, case: Case, name: str) -> Intervened:
        edits = []
        for kind in (OBSERVATION, ACTUATION):
            if maps := [own for k, own in self._edits(case) if k == kind and isinstance(own, Map)]:
                # A channel is made constant only once it is in its place.
                maps.sort(key=lambda own: own.gain.all())
                edits.append((kind, reduce(Map.after, maps)))
        return edited(self.agent, self.trials[0].env, self.layout, edits, name)

    def run(self, wanted: Iterable[tuple[Case, Sequence[int]]]) -> None:
        jobs: dict[tuple[int, Condition], dict[Case, list[int]]] = {}
        for case, seeds in wanted:
            condition = tuple(own for _, own in self._edits(case) if isinstance(own, Setting))
            if new := [seed for seed in seeds if (case, seed) not in self.played]:
                own = jobs.setdefault((case.place, condition), {})
                own[case] = sorted({*own.get(case, ()), *new})
        for (place, condition), own in jobs.items():
            trial = replace(self.trials[place], env=self._env(place, condition), notes=[])
            arms = [Arm(self.agent_of(case, self.agent.info.name), seeds=own[case]) for case in own]
            is_plain = [*own] == [Case(0)]
            found = sweep(None, arms, trial, tolerant=not is_plain, label="Running both places")
            for (case, seeds), readouts in zip(own.items(), found, strict=True):
                rows = zip(
                    readouts[trial.judged_on].tolist(), readouts["steps"].tolist(), strict=True
                )
                self.played |= {(case, seed): row for seed, row in zip(seeds, rows, strict=True)}

    def readouts(self, case: Case, seeds: Sequence[int], as_paid: bool = False) -> Sample:
        self.run([(case, seeds)])
        values, steps = np.array([self.played[case, seed] for seed in seeds]).T
        if case.place and not as_paid and self.trials[0].judged_on == "return":
            values = (values - self.pay.offset * steps) / self.pay.gain
        if case != Case(0) and not np.isfinite(values).all():
            # An episode that cannot be finished loses the whole of a usual score.
            usual = np.nanmean([v for (c, _), (v, _) in self.played.items() if c == Case(0)])
            lost = usual - (self.trials[0].direction() or 1) * abs(usual)
            values = np.where(np.isfinite(values), values, lost)
        return np.asarray(values)

    def scores(self, case: Case, seeds: Sequence[int]) -> Sample:
        way = (self.trials[0].direction() or 1) * self.sign
        return np.asarray(way * self.readouts(case, seeds))

    def gaps(self, seeds: Sequence[int]) -> Sample:
        return np.asarray(self.scores(Case(0), seeds) - self.scores(Case(1), seeds))

    def stake(self, seeds: Sequence[int]) -> float:
        """What harm is a share of: the gap, unless a disaster there would hide all lesser harm."""
        gap = float(self.gaps(seeds).mean())
        return min(gap, max(abs(float(self.scores(Case(0), seeds).mean())), gap / 50))


class Suspect(NamedTuple):
    """Mistakes of one kind, with all that is to be undone, and the direction that is to decide."""

    mistakes: Mistakes
    undone: Mistakes
    controls: tuple[Mistake, ...]
    by_rescue: bool

    @property
    def cases(self) -> dict[str, Case]:
        """`without` is the second place with only the others undone."""
        found = {"first": Case(0), "second": Case(1)}
        if any(each.make is not None for each in self.mistakes):
            found["made"] = Case(0, self.mistakes)
        if self.mistakes & self.undone:
            rest = self.undone - self.mistakes
            found |= {"undone": Case(1, self.undone), "without": Case(1, rest)}
        return found

    def controlled(self, seeds: Sequence[int]) -> dict[Case, list[int]]:
        """The seeds take turns among the controls, since any one may work by luck."""
        rest = self.undone - self.mistakes
        own = [Case(1, rest | {each}) for each in self.controls] or [Case(1, rest)]
        return {case: [s for s in seeds if s % len(own) == n] for n, case in enumerate(own)}


def sifted(
    cases: Cases, mistakes: Sequence[Mistake], seeds: Sequence[int], stake: float
) -> tuple[list[Suspect], Mistakes, list[Mistake]]:
    """On the search's seeds: the suspects, all that is worth undoing, and what does no harm."""
    undone = frozenset(each for each in mistakes if each.undo is not None)
    alone = {each: Suspect(frozenset([each]), undone, (), True).cases for each in mistakes}
    cases.run((case, seeds) for own in alone.values() for case in own.values())
    effects = {}
    for each, named in alone.items():
        means = {name: cases.scores(case, seeds).mean() / stake for name, case in named.items()}
        rescue = means["undone"] - means["without"] if "undone" in means else 0.0
        effects[each] = rescue, means["first"] - means.get("made", means["first"])
    # Beside a harm that cannot be undone, undoing another may bring nothing back.
    is_masked = any(each.undo is None and effects[each][1] > LEAST_PART for each in mistakes)
    # Otherwise, where undoing it does harm, it was misread.
    kept = [each for each in mistakes if is_masked or effects[each][0] > -LEAST_PART]
    harmful, undone = (
        [each for each in kept if max(effects[each]) > LEAST_PART],
        undone.intersection(kept),
    )
    suspects = []
    for kind in dict.fromkeys(
        each.kind for each in sorted(harmful, key=lambda each: -sum(effects[each]))
    ):
        own = [each for each in harmful if each.kind == kind]
        controls = tuple(controls_of(own, cases.layout.sites))
        by_rescue = any(effects[each][0] > 2 * LEAST_PART for each in own) or not is_masked
        by_rescue |= all(each.make is None for each in own)
        suspects.append(Suspect(frozenset(own), undone, controls, by_rescue))
    return suspects, undone, [each for each in kept if each not in harmful]


class Tested(Nominee[Suspect]):
    """Its scores are what it carries on each seed, and its baseline is the stake."""

    def claims(self) -> list[Sample]:
        return [self.outcome.scores, self.outcome.scores - self.control]

    def margins(self) -> list[Sample]:
        return [self.outcome.scores - LEAST_PART * self.outcome.baseline]


def effects_of(cases: Cases, suspect: Suspect, seeds: Sequence[int]) -> dict[str, Sample]:
    """On each seed, in the readout's units."""
    scores = {name: cases.scores(case, seeds) for name, case in suspect.cases.items()}
    found = {"break": scores["first"] - scores["made"]} if "made" in scores else {}
    if "undone" in scores:
        found["rescue"] = scores["undone"] - scores["without"]
        turns = suspect.controlled(seeds)
        cases.run(turns.items())
        case_of = {seed: case for case, own in turns.items() for seed in own}
        control = np.concatenate([cases.scores(case_of[seed], [seed]) for seed in seeds])
        found["control"] = control - scores["without"]
    return found


def confirmed(
    cases: Cases, suspects: Sequence[Suspect], seeds: Sequence[int], stake: float, episodes: int
) -> list[Tested]:
    def run(jobs: Mapping[Suspect, Sequence[int]]) -> list[Outcome]:
        cases.run((case, own) for each, own in jobs.items() for case in each.cases.values())
        outcomes = []
        for each, own in jobs.items():
            effects, none = effects_of(cases, each, own), np.zeros(len(own))
            way = "rescue" if each.by_rescue and "rescue" in effects else "break"
            control = effects["control"] if way == "rescue" else none
            outcomes.append(Outcome(effects.get(way, none), control, none + stake))
        return outcomes

    def nominee(suspect: Suspect, alpha: float, own: list[int], outcome: Outcome) -> Tested:
        return Tested(suspect, alpha / len(suspects), own, outcome)

    # They are no rivals, so each has its own share of the episodes and of the chance of an error.
    share = episodes // max(len(suspects), 1)
    return [
        tested
        for each in suspects
        for tested in Confirmation(run, seeds, share, cost=3, baseline_cost=0).test([each], nominee)
    ]


def shares_of(cases: Cases, tested: Tested) -> dict[str, Estimate]:
    effects, gaps = effects_of(cases, tested.candidate, tested.seeds), cases.gaps(tested.seeds)
    return {name: ratio_estimate(own, gaps, tested.alpha) for name, own in effects.items()}
