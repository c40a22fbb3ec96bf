"""How each episode of a sweep began and ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log, Watcher
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, concatenated, mapped


def joined_steps(steps: Sequence[Step]) -> Step:
    """Their rows as one step, whose number means nothing."""
    rows = concatenated([step[1:7] for step in steps])
    infos = [info for step in steps for info in step.infos or [{}] * len(step.rows)]
    return Step(0, *rows)._replace(infos=infos)


@dataclass(frozen=True)
class Endings:
    """Each field has a row for each episode.

    Attributes:
        rewards: Those of the last steps.
        last: What came after the last action. Unless the log `sees_last`, only its `infos` do.
        before: What that action answered, if the log `sees_last`.
        first: What the first one did, likewise.
    """

    readouts: Readouts
    rewards: Float[np.ndarray, " episode"]
    timed_out: Bool[np.ndarray, " episode"]
    last: Step
    before: Step
    first: Step

    @property
    def seeds(self) -> Int[np.ndarray, " episode"]:
        return self.last.seeds.numpy()

    @property
    def steps(self) -> Int[np.ndarray, " episode"]:
        return self.readouts["steps"].astype(int)

    def __len__(self) -> int:
        return len(self.rewards)

    def only(self, rows: slice) -> Self:
        readouts = {name: column[rows] for name, column in self.readouts.items()}
        steps = (each.only(rows) for each in (self.last, self.before, self.first))
        return type(self)(readouts, self.rewards[rows], self.timed_out[rows], *steps)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        readouts, rewards, late, *steps = zip(*(vars(each).values() for each in parts), strict=True)
        arrays = np.concatenate(rewards), np.concatenate(late)
        return cls(join_readouts(readouts), *arrays, *map(joined_steps, steps))


class EndingLog(Log):
    """With `sees_last` it keeps three observations of each episode, and otherwise none."""

    def __init__(self, trial: Trial, sees_last: bool = False) -> None:
        super().__init__()
        self.sees_last, self._max_steps = sees_last, trial.env.max_steps

    def _kept(self, step: Step) -> Step:
        own = step._replace(obs=step.obs if self.sees_last else step.rows[:, None], mask=None)
        return Step(step.number, *mapped(Tensor.cpu, own[1:7]))._replace(infos=step.infos)

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.number == 0 and self.sees_last:
            self.entries.append((self._kept(step),))

    def ended(
        self,
        step: Step,
        rows: Int[Tensor, " ended"],
        reward: Float[Tensor, " row"],
        seen: Rows | None,
        batch: Batch,
    ) -> None:
        rows, late = rows.cpu(), batch.timed_out()
        if late is None:
            steps = batch.readouts().get("steps", torch.full_like(reward, step.number + 1))
            late = steps >= self._max_steps
        last = step._replace(obs=step.obs if seen is None else seen, infos=batch.infos())
        steps_kept = (self._kept(each).only(rows) for each in (last, step))
        self.entries.append((*steps_kept, reward.cpu()[rows], late.cpu()[rows].bool()))

    def endings(self, arms: Sequence[Readouts]) -> list[Endings]:
        """Each arm's, given what the sweep returned."""
        *steps, rewards, late = zip(*(each for each in self.entries if len(each) > 1), strict=True)
        last, before = map(joined_steps, steps)
        first = joined_steps([each[0] for each in self.entries if len(each) == 1] or [before])
        order, first_order, found = last.places.argsort(), first.places.argsort(), []
        edges = np.cumsum([0, *(len(own["steps"]) for own in arms)])
        paid, is_late = torch.cat(rewards).double().numpy(), torch.cat(late).numpy()
        for own, (start, stop) in zip(arms, pairwise(edges), strict=True):
            rows = order[start:stop]
            kept = last.only(rows), before.only(rows), first.only(first_order[start:stop])
            found.append(Endings(own, paid[rows.numpy()], is_late[rows.numpy()], *kept))
        return found


def play(
    arms: Sequence[Arm],
    trial: Trial,
    label: str,
    *,
    sees_last: bool = False,
    tolerant: bool = False,
    watchers: Sequence[Watcher] = (),
) -> list[Endings]:
    """A `sweep` of arms that name their agents."""
    log = EndingLog(trial, sees_last)
    return log.endings(
        sweep(None, arms, trial, watchers=[log, *watchers], tolerant=tolerant, label=label)
    )
