"""The few gains and offsets under which the second place's steps follow the first's laws.

Each place gets a linear model of one step. A weight from one value to another differs between them
by the ratio of those values' gains, and the spread of a start by its own gain. So the logs of the
gains solve linear equations, and after them so do the offsets. Other dynamics break some of the
equations, which the fit then sets aside.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hookedmesa.analyses.transfer.probing import Responses

# In standard errors: where a value is kept, a weight is used, and an equation is in doubt.
CLEAR, SOLID, DOUBTFUL = 4.0, 6.0, 3.0
# No weight is taken to be known better than this share of itself, or of its channel's moves.
LEAST_ERROR, FOLDS, ITERATIONS = 2e-3, 16, 25
# One for each channel, and then for each action.
Values = Float[np.ndarray, " value"]
Free = Bool[np.ndarray, " value"]


def _misfit(misses: np.ndarray) -> float:
    """Of some numbers of standard errors. A wild one counts for little more than a clear one."""
    return float(2 * np.log1p((misses / DOUBTFUL) ** 2).sum())


class _Equations(NamedTuple):
    """Each has been divided by its error."""

    design: Float[np.ndarray, "equation value"]
    targets: Float[np.ndarray, " equation"]

    @classmethod
    def of(cls, design: np.ndarray, targets: np.ndarray, errors: np.ndarray) -> "_Equations":
        return cls(design / errors[:, None], targets / errors)

    def joined(self, other: "_Equations") -> "_Equations":
        return _Equations(
            np.vstack([self.design, other.design]), np.append(self.targets, other.targets)
        )

    def solved(self, known: Values, free: Free, least: float) -> tuple[Values, Values]:
        """With their errors. One that is `free` stays as `known` unless it clearly is not, and by
        more than `least`."""
        targets, free = self.targets - self.design @ known, free.copy()
        weights, found = np.ones(len(targets)), np.ones(len(known))
        for iteration in range(ITERATIONS):
            # Where the equations leave a choice, this pull picks the one with the fewest values.
            pull = np.diag(0.1 / (np.abs(found) + 0.01))
            curvature = self.design.T * weights @ self.design + pull
            curvature += 1e-10 * np.diag(curvature.diagonal())
            slope = self.design.T * weights @ targets
            found = np.zeros(len(known))
            found[free] = np.linalg.solve(curvature[free][:, free], slope[free])
            misses = np.abs(self.design @ found - targets) / DOUBTFUL
            weights = (
                1 / np.maximum(misses, 1) if iteration < ITERATIONS // 2 else 1 / (1 + misses**2)
            )
        curvature += 1e-3 * np.eye(len(known)) - pull
        while True:
            inverse, found, errors = np.linalg.inv(curvature[free][:, free]), 0 * known, 0 * known
            found[free], errors[free] = inverse @ slope[free], np.sqrt(np.abs(inverse.diagonal()))
            clarity = np.where(
                free, np.abs(found) / np.maximum(CLEAR * errors, least + 1e-12), np.inf
            )
            if clarity.min() > 1:
                return known + found, errors
            free[clarity.argmin()] = False


class _Model:
    """A linear model of each channel's move, in `units`, with its errors by a jackknife."""

    def __init__(self, own: Responses) -> None:
        given, moves = np.hstack([own.before, own.acted[own.alive]]), own.moves
        self.mean, self.units = given.mean(axis=0), given.std(axis=0) + 1e-12
        self.starts, self.move, self.pace = (
            np.nan_to_num(own.seen[:, 0]),
            moves.mean(axis=0),
            moves.std(axis=0),
        )
        x, y = (given - self.mean) / self.units, moves - self.move
        folds, ridge = own.alive.nonzero()[0] % FOLDS, 1e-6 * len(x) * np.eye(x.shape[1])
        parts = [
            (x[folds == n].T @ x[folds == n], x[folds == n].T @ y[folds == n]) for n in range(FOLDS)
        ]
        gram, cross = x.T @ x + ridge, x.T @ y
        weights = np.linalg.solve(gram, cross)
        without = np.array([np.linalg.solve(gram - a, cross - b) for a, b in parts])
        self.weights = weights.T / self.units
        self.errors = (
            without.std(axis=0) * math.sqrt(FOLDS - 1) + LEAST_ERROR * self.pace
        ).T / self.units
        left = own.by_episode(y - x @ weights)
        self.move_error = (
            left.std(axis=0) * math.sqrt(len(left)) / len(x) + LEAST_ERROR * self.pace + 1e-12
        )


class Fit(NamedTuple):
    gains: Values
    offsets: Values
    misfit: float


def plainest(value: float, error: float) -> float:
    """A number within reach that people would write, since mistakes are mostly of such numbers."""
    reach = max(1.5 * error, 1e-5 * abs(value))
    options = [math.copysign(each, value) for each in (1, math.pi / 180, 180 / math.pi)]
    for digits in range(1, 7):
        inverse = float(f"{1 / value:.{digits}g}") if value else math.inf
        options += [float(f"{value:.{digits}g}"), 1 / inverse]
        if near := [each for each in options if abs(each - value) <= reach]:
            return min(near, key=lambda each: abs(each - value))
    return value


