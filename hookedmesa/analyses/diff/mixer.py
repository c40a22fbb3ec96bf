"""Two policies in one batch of episodes, where each row's condition says which of them acts.

This is `sweep` with a live donor at `action`, but each condition has seeds of its own, all of one
type are decided in one call, and it notes who acted. A test holds the two equal.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.analyses.diff.candidates import Chooser, Condition, Inputs
from hookedmesa.analyses.diff.signals import Signals
from hookedmesa.envs.observed import is_image
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.batches import run_episodes
from hookedmesa.episodes.known_actions import KnownActions, is_worth_remembering
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves, with_leaves

Sides = tuple[HookedMesaPolicy, HookedMesaPolicy]
Bank = Float[np.ndarray, "state channel"]
_RESAMPLING_STREAM = 3


class Mixed(NamedTuple):
    """One condition's episodes, first where the better policy acts wherever it holds, and then
    where the worse one does. `held` says at which steps it held."""

    readouts: Readouts
    held: Bool[np.ndarray, "episode step"]


class _Span(NamedTuple):
    """The episodes from `first` to just before `end`, whose conditions are of one type."""

    first: int
    end: int
    choose: Chooser
    needs_actions: bool


def scrambled(step: Step, chosen: Bool[np.ndarray, "row channel"], bank: Bank) -> Step:
    """With the chosen channels taken from a random state."""
    draws = step.uniform(1, _RESAMPLING_STREAM)[:, 0].cpu().numpy()
    donated, parts, first = bank[(draws * len(bank)).astype(int)], leaves(step.obs), 0
    for index, part in enumerate(parts):
        if not is_image(part):
            own = slice(first, first := first + part.shape[1:].numel())
            mask, new = (torch.from_numpy(a[:, own]).reshape(part.shape) for a in (chosen, donated))
            parts[index] = new.to(part).where(mask.to(part.device), part)
    return step._replace(obs=with_leaves(step.obs, parts))


class _Mixer(Watcher):
    """The actor. It is also a watcher, whose tally says where each episode's condition held."""

    tally: Tensor

    def __init__(
        self,
        sides: Sides,
        trial: Trial,
        jobs: Sequence[tuple[Condition, Sequence[int]]],
        signals: Signals,
        bank: Bank,
        known: Sequence[KnownActions],
    ) -> None:
        worth = [is_worth_remembering(side, trial) for side in sides]
        self.runners = [Runner(side, trial, steady=w) for side, w in zip(sides, worth, strict=True)]
        self.known = {side: known[side] for side in (0, 1) if worth[side]}
        self.bank = bank
        self.tally = torch.zeros(len(trial.seeds), trial.env.max_steps, dtype=torch.bool)
        self.scrambled = np.zeros((len(trial.seeds), bank.shape[1]), dtype=bool)
        self.spans, arms = list[_Span](), list[int]()
        for kind, group in groupby(jobs, key=lambda job: type(job[0])):
            alike, first = list(group), len(arms)
            for index, (condition, seeds) in enumerate(alike):
                if isinstance(condition, Inputs):
                    self.scrambled[len(arms) : len(arms) + 2 * len(seeds), condition.columns] = True
                arms += [2 * index] * len(seeds) + [2 * index + 1] * len(seeds)
            choose = kind.chooser([condition for condition, _ in alike], signals)
            self.spans.append(_Span(first, len(arms), choose, kind.needs_actions))
        self.arms, self.scrambles = np.array(arms), bool(self.scrambled.any())

    def _actions(
        self, step: Step, needed: Sequence[Bool[np.ndarray, " row"]]
    ) -> Shaped[Tensor, "2 row ..."]:
        """Each policy's actions, on those rows that need them."""
        both = None
        for side, (runner, chosen) in enumerate(zip(self.runners, needed, strict=True)):
            rows = torch.from_numpy(np.flatnonzero(chosen)).to(step.rows.device)
            if not len(rows):
                # A policy with memory sees every step, even if it acts on no row.
                runner.values(step, {})
                continue
            if side in self.known:
                own = self.known[side].of(runner, step, rows)
            else:
                own = runner.values(step, {ACTION: rows})[ACTION]
            both = own.new_zeros(2, len(chosen), *own.shape[1:]) if both is None else both
            both[side, rows] = own.to(both.dtype)
        assert both is not None
        return both

    def __call__(self, step: Step) -> Move:
        places = step.places.cpu().numpy()
        arms, device = self.arms[places], step.rows.device
        if self.scrambles:
            step = scrambled(step, self.scrambled[places], self.bank)
        spans = [(s, slice(*places.searchsorted(s[:2]).tolist())) for s in self.spans]
        spans = [(span, rows) for span, rows in spans if rows.start < rows.stop]
        odd, (holds, undecided) = arms % 2 == 1, np.zeros((2, len(places)), dtype=bool)
        for span, rows in spans:
            undecided[rows] = span.needs_actions
            if not span.needs_actions:
                holds[rows] = span.choose(step.only(rows), arms[rows], ())
        better, worse = self._actions(
            step, [(holds != odd) | undecided, (holds == odd) | undecided]
        )
        by_better = np.repeat((holds != odd)[:, None], better[0].numel(), axis=1)
        for span, rows in spans:
            if span.needs_actions:
                parts = span.choose(step, arms[rows], (better[rows], worse[rows]))
                parts = parts.reshape(len(parts), -1)
                holds[rows], by_better[rows] = parts[:, 0], parts != odd[rows, None]
        self.tally.numpy()[places, step.number] = holds
        return Move(better.where(torch.from_numpy(by_better).to(device).view(better.shape), worse))


def mix(
    sides: Sides,
    trial: Trial,
    jobs: Sequence[tuple[Condition, Sequence[int]]],
    signals: Signals,
    bank: Bank,
    known: Sequence[KnownActions],
) -> list[Mixed]:
    """
    Args:
        sides: The better policy, and the worse.
        trial: Its own seeds are not used.
        jobs: Each condition, with the seeds to run it on.
        signals: What rules read.
        bank: States from which `Inputs` are resampled.
        known: Each side's, which this adds to.
    """
    order = sorted(range(len(jobs)), key=lambda index: type(jobs[index][0]).__name__)
    trial = trial.on(seed for index in order for seed in [*jobs[index][1]] * 2)
    mixer = _Mixer(sides, trial, [jobs[index] for index in order], signals, bank, known)
    masks = any(side.head.masked for side in sides)
    with torch.inference_mode():
        [readouts] = run_episodes(mixer, trial, 1, [mixer], masks, "Handing over", portable=True)
    found, first = {}, 0
    for index in order:
        own = slice(first, first := first + 2 * len(jobs[index][1]))
        found[index] = Mixed(
            {name: each[own] for name, each in readouts.items()}, mixer.tally[own].numpy()
        )
    return [found[index] for index in range(len(jobs))]
