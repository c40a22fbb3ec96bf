"""What the values of an observation are called."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium import wrappers

from hookedmesa.envs.protocol import Environment, Group, observation_shapes
from hookedmesa.envs.simulators import Env
from hookedmesa.errors import InputError, check_count, option, printable

Names = tuple[str, ...]


def _listed(text: str) -> Names:
    return tuple(text.split(", "))


_LEG = _listed("hip {} angle, hip {} speed, knee {} angle, knee {} speed, leg {} contact")
_BY_CLASS = {
    "CartPoleEnv": _listed("cart position, cart velocity, pole angle, pole angular velocity"),
    "PendulumEnv": _listed("cos angle, sin angle, angular velocity"),
    "MountainCarEnv": ("position", "velocity"),
    "Continuous_MountainCarEnv": ("position", "velocity"),
    "AcrobotEnv": _listed(
        "cos angle 1, sin angle 1, cos angle 2, sin angle 2, angular velocity 1, angular velocity 2"
    ),
    "LunarLander": _listed(
        "x, y, x velocity, y velocity, angle, angular velocity, left leg contact, right leg contact"
    ),
    "BipedalWalker": (
        *_listed("hull angle, hull angular velocity, x velocity, y velocity"),
        *(name.format(leg) for leg in (1, 2) for name in _LEG),
        *(f"lidar {ray}" for ray in range(10)),
    ),
    "InvertedPendulumEnv": _listed(
        "cart position, pole angle, cart velocity, pole angular velocity"
    ),
    "InvertedDoublePendulumEnv": _listed(
        "cart position, sin angle 1, sin angle 2, cos angle 1, cos angle 2, cart velocity, "
        "angular velocity 1, angular velocity 2, cart constraint force"
    ),
    "ReacherEnv": _listed(
        "cos angle 1, cos angle 2, sin angle 1, sin angle 2, target x, target y, "
        "angular velocity 1, angular velocity 2, fingertip - target x, fingertip - target y"
    ),
}
_SLIDE_JOINT = 2
_WALKERS = "HopperEnv Walker2dEnv HalfCheetahEnv SwimmerEnv AntEnv HumanoidEnv HumanoidStandupEnv"
# Each value stays where it is, and means what it did.
_SAME_LAYOUT = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.FlattenObservation,
    wrappers.NormalizeObservation,
    wrappers.RescaleObservation,
    wrappers.DtypeObservation,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
)


# What people call the values that MuJoCo's models name by their joints.
_SPOKEN = {
    **dict.fromkeys(("root z position", "torso z"), "torso height"),
    **dict.fromkeys(("root x velocity", "torso x velocity"), "forward speed"),
    **dict.fromkeys(("root z velocity", "torso z velocity"), "vertical speed"),
    "root y angle": "torso angle",
    "root y angular velocity": "torso angular velocity",
}


def spoken(name: str) -> str:
    """A channel's name in a sentence."""
    return _SPOKEN.get(name, name)


def _joint_names(model: Any) -> tuple[list[str], list[str]]:
    """Of a MuJoCo model's positions, and of its velocities."""
    positions, velocities = [], []
    for joint in map(model.joint, range(model.njnt)):
        if len(joint.qpos0) == 7:
            positions += [f"torso {axis}" for axis in "xyz"]
            positions += [f"torso quaternion {axis}" for axis in "wxyz"]
            velocities += [f"torso {a} {k}velocity" for k in ("", "angular ") for a in "xyz"]
        else:
            name = joint.name.removesuffix("_joint").replace("root", "root ")
            slides = joint.type[0] == _SLIDE_JOINT
            positions.append(f"{name} {'position' if slides else 'angle'}")
            velocities.append(f"{name} {'velocity' if slides else 'angular velocity'}")
    return positions, velocities


