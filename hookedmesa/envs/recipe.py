"""How to make an environment: an id or a function, its arguments, wrappers and a frame stack; and
what stands in for a retired id."""

import importlib.util
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import DependencyNotInstalled

from hookedmesa import user_code
from hookedmesa.envs.libraries import is_batched
from hookedmesa.envs.simulators import Env
from hookedmesa.envs.teams import TeamEnv
from hookedmesa.envs.wrappers.atari import as_whole_games
from hookedmesa.envs.wrappers.baselines import FrameStack, without_contact_forces
from hookedmesa.envs.wrappers.table import Wrapping, left_out, users_wrapping
from hookedmesa.errors import InputError, option

Source = str | Callable[..., Env]
HIDE_VELOCITY = "MaskVelocityWrapper"
NO_CONTACT_FORCES = Wrapping("contact forces of 0", without_contact_forces)
# The packages that register ids when they are imported, and what those ids look like.
_REGISTERS = {
    "ale_py": re.compile(r"ALE/.*|\w+(-ram)?(NoFrameskip|Deterministic)-v\d"),
    "minigrid": re.compile(r"(MiniGrid|BabyAI)-.*"),
}
# Older Atari ids, such as Pong-v4, look like any other.
_MAYBE_ATARI = re.compile(r"[A-Za-z]+(-ram)?-v[04]")
# The extra that installs each module.
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "imageio": "mujoco", "minigrid": "minigrid"}
_EXTRAS |= {"ale_py": "atari", "cv2": "atari"}
# The RL Zoo registers these itself, as a task behind a wrapper.
NO_VELOCITY = re.compile(r"(?<=\w)NoVel(?=-v\d+$)")
# The upper bounds that LunarLander-v2 declared for the very observations that version 3 gives.
_OLD_LANDER_BOUNDS = ({1, 1.5, 3.14, 5}, {1, 3.14, 5, 90})


@contextmanager
def needing_simulators(what: str) -> Iterator[None]:
    """Turn a failed import of a simulator into its install command."""
    try:
        yield
    except (DependencyNotInstalled, ImportError) as error:
        failed = error if isinstance(error, ImportError) else error.__cause__
        module = (getattr(failed, "name", None) or "").partition(".")[0].lower()
        if module not in _EXTRAS:
            raise
        raise InputError(
            f'{what} needs {module}. Install it with: pip install "hookedmesa[{_EXTRAS[module]}]"'
        ) from error


def task_of(name: str) -> str:
    """An id without its version."""
    return re.sub(r"(NoVel)?-v\d+$", "", name)


def has_older_bounds(name: str, trained: gymnasium.Space[Any] | None) -> bool:
    """Whether an earlier version of this task declared the space that a policy records."""
    if not (name.startswith("LunarLander") and isinstance(trained, gymnasium.spaces.Box)):
        return False
    return {round(bound, 2) for bound in trained.high.flatten().tolist()} in _OLD_LANDER_BOUNDS


def _register(name: str) -> None:
    packages = [package for package, ids in _REGISTERS.items() if ids.fullmatch(name)]
    is_new = all(task_of(known) != task_of(name) for known in gymnasium.registry)
    if is_new and _MAYBE_ATARI.fullmatch(name) and importlib.util.find_spec("ale_py"):
        packages.append("ale_py")
    for package in packages:
        with needing_simulators(name):
            module = importlib.import_module(package)
        if package == "ale_py":
            # It prints a banner otherwise.
            module.ALEInterface.setLoggerMode(module.LoggerMode.Error)


def _quieten_mujoco(spec: Any) -> None:
    """It would print each warning for every episode, and log it to a file in the current folder."""
    if str(getattr(spec, "entry_point", "")).startswith("gymnasium.envs.mujoco"):
        mujoco = importlib.import_module("mujoco")
        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(_warn_once)


@cache
def _warn_once(message: str) -> None:
    if "is deprecated" not in message:
        logging.getLogger("hookedmesa").warning("MuJoCo: %s", message)


def without_simulator(name: str) -> str:
    """`ale_py:Pong-v4` is `Pong-v4`, since that package is imported whenever it is needed."""
    package, _, rest = name.partition(":")
    return rest if rest and package in _REGISTERS else name


def _runs(spec: Any) -> bool:
    # Gymnasium keeps the ids of tasks that it has dropped, with a function that raises an error.
    dropped = getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"
    return not dropped and spec.id != "Pusher-v4"  # That one does not run on MuJoCo 3.


