"""Whole episodes with hooks."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from hookedmesa.envs.protocol import Batch, Controller
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.episodes.batches import run_episodes
from hookedmesa.episodes.loop import Move
from hookedmesa.episodes.record import Recorder, always_fits, too_much
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, checked_seeds
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList, Selector, select
from hookedmesa.policy.step import Step


class _FitsError(Exception):
    """Even the longest episodes would fit, so the pilot need not go on."""


class _Pilot(Recorder):
    """Follows one episode and keeps nothing, to refuse early what would not fit."""

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        if not self._tables:
            super().after(step, reward, batch)
        if self.steps_allowed == self.trial.env.max_steps:
            raise _FitsError
        if step.number >= self.steps_allowed:
            raise too_much(len(self.trial.seeds), self.steps_allowed)


def _refuse_if_too_long(
    policy: HookedMesaPolicy, trial: Trial, arm: Sequence[Intervention], sites: Sequence[str]
) -> None:
    kept = [*policy.input_sites("input.obs"), *sites]
    most_bytes = 8 * (sum(policy.site(site).size for site in kept) + 256)
    # A pilot would set off hooks and users' own functions once more than they expect.
    quiet = not policy.has_hooks and not arm
    if quiet and not always_fits(most_bytes, trial):
        with suppress(_FitsError):
            sweep(policy, [[]], trial.on(trial.seeds[:1]), watchers=[_Pilot(trial, sites)])


def record(
    agent: HookedMesaPolicy | Controller,
    trial: Trial,
    sites: Sequence[str] = (),
    arm: Sequence[Intervention] = (),
    hooks: HookList = (),
    exact: bool = True,
) -> Episodes:
    """One arm of a sweep, with all its steps kept."""
    if isinstance(agent, Controller):
        if hooks or arm or sites or trial.sample:
            raise InputError(f"The {agent.info.name} controller has no network to hook or sample.")
        trial = replace(trial, env=agent.environment(trial.env))
        recorder = Recorder(trial)
        [readouts] = run_episodes(lambda step: Move(agent.act(step.obs)), trial, 1, [recorder])
        return recorder.episodes(readouts, {})
    if not hooks:
        _refuse_if_too_long(agent, trial, arm, sites)
    recorder = Recorder(trial, sites)
    [readouts] = sweep(agent, [arm], trial, watchers=[recorder], fwd_hooks=hooks, exact=exact)
    return recorder.episodes(readouts, agent.layer_names)


def rollout(
    policy: PolicySource,
    seeds: Iterable[int] | None = None,
    *,
    env: EnvSource = None,
    fwd_hooks: HookList = (),
    interventions: Iterable[Intervention] = (),
    names_filter: Selector | None = None,
    sample: bool = False,
    jobs: int | None = None,
) -> Episodes:
    """Run one episode for each seed, as a batch, on the policy's device.

    Args:
        policy: A `HookedMesaPolicy`, an `Intervened` one, or anything that loads as one.
        seeds: By default 10000 to 10063.
        env: A Gymnasium id, a function that makes an environment, or an `Environment`.
        fwd_hooks: They act at every step, on the episodes that are still running.
        interventions: They act after the hooks.
        names_filter: The sites to keep.
        sample: Whether to draw actions, from each seed's own random stream.
        jobs: How many processes step the simulators. The policy and its hooks stay in this one.

    Example:
        >>> rollout("small-signature-terminal", range(4), names_filter="net.1").alive.shape[0]
        4
    """
    arm = list(interventions)
    if isinstance(policy, Intervened):
        policy, arm = policy.policy, [*policy.interventions, *arm]
    agent = load_agent(policy)
    listed = None if seeds is None else checked_seeds(seeds)
    if isinstance(agent, Controller):
        trial, sites = Trial.of(env=env, seeds=listed, sample=sample), ["net"] * bool(names_filter)
    else:
        device = str(agent.device)
        trial = Trial.of(agent, env=env, seeds=listed, sample=sample, device=device, jobs=jobs)
        agent = trial.fitted(agent)
        sites = [] if names_filter is None else select(agent.hook_dict, names_filter)
    return record(agent, trial, sites, arm, list(fwd_hooks))
