"""Many arms, run as the rows of a few batches."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from hookedmesa.envs.record import Moment, Readouts, join_readouts
from hookedmesa.episodes import replays
from hookedmesa.episodes.arms import Arm, Runners
from hookedmesa.episodes.batches import Job
from hookedmesa.episodes.loop import Roster
from hookedmesa.episodes.trial import Trial, TrialOptions, checked_seeds
from hookedmesa.episodes.watchers import ActionLog, Watcher
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import (
    Agent,
    Intervened,
    Intervention,
    members,
    unwrapped,
)
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.step import Step

PILOT_SEEDS, LISTED_FAILURES = 8, 3


@dataclass(frozen=True)
class _From:
    """The `when` of an intervention that acts from each episode's first step on."""

    firsts: Int[Tensor, " episode"]
    intervention: Intervention

    def __call__(self, step: Step) -> Bool[Tensor, " row"]:
        holds, chosen = torch.zeros_like(step.running), self.intervention.chosen_rows(step)
        holds[chosen] = True
        return holds & (self.firsts.to(step.rows.device)[step.rows] <= step.number)


def _completed(given: Any, policy: Agent | None, trial: Trial, known: dict[int, Any]) -> Arm:
    """With its driver, environment, seeds and name. `known` keeps what was loaded, by identity."""
    arm = given if isinstance(given, Arm) else Arm(interventions=given)
    if arm.agent is None and policy is None:
        raise InputError("Give the sweep a policy, or give each arm an agent.")
    source = policy if arm.agent is None else arm.agent
    agent = known.get(id(source)) or known.setdefault(id(source), as_agent(source))
    env = trial.env
    if arm.env is not None:
        env = known.get(id(arm.env)) or known.setdefault(
            id(arm.env), Trial.of(agent, env=arm.env).env
        )
    (driver, inner), own = unwrapped(agent), list(arm.interventions)
    seeds = trial.seeds if arm.seeds is None else list(arm.seeds)
    if arm.seeds is not None:
        checked_seeds(each.seed if isinstance(each, Moment) else each for each in seeds)
        firsts = torch.tensor([len(e.actions) if isinstance(e, Moment) else 0 for e in seeds])
        own = [replace(each, when=_From(firsts, each)) for each in own] if firsts.any() else own
    sites = ", ".join(dict.fromkeys(each.site for each in own))
    name = arm.name or (f"{agent.info.name}, edited at {sites}," if own else agent.info.name)
    env = driver.environment(env) if isinstance(driver, Controller) else env
    return Arm(driver, env, seeds, [*inner, *own], name)


@contextmanager
def _evaluating(arms: Iterable[Arm]) -> Iterator[None]:
    """No network may use or change the statistics of a batch."""
    everyone = {m for arm in arms for m in members(Intervened(arm.agent, arm.interventions, ""))}
    networks = [each for each in everyone if isinstance(each, HookedMesaPolicy)]
    training = [module for each in networks for module in each.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def check_pairing(agent: Agent, trial: Trial) -> None:
    """Settle how the environment must be run, and whether it `repeats`, if no sweep has yet."""
    if not (trial.env.is_checked or trial.env.stepping.is_known):
        driver = unwrapped(agent)[0]
        if isinstance(driver, HookedMesaPolicy) and driver.has_hooks:
            driver = copy.deepcopy(driver)
            driver.reset_hooks(including_permanent=True)
        seeds = list(dict.fromkeys(trial.seeds))[:PILOT_SEEDS]
        pilot = replace(trial.on(seeds), jobs=1, dask=None, notes=[])
        _run([_completed([], driver, pilot, {})], pilot, is_pilot=True, tolerant=True)


def _run(
    arms: Sequence[Arm],
    trial: Trial,
    watchers: Sequence[Watcher] = (),
    hooks: HookList = (),
    *,
    exact: bool = False,
    tolerant: bool = False,
    is_pilot: bool = False,
    label: str = "Checking the environment",
) -> list[Readouts]:
    """For completed arms."""
    starts = [start for arm in arms for start in arm.seeds or ()]
    moments = {place: each for place, each in enumerate(starts) if isinstance(each, Moment)}
    counts = np.array([len(arm.seeds or ()) for arm in arms])
    numbers, places = np.repeat(np.arange(len(arms)), counts), np.arange(len(starts))
    seeds = np.array([each.seed if isinstance(each, Moment) else each for each in starts], np.int64)
    roster = Roster(places, numbers, places - (counts.cumsum() - counts)[numbers], seeds)
    found, failures = list[Readouts](), list[str]()
    for _, alike in groupby(enumerate(arms), key=lambda numbered: id(numbered[1].env)):
        group = dict(alike)
        first, own = group[min(group)], roster.only(np.flatnonzero(np.isin(numbers, [*group])))
        there = replace(trial, env=first.env, seeds=own.seeds.tolist())
        job = Job(Runners(there, exact), group, own, moments, watchers, hooks, tolerant)
        if not (first.env.is_checked or is_pilot) and (moments or job.is_tied_here):
            check_pairing(first.agent, there)
        if moments and not first.env.repeats:
            raise InputError(f"{first.env.name} does not repeat, so no arm can branch in it.")
        try:
            readouts, failed = job.run(label)
        except InputError as error:
            # The episode may have been broken by another, as when one closes what all use.
            rows_before = first.env.max_rows
            if error.__cause__ is not None and not is_pilot:
                check_pairing(first.agent, there)
            if first.env.max_rows == rows_before:
                raise
            readouts, failed = job.run(label)
        parts = {name: np.split(c, counts[[*group]].cumsum()[:-1]) for name, c in readouts.items()}
        found += [dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True)]
        failures += failed
    if len(failures) > LISTED_FAILURES + 1:
        failures[LISTED_FAILURES:] = [f"{len(failures) - LISTED_FAILURES:,} more episodes failed."]
    trial.notes.extend(failures)
    return found


