"""hookedmesa's own files: safetensors, with versioned JSON metadata."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from hookedmesa.errors import InputError, check_format_version, reading
from hookedmesa.features.basis import Basis
from hookedmesa.files import require_new_file, whole_file
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.structure import ACTIVATIONS, NORMS, PASS_THROUGH

FORMAT_VERSION = 1
# safetensors orders several keys at random, so one key keeps a file's bytes reproducible.
_METADATA_KEY = "hookedmesa"
_MODULES: dict[str, type[nn.Module]] = {
    kind.__name__: kind
    for kind in (nn.Linear, nn.Flatten, *ACTIVATIONS.values(), *NORMS, *PASS_THROUGH)
}


def encode(kind: str, tensors: dict[str, Tensor], fields: dict[str, Any]) -> bytes:
    metadata = json.dumps({"kind": kind, "version": FORMAT_VERSION, **fields}, sort_keys=True)
    separate = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
    return safetensors.torch.save(separate, {_METADATA_KEY: metadata})


def metadata_of(content: bytes) -> dict[str, Any] | None:
    """None for a safetensors file that something else wrote."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    text = header.get("__metadata__", {}).get(_METADATA_KEY)
    return None if text is None else dict(json.loads(text))


def decode(kind: str, content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    fields = metadata_of(content) or {"kind": "file from another program"}
    if fields["kind"] != kind:
        raise InputError(f"it is a {fields['kind']}, not a {kind}.")
    check_format_version(kind, fields["version"], FORMAT_VERSION)
    return safetensors.torch.load(content), fields


def _write(path: Path, content: bytes, overwrite: bool) -> None:
    if not overwrite:
        require_new_file(path)
    with whole_file(path) as staging:
        staging.write_bytes(content)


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
    tensors = {f"net.{name}": t for name, t in _renumbered(policy.net).state_dict().items()}
    fields = {
        "net": _describe(policy.net),
        "head": policy.head.settings(),
        "encoder": policy.encoder.settings(),
        **{name: getattr(policy.info, name) for name in ("tier", "provenance", "training")},
    }
    return encode(
        "policy", tensors | {"obs_mean": policy.obs_mean, "obs_std": policy.obs_std}, fields
    )


def policy_from_bytes(content: bytes) -> HookedMesaPolicy:
    tensors, fields = decode("policy", content)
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
    _write(Path(path), policy_to_bytes(policy), overwrite)


def basis_to_bytes(basis: Basis) -> bytes:
    fields = {"layer": basis.layer, "protocol": basis.protocol}
    return encode("basis", {"directions": basis.directions}, fields)


def save_basis(basis: Basis, path: str | Path, overwrite: bool = False) -> None:
    _write(Path(path), basis_to_bytes(basis), overwrite)


def load_basis(path: str | Path) -> Basis:
    with reading(Path(path), "a saved basis"):
        tensors, fields = decode("basis", Path(path).read_bytes())
        return Basis(tensors["directions"], fields["layer"], fields["protocol"])
