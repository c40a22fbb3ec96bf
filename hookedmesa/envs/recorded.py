"""Recorded observations in place of a simulator. Actions change nothing, so this is open loop."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import (
    DEFAULT_SEEDS,
    MAX_FIT_SEEDS,
    MAX_SEEDS,
    Batch,
    Environment,
    Judging,
)
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

if TYPE_CHECKING:
    from hookedmesa.episodes.record import Episodes

AGREEMENTS = ("action_agreement", "second_action_agreement")


class _RecordedBatch(Batch):
    def __init__(self, owner: "RecordedObservations", episodes: list[int]) -> None:
        self._owner = owner
        self._first, self._lengths = owner.firsts[episodes], owner.lengths[episodes]
        self._clock = 0
        self._errors = torch.zeros(len(episodes), len(owner.references), dtype=torch.float64)

    @property
    def running(self) -> Bool[Tensor, " row"]:
        return self._lengths > self._clock

    def observe(self) -> Float[Tensor, "row obs"]:
        return self._owner.rows[self._first + self._clock]

    def step(self, action: Shaped[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        expected = self._owner.reference_actions[self._first + self._clock]
        taken = action.cpu().reshape(len(action), 1, -1).double()
        if self._owner.discrete:
            error = (taken != expected).double().mean(dim=-1)
        else:
            error = (taken - expected).norm(dim=-1) / self._owner.action_spread
        self._errors += error
        self._clock += 1
        return 1 - error[:, 0]

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        agreement = 1 - self._errors / self._lengths[:, None]
        totals = {"return": agreement[:, 0] * self._lengths, "steps": self._lengths}
        return dict(zip(AGREEMENTS, agreement.T, strict=False)) | totals

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._first, self._lengths = self._first[rows], self._lengths[rows]
        self._errors = self._errors[rows]


class RecordedObservations(Environment):
    """Observations as (step, channel) or (episode, step, channel). A seed is an episode's index.

    The readouts are agreement with the actions of one or two `references`: the share of equal
    choices, or 1 - the mean distance in units of the reference actions' spread.
    """

    name = "the recorded observations"

    def __init__(
        self, observations: Shaped[np.ndarray, "..."], references: Sequence[HookedMesaPolicy]
    ) -> None:
        if observations.ndim == 1 and references[0].width("input.obs") == 1:
            observations = observations[:, None]
        if observations.ndim not in (2, 3) or observations.size == 0:
            raise InputError(
                "Observations must have the shape (step, channel) or (episode, step, channel), "
                f"not {observations.shape}."
            )
        flat = observations.reshape(-1, observations.shape[-1])
        self.rows = torch.from_numpy(flat.astype(np.float32))
        if not self.rows.isfinite().all():
            raise InputError("The observations hold NaN or infinite values.")
        # Neighbouring steps are alike, so intervals resample blocks of them, not single steps.
        count = len(observations) if observations.ndim == 3 else min(len(flat), DEFAULT_SEEDS)
        check_count("The number of recorded episodes", count, 1, MAX_SEEDS)
        edges = torch.arange(count + 1) * len(flat) // count
        self.firsts, self.lengths = edges[:-1], edges.diff()
        self.max_steps = int(self.lengths.max())
        self.references = references
        for policy in references:
            self.check_fits(policy)
        self.discrete = references[0].head.discrete
        self.reference_actions = torch.stack([self._actions(p) for p in references], dim=1)
        spread = self.reference_actions.flatten(0, 1).var(dim=0, correction=0).sum().sqrt()
        self.action_spread = float(spread) or 1.0
        self.judging = Judging(AGREEMENTS[: len(references)], health=AGREEMENTS[0])
        units = "episodes" if observations.ndim == 3 else "blocks of consecutive rows"
        self.notes = (
            f"{len(flat):,} recorded observations, as {count:,} {units}. Actions do not change "
            "what is observed next, so this says nothing of behaviour in closed loop.",
        )

    @torch.no_grad()
    def _actions(self, policy: HookedMesaPolicy) -> Float[Tensor, "row action"]:
        actions = torch.cat([policy(rows).cpu() for rows in self.rows.split(4096)])
        return actions.reshape(len(self.rows), -1).double()

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        check_count("A recorded episode's index", max(seeds), 0, len(self.lengths) - 1)
        return _RecordedBatch(self, seeds)

    def check_fits(self, policy: HookedMesaPolicy) -> None:
        takes, given = policy.width("input.obs"), self.rows.shape[1]
        if takes != given:
            raise self.misfit(policy, f"it takes {takes} values, and a row has {given}.")

    def probe_targets(self, episodes: "Episodes") -> dict[str, Float[Tensor, "episode step ..."]]:
        return {"observation": episodes.observations, "action": episodes.actions.double()}

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "sha256": hashlib.sha256(self.rows.numpy().tobytes()).hexdigest()
        }

    def slate(self, count: int | None = None, start: int | None = None) -> list[int]:
        first, available = start or 0, len(self.lengths)
        check_count("The first recorded episode", first, 0, available - 1)
        count = available - first if count is None else count
        check_count("The number of recorded episodes", count, 1, available - first)
        return list(range(first, first + count))

    def held_out_slates(
        self, count: int | None, start: int | None, fit_start: int | None
    ) -> tuple[list[int], list[int]]:
        chosen = self.slate(count, start)
        if fit_start is not None:
            return chosen, self.slate(None, fit_start)[: min(len(chosen), MAX_FIT_SEEDS)]
        if len(chosen) < 4:
            raise InputError("Fitting on one half and scoring the other needs 4 recorded episodes.")
        half = len(chosen) // 2
        return chosen[half:], chosen[: min(half, MAX_FIT_SEEDS)]
