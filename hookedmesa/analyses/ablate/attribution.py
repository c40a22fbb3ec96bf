"""A quick ranking of edits: to first order, how far does each move the action?"""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.episodes.states import States
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site

MOST_ROWS = 1024
MOST_GRADIENTS = 2**24


def rows_to_use(policy: HookedMesaPolicy, site: Site) -> int:
    return max(16, min(MOST_ROWS, MOST_GRADIENTS // (policy.outputs * site.size)))


@torch.enable_grad()
def _gradients(
    policy: HookedMesaPolicy, site: Site, states: States
) -> tuple[Float[Tensor, "row ..."], Float[Tensor, "row output value"]]:
    """The site, and the gradient of each action; or of each logit less their mean, since a
    common shift chooses nothing."""
    kept: list[Tensor] = []

    def track(value: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        kept.append(value.detach().requires_grad_())
        return kept[0]

    obs, memory = states.inputs(policy)
    # An epsilon-greedy policy's logits have no gradient, where its action values do.
    scored = policy if site.name.startswith("distribution") else policy.variant(distribution=None)
    outcome = scored.run(obs, {site.name: track}, memory)
    scores = outcome.centre if policy.head.discrete else outcome.result
    assert scores is not None
    if not scores.requires_grad:
        return kept[0].detach(), scores.new_zeros(*scores.shape, site.size)
    each = [
        torch.autograd.grad(column.sum(), kept, retain_graph=True, materialize_grads=True)[0]
        for column in scores.unbind(1)
    ]
    stacked = torch.stack(each, dim=1).flatten(2)
    centred = policy.head.kind == "argmax"
    return kept[0].detach(), stacked - stacked.mean(dim=1, keepdim=True) if centred else stacked


def attributions(
    policy: HookedMesaPolicy,
    interventions: Sequence[Intervention],
    states: States,
    donated: Float[Tensor, "row ..."],
) -> list[float]:
    """For interventions at one site, each given `donated`, on average over the states."""
    site = policy.site(interventions[0].site)
    value, gradients = _gradients(policy, site, states)
    changes = ((each.apply(site, value, donated) - value).flatten(1) for each in interventions)
    moves = ((gradients * change[:, None]).sum(dim=2) for change in changes)
    return [float(move.norm(dim=1).mean()) for move in moves]
