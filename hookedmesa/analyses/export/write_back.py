"""Putting an edit into the weights of a model in memory, so that its training can go on."""

from copy import deepcopy
from typing import Any, Unpack

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.analyses.channels import by_key
from hookedmesa.analyses.export.building import EDITED_FROM, built_in, origin, title, weights_digest
from hookedmesa.analyses.export.check import FileActor, Mask, agreement, states, stepping
from hookedmesa.analyses.export.folding import folded, with_statistics
from hookedmesa.analyses.export.run import prepared
from hookedmesa.episodes.trial import Trial, TrialOptions, private_copy
from hookedmesa.errors import InputError, option
from hookedmesa.formats.options import LoadOptions
from hookedmesa.formats.sb3.live import follow_actor, from_live_model, is_live_model, live_actor
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.edits import Affine
from hookedmesa.interventions.intervention import Agent, Intervened, Intervention
from hookedmesa.policy.encoder import DictEncoder, parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Rows

# In deviations: how far running statistics may have moved since the policy was taken.
MOST_DRIFT = 0.5
_DOES_NOT_FOLD = (
    "its edits do not fold into the model's weights. Gains and offsets before the head do, if "
    "they have no `when` and only Linear or recurrent layers read them"
)


def _as_it_stands(model: Any, wanted: HookedMesaPolicy, was: dict[str, Any]) -> HookedMesaPolicy:
    """The model as a policy. A bare module is taken to have the original's normaliser."""
    current = from_live_model(model, LoadOptions()).cpu() if is_live_model(model) else None
    parts = parts_of((current or wanted).encoder)
    original = {key: with_statistics(part, *was["statistics"][key]) for key, part in parts.items()}
    if current is not None:
        for key, part in parts.items():
            (mean, std), (own_mean, own_std) = original[key].statistics(), part.statistics()
            if ((own_mean - mean).abs() + (own_std - std).abs() > MOST_DRIFT * std).any():
                raise InputError(
                    "the model normalises its observations otherwise than the policy that was "
                    "edited. Give it the VecNormalize of its training"
                )
        return current
    memory = wanted.memory
    return HookedMesaPolicy(
        deepcopy(model).cpu(),
        head=wanted.head,
        encoder=original[""] if "" in parts else DictEncoder(original),
        initial_state=memory and (lambda rows: memory.unpack(memory.start(rows))),
    )


def _behind_normaliser(wanted: HookedMesaPolicy, current: HookedMesaPolicy) -> nn.Module:
    """Running statistics would drift back, so the first layer takes how the normalisers differ."""
    arm, theirs = [], parts_of(current.encoder)
    sites = wanted.input_sites(NORMALIZED)
    for site, (key, part) in zip(sites, parts_of(wanted.encoder).items(), strict=True):
        if key not in theirs or theirs[key].input_shape != part.input_shape:
            raise InputError("it takes other observations than the model")
        both = (*part.statistics(), *theirs[key].statistics())
        mean, std, own_mean, own_std = (each.double() for each in both)
        if not (mean.equal(own_mean) and std.equal(own_std)):
            ends = (own_std / std, (own_mean - mean) / std)
            units_last = (each.movedim(wanted.site(site).unit_axis, -1) for each in ends)
            arm.append(Intervention(site, Affine(next(units_last), next(units_last))))
    if (moved := folded(wanted, arm)) is None:
        raise InputError(_DOES_NOT_FOLD)
    return moved.net


def _predicting(model: Any, current: HookedMesaPolicy) -> FileActor:
    """By the model's own `predict`, on observations as its VecNormalize gives them."""
    state, parts = None, parts_of(current.encoder)

    def act(obs: Rows, mask: Mask) -> Shaped[Tensor, "row ..."]:
        nonlocal state
        rows, space = current.as_rows(obs), model.observation_space
        given = {}
        for key, values in by_key(rows).items():
            part, own = parts[key], space[key] if key else space
            if part.mean is not None:
                values = part(part.raw(values, current.dtype), current.dtype)
            given[key] = values.reshape(-1, *own.shape).numpy()
        masks = {} if mask is None else {"action_masks": mask.numpy()}
        action, state = model.predict(given.get("", given), state, deterministic=True, **masks)
        return torch.as_tensor(action).reshape(-1, *current.site("action").shape)

    return act


def _write(
    agent: Agent, driver: HookedMesaPolicy, model: Any, was: dict[str, Any], trial: Trial | None
) -> None:
    wanted, is_live = built_in(agent), is_live_model(model)
    if list(wanted.sites) != list(driver.sites):
        raise InputError(_DOES_NOT_FOLD)
    own = live_actor(model) if is_live else model
    if weights_digest(own) != was["weights"]:
        raise InputError(
            "the model's weights are not those of the policy that was edited. If that is another "
            f"than the one inside the agent, pass it as {option('original')}"
        )
    current, steps = _as_it_stands(model, wanted, was), states(agent, wanted, trial)
    weights, new = list(own.parameters()), list(_behind_normaliser(wanted, current).parameters())
    if [each.shape for each in weights] != [each.shape for each in new]:
        raise InputError(
            "it needs weights that the model does not have, such as a bias for an offset, or a "
            "layer after a clip"
        )
    before = [each.clone() for each in weights]
    modes = {each: each.training for each in (model.policy if is_live else model).modules()}
    try:
        for weight, values in zip(weights, new, strict=True):
            weight.copy_(values)
        current = current if is_live else _as_it_stands(model, wanted, was)
        try:
            agreement(agent, steps, _predicting(model, current) if is_live else stepping(current))
        except InputError as error:
            clips = any(part.clip for part in parts_of(current.encoder).values())
            hint = ". Its normaliser clips before the edit, where the agent clips after it"
            raise InputError(f"with the new weights, {error}{hint if clips else ''}") from error
    except BaseException:
        for weight, kept in zip(weights, before, strict=True):
            weight.copy_(kept)
        raise
    finally:
        for module, training in modes.items():
            module.training = training
    if is_live:
        follow_actor(model)


@torch.no_grad()
def write_back(
    agent: PolicySource, model: Any, original: PolicySource = None, **options: Unpack[TrialOptions]
) -> None:
    """Put an edit into a model's own weights, in place, so that training can go on from it.

    The model must then act as `agent` does, or it is left as it was. Target networks take the
    new weights too. The critic, the optimiser and any `VecNormalize` stay as they are.

    Args:
        agent: An `Intervened` policy with `Affine`, `Add` or `Remap` edits and no `when`; a policy
            that `repair` or `save_policy` made of one; or, with `original`, any of that layout.
        model: A Stable-Baselines3 model with its environment, or the `nn.Module` that was wrapped.
        original: The policy that `model` is now, if `agent` does not record it.
        **options: An environment, on whose states to check. By default the policy's own, if its
            files name one, and else random draws.
    """
    is_network = isinstance(model, nn.Module) and not isinstance(model, HookedMesaPolicy)
    if not (is_network or is_live_model(model)):
        kind = type(model).__name__
        raise InputError(f"A {kind} is no Stable-Baselines3 model, and no network of your own.")
    given, trial = prepared(as_agent(agent), False, options)
    driver = given.policy if isinstance(given, Intervened) else given
    was = driver.info.training.get(EDITED_FROM) if given is driver else None
    if original is not None or was is None:
        was = origin(driver if original is None else private_copy(original, "cpu"))
    try:
        _write(given, driver, model, was, trial)
    except InputError as error:
        raise InputError(
            f"{title(given)} was not written into the model, which is as it was: "
            f"{str(error).rstrip('.')}."
        ) from error
