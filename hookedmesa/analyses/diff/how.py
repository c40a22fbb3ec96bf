"""How the worse policy loses, before where: by failing, or by earning less while alive."""

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.course import EARNED, is_speed
from hookedmesa.analyses.diff.traits import traits_in_words, traits_of
from hookedmesa.analyses.failures.criteria import Criterion, criterion_for
from hookedmesa.analyses.failures.modes import Modes
from hookedmesa.analyses.rates import failure_columns, share_of
from hookedmesa.episodes.endings import Endings
from hookedmesa.reports.document import amounts, percent, share_with_interval
from hookedmesa.stats.bootstrap import allowing_undefined
from hookedmesa.stats.ratios import ALPHA, Sample, differs, mean_estimate, ratio_estimate

# Fewer seeds on which neither policy fails cannot stand for the others.
FEWEST_SOUND = 5


def _rates_differ(failed: Bool[np.ndarray, "2 episode"]) -> bool:
    """By McNemar's exact test."""
    alone = (failed & ~failed[::-1]).sum(axis=1)
    return bool(alone.any() and 2 * special.bdtr(alone.min(), int(alone.sum()), 0.5) < ALPHA)


class How:
    """From the episodes that settled the gap. Whatever comes in twos has the better policy first.

    Attributes:
        subject: The policy whose failures are told: the worse, unless the better fails more.
        modes: Its ways of failing.
    """

    def __init__(self, compared: Comparison, criterion: Criterion | None) -> None:
        self._compared, self._trial = compared, compared.hybrids.trial
        endings = [Endings.joined([each.endings for each in own]) for own in compared.played]
        self.criterion = criterion = criterion or criterion_for(self._trial, endings)
        self.failed = np.zeros(compared.steps.shape, bool)
        if criterion:
            self.failed = np.array([criterion.failed(own) for own in endings])
        is_better = self.failed[0].sum() > self.failed[1].sum() and _rates_differ(self.failed)
        self.subject = side = int(self.failed[1].any() and not is_better)
        self.modes: Modes | None = None
        if criterion and self.failed.any():
            agent, seen = compared.hybrids.sides[side], compared.hybrids.visits.surveys[side].steps
            self.modes = Modes.sampled(agent, self._trial, endings[side], criterion, seen)

        # A short episode is unlike a long one in many ways, so only like steps are compared.
        steps, self._is_cut = compared.steps.astype(int), self._cuts(compared.steps)
        shared = np.where(self._is_cut, steps - 1, steps).min(axis=0)
        self._until: Int[np.ndarray, "2 seed"] = np.where(self._is_cut.any(axis=0), shared, steps)
        surveyed = [own[-1] for own in compared.played]
        until = self._until[:, -len(compared.searched) :].clip(min=1)
        with allowing_undefined():
            self.traits = traits_of(surveyed, until, self._trial.env)
        self._travels = any(is_speed(entry.name) for entry in surveyed[0].course.entries)

    def _cuts(self, steps: Float[np.ndarray, "2 seed"]) -> Bool[np.ndarray, "2 seed"]:
        """The failures that ended their episodes."""
        at_once = self.criterion is not None and self.criterion.at_once
        is_shorter = steps[self.failed].max(initial=0) < steps[~self.failed].min(initial=np.inf)
        return self.failed & bool(at_once or (is_shorter and not self.failed.all()))

    @cached_property
    def alive(self) -> Sample:
        """The part of each seed's gap that is not from failing.

        Where an episode lasts its full length unless it fails, that is the gap in what is earned
        before either policy fails. Elsewhere a failure forfeits more than its remaining steps, and
        it is the gap on the seeds on which neither fails.
        """
        compared, sound = self._compared, ~(self.failed[0] | self.failed[1])
        survives = (compared.steps[~self._is_cut] == compared.steps.max()).all()
        if not (survives and self._is_cut.any() and self._trial.judged_on == "return"):
            if sound.sum() < FEWEST_SOUND:
                # Where both fail and neither is cut short by it, failing makes none of the gap.
                is_alike = (self.failed[0] == self.failed[1]) & ~self._is_cut.any(axis=0)
                return np.where(is_alike, compared.gaps, 0.0)
            # These have the sound seeds' mean, and a spread that gives its error.
            mean = compared.gaps[sound].mean()
            return np.asarray(np.where(sound, mean + (compared.gaps - mean) / sound.mean(), mean))
        earned = []
        for own, until in zip(compared.played, self._until, strict=True):
            rewards = [series for each in own for series in each.series(EARNED)]
            earned.append([row[:end].sum() for row, end in zip(rewards, until, strict=True)])
        apart = compared.hybrids.sign * np.subtract(earned[0], earned[1])
        return np.where(sound, compared.gaps, apart)

    @cached_property
    def _split(self) -> dict[str, float]:
        gaps = self._compared.gaps
        found = mean_estimate(gaps - self.alive).columns("failing")
        found |= mean_estimate(self.alive).columns("alive")
        return found | ratio_estimate(gaps - self.alive, gaps).columns("failing_share")

    @property
    def is_by_failing(self) -> bool:
        """Whether most of a real gap is clearly from the worse policy's failing more often."""
        fails_more = self.subject == 1 and _rates_differ(self.failed)
        return self._compared.is_real and fails_more and self._split["failing_share_low"] > 0.5

    def failures(self) -> str:
        """Such as "B falls in 97% of episodes (A in none), always the same way: ..."."""
        if self.criterion is None:
            return ""
        if self.modes is None:
            return f"Neither {self.criterion.verb}."
        names, side = self._compared.names, self.subject
        own, other = share_of(self.failed[side]), share_of(self.failed[1 - side])
        is_clear = own == other or _rates_differ(self.failed)
        beside = f"{names[1 - side]} in {other}{'' if is_clear else ', which may be chance'}"
        fails = f"{names[side]} {self.criterion.verb} in {own} of episodes"
        return f"{fails} ({beside}){self.modes.how()}.{self._sooner()}"

    def _sooner(self) -> str:
        """Where both mostly fail, their rates say little."""
        steps = self._compared.steps[:, self._is_cut.all(axis=0)]
        if steps.shape[1] < len(self._compared.gaps) / 2 or not differs(steps[0], steps[1]):
            return ""
        means = steps.mean(axis=1)
        sooner, later = amounts(means.min().round(), means.max().round())
        name = self._compared.names[1 if means[1] < means[0] else 0]
        return f" {name} does so sooner, after {sooner} steps against {later}."

    def split(self) -> str:
        if self.modes is None:
            return ""
        if not self._compared.is_real:
            alive, names = mean_estimate(self.alive), self._compared.names
            said = f"Apart from failures, {names[alive.value < 0]} is ahead by "
            return f"{said}{amounts(abs(alive.value))[0]}." if alive.low * alive.high > 0 else ""
        share, rest = self._split["failing_share"], "the seeds on which both end alike"
        if (self._trial.judged_on, self._trial.direction()) == ("return", 1):
            rest = "earning less while alive"
        if abs(self.alive.mean()) <= 1e-9 * self._compared.gap.value:
            return "The whole gap is from failing."
        if share <= 0:
            most = self._split["failing_share_high"]
            part = f"at most {percent(most)} of it" if most > 0 else "none of it"
            return f"The gap is from {rest}: failing makes {part}."
        said = f"Failing makes {share_with_interval(self._split, 'failing_share')} of the gap"
        if self._split["alive_low"] > 0:
            return f"{said}, and the rest is from {rest}."
        ahead = f"apart from failures, {self._compared.names[1]} is ahead"
        return f"{said}: {ahead}." if self._split["alive_high"] < 0 else f"{said}."

    def habits(self) -> str:
        when = " while both are alive" if self._is_cut.any() else ""
        return traits_in_words(self.traits, self._compared.names, when, self._travels)

    def to_json(self) -> dict[str, object]:
        found: dict[str, object] = {"names": list(self._compared.names)}
        found["failure"] = self.criterion and self.criterion.to_json()
        if self.criterion:
            found["failure_rates"] = [failure_columns(own) for own in self.failed]
            modes, name = self.modes, self._compared.names[self.subject]
            ways = [(each.share, modes.ending(each)) for each in modes.found] if modes else []
            found |= self._split
            found["modes"] = [{"policy": name, "share": share, "ending": e} for share, e in ways]
        return found | {"traits": [each.to_json() for each in self.traits], "habits": self.habits()}
