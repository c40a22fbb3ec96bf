"""From what a user passes as a policy (a name, a file or an object) to a policy."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.formats import sb3
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.options import LoadOptions
from hookedmesa.mesa.field.controllers import CONTROLLERS, Controller
from hookedmesa.mesa.zoo.catalogue import LARGE, PAIRS, SIDES, ZOO, read_manifest, weights_path
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

# A bundled name, a path, a HookedMesaPolicy or a live Stable-Baselines3 model.
PolicySource = Any
_log = logging.getLogger("hookedmesa")


def _load_bundled(name: str, options: LoadOptions) -> HookedMesaPolicy:
    stored = SIDES.get(name, name)
    manifest = read_manifest()
    if stored not in manifest:
        raise InputError(f"{name} has not been trained yet. Run `hookedmesa zoo train`.")
    policy = read_policy(weights_path(stored), options)
    if policy.info.sha256 != manifest[stored]["sha256"]:
        raise InputError(f"The bundled {name} does not match its SHA-256. Reinstall hookedmesa.")
    policy.info = replace(policy.info, name=name, source=f"bundled: {stored}")
    return policy


def load_policy(
    source: PolicySource,
    *,
    normalizer: str | Path | None = None,
    activation: str | None = None,
    head: str | None = None,
) -> HookedMesaPolicy:
    options = LoadOptions(normalizer, activation, head)
    bundled = [*SIDES, *ZOO, *LARGE]
    if isinstance(source, HookedMesaPolicy):
        options.refuse("normalizer", "activation", "head")
        return source
    if sb3.is_live_model(source):
        policy = sb3.from_live_model(source, options)
    elif isinstance(source, Controller):
        raise InputError(
            f"The {source.info.name} controller has no network: it can only be evaluated."
        )
    elif not isinstance(source, str | Path):
        kind = type(source).__name__
        raise InputError(f"A {kind} is not a policy. Wrap an nn.Sequential in HookedMesaPolicy.")
    elif source in bundled:
        policy = _load_bundled(str(source), options)
    elif Path(source).is_file():
        policy = read_policy(Path(source), options)
    elif source in CONTROLLERS:
        return load_policy(CONTROLLERS[str(source)])
    elif source in PAIRS:
        raise InputError(f"{source} is a pair. Name a side, such as {source}/protected.")
    elif (
        str(source).startswith(("small-", "medium-", "large-"))
        and not Path(source).suffix[1:].isalpha()
    ):
        raise unknown_name("policy", str(source), bundled)
    else:
        policy = read_policy(Path(source), options)
    for note in policy.info.notes:
        _log.warning("%s: %s", policy.info.name, note)
    return policy


def load_agent(source: PolicySource, **options: Any) -> HookedMesaPolicy | Controller:
    """A policy, or one of the controllers."""
    if isinstance(source, str) and source in CONTROLLERS:
        LoadOptions(**options).refuse("normalizer", "activation", "head")
        return CONTROLLERS[source]
    return source if isinstance(source, Controller) else load_policy(source, **options)
