"""Any Gymnasium environment."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from hookedmesa.envs.channels import checked_names, known_names
from hookedmesa.envs.gym_batch import GymBatch, Readout
from hookedmesa.envs.hints import check_saw_no_contact_forces, missing_wrapper
from hookedmesa.envs.ids import has_older_bounds
from hookedmesa.envs.info_readouts import parse_info_readouts
from hookedmesa.envs.plan import Plan, Request
from hookedmesa.envs.protocol import Batch, Environment, Targets, misfit
from hookedmesa.envs.recipe import NO_CONTACT_FORCES, Source
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.repeatability import Rehearsal, Repeats
from hookedmesa.envs.shared_batch import SharedBatch
from hookedmesa.envs.simulators import Env, Simulators, may_be_reused
from hookedmesa.envs.spaces import (
    ARRAY_SPACES,
    array_spaces,
    as_target,
    category_counts,
    fitted_to_spaces,
    unused_range,
)
from hookedmesa.envs.wrappers.actions import FrameSkip
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.registry import REGISTRY
from hookedmesa.stats.patching import ACTION_DISTANCES

DEFAULT_STEP_CAP = 1000
MAX_STEP_CAP = 100_000
# A costly step hides the cost of a small batch, which fits the cache and keeps more workers busy.
ROWS_BY_SIMULATOR = {"mujoco": 64, "box2d": 128}
ROWS_IF_IMAGES, IMAGE_VALUES = 32, 4096


def _check_readout_names(names: list[str]) -> None:
    """A readout's name becomes part of columns, which must not be those of anything else."""
    taken = {"return", "steps", "seed", "low", "high", "ratio_of_means", *ACTION_DISTANCES}
    taken |= REGISTRY.reserved_readouts
    endings = ("_low", "_high", "_ratio_of_means")
    taken |= {name + ending for name in ("return", "steps", *names) for ending in endings}
    for name in names:
        if name in taken:
            raise InputError(f"{name!r} cannot name a readout: result tables use it already.")
        if not name.isidentifier() or name != name.lower():
            raise InputError(f"{name!r} cannot name a readout: use a lower-case word.")


