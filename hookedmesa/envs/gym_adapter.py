"""Any Gymnasium environment."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self

import gymnasium
import numpy as np
import torch

from hookedmesa.envs import simulators
from hookedmesa.envs.channels import checked_names, known_names
from hookedmesa.envs.gym_batch import (
    CUT,
    GymBatch,
    InfoReadout,
    KeysSeen,
    Readout,
    Setup,
    parse_info_readouts,
)
from hookedmesa.envs.plan import EnvRequest, Plan
from hookedmesa.envs.protocol import (
    Batch,
    Environment,
    Stepping,
    add_note,
    misfit,
    observation_shapes,
)
from hookedmesa.envs.recipe import NO_CONTACT_FORCES, Source, has_older_bounds
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.simulators import Altered, Env, Simulators
from hookedmesa.envs.spaces import (
    ARRAY_SPACES,
    array_spaces,
    check_saw_no_contact_forces,
    fitted_to_spaces,
    missing_wrapper,
    unused_range,
)
from hookedmesa.envs.teams import TeamEnv
from hookedmesa.envs.wrappers.baselines import FrameSkip
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.registry import REGISTRY
from hookedmesa.stats.patching import ACTION_DISTANCES
from hookedmesa.workers import users_modules

DEFAULT_STEP_CAP = 1000
MAX_STEP_CAP = 100_000
# A costly step hides the cost of a small batch, which fits the cache and keeps more workers busy.
ROWS_BY_SIMULATOR = {simulators.MUJOCO: 64, simulators.BOX2D: 128}
ROWS_IF_IMAGES, IMAGE_VALUES = 32, 4096
UNKNOWN_STEP_SECONDS = 1e-4


class Adapter(Environment):
    """Another library's simulator, from whose `info` and episodes further readouts can be made."""

    functions: Mapping[str, Readout] = {}
    entries: Mapping[str, InfoReadout] = {}
    info_keys: KeysSeen

    def _read(self, functions: Mapping[str, Readout], entries: Mapping[str, InfoReadout]) -> None:
        self.functions = {**self.functions, **functions}
        entries = {**self.entries, **entries}
        self.entries = {name: e for name, e in entries.items() if name not in self.functions}
        self.judged = ("return", "steps", *self.entries, *self.functions)
        # A readout's name becomes part of columns, which must not be those of anything else.
        taken = {"return", "steps", "seed", "low", "high", "ratio_of_means", *ACTION_DISTANCES}
        taken |= REGISTRY.reserved_readouts
        taken |= {n + end for n in self.judged for end in ("_low", "_high", "_ratio_of_means")}
        for name in self.judged[2:]:
            if name in taken:
                raise InputError(f"{name!r} cannot name a readout: result tables use it already.")
            if not name.isidentifier() or name != name.lower():
                raise InputError(f"{name!r} cannot name a readout: use a lower-case word.")

    def also_reading(
        self, functions: Mapping[str, Readout], entries: Mapping[str, InfoReadout]
    ) -> Self:
        """The same, with more readouts."""
        other = copy.copy(self)
        other._read(functions, entries)
        return other

    def _settle(self, max_steps: int | None, limit: int | None, flattener: str = "") -> None:
        """Check its spaces, and set its step cap."""
        usable = bool(array_spaces(self.observation_space))
        if not usable or not isinstance(self.action_space, ARRAY_SPACES):
            kind = type(self.action_space if usable else self.observation_space).__name__
            such = "" if usable else f", such as {flattener or 'FlattenObservation'}"
            raise InputError(f"{self.name} has a {kind} space. Flatten it with a wrapper{such}.")
        usual = min(limit or DEFAULT_STEP_CAP, MAX_STEP_CAP)
        self.max_steps, self.info_keys = usual if max_steps is None else max_steps, KeysSeen()
        check_count("The step cap", self.max_steps, 1, MAX_STEP_CAP)


