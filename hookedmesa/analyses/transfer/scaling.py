"""The few gains and offsets under which the second place's steps follow the first's laws.

Each place gets a linear model of one step. A weight from one value to another differs between them
by the ratio of those values' gains, and the spread of a start by its own gain. So the logs of the
gains solve linear equations, and after them so do the offsets. Other dynamics break some of the
equations, which the fit then sets aside.
"""

import math

import numpy as np
from jaxtyping import Bool, Float

from hookedmesa.analyses.transfer.places import Responses

# In standard errors: where a value is kept, a weight is used, and an equation is in doubt.
CLEAR, SOLID, DOUBTFUL = 4.0, 6.0, 3.0
# No weight is taken to be known better than this share of itself, or of its channel's moves.
LEAST_ERROR, FOLDS, ITERATIONS = 2e-3, 16, 25
# One for each channel, and then for each action.
Values = Float[np.ndarray, " value"]
Free = Bool[np.ndarray, " value"]
# Each row has the factors of the values and then their sum, all divided by its error.
Equations = Float[np.ndarray, "_equation term"]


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


def _misfit(misses: np.ndarray) -> float:
    """Of some numbers of standard errors. A wild one counts for little more than a clear one."""
    return float(2 * np.log1p((misses / DOUBTFUL) ** 2).sum())


def _equations(factors: np.ndarray, sums: np.ndarray, errors: np.ndarray) -> Equations:
    return np.asarray(np.column_stack([factors, sums]) / errors[:, None])


