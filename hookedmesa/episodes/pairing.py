"""Whether an environment pairs its arms: the same seed and actions must give the same episode.

A few of each batch's own episodes are played again, alone and in this process. Random steps would
not do, since they never reach what a good policy reaches.
"""

import logging
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Batch, Environment, add_note
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Roster
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import ActionLog
from hookedmesa.errors import InputError
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves

# How many of a batch's episodes there are for each that is played again, and how many must be
# alike to show that the seed does nothing.
ONE_IN, FEWEST_SEEDS = 16, 4
_SEEN, _EARNED, _INFO = "what was observed", "what was earned", "info "
_COUNTED = {"return", "steps"}
_log = logging.getLogger("hookedmesa")
Marks = dict[str, float]


class RunAgainError(Exception):
    """The episodes cannot be trusted, and the environment is now set to be run another way."""


def _numbers(info: Mapping[Any, Any], prefix: str = _INFO) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, int | float | np.number | np.bool_):
            yield f"{prefix}{key}", float(value % 2**53 if type(value) is int else value)
        elif isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.")


def _marks(
    batch: Batch, reward: Float[Tensor, " row"], with_infos: bool
) -> dict[str, Float[np.ndarray, " row"]]:
    """Numbers that stand for each row's step. Their sums stand for its episode."""
    seen = np.hstack([part.flatten(1).cpu().numpy() for part in leaves(batch.observe())])
    weighted = np.nan_to_num(seen, posinf=0, neginf=0) * np.linspace(1, 2, seen.shape[1])
    marks = {_SEEN: weighted.sum(axis=1), _EARNED: reward.cpu().numpy()}
    for row, info in enumerate((with_infos and batch.infos()) or ()):
        for name, value in _numbers(info):
            marks.setdefault(name, np.zeros(len(seen)))[row] = value
    return marks


def _global_streams() -> tuple[object, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:], random.getstate(), torch.get_rng_state().numpy().tobytes()


class Played(NamedTuple):
    seed: int
    actions: Shaped[Tensor, "_step ..."]
    marks: Marks


class Evidence(ActionLog):
    """Of one batch: each episode's marks, and if the environment is unknown, its actions too.

    Attributes:
        draws: The steps during which a random stream that all episodes share moved.
        beside_threads: Whether another thread, such as a Dask client's, may have moved it.
    """

    def __init__(self, is_known: bool) -> None:
        super().__init__()
        self._is_known, self.beside_threads = is_known, False
        self.draws: set[int] = set()

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if not self._is_known:
            super().before(step, move, batch)
            self._streams = _global_streams()

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        if not self._is_known and _global_streams() != self._streams:
            self.draws.add(len(self.entries) - 1)
            self.beside_threads |= threading.active_count() > 1
        for name, values in _marks(batch, reward, not self._is_known).items():
            self.add(name, step.places.cpu().numpy(), values)

    def marks(self, name: str, roster: Roster) -> Float[np.ndarray, " row"]:
        return self.total(name, int(roster.places[-1]) + 1).take(roster.places)

    def samples(self, roster: Roster, readouts: Readouts) -> Iterator[Played]:
        """The best, the worst, the first that failed, and one in every few."""
        earned, (places, actions) = self.marks(_EARNED, roster), self.by_episode()
        ends = np.nan_to_num(earned).argmax(), np.nan_to_num(earned).argmin(), earned.argmax()
        for row in dict.fromkeys([*range(0, len(earned), ONE_IN), *map(int, ends)]):
            marks = {name: float(self.marks(name, roster)[row]) for name in self.sums}
            if np.isfinite(readouts["return"][row]):
                marks |= {name: float(readouts[name][row]) for name in readouts.keys() - _COUNTED}
            yield Played(int(roster.seeds[row]), actions[places == roster.places[row]], marks)


def _draws_globally(trial: Trial, roster: Roster, evidence: Evidence) -> bool:
    """The environment's own draw, unlike another thread's, recurs on the same step."""
    if not evidence.beside_threads:
        return bool(evidence.draws)
    places, actions = evidence.by_episode()
    for place, seed in zip(roster.places, roster.seeds, strict=True):
        with closing(start_batch(trial, [int(seed)])) as batch:
            for number, action in enumerate(actions[places == place][: max(evidence.draws) + 1]):
                before = _global_streams() if number in evidence.draws else None
                _, ended = batch.step(action[None].to(trial.device))
                if before is not None and _global_streams() != before:
                    return True
                if ended[0]:
                    break
    return False


