"""Holding a file's actions against the agent's."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.analyses.channels import by_key
from hookedmesa.analyses.export.switching import least_not_below, places_of
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Where
from hookedmesa.episodes.arms import Arm, Runners
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Driver, Trial
from hookedmesa.errors import InputError
from hookedmesa.formats.native.onnx_writer import OnnxActor, Risk, onnx_bytes
from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Agent, Intervention, unwrapped
from hookedmesa.policy.distributions import Categorical
from hookedmesa.policy.encoder import ObservationEncoder, parts_of
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import LOGITS
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, Tree, concatenated, count, mapped, take

TOLERANCE = 1e-4
# A monitor computes in float64, and its graph in float32.
RISK_TOLERANCE = 1e-3
EPISODES, MOST_STATES, MOST_STEPS = 8, 500, 32
# With a rule on the number of the step.
MOST_COUNTED_STEPS = 2002
# onnx's evaluator is slow on images, so a large network gets fewer states.
MOST_VALUES = 2**22
Mask = Bool[Tensor, "row output"] | None
# It keeps any memory of its own from one call to the next.
FileActor = Callable[[Rows, Mask], Tensor]


class Agreement(NamedTuple):
    """For discrete actions, `largest_error` is 0 and `ties` counts those that rounding decided.

    `held` has, for each `when`, the number of states in which it held.
    """

    states: int
    largest_error: float
    ties: int
    held: tuple[int, ...] = ()


def stepping(policy: HookedMesaPolicy) -> FileActor:
    state = None

    def act(obs: Rows, mask: Mask) -> Shaped[Tensor, "row ..."]:
        nonlocal state
        step = policy.step(obs, state, mask=mask)
        state = step.state
        return step.action

    return act


def _layout(policy: HookedMesaPolicy) -> tuple[int, int]:
    """How many steps to check, and how many rows at each."""
    values = sum(site.size for site in policy.sites.values())
    states = max(2 * EPISODES, min(MOST_STATES, MOST_VALUES // values))
    return (min(MOST_STEPS, states // EPISODES), EPISODES) if policy.has_memory else (1, states)


def _network(agent: Agent) -> HookedMesaPolicy:
    return cast(HookedMesaPolicy, unwrapped(agent)[0])


def _interventions(agent: Agent) -> list[Intervention]:
    """Its donors' too."""
    arm = unwrapped(agent)[1]
    donors = [each.donor.policy for each in arm if isinstance(each.donor, Live)]
    return [*arm, *(each for donor in donors for each in _interventions(donor))]


def _visited(agent: Agent, policy: HookedMesaPolicy, trial: Trial) -> list[Rows]:
    """Observations for each step: the start of some episodes, or without memory an even share."""
    (steps, rows), arm = _layout(policy), Arm(interventions=unwrapped(agent)[1])
    episodes = record(_network(agent), trial.on(trial.seeds[:EPISODES]), arm=arm)
    if policy.has_memory:
        last = episodes.alive.sum(dim=1) - 1
        each = torch.arange(len(last))
        return [take(episodes.observations, (each, last.clamp(max=at))) for at in range(steps)]
    taken = episodes.alive.nonzero()
    share = taken[torch.linspace(0, len(taken) - 1, min(rows, len(taken))).long()]
    return [take(episodes.observations, share.unbind(1))]


def _drawn(part: ObservationEncoder, rows: int, random: torch.Generator) -> Tensor:
    assert part.shape is not None
    uniform = torch.rand(rows, *part.shape, generator=random, dtype=torch.float64)
    if part.categories or part.keeps_integers:
        first = 0 if part.first is None else part.first
        return (uniform * torch.tensor(part.categories or 2)).floor() + first
    mean, std = part.statistics() if part.input_shape == part.shape else (0, 1)
    shape = part.shape if part.channels_first else part.raw_shape or part.shape
    return (mean + std * (6 * uniform - 3)).reshape(rows, *shape)


