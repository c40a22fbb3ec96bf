"""Whether an environment pairs its arms: the same seed and actions must give the same episode.

A few of each batch's own episodes are played again, alone and in this process. Random steps would
not do, since they never reach what a good policy reaches.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Batch, add_note
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Roster
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import ActionLog
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves

_SEEN, _INFO = "what was observed", "info "
_log = logging.getLogger("hookedmesa")
Marks = dict[str, float]


class RunAgainError(Exception):
    """The episodes cannot be trusted, and the environment is now set to be run another way."""


def _numbers(info: Mapping[Any, Any], prefix: str = _INFO) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, int | float | np.number | np.bool_):
            yield f"{prefix}{key}", float(value)
        elif isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")


def _marks(batch: Batch, with_infos: bool) -> dict[str, Float[np.ndarray, " row"]]:
    """Numbers that stand for each row's step. Their sums stand for its episode."""
    parts = (part.flatten(1).cpu().numpy() for part in leaves(batch.observe()))
    seen = sum(np.nan_to_num(part, posinf=0, neginf=0).sum(axis=1, dtype=float) for part in parts)
    marks = {_SEEN: np.asarray(seen)}
    for row, info in enumerate((with_infos and batch.infos()) or ()):
        for name, value in _numbers(info):
            marks.setdefault(name, np.zeros_like(seen))[row] = value
    return marks


class Played(NamedTuple):
    seed: int
    actions: Shaped[Tensor, "_step ..."]
    marks: Marks


class Evidence(ActionLog):
    """Of one batch: each episode's marks, and its actions if it may be played again."""

    def __init__(self, keeps_actions: bool) -> None:
        super().__init__()
        self._keeps_actions = keeps_actions

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if self._keeps_actions:
            super().before(step, move, batch)

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        for name, values in _marks(batch, self._keeps_actions).items():
            self.add(name, step.places.cpu().numpy(), values)

    def of(self, roster: Roster, readouts: Readouts, row: int) -> Played:
        place, (places, actions) = int(roster.places[row]), self.by_episode()
        marks = {name: float(self.total(name, place + 1)[place]) for name in self.sums}
        marks |= {name: float(column[row]) for name, column in readouts.items()}
        return Played(int(roster.seeds[row]), actions[places == place], marks)


def _alone(trial: Trial, played: Played) -> Marks:
    marks: Any = Counter()
    with closing(start_batch(trial, [played.seed])) as batch:
        for action in played.actions:
            reward, ended = batch.step(action[None].to(trial.device))
            marks.update({name: float(own[0]) for name, own in _marks(batch, True).items()})
            marks.update({"return": float(reward[0]), "steps": 1})
            if ended[0]:
                break
        return dict(marks) | {name: float(own[0]) for name, own in batch.readouts().items()}


def _differing(trial: Trial, first: Marks, second: Marks) -> set[str]:
    # A simulator that steps its rows in one call may round them differently in another batch.
    allowed = 1e-9 if trial.env.stepping.seconds else 1e-4
    both = {name: (first.get(name, 0), second.get(name, 0)) for name in {*first, *second}}
    return {name for name, own in both.items() if not np.isclose(*own, allowed, allowed, True)}


def _but_info(names: set[str]) -> set[str]:
    """An entry of `info` may be a clock's, which no result rests on unless it is a readout."""
    return {name for name in names if not name.startswith(_INFO)}


def _are_one_episode(roster: Roster, readouts: Readouts, evidence: Evidence) -> bool:
    seen = evidence.total(_SEEN, int(roster.places[-1]) + 1)[roster.places]
    own = roster.arms == roster.arms[0]
    marks = np.array([seen, *readouts.values()]).T[own]
    return len(set(roster.seeds[own])) >= 4 and bool((marks == marks[0]).all())


def _check_takes_its_seed(trial: Trial, first: Played | None, is_one_episode: bool) -> None:
    env = trial.env
    if first is not None and isinstance(env, GymEnvironment):
        used = replace(trial, env=env.on_one_instance())
        if _but_info(_differing(trial, _alone(used, first), _alone(used, first))):
            cause = (
                f"{env.name} gives another episode when one instance is reset twice with one seed, "
                "and each episode here begins in a new instance."
            )
            remedy = "In reset, call super().reset(seed=seed), and draw from self.np_random."
            if is_one_episode:
                raise InputError(f"{cause} So every seed gave the same episode. {remedy}")
            add_note(env, f"{cause} What it carries between episodes was not tried. {remedy}")
    if is_one_episode:
        add_note(
            env,
            f"Every seed gave the same episode of {env.name}, so each result rests on one episode, "
            "and its interval shows nothing.",
        )


def check_batch(
    trial: Trial, roster: Roster, readouts: Readouts, evidence: Evidence, elsewhere: bool
) -> None:
    """Settle what the environment allows. Raises `RunAgainError` if the batch assumed more."""
    env, sound = trial.env, np.flatnonzero(np.isfinite(readouts["return"]))
    samples: Sequence[Played] = []
    if not env.stepping.is_known and len(sound):
        returns = readouts["return"][sound]
        rows = dict.fromkeys(sound[np.array([0, returns.argmax(), returns.argmin()])].tolist())
        samples = [evidence.of(roster, readouts, row) for row in rows]
    for played in samples:
        again = _alone(trial, played)
        if not (changed := _differing(trial, played.marks, again)):
            continue
        unsteady = _differing(trial, again, _alone(trial, played))
        if not _but_info(unsteady) and not changed - unsteady:
            continue
        if elsewhere:
            env.stepping = replace(env.stepping, stays_here=True)
            _log.warning("%s gives other episodes on a worker, so it uses one process.", env.name)
            raise RunAgainError
        if _but_info(unsteady) or len(roster.places) == 1:
            env.repeats, env.is_checked = False, True
            add_note(
                env,
                f"{env.name} does not repeat: the same seed and actions gave different episodes. "
                "Episodes of one seed are therefore not paired, intervals hold that noise too, "
                "and these numbers will differ from run to run.",
            )
            return
        env.max_rows, env.is_checked = 1, True
        add_note(
            env,
            f"Episodes of {env.name} affect one another, as they do through np.random or a class "
            "attribute, so they were run one at a time. Each needs its own state and random stream "
            "to run in a batch.",
        )
        raise RunAgainError
    if not env.is_checked:
        is_one_episode = _are_one_episode(roster, readouts, evidence)
        _check_takes_its_seed(trial, samples[0] if samples else None, is_one_episode)
        env.is_checked = len(set(roster.seeds[roster.arms == roster.arms[0]])) >= 4
