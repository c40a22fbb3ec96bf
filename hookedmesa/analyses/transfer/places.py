"""The second environment, which is as the first in all that is not given for it."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.resolve import EnvSource, GymOptions
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.episodes.trial import TrialOptions
from hookedmesa.errors import InputError, option


class OtherOptions(TypedDict, total=False):
    """The keywords that give a second environment.

    Attributes:
        other_env: In place of `env`.
        other_env_kwargs: Laid over `env_kwargs`.
        other_wrappers: In place of `wrappers`.
    """

    other_env: EnvSource
    other_env_kwargs: Mapping[str, Any] | None
    other_wrappers: Sequence[str | Wrap] | None


def second_place(options: TrialOptions, **other: Unpack[OtherOptions]) -> TrialOptions:
    """The options of the second environment. With none of `other`, they equal `options`."""
    env, kwargs, wrappers = (other.get(name) for name in OtherOptions.__annotations__)
    if env is None and kwargs is None and wrappers is None:
        return options
    if options.get("observations") is not None:
        raise InputError(f"Two environments need {option('env', 'ID')}, not a recording.")
    second: Any = dict(options)
    if env is not None:
        second["env"] = env
    if isinstance(second.get("env"), Environment):
        if kwargs is not None or wrappers is not None:
            kind = type(second["env"]).__name__
            raise InputError(f"Give arguments and wrappers to the second {kind} itself.")
        second |= dict.fromkeys(GymOptions.__annotations__)
    if kwargs is not None:
        second["env_kwargs"] = {**(options.get("env_kwargs") or {}), **kwargs}  # type: ignore[dict-item]
    if wrappers is not None:
        second["wrappers"] = wrappers
    return second  # type: ignore[no-any-return]
