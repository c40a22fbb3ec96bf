"""Flax's MLPs, and those of Brax's PPO and MuJoCo Playground, rebuilt in torch without JAX."""

import importlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import torch
from torch import nn

from hookedmesa.errors import MAX_FILE_BYTES, InputError, NotFiniteError, option, reading
from hookedmesa.formats.archives import is_pickle
from hookedmesa.formats.checkpoints import BRAX_CONFIG
from hookedmesa.formats.frameworks.checkpoint import Checkpoint
from hookedmesa.formats.inert_pickle import Record, as_array, read_pickle
from hookedmesa.formats.layers import halves, is_bystander, linear
from hookedmesa.formats.networks import LogOfDeviation, ScaleShift, Trunk
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import LoadOptions
from hookedmesa.formats.side_files import read_json
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

Tree = Mapping[str, Any]
_ARRAYS = ("_reconstruct", "_frombuffer", "_reconstruct_array")
# Flax's codes for an array and for a scalar.
_ARRAY_CODES = (1, 3)
_MOST_ENTRIES = 100_000
OWN = "own"
_LEAST_DEVIATION = 0.001
_EXPORT = "Pass a function that acts, as MODULE:CALLABLE, or export the network to ONNX."


def _unpacked_array(code: int, data: bytes) -> Any:
    if code not in _ARRAY_CODES:
        return None
    shape, kind, values = msgpack.unpackb(data)
    if kind == "bfloat16":
        return (np.frombuffer(values, "<u2").astype("<u4") << 16).view("<f4").reshape(shape)
    if np.dtype(kind).kind not in "biuf":
        raise InputError(f"it holds an array of {kind}, not of numbers.")
    return np.frombuffer(values, kind).reshape(shape)


def plain(value: Any, counted: Iterator[int] | None = None) -> Any:
    """A pickle's records and sequences as dicts, and its arrays as NumPy's."""
    if next(counted := counted or count()) > _MOST_ENTRIES:
        raise InputError(f"it has more than the limit of {_MOST_ENTRIES:,} entries.")
    if isinstance(value, Record) and value.class_name in _ARRAYS:
        return as_array(value)
    if isinstance(value, Record):
        is_wrapper = value.class_name == "FrozenDict" and value.args
        value = value.args[0] if is_wrapper else value.state or value.entries
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return value
    return {str(key): plain(part, counted) for key, part in value.items()}


