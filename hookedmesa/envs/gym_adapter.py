"""Any Gymnasium environment."""

from collections.abc import Mapping, Sequence

import gymnasium
import torch

from hookedmesa.envs.channels import checked_names, known_names
from hookedmesa.envs.gym_batch import Env, Factory, GymBatch, Readout
from hookedmesa.envs.protocol import Batch, Environment, Targets, misfit
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.repeatability import Repeats, repeatability
from hookedmesa.envs.spaces import (
    ARRAY_SPACES,
    array_spaces,
    as_target,
    category_counts,
    fitted_to_spaces,
    unused_range,
)
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.registry import REGISTRY
from hookedmesa.stats.patching import ACTION_DISTANCES

DEFAULT_STEP_CAP = 1000
MAX_STEP_CAP = 100_000


def _check_readout_names(names: list[str]) -> None:
    """A readout's name becomes part of columns, which must not be those of anything else."""
    taken = {"return", "steps", "seed", "low", "high", "ratio_of_means", *ACTION_DISTANCES}
    for readout, (suffix, label) in REGISTRY.readout_columns.items():
        taken |= {readout, suffix.lstrip("_"), label}
    endings = ("_low", "_high", "_ratio_of_means")
    taken |= {name + ending for name in ("return", "steps", *names) for ending in endings}
    for name in names:
        if name in taken:
            raise InputError(f"{name!r} cannot name a readout: result tables use it already.")
        if not name.isidentifier() or name != name.lower():
            raise InputError(f"{name!r} cannot name a readout: use a lower-case word.")


class GymEnvironment(Environment):
    """A Gymnasium environment, of which each seed gets its own instance.

    Args:
        source: An id, or a function that makes an environment.
        readouts: Functions of a `Trajectory` by name, beside `return` and `steps`.
        max_steps: Where episodes are cut. By default the time limit, or 1,000 without one.
        channels: A name for each value of the observation. Gymnasium's own tasks have them.

    Example:
        >>> env = GymEnvironment("CartPole-v1", {"end_x": lambda run: run.observations[-1][0]})
        >>> env.judged
        ('return', 'steps', 'end_x')
    """

    max_rows = 256

    def __init__(
        self,
        source: str | Factory,
        readouts: Mapping[str, Readout] | None = None,
        max_steps: int | None = None,
        channels: Sequence[str] | None = None,
    ) -> None:
        self.source, self.readouts = source, dict(readouts or {})
        _check_readout_names(list(self.readouts))
        self.judged = ("return", "steps", *self.readouts)
        with self.factory() as sample:
            self.observation_space = sample.observation_space
            self.action_space = sample.action_space
            self.name = sample.spec.id if sample.spec else type(sample.unwrapped).__name__
            limit, self.channel_names = _time_limit(sample), known_names(sample)
        if channels is not None:
            self.channel_names = checked_names(channels, self.observation_shapes())
        usable = bool(array_spaces(self.observation_space))
        if not usable or not isinstance(self.action_space, ARRAY_SPACES):
            kind = type(self.action_space if usable else self.observation_space).__name__
            raise InputError(f"{self.name} has a {kind} space. Flatten it with a wrapper.")
        self.max_steps = (limit or DEFAULT_STEP_CAP) if max_steps is None else max_steps
        check_count("The step cap", self.max_steps, 1, MAX_STEP_CAP)
        if limit is None or self.max_steps < limit:
            has = "no time limit" if limit is None else f"a time limit of {limit:,} steps"
            self.notes = (f"{self.name} has {has}; episodes were cut at {self.max_steps:,} steps.",)
        self._checked = False

    def factory(self) -> Env:
        if callable(self.source):
            return self.source()
        try:
            return gymnasium.make(self.source, disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Cannot make the environment {self.source!r}: {error}") from error

    def observation_shapes(self) -> list[tuple[int, ...]]:
        return [part.shape or () for part in array_spaces(self.observation_space).values()]

    def check_repeats(self) -> None:
        if self._checked:
            return
        found, self._checked = repeatability(self.factory, self.max_steps), True
        if found is Repeats.ALONE:
            self.max_rows = 1
            self.notes += (
                f"Copies of {self.name} share state, such as np.random, so its episodes were run "
                "one at a time. Drawing from self.np_random lets them run as a batch.",
            )
        if found is Repeats.NEVER:
            self.repeats = False
            self.notes += (
                f"{self.name} does not repeat: the same seed and actions gave different episodes. "
                "Episodes of one seed are therefore not paired, intervals hold that noise too, "
                "and these numbers will differ from run to run.",
            )

    def start(self, seeds: list[int], device: torch.device) -> Batch:
        return GymBatch(self.factory, seeds, self.readouts, self.max_steps)

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        try:
            return fitted_to_spaces(policy, self.observation_space, self.action_space)
        except InputError as error:
            raise misfit(policy, self.name, str(error)) from error.__cause__

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        return unused_range(policy, self.action_space)

    def probe_targets(self, episodes: Episodes) -> Targets:
        space = self.action_space
        return {
            "return_to_go": episodes.rewards.flip(1).cumsum(1).flip(1),
            "action": as_target(
                episodes.actions, category_counts(space), getattr(space, "start", 0)
            ),
        }


def _time_limit(env: Env) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None
