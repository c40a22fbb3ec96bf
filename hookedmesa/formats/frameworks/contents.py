"""Telling the policy's weights from the other things that a checkpoint holds."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hookedmesa.formats.archives import check_size
from hookedmesa.formats.inert_pickle import Record
from hookedmesa.formats.layers import State

_BYSTANDER = re.compile(
    r"optim|(?<!actor)(?<!actor_)critic|target|teacher|discriminator"
    r"|(?<![a-z])(value|vf|v(?!\d)|qf\d?|q\d|old|rnd|amp|disc|ema)(?![a-z])",
    re.IGNORECASE,
)
_STATISTICS = re.compile(
    r"normali[sz]|(?<![a-z])(norm|rms|scaler)(?![a-z])|preprocessor|mean_?std"
    r"|^(obs?|observation|state|input|running)s?_?(mean|std|var|stat|filter)|^(mean|var)$",
    re.IGNORECASE,
)
_OF_SOMETHING_ELSE = re.compile(
    r"rew|ret(urn)?s?(?![a-z])|adv|grad|privileged|(layer|batch|weight)_?norm|action", re.IGNORECASE
)


def is_network(value: Any) -> bool:
    """Whether it is a state dict with a layer in it."""
    return isinstance(value, Mapping) and any(
        isinstance(tensor, Tensor) and tensor.ndim > 1 and re.search("weight|_W$", str(key))
        for key, tensor in value.items()
    )


def is_bystander(name: str) -> bool:
    """Whether its name shows that a network only helps to train the policy."""
    return _BYSTANDER.search(name) is not None


def main_entry(saved: State) -> str | None:
    """The entry that holds the policy's state dict, if only one can."""
    if is_network(saved):
        return None
    names = [name for name, value in saved.items() if is_network(value)]
    names = [name for name in names if not is_bystander(name)] or names
    usual = [name for name in names if name in ("model_state_dict", "model", "policy")]
    return next(iter(names if len(names) == 1 else usual), None)


def tensors_of(state: Mapping[Any, Any]) -> dict[str, Any]:
    """Without the prefixes that torch.compile and DataParallel add to the keys."""
    tensors = {
        str(key).replace("_orig_mod.", ""): value
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
    check_size(list(tensors.values()))
    if all(key.startswith("module.") for key in tensors):
        return {key.removeprefix("module."): value for key, value in tensors.items()}
    return tensors


def named_values(saved: State) -> list[tuple[str, Any]]:
    """A checkpoint's entries, and those of the configs or arguments among them."""
    found = list(saved.items())
    for name, value in saved.items():
        fields = value.state if isinstance(value, Record) else value
        if isinstance(fields, Mapping) and not is_network(fields) and not is_bystander(name):
            found += [(str(key), each) for key, each in fields.items()]
    return found


def shows_normalizer(saved: State) -> str | None:
    """An entry that holds observation statistics, or turns them on, in words."""
    for name, value in named_values(saved):
        holds = value is True or isinstance(value, Tensor | Record)
        holds = holds or (isinstance(value, Mapping | list | tuple) and len(value) > 0)
        others = is_bystander(name) or bool(_OF_SOMETHING_ELSE.search(name))
        # Mixed-precision training saves a "scaler" of gradients.
        others = others or (isinstance(value, Mapping) and "growth_factor" in value)
        if holds and _STATISTICS.search(name) and not others:
            return f"its entry {name} shows a normaliser, but not how it was applied"
    return None
