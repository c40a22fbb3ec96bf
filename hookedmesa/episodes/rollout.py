"""Whole episodes with hooks."""

import operator
from collections.abc import Iterable
from itertools import islice
from typing import Protocol

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.envs.protocol import MAX_SEED, MAX_SEEDS
from hookedmesa.envs.resolve import EnvSource, resolve_environment
from hookedmesa.episodes.loop import run_episodes
from hookedmesa.episodes.record import Episodes, Recorder, assemble
from hookedmesa.errors import InputError, check_count
from hookedmesa.mesa.field.controllers import Controller
from hookedmesa.policy.hook_point import Hook, HookPoint, Selector, Step, current_step, select
from hookedmesa.policy.hooked_policy import HookedMesaPolicy, HookList


class SiteHook(Protocol):
    """A hook that knows its own site, as an Intervention does."""

    @property
    def site(self) -> str: ...

    def __call__(self, value: Tensor, hook: HookPoint) -> Tensor: ...


def _checked_seeds(seeds: Iterable[int]) -> list[int]:
    try:
        listed = [operator.index(seed) for seed in islice(seeds, MAX_SEEDS + 1)]
    except TypeError as error:
        raise InputError("seeds must be whole numbers, such as range(10000, 10064).") from error
    if not 1 <= len(listed) <= MAX_SEEDS:
        raise InputError(f"A rollout takes between 1 and {MAX_SEEDS:,} seeds.")
    for seed in (min(listed), max(listed)):
        check_count("A seed", seed, 0, MAX_SEED)
    return listed


def rollout(
    policy: HookedMesaPolicy | Controller,
    seeds: Iterable[int] | None = None,
    *,
    env: EnvSource = None,
    fwd_hooks: HookList = (),
    interventions: Iterable[SiteHook] = (),
    names_filter: Selector | None = None,
) -> Episodes:
    """Run one episode for each seed, as a batch, on the policy's device.

    Hooks, then interventions, act at every step, on the episodes that are still running.
    `names_filter` picks the activations to keep. `env` defaults to the shadow field.
    """
    environment = resolve_environment(env)
    listed = environment.slate() if seeds is None else _checked_seeds(seeds)
    hooks: list[tuple[Selector, Hook]] = [
        *fwd_hooks,
        *((intervention.site, intervention) for intervention in interventions),
    ]
    world, activations = Recorder(), Recorder()
    if isinstance(policy, Controller):
        if hooks or names_filter is not None:
            raise InputError(f"The {policy.info.name} controller has no network to hook.")
        field, cpu = policy.environment(environment), torch.device("cpu")
        readouts = run_episodes(lambda step: policy.act(step.obs), field, listed, cpu, world)
        return assemble(listed, readouts, world)

    environment.check_fits(policy)
    hooks = [(select(policy.hook_dict, selector), hook) for selector, hook in hooks]
    names = None if names_filter is None else select(policy.hook_dict, names_filter)

    def act(step: Step) -> Shaped[Tensor, "row ..."]:
        token = current_step.set(step)
        try:
            if names is None:
                return policy.run_with_hooks(step.obs, hooks).clone()
            action, cache = policy.run_with_cache(step.obs, names, fwd_hooks=hooks)
        finally:
            current_step.reset(token)
        # A hook may return a buffer that it writes again at the next step.
        activations.add(step.number, step.rows, {name: cache[name].clone() for name in names})
        return action.clone()

    was_training = policy.training
    try:
        policy.eval()
        readouts = run_episodes(act, environment, listed, policy.device, world)
    finally:
        policy.train(was_training)
    return assemble(listed, readouts, world, activations, policy.layer_names)
