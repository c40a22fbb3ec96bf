"""Whether two places' starts, dynamics and rewards differ, once their channels are lined up."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hookedmesa.analyses.transfer.places import ByChannel, Responses, standardised, unexplained
from hookedmesa.analyses.transfer.scaling import plainest

# In standard errors, allowing for the many channels that are tested.
CLEAR_START, CLEAR_DYNAMICS = 4.5, 6.0
# Two replays have parted once a channel differs by this share of its usual move.
PARTED, CURVES = 2e-3, 96
ByEpisode = Float[np.ndarray, "_episode value"]


def _apart(first: ByEpisode, second: ByEpisode) -> Float[np.ndarray, " value"]:
    """How many standard errors lie between their means."""
    error = np.sqrt(first.var(axis=0) / len(first) + second.var(axis=0) / len(second))
    return np.asarray(np.abs(first.mean(axis=0) - second.mean(axis=0)) / (error + 1e-4))


def start_gaps(first: Responses, second: Responses) -> ByChannel:
    """Above 1 for each channel whose first value differs, in its mean or its spread."""
    unit = np.vstack([first.before, second.before]).std(axis=0) + 1e-9
    a, b = first.starts / unit, second.starts / unit
    spreads = (np.abs(each - each.mean(axis=0)) for each in (a, b))
    return np.asarray(np.maximum(_apart(a, b), _apart(*spreads)) / CLEAR_START)


class _Steps:
    """Those of both places, for one model of both. It reads `curved`: the states and actions, any
    `extra` columns, and random curves of those."""

    def __init__(self, first: Responses, second: Responses, *extra: np.ndarray) -> None:
        self._both, random = (first, second), np.random.default_rng(0)
        given = np.vstack([np.hstack([own.before, own.acted[own.alive]]) for own in self._both])
        self.plain = standardised(np.hstack([given, *extra]))
        live = max(1, self.plain.any(axis=0).sum())
        mixed = self.plain @ random.normal(0, live**-0.5, (self.plain.shape[1], CURVES))
        self.curved = np.hstack([self.plain, np.tanh(mixed + random.normal(0, 1, CURVES))])

    def by_place(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The means of each place's rows, and whether they clearly differ."""
        a, b = np.split(rows, [len(self._both[0].before)])
        apart = _apart(self._both[0].by_episode(a), self._both[1].by_episode(b))
        return a.mean(axis=0), b.mean(axis=0), apart > CLEAR_DYNAMICS

    def gap(self, errors: Float[np.ndarray, " row"]) -> float:
        """By how much the model's errors depend on the place, or 0 unless they clearly do."""
        given = np.column_stack([np.ones(len(errors)), self.plain[:, self.plain.any(axis=0)]])
        a, b, is_clear = self.by_place(errors[:, None] * given)
        return float(np.abs(a - b).max()) if is_clear.any() else 0.0

    def noise_gaps(self, errors: Float[np.ndarray, "row value"]) -> Float[np.ndarray, " value"]:
        """Likewise for their sizes: noise that one place has and the other lacks moves no mean."""
        a, b, is_clear = self.by_place(np.abs(errors))
        is_noisier = is_clear & (np.maximum(a, b) + 0.02 > 1.7 * (np.minimum(a, b) + 0.02))
        return np.asarray(np.abs(a - b) * is_noisier)


def dynamics_gaps(first: Responses, second: Responses) -> ByChannel:
    """0 for each channel that moves alike from like states, and else by how much it does not."""
    # States that only the second place reaches would drown the others, if it is unstable.
    low, high = first.before.min(axis=0), first.before.max(axis=0)
    is_beyond = ((np.abs(second.seen - (low + high) / 2) > high - low) & (high > low)).any(axis=2)
    within = replace(second, seen=np.where(is_beyond[:, :, None], np.nan, second.seen))
    second = within if within.alive.sum() > 0.15 * second.alive.sum() else second
    steps = _Steps(first, second)
    errors = unexplained(standardised(np.vstack([first.moves, second.moves])), steps.curved)
    sizes = np.array([steps.gap(column) for column in errors.T])
    return np.asarray(np.maximum(sizes * (sizes > 0.01), steps.noise_gaps(errors)))


