"""Handing a checkpoint to the framework that wrote it, or to a class that the user names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks import (
    cleanrl,
    images,
    mesa,
    rl_games,
    rsl_rl,
    sample_factory,
    skrl,
    state_dicts,
    tianshou,
)
from hookedmesa.formats.frameworks.checkpoint import PLAIN, Checkpoint, encoder_of
from hookedmesa.formats.frameworks.contents import input_widths, is_bystander, is_network, parts_in
from hookedmesa.formats.layers import WEIGHTLESS, State, UnknownLayoutError
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.wrapping import check_finite, copied

# The first that recognises a file reads it.
FRAMEWORKS = {
    "Mesa": (mesa.wrote, mesa.read),
    "rl_games": (rl_games.wrote, rl_games.read),
    "Sample Factory": (sample_factory.wrote, sample_factory.read),
    "skrl": (skrl.wrote, skrl.read),
    "Tianshou": (tianshou.wrote, tianshou.read),
    "rsl_rl": (rsl_rl.wrote, rsl_rl.read),
    "CleanRL": (cleanrl.wrote, cleanrl.read),
    "torch-ac": (images.torch_ac_wrote, images.read_torch_ac),
    "PFRL": (images.pfrl_wrote, images.read_pfrl),
}
_ACTION_NOISE = r"(\w+\.)*(?!obs|state|input|running)(\w+_)?(log_?)?std(_\w+)?"


def _instructions(options: LoadOptions) -> str:
    flags = option("module", "my_agent:make")
    if options.head is None:
        flags += f" and {option('head', 'NAME')}"
    if options.activation is not None:
        flags += f" in place of {option('activation')}"
    return (
        f"Put these three lines in my_agent.py, with your own class, and pass {flags}: "
        "`from my_training_code import Actor`, `def make():`, `    return Actor(8, 4)`."
    )


def _built(file: Checkpoint) -> nn.Module:
    made = file.options.user_callable()
    assert made is not None
    if not isinstance(made, nn.Module):
        with user_code.running(f"Calling {option('module')}"), torch.random.fork_rng(devices=[]):
            made = made()
    if not isinstance(made, nn.Module):
        raise InputError(f"{option('module')} gives a {type(made).__name__}, not an nn.Module.")
    return copied(made)


def _prefixes(state: State, keys: list[str]) -> list[str]:
    """Those under which `state` has all of `keys`."""
    starts = [key.removesuffix(keys[0]) for key in state if f".{key}".endswith(f".{keys[0]}")]
    found = [start for start in starts if all(start + key in state for key in keys)]
    return [""] if "" in found else [start for start in found if not is_bystander(start)]


def _choose_entry(file: Checkpoint, keys: list[str]) -> None:
    """Of several networks, the class's keys show which one is meant."""
    names = [name for name, value in file.saved.items() if is_network(value)]
    fitting = [
        name
        for name in names
        if not is_bystander(name) and _prefixes(parts_in(file.saved[name]), keys)
    ]
    if not _prefixes(file.state, keys) and len(fitting) == 1:
        file.state = file.take_entry(fitting[0])
        file.input_widths = input_widths(file.state)
    elif not file.state:
        raise InputError(f"it holds {', '.join(names)}. Save the one that acts by itself.")
    # The class is the whole policy, so other networks play no part.
    file.saved = {name: value for name, value in file.saved.items() if name not in names}


