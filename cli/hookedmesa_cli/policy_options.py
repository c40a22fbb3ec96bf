"""The options that name policies, and say what their files leave out."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from hookedmesa.errors import InputError, on_the_command_line, option
from hookedmesa_cli.groups import Prefixed
from hookedmesa_cli.options import in_panel

_POLICY_HELP = (
    "A bundled name such as medium-v1/protected, a policy file, a training folder, "
    "or module:callable."
)
Policy = Annotated[str, Argument(help=_POLICY_HELP, show_default=False)]
Policies = Annotated[list[str], Argument(help=_POLICY_HELP, show_default=False)]
Repeated = list[str] | None
_flag = partial(in_panel, "Reading policy files")
_NORMALIZER = "Observation statistics (VecNormalize .pkl, .npz or .json), or 'none'."
_ACTIVATION = "The activation, if the file does not record it: tanh, relu, leakyrelu:0.2, ..."
_HEAD = "What follows the network, if the file does not say: identity, tanh, clip or argmax."
_BOUNDS = "Those of a tanh or clip head, if the file does not say: env, or LOW,HIGH."
_MODULE = "Your own class, for weights in a layout of your own."
_AGAINST = "A second policy, for component:N and mean-difference."
_SHAPE = "One observation's, such as 3,84,84, for a graph or your own class."


@dataclass(frozen=True)
class FileOptions:
    """Each is given once for each file, or once for all. They are keywords of `LoadOptions`."""

    normalizer: Annotated[Repeated, _flag("FILE", _NORMALIZER)] = None
    activation: Annotated[Repeated, _flag("NAME", _ACTIVATION)] = None
    head: Annotated[Repeated, _flag("NAME", _HEAD)] = None
    action_bounds: Annotated[Repeated, _flag("BOUNDS", _BOUNDS)] = None
    module: Annotated[Repeated, _flag("MODULE:CALLABLE", _MODULE)] = None
    obs_shape: Annotated[Repeated, _flag("SIZES", _SHAPE)] = None

    @property
    def any_given(self) -> bool:
        return any(vars(self).values())

    def load(self, sources: list[str], prefix: str = "") -> list[Any]:
        """Policies or controllers. `prefix` is what comes before each flag's name."""
        from hookedmesa.formats.sources import load_agent

        with on_the_command_line(prefix):
            given: list[dict[str, str]] = [{} for _ in sources]
            for name in (each.name for each in fields(self) if getattr(self, each.name)):
                values = getattr(self, name)
                # Statistics belong to a single policy.
                if len(values) == 1 and (name != "normalizer" or values == ["none"]):
                    values = values * len(sources)
                if len(values) != len(sources):
                    count = len(sources)
                    raise InputError(f"Give {option(name)} once for each of the {count} files.")
                for options, value in zip(given, values, strict=True):
                    options[name] = value
            return [load_agent(s, **options) for s, options in zip(sources, given, strict=True)]

    def load_one(self, source: str, prefix: str = "") -> Any:
        return self.load([source], prefix)[0]


@dataclass(frozen=True)
class AgainstOptions:
    files: Annotated[FileOptions, Prefixed("against_")]
    against: Annotated[str | None, Option(metavar="POLICY", help=_AGAINST)] = None

    def load(self) -> Any:
        if self.against is None and self.files.any_given:
            raise InputError("The --against-... options go with --against.")
        return self.against and self.files.load_one(self.against, "against-")
