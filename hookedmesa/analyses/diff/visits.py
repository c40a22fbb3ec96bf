"""What the two policies do by themselves on the search's seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.diff.mixer import Sides
from hookedmesa.analyses.diff.signals import Signals, Table, info_numbers, is_reward_term
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import count, leaves, with_leaves

MOST_ROWS, MOST_BYTES = 8192, 2**27
_THINNING_STREAM, _STEPS_AT_ONCE = 4, 16
MOST_PARTS = 4


class _Kept(NamedTuple):
    step: Step
    draws: Float[Tensor, " row"]
    # By each policy's place in the pair, where it is known.
    actions: dict[int, Tensor]

    def below(self, share: float) -> "_Kept":
        rows = ((self.draws < share) & self.step.running).nonzero()[:, 0]
        actions = {side: action[rows] for side, action in self.actions.items()}
        return _Kept(self.step.only(rows), self.draws[rows], actions)


class Survey(Watcher):
    """Runs one policy, and keeps an even share of its steps, with the other's actions there.

    Attributes:
        totals: The policy's readouts.
        rows: How many states are kept.
        terms: Each episode's sum of the `info` values that are named like parts of a reward.
    """

    def __init__(self, sides: Sides, driver: int, trial: Trial) -> None:
        self.driver, self.other = driver, Runner(sides[1 - driver], trial)
        self.needs_masks = self.other.policy.head.masked
        self.kept: list[_Kept] = []
        self.terms: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(trial.seeds)))
        self._in_step = self.other.policy.has_memory or trial.sample
        self._share, self.rows = 1.0, 0
        label = f"Running {sides[driver].info.name}"
        [self.totals] = sweep(sides[driver], [[]], trial, watchers=[self], label=label)
        if not self._in_step:
            self._follow()

    @torch.inference_mode()
    def _follow(self) -> None:
        """Without memory or sampling, the other policy can act on many steps at once."""
        for first in range(0, len(self.kept), _STEPS_AT_ONCE):
            batch = self.kept[first : first + _STEPS_AT_ONCE]
            inputs = [(kept.step.obs, kept.step.mask) for kept in batch]
            obs, mask = with_leaves(
                inputs[0], list(map(torch.cat, zip(*map(leaves, inputs), strict=True)))
            )
            policy = self.other.policy
            actions = policy.run(
                policy.as_rows(obs), {}, policy.first_memory(count(obs)), None, mask
            ).result
            for kept, own in zip(batch, actions.split([len(k.draws) for k in batch]), strict=True):
                kept.actions[1 - self.driver] = own

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        actions = {self.driver: move.action}
        if self._in_step:
            actions[1 - self.driver] = self.other.move(step, {}).action
        self._keep([_Kept(step, step.uniform(1, _THINNING_STREAM)[:, 0], actions)])
        row_bytes = sum(part[0].nbytes for part in leaves(step.obs))
        if self.rows > min(MOST_ROWS, MOST_BYTES // row_bytes):
            earlier, self.kept, self.rows, self._share = self.kept, [], 0, 0.6 * self._share
            self._keep(earlier)

    def _keep(self, entries: Sequence[_Kept]) -> None:
        for entry in (entry.below(self._share) for entry in entries):
            self.rows += len(entry.draws)
            self.kept += [entry] * bool(len(entry.draws))

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        infos = batch.infos() or [{}]
        keys = list(filter(is_reward_term, infos[0]))
        for row, info in zip(step.rows.tolist(), infos, strict=True) if keys else ():
            for key, value in info_numbers({key: info.get(key) for key in keys}).items():
                self.terms[key][row] += value

    @property
    def steps(self) -> list[Step]:
        return [kept.step for kept in self.kept]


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
        kept, columns = [*better.kept, *worse.kept], range(len(signals.labels))
        steps, rows = [entry.step for entry in kept], [better.rows, worse.rows]
        actions = [
            torch.cat([entry.actions[survey.driver] for entry in kept]).cpu().reshape(sum(rows), -1)
            for survey in (better, worse)
        ]
        return cls(
            signals,
            steps,
            np.vstack([signals.table(step, columns) for step in steps]),
            np.repeat([0, 1], rows),
            torch.cat([step.rows for step in steps]).cpu().numpy(),
            np.stack([action.double().numpy() for action in actions]),
            better.other.policy.head.discrete,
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
        # Two kernels round one network's actions differently.
        return np.where(distance < 1e-4, 0.0, distance)

    def disagreement_by_part(self) -> Float[np.ndarray, "_part row"]:
        """In those few of several numbers in an action that differ most."""
        apart = np.abs(self.actions[0] - self.actions[1]).T
        apart = (apart > 0).astype(float) if self.discrete else np.where(apart < 1e-4, 0, apart)
        return np.asarray(apart[np.argsort(-apart.mean(axis=1))[: MOST_PARTS * (len(apart) > 1)]])
