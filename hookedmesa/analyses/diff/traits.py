"""What the worse policy does differently: over its episodes, and in a given set of states."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int, Shaped
from scipy import fft

from hookedmesa.analyses.diff.course import ACTIONS, Played, is_speed
from hookedmesa.analyses.signals import is_reward_term
from hookedmesa.envs.protocol import Environment
from hookedmesa.reports.document import amounts, listing, percent
from hookedmesa.stats.bootstrap import allowing_undefined
from hookedmesa.stats.ratios import ALPHA, Estimate, Sample, differs, mean_estimate

REWARD, SPEED, STRIDE, SATURATION, JERK = "reward", "speed", "stride", "saturation", "jerk"
# The least difference that is worth telling, as a part of the larger value.
WORTH_TELLING = {SPEED: 0.01, STRIDE: 0.03, SATURATION: 0.1, JERK: 0.1}
# A period is clear if the actions correlate this much with those one period later, and most
# episodes' periods are within this part of their median.
CLEAR_PERIOD, STEADY_WITHIN = 0.25, 0.2
SHORTEST_PERIOD, FEWEST_PERIODS = 5, 3
# As parts of an action's range, and of all actions.
AT_A_LIMIT, FEW_AT_A_LIMIT = 0.01, 0.05
MOST_TERMS = 3
Scales = Float[np.ndarray, " _part"] | float
# Such an entry of `info` is summed already, and a sum of its values would mean nothing.
_RUNNING_TOTAL = re.compile(r"total|cum(ul|_)|episod|^ep_|^sum_|rew\w*_sum|so_far", re.IGNORECASE)


class Trait(NamedTuple):
    """A measure of each episode, with the two policies' `means` and the first less the second."""

    kind: str
    name: str
    means: tuple[float, float]
    difference: Estimate

    def to_json(self) -> dict[str, object]:
        difference = self.difference.columns("difference")
        return {"kind": self.kind, "name": self.name, "means": list(self.means), **difference}


