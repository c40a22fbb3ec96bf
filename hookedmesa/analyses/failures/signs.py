"""What foretells a way of failing: a kind of start, and the first thing to depart.

Each is fitted on the even episodes, and told of only if it holds on the odd ones.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from hookedmesa.analyses.failures.criteria import Failed
from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.modes import CHANCE, is_commoner, marks_any_end, tiers
from hookedmesa.analyses.rules import Clause, Rule, Thresholds
from hookedmesa.analyses.signals import Signals
from hookedmesa.reports.document import percent

LAGS = (1, 2, 3, 5, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300, 450, 700)
# The first is longer than a stride, or the phase at which a walker trips would pass for a sign.
WINDOWS = (100, 10)
MOST_FAILURES, MOMENTS_FOR_EACH, MOST_TRIED, FEWEST = 200, 4, 3, 4
# A sign is seen in at most this share of sound moments, and in so much more of the failures.
MOST_IN_SOUND, LEAD_ON_FIT, LEAD_ON_FRESH = 0.2, 0.55, 0.4
# Rows of the history.
Windows = Int[np.ndarray, "_moment step"]


class Start(NamedTuple):
    """On fresh episodes: the share that fails in this way `inside` the rule and `outside` it."""

    rule: Rule
    inside: float
    outside: float

    def to_json(self, signals: Signals) -> dict[str, Any]:
        condition, rule = self.rule.words(signals, ""), self.rule.to_json(signals)
        sentence = (
            f"It follows {percent(self.inside)} of the starts with {condition}, and "
            f"{percent(self.outside)} of the others."
        )
        return self._asdict() | {"rule": rule, "condition": condition, "sentence": sentence}


class LeadUp(NamedTuple):
    """On fresh episodes: the typical `steps` from the sign to the end, and the share of the
    failures and of like moments of sound episodes that show it."""

    clause: Clause
    steps: int
    from_start: bool
    in_failures: float
    in_sound: float
    compared_with: str

    def to_json(self, signals: Signals) -> dict[str, Any]:
        condition, clause = self.clause.words(signals, ""), self.clause.to_json(signals)
        ahead = f"about {self.steps:,} steps earlier"
        when = ahead if self.steps > 1 else "only at the last step"
        when = f"from the very start, {ahead}" if self.from_start else when
        figures = {name: value for name, value in self._asdict().items() if name != "clause"}
        sentence = f"The first sign is {condition}, {when}."
        return figures | clause | {"rule": [clause], "condition": condition, "sentence": sentence}


def start_of(history: History, members: Failed) -> Start | None:
    starts, columns = history.table[history.firsts].astype(float), tiers(history.signals)
    fitter, fresh = Thresholds(starts[::2], margin=1), members[1::2]
    for own in columns if 0 < members[::2].mean() < 1 else ():
        if (rule := fitter.box(members[::2].astype(float), own)) is None:
            continue
        holds = rule.holds(starts[1::2])
        if is_commoner(fresh[holds], fresh[~holds], CHANCE / len(columns)):
            start = Start(rule, fresh[holds].mean(), fresh[~holds].mean())
            if start.inside >= min(2 * start.outside, start.outside + 0.3):
                return start
    return None


class _Comparison:
    """Half of a mode's failures, against like moments of half of the sound episodes."""

    def __init__(self, history: History, members: Failed, half: int, width: int) -> None:
        own = np.arange(half, len(members), 2)
        self.history, self.width, self.at = history, width, lru_cache(1)(self._at)
        self.failures = own[members[own]][:MOST_FAILURES]
        self.sound = own[history.sound_lengths[own] > 0]

    def _at(self, lag: int) -> tuple[Windows, Windows]:
        """Up to `lag` steps before each failure's end, and up to like moments."""
        history, back = self.history, np.arange(self.width)[::-1]
        lasts = np.maximum(history.lengths[self.failures] - lag, 0)
        like = history.like_moments(np.tile(lasts, MOMENTS_FOR_EACH), self.sound)
        own, sound = (
            history.firsts[episodes, None] + np.maximum(steps[:, None] - back, 0)
            for episodes, steps in ((self.failures, lasts), like)
        )
        return own, sound

    def signs(self, lag: int, columns: list[int]) -> Iterator[tuple[Clause, float]]:
        """Those that stand out by then, and by how much."""
        own, sound = (self.history.table[rows] for rows in self.at(lag))
        target = (np.arange(len(own) + len(sound)) < len(own)).astype(float)
        for below, extreme in ((True, np.min), (False, np.max)):
            table = np.vstack([extreme(own, axis=1), extreme(sound, axis=1)]).astype(float)
            for _, clause in Thresholds(table, margin=0).splits(target, columns):
                seen, falsely = (part.mean() for part in np.split(clause.holds(table), [len(own)]))
                stands_out = falsely <= MOST_IN_SOUND and seen - falsely >= LEAD_ON_FIT
                if stands_out and clause.below == below:
                    yield clause, seen - falsely

    def measured(self, clause: Clause, lag: int) -> LeadUp:
        def holds(rows: np.ndarray | slice) -> np.ndarray:
            return np.asarray((history.table[rows, column] < threshold) == below)

        history, (column, below, threshold), (own, sound) = self.history, clause, self.at(lag)
        seen, falsely = holds(own).any(axis=1), holds(sound).any(axis=1)
        episodes, onsets = self.failures[seen], []
        for first, rows in zip(history.firsts[episodes], own[seen], strict=True):
            # It may have held since before the window.
            without = np.flatnonzero(~holds(slice(first, rows[holds(rows).argmax()])))
            onsets.append(without.max(initial=-1) + 1)
        typical = int(np.median(history.lengths[episodes] - onsets)) if onsets else 0
        # Before the next lag, it is no commoner in failures than elsewhere.
        most = next((each for each in LAGS if each > lag), typical)
        from_start = bool(onsets and np.median(onsets) == 0 and typical <= most)
        others = "sound episodes" if history.has_sound else "episodes that were not yet failing"
        return LeadUp(clause, min(typical, most), from_start, seen.mean(), falsely.mean(), others)

    def rules_out_chance(self, sign: LeadUp) -> bool:
        # The moments come from few episodes, so they count as no more than those.
        moments = min(len(self.sound), MOMENTS_FOR_EACH * len(self.failures))
        sides = (sign.in_failures, len(self.failures)), (sign.in_sound, moments)
        seen, falsely = (np.arange(count) < round(share * count) for share, count in sides)
        return is_commoner(seen, falsely, CHANCE / MOST_TRIED)


