"""From what a user passes as `env`, and the options beside it, to an Environment."""

from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, TypedDict

import gymnasium

from hookedmesa.envs.gym_adapter import MAX_STEP_CAP, GymEnvironment
from hookedmesa.envs.plan import EnvRequest, Plan
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recipe import Source
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.registry import REGISTRY

EnvSource = Environment | Source | None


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


def _by_default(infos: Sequence[PolicyInfo]) -> str:
    """The bundled environment, unless a policy comes from elsewhere and merely has its sizes."""
    for info in infos:
        is_users = info.format == "controller" and info.name not in REGISTRY.policies
        is_ours = info.tier or info.source is None or info.format.startswith(("hookedmesa", "Mesa"))
        if is_users or not is_ours:
            raise InputError(
                f"{info.name} does not say where it runs. Name its environment with "
                f"{option('env', 'ID')}, or pass {option('observations', 'FILE')}. The bundled one "
                f"is {REGISTRY.default_environment}."
            )
    return REGISTRY.default_environment


def resolve_environment(
    env: EnvSource, options: GymOptions | None = None, infos: Sequence[PolicyInfo] = ()
) -> Environment:
    """An id takes what `infos` record. A function is taken as it is."""
    options = options or {}
    if isinstance(env, Environment):
        refuse_gym_options(options, f"give it to the {type(env).__name__} instead")
        for name in ("observation_space", "action_space", "max_steps"):
            if not hasattr(env, name):
                raise InputError(f"{env.name} needs the attribute {name}.")
        check_count("The step cap", env.max_steps, 1, MAX_STEP_CAP)
        return env.for_policies(infos) if isinstance(env, GymEnvironment) else env
    if isinstance(env, gymnasium.Env):
        raise InputError("Each seed needs its own environment: pass a function that makes one.")
    request = EnvRequest.of(
        env, options.get("env_kwargs"), options.get("wrappers"), options.get("frame_stack")
    )
    source = request.first_source(infos) or _by_default(infos)
    plan = Plan(request, source, infos)
    # A bundled environment's Gymnasium form is slower, and serves where there is something to wrap.
    has_gym_form = plan.recipe.changes and str(source) in gymnasium.registry
    if isinstance(source, str) and source in REGISTRY.environments and not has_gym_form:
        refuse_gym_options(options, f"name one with {option('env', 'ID')}")
        if plan.recipe.changes:
            raise InputError(f"Name the environment that was wrapped, with {option('env', 'ID')}.")
        bundled: Environment = resolve_name(REGISTRY.environments[source])()
        return bundled
    info_readouts = options.get("info_readouts") or ()
    return GymEnvironment(plan, max_steps=options.get("max_steps"), info_readouts=info_readouts)