class GymEnvironment(Environment):
    """A Gymnasium environment, of which each running episode has its own instance.

    An id also gets the arguments and wrappers that a policy's side files record, under those given
    here. A function is taken as it is.

    Args:
        source: An id, a function that makes an environment, or its name as `module:callable`.
        readouts: Functions of a `Trajectory` by name, beside `return` and `steps`.
        max_steps: Where episodes are cut. By default the time limit, or 1,000 without one.
        channels: A name for each value of the observation. Gymnasium's own tasks have them.
        env_kwargs: Arguments of `gymnasium.make`, or of the function.
        wrappers: Functions of an environment, or names such as `FrameSkip(skip=2)`.
        frame_stack: How many observations to join, as `VecFrameStack` does.
        info_readouts: Entries of `info`, as `KEY` for the last value or as `KEY:sum`.

    Example:
        >>> env = GymEnvironment("CartPole-v1", {"end_x": lambda run: run.observations[-1][0]})
        >>> env.judged
        ('return', 'steps', 'end_x')
    """

    max_rows = 256

    def __init__(
        self,
        source: Source | Plan,
        readouts: Mapping[str, Readout] | None = None,
        max_steps: int | None = None,
        channels: Sequence[str] | None = None,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[str | Wrap] = (),
        frame_stack: int | None = None,
        info_readouts: Sequence[str] = (),
    ) -> None:
        if not isinstance(source, Plan):
            request = Request.of(source, env_kwargs, wrappers, frame_stack)
            source = Plan(request, request.source or "")
        self.readouts: dict[str, Readout] = {
            **parse_info_readouts(info_readouts),
            **(readouts or {}),
        }
        _check_readout_names(list(self.readouts))
        self.judged = ("return", "steps", *self.readouts)
        self._follow(source, max_steps, channels)

    def _follow(self, plan: Plan, max_steps: int | None, channels: Sequence[str] | None) -> None:
        self._plan, self._given = plan, (max_steps, channels)
        self.factory, self.notes = plan.recipe, plan.notes
        self.max_rows, self.repeats = type(self).max_rows, True
        with self.factory() as sample:
            self.observation_space = sample.observation_space
            self.action_space = sample.action_space
            spec = sample.unwrapped.spec
            self.name = spec.id if spec else type(sample.unwrapped).__name__
            limit, self.channel_names = _time_limit(sample), known_names(sample)
            self._forgetful = isinstance(self.factory.source, str) and may_be_reused(sample)
            module = type(sample.unwrapped).__module__
        self._simulator = module.partition(".")[0]
        sizes = (rows for name, rows in ROWS_BY_SIMULATOR.items() if name in module)
        self.worker_rows = next(sizes, self.max_rows)
        if sum(map(math.prod, self.observation_shapes())) > IMAGE_VALUES:
            self.worker_rows = ROWS_IF_IMAGES
        if channels is not None:
            self.channel_names = checked_names(channels, self.observation_shapes())
        usable = bool(array_spaces(self.observation_space))
        if not usable or not isinstance(self.action_space, ARRAY_SPACES):
            kind = type(self.action_space if usable else self.observation_space).__name__
            such = f", such as {option('wrappers', 'FlattenObservation')}" * (not usable)
            raise InputError(f"{self.name} has a {kind} space. Flatten it with a wrapper{such}.")
        usual = min(limit or DEFAULT_STEP_CAP, MAX_STEP_CAP)
        self.max_steps = usual if max_steps is None else max_steps
        check_count("The step cap", self.max_steps, 1, MAX_STEP_CAP)
        if self.factory.retired:
            self.notes += (
                f"{self.factory.retired} is retired, so {self.factory} was run in its place. "
                "Returns may differ from those published for the older version.",
            )
        if limit is None or self.max_steps < limit:
            has = "no time limit" if limit is None else f"a time limit of {limit:,} steps"
            cut = f"episodes were cut at {self.max_steps:,} steps"
            self.notes += (f"{self.name} has {has}; {cut}.",)
        self._rehearsal: Rehearsal | None = None
        self._simulators = Simulators(self.factory)

    def for_policies(self, infos: Sequence[PolicyInfo]) -> Environment:
        if self._plan.infos or not any(info.environment for info in infos):
            return self
        plan = Plan(self._plan.request, self._plan.fallback, infos)
        if plan.recipe == self.factory and not plan.notes:
            return self
        other = copy.copy(self)
        other._follow(plan, *self._given)
        return other

    def settings(self) -> dict[str, object]:
        changes = self.factory.changes
        return super().settings() | ({"with": changes} if changes else {})

    def observation_shapes(self) -> list[tuple[int, ...]]:
        return [part.shape or () for part in array_spaces(self.observation_space).values()]

    def check_repeats(self) -> None:
        if self._rehearsal is not None:
            return
        with self.factory.blamed(f"Running {self.factory}"):
            self._rehearsal = Rehearsal(self.factory, self.max_steps)
            if self._forgetful and self._rehearsal.survives_reuse():
                self._simulators = Simulators(self.factory, reuses=True)
        if self._rehearsal.repeats is Repeats.ALONE:
            self.max_rows = 1
            self.notes += (
                f"Copies of {self.name} share state, such as np.random, so its episodes were run "
                "one at a time. Drawing from self.np_random lets them run as a batch.",
            )
        if self._rehearsal.repeats is Repeats.NEVER:
            self.repeats = False
            self.notes += (
                f"{self.name} does not repeat: the same seed and actions gave different episodes. "
                "Episodes of one seed are therefore not paired, intervals hold that noise too, "
                "and these numbers will differ from run to run.",
            )

    def rough_seconds(self, episodes: int) -> float:
        return episodes * self._rehearsal.seconds if self._rehearsal else 0.0

    def survives_forks(self) -> bool:
        return self._rehearsal is not None and self._rehearsal.survives_forks()

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        return GymBatch(self._simulators, seeds, self.readouts, self.max_steps)

    def start_sharing(self, seeds: list[int], device: torch.device) -> Batch:
        kind = SharedBatch if self.repeats and len(set(seeds)) < len(seeds) else GymBatch
        return kind(self._simulators, seeds, self.readouts, self.max_steps)

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        policy = self._plan.admitted(policy, self.observation_space)
        explained = self._plan.explains_bounds(policy.info, self.name)
        explained = explained or has_older_bounds(self.name, policy.info.observation_space)
        if NO_CONTACT_FORCES in self.factory.wrappers:
            check_saw_no_contact_forces(policy, self.name)
        try:
            return fitted_to_spaces(policy, self.observation_space, self.action_space, explained)
        except InputError as error:
            name = self.name + f" (for {self.factory.retired})" * bool(self.factory.retired)
            hint = missing_wrapper(policy, self.observation_space, self._simulator)
            raise misfit(policy, name, f"{error} {hint}".strip()) from error.__cause__

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        return self._plan.remarks(policy.info) + unused_range(policy, self.action_space)

    def probe_targets(self, episodes: Episodes) -> Targets:
        space = self.action_space
        return {
            "return_to_go": episodes.rewards.flip(1).cumsum(1).flip(1),
            "action": as_target(
                episodes.actions, category_counts(space), getattr(space, "start", 0)
            ),
        }


def _time_limit(env: Env) -> int | None:
    """The most steps that an episode can take, counted outside any wrapper that repeats them."""
    task: Any = env
    if isinstance(env, gymnasium.wrappers.TimeLimit):
        return env._max_episode_steps
    if isinstance(env, gymnasium.Wrapper):
        inner = _time_limit(env.env)
        if isinstance(env, gymnasium.wrappers.AtariPreprocessing):
            return inner and math.ceil(inner / env.frame_skip)
        return inner and math.ceil(inner / env.skip) if isinstance(env, FrameSkip) else inner
    # These simulators count for themselves.
    if hasattr(task, "ale"):
        frames = task.ale.getInt("max_num_frames_per_episode")
        return math.ceil(frames / int(np.min(task._frameskip))) or None
    return int(task.max_steps) if hasattr(task, "gen_obs_grid") else None
