"""Policies in hookedmesa's own format."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats import container
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.layers import ACTIVATIONS, NORMS, PASS_THROUGH

FORMAT_VERSION = 1
_MODULES: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (nn.Linear, nn.Flatten, *ACTIVATIONS.values(), *NORMS, *PASS_THROUGH)
}


def _describe(module: nn.Module) -> Any:
    if type(module) is nn.Sequential:
        return [_describe(child) for child in module]
    name = type(module).__name__
    if _MODULES.get(name) is not type(module) or module._forward_pre_hooks:
        raise InputError(f"A custom {name} layer cannot be saved: only torch's own can be rebuilt.")
    options = {key: getattr(module, key) for key in getattr(module, "__constants__", ())}
    if isinstance(module, nn.Linear | nn.LayerNorm):
        options["bias"] = module.bias is not None
    return {"type": name, "options": options}


def _build(description: Any) -> nn.Module:
    if isinstance(description, list):
        return nn.Sequential(*map(_build, description))
    kind = _MODULES[description["type"]]
    allowed = {*getattr(kind, "__constants__", ()), "bias"}
    return kind(**{key: v for key, v in description["options"].items() if key in allowed})


def _renumbered(module: nn.Module) -> nn.Module:
    """Named children get their positions as names, which is how they are rebuilt."""
    return nn.Sequential(*map(_renumbered, module)) if type(module) is nn.Sequential else module


def policy_to_bytes(policy: HookedMesaPolicy) -> bytes:
    encoder = policy.encoder
    assert isinstance(encoder, ObservationEncoder)
    tensors = {f"net.{name}": t for name, t in _renumbered(policy.net).state_dict().items()}
    fields = {
        "net": _describe(policy.net),
        "head": policy.head.settings(),
        "encoder": {
            "obs_clip": encoder.clip,
            "obs_categories": encoder.categories,
            "obs_shape": encoder.raw_shape,
        },
        **{name: getattr(policy.info, name) for name in ("tier", "provenance", "training")},
    }
    return container.encode(
        "policy",
        FORMAT_VERSION,
        tensors | {"obs_mean": policy.obs_mean, "obs_std": policy.obs_std},
        fields,
    )


def policy_from_bytes(content: bytes) -> HookedMesaPolicy:
    tensors, fields = container.decode("policy", FORMAT_VERSION, content)
    mean, std = tensors.pop("obs_mean"), tensors.pop("obs_std")
    # Sizes in the metadata allocate nothing here; they only have to fit the tensors.
    with torch.device("meta"):
        net = nn.Sequential(*map(_build, fields["net"]))
    net.load_state_dict({name.removeprefix("net."): t for name, t in tensors.items()}, assign=True)
    about = {name: fields[name] for name in ("tier", "provenance", "training")}
    info = PolicyInfo(format="hookedmesa", **about)
    head = ActionHead(**fields["head"])
    return HookedMesaPolicy(net, mean, std, head=head, info=info, **fields["encoder"])


def save_policy(policy: HookedMesaPolicy, path: str | Path, overwrite: bool = False) -> None:
    """Write a policy, with its normaliser and head, for `from_pretrained`."""
    container.write(Path(path), policy_to_bytes(policy), overwrite)
