"""From what a user passes as `env`, and the options beside it, to an Environment."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypedDict

import gymnasium

from hookedmesa import user_code
from hookedmesa.envs.batched import BatchedEnvironment
from hookedmesa.envs.gym_adapter import MAX_STEP_CAP, GymEnvironment
from hookedmesa.envs.libraries import is_batched, made_by
from hookedmesa.envs.plan import EnvRequest, Plan
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.recipe import MadeBatchedError, Source, task_of
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.registry import REGISTRY

# Batched simulators have no class in common.
EnvSource = Environment | Source | object | None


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
        simulator: `envpool`, `gymnax` or `playground`: the library whose task `env` names.
    """

    env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[str | Wrap] | None
    frame_stack: int | None
    max_steps: int | None
    info_readouts: Sequence[str] | None
    simulator: str | None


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


def _batched(simulator: object, options: GymOptions, *unfit: str) -> BatchedEnvironment:
    for name in ("wrappers", "frame_stack", *unfit):
        if options.get(name) not in (None, ["none"], "none"):
            raise InputError(f"A batched simulator is taken as it is, without {option(name)}.")
    entries = options.get("info_readouts") or ()
    return BatchedEnvironment(simulator, max_steps=options.get("max_steps"), info_readouts=entries)


def _from_library(
    library: str, request: EnvRequest, options: GymOptions, infos: Sequence[PolicyInfo]
) -> BatchedEnvironment:
    name, arguments, twin = request.first_source(infos), request.kwargs, None
    if not isinstance(name, str):
        raise InputError(f"{option('simulator')} needs a task, as {option('env', 'ID')}.")
    # EnvPool copies Gymnasium's tasks, for which side files and retired ids have a meaning.
    # An id that is later than any there, as Pong-v5 is, is EnvPool's own.
    later = (id_ for id_ in gymnasium.registry if id_ >= name)
    if library == "envpool" and task_of(name) in map(task_of, later):
        twin = GymEnvironment(Plan(replace(request, kwargs={}), name, infos))
        if twin.factory.wrappers or twin.factory.frame_stack != 1:
            raise InputError(f"EnvPool takes no wrappers, and this is {twin.factory}.")
        name, arguments = str(twin.factory.source), {**twin.factory.kwargs, **arguments}
    with user_code.running(f"Making {name} in {library}"):
        made = _batched(made_by(library, name, arguments), options)
    return made if twin is None else made.standing_for(twin)


def resolve_environment(
    env: Any, options: GymOptions | None = None, infos: Sequence[PolicyInfo] = ()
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
    if is_batched(env):
        return _batched(env, options, "env_kwargs", "simulator")
    if isinstance(env, gymnasium.Env) or (hasattr(env, "possible_agents") and not callable(env)):
        raise InputError("Each seed needs its own environment: pass a function that makes one.")
    if not (env is None or isinstance(env, str) or callable(env)):
        raise InputError(f"A {type(env).__name__} is no environment, id or batched simulator.")
    request = EnvRequest.of(
        env, options.get("env_kwargs"), options.get("wrappers"), options.get("frame_stack")
    )
    if library := options.get("simulator"):
        return _from_library(library, request, options, infos)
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
    try:
        return GymEnvironment(plan, max_steps=options.get("max_steps"), info_readouts=info_readouts)
    except MadeBatchedError as made:
        if plan.recipe.wrappers or plan.recipe.frame_stack != 1:
            raise InputError(f"A batched simulator takes no wrappers: {plan.recipe}.") from None
        return _batched(made.simulator, options)
