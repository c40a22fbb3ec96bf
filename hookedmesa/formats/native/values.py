"""Arguments and results of calls, as JSON. A tensor is a reference to where it came from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from hookedmesa.errors import InputError
from hookedmesa.policy.trees import leaves

Json = Any
_DTYPES = {
    str(dtype): dtype
    for dtype in (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
}


def encoded(value: object, refer: Callable[[Tensor], Json]) -> Json:
    if isinstance(value, Tensor):
        return refer(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encoded(item, refer) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encoded(item, refer) for item in value]}
    # Its parameters are all that a head or a site reads of it.
    if isinstance(value, Distribution) and leaves(value):
        return encoded(tuple(leaves(value)), refer)
    if isinstance(value, Mapping):
        return {"dict": [[encoded(k, refer), encoded(v, refer)] for k, v in value.items()]}
    if isinstance(value, slice):
        return {"slice": encoded([value.start, value.stop, value.step], refer)}
    if value is Ellipsis or isinstance(value, torch.device):
        return {"ellipsis" if value is Ellipsis else "device": None}
    if str(value) in _DTYPES:
        return {"dtype": str(value)}
    raise InputError(f"it passes a {type(value).__name__} between its layers")


def decoded(stored: Json, special: Mapping[str, Callable[[Any], object]]) -> Any:
    """`special` reads the tags whose meaning only the caller knows, such as references."""
    if isinstance(stored, list):
        return [decoded(item, special) for item in stored]
    if not isinstance(stored, dict):
        return stored
    [(tag, content)] = stored.items()
    if tag in special:
        return special[tag](content)
    if tag in ("dtype", "ellipsis"):
        return _DTYPES[content] if tag == "dtype" else Ellipsis
    items = decoded(content, special)
    return slice(*items) if tag == "slice" else {"tuple": tuple, "dict": dict}[tag](items)
