"""Recorded observations in place of a simulator. Actions change nothing, so this is open loop."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.gym_batch import as_rows
from hookedmesa.envs.protocol import (
    Batch,
    Environment,
    Judging,
    Probing,
    Stepped,
    Stepping,
    Targets,
    misfit,
)
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.recordings import MARKERS, Arrays, read_layout, standardised
from hookedmesa.envs.spaces import as_target, check_shapes, dividing_bytes
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.trees import Rows, leaves, mapped, take

AGREEMENTS = ("action_agreement", "second_action_agreement")
NAME = "the recorded observations"
MAX_EPISODES = 20_000


class _RecordedBatch(Batch):
    def __init__(self, owner: "RecordedObservations", episodes: list[int]) -> None:
        self._owner = owner
        self._first, self._lengths = owner.firsts[episodes], owner.lengths[episodes]
        self._clock = 0
        self._errors = torch.zeros(len(episodes), len(owner.judged), dtype=torch.float64)

    def observe(self) -> Rows:
        rows: Rows = take(self._owner.rows, self._first + self._clock)
        return rows

    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        expected = self._owner.reference_actions[self._first + self._clock]
        taken = action.cpu().reshape(len(action), 1, -1).double()
        if self._owner.reference.head.discrete:
            error = (taken != expected).double().mean(dim=-1)
        else:
            error = (taken - expected).norm(dim=-1) / self._owner.action_spread
        self._errors += error
        self._clock += 1
        return 1 - error[:, 0], self._lengths <= self._clock

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        agreement = 1 - self._errors / self._lengths[:, None]
        return dict(zip(AGREEMENTS, agreement.T, strict=False))

    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        self._first, self._lengths = self._first[rows], self._lengths[rows]
        self._errors = self._errors[rows]


def _axes_in_front(policy: HookedMesaPolicy, arrays: Arrays) -> int:
    """1 for (step, ...), and 2 for (episode, step, ...)."""
    shapes, failures = {key: array.shape for key, array in arrays.items()}, []
    if min(map(len, shapes.values())) < 1 or any(0 in shape for shape in shapes.values()):
        raise InputError(
            "Observations must have the shape (step, channel) or (episode, step, channel), "
            f"not {next(iter(shapes.values()))}."
        )
    # A flat network takes any shape of its size, so (episode, step, channel) is tried first.
    for front in (2, 1) if max(map(len, shapes.values())) > 2 else (1, 2):
        try:
            check_shapes(policy, {key: shape[front:] for key, shape in shapes.items()})
            return front
        except InputError as error:
            failures.append(error)
    raise misfit(policy, NAME, str(failures[0]))


class RecordedObservations(Environment):
    """Observations as (step, ...) or (episode, step, ...). A seed is an episode's index.

    The readouts are agreement with the actions of the first two `references`: the share of equal
    choices, or 1 - the mean distance in units of the reference actions' spread.

    Args:
        arrays: The observations under the key "", or by a Dict's keys; and any of `MARKERS`.
        references: The policies that are to be compared.
    """

    name = NAME
    file: str | None = None
    judging, stepping, is_checked = Judging(AGREEMENTS[0]), Stepping(is_known=True), True
    directions: Mapping[str, int] = dict.fromkeys(AGREEMENTS, 1)

    def __init__(self, arrays: Arrays, references: Sequence[HookedMesaPolicy]) -> None:
        self.reference = references[0]
        markers = {name: arrays[name] for name in MARKERS if name in arrays}
        arrays = {key: array for key, array in arrays.items() if key not in MARKERS}
        front = _axes_in_front(self.reference, arrays)
        discrete = any(part.categories for part in parts_of(self.reference.encoder).values())
        self._recording = recording = read_layout(arrays, markers, front, discrete)
        check_count("The number of recorded episodes", len(recording.lengths), 1, MAX_EPISODES)
        tensors = {key: as_rows(rows, rows.ndim > 2) for key, rows in recording.rows.items()}
        self.rows: Rows = tensors.get("", tensors)
        boxes = {key: spaces.Box(-np.inf, np.inf, part.shape[1:]) for key, part in tensors.items()}
        self.observation_space = boxes.get("") or spaces.Dict(list(boxes.items()))
        self.action_space = spaces.Box(-np.inf, np.inf, self.reference.site("action").shape)
        self.lengths = torch.from_numpy(recording.lengths)
        self.firsts = self.lengths.cumsum(0) - self.lengths
        self.max_steps = int(self.lengths.max())
        self.judged = AGREEMENTS[: len(references)]
        self.reference_actions = torch.stack([self._actions(p) for p in references[:2]], dim=1)
        spread = self.reference_actions.flatten(0, 1).var(dim=0, correction=0).sum().sqrt()
        self.action_spread = float(spread) or 1.0
        units = "episodes" if recording.are_episodes else "blocks of consecutive rows"
        padding = f" {rows:,} rows of padding were left out." if (rows := recording.padding) else ""
        self.notes = (
            f"{int(self.lengths.sum()):,} recorded observations, as {len(self.lengths):,} {units}."
            f"{padding} Actions do not change what is observed next, so this says nothing of "
            "behaviour in closed loop.",
        )

    @torch.no_grad()
    def _actions(self, policy: HookedMesaPolicy) -> Float[Tensor, "row action"]:
        policy, total = self.fit(policy), int(self.lengths.sum())
        table = torch.zeros(total, max(1, policy.site("action").size), dtype=torch.float64)
        if self.reference.site("action").size != policy.site("action").size:
            raise InputError("The two policies have different numbers of actions.")

        def act(rows: Int[Tensor, " row"], memory: Tensor | None) -> Tensor | None:
            obs = mapped(lambda part: part[rows].to(policy.device), self.rows)
            outcome = policy.run(policy.as_rows(obs), {}, memory)
            table[rows] = outcome.result.reshape(len(rows), -1).cpu().double()
            return outcome.memory

        if not policy.has_memory:
            for rows in torch.arange(total).split(1024):
                act(rows, None)
            return table
        for episodes in self.lengths.argsort(descending=True).split(1024):
            memory = policy.first_memory(len(episodes))
            for step in range(int(self.lengths[episodes[0]])):
                running = episodes[self.lengths[episodes] > step]
                memory = act(self.firsts[running] + step, take(memory, slice(len(running))))
        return table

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        check_count("A recorded episode's index", max(seeds), 0, len(self.lengths) - 1)
        return _RecordedBatch(self, seeds)

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        try:
            check_shapes(policy, {key: a.shape[1:] for key, a in self._recording.rows.items()})
        except InputError as error:
            raise misfit(policy, NAME, str(error)) from None
        if policy.has_memory and not self._recording.are_episodes:
            raise InputError(
                f"{policy.info.name} has memory, so the recording must show where episodes begin. "
                "Save it as (episode, step, ...), or in an .npz beside `episode_starts`."
            )
        if "" in self._recording.rows:
            policy = dividing_bytes(policy, self._recording.rows[""].dtype)
        head = policy.head
        if head.kind == "clip" and not head.has_bounds and not head.unit_clip:
            # Without an environment there are no bounds to clip to.
            return policy.variant(head=head.with_bounds(-np.inf, np.inf))
        return policy

    @property
    def probing(self) -> Probing:
        return Probing(self._targets, split=self._training_steps)

    def _targets(self, episodes: Episodes) -> Targets:
        head, targets = self.reference.head, {}
        if isinstance(self.rows, Tensor) and self.rows.ndim == 2:
            categories = parts_of(self.reference.encoder)[""].categories
            targets["observation"] = as_target(episodes.observations, categories)
        counts = (head.sizes or [self.reference.outputs]) if head.kind == "argmax" else None
        return targets | {"action": as_target(episodes.actions, counts)}

    def _training_steps(self, episodes: Episodes) -> Bool[np.ndarray, "2 episode step"] | None:
        """Blocks are not independent, so the rows are cut once, with a gap before the cut.

        The cut is at the largest jump near four fifths of the way, where an episode most likely
        begins.
        """
        if self._recording.are_episodes:
            return None
        alive = episodes.alive.numpy()
        rows = self.firsts[episodes.seeds].numpy()[:, None] + np.arange(alive.shape[1])
        first, total = int(rows[alive].min()), int(alive.sum())
        window = slice(first + int(0.65 * total), first + int(0.85 * total) + 2)
        values = standardised({key: array[window] for key, array in self._recording.rows.items()})
        cut = window.start + 1 + int(np.abs(np.diff(values, axis=0)).sum(axis=1).argmax())
        return np.asarray(np.stack([rows < cut - total // 20, rows >= cut]) & alive)

    def settings(self) -> dict[str, object]:
        digest = hashlib.sha256()
        for rows in leaves(self.rows):
            digest.update(rows.numpy().data)
        return super().settings() | {"sha256": digest.hexdigest()}
