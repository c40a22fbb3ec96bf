"""A patching sweep's measurements for each seed, and their summary over seeds."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from hookedmesa.errors import InputError
from hookedmesa.stats.bootstrap import (
    Counts,
    allowing_undefined,
    counts_of,
    interval,
    resample_counts,
    resampled_gaps,
    resampled_means,
    resampled_medians,
)
from hookedmesa.stats.ratios import differs

# A rescue patches the first policy into the second. Saved runs spell the two directions so.
RESCUE, BREAK = DIRECTIONS = ("protected_to_collapsed", "collapsed_to_protected")
DIRECTION_NAMES = {RESCUE: "rescue", BREAK: "break"}
AUDITED = "audited"
SMALLEST_DENOMINATOR = 1e-9
# Where more of a cell's episodes fail, those that are left would flatter it.
MOST_FAILED = 0.1
# Summed distances between the actions of the patched policy, its recipient and its donor.
ACTION_DISTANCES = ("distance_to_recipient", "distance_to_donor", "distance_between")

_STORED_RULES = ("readout", "health", "health_range", "hidden_layers", "stretches", "better")
_SIMULATED_DRAWS = 200

PerSeed = dict[str, Float[np.ndarray, " seed"]]


class Cell(NamedTuple):
    """Rival matchings have the protocols `audited-2`, `audited-3`. A layer pair is `a+b`."""

    protocol: str
    layer: str
    direction: str

    @property
    def is_audited(self) -> bool:
        """Whether its donor was live, and its units matched. Otherwise the donor was replayed."""
        return self.protocol.startswith(AUDITED)


Draws = dict[Cell, dict[str, Float[np.ndarray, "draw 4"]]]


class Baseline(NamedTuple):
    first: float
    second: float
    has_gap: bool | None


class Success(NamedTuple):
    """The three statistics of patch success, and the patched policy's mean readout."""

    mean: float
    median: float
    ratio: float
    patched: float


class Actions(NamedTuple):
    """On the states that the patched policy visits.

    `likeness` is 1 for the donor's actions and 0 for the recipient's. `detour` is 1 for any blend
    of the two, and grows as the actions leave both.
    """

    likeness: float
    detour: float


@dataclass(frozen=True)
class Summary:
    """What verdicts read, by readout. A number that is not known is NaN.

    Attributes:
        seeds: How many, if each one's results are known.
        intervals: Then, those of the mean, the median and the ratio of means.
    """

    baselines: dict[str, Baseline]
    cells: dict[Cell, dict[str, Success]]
    actions: dict[Cell, Actions]
    seeds: int | None = None
    intervals: dict[tuple[Cell, str], list[tuple[float, float]]] = field(default_factory=dict)

    def bounds(self, cell: Cell, readout: str) -> list[tuple[float, float]]:
        return self.intervals.get((cell, readout), [(math.nan, math.nan)] * 3)

    def transfer(self, cell: Cell, readout: str) -> dict[str, float]:
        """The share of the mean gap that the cell moves, and its interval, as a table's columns."""
        ratio, (low, high) = self.cells[cell][readout].ratio, self.bounds(cell, readout)[2]
        return {"transfer": ratio, "transfer_low": low, "transfer_high": high}

    def protocols(self) -> list[str]:
        return list(dict.fromkeys(cell.protocol for cell in self.cells))


@dataclass(frozen=True)
class Rules:
    """What verdicts need to know of the environment and the network.

    Attributes:
        readout: The one that is judged.
        main_readout: The one that shows how well an agent does, and `main_range` its bounds.
        stretches: For a layer or the head that stands for more than one Linear layer, the parts
            to which a difference there may be due.
        better: 1 for each readout on which more is known to be better, and -1 for less.
    """

    readout: str
    main_readout: str
    main_range: tuple[float, float] | None
    hidden_layers: list[str]
    stretches: dict[str, str] = field(default_factory=dict)
    better: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, object]:
        return dict(zip(_STORED_RULES, vars(self).values(), strict=True))

    @staticmethod
    def from_json(stored: Any) -> "Rules":
        ends = stored["health_range"]
        numbers = [end for end in ends or () if isinstance(end, int | float) and math.isfinite(end)]
        if ends is not None and not len(ends) == len(numbers) == 2:
            raise InputError(f"its health_range is {ends}, not two numbers.")
        complete = {"stretches": {}, "better": {}} | stored
        return Rules(*(complete[name] for name in _STORED_RULES))


def patch_success(
    patched: Float[np.ndarray, "*batch"],
    recipient: Float[np.ndarray, "*batch"],
    donor: Float[np.ndarray, "*batch"],
) -> Float[np.ndarray, "*batch"]:
    """0 at the recipient's readout and 1 at the donor's; NaN where those are equal."""
    gap = donor - recipient
    defined_gap = np.where(np.abs(gap) < SMALLEST_DENOMINATOR, np.nan, gap)
    return np.asarray((patched - recipient) / defined_gap)