class Scaler:
    """`first` and `second` have the same channels in the same order, all of which move."""

    def __init__(self, first: Responses, second: Responses) -> None:
        self._a, self._b = _Model(first), _Model(second)
        self._channels, self._eye = len(self._a.weights), np.eye(len(self._a.units))

    def _for_gains(self) -> tuple[_Equations, _Equations]:
        """From the steps, and from the starts."""
        a, b = self._a, self._b
        is_solid = (np.abs(a.weights) > SOLID * a.errors) & (np.abs(b.weights) > SOLID * b.errors)
        to, of = np.nonzero(
            is_solid & (a.weights * b.weights > 0) & (self._eye[: self._channels] == 0)
        )
        errors = np.hypot(
            *((own.errors / np.where(is_solid, own.weights, 1))[to, of] for own in (a, b))
        )
        ratios = np.log(a.weights[to, of] / b.weights[to, of])
        spreads = [own.starts.std(axis=0) / own.units[: self._channels] for own in (a, b)]
        vary = np.flatnonzero(np.minimum(*spreads) > 1e-6)
        starts = [own.starts[:, vary] - own.starts[:, vary].mean(axis=0) for own in (a, b)]
        scatter = np.hypot(
            *((s**2).std(axis=0) / s.var(axis=0) / 2 / len(s) ** 0.5 for s in starts)
        )
        widths = np.log(starts[0].std(axis=0) / starts[1].std(axis=0))
        steps = _Equations.of(self._eye[to] - self._eye[of], ratios, errors)
        return steps, _Equations.of(self._eye[vary], widths, scatter + LEAST_ERROR)

    def _weight_gaps(self, gains: Values) -> tuple[np.ndarray, np.ndarray]:
        """How far the places' weights lie apart under these gains, and that in standard errors."""
        a, b, ratios = self._a, self._b, gains[: self._channels, None] / gains
        is_solid = (np.abs(a.weights) > SOLID * a.errors) | (np.abs(b.weights) > SOLID * b.errors)
        gaps = (b.weights * ratios - a.weights) * is_solid
        return gaps, gaps / (np.hypot(a.errors, b.errors * ratios) + 1e-300)

    def _for_offsets(self, gains: Values, errors: Values) -> tuple[_Equations, _Equations]:
        """In the first place's deviations. `errors` are those of the gains, as logs."""
        a, b, own = self._a, self._b, slice(self._channels)
        apart = gains * b.mean - a.mean
        missed = gains[own] * b.move - a.move - a.weights @ apart
        # The further apart the two places' states lie, the less a linear model can say.
        doubt = np.sqrt(2 * a.move_error**2 + (errors[own] * a.move) ** 2)
        doubt = np.hypot(
            doubt, np.linalg.norm(a.errors * np.minimum(np.abs(apart), a.units), axis=1)
        )
        # Where a weight differs, other states alone would look like an offset.
        gaps, misses = self._weight_gaps(gains)
        doubt = np.hypot(doubt, np.linalg.norm(gaps * (np.abs(misses) > SOLID) * apart, axis=1))
        starts = a.starts, gains[own] * b.starts
        scatter = np.hypot(*(each.std(axis=0) / len(each) ** 0.5 for each in starts))
        shifts = starts[0].mean(axis=0) - starts[1].mean(axis=0)
        steps = _Equations.of(a.weights * a.units, missed, doubt)
        return steps, _Equations.of(
            self._eye[own] * a.units, shifts, scatter + LEAST_ERROR * a.units[own]
        )

    def fitted(
        self, gains: Values, offsets: Values, free: Free, with_starts: bool, least: float = 0.0
    ) -> Fit:
        """From `gains` and `offsets` on. A log of a gain below `least` is dropped, and an offset
        below twice as many deviations."""
        steps, starts = self._for_gains()
        logs, errors = (steps.joined(starts) if with_starts else steps).solved(
            np.log(gains), free, least
        )
        gains = np.where(
            errors > 0, list(map(plainest, np.exp(logs), np.exp(logs) * errors)), gains
        )
        # A channel that starts far from 0 tells its gain exactly, if it has no offset.
        with np.errstate(all="ignore"):
            means = self._a.starts.mean(axis=0), self._b.starts.mean(axis=0)
            scatter = (
                self._a.starts.std(axis=0) / np.abs(means[0]) * (2 / len(self._a.starts)) ** 0.5
            )
            exact = np.log(means[0] / means[1])
        own = slice(self._channels)
        for n in np.flatnonzero(
            (np.abs(exact - logs[own]) < 3 * errors[own]) & (scatter < errors[own])
        ):
            gains[n], errors[n] = (
                plainest(math.exp(exact[n]), math.exp(exact[n]) * scatter[n]),
                scatter[n],
            )
        misfit, units = _misfit(self._weight_gaps(gains)[1]), self._a.units
        steps, starts = self._for_offsets(gains, errors)
        found, errors = (steps.joined(starts) if with_starts else steps).solved(
            offsets / units, free, 2 * least
        )
        offsets = np.where(
            errors > 0, list(map(plainest, found * units, errors * units / 3)), offsets
        )
        return Fit(
            gains, offsets, misfit + _misfit(steps.design @ (offsets / units) - steps.targets)
        )
