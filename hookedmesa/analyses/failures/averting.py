"""How late a failure can still be averted, found by branching from the episodes that failed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.analyses.failures.criteria import Criterion, Failed
from hookedmesa.analyses.failures.history import History, Places
from hookedmesa.analyses.failures.modes import is_commoner
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.record import Moment
from hookedmesa.envs.spaces import category_counts
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Affine, Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step
from hookedmesa.stats.ratios import ALPHA

LAGS, LONGEST_CHANGE, MOST_CHANGES = (4, 8, 16, 32, 64, 128, 256), 10, 16
# From the boldest change down: parts of half an action's range, or for a choice, steps.
NUDGES, HOLDS = (1.0, 0.5, 0.2), (LONGEST_CHANGE, 4, 1)
SOUND_MOMENTS, SEARCHED, CONFIRMING, FEWEST, MOST_TRIES = 8, 6, 16, 3, 2
# Of the episodes: what a change must save in the search, and on fresh ones.
SAVES, SAVES_FRESH = 0.6, 0.4


class _Change(NamedTuple):
    """For `steps`, `amount` is added to one `part` of the action, or is chosen there. A choice
    has a `column` in any mask."""

    part: int
    amount: float
    steps: int
    words: str
    edit: Intervention
    column: int | None = None


def _nudges(space: spaces.Box, names: list[str], actions: Tensor) -> Iterator[list[_Change]]:
    low, high = (torch.from_numpy(end.ravel().astype(float)) for end in (space.low, space.high))
    reach = (space.high - space.low).ravel() / 2
    reach = np.where(np.isfinite(reach), reach, 2 * actions.std(dim=0).numpy().ravel())
    for (part, name), (verb, sign) in product(enumerate(names), (("raising", 1), ("lowering", -1))):
        ladder, chosen = [], torch.arange(len(low)) == part
        for amount in (float(f"{sign * size * reach[part]:.2g}") for size in NUDGES):
            edit = Intervention(ACTION, Affine(torch.ones(len(low)), amount * chosen, (low, high)))
            words = f"{verb} {name} by {abs(amount):g}"
            ladder.append(_Change(part, amount, LONGEST_CHANGE, words, edit))
        yield ladder


def _holds(space: spaces.Space[Any], names: list[str]) -> Iterator[list[_Change]]:
    counts = category_counts(space) or [2] * len(names)
    for part, first in enumerate(np.resize(getattr(space, "start", 0), len(counts)).tolist()):
        for place, choice in enumerate(range(first, first + counts[part])):
            what = f"{names[part]} at {choice}" if space.shape else names[place]
            edit = Intervention(ACTION, Replace([part]), Constant(torch.tensor(choice)))
            column = sum(counts[:part]) + place
            yield [_Change(part, choice, steps, f"holding {what}", edit, column) for steps in HOLDS]


def _applies(ends: Int[Tensor, " episode"], column: int | None, step: Step) -> Bool[Tensor, " row"]:
    is_before = step.number < ends.to(step.rows.device)[step.rows]
    return is_before if column is None or step.mask is None else is_before & step.mask[:, column]


class Branching:
    """Its branches take about `steps` at the most, with the beginnings that they replay.

    Attributes:
        outlasts: By how many steps a branch must outlast its episode.
        changes: Each at the largest size that does no harm in sound states.
        trouble: Why it gave up, if it did.
    """

    def __init__(self, history: History, criterion: Criterion, steps: int) -> None:
        self.history, self._criterion, self._left = history, criterion, steps
        self.outlasts = max(history.shadow, 2 * LONGEST_CHANGE)
        self.trouble = "" if history.trial.env.repeats else "the environment does not repeat"
        self.changes = [] if self.trouble else self._harmless()

    def _moments(self, episodes: Places, steps: Places, ends: Places) -> list[Moment]:
        """Where a failure shows at once, a branch need only outlast the step at which it `ends`."""
        history, moments = self.history, []
        for episode, step, end in zip(episodes, steps, ends, strict=True):
            actions = history.actions[history.firsts[episode] :][:step].clone()
            cut = int(end + self.outlasts) if self._criterion.at_once else None
            moments.append(Moment(history.trial.seeds[episode], actions, cut))
        return moments

    def _before_end(self, episodes: Places, lag: int) -> list[Moment]:
        ends = self.history.lengths[episodes]
        return self._moments(episodes, np.maximum(ends - lag, 0), ends)

    def _survive(self, *jobs: tuple[_Change | None, Sequence[Moment]]) -> Float[np.ndarray, " job"]:
        """The share of each job's branches that do not fail."""
        arms, shares = [], []
        for change, moments in jobs:
            edits = []
            if change:
                ends = torch.tensor([len(each.actions) + change.steps for each in moments])
                edits.append(replace(change.edit, when=partial(_applies, ends, change.column)))
            arms.append(Arm(self.history.agent, seeds=moments, interventions=edits))
        # A branch that is cut has no readouts of its own, which is no news.
        played = play(arms, replace(self.history.trial, notes=[]), "Branching", tolerant=True)
        for (_, moments), endings in zip(jobs, played, strict=True):
            self._left -= int(endings.steps.sum())
            lasts = endings.steps >= [each.cut or np.inf for each in moments]
            is_whole = np.isfinite(endings.readouts["return"])
            shares.append((is_whole & (lasts | ~self._criterion.failed(endings))).mean())
        return np.array(shares)

    def _harmless(self) -> list[_Change]:
        history, at_once = self.history, self._criterion.at_once
        space, names = history.trial.env.action_space, action_names(history.trial.env)
        if isinstance(space, spaces.Box):
            every = list(_nudges(space, names, history.actions))
        else:
            every = list(_holds(space, names))
        drawn = np.random.default_rng(0).permutation(len(every))[:MOST_CHANGES]
        ladders, found = [every[n] for n in sorted(drawn)], list[_Change]()
        is_usable = history.sound_lengths > self.outlasts if at_once else ~history.failed
        if len(sound := np.flatnonzero(is_usable)) < SOUND_MOMENTS:
            return [ladder[1] for ladder in ladders]
        like = np.resize(history.lengths[history.failed], SOUND_MOMENTS) - self.outlasts
        episodes, steps = history.like_moments(like, sound)
        steps = steps.clip(0, np.maximum(history.sound_lengths[episodes] - self.outlasts - 1, 0))
        moments = self._moments(episodes, steps, steps)
        while ladders:
            shares = self._survive(*((ladder[0], moments) for ladder in ladders))
            is_safe = shares >= 1 - 1 / SOUND_MOMENTS
            found += [ladder[0] for ladder in compress(ladders, is_safe)]
            ladders = [ladder[1:] for ladder in compress(ladders, ~is_safe) if ladder[1:]]
        return found

    def _working(
        self, change: _Change, episodes: Places, lags: list[int], least: float
    ) -> dict[int, float]:
        """Those of the `lags` at which it saves that share or more, each with its share."""
        shares = self._survive(*((change, self._before_end(episodes, lag)) for lag in lags))
        return {lag: float(own) for lag, own in zip(lags, shares, strict=True) if own >= least}

    def _saved_otherwise(self, change: _Change, moments: list[Moment]) -> int:
        """By the other changes in turn. In a chaotic task, any change averts most failures."""
        others = [each for each in self.changes if each is not change][: len(moments)]
        dealt = [moments[place :: len(others)] for place in range(len(others))]
        shares = self._survive(*zip(others, dealt, strict=True)) if others else np.zeros(0)
        return round(float(shares @ np.array([*map(len, dealt)])))

    def _told(self, change: _Change, lag: int, saves: float, fresh: Places) -> dict[str, Any]:
        count, steps = len(fresh), min(lag, int(np.median(self.history.lengths[fresh])))
        own, others = (
            round(saves * count),
            self._saved_otherwise(change, self._before_end(fresh, lag)),
        )
        stands_out = is_commoner(np.arange(count) < own, np.arange(count) < others, ALPHA)
        beside = f" Other changes avert it in {others or 'none'}" if self.changes[1:] else ""
        beside += beside and ("." if stands_out else ", so this one may be no better than any.")
        held, ahead = ("one step" if n == 1 else f"{n} steps" for n in (change.steps, steps))
        words = f"{change.words} for {held}"
        lasting = f", for {self.outlasts} steps at least," if self._criterion.at_once else ""
        return {"steps": steps, "saves": saves, "others": others / count, "change": words} | {
            "stands_out": stands_out,
            "action": {"index": change.part, "amount": change.amount, "steps": change.steps},
            "sentence": f"As late as {ahead} before the end, {words} averts it{lasting} in "
            f"{own} of {count} fresh episodes.{beside}",
        }

    def averted(self, members: Failed) -> dict[str, Any] | None:
        """A mode's `avoidable_until`. `others` is the share that the other changes save."""
        own = np.flatnonzero(members)
        searched, fresh = own[::2][:SEARCHED], own[1::2][:CONFIRMING]
        if len(fresh) < FEWEST or self.trouble or not self.changes:
            return None
        if self._survive((None, self._before_end(searched, LAGS[0]))).any():
            self.trouble = "an untouched branch did not fail as its episode had"
        typical, tries = np.median(self.history.lengths[own]), 0
        for earlier, lag in pairwise((0, *LAGS)):
            if self._left <= 0:
                self.trouble = "the budget ran out"
            if self.trouble or earlier >= typical or tries == MOST_TRIES:
                break
            moments = self._before_end(searched, lag)
            shares = self._survive(*((change, moments) for change in self.changes))
            if shares.max() < SAVES:
                continue
            change, tries = self.changes[shares.argmax()], tries + 1
            between = np.linspace(earlier, lag, 5)[1:-1].astype(int).tolist()
            latest = min(self._working(change, searched, between, SAVES), default=lag)
            if saved := self._working(change, fresh, sorted({latest, lag}), SAVES_FRESH):
                return self._told(change, *min(saved.items()), fresh)
        return None
