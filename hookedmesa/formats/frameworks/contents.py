"""Telling the policy's weights from the other things that a checkpoint holds."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hookedmesa.formats.archives import check_size
from hookedmesa.formats.inert_pickle import Record, as_array
from hookedmesa.formats.layers import WEIGHTLESS, Parts, State

_BYSTANDER = re.compile(
    r"optim|(?<!actor)(?<!actor_)critic|target|teacher|discriminator"
    r"|(?<![a-z])(value|vf|v(?!\d)|qf\d?|q\d|old|rnd|amp|disc|ema)(?![a-z])",
    re.IGNORECASE,
)
_STATISTICS = re.compile(
    r"normali[sz]|(?<![a-z])(norm|rms|scaler)(?![a-z])|preprocessor|mean_?std|^(mean|var)$"
    r"|(?<![a-z])(obs?|observation|state|input|running)s?_?(mean|std|var|stat|filter|scal|shift)",
    re.IGNORECASE,
)
_OF_SOMETHING_ELSE = re.compile(
    r"rew|ret(urn)?s?(?![a-z])|adv|grad|privileged|(layer|batch|weight)_?norm|action|score|loss"
    r"|beta",
    re.IGNORECASE,
)
_DATA_SUFFIXES = (".pkl", ".pickle", ".npz", ".npy", ".json", ".pt", ".pth")
_DEEPEST = 4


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


def listed_modules(state: Mapping[Any, Any]) -> list[str]:
    """Those that torch lists in a state dict. None, if its keys were renamed afterwards."""
    listed = dict.fromkeys(getattr(state, "_metadata", None) or ())
    owners = (str(key).rpartition(".")[0] for key in state if isinstance(state[key], Tensor))
    return list(listed) if all(owner in listed for owner in owners) else []


def parts_in(state: Mapping[Any, Any]) -> Parts:
    """Its tensors and its modules without weights, less torch.compile's and DataParallel's keys."""
    found: dict[str, Any] = {str(key): v for key, v in state.items() if isinstance(v, Tensor)}
    check_size(list(found.values()))
    listed = listed_modules(state)
    parents = {"", *(name.rpartition(".")[0] for name in (*found, *listed))}
    found |= {f"{name}.{WEIGHTLESS}": name for name in listed if name not in parents}
    parts = Parts({key.replace("_orig_mod.", ""): value for key, value in found.items()})
    return parts.take("module.") if all(key.startswith("module.") for key in parts) else parts


def named_values(saved: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """A checkpoint's entries, and what lies within those that may be about its observations."""
    for key, value in saved.items():
        if is_bystander(name := str(key)) or _OF_SOMETHING_ELSE.search(name):
            continue
        yield name, value
        inner = value.state if isinstance(value, Record) else value
        if isinstance(inner, list | tuple):
            inner = {f"{name}[{index}]": each for index, each in enumerate(inner[:8])}
        if depth and isinstance(inner, Mapping) and not is_network(inner):
            yield from named_values(inner, depth - 1)


def _length(value: Any) -> int | None:
    """That of an array of real numbers."""
    if isinstance(value, Record) and value.class_name in ("_reconstruct", "_frombuffer"):
        try:
            return as_array(value).size
        except (ValueError, TypeError):
            return None
    if isinstance(value, list | tuple) and all(isinstance(each, float) for each in value):
        return len(value)
    return value.numel() if isinstance(value, Tensor) and value.ndim else None


def input_widths(state: State) -> set[int]:
    """Those that a layer takes and no layer gives, and that of the first layer."""
    shapes = [v.shape for k, v in state.items() if "weight" in k and getattr(v, "ndim", 0) == 2]
    fed = {outputs for outputs, _ in shapes}
    return {inputs for n, (_, inputs) in enumerate(shapes) if n == 0 or inputs not in fed}


def statistics_in(saved: State, widths: set[int]) -> str | None:
    """An entry that may hold observation statistics, or turns them on, in words."""
    for name, value in named_values(saved):
        if _length(value) in widths:
            return f"its entry {name} is as wide as an observation, and may have normalised it"
        holds = value is True or isinstance(value, Tensor | Record)
        holds = holds or (isinstance(value, Mapping | list | tuple) and len(value) > 0)
        if type(value) in (int, float) and name.endswith(("scale", "shift", "mean", "std")):
            holds = value not in (0, 1)
        # Mixed-precision training saves a "scaler" of gradients.
        of_gradients = isinstance(value, Mapping) and "growth_factor" in value
        if holds and _STATISTICS.search(name) and not of_gradients:
            return f"its entry {name} shows a normaliser, but not how it was applied"
    return None


def statistics_beside(path: Path) -> str | None:
    """A file that is named like observation statistics, and is no checkpoint of the same series."""
    series = re.sub(r"\d+", "", path.name)
    for other in sorted(path.parent.iterdir()):
        name = other.stem.removeprefix(path.stem)
        if other.suffix not in _DATA_SUFFIXES or re.sub(r"\d+", "", other.name) == series:
            continue
        if _STATISTICS.search(name) and not (is_bystander(name) or _OF_SOMETHING_ELSE.search(name)):
            return f"{other.name} lies beside it, and does not say how it was applied"
    return None
