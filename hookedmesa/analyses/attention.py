"""A picture of what each head attends to, over one episode."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.trees import mapped
from hookedmesa.reports.canvas import Figures, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_HEADS = 12


@torch.enable_grad()
def _deciding_query(policy: HookedMesaPolicy, layer: str, obs: Tensor | dict[str, Tensor]) -> int:
    """The one whose output moves the action most. Many decide nothing, or only the next tokens."""
    kept: list[Tensor] = []

    def keep(value: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        kept.append(value.detach().requires_grad_())
        return kept[0]

    policy, rows = policy.variant(distribution=None), policy.as_rows(obs)
    centre = policy.run(rows, {f"{layer}.z": keep}, policy.first_memory(1)).centre
    if centre is None or not centre.requires_grad:
        return -1
    slope = torch.autograd.grad(centre[0, 0], kept, materialize_grads=True)[0]
    return int(slope.abs().movedim(-2, 0).flatten(1).sum(dim=1).argmax())


def _draw(policy: HookedMesaPolicy, trial: Trial, layer: str) -> "Figure":
    site = f"{layer}.pattern"
    run = record(policy, trial.on(trial.seeds[:1]), [site])
    query = _deciding_query(policy, layer, mapped(lambda part: part[:, 0], run.observations))
    patterns = run.cache[site][0][run.alive[0]][..., query, :].cpu()
    heads = patterns.flatten(1, -2).unbind(1)[:MOST_HEADS]
    title = f"What query {query} of {layer} attends to, on seed {trial.seeds[0]}"
    figure, all_axes = panels(len(heads), 3.2, 2.4, title)
    for number, (axes, head) in enumerate(zip(all_axes, heads, strict=True)):
        image = axes.imshow(head.numpy().T, vmin=0, vmax=1, aspect="auto", cmap="Blues")
        axes.set(title=f"head {number}", xlabel="step", ylabel="token")
        axes.locator_params(integer=True)
    figure.colorbar(image, ax=all_axes, label="share of attention", shrink=0.8)
    return figure


def attention_pictures(policy: HookedMesaPolicy, trial: Trial, sites: list[str]) -> Figures:
    """For the first of these sites that is a part of an attention layer, if any is."""
    layers = (site.rpartition(".")[0] for site in sites if site in policy.wiring.heads)
    whole = (e for e in layers if {f"{e}.pattern", f"{e}.z"} <= policy.wiring.heads.keys())
    layer = next(whole, None)
    return {} if layer is None else {"attention": partial(_draw, policy, trial, layer)}