class Pay(NamedTuple):
    """A step's reward in the second place is `gain` times the first's, plus `offset`, if `fits`."""

    gain: float = 1.0
    offset: float = 0.0
    fits: bool = True


def pay_of(first: Responses, second: Responses) -> Pay:
    """For places whose dynamics are alike."""
    a, b = first.rewards[first.alive], second.rewards[second.alive]
    if min(len(a), len(b)) < 2 * CURVES:
        return Pay()
    if not (np.ptp(a) and np.ptp(b)):
        gain, fits = b.mean() / a.mean() if a.mean() * b.mean() > 0 else 1.0, np.ptp(a) == np.ptp(b)
        return Pay(plainest(gain, 0), plainest(b.mean() - gain * a.mean(), 0), bool(fits))
    steps = _Steps(first, second, np.vstack([first.moves, second.moves]))
    curved = np.hstack([steps.curved, steps.plain**2])

    def errors(converted: np.ndarray) -> Float[np.ndarray, "row 1"]:
        return unexplained(standardised(np.append(a, converted)[:, None]), curved)

    if steps.gap(errors(b)[:, 0]) <= 0.02:
        return Pay()
    # The conversion under which one model's errors are alike in both places, in all kinds of state.
    paid, is_second = np.append(a, b), np.arange(len(curved)) >= len(a)
    left = unexplained(np.column_stack([paid * ~is_second, paid * is_second, is_second]), curved)
    contrast = np.where(is_second, 1 / len(b), -1 / len(a))
    apart = np.vstack([contrast * curved.T, contrast]) @ left
    scale = np.linalg.lstsq(apart[:, 1:], -apart[:, 0])[0][0]
    for gain in (plainest(1 / scale, share / scale) for share in (0.06, 0.02, 0.002) if scale > 0):
        [shift] = np.linalg.lstsq(apart[:, 2:], -apart[:, 0] - apart[:, 1] / gain)[0]
        for offset in (0.0, plainest(-shift * gain, 0.01 * b.std())):
            # Any gain fits the mean of a reward that is luck, but a true one scales the luck too.
            own = errors((b - offset) / gain)
            if steps.gap(own[:, 0]) <= 0.02 and not steps.noise_gaps(own).any():
                return Pay(gain, offset)
    return Pay(fits=False)


def exact_pay(first: Float[np.ndarray, " step"], second: Float[np.ndarray, " step"]) -> Pay:
    """From the rewards for the very same steps."""
    gain, size = 1.0, np.abs(second).mean()
    if first.std() > 1e-6 * np.abs(first).mean():
        gain = float(np.polyfit(first, second, 1)[0])
    elif first.mean() * second.mean() > 0:
        gain = float(second.mean() / first.mean())
    gain = plainest(gain, 2e-3 * abs(gain))
    offset = float((second - gain * first).mean())
    offset = plainest(offset, 1e-3 * size) if abs(offset) > 5e-3 * size else 0.0
    fits = gain > 0 and np.abs(gain * first + offset - second).mean() <= 0.01 * size
    return Pay(gain, offset) if fits else Pay(fits=False)


class Parting:
    """Where two replays from the same starts first differ.

    Attributes:
        steps: For each episode, the step whose outcome differs, or -1.
        shares: Each channel's mean part in that first difference.
        paid: The two places' rewards for the steps before it.
    """

    def __init__(self, first: Responses, second: Responses) -> None:
        unit = first.moves.std(axis=0) + 3e-3 * np.abs(first.before).max(axis=0) + 1e-9
        gaps = np.nan_to_num(np.abs(first.seen - second.seen)[:, 1:] / unit)
        differs = (gaps > PARTED).any(axis=2)
        self.first, self.parted = first, differs.any(axis=1)
        self.steps: Int[np.ndarray, " episode"] = np.where(self.parted, differs.argmax(axis=1), -1)
        sizes = gaps[self.parted, self.steps[self.parted]] ** 2
        self.shares = (sizes / sizes.sum(axis=1, keepdims=True)).sum(axis=0) / max(len(sizes), 1)
        is_alike = (differs.cumsum(axis=1) == 0) & first.alive & second.alive
        self.paid = np.array([first.rewards[is_alike], second.rewards[is_alike]])
