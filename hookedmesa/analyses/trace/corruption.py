"""What the policy is shown in place of its observation."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.analyses.channels import ByKey, Channels, by_key, stand_in
from hookedmesa.episodes.states import visited_states
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.encoder import as_tensor, parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import OBSERVATION
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, mapped
from hookedmesa.user_code import running

# How a sentence says each method.
_SAID = {"mean": "set to the mean", "zero": "set to zero", "resample": "resampled"}
Corrupt = int | str | Iterable[int | str] | Callable[[Any], Any]


@dataclass(frozen=True)
class Corruption:
    """
    Attributes:
        description: What is corrupted, and how.
        changed: From a step to those arrays of its observation that are corrupted, by key.
        keys: Theirs.
        notes: For the run.
    """

    description: str
    changed: Callable[[Step], ByKey]
    keys: tuple[str, ...]
    notes: Sequence[str] = ()

    def __call__(self, step: Step) -> Rows:
        """The whole observation, laid out as the environment gives it."""
        parts: ByKey = by_key(step.obs) | self.changed(step)
        return parts.get("", parts)

    def interventions(self, policy: HookedMesaPolicy) -> list[Intervention]:
        """They leave `step.obs` alone, so a `Live` donor still sees the clean observation."""
        encoders = parts_of(policy.encoder)

        def donor(key: str, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
            return encoders[key].as_rows(self.changed(step)[key])

        sites = dict(zip(encoders, policy.input_sites(OBSERVATION), strict=True))
        return [Intervention(sites[key], donor=partial(donor, key)) for key in self.keys]


def _by_function(function: Callable[[Any], Any], policy: HookedMesaPolicy) -> Corruption:
    name, keys = getattr(function, "__name__", type(function).__name__), parts_of(policy.encoder)

    def changed(step: Step) -> ByKey:
        with running(f"The corruption {name}"):
            given = by_key(function(mapped(Tensor.clone, step.obs)))
        clean, parts = by_key(step.obs), {}
        for key in keys:
            part = None if given.get(key) is None else as_tensor(given[key])
            fits = part is not None and part.shape == clean[key].shape
            # A reading that is not finite may be passed on.
            if (
                part is None
                or not fits
                or (clean[key].isfinite().cpu() > part.isfinite().cpu()).any()
            ):
                raise InputError(
                    f"The corruption {name} must return finite observations like those that it "
                    f"is given, with {key or 'the batch'} of shape {tuple(clean[key].shape)}."
                )
            parts[key] = part.to(clean[key].device)
        return parts

    return Corruption(f"the observation passed through {name}", changed, tuple(keys))


def corruption_of(
    corrupt: Corrupt, method: str | None, policy: HookedMesaPolicy, fitting: Trial
) -> Corruption:
    """Means and resampled values are those of the policy's clean episodes on `fitting`."""
    if callable(corrupt):
        if method is not None:
            raise InputError(f"A function decides the corrupted values, so {method} has no use.")
        return _by_function(corrupt, policy)
    several = isinstance(corrupt, Iterable) and not isinstance(corrupt, str)
    entries: list[Any] = list(corrupt) if several else [corrupt]  # type: ignore[arg-type]
    if not entries:
        raise InputError(f"{option('corrupt')} must name at least one input.")
    channels = Channels(visited_states([policy], fitting).obs, policy, fitting.env.channel_names)
    method, (labels, masks) = method or "mean", channels.select(entries)
    notes = channels.unusual_readings(masks) if method == "mean" else []
    masks = {key: mask.to(fitting.device) for key, mask in masks.items() if channels.site(key)}
    discrete = set(filter(channels.is_discrete, masks))
    fillers = {
        k: stand_in(channels.seen[k].to(fitting.device), method, k in discrete) for k in masks
    }

    def changed(step: Step) -> ByKey:
        clean = by_key(step.obs)
        return {k: torch.where(mask, fillers[k](k, step), clean[k]) for k, mask in masks.items()}

    how = _SAID[method]
    if method == "mean" and discrete:
        how = "set to the most common value" if discrete == set(masks) else "set to mean or mode"
    return Corruption(f"{', '.join(labels)} {how}", changed, tuple(masks), notes)