def _current_version(name: str) -> str:
    """`name` itself, or else the oldest later version of its task that still runs."""
    _register(name)
    if name in gymnasium.registry and _runs(gymnasium.registry[name]):
        return name
    asked = re.fullmatch(r"(.+)-v(\d{1,4})", name)
    later = {
        each.version: each.id
        for each in gymnasium.registry.values()
        if asked and task_of(each.id) == asked[1] and _runs(each)
        if each.version is not None and each.version >= int(asked[2])
    }
    return later[min(later)] if later else name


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
class EnvRecipe:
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
        cls, source: Source, kwargs: Mapping[str, Any], wrappers: Sequence[Wrapping], frames: int
    ) -> Self:
        """`source` names no module: it is an id, or has been through `users_source`."""
        acting = tuple(wrapper for wrapper in wrappers if wrapper.wrap is not left_out)
        if not isinstance(source, str):
            return cls(source, dict(kwargs), acting, frames)
        if NO_VELOCITY.search(source) and source not in gymnasium.registry:
            source, acting = NO_VELOCITY.sub("", source), (users_wrapping(HIDE_VELOCITY), *acting)
        current = _current_version(source)
        retired = None if current == source else source
        # From MuJoCo 2.0 on, mujoco-py gave 0 for all contact forces.
        if retired and current in ("Ant-v4", "Humanoid-v4", "HumanoidStandup-v4"):
            acting = (NO_CONTACT_FORCES, *acting)
        if retired and current == "Ant-v4":
            kwargs = {"use_contact_forces": True, "contact_cost_weight": 0.0, **kwargs}
        return cls(current, dict(kwargs), acting, frames, retired, gymnasium.registry.get(current))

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
                _quieten_mujoco(spec)
                return gymnasium.make(spec, **{"disable_env_checker": True, **self.kwargs})
        except gymnasium.error.UnregisteredEnv as error:
            raise InputError(
                f"Cannot make the environment {self.source!r}: {error} If a package registers "
                f"it, pass {option('env', f'PACKAGE:{self.source}')}."
            ) from error

    def __call__(self) -> Env:
        with self.blamed("Making the environment"):
            env = self._bare()
            if hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env):
                env = TeamEnv(env)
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


def _moments(wrapper: Env) -> list[str | None]:
    """The means that it or its parts hold, with None for those that are not of observations."""
    found: list[str | None] = []
    parts = (part for part in vars(wrapper).values() if not isinstance(part, gymnasium.Env))
    for holder in [wrapper, *parts]:
        held = getattr(holder, "__dict__", {})
        # Anyone's copy of RunningMeanStd.
        if holder is not wrapper and {"mean", "count"} <= set(held):
            found.append(str(held["count"]))
        for name in held:
            if re.fullmatch(r"(\w*_)?(mean|mu)", name):
                is_wide = getattr(held[name], "shape", ()) == wrapper.observation_space.shape
                found.append(str(held[name]) if is_wide else None)
    return found


def _keeps_learning(env: Env, wrapper: Env) -> bool:
    if hasattr(wrapper, "update_running_mean"):
        return bool(wrapper.update_running_mean)
    if not _moments(wrapper):
        return False
    # Only a step shows whether they are frozen, and only a reset whether they outlast an episode.
    env.reset(seed=0)
    before = _moments(wrapper)
    env.step(env.action_space.sample())
    env.reset(seed=0)
    return before != _moments(wrapper)


def _refuse_running_statistics(env: Env) -> None:
    """Each episode has its own environment, so they would never be those of training."""
    wrapper = env
    while isinstance(wrapper, gymnasium.Wrapper):
        if _keeps_learning(env, wrapper):
            name = type(wrapper).__name__
            remedy = "only training needs it, and returns are the task's own"
            if "reward" not in name.lower():
                remedy = f"pass the statistics of training as {option('normalizer', 'FILE')}"
            raise InputError(
                f"The environment's {name} keeps updating its statistics, so they are not those "
                f"of training. Leave it out: {remedy}. Or give it those and stop its updates."
            )
        if isinstance(wrapper, gymnasium.wrappers.NormalizeObservation) and not (
            wrapper.obs_rms.mean.any() or (wrapper.obs_rms.var != 1).any()
        ):
            raise InputError(
                "The environment's NormalizeObservation is frozen, and has no statistics. Set its "
                "obs_rms to that of training."
            )
        wrapper = wrapper.env


class MadeBatchedError(InputError):
    """It holds the simulator, since some can be made only once in a process."""

    def __init__(self, simulator: object) -> None:
        super().__init__("This is a batched simulator. Pass it as env, or to BatchedEnvironment.")
        self.simulator = simulator


def _check_made(env: object, maker: str) -> None:
    if is_batched(env):
        raise MadeBatchedError(env)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{maker} must return one gymnasium.Env, not a {type(env).__name__}.")
