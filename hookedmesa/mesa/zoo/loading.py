"""Loading what the bundled names stand for."""

from dataclasses import replace
from pathlib import Path

from hookedmesa.analyses.pairs import SIDE_NAMES, Pair
from hookedmesa.envs.protocol import Controller
from hookedmesa.errors import InputError
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.options import LoadOptions
from hookedmesa.formats.sources import load_policy
from hookedmesa.mesa.field.environment import CONTROLLERS
from hookedmesa.mesa.zoo.catalogue import PAIRS, SIDES, read_manifest, weights_path
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def load_bundled(name: str, options: LoadOptions) -> HookedMesaPolicy:
    stored = SIDES.get(name, name)
    manifest = read_manifest()
    if stored not in manifest:
        raise InputError(f"{name} has not been trained yet. Run `hookedmesa zoo train`.")
    policy = read_policy(weights_path(stored), options)
    if policy.info.sha256 != manifest[stored]["sha256"]:
        raise InputError(f"The bundled {name} does not match its SHA-256. Reinstall hookedmesa.")
    policy.info = replace(policy.info, name=name, source=f"bundled: {stored}")
    return policy


def load_controller(name: str, options: LoadOptions) -> Controller:
    options.refuse_all()
    return CONTROLLERS[name]


def load_bundled_pair(name: str, root: str | Path | None) -> Pair:
    """With `root`, the study's original checkpoints under that folder."""
    entry = PAIRS[name]
    bundled = [f"{name}/{side}" for side in SIDE_NAMES]
    sides = bundled if root is None else [Path(root, file) for file in entry.originals]
    return Pair(load_policy(sides[0]), load_policy(sides[1]), SIDE_NAMES, name, entry.readout)
