"""The options that give a second place to run in."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

from hookedmesa.errors import InputError
from hookedmesa_cli.options import in_panel
from hookedmesa_cli.trial_options import EnvOptions

if TYPE_CHECKING:
    from hookedmesa.analyses.transfer.places import OtherOptions

_flag = partial(in_panel, "A second environment")
_ENV = "As --env. What is not given for the second environment is as in the first."
_KWARGS = "Laid over --env-kwargs. It can repeat."
_WRAPPERS = "In place of --wrappers. It can repeat."


@dataclass(frozen=True)
class OtherPlace:
    other_env: Annotated[str | None, _flag("ID", _ENV)] = None
    other_env_kwargs: Annotated[list[str] | None, _flag("NAME=VALUE", _KWARGS)] = None
    other_wrappers: Annotated[list[str] | None, _flag("NAME", _WRAPPERS)] = None

    @property
    def any_given(self) -> bool:
        return any(vars(self).values())

    def keywords(self) -> "OtherOptions":
        try:
            kwargs = EnvOptions(env_kwargs=self.other_env_kwargs).keywords()["env_kwargs"]
        except InputError as error:
            raise InputError(str(error).replace("--env-kwargs", "--other-env-kwargs")) from None
        wrappers = self.other_wrappers or None
        return {"other_env": self.other_env, "other_env_kwargs": kwargs, "other_wrappers": wrappers}
