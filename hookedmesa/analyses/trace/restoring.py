"""Real episodes with the corruption, and with clean activations put back at some steps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.trace.corruption import Corruption
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import MEMORY
from hookedmesa.stats.bootstrap import has_gap
from hookedmesa.stats.ratios import Estimate, mean_estimate, ratio_estimate

# A site's name, and the number of one of its units.
Unit = tuple[str, int]
Units = frozenset[Unit]
Scores = Float[np.ndarray, " episode"]


def by_site(units: Iterable[Unit]) -> dict[str, list[int]]:
    grouped: dict[str, list[int]] = {}
    for site, unit in sorted(units):
        grouped.setdefault(site, []).append(unit)
    return grouped


@dataclass(frozen=True)
class Restoration:
    """What is put back at each of some sites, and at which steps. By default, at all of them."""

    edits: tuple[tuple[str, Edit], ...]
    steps: range | None = None

    @staticmethod
    def of(units: Iterable[Unit]) -> "Restoration":
        chosen = by_site(units).items()
        return Restoration(tuple((site, Replace(tuple(members))) for site, members in chosen))

    @staticmethod
    def whole(site: str) -> "Restoration":
        return Restoration(((site, Replace()),))

    def during(self, steps: range | None) -> "Restoration":
        return Restoration(self.edits, steps)

    def interventions(self, clean: Live) -> list[Intervention]:
        steps = self.steps
        when = None if steps is None else lambda step: step.number in steps
        return [Intervention(site, edit, clean, when) for site, edit in self.edits]


@dataclass(frozen=True)
class Loss:
    """
    Attributes:
        clean: The mean readout, and `corrupted` that under the corruption.
        change: From one to the other. `fitting_change` is that on the seeds of the search.
        is_clear: Whether both sets of seeds show it.
        word: `loss`, unless it is a gain or the readout has no better way; and then `change`.
    """

    clean: float
    corrupted: float
    change: Estimate
    fitting_change: Estimate
    is_clear: bool
    word: str = "change"

    @staticmethod
    def of(scored: "Restorer", fitting: "Restorer") -> "Loss":
        both = (scored, fitting)
        here, there = (mean_estimate(each.corrupted - each.clean) for each in both)
        shown = all(has_gap(each.clean, each.corrupted) for each in both)
        means = float(scored.clean.mean()), float(scored.corrupted.mean())
        is_clear, direction = shown and here.value * there.value > 0, scored.trial.direction()
        is_loss = direction is not None and not (is_clear and direction * here.value > 0)
        return Loss(*means, here, there, is_clear, "loss" if is_loss else "change")


class Restorer:
    """The loss that a corruption causes on a trial's seeds, and the share that each restoration
    wins back. No restoration is run twice."""

    def __init__(self, policy: HookedMesaPolicy, corruption: Corruption, trial: Trial) -> None:
        self.policy, self.corruption, self.trial = policy, corruption, trial
        self.corrupting = corruption.interventions(policy)
        runs = sweep(policy, [[], self.corrupting], trial, label="Corrupting")
        self.clean, self.corrupted = (run[trial.judged_on] for run in runs)
        self.lengths = np.stack([run["steps"] for run in runs]).astype(int)
        self._scores: dict[Restoration, Scores] = {}

    def scores(self, restorations: Sequence[Restoration]) -> list[Scores]:
        """The readout of each episode, for each."""
        if new := [each for each in dict.fromkeys(restorations) if each not in self._scores]:
            clean = Live(self.policy)
            arms = [[*self.corrupting, *each.interventions(clean)] for each in new]
            runs = sweep(self.policy, arms, self.trial, label="Restoring")
            self._scores |= {e: run[self.trial.judged_on] for e, run in zip(new, runs, strict=True)}
        return [self._scores[each] for each in restorations]

    def share(self, scores: Scores) -> Estimate:
        """0 is the corrupted policy's mean readout, and 1 the clean one's."""
        return ratio_estimate(scores - self.corrupted, self.clean - self.corrupted)

    def shares(self, restorations: Sequence[Restoration]) -> list[Estimate]:
        return [self.share(scores) for scores in self.scores(restorations)]

    def median_share(self, restorations: Sequence[Restoration]) -> Estimate:
        """One random set can wreck a policy, and a mean would then flatter any other."""
        return sorted(self.shares(restorations))[len(restorations) // 2]


WINDOWS, MOST_SINGLE_STEPS, MOST_WINDOWS = 6, 16, 256
# The share of the loss that one step must account for, to be called the step of entry.
JUMP = 0.5


@dataclass(frozen=True)
class MemoryEntry:
    """
    Attributes:
        step: The one whose observation puts the input into memory. Steps count from 0.
        before: The share restored by a clean memory as it enters each step up to this one.
        after: The same, up to the next step.
    """

    step: int
    before: Estimate
    after: Estimate


def _memory_through(step: int) -> Restoration:
    return Restoration.whole(MEMORY).during(range(step + 1))


def memory_entry(fitting: Restorer, scoring: Restorer) -> MemoryEntry | None:
    """Found by bisection on the fitting seeds. None unless the other seeds confirm the jump."""
    early, late = 0, int(fitting.lengths.max()) - 1
    if late < 1 or fitting.shares([_memory_through(late)])[0].value < JUMP:
        return None
    while late - early > 1:
        middle = (early + late) // 2
        enough = fitting.shares([_memory_through(middle)])[0].value >= JUMP
        early, late = (early, middle) if enough else (middle, late)
    before, after = scoring.scores([_memory_through(early), _memory_through(late)])
    if scoring.share(after - before + scoring.corrupted).low < JUMP:
        return None
    return MemoryEntry(early, scoring.share(before), scoring.share(after))


def windows_of(restorer: Restorer, width: int | None) -> list[range]:
    """They cover the longest clean or corrupted episode."""
    steps = int(restorer.lengths.max())
    if width is None:
        single = restorer.policy.has_memory and steps <= MOST_SINGLE_STEPS
        width = 1 if single else math.ceil(steps / WINDOWS)
    if steps > width * MOST_WINDOWS:
        raise InputError(
            f"Episodes last up to {steps:,} steps, and the limit is {MOST_WINDOWS} windows. "
            f"Pass {option('window', 'N')} with N at least {math.ceil(steps / MOST_WINDOWS)}."
        )
    return [range(first, min(first + width, steps)) for first in range(0, steps, width)]


def split_around(windows: list[range], step: int) -> list[range]:
    """`step` and the one after it each get a window of their own."""
    end = windows[-1].stop
    edges = {end, *(window.start for window in windows), *range(step, min(step + 3, end))}
    return [range(*pair) for pair in pairwise(sorted(edges))]
