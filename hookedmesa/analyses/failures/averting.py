"""How late a failure can still be averted, found by branching from the episodes that failed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.analyses.failures.criteria import Failed
from hookedmesa.analyses.failures.history import History, Places
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.record import Moment
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Affine, Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step

LAGS, LONGEST_CHANGE, MOST_CHANGES = (4, 8, 16, 32, 64, 128, 256), 10, 16
# From the boldest change down: parts of half an action's range, or for a choice, steps.
NUDGES, HOLDS = (1.0, 0.5, 0.2), (LONGEST_CHANGE, 4, 1)
SOUND_MOMENTS, SEARCHED, CONFIRMING, FEWEST, MOST_TRIES = 8, 6, 16, 3, 2
# Of the episodes: what a change must save in the search, and on fresh ones.
SAVES, SAVES_FRESH = 0.6, 0.4


class Change(NamedTuple):
    """For `steps`, `amount` is added to one `part` of the action, or is chosen there."""

    part: int
    amount: float
    steps: int


class Averted(NamedTuple):
    """`steps` before the end, the change `saves` that share of so many fresh `episodes`, where the
    other changes saved `others` in the search. Untouched, each fails as it did. A saved one
    `outlasts` its episode by so many steps, or with None was run to its end."""

    steps: int
    change: Change
    words: str
    saves: float
    episodes: int
    others: float
    outlasts: int | None


@dataclass(frozen=True)
class _Before:
    ends: Int[Tensor, " episode"]

    def __call__(self, step: Step) -> Bool[Tensor, " row"]:
        return step.number < self.ends.to(step.rows.device)[step.rows]


class Branching:
    """Its branches take about `steps` at the most, with the beginnings that they replay.

    Attributes:
        changes: Each at the largest size that does no harm in sound states.
        trouble: Why it gave up, if it did.
    """

    def __init__(self, history: History, steps: int) -> None:
        assert history.criterion is not None
        self.history, self._criterion, self._left = history, history.criterion, steps
        self._space, self._names = history.trial.env.action_space, action_names(history.trial.env)
        self.trouble = "" if history.trial.env.repeats else "the environment does not repeat"
        self.changes = [] if self.trouble else self._harmless()

    def _ladders(self) -> list[list[Change]]:
        """Each direction of change, from its boldest size down."""
        space, actions = self._space, self.history.actions.reshape(len(self.history.actions), -1)
        if not isinstance(space, spaces.Box):
            choices = int(space.n) if isinstance(space, spaces.Discrete) else [2] * len(self._names)
            counts = np.ravel(getattr(space, "nvec", choices))
            firsts = np.broadcast_to(np.ravel(getattr(space, "start", 0)), counts.shape)
            return [
                [Change(part, int(firsts[part] + choice), steps) for steps in HOLDS]
                for part, count in enumerate(counts)
                for choice in range(count)
            ]
        reach = (space.high - space.low).ravel() / 2
        reach = np.where(np.isfinite(reach), reach, 2 * actions.std(dim=0).numpy())
        return [
            [Change(part, float(f"{sign * size * half:.2g}"), LONGEST_CHANGE) for size in NUDGES]
            for part, half in enumerate(reach)
            for sign in (1, -1)
        ]

    def _edit(self, change: Change, when: _Before) -> Intervention:
        if not isinstance(self._space, spaces.Box):
            return Intervention(
                ACTION, Replace([change.part]), Constant(torch.tensor(change.amount)), when
            )
        low, high = (
            torch.from_numpy(end.ravel().astype(float))
            for end in (self._space.low, self._space.high)
        )
        offset = change.amount * (torch.arange(len(low)) == change.part)
        return Intervention(ACTION, Affine(torch.ones(len(low)), offset, (low, high)), when=when)

    def _words(self, change: Change) -> str:
        span = f"for {change.steps} steps" if change.steps > 1 else "for one step"
        if isinstance(self._space, spaces.Discrete):
            return f"holding {self._names[int(change.amount - self._space.start)]} {span}"
        if not isinstance(self._space, spaces.Box):
            return f"holding {self._names[change.part]} at {change.amount:g} {span}"
        verb = "raising" if change.amount > 0 else "lowering"
        return f"{verb} {self._names[change.part]} by {abs(change.amount):g} {span}"

    def _survive(
        self, jobs: Sequence[tuple[Change | None, list[Moment]]]
    ) -> Float[np.ndarray, " job"]:
        """The share of each job's branches that do not fail."""
        arms = []
        for change, moments in jobs:
            ends = torch.tensor(
                [len(each.actions) + (change.steps if change else 0) for each in moments]
            )
            edits = [self._edit(change, _Before(ends))] if change else []
            arms.append(Arm(self.history.agent, seeds=moments, interventions=edits))
        # A branch that is cut has no readouts of its own, which is no news.
        played = play(arms, replace(self.history.trial, notes=[]), "Branching", tolerant=True)
        shares = []
        for (_, moments), endings in zip(jobs, played, strict=True):
            self._left -= int(endings.steps.sum())
            lasts = endings.steps >= [each.cut or np.inf for each in moments]
            is_whole = np.isfinite(endings.readouts["return"])
            shares.append((is_whole & (lasts | ~self._criterion.failed(endings))).mean())
        return np.array(shares)

    def _moments(self, episodes: Places, steps: Sequence[int], cuts: Sequence[int]) -> list[Moment]:
        """Where a failure shows at once, a branch need not be run to its end."""
        return [
            self.history.moment(episode, int(step), int(cut) if self._criterion.at_once else None)
            for episode, step, cut in zip(episodes, steps, cuts, strict=True)
        ]

    def _before_end(self, episodes: Places, lag: int) -> list[Moment]:
        ends = self.history.lengths[episodes]
        return self._moments(episodes, [*np.maximum(ends - lag, 0)], [*ends + self.outlasts])

    @property
    def outlasts(self) -> int:
        """By how many steps a branch must outlast its episode."""
        return max(self.history.shadow, 2 * LONGEST_CHANGE)

    def _harmless(self) -> list[Change]:
        history, ladders = self.history, self._ladders()
        ladders = [
            ladders[n]
            for n in sorted(np.random.default_rng(0).permutation(len(ladders))[:MOST_CHANGES])
        ]
        usable = history.sound_lengths > (self.outlasts if self._criterion.at_once else 0)
        sound = np.flatnonzero(usable & (self._criterion.at_once | ~history.failed))
        if len(sound) < SOUND_MOMENTS:
            return [ladder[1] for ladder in ladders]
        like = np.resize(history.lengths[history.failed], SOUND_MOMENTS) - self.outlasts
        episodes, steps = history.like_moments(like, sound)
        steps = np.clip(
            steps, 0, np.maximum(history.sound_lengths[episodes] - self.outlasts - 1, 0)
        )
        moments, found = self._moments(episodes, [*steps], [*steps + self.outlasts]), []
        while ladders:
            shares = self._survive([(ladder[0], moments) for ladder in ladders])
            is_safe = shares >= 1 - 1 / SOUND_MOMENTS
            found += [ladder[0] for ladder, safe in zip(ladders, is_safe, strict=True) if safe]
            ladders = [
                own[1:] for own, safe in zip(ladders, is_safe, strict=True) if own[1:] and not safe
            ]
        return found

    def _latest(self, change: Change, episodes: Places, earlier: int, lag: int) -> int:
        """From `lag`, at which it works, towards the lag before it, at which nothing did."""
        lags = np.unique(np.linspace(earlier, lag, 5)[1:-1].round().astype(int)).tolist()
        shares = self._survive([(change, self._before_end(episodes, each)) for each in lags])
        return min(
            [lag, *(each for each, share in zip(lags, shares, strict=True) if share >= SAVES)]
        )

    def averted(self, members: Failed) -> Averted | None:
        own = np.flatnonzero(members)
        searched, fresh = own[::2][:SEARCHED], own[1::2][:CONFIRMING]
        if len(fresh) < FEWEST or self.trouble or not self.changes:
            return None
        if self._survive([(None, self._before_end(searched, LAGS[0]))]).any():
            self.trouble = "an untouched branch did not fail as its episode had"
        typical, tries = np.median(self.history.lengths[own]), 0
        for earlier, lag in zip((0, *LAGS), LAGS, strict=False):
            if self._left <= 0:
                self.trouble = "the budget ran out"
            if self.trouble or earlier >= typical or tries == MOST_TRIES:
                break
            moments = self._before_end(searched, lag)
            shares = self._survive([(change, moments) for change in self.changes])
            if shares.max() < SAVES:
                continue
            change, tries = self.changes[shares.argmax()], tries + 1
            lags = sorted({self._latest(change, searched, earlier, lag), lag})
            saved = self._survive([(change, self._before_end(fresh, each)) for each in lags])
            others = float((shares.sum() - shares.max()) / max(1, len(shares) - 1))
            for each, share in zip(lags, saved.tolist(), strict=True):
                if share >= SAVES_FRESH:
                    outlasts = self.outlasts if self._criterion.at_once else None
                    words, late = self._words(change), min(each, int(typical))
                    return Averted(late, change, words, share, len(fresh), others, outlasts)
        return None
