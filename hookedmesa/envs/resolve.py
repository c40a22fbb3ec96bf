"""From what a user passes as `env` to an Environment."""

import gymnasium

from hookedmesa.envs.gym_adapter import Factory, GymEnvironment
from hookedmesa.envs.protocol import Environment
from hookedmesa.errors import InputError
from hookedmesa.mesa.field.environment import ShadowField

EnvSource = Environment | str | Factory | None
FIELD_NAMES = (ShadowField.name, "hookedmesa/ShadowField-v0")


def resolve_environment(env: EnvSource) -> Environment:
    if isinstance(env, Environment):
        return env
    if env is None or env in FIELD_NAMES:
        return ShadowField()
    if isinstance(env, gymnasium.Env):
        raise InputError("Each seed needs its own environment: pass a function that makes one.")
    return GymEnvironment(env)
