"""Holding a policy against an environment's spaces, before the first step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, option
from hookedmesa.policy.discovery import Shapes
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder, parts_of
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import DIVIDES_BYTES

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ATARI_SCREEN = (210, 160, 3)
_CONTACT_FORCES = 78
# Those of one frame of Ant and of Humanoid, without and with a time feature.
_WIDTHS_WITH_FORCES = (111, 112, 376, 377)
# A key of `PolicyInfo.training`.
SAW_CONTACT_FORCES = "saw_contact_forces"


def array_spaces(space: Space[Any]) -> dict[str, Space[Any]]:
    """By key, as `parts_of` keys an encoder. Keys of other kinds, such as text, are left out."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    return {key: part for key, part in parts.items() if isinstance(part, ARRAY_SPACES)}


def category_counts(space: Space[Any]) -> list[int] | None:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.flatten().tolist() if isinstance(space, spaces.MultiDiscrete) else None


def _first_values(space: Space[Any]) -> Shaped[np.ndarray, "..."]:
    return np.asarray(getattr(space, "start", 0))


def check_shapes(policy: HookedMesaPolicy, shapes: Shapes) -> None:
    """Raise an InputError, worded to follow "does not fit", unless it takes these observations."""
    policy.settle(shapes)
    for key, part in parts_of(policy.encoder).items():
        if key not in shapes:
            takes = f"the key {key!r}" if key else "one array"
            has = ", ".join(shapes) if "" not in shapes else "one array"
            raise InputError(f"it takes {takes}, and an observation has {has}.")
        if not part.takes(shapes[key]):
            takes, has = (" × ".join(map(str, s or (1,))) for s in (part.shape, shapes[key]))
            raise InputError(f"it takes {takes} values, and {key or 'an observation'} has {has}.")


def _fitted_encoder(part: ObservationEncoder, space: Space[Any]) -> ObservationEncoder:
    if part.categories is None:
        return part
    if part.categories != category_counts(space):
        raise InputError(f"it one-hot encodes {part.categories} values, not {space}.")
    return part.starting_at(_first_values(space)) if _first_values(space).any() else part


def dividing_bytes(policy: HookedMesaPolicy, dtype: object) -> HookedMesaPolicy:
    """The same policy, with any division by 255 that its framework makes of observations of this
    type made a part of its normaliser."""
    if not policy.info.training.get(DIVIDES_BYTES) or dtype != np.uint8:
        return policy
    part = parts_of(policy.encoder)[""]
    mean, std = (255 * each for each in part.statistics())
    encoder = ObservationEncoder(part.shape, mean, std, part.clip)
    divided = policy.variant(encoder=encoder.to(policy.device))
    divided.info = replace(policy.info, training={**policy.info.training, DIVIDES_BYTES: False})
    return divided


