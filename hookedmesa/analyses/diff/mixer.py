"""Two policies in one batch of episodes, where a condition says which of them acts.

This is `sweep` with a live donor at `action`, but for any number of conditions in one call at each
step, and it notes who acted. A test holds the two equal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from hookedmesa.analyses.diff.candidates import Action, Chooser, Inputs
from hookedmesa.analyses.diff.signals import is_image
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Move, run_episodes
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves, with_leaves

Sides = tuple[HookedMesaPolicy, HookedMesaPolicy]
_RESAMPLING_STREAM = 3


class Mixed(NamedTuple):
    """`held` says at which steps of each arm's episodes its condition held."""

    readouts: list[Readouts]
    held: Bool[np.ndarray, "arm seed step"]


def _each_on_its_rows(
    runners: Sequence[Runner], step: Step, by_better: Bool[np.ndarray, " row"]
) -> Action:
    action = None
    for runner, chosen in zip(runners, (by_better, ~by_better), strict=True):
        rows = torch.from_numpy(np.flatnonzero(chosen)).to(step.rows.device)
        # A policy with memory sees every step, even if it acts on no row.
        for own in runner.values(step, {ACTION: rows} if len(rows) else {}).values():
            action = own.new_empty(len(chosen), *own.shape[1:]) if action is None else action
            action[rows] = own.to(action.dtype)
    assert action is not None
    return action


def mix(
    sides: Sides,
    trial: Trial,
    arms: int,
    choose: Chooser,
    needs_actions: bool = False,
    shown: Callable[[Step], Step] = lambda step: step,
) -> Mixed:
    """In even arms the better policy acts where the condition holds; in odd ones the worse does.

    Args:
        sides: The better policy, and the worse.
        trial: The environment and the seeds.
        arms: Twice the number of conditions.
        choose: Whether each row's condition holds.
        needs_actions: Whether that depends on both policies' actions, or splits them.
        shown: What the policies see of a step.
    """
    runners = [Runner(side, trial) for side in sides]
    held = np.zeros((arms * len(trial.seeds), trial.env.max_steps), dtype=bool)

    def act(step: Step) -> Move:
        step, numbers = shown(step), step.arms.cpu().numpy()
        both = [runner.move(step, {}).action for runner in runners if needs_actions]
        holds = choose(step, numbers, both)
        if holds.ndim == 1:
            held[step.places.cpu().numpy(), step.number] = holds
        by_better = (holds.T ^ (numbers % 2 == 1)).T
        if not both:
            return Move(_each_on_its_rows(runners, step, by_better))
        return Move(both[0].where(torch.from_numpy(by_better).to(step.rows.device), both[1]))

    with torch.inference_mode():
        masks = any(side.head.masked for side in sides)
        readouts = run_episodes(act, trial, arms, needs_masks=masks, label="Handing over")
    return Mixed(readouts, held.reshape(arms, len(trial.seeds), -1))


def resampled(
    sides: Sides, trial: Trial, groups: Sequence[Inputs], bank: Float[np.ndarray, "state channel"]
) -> list[Readouts]:
    """For each group, both policies alone, seeing those channels of a random state at each step."""
    masks = np.array([np.isin(range(bank.shape[1]), group.columns) for group in groups])

    def shown(step: Step) -> Step:
        draws = step.uniform(1, _RESAMPLING_STREAM)[:, 0].cpu().numpy()
        donated, chosen = bank[(draws * len(bank)).astype(int)], masks[step.arms.cpu().numpy() // 2]
        parts, first = leaves(step.obs), 0
        for index, part in enumerate(parts):
            if not is_image(part):
                own = slice(first, first := first + part.shape[1:].numel())
                mask, new = (
                    torch.from_numpy(a[:, own]).reshape(part.shape) for a in (chosen, donated)
                )
                parts[index] = torch.where(mask.to(part.device), new.to(part), part)
        return step._replace(obs=with_leaves(step.obs, parts))

    def always(step: Step, arms: np.ndarray, _: Sequence[Action]) -> np.ndarray:
        return np.ones(len(arms), dtype=bool)

    return mix(sides, trial, 2 * len(groups), always, shown=shown).readouts
