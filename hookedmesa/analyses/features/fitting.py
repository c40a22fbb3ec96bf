"""The states that a site's dictionary is fitted on. They fix how its features are numbered."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site

MOST_ROWS = 2**16


def dictionary_trial(trial: Trial) -> Trial:
    """The default fitting episodes, whichever are scored and whether or not those are sampled.

    Another fit would number its features differently, and `feature:N` must keep its meaning.
    """
    return replace(trial, sample=False).on(trial.env.seeds()).held_out()[1]


def fitting_rows(
    policy: HookedMesaPolicy, site: Site, trial: Trial
) -> tuple[States, Float[Tensor, "row unit"]]:
    """Some of the trial's states, and the site's units at each of their places."""
    states = visited_states([policy], trial, sites=[site.name])
    values = activations(policy, states, site.name, site.by_unit).flatten(0, 1)
    if not values.is_floating_point():
        raise InputError(f"{site.name} holds whole numbers, which have no directions.")
    if len(values) > MOST_ROWS:
        order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
        values = values[order[:MOST_ROWS]]
    if (values == values[0]).all():
        raise InputError(f"{site.name} never varies in these episodes, so it has no features.")
    return states, values
