"""Dividing a sweep's episodes into batches, and running those here or on workers."""

import logging
import math
import pickle
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Int

from hookedmesa.envs.record import Moment, Readouts, join_readouts
from hookedmesa.episodes.arms import Arm, Runners
from hookedmesa.episodes.loop import Advance, Roster, Task, run_batch
from hookedmesa.episodes.pairing import Evidence, RunAgainError, check_batch, stay_here
from hookedmesa.episodes.watchers import Log, Watcher
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.intervention import Intervened, members, weights_in
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.layers import has_torch_hooks
from hookedmesa.progress import track
from hookedmesa.workers import (
    default_jobs,
    one_thread,
    open_workers,
    packed,
    sending_source_of,
    users_modules,
)

_log = logging.getLogger("hookedmesa")
FEWEST_ROWS = 8
# Each arm has a cost at every step.
MOST_ARMS_IN_A_BATCH = 16
# A single arm's steps cost less than outgrowing the cache does, so its batches are halved to this.
ROWS_OF_ONE_ARM = 128
# The simulation for which one more worker pays, of episodes that are reckoned at so many steps.
SECONDS_FOR_A_WORKER, RECKONED_STEPS = 0.06, 200
# Below this, torch's waiting threads take more from the simulators than they give the policy.
FEWEST_WEIGHTS_FOR_THREADS = 1_000_000
# The part of an accelerator that a batch may fill, and about what logs keep of each step.
MEMORY_PORTION, VALUES_OF_A_STEP = 0.25, 64


class _Outcome(NamedTuple):
    readouts: Readouts
    watchers: Sequence[Watcher]
    failures: dict[int, str]


def _play(task: Task, advance: Advance = lambda steps: None) -> _Outcome:
    with torch.no_grad():
        # The loop sets the step that hooks can ask for, which must not outlive it.
        readouts = copy_context().run(run_batch, task, advance)
    failed = np.isin(task.episodes.places, list(task.failures))
    for name in readouts.keys() - {"steps"}:
        readouts[name][failed] = np.nan
    return _Outcome(readouts, task.watchers, task.failures)


def _play_elsewhere(task: bytes) -> bytes | str:
    """Each task is its own copy, even among a Dask worker's threads."""
    try:
        outcome = _play(pickle.loads(task))
        # Only what was kept goes back, and not the agents that a log may hold.
        for log in outcome.watchers:
            assert isinstance(log, Log)
            log.followers = ()
            log.finish()
        return packed(outcome)
    # The caller then runs it, and gets what one process gives, tracebacks included.
    except InputError:
        return ""
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


