"""From what a user passes as a policy (a name, a file or an object) to a policy."""

import inspect
import logging
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from hookedmesa import user_code
from hookedmesa.envs.teams import Team, team_of
from hookedmesa.errors import InputError, on_reading, option, printable
from hookedmesa.formats.checkpoints import checkpoints_in
from hookedmesa.formats.detect import read_policy
from hookedmesa.formats.normalizers import Normalizer, given_normalizer
from hookedmesa.formats.options import LoadOptions, head_named
from hookedmesa.formats.sb3 import live
from hookedmesa.policy.controllers import Composite, Controller, UsersController, method_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.registry import REGISTRY, build

# A bundled name, a path, module:callable, a HookedMesaPolicy or a live Stable-Baselines3 model;
# and where no sites are needed, any function, class or object that acts.
PolicySource = Any
Loaded = HookedMesaPolicy | Controller | Composite
_log = logging.getLogger("hookedmesa")


def _makes_the_agent(found: object) -> bool:
    """Whether it is to be called once, for the policy, and not at each step, for an action."""
    if isinstance(found, type):
        return method_of(found) is None
    if not callable(found) or isinstance(found, nn.Module) or method_of(found) != "__call__":
        return False
    try:
        inspect.signature(found).bind()
    except (TypeError, ValueError):
        return False
    return True


def _made(make: Any, name: str) -> Any:
    with user_code.running(name):
        made = make()
    # A closure cannot be copied, so each episode has one made for it.
    return UsersController(made, make) if inspect.isfunction(made) else made


def _from_user_code(reference: str, options: LoadOptions) -> Loaded:
    found = user_code.resolve(reference)
    if _makes_the_agent(found):
        found = _made(found, reference)
    is_network = isinstance(found, nn.Module) and not isinstance(found, HookedMesaPolicy)
    if is_network and (options.head is not None or method_of(found) is None):
        options.refuse("activation", "module")
        if options.head is None:
            raise InputError(
                f"{reference} gives a bare network. Pass {option('head', 'NAME')}, or have it "
                "return a HookedMesaPolicy."
            )
        encoder = (given_normalizer(options) or Normalizer()).encoder(options.observation_shape())
        found = HookedMesaPolicy(found, head=head_named(options.head), encoder=encoder)
        options = LoadOptions()
    agent = _load(found, options)
    if isinstance(agent, HookedMesaPolicy) and agent.info.source is None:
        agent = agent.variant()
    elif not isinstance(agent, UsersController | Team):
        return agent
    agent.info = replace(agent.info, name=reference, source=reference)
    return agent


def _load(source: PolicySource, options: LoadOptions) -> Loaded:
    if isinstance(source, Loaded):
        options.refuse_all()
        return source
    if isinstance(source, Mapping) and not any(isinstance(e, Tensor) for e in source.values()):
        members = {name: _load(own, options) for name, own in source.items()}
        if any(isinstance(own, Composite) for own in members.values()):
            raise InputError("Each of a team is a network or a controller. Export an edited one.")
        return team_of(members)  # type: ignore[arg-type]
    if live.is_torch_model(source):
        options.refuse("obs_shape")
        return live.from_live_model(source, options)
    if not isinstance(source, str | Path):
        if not isinstance(source, type) and _makes_the_agent(source):
            return _load(_made(source, "Making the agent"), options)
        if method_of(source) is not None:
            return UsersController(source)
        kind = type(source).__name__
        raise InputError(
            f"A {kind} is not a policy. Wrap an nn.Module in HookedMesaPolicy, or pass a function "
            "of one observation, or a class with __call__, act, predict or select_action."
        )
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
    newest = checkpoints_in(source)[0][-1].path
    policy = read_policy(newest, options)
    note = f"{source} stands for its newest checkpoint, {newest}."
    policy.info = replace(policy.info, notes=(note, *policy.info.notes))
    return policy


def load_agent(source: PolicySource, **given: Any) -> Loaded:
    """Any agent. `given` are `LoadOptions`."""
    options = LoadOptions(**given)
    read: list[Path] = []
    with on_reading(read.append):
        agent = _load(source, replace(options, action_bounds=None))
    if agent is source or not isinstance(agent, HookedMesaPolicy):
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
    if not isinstance(agent, HookedMesaPolicy):
        info = cast(Controller, agent).info
        raise InputError(
            f"This looks inside one network, and {info.name} is a {info.format}. "
            "eval, diff, timeline and rollout take any agent."
        )
    return agent
