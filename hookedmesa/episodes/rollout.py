"""Whole episodes with hooks."""

import math
from collections.abc import Iterable, Sequence
from typing import Unpack

from hookedmesa.envs.protocol import observation_shapes
from hookedmesa.envs.record import Episodes, Moment
from hookedmesa.episodes import record as recording
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import Agent, Intervention, network_of, unwrapped
from hookedmesa.policy.hooks import HookList, Selector, select


def record(
    agent: Agent,
    trial: Trial,
    sites: Sequence[str] = (),
    arm: Arm | None = None,
    hooks: HookList = (),
) -> Episodes:
    """One arm of a sweep, with all its steps kept."""
    network, recorder = network_of(agent), recording.Recorder(trial, sites)
    values = sum(map(math.prod, observation_shapes(trial.env))) + 256
    values += sum(network.site(site).size for site in sites) if network else 0
    may_overflow = 8 * values * len(trial.seeds) * trial.env.max_steps > recording.MAX_RECORD_BYTES
    # One episode shows early what would not fit. But it would set off hooks and users' own
    # functions once more than they expect.
    is_quiet = not (hooks or arm or unwrapped(agent)[1] or (network and network.has_hooks))
    if may_overflow and is_quiet:
        sweep(agent, [[]], trial.on(trial.seeds[:1]), watchers=[recorder.blank()])
    [readouts] = sweep(agent, [arm or Arm()], trial, watchers=[recorder], fwd_hooks=hooks)
    return recorder.episodes(readouts, network.layer_names if network else {})


def rollout(  # type: ignore[misc]
    policy: PolicySource,
    seeds: int | Iterable[int | Moment] | None = None,
    *,
    fwd_hooks: HookList = (),
    interventions: Iterable[Intervention] = (),
    names_filter: Selector | None = None,
    **options: Unpack[TrialOptions],
) -> Episodes:
    """Run one episode for each seed, as a batch, and keep every step.

    Args:
        policy: Whatever `evaluate` takes.
        seeds: By default 10000 to 10063. A `Moment` in place of one makes a branch, as in an `Arm`.
        fwd_hooks: They act at every step, on the episodes that are still running.
        interventions: They act after the hooks.
        names_filter: The sites to keep.
        **options: The environment, as for `Trial.of`. The device is the policy's.

    Example:
        >>> rollout("small-signature-terminal", range(4), names_filter="net.1").alive.shape[0]
        4
    """
    agent, own, starts = as_agent(policy), list(interventions), None
    network = network_of(agent)
    if isinstance(seeds, list | tuple) and any(isinstance(each, Moment) for each in seeds):
        starts, seeds = seeds, [each.seed if isinstance(each, Moment) else each for each in seeds]
    options["seeds"] = seeds
    device = options.setdefault("device", str(network.device) if network else "cpu")
    trial = Trial.of(agent, **options)
    if network is not None and trial.device.type != network.device.type:
        raise InputError(f"The policy is on {network.device}. Move it first, with .to({device!r}).")
    sites: list[str] = []
    if names_filter is not None:
        if network is None:
            raise InputError(f"{agent.info.name} is a controller, with no sites to keep.")
        sites = select(trial.fitted(network).hook_dict, names_filter)
    arm = Arm(seeds=starts, interventions=own) if starts or own else None
    return record(agent, trial, sites, arm, list(fwd_hooks))
