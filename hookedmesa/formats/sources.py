"""From what a user passes as a policy (a name, a file or an object) to a policy."""

import logging
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from torch import nn

from hookedmesa import user_code
from hookedmesa.envs.protocol import Controller
from hookedmesa.errors import InputError, on_reading, option, printable
from hookedmesa.formats import sb3
from hookedmesa.formats.checkpoints import newest_checkpoint
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.frameworks.checkpoint import encoder_of, head_named
from hookedmesa.formats.normalizers import Normalizer, given_normalizer
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.registry import REGISTRY, build

# A bundled name, a path, module:callable, a HookedMesaPolicy or a live Stable-Baselines3 model.
PolicySource = Any
_log = logging.getLogger("hookedmesa")


def _from_user_code(reference: str, options: LoadOptions) -> HookedMesaPolicy | Controller:
    found = user_code.resolve(reference)
    if callable(found) and not isinstance(found, nn.Module):
        with user_code.running(reference):
            found = found()
    if isinstance(found, nn.Module) and not isinstance(found, HookedMesaPolicy):
        options.refuse("activation", "module")
        if options.head is None:
            raise InputError(
                f"{reference} gives a bare network. Pass {option('head', 'NAME')}, or have it "
                "return a HookedMesaPolicy."
            )
        encoder = encoder_of(given_normalizer(options) or Normalizer(), options.observation_shape())
        found = HookedMesaPolicy(found, head=head_named(options.head), encoder=encoder)
        options = LoadOptions()
    agent = _load(found, options)
    if isinstance(agent, HookedMesaPolicy) and agent.info.source is None:
        agent = agent.variant()
        agent.info = replace(agent.info, name=reference, source=reference)
    return agent


def _load(source: PolicySource, options: LoadOptions) -> HookedMesaPolicy | Controller:
    if isinstance(source, HookedMesaPolicy | Controller):
        options.refuse_all()
        return source
    if sb3.is_live_model(source):
        options.refuse("obs_shape")
        return sb3.from_live_model(source, options)
    if not isinstance(source, str | Path):
        kind = type(source).__name__
        raise InputError(f"A {kind} is not a policy. Wrap an nn.Module in HookedMesaPolicy.")
    if source in REGISTRY.policies:
        bundled: HookedMesaPolicy | Controller = build(REGISTRY.policies, str(source), options)
        return bundled
    if not Path(source).exists():
        if isinstance(source, str) and user_code.is_reference(source):
            return _from_user_code(source, options)
        if source in REGISTRY.pairs:
            raise InputError(f"{source} is a pair. Name a side, such as {source}/protected.")
        if nearest := get_close_matches(str(source), REGISTRY.policies, n=1, cutoff=0.8):
            raise InputError(f"{source} does not exist. Did you mean {nearest[0]!r}?")
    if not Path(source).is_dir():
        return read_policy(Path(source), options)
    newest = newest_checkpoint(source)
    policy = read_policy(newest, options)
    note = f"{source} stands for its newest checkpoint, {newest}."
    policy.info = replace(policy.info, notes=(note, *policy.info.notes))
    return policy


def load_agent(source: PolicySource, **given: Any) -> HookedMesaPolicy | Controller:
    """A policy, or a controller without a network. `given` are `LoadOptions`."""
    options = LoadOptions(**given)
    if isinstance(source, HookedMesaPolicy | Controller):
        options.refuse_all()
        return source
    read: list[Path] = []
    with on_reading(read.append):
        agent = _load(source, replace(options, action_bounds=None))
    if isinstance(agent, Controller):
        options.refuse_all()
        return agent
    if options.action_bounds is not None:
        head = options.bounded(agent.head)
        head.check_fits(agent.outputs)
        agent = agent.variant(head=head)
    inputs = dict.fromkeys((*agent.info.inputs, *(str(path.resolve()) for path in read)))
    agent.info = replace(agent.info, inputs=tuple(inputs))
    for note in agent.info.notes:
        _log.warning("%s", printable(f"{agent.info.source or agent.info.name}: {note}"))
    return agent


def load_policy(source: PolicySource, **given: Any) -> HookedMesaPolicy:
    agent = load_agent(source, **given)
    if isinstance(agent, Controller):
        name = agent.info.name
        raise InputError(f"The {name} controller has no network: it can only be evaluated.")
    return agent