@dataclass
class Job:
    """The arms of a sweep that share an environment. The attributes are those of `Task`."""

    runners: Runners
    arms: Mapping[int, Arm]
    roster: Roster
    moments: Mapping[int, Moment]
    watchers: Sequence[Watcher]
    hooks: HookList
    tolerant: bool

    @cached_property
    def _agents(self) -> list[Intervened]:
        return [Intervened(arm.agent, arm.interventions, "") for arm in self.arms.values()]

    @cached_property
    def _networks(self) -> list[HookedMesaPolicy]:
        everyone = {member for agent in self._agents for member in members(agent)}
        return [each for each in everyone if isinstance(each, HookedMesaPolicy)]

    @cached_property
    def is_tied_here(self) -> bool:
        """Whether something may collect what it sees, which a worker or a rerun would spoil."""
        if self.hooks or not all(isinstance(each, Log) for each in self.watchers):
            return True
        for each in self._networks:
            if each.has_hooks or any(map(has_torch_hooks, each.modules())):
                return True
        interventions = [arm.interventions for arm in self.arms.values()]
        return bool(users_modules(interventions, skipping=(HookedMesaPolicy, Controller)))

    def rows_that_fit(self, memory: int) -> int:
        """On an accelerator with so many bytes. Each step costs a launch of every kernel, however
        few rows it has. A row may hold all sites of every network, and a watcher every step's."""
        sizes = [(name, site.size) for each in self._networks for name, site in each.sites.items()]
        watched = {site for each in self.watchers for site in each.sites}
        steps, values = self.runners.trial.env.max_steps, sum(size for _, size in sizes)
        kept = steps * (VALUES_OF_A_STEP + sum(size for name, size in sizes if name in watched))
        return max(1, int(MEMORY_PORTION * memory) // (4 * (values + kept)))

    def _batches(self) -> list[Int[np.ndarray, " _row"]]:
        """Positions in the roster. They never depend on the workers that there are."""
        env, roster = self.runners.trial.env, self.roster
        if env.stepping.on_device and (device := self.runners.trial.device).type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            rows = vars(env).get("max_rows") or self.rows_that_fit(memory)
            parts = math.ceil(len(roster.places) / rows)
            return np.array_split(np.arange(len(roster.places)), parts)
        total, most_rows = len(roster.places), min(env.stepping.worker_rows, env.max_rows)
        if len(self.arms) == 1:
            most_rows = min(most_rows, max(most_rows // 2, ROWS_OF_ONE_ARM))
        if (
            not env.stepping.seconds
            or min(most_rows, total // 2) < FEWEST_ROWS
            or self.is_tied_here
        ):
            return env.batches(roster.seeds)
        # An even number of like batches. A seed's arms are together, to share simulators, and the
        # seeds are shuffled, since neighbouring episodes are often alike in length.
        distinct, seed_of = np.unique(roster.seeds, return_inverse=True)
        shuffled = np.random.default_rng(0).permutation(len(distinct))[seed_of]
        order = np.lexsort((shuffled, (roster.arms - roster.arms[0]) // self._arms_in_a_tile()))
        return list(map(np.sort, np.array_split(order, 2 * math.ceil(total / (2 * most_rows)))))

    def _arms_in_a_tile(self) -> int:
        """Arms of few seeds would fill no batch."""
        tiles = math.ceil(len(self.arms) / MOST_ARMS_IN_A_BATCH)
        tiles = min(tiles, math.ceil(len(self.roster.places) / self.runners.trial.env.max_rows))
        return math.ceil(len(self.arms) / tiles)

    def _task(self, batch: Int[np.ndarray, " _row"]) -> Task:
        env, roster = self.runners.trial.env, self.roster.only(batch)
        watchers = [each.blank() if isinstance(each, Log) else each for each in self.watchers]
        is_batch = len(batch) > 1 and env.repeats and not env.stepping.is_known
        if (is_batch and not env.stepping.rows_are_fixed) or not env.is_checked:
            watchers.append(Evidence(env.stepping.is_known))
        arms = {number: self.arms[number] for number in np.unique(roster.arms).tolist()}
        moments = {p: self.moments[p] for p in roster.places.tolist() if p in self.moments}
        return Task(self.runners, arms, roster, moments, watchers, self.hooks, self.tolerant)

    def _workers_wanted(self, batches: int) -> int:
        """0 if the batches are to run here."""
        trial, env = self.runners.trial, self.runners.trial.env
        steps = len(self.roster.places) * min(env.max_steps, RECKONED_STEPS)
        worthwhile = int(steps * env.stepping.seconds / SECONDS_FOR_A_WORKER)
        jobs = min(trial.jobs or min(default_jobs(), worthwhile), batches)
        is_wanted = trial.dask is not None or (jobs > 1 and env.stepping.seconds)
        # Copies that affect one another could meet in the threads of one Dask worker.
        can_leave = env.repeats and env.max_rows > 1 and not env.stepping.stays_here
        if not (is_wanted and can_leave and trial.device.type == "cpu"):
            return 0
        if self.is_tied_here and trial.dask is not None:
            _log.warning("Hooks and functions of your own run in this process, not on Dask.")
        return 0 if self.is_tied_here else max(jobs, 1)

    def _can_be_sent(self, batch: np.ndarray) -> bool:
        trial = self.runners.trial
        try:
            packed((self._task(batch), self._agents))
        # Only a user's object fails to pickle, and it may fail in any way.
        except Exception as error:
            said = f"The environment or an agent cannot be sent to a worker: {error}."
            if trial.dask is not None:
                raise InputError(f"{said} Leave out {option('dask')}.") from error
            stay_here(trial.env, said)
            return False
        return True

    def _is_the_same_here(self, batch: np.ndarray, played: _Outcome) -> bool:
        """What a worker imports for itself lacks whatever has been changed in it since."""
        here = _play(self._task(batch[:1])).readouts["return"][0]
        return bool(np.isclose(here, played.readouts["return"][0], equal_nan=True))

    def _elsewhere(self, batches: Sequence[np.ndarray]) -> Generator[_Outcome, None, None]:
        """For the first so many batches: all, none, or those before one that failed there."""
        trial, env = self.runners.trial, self.runners.trial.env
        if not (jobs := self._workers_wanted(len(batches))):
            return
        users = users_modules((env, self._agents, self.watchers))
        is_known = env.stepping.is_known and not users
        if not (is_known or trial.jobs or trial.dask):
            return
        with sending_source_of(users):
            if not (is_known or self._can_be_sent(batches[0])):
                return
            with open_workers(jobs, trial.dask, forks=is_known, owner=env) as workers:
                tasks = (packed(self._task(batch)) for batch in batches)
                for number, outcome in enumerate(workers.in_order(_play_elsewhere, tasks)):
                    if isinstance(outcome, str):
                        if outcome:
                            _log.warning("A batch failed on a worker, and is run here. %s", outcome)
                        return
                    played: _Outcome = pickle.loads(outcome)
                    if users and number == 0 and not self._is_the_same_here(batches[0], played):
                        stay_here(env, "An episode went otherwise on a worker.")
                        return
                    yield played

    def _attempt(self, label: str) -> list[tuple[np.ndarray, _Outcome]]:
        trial, batches, done = self.runners.trial, self._batches(), []
        steps = trial.env.max_steps
        with (
            track(label, len(self.roster.places) * steps) as advance,
            closing(self._elsewhere(batches)) as elsewhere,
        ):
            logs = [each.blank() if isinstance(each, Log) else None for each in self.watchers]
            for batch in batches:
                if (sent := next(elsewhere, None)) is not None:
                    advance(len(batch) * steps)
                outcome = sent or _play(self._task(batch), advance)
                for evidence in outcome.watchers[len(logs) :]:
                    assert isinstance(evidence, Evidence)
                    roster = self.roster.only(batch)
                    check_batch(trial, roster, outcome.readouts, evidence, sent is not None)
                for log, part in zip(logs, outcome.watchers, strict=False):
                    if log is not None:
                        log.take_in(part)  # type: ignore[arg-type]
                done.append((batch, outcome._replace(watchers=())))
            # The workers are kept for the next sweep only if they are let finish.
            next(elsewhere, None)
        for watcher, log in zip(self.watchers, logs, strict=True):
            if isinstance(watcher, Log) and log is not None:
                watcher.take_in(log)
        return done

    def run(self, label: str) -> tuple[Readouts, list[str]]:
        """The readouts in the order of the roster, and what went wrong in any episodes."""
        env = self.runners.trial.env
        is_small = env.stepping.seconds and weights_in(self._agents) < FEWEST_WEIGHTS_FOR_THREADS
        with one_thread() if is_small else nullcontext():
            while True:
                try:
                    done = self._attempt(label)
                    break
                except RunAgainError:
                    if self.is_tied_here:
                        raise InputError(
                            f"Episodes of {env.name} turned out to need running one at a time, "
                            "after your hooks had seen them. Pass a GymEnvironment or an "
                            "Environment whose max_rows is set to 1."
                        ) from None
        order = np.concatenate([batch for batch, _ in done]).argsort()
        joined = join_readouts([outcome.readouts for _, outcome in done])
        readouts = env.review({name: column[order] for name, column in joined.items()})
        whole = Task(self.runners, self.arms, self.roster, {}, (), (), self.tolerant)
        whole.failures = {place: why for _, each in done for place, why in each.failures.items()}
        for name, column in readouts.items():
            for row in np.flatnonzero(~np.isfinite(column)):
                whole.fail(
                    int(self.roster.places[row]), f"its {name} was missing, NaN or infinite."
                )
                column[row] = np.nan
        return readouts, [whole.failures[place] for place in sorted(whole.failures)]