@dataclass(frozen=True)
class Measurements:
    """Unless seeds are `paired`, one seed's episodes have nothing in common, and no ratio.

    A reading that is not finite, as of an episode that failed, costs its seed in that cell. A cell
    that loses over `MOST_FAILED` of them has no figures.
    """

    seeds: list[int]
    judged: tuple[str, ...]
    first: PerSeed
    second: PerSeed
    patched: dict[Cell, PerSeed]
    paired: bool = True

    def recipient_and_donor(self, direction: str) -> tuple[PerSeed, PerSeed]:
        return (self.second, self.first) if direction == RESCUE else (self.first, self.second)

    def failed(self, *readouts: str) -> list[int]:
        """The seeds on which some run has no finite reading."""
        runs = (self.first, self.second, *self.patched.values())
        finite = np.isfinite([run[name] for run in runs for name in readouts]).all(axis=0)
        return [self.seeds[place] for place in np.flatnonzero(~finite)]

    def has_slight_gap(self, readout: str) -> bool:
        """Whether the two differ, but by too little beside the spread between seeds to judge."""
        is_judged = self.summary.baselines[readout].has_gap
        return not is_judged and differs(self.first[readout], self.second[readout])

    def success(self, cell: Cell, readout: str) -> Float[np.ndarray, " seed"]:
        recipient, donor = self.recipient_and_donor(cell.direction)
        sides = [side[readout] for side in (self.patched[cell], recipient, donor)]
        with allowing_undefined():
            is_defined = np.isfinite(sides).all(axis=0) & self.paired
            return np.where(is_defined, patch_success(*sides), np.nan)

    @cached_property
    def draws(self) -> Draws:
        """The fields of `Success`, for the sample (draw 0) and for each resample of its seeds."""
        return self._draws(resample_counts(len(self.seeds)))

    def _draws(self, counts: Counts) -> Draws:
        whole_counts = np.ascontiguousarray(counts, np.int32)

        def columns(cell: Cell, readout: str) -> np.ndarray:
            sides = (self.patched[cell], *self.recipient_and_donor(cell.direction))
            means = resampled_means([side[readout] for side in sides], counts)
            success = self.success(cell, readout)
            by_seed = *resampled_means([success], counts), resampled_medians(success, whole_counts)
            found = np.stack([*by_seed, patch_success(*means), means[0]], axis=1)
            is_void = np.mean(~np.isfinite(sides[0][readout])) > MOST_FAILED
            return np.full_like(found, np.nan) if is_void else found

        # Two cells may be one run, as a pair of layers and its deeper layer are.
        keys = {cell: (id(run), cell.direction) for cell, run in self.patched.items()}
        distinct = {key: cell for cell, key in keys.items()}
        drawn = {key: {n: columns(c, n) for n in self.judged} for key, c in distinct.items()}
        return {cell: drawn[key] for cell, key in keys.items()}

    @cached_property
    def summary(self) -> Summary:
        count = len(self.seeds)
        intervals = {
            (cell, readout): [interval(statistic, count) for statistic in draws.T[:3]]
            for cell, by_readout in self.draws.items()
            for readout, draws in by_readout.items()
        }
        [summary] = self._summaries(resample_counts(count), self.draws, slice(0, 1))
        return replace(summary, seeds=count, intervals=intervals)

    @cached_property
    def resampled_summaries(self) -> list[Summary]:
        return self._summaries(resample_counts(len(self.seeds)), self.draws, slice(1, None))

    def resampled_at(self, count: int) -> list[Summary]:
        """What runs of `count` seeds might give, if further seeds are like these."""
        rows = np.random.default_rng(0).integers(len(self.seeds), size=(_SIMULATED_DRAWS, count))
        counts = counts_of(rows, len(self.seeds))
        return self._summaries(counts, self._draws(counts), slice(None))

    def _summaries(self, counts: Counts, all_draws: Draws, chosen: slice) -> list[Summary]:
        counts = counts[:, chosen]
        baselines = {}
        for readout in self.judged:
            both = self.first[readout], self.second[readout]
            columns = (*resampled_means(both, counts), resampled_gaps(*both, counts))
            baselines[readout] = list(map(Baseline, *(column.tolist() for column in columns)))
        actions = {}
        for cell, patched in self.patched.items():
            if ACTION_DISTANCES[0] in patched:
                distances = np.nan_to_num([patched[name] for name in ACTION_DISTANCES])
                recipient, donor, between = distances @ counts
                both = recipient + donor + 2e-12
                likeness, detour = (recipient + 1e-12) / both, both / (between + 2e-12)
                actions[cell] = list(map(Actions, likeness.tolist(), detour.tolist()))
        successes = {
            cell: {
                name: list(map(Success._make, draws[chosen].tolist()))
                for name, draws in by_name.items()
            }
            for cell, by_name in all_draws.items()
        }
        return [
            Summary(
                {name: values[draw] for name, values in baselines.items()},
                {c: {n: values[draw] for n, values in by.items()} for c, by in successes.items()},
                {cell: values[draw] for cell, values in actions.items()},
            )
            for draw in range(counts.shape[1])
        ]
