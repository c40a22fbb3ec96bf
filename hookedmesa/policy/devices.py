"""Choosing where to compute."""

import torch

from hookedmesa.errors import InputError, unknown_name


def resolve_device(name: str | torch.device) -> torch.device:
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise unknown_name("device", str(name), ("cpu", "cuda"))
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"Device {name} is not available to this build of torch. Use cpu.")
    return torch.device(name)
