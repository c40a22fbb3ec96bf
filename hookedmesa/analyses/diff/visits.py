"""What the two policies do by themselves on the search's seeds."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.diff.signals import Signals, Table, info_numbers, is_reward_term
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Tree

Sides = tuple[Agent, Agent]
MOST_ROWS, MOST_BYTES, _THINNING_STREAM = 8192, 2**27, 4
MOST_PARTS = 4


class _SurveyLog(StepSample):
    """Beside each step, the driver's action and the other's. Its sums are those of `terms`."""

    keeps_infos = True

    def read(self, step: Step, move: Move) -> Tree:
        return [move.action, move.followers[0].action]

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        infos = batch.infos() or ()
        # A term may be given only when it is paid.
        for key in filter(is_reward_term, dict.fromkeys(key for info in infos for key in info)):
            paid = [info_numbers({key: info.get(key)}).get(key, 0.0) for info in infos]
            self.add(str(key), step.places.numpy(force=True), paid)


class Survey:
    """Runs one policy, and keeps an even share of its steps, with the other's actions there.

    Attributes:
        totals: The policy's readouts.
        actions: At its `steps`, its own and then the other's.
        terms: Each episode's sum of the `info` values that are named like parts of a reward.
    """

    def __init__(self, sides: Sides, driver: int, trial: Trial) -> None:
        log = _SurveyLog(MOST_BYTES, MOST_ROWS, stream=_THINNING_STREAM)
        log.followers, label = [sides[1 - driver]], f"Running {sides[driver].info.name}"
        [self.totals] = sweep(sides[driver], [[]], trial, watchers=[log], label=label)
        self.steps = [entry.step for entry in log.entries]
        self.actions = [torch.cat([e.values[side] for e in log.entries]).cpu() for side in (0, 1)]
        self.terms = {key: log.total(key, len(trial.seeds)) for key in log.sums}


@dataclass(frozen=True)
class Visits:
    """States of both policies' episodes.

    Attributes:
        drivers: 0 where the better policy drove, and 1 where the worse did.
        episodes: Each state's position among the seeds.
        actions: What the better policy and the worse one would do there.
        totals: Their readouts.
    """

    signals: Signals
    steps: list[Step]
    table: Table
    drivers: Int[np.ndarray, " row"]
    episodes: Int[np.ndarray, " row"]
    actions: Shaped[np.ndarray, "2 row part"]
    discrete: bool
    totals: tuple[Readouts, Readouts]

    @classmethod
    def of(cls, better: Survey, worse: Survey, signals: Signals) -> "Visits":
        steps, columns = [*better.steps, *worse.steps], range(len(signals.labels))
        rows = [len(survey.actions[0]) for survey in (better, worse)]
        actions = [
            torch.cat([better.actions[side], worse.actions[1 - side]]).reshape(sum(rows), -1)
            for side in (0, 1)
        ]
        return cls(
            signals,
            steps,
            np.vstack([signals.table(step, columns) for step in steps]),
            np.repeat([0, 1], rows),
            torch.cat([step.rows for step in steps]).cpu().numpy(),
            np.stack([action.double().numpy() for action in actions]),
            not actions[0].is_floating_point(),
            (better.totals, worse.totals),
        )

    @cached_property
    def disagreement(self) -> Float[np.ndarray, " row"]:
        """The share of unequal choices, or the distance in units of the actions' spread."""
        first, second = self.actions
        if self.discrete:
            return np.asarray((first != second).mean(axis=1))
        spread = np.sqrt(self.actions.reshape(-1, first.shape[1]).var(axis=0).sum()) or 1.0
        distance = np.linalg.norm(first - second, axis=1) / spread
        # Two files of one network may round its actions differently.
        return np.where(distance < 1e-4, 0.0, distance)

    def disagreement_by_part(self) -> Float[np.ndarray, "_part row"]:
        """In those few of several numbers in an action that differ most."""
        apart = np.abs(self.actions[0] - self.actions[1]).T
        apart = (apart > 0).astype(float) if self.discrete else np.where(apart < 1e-4, 0, apart)
        return np.asarray(apart[np.argsort(-apart.mean(axis=1))[: MOST_PARTS * (len(apart) > 1)]])
