"""What a user can tell a loader that a file does not record."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.policy.layers import ACTIVATIONS

NO_NORMALIZER = "none"
_OTHER_SPELLINGS = {"swish": "silu", "lrelu": "leakyrelu"}


def activation_class(name: str) -> type[nn.Module]:
    key = name.lower().replace("_", "").replace("-", "")
    key = _OTHER_SPELLINGS.get(key, key)
    if key not in ACTIVATIONS:
        raise unknown_name("activation", name, ACTIVATIONS)
    return ACTIVATIONS[key]


@dataclass(frozen=True)
class LoadOptions:
    """`normalizer` is a file of observation statistics, or "none" to say that there is none."""

    normalizer: str | Path | None = None
    activation: str | None = None
    head: str | None = None

    def choose_activation(self, recorded: str | None, usual: str = "") -> type[nn.Module]:
        if not recorded and not self.activation:
            raise InputError(
                "the activation is not recorded, and a wrong one changes the actions. Pass "
                f"{option('activation', 'NAME')}{usual}."
            )
        choices = {activation_class(name) for name in (recorded, self.activation) if name}
        if len(choices) != 1:
            raise InputError(f"its activation is recorded as {recorded}, not {self.activation}.")
        return choices.pop()

    def refuse(self, *names: str) -> None:
        """An option that cannot apply is an error, so that nobody thinks that it was used."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"it records its own {name}, so {option(name)} does not apply.")

    def refuse_all(self) -> None:
        self.refuse(*vars(self))


def missing_normalizer(evidence: str) -> InputError:
    return InputError(
        f"{evidence}, but no statistics were found. Pass {option('normalizer', 'FILE')}, or "
        f"{option('normalizer', 'none')} if the policy takes raw observations."
    )