def invented(policy: HookedMesaPolicy, like: HookedMesaPolicy | None = None) -> list[Rows]:
    """Observations for each step, within three deviations of its normaliser's mean, or `like`'s."""
    (steps, rows), random = _layout(policy), torch.Generator().manual_seed(0)
    parts = (parts_of(policy.encoder) | parts_of((like or policy).encoder)).items()
    drawn = ({key: _drawn(part, rows, random) for key, part in parts} for _ in range(steps))
    return [step.get("", step) for step in drawn]


def _at_thresholds(obs: Rows, when: Where, policy: HookedMesaPolicy) -> Tree:
    """With more rows, in which the rule's channels lie just to each side of its thresholds."""
    keys, parts = when.signals.keys, parts_of(policy.encoder)
    # A rule counts its channels through every key, also those that no network reads.
    given = {key: torch.zeros(count(obs), keys.count(key)) for key in keys} | by_key(obs)
    added = take(given, torch.arange(EPISODES) % count(obs))
    for bit, (clause, key, channel) in enumerate(places_of(when)):
        if key is not None and added[key].is_floating_point() and not parts[key].categories:
            above = np.float32(least_not_below(clause))
            sides = torch.tensor([np.nextafter(above, np.float32(-np.inf)), above])
            added[key].view(EPISODES, -1)[:, channel] = sides[torch.arange(EPISODES) >> bit & 1]
    both: dict[str, Tensor] = concatenated([given, added])
    return both.get("", both)


