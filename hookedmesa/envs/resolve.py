"""From what a user passes as `env` to an Environment."""

from pkgutil import resolve_name

import gymnasium

from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.gym_batch import Factory
from hookedmesa.envs.protocol import Environment
from hookedmesa.errors import InputError
from hookedmesa.registry import REGISTRY

EnvSource = Environment | str | Factory | None


def resolve_environment(env: EnvSource) -> Environment:
    if isinstance(env, Environment):
        return env
    name = REGISTRY.default_environment if env is None else env
    if isinstance(name, str) and name in REGISTRY.environments:
        bundled: Environment = resolve_name(REGISTRY.environments[name])()
        return bundled
    if isinstance(name, gymnasium.Env):
        raise InputError("Each seed needs its own environment: pass a function that makes one.")
    return GymEnvironment(name)
