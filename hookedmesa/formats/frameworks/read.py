"""Handing a checkpoint to the framework that wrote it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from hookedmesa.errors import InputError
from hookedmesa.formats.frameworks import (
    cleanrl,
    mesa,
    own_class,
    pfrl,
    rl_games,
    rsl_rl,
    sample_factory,
    skrl,
    state_dicts,
    tianshou,
    torch_ac,
)
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.frameworks.contents import is_network
from hookedmesa.formats.layers import UnknownLayoutError
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


class Framework(Protocol):
    """What a framework's module defines."""

    def wrote(self, file: Checkpoint) -> bool: ...

    def read(self, file: Checkpoint) -> HookedMesaPolicy: ...


# The first that recognises a file reads it.
FRAMEWORKS: dict[str, Framework] = {
    "Mesa": mesa,
    "rl_games": rl_games,
    "Sample Factory": sample_factory,
    "skrl": skrl,
    "Tianshou": tianshou,
    "rsl_rl": rsl_rl,
    "CleanRL": cleanrl,
    "torch-ac": torch_ac,
    "PFRL": pfrl,
}


def _holds_networks(value: Any) -> bool:
    return isinstance(value, Mapping) and any(map(is_network, value.values()))


def _read(file: Checkpoint) -> HookedMesaPolicy:
    for name, framework in FRAMEWORKS.items():
        if framework.wrote(file):
            file.format = name
            try:
                return framework.read(file)
            except KeyError as error:
                raise UnknownLayoutError(
                    f"it resembles a file of {name}, but has no {error}."
                ) from error
    return state_dicts.read(file)


def read_checkpoint(saved: Any, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """From what `torch.load` gave."""
    # CleanRL's DDPG and TD3 save the actor first, then their critics.
    if isinstance(saved, tuple | list) and saved and "action_scale" in saved[0]:
        saved = {"actor": saved[0], **{f"qf{n}": each for n, each in enumerate(saved[1:], 1)}}
    if not isinstance(saved, Mapping):
        raise InputError(f"it holds a {type(saved).__name__}, not a policy.")
    inner = [name for name, value in saved.items() if _holds_networks(value)]
    if len(inner) == 1 and not is_network(saved) and not _holds_networks(saved):
        saved = {**saved, inner[0]: None, **saved[inner[0]]}
    if not is_network(saved) and not _holds_networks(saved):
        keys = ", ".join(map(str, list(saved)[:6]))
        raise InputError(f"it is a torch file, but not a policy in a known layout (keys: {keys}).")
    file = Checkpoint(saved, path, options)
    if options.module is not None:
        return own_class.read(file)
    options.refuse("obs_shape")
    try:
        return _read(file)
    except UnknownLayoutError as error:
        raise InputError(f"{error} {own_class.instructions()}") from error