def _earliest(fit: _Comparison, columns: list[int]) -> list[tuple[Clause, int]]:
    """The best few signs, each with a lag by which it shows. A sign stays until the end is near."""
    longest, before = np.quantile(fit.history.lengths[fit.failures], 0.9), None
    best: dict[tuple[int, bool], tuple[float, Clause, int]] = {}
    for lag in (lag for lag in LAGS if lag < 1.5 * longest):
        signs = dict(fit.signs(lag, columns))
        for clause, lead in signs.items():
            if before is None or clause[:2] in before:
                # Of signs that are about as early, the clearest is the best account.
                own = fit.measured(clause, lag).steps * lead**2, clause, lag
                best[clause[:2]] = max(own, best.get(clause[:2], own))
        before = {clause[:2] for clause in signs}
    return [(clause, lag) for _, clause, lag in sorted(best.values(), reverse=True)[:MOST_TRIED]]


def lead_up_of(history: History, members: Failed) -> LeadUp | None:
    for columns in tiers(history.signals):
        for width in WINDOWS:
            fit, fresh = (_Comparison(history, members, half, width) for half in (0, 1))
            if min(map(len, (fit.failures, fit.sound, fresh.failures, fresh.sound))) < FEWEST:
                return None
            for clause, lag in _earliest(fit, columns):
                found = fresh.measured(clause, lag)
                is_clear = found.in_failures - found.in_sound >= LEAD_ON_FRESH
                if is_clear and fresh.rules_out_chance(found):
                    return found
    return None


def foretells_any_end(history: History, members: Failed, sign: LeadUp) -> bool:
    """Whether it only shows that the end is near, in a task that ends sound episodes early too."""
    lasts, back = history.firsts + history.lengths - 1, np.arange(max(sign.steps, 1))
    rows = np.maximum(lasts[:, None] - back, history.firsts[:, None])
    seen = sign.clause.holds(history.table)[rows].any(axis=1)
    is_fresh, is_sound = (
        np.arange(len(seen)) % 2 == 1,
        ~(history.failed | history.endings.timed_out),
    )
    return marks_any_end(seen[members & is_fresh], seen[is_sound & is_fresh])