def _fill(net: nn.Module, file: Checkpoint) -> None:
    held, name = net.state_dict(keep_vars=True), type(net).__name__
    keys = [key for key in held if isinstance(held[key], Tensor)]
    own = parts_in({key: held[key] for key in keys})
    if not own:
        raise InputError(f"{name} has no weights to load.")
    _choose_entry(file, list(own))
    file.state.drop(rf".*\.{WEIGHTLESS}$")
    prefixes = _prefixes(file.state, list(own))
    if len(prefixes) > 1:
        raise InputError(f"{name} fits both {prefixes[0]}* and {prefixes[1]}*. Give their parent.")
    if not prefixes:
        absent = next(key for key in own if key not in file.state)
        raise InputError(f"{name} has {absent}, and the file has {', '.join([*file.state][:4])}.")
    state = file.state.take(prefixes[0])
    for key in [*(prefixes[0] + key for key in state if key not in own), *file.state]:
        if not is_bystander(key) and not re.fullmatch(_ACTION_NOISE, key):
            raise InputError(f"it has {key}, and {name} has no place for that.")
    file.state.clear()
    for key, tensor in own.items():
        if not nn.parameter.is_lazy(tensor) and tensor.shape != state[key].shape:
            raise InputError(
                f"its {key} has shape {tuple(state[key].shape)}, and that of {name} has "
                f"{tuple(tensor.shape)}."
            )
    extra = {key: file.saved[prefixes[0] + key] for key in held if key not in keys}
    with user_code.running(f"Loading the weights into {name}"):
        net.load_state_dict(dict(zip(keys, map(state.get, own), strict=True)) | extra)


def _into_own_class(file: Checkpoint) -> HookedMesaPolicy:
    """The class may come wrapped in a HookedMesaPolicy, which then says all the rest."""
    if file.options.activation is not None:
        raise InputError(f"the class has its activations, so {option('activation')} is not used.")
    made = _built(file)
    if isinstance(made, HookedMesaPolicy):
        file.options.refuse("head", "normalizer", "obs_shape")
        _fill(made.net, file)
        check_finite(made)
        made.info = replace(made.info, format=PLAIN)
        return made
    _fill(made, file)
    head, statistics = file.any_head(), file.normalizer()
    file.check_complete()
    info = PolicyInfo(format=PLAIN, notes=tuple(file.notes))
    encoder = encoder_of(statistics, file.options.observation_shape())
    return HookedMesaPolicy(made, head=head, encoder=encoder, info=info)


def _holds_networks(value: Any) -> bool:
    return isinstance(value, Mapping) and any(map(is_network, value.values()))


def _read(file: Checkpoint) -> HookedMesaPolicy:
    file.options.refuse("obs_shape")
    file.check_not_diverged()
    try:
        for name, (wrote, read) in FRAMEWORKS.items():
            if wrote(file):
                file.format = name
                return read(file)
        return state_dicts.read(file)
    except UnknownLayoutError as error:
        raise InputError(f"{error} {_instructions(file.options)}") from error
    except InputError:
        raise
    # The file itself was read whole, so whatever a reader trips over is a matter of layout.
    except Exception as error:
        cause = f"no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(
            f"it is laid out unlike a usual {file.format} file ({cause[:160]}). "
            f"{_instructions(file.options)}"
        ) from error


def read_checkpoint(saved: Any, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    """From what `torch.load` gave."""
    # CleanRL's DDPG and TD3 save the actor first, then their critics.
    if isinstance(saved, tuple | list) and saved:
        if is_network(saved[0]) and "action_scale" in saved[0]:
            saved = {"actor": saved[0], **{f"qf{n}": each for n, each in enumerate(saved[1:], 1)}}
        else:
            saved = {f"item {n}": each for n, each in enumerate(saved)}
    if not isinstance(saved, Mapping):
        raise InputError(f"it holds a {type(saved).__name__}, not a policy.")
    inner = [name for name, value in saved.items() if _holds_networks(value)]
    if len(inner) == 1 and not is_network(saved) and not _holds_networks(saved):
        saved = {**saved, inner[0]: None, **saved[inner[0]]}
    if not is_network(saved) and not _holds_networks(saved):
        keys = ", ".join(map(str, list(saved)[:6]))
        raise InputError(
            f"it is a torch file, but holds no layers' tensors (keys: {keys}). Save the weights "
            "with torch.save(network.state_dict(), FILE)."
        )
    file = Checkpoint(saved, path, options)
    return _read(file) if options.module is None else _into_own_class(file)