def _alone(trial: Trial, played: Played) -> Marks:
    marks: Any = Counter()
    with closing(start_batch(trial, [played.seed])) as batch:
        for action in played.actions:
            reward, ended = batch.step(action[None].to(trial.device))
            marks.update({name: float(own[0]) for name, own in _marks(batch, reward, True).items()})
            if ended[0]:
                break
        readouts = {name: float(own[0]) for name, own in batch.readouts().items()}
    return dict(marks) | {name: readouts[name] for name in readouts.keys() & played.marks}


def _differing(trial: Trial, first: Marks, second: Marks) -> set[str]:
    # A simulator that steps its rows in one call may round them differently in another batch.
    allowed = 1e-9 if trial.env.stepping.seconds else 1e-4
    both = {name: (first.get(name, 0), second.get(name, 0)) for name in {*first, *second}}
    return {name for name, own in both.items() if not np.isclose(*own, allowed, allowed, True)}


def _but_info(names: set[str]) -> set[str]:
    """An entry of `info` may be a clock's, which no result rests on unless it is a readout."""
    return {name for name in names if not name.startswith(_INFO)}


def _check_takes_its_seed(trial: Trial, first: Played | None, is_one_episode: bool) -> None:
    env = trial.env
    if first is not None and isinstance(env, GymEnvironment):
        with env.on_one_instance() as reused:
            twice = [_alone(replace(trial, env=reused), first) for _ in range(2)]
        if _but_info(_differing(trial, *twice)):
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


def stay_here(env: Environment, reason: str) -> None:
    env.stepping = replace(env.stepping, stays_here=True)
    _log.warning("%s So the episodes run in one process.", reason)


def _run_one_at_a_time(env: Environment, why: str) -> None:
    env.max_rows = 1
    add_note(env, f"Episodes of {env.name} were run one at a time, since {why}.")
    raise RunAgainError


def _does_not_repeat(env: Environment, rows: int) -> None:
    env.repeats, env.is_checked = False, True
    add_note(
        env,
        f"{env.name} does not repeat: the same seed and actions gave different episodes. Episodes "
        "of one seed are therefore not paired, intervals hold that noise too, and these numbers "
        "will differ from run to run.",
    )
    if rows > 1 and isinstance(env, GymEnvironment) and "max_rows" not in vars(env):
        _run_one_at_a_time(
            env,
            "nothing shows that its instances leave one another alone. If they do, set max_rows on "
            "a GymEnvironment of it",
        )


def check_batch(
    trial: Trial, roster: Roster, readouts: Readouts, evidence: Evidence, elsewhere: bool
) -> None:
    """Settle what the environment allows. Raises `RunAgainError` if the batch assumed more."""
    env, rows = trial.env, len(roster.places)
    if rows > 1 and env.stepping.seconds and _draws_globally(trial, roster, evidence):
        env.is_checked = False
        _run_one_at_a_time(env, "it draws from a global random stream, and not from self.np_random")
    samples = [] if env.stepping.is_known else list(evidence.samples(roster, readouts))
    for played in samples[-FEWEST_SEEDS:] if env.stepping.rows_are_fixed else samples:
        again = _alone(trial, played)
        changed = _differing(trial, played.marks, again)
        # Within the rounding that a batch is allowed, a clock may seem steady.
        changed = _but_info(changed) if env.stepping.rows_are_fixed else changed
        unsteady = _differing(trial, again, _alone(trial, played)) if changed else set[str]()
        if not _but_info(unsteady) and not changed - unsteady:
            continue
        if elsewhere:
            stay_here(env, f"{env.name} gives other episodes on a worker.")
            raise RunAgainError
        if _but_info(unsteady) or rows == 1 or env.stepping.rows_are_fixed:
            return _does_not_repeat(env, rows)
        env.is_checked = True
        _run_one_at_a_time(env, "they affect one another, as through a class attribute or a file")
    if not env.is_checked:
        own = roster.arms == roster.arms[0]
        marks = np.array([evidence.marks(_SEEN, roster), *readouts.values()]).T[own]
        is_enough = len(set(roster.seeds[own])) >= FEWEST_SEEDS
        is_one_episode = is_enough and bool((marks == marks[0]).all())
        _check_takes_its_seed(trial, samples[0] if samples else None, is_one_episode)
        env.is_checked = is_enough or env.max_rows < FEWEST_SEEDS
    return None
