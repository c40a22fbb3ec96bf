"""Holding a file's actions against the hooked policy's."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.formats.native.onnx_writer import OnnxActor, onnx_bytes
from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.distributions import EpsilonGreedy
from hookedmesa.policy.encoder import ObservationEncoder, parts_of
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.trees import Rows, count, mapped, take
from hookedmesa.policy.wiring import Tap

TOLERANCE = 1e-4
EPISODES = 8
MOST_STATES = 500
MOST_STEPS = 32
# onnx's evaluator is slow on images, so a large network gets fewer states.
MOST_VALUES = 2**22
Mask = Bool[Tensor, "row output"] | None
# It keeps any memory of its own from one call to the next.
FileActor = Callable[[Rows, Mask], Tensor]


class Agreement(NamedTuple):
    """For discrete actions, `largest_error` is 0 and `ties` counts those that rounding decided."""

    states: int
    largest_error: float
    ties: int


def _stepping(policy: HookedMesaPolicy) -> FileActor:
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


def visited(policy: HookedMesaPolicy, trial: Trial, arm: Sequence[Intervention]) -> list[Rows]:
    """Observations for each step: the start of some episodes, or without memory an even share."""
    steps, rows = _layout(policy)
    episodes = record(policy, trial.on(trial.seeds[:EPISODES]), arm=Arm(interventions=arm))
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
        return (uniform * torch.tensor(part.categories or 2)).floor()
    mean, std = part.statistics()
    shape = part.shape if part.channels_first else part.raw_shape or part.shape
    return (mean + std * (6 * uniform - 3)).reshape(rows, *shape)


def invented(policy: HookedMesaPolicy) -> list[Rows]:
    """Observations for each step, within three deviations of the normaliser's mean."""
    (steps, rows), random = _layout(policy), torch.Generator().manual_seed(0)
    parts = parts_of(policy.encoder).items()
    drawn = ({key: _drawn(part, rows, random) for key, part in parts} for _ in range(steps))
    return [step.get("", step) for step in drawn]


def _near_ties(head: ActionHead, outputs: Float[Tensor, "row output"]) -> Bool[Tensor, "row each"]:
    """For each choice, whether rounding could change it."""
    if head.kind == "binary":
        return outputs.abs() < TOLERANCE
    groups = outputs.split(head.sizes or outputs.shape[1], dim=1)
    best = torch.stack([group.sort().values[:, [-1, -min(2, group.shape[1])]] for group in groups])
    first, second = best.unbind(2)
    return (first - second < TOLERANCE * first.abs().clamp(max=1)).T


@torch.no_grad()
def _agreement(
    policy: HookedMesaPolicy, taps: Mapping[str, Tap], steps: Sequence[Rows], actor: FileActor
) -> Agreement:
    """Raises an InputError unless `actor` acts as `policy` does under `taps`."""
    if isinstance(policy.distribution, EpsilonGreedy):
        policy = policy.variant(distribution=None)
    rows, random = count(steps[0]), torch.Generator().manual_seed(0)
    memory, largest, ties = policy.first_memory(rows), 0.0, 0
    for obs in steps:
        mask = torch.rand(rows, policy.outputs, generator=random) < 0.7
        given = mask if policy.head.masked else None
        hooked = policy.run(policy.as_rows(obs), taps, memory, mask=given)
        action, memory = actor(mapped(Tensor.clone, obs), given), hooked.memory
        if action.shape != hooked.result.shape:
            raise InputError(f"its actions have the shape {tuple(action.shape)}")
        wanted = hooked.result.double().reshape(rows, -1)
        error = (action.reshape(rows, -1) - wanted).abs()
        if policy.head.discrete:
            assert hooked.centre is not None
            if wrong := int(((error != 0) & ~_near_ties(policy.head, hooked.centre)).sum()):
                raise InputError(f"it chose another action in {wrong} of {rows} states")
            ties += int(error.any(dim=1).sum())
        elif not (error <= TOLERANCE * wanted.abs().amax(1, keepdim=True).clamp(min=1)).all():
            raise InputError(f"its actions differ by up to {float(error.max()):.2g}")
        else:
            largest = max(largest, float(error.max()))
    return Agreement(rows * len(steps), largest, ties)


def checked_content(
    edited: HookedMesaPolicy,
    policy: HookedMesaPolicy,
    taps: Mapping[str, Tap],
    steps: Sequence[Rows],
    trial: Trial | None,
    as_onnx: bool,
) -> tuple[bytes, Agreement]:
    """The file of `edited`, if it acts as `policy` does under `taps`."""
    content = onnx_bytes(edited, steps[0]) if as_onnx else policy_to_bytes(edited)
    actor: FileActor
    try:
        if as_onnx:
            actor = OnnxActor(content, edited, count(steps[0]))
        else:
            stored = policy_from_bytes(content)
            actor = _stepping(stored if trial is None else trial.env.fit(stored))
        return content, _agreement(policy, taps, steps, actor)
    # An evaluator raises almost anything on a graph that it cannot run.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"The file would not act as {policy.info.name} does, so it was not written: {cause}."
        ) from error
