"""What two policies do by themselves, and what each would do in the other's states."""

import numpy as np
import torch
from jaxtyping import Float, Shaped

from hookedmesa.analyses.common import action_scales
from hookedmesa.analyses.diff.course import Played
from hookedmesa.analyses.signals import Signals, Table
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Tree, concatenated

Sides = tuple[Agent, Agent]
MOST_PARTS = 4
MOST_ROWS, MOST_BYTES, _THINNING_STREAM = 8192, 2**27, 4


class Survey(StepSample):
    """Runs one policy, and keeps an even share of its steps, with the other's actions there."""

    keeps_infos = True

    def __init__(self, sides: Sides, driver: int, trial: Trial) -> None:
        super().__init__(MOST_BYTES, MOST_ROWS, stream=_THINNING_STREAM)
        self.followers, self.scales = [sides[1 - driver]], action_scales(trial)
        self.played = Played.of(sides[driver], trial, [self])
        self.totals = self.played.endings.readouts
        self.steps = [entry.step for entry in self.entries]

    def read(self, step: Step, move: Move) -> Tree:
        return [move.action, move.followers[0].action]


def disagreement(
    actions: Shaped[np.ndarray, "2 row part"], discrete: bool
) -> Float[np.ndarray, " row"]:
    """The share of unequal choices, or the distance in units of the actions' spread."""
    first, second = actions
    if discrete:
        return np.asarray((first != second).mean(axis=1))
    spread = np.sqrt(actions.reshape(-1, first.shape[1]).var(axis=0).sum()) or 1.0
    distance = np.linalg.norm(first - second, axis=1) / spread
    # Two files of one network may round its actions differently.
    return np.where(distance < 1e-4, 0.0, distance)


class Visits:
    """States of both policies' episodes, as the rows of a `table` of signals.

    Attributes:
        drivers: 0 where the better policy drove, and 1 where the worse did.
        episodes: Each state's position among the seeds.
        actions: What the better policy and the worse one would do there: (2, row, part).
        scaled: Those, as if every action had the same range.
    """

    def __init__(self, better: Survey, worse: Survey, signals: Signals) -> None:
        self.signals, self.surveys, self.steps = (
            signals,
            (better, worse),
            better.steps + worse.steps,
        )
        columns = range(len(signals.labels))
        self.table: Table = np.vstack([signals.table(step, columns) for step in self.steps])
        self.episodes = torch.cat([step.rows for step in self.steps]).cpu().numpy()
        own, others = (
            torch.stack(concatenated([e.values for e in s.entries])) for s in self.surveys
        )
        self.drivers = np.repeat([0, 1], [own.shape[1], others.shape[1]])
        actions = torch.cat([own, others.flip(0)], dim=1).reshape(2, len(self.table), -1).cpu()
        # One agent may find no action in a state that only the other visits.
        self.actions = np.nan_to_num(actions.double().numpy(), posinf=0, neginf=0)
        self.discrete = not actions.is_floating_point()
        self.scaled = self.actions / better.scales
        self.disagreement = disagreement(self.scaled, self.discrete)

    def disagreement_by_part(self) -> Float[np.ndarray, "_part row"]:
        """In those few of several numbers in an action that differ most."""
        apart = np.abs(self.scaled[0] - self.scaled[1]).T
        apart = (apart > 0).astype(float) if self.discrete else np.where(apart < 1e-4, 0, apart)
        return apart[np.argsort(-apart.mean(axis=1))[:MOST_PARTS]] if len(apart) > 1 else apart[:0]
