"""A policy's own episodes, with what happened at each of their steps."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from hookedmesa.analyses.signals import info_values, is_reward_term
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log, Watcher
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.step import Step

EARNED, ACTIONS = "earned", "actions"


def is_speed(name: object) -> bool:
    return bool(re.fullmatch(r"((forward|x)[ _])?(speed|velocity)", str(name).lower()))


class Entry(NamedTuple):
    name: str
    step: int
    places: Int[np.ndarray, " row"]
    values: Float[np.ndarray, "row ..."]


class Course(Log):
    """Each step's reward. If `detailed`, also its terms, any speed, and continuous actions."""

    entries: list[Entry]

    def __init__(self, trial: Trial, detailed: bool) -> None:
        super().__init__()
        names = map(spoken, trial.env.channel_names or ())
        self._speeds = {name: n for n, name in enumerate(names) if is_speed(name)}
        self._detailed = detailed

    def _keep(self, name: str, step: Step, values: Any) -> None:
        values = np.array(values.numpy(force=True) if isinstance(values, Tensor) else values, float)
        self.entries.append(Entry(name, step.number, step.places.numpy(force=True), values))

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if self._detailed and move.action.is_floating_point():
            self._keep(ACTIONS, step, move.action.reshape(len(step.rows), -1))
            for name, channel in self._speeds.items():
                if isinstance(step.obs, Tensor):
                    self._keep(name, step, step.obs.flatten(1)[:, channel])

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        self._keep(EARNED, step, reward)
        infos = batch.infos() if self._detailed else None
        # A term may be given only when it is paid.
        for key in dict.fromkeys(key for info in infos or () for key in info):
            if infos and (is_reward_term(key) or is_speed(key)):
                self._keep(str(key), step, info_values(infos, key))


class Played(NamedTuple):
    endings: Endings
    course: Course

    @classmethod
    def of(cls, agent: Agent, trial: Trial, survey: Sequence[Watcher] = ()) -> Self:
        """The course of a `survey` is detailed."""
        course, label = Course(trial, bool(survey)), f"Running {agent.info.name}"
        is_live = not isinstance(trial.env, RecordedObservations)
        watchers = [*survey, course] if is_live else survey
        [endings] = play([Arm(agent)], trial, label, sees_last=is_live, watchers=watchers)
        return cls(endings, course)

    def series(
        self, name: str, until: Int[np.ndarray, " episode"] | None = None
    ) -> list[Float[np.ndarray, "_step ..."]]:
        """For each episode, its values at all steps or at its first so many. A missing one is 0."""
        own = [entry for entry in self.course.entries if entry.name == name]
        steps, shape = self.endings.steps, own[0].values.shape[1:] if own else ()
        table = np.zeros((len(steps), steps.max(), *shape))
        for entry in (each for each in own if each.step < table.shape[1]):
            table[entry.places, entry.step] = entry.values
        ends = steps if until is None else until
        return [row[:end] for row, end in zip(table, ends, strict=True)]