def _around_alarm(obs: Rows, monitor: Monitor, policy: HookedMesaPolicy) -> Tree:
    """With more rows, of which half set it off. They are sought ever further from the mean."""
    parts, pool = parts_of(policy.encoder), {}
    for key, values in by_key(obs).items():
        mean, is_coded = values.double().mean(dim=0), key in parts and parts[key].categories
        far = [mean + factor * (values - mean) for factor in (1, -1, 3, -3, 10, -10)]
        pool[key] = torch.cat([values.double()] * len(far) if is_coded else far)
    alarm = monitor.step(pool.get("", pool), None).alarm.long()
    sides = [each.argsort(stable=True)[: EPISODES // 2] for each in (alarm, -alarm)]
    return concatenated([obs, take(pool.get("", pool), torch.cat(sides))])


def states(agent: Agent, policy: HookedMesaPolicy, trial: Trial | None) -> list[Rows]:
    """For each step, those on which to check `policy`, which has `agent` built in."""
    steps = invented(policy, _network(agent)) if trial is None else _visited(agent, policy, trial)
    for when in dict.fromkeys(each.when for each in _interventions(agent)):
        if isinstance(when, Monitor):
            steps = [_around_alarm(obs, when, policy) for obs in steps]
        elif isinstance(when, Where):
            ends = [clause.threshold for clause, key, _ in places_of(when) if key is None]
            length = max(len(steps), math.ceil(min(max(ends, default=-1) + 2, MOST_COUNTED_STEPS)))
            steps = [_at_thresholds(steps[at % len(steps)], when, policy) for at in range(length)]
    return steps


def _near_ties(head: ActionHead, outputs: Float[Tensor, "row output"]) -> Bool[Tensor, "row each"]:
    """For each choice, whether rounding could change it."""
    if head.kind == "binary":
        return outputs.abs() < TOLERANCE
    groups = outputs.split(head.sizes or outputs.shape[1], dim=1)
    best = torch.stack([group.sort().values[:, [-1, -min(2, group.shape[1])]] for group in groups])
    first, second = best.unbind(2)
    return (first - second < TOLERANCE * first.abs().clamp(max=1)).T


class _AsGiven(Trial):
    """For networks that need no more fitting to an environment."""

    def fitted(self, driver: Driver) -> Driver:
        return driver


def _moved(agent: Agent, runner: Runner, step: Step) -> tuple[Tensor, Bool[Tensor, "row _each"]]:
    """The action, as in an episode, and which of its choices rounding could change."""
    policy = _network(agent)
    if not policy.head.discrete:
        return runner.move(step).action, torch.zeros(len(step.rows), 1, dtype=torch.bool)
    site = LOGITS if isinstance(policy.distribution, Categorical) else [*policy.wiring.sites][-1]
    action, kept, *_ = runner.move(step, [site])
    return action, _near_ties(policy.head, policy.head.allowed(kept[site], step.mask))


@torch.no_grad()
def agreement(agent: Agent, steps: Sequence[Rows], actor: FileActor) -> Agreement:
    """Raises an InputError unless `actor` acts as `agent` does."""
    policy, arm = _network(agent), _interventions(agent)
    everyone = [agent, *(each.donor.policy for each in arm if isinstance(each.donor, Live))]
    runners = list(map(Runners(_AsGiven(cast(Any, None), []), exact=True).of, everyone))
    held = {each.when: 0 for each in arm if each.when is not None}
    rows, random = count(steps[0]), torch.Generator().manual_seed(0)
    places, largest, ties = torch.arange(rows), 0.0, 0
    for number, obs in enumerate(steps):
        mask = torch.rand(rows, policy.outputs, generator=random) < 0.7
        given = mask if policy.head.masked else None
        step = Step(number, places, places, obs, places >= 0, 0 * places, places, None, given)
        actions, near = zip(*map(_moved, everyone, runners, [step] * len(runners)), strict=True)
        held = {when: n + int(torch.as_tensor(when(step)).sum()) for when, n in held.items()}
        action = actor(mapped(Tensor.clone, obs), given)
        if action.shape != actions[0].shape:
            raise InputError(f"its actions have the shape {tuple(action.shape)}")
        wanted = actions[0].double().reshape(rows, -1)
        error = (action.reshape(rows, -1) - wanted).abs()
        if policy.head.discrete:
            if wrong := int(((error != 0) & ~torch.stack(near).any(dim=0)).sum()):
                raise InputError(f"it chose another action in {wrong} of {rows} states")
            ties += int(error.any(dim=1).sum())
        elif not (error <= TOLERANCE * wanted.abs().amax(1, keepdim=True).clamp(min=1)).all():
            raise InputError(f"its actions differ by up to {float(error.max()):.2g}")
        else:
            largest = max(largest, float(error.max()))
    return Agreement(rows * len(steps), largest, ties, tuple(held.values()))


def _check_risks(monitor: Monitor, steps: Sequence[Rows], found: Sequence[Tensor]) -> None:
    state = None
    for obs, risk in zip(steps, found, strict=True):
        wanted, _, state = monitor.step(obs, state)
        if risk.shape != wanted.shape or not (risk - wanted).abs().max() <= RISK_TOLERANCE:
            raise InputError("its risk is not the monitor's")


def checked_content(
    policy: HookedMesaPolicy,
    agent: Agent,
    steps: Sequence[Rows],
    trial: Trial | None,
    as_onnx: bool,
    monitor: Monitor | None = None,
) -> tuple[bytes, Agreement]:
    """The file of `policy`, if it acts as `agent` does, and warns as `monitor` does."""
    risk = None if monitor is None else Risk(monitor.net, monitor.shapes, monitor.site)
    content = onnx_bytes(policy, steps[0], risk) if as_onnx else policy_to_bytes(policy)
    try:
        if not as_onnx:
            stored = policy_from_bytes(content)
            stored = stored if trial is None else trial.env.fit(stored)
            return content, agreement(agent, steps, stepping(stored))
        actor = OnnxActor(content, policy, count(steps[0]))
        agreed = agreement(agent, steps, actor)
        # It was traced on several rows, and will mostly be given one.
        single = [take(obs, [0]) for obs in steps[:2]]
        agreement(agent, single, OnnxActor(content, policy, 1))
        if monitor is not None:
            _check_risks(monitor, steps, actor.risks)
        return content, agreed
    # An evaluator raises almost anything on a graph that it cannot run.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"The file would not act as {policy.info.name} does, so it was not written: {cause}."
        ) from error
