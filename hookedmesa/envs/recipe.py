"""How to make an environment: an id or a function, its arguments, wrappers and a frame stack."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec

from hookedmesa import user_code
from hookedmesa.envs.ids import (
    NO_VELOCITY,
    current_version,
    needing_simulators,
    quieten_mujoco,
    task_of,
)
from hookedmesa.envs.simulators import Env
from hookedmesa.envs.wrappers.atari import as_whole_games
from hookedmesa.envs.wrappers.observations import FrameStack, without_contact_forces
from hookedmesa.envs.wrappers.table import Wrap, Wrapping, users_wrapping
from hookedmesa.errors import InputError, option

Source = str | Callable[..., Env]
HIDE_VELOCITY = "MaskVelocityWrapper"
NO_CONTACT_FORCES = Wrapping("contact forces of 0", without_contact_forces)


def users_source(given: Source) -> Source:
    """An id without its module, which has been imported; or the function that the user named."""
    if not isinstance(given, str) or ":" not in given:
        return given
    module, _, name = given.partition(":")
    with needing_simulators(given):
        members = user_code.resolve(f"{module}:__dict__")
    specs = [spec for spec in gymnasium.registry.values() if task_of(spec.id) == name]
    # An id may come without its version. But my_tasks:Pendulum is not Gymnasium's Pendulum.
    its_own = any(_package(spec.entry_point) == _package(module) for spec in specs)
    if not user_code.is_reference(given) or its_own or (specs and name not in members):
        return name
    return _Named(given, user_code.resolve(given))


def _package(entry_point: object) -> str:
    return re.split("[.:]", getattr(entry_point, "__module__", str(entry_point)))[0]


@dataclass(frozen=True)
class _Named:
    """A function that the user named in text, whose failures are told in one line."""

    text: str
    function: Callable[..., Env]

    def __call__(self, **kwargs: Any) -> Env:
        with user_code.running(self.text):
            return self.function(**kwargs)


@dataclass(frozen=True)
class Recipe:
    """Calling it makes a new environment. Two are equal if they make the same one.

    Attributes:
        retired: The id that was asked for, if `source` stands in for it.
        spec: The id's, which a Dask worker's registry may lack.
    """

    source: Source
    kwargs: Mapping[str, Any]
    wrappers: tuple[Wrapping, ...]
    frame_stack: int
    retired: str | None = field(default=None, compare=False)
    spec: EnvSpec | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        source: Source,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[str | Wrap] | str = (),
        frame_stack: int = 1,
    ) -> Self:
        """`source` names no module: it is an id, or has been through `users_source`."""
        listed = map(users_wrapping, [wrappers] if isinstance(wrappers, str) else wrappers)
        acting = tuple(wrapper for wrapper in listed if not wrapper.is_left_out)
        if not isinstance(source, str):
            return cls(source, dict(kwargs or {}), acting, frame_stack)
        if NO_VELOCITY.search(source) and source not in gymnasium.registry:
            source, acting = NO_VELOCITY.sub("", source), (users_wrapping(HIDE_VELOCITY), *acting)
        version = current_version(source)
        if version.hides_contact_forces:
            acting = (NO_CONTACT_FORCES, *acting)
        retired = None if version.id == source else source
        kwargs, spec = {**version.kwargs, **(kwargs or {})}, gymnasium.registry.get(version.id)
        return cls(version.id, kwargs, acting, frame_stack, retired, spec)

    def blamed(self, what: str) -> AbstractContextManager[None]:
        """Failures become one line, except in a function whose caller wants its traceback."""
        is_text = isinstance(self.source, str | _Named)
        return user_code.running(what) if is_text else nullcontext()

    def _bare(self) -> Env:
        if callable(self.source):
            return self.source(**self.kwargs)
        # Given the spec, Gymnasium does not warn that a later version exists.
        # Every episode here begins with a reset, so no step need pay for checking that.
        spec = replace(self.spec, order_enforce=False) if self.spec else self.source
        try:
            with needing_simulators(self.source):
                quieten_mujoco(spec)
                return gymnasium.make(spec, **{"disable_env_checker": True, **self.kwargs})
        except gymnasium.error.UnregisteredEnv as error:
            raise InputError(
                f"Cannot make the environment {self.source!r}: {error} If a package registers "
                f"it, pass {option('env', f'PACKAGE:{self.source}')}."
            ) from error

    def __call__(self) -> Env:
        with self.blamed("Making the environment"):
            env = self._bare()
            _check_made(env, "The environment factory")
            for wrapper in self.wrappers:
                with self.blamed(f"The wrapper {wrapper}"), needing_simulators(wrapper.name):
                    env = wrapper(env)
                _check_made(env, f"The wrapper {wrapper.name}")
            _refuse_running_statistics(env)
            if self.frame_stack != 1:
                env = FrameStack(env, self.frame_stack)
            return as_whole_games(env)

    @property
    def changes(self) -> list[str]:
        """In words, what sets it apart from its source."""
        return in_words(self.kwargs, map(str, self.wrappers), self.frame_stack)

    def __str__(self) -> str:
        name = getattr(self.source, "text", getattr(self.source, "__name__", self.source))
        return f"{name} with {', '.join(self.changes)}" if self.changes else str(name)


def in_words(kwargs: Mapping[str, Any], wrappers: Iterable[str], frame_stack: int) -> list[str]:
    parts = [*(f"{key}={value!r}" for key, value in kwargs.items()), *wrappers]
    return parts if frame_stack == 1 else [*parts, f"a stack of {frame_stack} frames"]


def _keeps_learning(env: Env, wrapper: Env) -> bool:
    if hasattr(wrapper, "update_running_mean"):
        return bool(wrapper.update_running_mean)
    # Anyone's copy of RunningMeanStd. Only a step shows whether its wrapper has frozen it.
    held = vars(wrapper).values()
    moments = [each for each in held if {"mean", "count"} <= set(getattr(each, "__dict__", ()))]
    counts = [str(each.count) for each in moments]
    if moments:
        env.reset(seed=0)
        env.step(env.action_space.sample())
    return counts != [str(each.count) for each in moments]


def _refuse_running_statistics(env: Env) -> None:
    """Each episode has its own environment, so they would never be those of training."""
    wrapper = env
    while isinstance(wrapper, gymnasium.Wrapper):
        if _keeps_learning(env, wrapper):
            name = type(wrapper).__name__
            remedy = (
                "Leave it out, and pass the statistics of training as "
                f"{option('normalizer', 'FILE')}; or give it those and stop its updates, as "
                "update_running_mean = False does."
            )
            if "reward" in name.lower():
                remedy = "Leave it out: only training needs it, and returns are the task's own."
            raise InputError(
                f"The environment's {name} keeps updating its statistics, so they are not those "
                f"of training. {remedy}"
            )
        wrapper = wrapper.env


def _check_made(env: object, maker: str) -> None:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{maker} must return one gymnasium.Env, not a {type(env).__name__}.")