def _solved(equations: Equations, known: Values, free: Free, least: float) -> tuple[Values, Values]:
    """The values and their errors. One that is `free` stays as `known` unless it clearly is not,
    and by more than `least`."""
    design, free = equations[:, :-1], free.copy()
    targets = equations[:, -1] - design @ known
    weights, found = np.ones(len(targets)), np.ones(len(known))
    for iteration in range(ITERATIONS):
        # Where the equations leave a choice, this pull picks the one with the fewest values.
        pull = np.diag(0.1 / (np.abs(found) + 0.01))
        curvature = design.T * weights @ design + pull
        curvature += 1e-10 * np.diag(curvature.diagonal())
        slope, found = design.T * weights @ targets, np.zeros(len(known))
        found[free] = np.linalg.solve(curvature[free][:, free], slope[free])
        misses = np.abs(design @ found - targets) / DOUBTFUL
        weights = 1 / (np.maximum(misses, 1) if iteration < ITERATIONS // 2 else 1 + misses**2)
    curvature += 1e-3 * np.eye(len(known)) - pull
    while True:
        inverse, found, errors = np.linalg.inv(curvature[free][:, free]), 0 * known, 0 * known
        found[free], errors[free] = inverse @ slope[free], np.sqrt(np.abs(inverse.diagonal()))
        clarity = np.where(free, np.abs(found) / np.maximum(CLEAR * errors, least + 1e-12), np.inf)
        if clarity.min() > 1:
            return known + found, errors
        free[clarity.argmin()] = False


class _Model:
    """A linear model of each channel's move, in `units`, with its errors by a jackknife."""

    def __init__(self, own: Responses) -> None:
        given = np.hstack([own.before, own.acted[own.alive]])
        self.mean, self.units = given.mean(axis=0), given.std(axis=0) + 1e-12
        self.starts, self.move = own.starts, own.moves.mean(axis=0)
        x, y = (given - self.mean) / self.units, own.moves - self.move
        gram, cross = x.T @ x + 1e-6 * len(x) * np.eye(x.shape[1]), x.T @ y
        weights = np.linalg.solve(gram, cross)
        folds = own.alive.nonzero()[0] % FOLDS == np.arange(FOLDS)[:, None]
        without = [np.linalg.solve(gram - x[f].T @ x[f], cross - x[f].T @ y[f]) for f in folds]
        floor, left = LEAST_ERROR * own.moves.std(axis=0), own.by_episode(y - x @ weights)
        self.weights = weights.T / self.units
        self.errors = (np.std(without, axis=0) * math.sqrt(FOLDS - 1) + floor).T / self.units
        self.is_solid = np.abs(self.weights) > SOLID * self.errors
        self.move_error = left.std(axis=0) * math.sqrt(len(left)) / len(x) + floor + 1e-12


class Scaler:
    """`first` and `second` have the same channels in the same order, all of which move."""

    def __init__(self, first: Responses, second: Responses) -> None:
        self._a, self._b = _Model(first), _Model(second)
        self._channels, self._eye = slice(len(self._a.weights)), np.eye(len(self._a.units))

    def _for_gains(self) -> list[Equations]:
        """From the steps, and from the starts."""
        a, b, eye = self._a, self._b, self._eye
        is_used = a.is_solid & b.is_solid & (a.weights * b.weights > 0) & (eye[self._channels] == 0)
        to, of = np.nonzero(is_used)
        errors = np.hypot(*(own.errors[is_used] / own.weights[is_used] for own in (a, b)))
        ratios = np.log(a.weights[is_used] / b.weights[is_used])
        spreads = [own.starts.std(axis=0) / own.units[self._channels] for own in (a, b)]
        vary = np.flatnonzero(np.minimum(*spreads) > 1e-6)
        starts = [own.starts[:, vary] - own.starts[:, vary].mean(axis=0) for own in (a, b)]
        scatters = ((s**2).std(axis=0) / s.var(axis=0) / 2 / len(s) ** 0.5 for s in starts)
        widths = np.log(starts[0].std(axis=0) / starts[1].std(axis=0))
        steps = _equations(eye[to] - eye[of], ratios, errors)
        return [steps, _equations(eye[vary], widths, np.hypot(*scatters) + LEAST_ERROR)]

    def _weight_gaps(self, gains: Values) -> tuple[np.ndarray, np.ndarray]:
        """How far the places' weights lie apart under these gains, and that in standard errors."""
        a, b, ratios = self._a, self._b, gains[self._channels, None] / gains
        gaps = (b.weights * ratios - a.weights) * (a.is_solid | b.is_solid)
        return gaps, gaps / (np.hypot(a.errors, b.errors * ratios) + 1e-300)

    def _for_offsets(self, gains: Values, errors: Values) -> list[Equations]:
        """Likewise, in the first place's deviations. `errors` are those of the gains, as logs."""
        a, b, own = self._a, self._b, self._channels
        apart = gains * b.mean - a.mean
        missed = gains[own] * b.move - a.move - a.weights @ apart
        doubt = np.sqrt(2 * a.move_error**2 + (errors[own] * a.move) ** 2)
        gaps, misses = self._weight_gaps(gains)
        # The further apart the two places' states lie, the less a linear model can say. And where
        # a weight differs, other states alone would look like an offset.
        far = a.errors * np.minimum(np.abs(apart), a.units)
        for terms in (far, gaps * (np.abs(misses) > SOLID) * apart):
            doubt = np.hypot(doubt, np.linalg.norm(terms, axis=1))
        starts = a.starts, gains[own] * b.starts
        scatter = np.hypot(*(each.std(axis=0) / len(each) ** 0.5 for each in starts))
        shifts = starts[0].mean(axis=0) - starts[1].mean(axis=0)
        rest = _equations(self._eye[own] * a.units, shifts, scatter + LEAST_ERROR * a.units[own])
        return [_equations(a.weights * a.units, missed, doubt), rest]

    def fitted(
        self, gains: Values, offsets: Values, free: Free, with_starts: bool, least: float
    ) -> tuple[Values, Values, float]:
        """Better `gains` and `offsets`, and their misfit. A log of a gain below `least` is dropped,
        and an offset below twice as many deviations."""
        a, own, used = self._a, self._channels, slice(2 if with_starts else 1)
        logs, errors = _solved(np.vstack(self._for_gains()[used]), np.log(gains), free, least)
        rounded = list(map(plainest, np.exp(logs), np.exp(logs) * errors))
        gains = np.where(errors > 0, rounded, gains)
        # A channel that starts far from 0 tells its gain exactly, if it has no offset.
        with np.errstate(all="ignore"):
            mean = a.starts.mean(axis=0)
            scatter = a.starts.std(axis=0) / np.abs(mean) * (2 / len(a.starts)) ** 0.5
            exact = np.log(mean / self._b.starts.mean(axis=0))
        is_sharper = (np.abs(exact - logs[own]) < 3 * errors[own]) & (scatter < errors[own])
        for n in np.flatnonzero(is_sharper):
            gains[n] = plainest(math.exp(exact[n]), math.exp(exact[n]) * scatter[n])
            errors[n] = scatter[n]
        equations = self._for_offsets(gains, errors)
        found, errors = _solved(np.vstack(equations[used]), offsets / a.units, free, 2 * least)
        rounded = list(map(plainest, found * a.units, errors * a.units / 3))
        offsets = np.where(errors > 0, rounded, offsets)
        misses = equations[0] @ np.append(offsets / a.units, -1)
        return gains, offsets, _misfit(self._weight_gaps(gains)[1]) + _misfit(misses)