class GymEnvironment(Adapter):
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
            request = EnvRequest.of(source, env_kwargs, wrappers, frame_stack)
            source = Plan(request, request.source or "")
        self._read(readouts or {}, parse_info_readouts(info_readouts))
        self._follow(source, max_steps, channels)

    def _follow(self, plan: Plan, max_steps: int | None, channels: Sequence[str] | None) -> None:
        self._plan, self._given = plan, (max_steps, channels)
        self.factory, self.notes = plan.recipe, plan.notes
        self.repeats, self.is_checked = True, False
        with self.factory() as sample:
            self.observation_space = sample.observation_space
            self.action_space = sample.action_space
            spec = sample.unwrapped.spec
            self.name = spec.id if spec else type(sample.unwrapped).__name__
            if isinstance(team := sample.unwrapped, TeamEnv):
                own = team.observation_space, team.action_space
                if (self.observation_space, self.action_space) != own:
                    raise InputError("Wrap a team's environment with PettingZoo's own wrappers.")
                self.name, self.seats, self.groups = team.name, team.seats, team.groups
            self._limits, self.channel_names = _time_limits(sample), known_names(sample)
            self._simulator = type(sample.unwrapped).__module__.partition(".")[0]
            family = simulators.family_of(sample)
            self.task = type(sample.unwrapped).__name__ if family else ""
            self.task = "MiniGrid" if family == "minigrid." else self.task
        if channels is not None:
            self.channel_names = checked_names(channels, observation_shapes(self))
        limit = min(self._limits, default=None)
        self._settle(max_steps, limit, option("wrappers", "FlattenObservation"))
        if self.factory.retired:
            add_note(
                self,
                f"{self.factory.retired} is retired, so {self.factory} was run in its place. "
                "Returns may differ from those published for the older version.",
            )
        rows = ROWS_BY_SIMULATOR.get(family or "", self.max_rows)
        if sum(map(math.prod, observation_shapes(self))) > IMAGE_VALUES:
            rows = ROWS_IF_IMAGES
        is_librarys = simulators.is_librarys(self.factory.spec)
        self.copies_rows = is_librarys and not users_modules(self.factory)
        seconds = simulators.STEP_SECONDS.get(family or "", UNKNOWN_STEP_SECONDS)
        self.stepping = Stepping(self.copies_rows, seconds, rows)
        self._simulators = Simulators(self.factory, family if self.copies_rows else None)
        # Kept apart, so that no plain episode ever runs in a model that has been changed.
        self._for_altering = Simulators(self.factory, self._simulators.family)

    def for_policies(self, infos: Sequence[PolicyInfo]) -> "GymEnvironment":
        """This environment, with whatever these policies' side files add to it."""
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

    @contextmanager
    def on_one_instance(self) -> Iterator["GymEnvironment"]:
        """The same, but an episode begins in the instance in which the last one ended."""
        other = copy.copy(self)
        other._simulators = Simulators(self.factory, None, reuses=True)
        with closing(other._simulators):
            yield other

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        setup = Setup(self._simulators, self.entries, self.functions, self.max_steps)
        return GymBatch([setup] * len(seeds), seeds)

    def start_altered(
        self, seeds: list[int], arguments: Sequence[Mapping[str, Any]], wraps: Sequence[Wrap | None]
    ) -> Batch:
        """Each episode has its own further arguments, and perhaps a wrapper around all others."""
        setups = []
        for kwargs, wrap in zip(arguments, wraps, strict=True):
            own = self._simulators
            if kwargs or wrap:
                recipe = replace(self.factory, kwargs={**self.factory.kwargs, **kwargs})
                own = Altered(self._for_altering, recipe if kwargs else None, wrap)
            setups.append(Setup(own, self.entries, self.functions, self.max_steps))
        return GymBatch(setups, seeds)

    def review(self, readouts: Readouts) -> Readouts:
        for key in self.info_keys.missing(self.entries, readouts):
            raise InputError(f"No episode's info had {key!r}.{self._keys_of_info()}")
        is_cut = CUT in readouts and bool((readouts.pop(CUT) == 1).any())
        self._note_limits(int(readouts["steps"].max()), is_cut)
        return readouts

    def _keys_of_info(self) -> str:
        with self.factory() as env:
            env.reset(seed=0)
            keys = ", ".join(sorted(map(str, env.step(env.action_space.sample())[-1])))
        return f" At a first step it had: {keys or 'nothing'}."

    def _note_limits(self, longest: int, is_cut: bool) -> None:
        limit = min(self._limits, default=math.inf)
        # A limit further out than another was meant to raise it.
        asked = self._given[0] or (self._limits or [0])[0]
        if longest >= self.max_steps and self.max_steps < limit:
            has = f"a time limit of {limit:,} steps" if limit < MAX_STEP_CAP else "a longer limit"
            has = has if self._limits else "no time limit"
            add_note(self, f"{self.name} has {has}; episodes were cut at {self.max_steps:,} steps.")
        elif is_cut:
            add_note(
                self,
                f"Episodes of {self.name} outlasted the time limit within its wrappers, and were "
                f"cut at {self.max_steps:,} steps. Raise that with {option('max_steps', 'N')}.",
            )
        elif limit == longest < asked:
            remedy = option("env_kwargs", f"max_episode_steps={asked}")
            add_note(
                self,
                f"The time limit of {self.name} ended episodes at {limit:,} steps, before the "
                f"{asked:,} that were allowed. For an id, {remedy} raises it.",
            )

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        policy = self._plan.admitted(policy, self.observation_space)
        explained = self._plan.explains_bounds(policy.info, self.name)
        explained = explained or has_older_bounds(self.name, policy.info.observation_space)
        if NO_CONTACT_FORCES in self.factory.wrappers:
            check_saw_no_contact_forces(policy, self.name)
        try:
            return fitted_to_spaces(policy, self.observation_space, self.action_space, explained)
        except InputError as error:
            name = f"{self.name} (for {old})" if (old := self.factory.retired) else self.name
            hint = missing_wrapper(policy, self.observation_space, self._simulator)
            raise misfit(policy, name, f"{error} {hint}".strip()) from error.__cause__

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        return self._plan.remarks(policy.info) + unused_range(policy, self.action_space)


def _time_limits(env: Env) -> list[int]:
    """Those of all its layers, in steps as they are counted outside any wrapper that repeats."""
    task: Any = env
    if isinstance(env, gymnasium.Wrapper):
        skip = env.skip if isinstance(env, FrameSkip) else 1
        skip = env.frame_skip if isinstance(env, gymnasium.wrappers.AtariPreprocessing) else skip
        own = [env._max_episode_steps] if isinstance(env, gymnasium.wrappers.TimeLimit) else []
        return [*own, *(math.ceil(limit / skip) for limit in _time_limits(env.env))]
    # These simulators count for themselves, and BabyAI's levels set their limit at each reset.
    if hasattr(task, "ale") and (frames := task.ale.getInt("max_num_frames_per_episode")):
        return [math.ceil(frames / int(np.min(task._frameskip)))]
    if hasattr(task, "gen_obs_grid"):
        return [int(task.max_steps) if getattr(task, "fixed_max_steps", True) else MAX_STEP_CAP]
    return []