def _task_names(task: Any) -> Names | None:
    kind, size = type(task).__name__, math.prod(task.observation_space.shape or ())
    # A subclass, or another package's class of the same name, may observe anything.
    if not type(task).__module__.startswith("gymnasium.envs."):
        return None
    if kind == "PusherEnv":
        positions, velocities = _joint_names(task.model)
        places = [f"{body} {axis}" for body in ("fingertip", "object", "goal") for axis in "xyz"]
        return (*positions[:7], *velocities[:7], *places)
    if kind in _WALKERS.split():
        positions, velocities = _joint_names(task.model)
        hidden = getattr(task, "_exclude_current_positions_from_observation", True)
        skipped = 0 if not hidden else 1 if kind in _WALKERS.split()[:3] else 2
        names = [*positions[skipped:], *velocities]
        rest = "contact force" if kind == "AntEnv" else "body dynamics"
        return (*names, *(f"{rest} {index}" for index in range(size - len(names))))
    # Version 4 of two MuJoCo tasks ends in values that are always 0.
    found = _BY_CLASS.get(kind)
    return found and (*found, *(f"unused {index}" for index in range(size - len(found))))


def stacked(names: Names, frames: int) -> Names:
    """Oldest first."""
    ages = range(frames - 1, -1, -1)
    return tuple(f"{name} (t-{age})" if age else name for age in ages for name in names)


def _names_through(env: Env) -> Names | None:
    if not isinstance(env, gymnasium.Wrapper):
        return _task_names(env)
    inner = known_names(env.env)
    if inner is None or isinstance(env, _SAME_LAYOUT) or type(env).__name__ == "Monitor":
        return inner
    if isinstance(env, wrappers.FrameStackObservation):
        return stacked(inner, env.stack_size)
    if isinstance(env, wrappers.TimeAwareObservation):
        return (*inner, "time") if env.flatten else None
    renamed = getattr(env, "name_channels", None)
    return None if renamed is None else tuple(renamed(inner))


def known_names(env: Env) -> Names | None:
    """For Gymnasium's own tasks, under wrappers whose effect on the layout is known."""
    names, shape = _names_through(env), env.observation_space.shape
    return names if names and shape and len(names) == math.prod(shape) else None


def checked_names(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> Names:
    """A user's names for an observation whose arrays have these shapes."""
    given, size = tuple(printable(str(name).strip()) for name in names), sum(map(math.prod, shapes))
    if len(shapes) == 1 and len(shapes[0]) == 2 and len(given) == shapes[0][1] < size:
        # The shape does not say whether its rows are frames.
        given = tuple(f"{name} (row {row})" for row in range(shapes[0][0]) for name in given)
    if isinstance(names, str) or len(given) != size:
        count = 1 if isinstance(names, str) else len(given)
        raise InputError(
            f"An observation has {size:,} values, and {option('channel_names')} names {count:,}."
        )
    if not all(str(name).strip() for name in names) or len(set(given)) < size:
        raise InputError("Each channel needs a name of its own.")
    return given


def checked_groups(
    groups: Mapping[str, Mapping[str, Sequence[int]]], env: Environment
) -> dict[str, Group]:
    sizes = {"channels": sum(map(math.prod, observation_shapes(env)))}
    sizes["actions"] = math.prod(env.action_space.shape or (0,))
    for name, own in groups.items():
        if not (
            isinstance(own, Mapping) and own.keys() <= sizes.keys() and any(map(len, own.values()))
        ):
            raise InputError(f'The group {name!r} needs "channels" or "actions", each a list.')
        if len(own.get("actions", ())) and not sizes["actions"]:
            raise InputError(f"The group {name!r} lists actions, but an action is a single choice.")
        for kind, numbers in own.items():
            for number in numbers:
                check_count(f"Each of the {kind} of {name!r}", number, 0, sizes[kind] - 1)
    return {
        printable(str(name)): Group(*(tuple(sorted(set(own.get(kind, ())))) for kind in sizes))
        for name, own in groups.items()
    }
