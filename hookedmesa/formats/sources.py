"""From what a user passes as a policy (a name, a file or an object) to a policy."""

import logging
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hookedmesa.envs.protocol import Controller
from hookedmesa.errors import InputError, on_reading
from hookedmesa.formats import sb3
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.registry import REGISTRY, build

# A bundled name, a path, a HookedMesaPolicy or a live Stable-Baselines3 model.
PolicySource = Any
_log = logging.getLogger("hookedmesa")


def _load(source: PolicySource, options: LoadOptions) -> HookedMesaPolicy | Controller:
    if sb3.is_live_model(source):
        return sb3.from_live_model(source, options)
    if not isinstance(source, str | Path):
        kind = type(source).__name__
        raise InputError(f"A {kind} is not a policy. Wrap an nn.Module in HookedMesaPolicy.")
    if source in REGISTRY.policies:
        bundled: HookedMesaPolicy | Controller = build(REGISTRY.policies, str(source), options)
        return bundled
    if not Path(source).exists():
        if source in REGISTRY.pairs:
            raise InputError(f"{source} is a pair. Name a side, such as {source}/protected.")
        if nearest := get_close_matches(str(source), REGISTRY.policies, n=1, cutoff=0.8):
            raise InputError(f"{source} does not exist. Did you mean {nearest[0]!r}?")
    return read_policy(Path(source), options)


def load_agent(source: PolicySource, **given: Any) -> HookedMesaPolicy | Controller:
    """A policy, or a controller without a network. `given` are `LoadOptions`."""
    options = LoadOptions(**given)
    if isinstance(source, HookedMesaPolicy | Controller):
        options.refuse_all()
        return source
    read: list[Path] = []
    with on_reading(read.append):
        agent = _load(source, options)
    if isinstance(agent, HookedMesaPolicy):
        agent.info = replace(agent.info, inputs=tuple(str(path.resolve()) for path in read))
    for note in agent.info.notes:
        _log.warning("%s: %s", agent.info.name, note)
    return agent


def load_policy(source: PolicySource, **given: Any) -> HookedMesaPolicy:
    agent = load_agent(source, **given)
    if isinstance(agent, Controller):
        name = agent.info.name
        raise InputError(f"The {name} controller has no network: it can only be evaluated.")
    return agent
