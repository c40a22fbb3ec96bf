"""From what a user passes as `env`, and the options beside it, to an Environment."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, TypedDict

import gymnasium

from hookedmesa.envs.as_trained import AsTrained, Request
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recipe import Recipe, Source, users_source
from hookedmesa.envs.wrappers.table import Wrap, users_wrapping
from hookedmesa.errors import InputError, option
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.registry import REGISTRY

EnvSource = Environment | Source | None
_NO_WRAPPERS = "none"


class GymOptions(TypedDict, total=False):
    """The keywords that shape a Gymnasium environment.

    Attributes:
        env_kwargs: Arguments of `gymnasium.make`, or of the function that makes it.
        wrappers: From the innermost out: functions of an environment, or names such as
            `FrameSkip(skip=2)`. "none" drops those that a policy's side files record.
        frame_stack: How many observations to join, as `VecFrameStack` does.
        max_steps: Where episodes are cut.
        info_readouts: Entries of `info` to use as readouts: `KEY` for an episode's last value, or
            `KEY:sum`, `KEY:mean`, `KEY:min` or `KEY:max`.
    """

    env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[str | Wrap] | None
    frame_stack: int | None
    max_steps: int | None
    info_readouts: Sequence[str] | None


def refuse_gym_options(options: Mapping[str, object], reason: str) -> None:
    for name in GymOptions.__annotations__:
        if options.get(name) is not None:
            raise InputError(f"{option(name)} goes with a Gymnasium environment; {reason}.")


def resolve_environment(
    env: EnvSource, options: GymOptions | None = None, infos: Sequence[PolicyInfo] = ()
) -> Environment:
    """An id takes what `infos` record. A function or an Environment is taken as it is."""
    options = options or {}
    if isinstance(env, Environment):
        refuse_gym_options(options, f"give it to the {type(env).__name__} instead")
        return env
    if isinstance(env, gymnasium.Env):
        raise InputError("Each seed needs its own environment: pass a function that makes one.")
    source, listed = env and users_source(env), options.get("wrappers") or ()
    listed = [listed] if isinstance(listed, str) else listed
    wrappers = tuple(users_wrapping(each) for each in listed if each != _NO_WRAPPERS)
    kwargs, frames = options.get("env_kwargs") or {}, options.get("frame_stack")
    settings: dict[str, Any] = {
        "max_steps": options.get("max_steps"),
        "info_readouts": options.get("info_readouts") or (),
    }
    if callable(source):
        recipe = Recipe.of(source, kwargs, wrappers, 1 if frames is None else frames)
        return GymEnvironment(recipe, **settings)
    request = Request(source, kwargs, wrappers, _NO_WRAPPERS not in listed, frames)
    name = request.first_id(infos) or REGISTRY.default_environment
    if name in REGISTRY.environments:
        # Its Gymnasium form is slower, and serves where there is something to wrap.
        wrapped = wrappers or frames or any(request.recipe(i, name).changes for i in infos)
        if not (wrapped and name in gymnasium.registry):
            refuse_gym_options(options, f"name one with {option('env', 'ID')}")
            if wrapped:
                raise InputError(f"The side files name no environment. Pass {option('env', 'ID')}.")
            bundled: Environment = resolve_name(REGISTRY.environments[name])()
            return bundled
    return AsTrained(request, name, infos, **settings)