def period_of(actions: Float[np.ndarray, "step part"]) -> float:
    """In steps, from the autocorrelation. NaN unless there is a clear one."""
    count = len(actions)
    if count < FEWEST_PERIODS * SHORTEST_PERIOD or not np.ptp(actions, axis=0).any():
        return np.nan
    power = np.abs(fft.rfft(actions - actions.mean(axis=0), 2 * count, axis=0)) ** 2
    alike = fft.irfft(power.sum(axis=1))[: count // FEWEST_PERIODS + 1]
    alike /= count - np.arange(len(alike))
    alike = np.where(np.minimum.accumulate(alike) < 0, alike / alike[0], 0)
    peaks = np.flatnonzero((alike[1:-1] > alike[:-2]) & (alike[1:-1] >= alike[2:])) + 1
    if not len(peaks) or alike[peaks].max() < CLEAR_PERIOD:
        return np.nan
    # Each multiple of a period is one too.
    period = peaks[alike[peaks] >= 0.8 * alike[peaks].max()][0]
    return float(period) if period >= SHORTEST_PERIOD else np.nan


def _measures(
    played: Played, names: Sequence[str], until: Int[np.ndarray, " episode"], env: Environment
) -> Iterator[tuple[tuple[str, str], Sample]]:
    for name in filterfalse(_RUNNING_TOTAL.search, filter(is_reward_term, names)):
        yield (REWARD, name), np.array([own.sum() for own in played.series(name, until)])
    if ACTIONS not in names or not isinstance(space := env.action_space, spaces.Box):
        return
    for name in [*filter(is_speed, names)][-1:]:
        yield (SPEED, name), np.array([own.mean() for own in played.series(name, until)])
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    actions = [own.clip(low, high) for own in played.series(ACTIONS, until)]
    slack = np.nan_to_num(AT_A_LIMIT * (high - low), posinf=0)
    limited = [((own <= low + slack) | (own >= high - slack)).mean() for own in actions]
    changes = [np.abs(np.diff(own, axis=0)).mean() if own[1:].size else np.nan for own in actions]
    periods = np.array([*map(period_of, actions)])
    with allowing_undefined():
        is_steady = np.abs(periods - (usual := np.nanmedian(periods))) <= STEADY_WITHIN * usual
    yield (STRIDE, "steps in a period of the actions"), np.where(is_steady, periods, np.nan)
    yield (SATURATION, "share of actions at a limit"), np.array(limited)
    yield (JERK, "change of an action in a step"), np.array(changes)


def traits_of(
    both: Sequence[Played], until: Int[np.ndarray, "2 episode"], env: Environment
) -> list[Trait]:
    """Those that really differ, over each episode's first steps. Tests allow for their number."""
    names = list(dict.fromkeys(entry.name for each in both for entry in each.course.entries))
    ours, theirs = (dict(_measures(e, names, own, env)) for e, own in zip(both, until, strict=True))
    found, alpha = [], ALPHA / max(1, len(ours))
    for kind, name in ours:
        values = np.array([ours[kind, name], theirs[kind, name]], float)
        values = values[:, np.isfinite(values).all(axis=0)]
        is_measured = values.shape[1] >= max(2, until.shape[1] / 2)
        if not (is_measured and differs(values[0], values[1], alpha)):
            continue
        first, second = values.mean(axis=1).tolist()
        larger = max(abs(first), abs(second))
        # A velocity is no speed of travel unless it keeps its sign.
        least = {SPEED: values.std(axis=1).min(), SATURATION: FEW_AT_A_LIMIT}.get(kind, 0)
        if larger > least and abs(first - second) >= WORTH_TELLING.get(kind, 0) * larger:
            difference = mean_estimate(values[0] - values[1], alpha)
            found.append(Trait(kind, name, (first, second), difference))
    return found


def _habit(trait: Trait, travels: bool) -> str:
    other, own = trait.means
    is_more, figures = abs(own) > abs(other), " against ".join(amounts(own, other))
    more = "more" if is_more else "less"
    if trait.kind == SPEED:
        pace = "is faster" if is_more else "is slower"
        return f"{'goes the other way' if own * other < 0 else pace} ({trait.name} {figures})"
    if trait.kind == STRIDE:
        verb = "strides" if travels else "repeats its actions"
        return f"{verb} {'less' if is_more else 'more'} often (in steps, every {figures})"
    if trait.kind == SATURATION:
        return f"saturates {more} ({percent(own)} of its actions against {percent(other)})"
    return f"acts {more} jerkily (a change of {figures} per step)"


def traits_in_words(traits: Sequence[Trait], names: Sequence[str], when: str, travels: bool) -> str:
    said, (better, worse) = [], names
    if habits := [_habit(trait, travels) for trait in traits if trait.kind != REWARD]:
        said.append(f"Compared with {better}{when}, {worse} {listing(habits)}.")
    terms = [trait for trait in traits if trait.kind == REWARD]
    terms.sort(key=lambda trait: -abs(trait.difference.value))
    if paid := [f"{term.name} {' against '.join(amounts(*term.means))}" for term in terms]:
        whose = f"{better} against {worse}, per episode{when}"
        said.append(f"Reward terms, {whose}: {listing(paid, MOST_TERMS)}.")
    return " ".join(said)


def _choices(actions: Shaped[np.ndarray, "2 row part"], names: Sequence[str], better: str) -> str:
    part = int((actions[0] != actions[1]).mean(axis=0).argmax())
    picks = Counter(map(tuple, actions[::-1, :, part].T.astype(int).tolist()))
    own, other = max((pair for pair in picks if pair[0] != pair[1]), key=picks.__getitem__)
    often, reverse = (picks[pair] / actions.shape[1] for pair in ((own, other), (other, own)))
    if actions.shape[2] > 1:
        said = f"sets {names[part]} to {own} where {better} sets it to {other}"
    else:
        named = {int(re.findall(r"-?\d+", name)[0]): name for name in names}
        first, second = (named.get(choice, f"action {choice}") for choice in (own, other))
        said = f"picks {first} where {better} picks {second}"
    also = f", and the reverse in {percent(reverse)}" if reverse > often / 4 else ""
    return f"{said} in {percent(often)} of states{also}"


def _numbers(
    actions: Float[np.ndarray, "2 row part"], names: Sequence[str], better: str, scales: Scales
) -> str:
    apart = np.abs(actions[1] - actions[0]).mean(axis=0)
    part = int((apart / scales).argmax())
    other, own = actions[..., part]
    shift, growth = float((own - other).mean()), float((abs(own) - abs(other)).mean())
    # A mean tells of the difference only if most of that goes one way.
    if abs(shift) >= 0.6 * apart[part] and abs(shift) >= abs(growth) - 1e-9:
        way = "higher" if shift > 0 else "lower"
        return f"sets {names[part]} {way} than {better} does, by {abs(shift):.2g} on average"
    if abs(growth) >= 0.6 * apart[part]:
        way = "further from" if growth > 0 else "nearer to"
        return f"sets {names[part]} {way} 0 than {better} does, by {abs(growth):.2g} on average"
    if (opposed := float((own * other < 0).mean())) >= 1 / 3:
        return f"gives {names[part]} the opposite sign in {percent(opposed)} of states"
    return f"sets {names[part]} now higher and now lower than {better}, by {apart[part]:.2g}"


def acts_otherwise(
    actions: Shaped[np.ndarray, "2 row part"],
    discrete: bool,
    names: Sequence[str],
    better: str,
    scales: Scales = 1.0,
) -> str | None:
    """What the second policy does in some states, with the action on which they differ most."""
    if np.allclose(actions[0], actions[1], rtol=0, atol=1e-4):
        return None
    return (
        _choices(actions, names, better) if discrete else _numbers(actions, names, better, scales)
    )
