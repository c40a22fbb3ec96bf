"""A picture of what each head attends to, over one episode."""

from functools import partial
from typing import TYPE_CHECKING

from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import slopes, states_along
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.canvas import Figures, panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_HEADS, QUERY_STEPS = 12, 32


def _draw(policy: HookedMesaPolicy, trial: Trial, layer: str) -> "Figure":
    site = f"{layer}.pattern"
    run = record(policy, trial.on(trial.seeds[:1]), [site])
    # Many queries decide nothing, or only the next tokens. This one moves the action most.
    slope = slopes(policy, states_along(run, [policy])[:QUERY_STEPS], f"{layer}.z")
    query = int(slope.abs().movedim(-2, 0).flatten(1).sum(dim=1).argmax()) if slope.any() else -1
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