def _from_orbax(folder: Path) -> Any:
    """Only Orbax can read its own store, which holds arrays and JSON, and no code."""
    try:
        orbax, jax = map(importlib.import_module, ("orbax.checkpoint", "jax"))
    except ModuleNotFoundError as error:
        raise InputError(
            f'reading it needs {error.name}. Install it with: pip install "hookedmesa[playground]"'
        ) from error
    # So that they count toward the policy's SHA-256.
    for file in (each for each in folder.rglob("*") if each.is_file() and each.stat().st_size):
        with reading(file, "a part of a checkpoint"):
            pass
    reader = orbax.PyTreeCheckpointer()
    listed = reader.metadata(folder.absolute()).item_metadata
    if 4 * sum(math.prod(each.shape or ()) for each in jax.tree.leaves(listed)) > MAX_FILE_BYTES:
        raise InputError(f"its weights are larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    as_numpy = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), listed)
    return plain(reader.restore(folder.absolute(), orbax.args.PyTreeRestore(restore_args=as_numpy)))


def parameters(tree: Tree) -> dict[str, Any]:
    """Without the `params` around them, which a `TrainState` has twice."""
    while isinstance(tree.get("params"), Mapping):
        tree = tree["params"]
    return dict(tree)


def as_tensor(values: Any) -> torch.Tensor:
    if np.isnan(own := np.array(values, np.float32)).any():
        raise NotFiniteError("Its weights hold NaN values.")
    return torch.from_numpy(own)


def _check_all_taken(rest: Iterable[str]) -> None:
    for name in rest:
        raise InputError(f"it has a part that is not understood ({name}). {_EXPORT}")


def _dense(name: str, own: Tree) -> nn.Linear:
    _check_all_taken(f"{name}/{key}" for key in own if key not in ("kernel", "bias"))
    return linear(as_tensor(own["kernel"]).T, as_tensor(own["bias"]) if "bias" in own else None)


def take_dense(tree: dict[str, Any], prefix: str) -> list[nn.Linear]:
    """Its layers `PREFIX_0`, `PREFIX_1` and so on, which are taken out of it."""
    found: list[nn.Linear] = []
    while "kernel" in tree.get(name := f"{prefix}_{len(found)}", ()):
        found.append(_dense(name, tree.pop(name)))
    return found


def _opened(
    name: str, path: Path, options: LoadOptions, recorded: str | None, usual: str = ""
) -> Checkpoint:
    options.refuse("obs_shape")
    if options.module is not None:
        raise InputError(f"its weights are JAX's, so {option('module')} does not apply.")
    file = Checkpoint({}, path, options)
    file.format = name
    # JAX's is the approximate one.
    if file.choose_activation(recorded, usual) is nn.GELU:
        file.activation = partial(nn.GELU, "tanh")
    return file


def _is_chain(layers: Sequence[nn.Linear]) -> bool:
    return bool(layers) and all(a.out_features == b.in_features for a, b in pairwise(layers))


def _has_layers(value: Any) -> bool:
    is_tree = isinstance(value, Mapping)
    return is_tree and ("kernel" in value or any(map(_has_layers, value.values())))


def _beside_layers(tree: Tree) -> dict[str, Any]:
    """What else it holds, at any depth, since observation statistics may be among that."""
    return {
        key: _beside_layers(part) if _has_layers(part) else part
        for key, part in tree.items()
        if key not in ("kernel", "bias", "log_std", "opt_state")
    }


def _networks(tree: Tree, name: str = "") -> dict[str, dict[str, Any]]:
    """Each part that has numbered layers, by its path. An optimizer's copies are none."""
    own = parameters(tree)
    if any(key in own for key in ("Dense_0", "hidden_0", "layers_0")):
        return {name: own}
    parts = (key for key in own if isinstance(own[key], Mapping) and key != "opt_state")
    return {k: v for key in parts for k, v in _networks(own[key], f"{name}/{key}").items()}


def _actor_and_critic(layers: list[nn.Linear]) -> tuple[list[nn.Linear], list[nn.Linear]]:
    """One module may hold both: on one trunk, or each from the observation on."""
    heads = [[*layers[:-2], last] for last in layers[-2:]]
    splits = [heads] if layers[2:] and not _is_chain(layers) else []
    for cut in range(1, len(layers)):
        is_twin = 2 * cut == len(layers) > 2
        if layers[0].in_features == layers[cut].in_features and (is_twin or not _is_chain(layers)):
            splits.append([layers[:cut], layers[cut:]])
    for parts in splits:
        critic, actor = sorted(parts, key=lambda own: own[-1].out_features)
        if all(map(_is_chain, parts)) and critic[-1].out_features == 1 < actor[-1].out_features:
            return actor, critic
    if not _is_chain(layers):
        sizes = ", ".join(f"{each.in_features}×{each.out_features}" for each in layers)
        raise InputError(
            f"its layers ({sizes}) do not show which are the actor's. Save those alone, from the "
            "observation to the action."
        )
    return layers, []


def _from_flax(tree: Tree, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    found = _networks(tree)
    actors = [name for name in found if not is_bystander(name)] if len(found) > 1 else [*found]
    if len(actors) != 1:
        has = f"the networks {', '.join(found)}" if found else "no layers named like Dense_0"
        raise InputError(f"it has {has}. Save the actor's parameters alone.")
    # The actor may be one submodule of a network, of which another is a trunk that it reads.
    around = parameters(tree)
    for key in actors[0].split("/")[1:]:
        others = (k for k in around if k not in (key, "opt_state") and not is_bystander(k))
        _check_all_taken([k for k in others if _has_layers(around[k])])
        around = parameters(around[key])
    own, file = found[actors[0]], _opened("Flax", path, options, None)
    file.saved = _beside_layers(tree)
    layers = take_dense(own, "Dense") or take_dense(own, "hidden")
    # A Sequential counts its activations too.
    for number in sorted(int(key[7:]) for key in own if key[:7] == "layers_" and key[7:].isdigit()):
        if part := own.pop(name := f"layers_{number}"):
            layers.append(_dense(name, part))
    spread = own.pop("log_std", None)
    _check_all_taken(own)
    (*hidden, last), critic = _actor_and_critic(layers)
    trunk, value, file.input_widths = Trunk(file.activated(hidden)), None, {layers[0].in_features}
    if critic and hidden == critic[:-1]:
        value = trunk.shared_by(critic[-1])
    elif critic:
        value = Trunk().critic(*file.activated(critic[:-1]), critic[-1])
    noise: Any = "default" if spread is None else Gaussian(as_tensor(spread))
    return file.policy(trunk, [last], file.any_head(), file.normalizer(), value, noise)


def _own_statistics(saved: Tree, key: str | None, width: int) -> Normalizer:
    mean, std = saved["mean"], saved["std"]
    if isinstance(mean, Mapping):
        fitting = [name for name in mean if np.shape(mean[name]) == (width,)]
        key = key or (fitting[0] if len(fitting) == 1 else "state")
        mean, std = mean[key], std[key]
    return Normalizer.own(mean, std)


def _brax_normalizer(file: Checkpoint, own: Normalizer, is_used: bool | None) -> Normalizer:
    """Brax keeps statistics even when it does not use them."""
    if is_used is not None:
        return file.normalizer(own if is_used else Normalizer())
    if file.options.normalizer == OWN:
        file.options = replace(file.options, normalizer=None)
        return file.normalizer(own)
    if file.options.normalizer is None:
        file.needs(
            f"{option('normalizer', OWN)} if it was trained with normalize_observations=True, as "
            f"MuJoCo Playground's are, or else {option('normalizer', 'none')}"
        )
        return own
    return file.normalizer()


def _from_brax(
    statistics: Tree, actor: Tree, critic: Tree, path: Path, options: LoadOptions, config: Tree
) -> HookedMesaPolicy:
    settings, own = config.get("network_factory_kwargs", {}), parameters(actor)
    file = _opened("Brax", path, options, settings.get("activation"), "Brax's PPO has swish")
    if squashes := "MLP_0" not in own:
        *hidden, both = take_dense(own, "hidden")
        trunk, (mean, spread) = Trunk(file.activated(hidden)), halves(both)
        output: list[nn.Module] = [mean]
        soft = nn.Softplus(), ScaleShift(1.0, _LEAST_DEVIATION), LogOfDeviation()
        noise: Gaussian | None = trunk.noise(spread, *soft)
    else:
        inner = dict(own.pop("MLP_0"))
        hidden, (mean, *varying) = take_dense(inner, "hidden"), take_dense(own, "Dense")
        trunk, output, own = Trunk(file.activated(hidden)), [mean], own | inner
        fixed = own.pop("std_param", {}) | own.pop("std_logparam", {})
        log_std = np.log(np.abs(fixed["value"])) if "value" in fixed else fixed.get("log_value")
        noise = None if varying else Gaussian(as_tensor(log_std))
        if (scale := settings.get("mean_clip_scale")) is not None:
            output += [nn.Softsign(), ScaleShift(float(scale))]
        elif not config and options.head is None:
            file.needs(f"{option('head', 'identity')} if it was trained without mean_clip_scale")
    _check_all_taken(own)
    width, key = (hidden or [mean])[0].in_features, settings.get("policy_obs_key")
    values, value = take_dense(rest := parameters(critic), "hidden"), None
    is_alike = settings.get("value_obs_key") == key and (config or np.ndim(statistics["mean"]))
    if values and is_alike and not rest and values[-1].out_features == 1:
        value = Trunk().critic(*file.activated(values[:-1]), values[-1])
    kept = _own_statistics(statistics, key, width)
    normalizer = _brax_normalizer(file, kept, config.get("normalize_observations"))
    head = file.recorded_head(ActionHead("tanh" if squashes else "identity"))
    return file.policy(trunk, output, head, normalizer, value, noise)


def _from_tree(tree: Any, path: Path, options: LoadOptions, config: Tree) -> HookedMesaPolicy:
    """Brax saves its normaliser first, then the actor's parameters, and perhaps the critic's."""
    if not isinstance(tree, Mapping):
        raise InputError(f"it holds a {type(tree).__name__}, not a tree of parameters.")
    parts = [each for each in tree.values() if isinstance(each, Mapping)]
    statistics = next((each for each in parts if "summed_variance" in each), None)
    if statistics is None:
        return _from_flax(tree, path, options)
    rest = {
        name.removesuffix("_params"): own for name, own in tree.items() if own is not statistics
    }
    if "policy" in rest.get("1", ()):
        rest = rest["1"]
    actor, critic = rest.get("policy", rest.get("1")), rest.get("value", rest.get("2")) or {}
    if actor is None:
        raise InputError("it has Brax's normaliser, and no entry named policy_params beside it.")
    return _from_brax(statistics, actor, critic, path, options, config)


def read(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy | None:
    """None unless it is a pickle or a msgpack of Flax's layers, or the config of Brax's."""
    if path.name == BRAX_CONFIG:
        return _from_tree(_from_orbax(path.parent), path, options, read_json(path))
    # A layer's weight has this name, which is written after its length.
    if is_pickle(content) and re.search(rb"\x06(\0\0\0)?kernel", content):
        saved = read_pickle(content)
    elif (0x80 < content[0] < 0x90 or content[0] == 0xDE) and b"\xa6kernel" in content:
        saved = msgpack.unpackb(content, ext_hook=_unpacked_array, strict_map_key=False)
    else:
        return None
    return _from_tree(plain(saved), path, options, {})