def _has_a_bound(space: Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and bool(np.isfinite([space.low, space.high]).any())


def _check_outputs(policy: HookedMesaPolicy, space: Space[Any]) -> None:
    head, outputs, size = policy.head, policy.outputs, math.prod(space.shape or ())
    if (counts := category_counts(space)) is not None:
        fits = head.kind == "argmax" and (head.sizes or [outputs]) == counts
    elif isinstance(space, spaces.MultiBinary):
        # MaskablePPO gives each bit two logits.
        fits = (head.kind, outputs) == ("binary", size) or head.sizes == [2] * size
    else:
        fits = not head.discrete and outputs == size
    if fits:
        return
    advice = ""
    if counts is not None and sum(counts) == outputs:
        name = "argmax" if len(counts) == 1 else f"argmax:{','.join(map(str, counts))}"
        advice = f" If its outputs score these choices, pass {option('head', name)}."
    elif isinstance(space, spaces.MultiBinary) and outputs == size:
        advice = f" If each output decides one bit, pass {option('head', 'binary')}."
    elif isinstance(space, spaces.Box) and outputs == 2 * size and not head.discrete:
        advice = (
            " If its last layer gives means and then deviations, load the weights into a class "
            f"that returns only the means, with {option('module', 'MODULE:CALLABLE')}."
        )
    raise InputError(
        f"it has {outputs} outputs and the head '{head}', and the actions are {space}.{advice}"
    )


def _fitted_head(policy: HookedMesaPolicy, space: Space[Any]) -> ActionHead:
    _check_outputs(policy, space)
    head = policy.head
    if policy.info.head_unstated and head.kind == "identity" and _has_a_bound(space):
        head = ActionHead("clip").to(head.low)
    if _first_values(space).any():
        head = ActionHead(**head.settings()).to(head.low)
        first = torch.tensor(_first_values(space), dtype=torch.int64, device=head.low.device)
        head.first = first.flatten() if head.sizes else first.reshape(())
    if not isinstance(space, spaces.Box) or head.has_bounds:
        return head
    if head.kind == "clip" or head.env_bounds:
        return head.with_bounds(space.low, space.high)
    if head.kind == "tanh" and ((space.low != -1) | (space.high != 1)).any():
        raise InputError(
            f"its actions run from -1 to 1, the environment's are {space}, and its file does not "
            f"say whether they were rescaled. Pass {option('action_bounds', 'env')} if they were, "
            f"as Stable-Baselines3 does, or {option('action_bounds', '-1,1')} if not."
        )
    return head


def _same_bounds(trained: spaces.Box, given: spaces.Box) -> bool:
    pairs = ((trained.low, given.low), (trained.high, given.high))
    return all(a.size == b.size and np.allclose(a.flatten(), b.flatten(), 1e-4) for a, b in pairs)


def _ranges(box: spaces.Box) -> Float[np.ndarray, "2 value"]:
    """In any order, as stacks and images have several; and with float32's limit for no bound."""
    return np.sort(np.clip(np.array([box.low, box.high], float).reshape(2, -1), -1e38, 1e38))


def _check_recorded_actions(trained: Space[Any] | None, given: Space[Any]) -> None:
    if isinstance(trained, spaces.Box) and isinstance(given, spaces.Box):
        same = _same_bounds(trained, given)
    else:
        same = trained is None or not (_first_values(trained) - _first_values(given)).any()
    if not same:
        raise InputError(
            f"it was trained on the actions {trained}, and these are {given}. If it was trained "
            "behind a wrapper such as RescaleAction, give the environment that wrapper too."
        )


def _recorded_boxes(
    policy: HookedMesaPolicy, given: Space[Any]
) -> Iterator[tuple[str, spaces.Box, spaces.Box]]:
    """Each key, with the observations that the policy's file records and those that are given."""
    trained, theirs = policy.info.observation_space, array_spaces(given)
    for key, own in ({} if trained is None else array_spaces(trained)).items():
        if isinstance(own, spaces.Box) and isinstance(other := theirs.get(key), spaces.Box):
            yield key, own, other


def _check_recorded_observations(policy: HookedMesaPolicy, space: Space[Any]) -> None:
    for key, own, given in _recorded_boxes(policy, space):
        if own.low.size == given.low.size and np.allclose(_ranges(own), _ranges(given), 1e-4):
            continue
        cause = f"NormalizeObservation, pass its statistics as {option('normalizer', 'FILE')}"
        if _has_a_bound(own):
            cause = "a wrapper such as RescaleObservation, give the environment that wrapper"
        raise InputError(
            f"it was trained on {key or 'observations'} in {own}, and these are in {given}. If it "
            f"was trained behind {cause}. Pass {option('normalizer', 'none')} if it takes these "
            "observations as they are."
        )


def fitted_to_spaces(
    policy: HookedMesaPolicy,
    observations: Space[Any],
    actions: Space[Any],
    any_bounds: bool = False,
) -> HookedMesaPolicy:
    """Errors are worded to follow "does not fit". `any_bounds` is about the observations'."""
    given = array_spaces(observations)
    check_shapes(policy, {key: tuple(space.shape or ()) for key, space in given.items()})
    if not any_bounds:
        _check_recorded_observations(policy, observations)
    policy = dividing_bytes(policy, observations.dtype)
    head = _fitted_head(policy, actions)
    _check_recorded_actions(policy.info.action_space, actions)
    before = parts_of(policy.encoder)
    parts = {key: _fitted_encoder(part, given[key]) for key, part in before.items()}
    if parts == before and head is policy.head:
        return policy
    encoder = (parts[""] if "" in parts else DictEncoder(parts)).to(policy.device)
    return policy.variant(encoder=encoder, head=head)


def unused_range(policy: HookedMesaPolicy, actions: Space[Any]) -> list[str]:
    """A note if the policy's own bounds are not the environment's, or if it has none."""
    head = policy.head
    if policy.info.head_unstated and _has_a_bound(actions):
        return [
            f"The file of {policy.info.name} has no head, so its actions were clipped to the "
            f"environment's bounds. Pass {option('head', 'identity')} to send them as they are, "
            f"or {option('head', 'tanh')} if they were squashed."
        ]
    if head.kind not in ("tanh", "clip") or not isinstance(actions, spaces.Box):
        return []
    low, high = (end.cpu().float().expand(policy.outputs).numpy() for end in (head.low, head.high))
    if not actions.is_bounded() or _same_bounds(spaces.Box(low, high), actions):
        return []
    return [f"The head of {policy.info.name} is {head}, and the environment's range is {actions}."]


def as_target(
    values: Shaped[Tensor, "episode step ..."], counts: list[int] | None, first: Any = 0
) -> Float[Tensor, "episode step ..."]:
    """For a probe. A choice's number means nothing to a linear map, so it is coded one-hot."""
    if counts is None:
        return values.double()
    columns = (values.reshape(*values.shape[:2], -1) - torch.as_tensor(first).flatten()).unbind(-1)
    codes = [
        # Of two choices, one column says it all.
        column[..., None] == torch.arange(int(count == 2), count)
        for column, count in zip(columns, counts, strict=True)
    ]
    return torch.cat(codes, dim=-1).double()


def missing_wrapper(policy: HookedMesaPolicy, space: Space[Any], simulator: str) -> str:
    """A sentence, or nothing if the shapes agree or suggest no wrapper."""
    encoder = parts_of(policy.encoder).get("")
    if encoder is None or encoder.shape is None or encoder.categories:
        return ""
    if space.shape is None:
        image = "ImgObsWrapper" if len(encoder.shape) == 3 else "FlatObsWrapper"
        name = image if simulator == "minigrid" else "FlattenObservation"
        return f"If it was trained behind {name}, pass {option('wrappers', name)}."
    if encoder.takes(space.shape):
        return ""
    takes, has = math.prod(encoder.shape), math.prod(space.shape)
    if simulator == "ale_py" and space.shape == _ATARI_SCREEN:
        usual = f"{option('wrappers', 'AtariWrapper')} and {option('frame_stack', 'N')}"
        return f"For Atari's usual preprocessing, pass {usual}."
    if takes == has + 1:
        return f"If it was also given the time, pass {option('wrappers', 'TimeFeatureWrapper')}."
    if takes > has and takes % has == 0:
        flag = option("frame_stack", "N").replace("N", str(takes // has))
        return f"If it was trained on stacked frames, pass {flag}."
    return ""


def check_precision(policy: HookedMesaPolicy, space: Space[Any]) -> None:
    """On a float64 task without bounds, float32 is the only trace of NormalizeObservation."""
    # A config lists the wrappers, and older simulators did give float32.
    for key, own, given in () if policy.info.environment else _recorded_boxes(policy, space):
        is_raw = parts_of(policy.encoder)[key].mean is None
        single = own.dtype == np.float32 and given.dtype == np.float64
        if is_raw and single and own.shape == given.shape and not _has_a_bound(own):
            raise InputError(
                f"{policy.info.name} was trained on float32 observations, and this environment "
                "gives float64. If NormalizeObservation made that change, pass its statistics as "
                f"{option('normalizer', 'FILE')}. If not, pass {option('normalizer', 'none')}."
            )


def has_contact_forces(obs: Shaped[np.ndarray, "..."]) -> bool:
    """Whether these could be Ant's or Humanoid's, whose last values are then not all 0."""
    fits = obs.ndim > 0 and any(obs.shape[-1] % width == 0 for width in _WIDTHS_WITH_FORCES)
    return fits and bool(np.abs(obs[..., -_CONTACT_FORCES:-1]).max() > 1e-6)


def check_saw_no_contact_forces(policy: HookedMesaPolicy, name: str) -> None:
    """Their mean is 0 only if they always were. Without one, a last observation may show them."""
    mean = getattr(policy.encoder, "mean", None)
    by_mean = mean is not None and has_contact_forces(mean.cpu().numpy())
    if by_mean or policy.info.training.get(SAW_CONTACT_FORCES):
        flags = option("env", name)
        if name.startswith("Ant"):
            flags += f" and {option('env_kwargs', 'use_contact_forces=True')}"
        raise InputError(
            f"{policy.info.name} saw contact forces in training, which most builds of its retired "
            f"environment gave as 0. Pass {flags}."
        )
