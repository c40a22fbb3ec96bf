"""Gymnasium ids: the simulators behind them, and what stands in for a retired one."""

import importlib.util
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import gymnasium
from gymnasium.error import DependencyNotInstalled

from hookedmesa.errors import InputError

# The packages that register ids when they are imported, and what those ids look like.
_REGISTERS = {
    "ale_py": re.compile(r"ALE/.*|\w+(-ram)?(NoFrameskip|Deterministic)-v\d"),
    "minigrid": re.compile(r"(MiniGrid|BabyAI)-.*"),
}
# Older Atari ids, such as Pong-v4, look like any other.
_MAYBE_ATARI = re.compile(r"[A-Za-z]+(-ram)?-v[04]")
_EXTRAS = {
    "box2d": "box2d",
    "mujoco": "mujoco",
    "imageio": "mujoco",
    "ale_py": "atari",
    "cv2": "atari",
    "minigrid": "minigrid",
}
_VERSIONED = re.compile(r"(?P<task>.+)-v(?P<version>\d{1,4})")
# Pusher-v4 does not run on MuJoCo 3.
_BROKEN = {"Pusher-v4"}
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


def quieten_mujoco(spec: Any) -> None:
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
    return not dropped and spec.id not in _BROKEN


@dataclass(frozen=True)
class Version:
    """What runs for an id.

    Attributes:
        id: A registered one, unless the task is unknown.
        kwargs: Those that bring it closest to the id that was asked for.
        hides_contact_forces: From MuJoCo 2.0 on, mujoco-py gave 0 for all of them.
    """

    id: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    hides_contact_forces: bool = False


def current_version(name: str) -> Version:
    """`name` itself, or else the oldest later version of its task that still runs."""
    _register(name)
    asked, spec = _VERSIONED.fullmatch(name), gymnasium.registry.get(name)
    if asked is None or (spec is not None and _runs(spec)):
        return Version(name)
    later = {
        each.version: each.id
        for each in gymnasium.registry.values()
        if task_of(each.id) == asked["task"] and _runs(each) and each.version is not None
        if each.version > int(asked["version"])
    }
    chosen = later[min(later)] if later else name
    if chosen == "Ant-v4":
        return Version(chosen, {"use_contact_forces": True, "contact_cost_weight": 0.0}, True)
    return Version(chosen, {}, chosen in ("Humanoid-v4", "HumanoidStandup-v4"))