def sweep(
    policy: PolicySource | None,
    arms: Sequence[Arm | Sequence[Intervention]],
    trial: Trial,
    *,
    watchers: Sequence[Watcher] = (),
    fwd_hooks: HookList = (),
    exact: bool = False,
    tolerant: bool = False,
    label: str = "Running episodes",
) -> list[Readouts]:
    """Run each arm on its seeds, and give each arm's readouts.

    An arm equals a `rollout` with those interventions. Work that a wholly replaced site makes
    needless is left out. Neighbouring arms that hold the same `Intervention` object share one call
    of its `when`, which can tell them apart by `step.arms`.

    Args:
        policy: The agent of every arm that names none.
        arms: Each is an `Arm`, or a list of interventions. An empty list is the baseline.
        trial: The environment and the seeds of every arm that names none.
        watchers: They see every step.
        fwd_hooks: Hooks for every arm.
        exact: Whether to run the policy's own modules, which round a row differently in each batch.
        tolerant: Whether an episode whose simulator or action breaks gets readouts of NaN, and a
            line in `trial.notes`. By default it is an error that names the seed and the arm.
        label: For the progress bar.

    Example:
        >>> from hookedmesa import Intervention
        >>> policy = HookedMesaPolicy.from_pretrained("small-signature-terminal")
        >>> baseline, silenced = sweep(policy, [[], [Intervention("net.3")]], Trial.of(seeds=8))
        >>> bool(silenced["return"].mean() < baseline["return"].mean())
        True
    """
    if not arms:
        raise InputError("A sweep needs at least one arm.")
    known, hooks = dict[int, Any](), list(fwd_hooks)
    completed = [_completed(arm, policy, trial, known) for arm in arms]

    def run(some: Sequence[Arm], watching: Sequence[Watcher] = watchers) -> list[Readouts]:
        return _run(some, trial, watching, hooks, exact=exact, tolerant=tolerant, label=label)

    with _evaluating(completed):
        if not replays.unrun_donors(completed):
            return run(completed)
        assert not watchers, "A watcher cannot follow a sweep that runs in blocks of seeds."
        blocks = list(replays.in_blocks(completed, Runners(trial, exact), run))
    return [join_readouts(parts) for parts in zip(*blocks, strict=True)]


def baseline(agent: Agent, trial: Trial, name: str = "") -> Readouts:
    """The readouts without any further intervention. `name` is for an episode that fails."""
    return sweep(agent, [Arm(name=name)], trial, label=f"Running {agent.info.name}")[0]


def check_environment(agent: PolicySource, **options: Unpack[TrialOptions]) -> None:
    """Raise an `InputError` unless the environment pairs its arms. It is for your own tests.

    Every analysis makes the same check, and runs the environment in whatever way is sound.

    Args:
        agent: One that gets far in it, since only what its episodes reach is checked.
        **options: The environment and the seeds, as for `Trial.of`.
    """
    trial = Trial.of(as_agent(agent), **options)
    trial = replace(trial, env=copy.copy(trial.env))
    trial.env.is_checked, trial.env.repeats, most_rows = False, True, trial.env.max_rows
    [episodes] = sweep(agent, [[]], trial, watchers=[log := ActionLog()])
    places, actions = log.by_episode()
    row = int(episodes["steps"].argmax())
    whole = branched = episodes["return"][row]
    if trial.env.copies_rows and trial.env.repeats:
        # The first strays halfway, so the second must go on in a copy.
        own = actions[places == row]
        half = own[: len(own) // 2]
        scripts = torch.cat([half, actions[:1]]), own[: len(half) + 1]
        arm = Arm(seeds=[Moment(trial.seeds[row], script) for script in scripts])
        branched = sweep(agent, [arm], trial)[0]["return"][1]
    if not trial.env.repeats or trial.env.max_rows < most_rows:
        raise InputError(" ".join(trial.env.notes))
    if not np.isclose(branched, whole, 1e-4):
        raise InputError(f"A row that {trial.env.name} copies does not go on as the original.")
