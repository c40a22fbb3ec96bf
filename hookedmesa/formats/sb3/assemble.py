"""Putting a model and its statistics together as a policy."""

from dataclasses import replace
from typing import Any

from gymnasium import Space, spaces

from hookedmesa.formats.sb3.model import Model
from hookedmesa.formats.sb3.networks import networks_of
from hookedmesa.formats.sb3.observations import encoding
from hookedmesa.formats.sb3.pairing import Choice
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo


def _actions_sent(space: Space[Any]) -> Space[Any]:
    """Stable-Baselines3 numbers its choices from 0, whatever the space says."""
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n))
    return spaces.MultiDiscrete(space.nvec) if isinstance(space, spaces.MultiDiscrete) else space


def assemble(model: Model, choice: Choice, info: PolicyInfo) -> HookedMesaPolicy:
    encoder, front = encoding(model, choice.statistics, choice.frames)
    networks = networks_of(model, front)
    actor = networks.actor
    return HookedMesaPolicy(
        actor,
        head=networks.head,
        initial_state=networks.initial_state,
        critic=networks.critic,
        distribution=networks.distribution,
        encoder=encoder,
        info=replace(
            info,
            format="Stable-Baselines3",
            notes=(*choice.notes, *info.notes),
            action_space=_actions_sent(model.actions),
        ),
    )
