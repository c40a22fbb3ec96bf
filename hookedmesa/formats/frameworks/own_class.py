"""Weights in any layout, loaded into a class that the user names."""

import copy
from dataclasses import replace

import torch
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of
from hookedmesa.formats.frameworks.contents import is_bystander, is_network, tensors_of
from hookedmesa.formats.layers import State, take
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.wrapping import check_finite


def instructions() -> str:
    flags = f"{option('module', 'my_agent:make')} and {option('head', 'NAME')}"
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
    return copy.deepcopy(made)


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
        if not is_bystander(name) and _prefixes(tensors_of(file.saved[name]), keys)
    ]
    if not _prefixes(file.state, keys) and len(fitting) == 1:
        file.state = file.take_entry(fitting[0])
    elif not file.state:
        raise InputError(f"it holds {', '.join(names)}. Save the one that acts by itself.")
    # The class is the whole policy, so other networks play no part.
    file.saved = {name: value for name, value in file.saved.items() if name not in names}


def _fill(net: nn.Module, file: Checkpoint) -> None:
    own, name = tensors_of(net.state_dict(keep_vars=True)), type(net).__name__
    if not own:
        raise InputError(f"{name} has no weights to load.")
    _choose_entry(file, list(own))
    prefixes = _prefixes(file.state, list(own))
    if len(prefixes) > 1:
        raise InputError(f"{name} fits both {prefixes[0]}* and {prefixes[1]}*. Give their parent.")
    if not prefixes:
        absent = next(key for key in own if key not in file.state)
        raise InputError(f"{name} has {absent}, and the file has {', '.join([*file.state][:4])}.")
    state = take(file.state, prefixes[0])
    for key in [*(prefixes[0] + key for key in state if key not in own), *file.state]:
        if not is_bystander(key) and "std" not in key.rpartition(".")[2].split("_"):
            raise InputError(f"it has {key}, and {name} has no place for that.")
    file.state.clear()
    for key, tensor in own.items():
        if not nn.parameter.is_lazy(tensor) and tensor.shape != state[key].shape:
            raise InputError(
                f"its {key} has shape {tuple(state[key].shape)}, and that of {name} has "
                f"{tuple(tensor.shape)}."
            )
    net.load_state_dict(dict(zip(net.state_dict(keep_vars=True), map(state.get, own), strict=True)))


def read(file: Checkpoint) -> HookedMesaPolicy:
    """The class may come wrapped in a HookedMesaPolicy, which then says all the rest."""
    if file.options.activation is not None:
        raise InputError(f"the class has its activations, so {option('activation')} is not used.")
    made = _built(file)
    if isinstance(made, HookedMesaPolicy):
        file.options.refuse("head", "normalizer", "obs_shape")
        _fill(made.net, file)
        check_finite(made)
        made.info = replace(made.info, format="state dict")
        return made
    _fill(made, file)
    head, statistics = file.any_head(), file.normalizer()
    file.check_complete()
    info = PolicyInfo(format="state dict", notes=tuple(file.notes))
    encoder = encoder_of(statistics, file.options.observation_shape())
    return HookedMesaPolicy(made, head=head, encoder=encoder, info=info)
