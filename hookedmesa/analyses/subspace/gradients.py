"""A network's output as a function of one site, and the directions that its head reads."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace.choice import HEAD_ROWS, Candidate
from hookedmesa.directions.basis import Basis
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

HEAD_SEEDS, HEAD_STATES = 4, 64


def output_from(
    policy: HookedMesaPolicy, states: States, site: str, value: Shaped[Tensor, "row ..."]
) -> Float[Tensor, "row output"]:
    """What the head is given in these states, if the site holds `value`."""
    # An epsilon-greedy policy's logits have no gradient, where its action values do.
    bare = policy.variant(distribution=None)
    if policy.can_stop_at(site) and not policy.memories():
        output = bare.run(value, {}, start=site).centre
    else:
        obs, memory = states.inputs(policy)
        output = bare.run(obs, {site: lambda _: value}, memory).centre
    assert output is not None
    return output


@torch.enable_grad()
def rows_of_head(policy: HookedMesaPolicy, site: str, states: States) -> Basis:
    """As many directions as there are outputs. For a Linear head, they span its weight's rows.

    They are found from gradients, so that any head has them.
    """
    rank = min(policy.outputs, policy.width(site))
    states = states[torch.linspace(0, len(states) - 1, max(HEAD_STATES, 2 * rank)).long()]
    value = activations(policy, states, site).requires_grad_()
    output = output_from(policy, states, site, value)
    mixes = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    [gradient] = torch.autograd.grad(output, value, mixes, materialize_grads=True)
    rows = policy.site(site).by_unit(gradient).flatten(0, 1).double().cpu()
    return Basis.spanning(torch.linalg.svd(rows, full_matrices=False).Vh[:rank].T)


def head_rows(pair: Pair, site: str, fitting: Trial) -> Candidate:
    """Each recipient's own."""
    states = visited_states(pair.sides, fitting.on(fitting.seeds[:HEAD_SEEDS]), sites=[site])
    return Candidate(HEAD_ROWS, *(rows_of_head(side, site, states) for side in pair.sides[::-1]))
