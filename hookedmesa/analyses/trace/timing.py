"""Windows of steps, and the step at which the corrupted input enters a policy's memory."""

import math
from dataclasses import dataclass
from itertools import pairwise

from hookedmesa.analyses.trace.bench import Bench, Restoration
from hookedmesa.errors import InputError, option
from hookedmesa.policy.sites import MEMORY
from hookedmesa.stats.ratios import Estimate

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


def memory_entry(fitting: Bench, scoring: Bench) -> MemoryEntry | None:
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


def windows_of(bench: Bench, width: int | None) -> list[range]:
    """They cover the longest clean or corrupted episode."""
    steps = int(bench.lengths.max())
    if width is None:
        single = bench.policy.has_memory and steps <= MOST_SINGLE_STEPS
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
