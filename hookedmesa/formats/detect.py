"""Telling a policy file's format, and the framework that wrote it, from its content."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hookedmesa.errors import InputError, NotFiniteError, on_reading, option, reading
from hookedmesa.files import sha256_of
from hookedmesa.formats import container
from hookedmesa.formats.archives import ZIP_MAGIC, is_pickle, load_tensors, open_zip
from hookedmesa.formats.checkpoints import BRAX_CONFIG, RLLIB_FILES
from hookedmesa.formats.frameworks import (
    cleanrl,
    flax,
    mesa,
    rl_games,
    rsl_rl,
    sample_factory,
    skrl,
    state_dicts,
    tianshou,
)
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.graphs.exported_program import GRAPH, exported_file
from hookedmesa.formats.graphs.onnx_graph import onnx_file
from hookedmesa.formats.graphs.read import read_graph
from hookedmesa.formats.graphs.torchscript import torchscript_file
from hookedmesa.formats.layers import UnknownLayoutError, is_bystander, is_network
from hookedmesa.formats.native.policy_file import policy_from_bytes
from hookedmesa.formats.options import LoadOptions
from hookedmesa.formats.sb3.zips import from_saved_policy, from_zip
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

# The first that recognises a file reads it.
FRAMEWORKS = {
    "Mesa": (mesa.wrote, mesa.read),
    "rl_games": (rl_games.wrote, rl_games.read),
    "Sample Factory": (sample_factory.wrote, sample_factory.read),
    "skrl": (skrl.wrote, skrl.read),
    "Tianshou": (tianshou.wrote, tianshou.read),
    "rsl_rl": (rsl_rl.wrote, rsl_rl.read),
    "CleanRL": (cleanrl.wrote, cleanrl.read),
    "torch-ac": (cleanrl.torch_ac_wrote, cleanrl.read_torch_ac),
    "PFRL": (cleanrl.pfrl_wrote, cleanrl.read_pfrl),
}
_FORMATS = (
    "hookedmesa, Stable-Baselines3, SBX, TorchScript, ONNX, Flax, Brax, "
    f"{', '.join(FRAMEWORKS)} or a state dict"
)
_ELSE = "Unpack it if it is compressed, or export the network to ONNX."
_KERAS = (
    'it is a Keras file. Load it in Keras 3, call model.export("policy.onnx", format="onnx"), and '
    "pass that."
)
_RLLIB = (
    "it is part of an RLlib checkpoint, which cannot be opened without running its code. Load it "
    "with RLModule.from_checkpoint, and export a module that calls its forward_inference with "
    'torch.onnx.export. On the old API stack, call policy.export_model("folder", onnx=17).'
)


def _by_framework(file: Checkpoint) -> HookedMesaPolicy:
    file.options.refuse("obs_shape")
    # Before the statistics and bounds that diverge with the weights are found unusable.
    for key, tensor in file.state.items():
        if isinstance(tensor, Tensor) and not is_bystander(key) and tensor.isnan().any():
            raise NotFiniteError(f"The weights {key} hold NaN values.")
    try:
        for name, (wrote, read) in FRAMEWORKS.items():
            if wrote(file):
                file.format = name
                return read(file)
        return state_dicts.read(file)
    except UnknownLayoutError as error:
        problem = str(error)
    except InputError:
        raise
    # The file itself was read whole, so whatever a reader trips over is a matter of layout.
    except Exception as error:
        cause = f"no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        problem = f"it is laid out unlike a usual {file.format} file ({cause[:160]})."
    flags = option("module", "my_agent:make")
    if file.options.head is None:
        flags += f" and {option('head', 'NAME')}"
    if file.options.activation is not None:
        flags += f" in place of {option('activation')}"
    raise InputError(
        f"{problem} Put these three lines in my_agent.py, with your own class, and pass {flags}: "
        "`from my_training_code import Actor`, `def make():`, `    return Actor(8, 4)`."
    )


def _holds_networks(value: Any) -> bool:
    return isinstance(value, Mapping) and any(map(is_network, value.values()))


def _from_checkpoint(saved: Any, path: Path, options: LoadOptions) -> HookedMesaPolicy:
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
            "as plain tensors, not quantised, with torch.save(network.state_dict(), FILE)."
        )
    file = Checkpoint(saved, path, options)
    return _by_framework(file) if options.module is None else state_dicts.into_own_class(file)


def _from_archive(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    archive = open_zip(content)
    names = archive.namelist()
    root = names[0].partition("/")[0]
    if f"{root}/constants.pkl" in names:
        return read_graph(lambda: torchscript_file(archive, root), path, options)
    if f"{root}/{GRAPH}" in names and f"{root}/data/weights/model.pt" not in names:
        return read_graph(lambda: exported_file(archive, root), path, options)
    if f"{root}/{GRAPH}" in names or "serialized_exported_program.json" in names:
        raise InputError("it is a .pt2 file with pickled weights. Export it with a newer torch.")
    if "model.weights.h5" in names:
        raise InputError(_KERAS)
    if "policy.pth" in names or {"data", "_stable_baselines3_version"} <= set(names):
        return from_zip(archive, path, options)
    if (pickled := f"{root}/data.pkl") not in names:
        raise InputError(f"it is a zip archive, but not of a policy ({_FORMATS}). {_ELSE}")
    code = archive.read(pickled)
    if b"_dummy_schedule" in code and b"action_space" in code:
        return from_saved_policy(load_tensors(content, any_class=True), path, options)
    if all(mark in code for mark in (b"net_arch", b"activation_fn", b".spaces.")):
        raise InputError(
            "it is from ARS's policy.save, which leaves out whether actions are squashed, or holds "
            "only a part of a Stable-Baselines3 policy. Pass the zip from model.save."
        )
    return _from_checkpoint(load_tensors(content), path, options)


def _parse(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    if path.name in RLLIB_FILES or (is_pickle(content) and b"ray.rllib" in content):
        raise InputError(_RLLIB)
    if content.startswith(b"\x89HDF"):
        raise InputError(_KERAS)
    if (from_jax := flax.read(content, path, options)) is not None:
        return from_jax
    if content.startswith(ZIP_MAGIC):
        return _from_archive(content, path, options)
    if content[4:9] == b"\0\0\0\0{":
        if container.metadata_of(content) is None:
            return _from_checkpoint(safetensors.torch.load(content), path, options)
        options.refuse_all()
        return policy_from_bytes(content)
    # TensorFlow's SavedModel begins alike, with the version 1.
    if content.startswith(b"\x08") and content[1:2] != b"\x01":
        return read_graph(lambda: onnx_file(content, path), path, options)
    if content.startswith(b"\x80"):
        return _from_checkpoint(load_tensors(content), path, options)
    if content.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, not the policy itself. Run `git lfs pull`.")
    # JSON may have a byte order mark, and be UTF-16.
    if content.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        return mesa.from_json(json.loads(content), options)
    raise InputError(f"it is not a policy in a known format ({_FORMATS}). {_ELSE}")


def read_policy(path: Path, options: LoadOptions) -> HookedMesaPolicy:
    beside: list[Path] = []
    # Tensors that are made in inference mode could never take part in a gradient.
    with reading(path, "a policy"), on_reading(beside.append), torch.inference_mode(False):
        content = path.read_bytes()
        policy = _parse(content, path, options)
    digest = hashlib.sha256(content)
    # Weights, statistics and settings in other files decide the actions too. Other zips do not.
    for each in sorted({sha256_of(other) for other in beside if other.suffix != ".zip"}):
        digest.update(each.encode())
    name = path.absolute().parent.name if path.name == BRAX_CONFIG else path.stem
    name = name.removesuffix(".policy")
    policy.info = replace(policy.info, name=name, source=str(path), sha256=digest.hexdigest())
    return policy
