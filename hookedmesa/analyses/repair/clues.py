"""What tells apart edits that score alike: the marks that training leaves on a network.

A flaw upsets those marks. Undoing it restores them, and making up for it elsewhere does not.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.analyses.repair.edits import Edit, Knob, Term
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.states import states_along
from hookedmesa.policy.actor import Decision
from hookedmesa.policy.distributions import EpsilonGreedy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, VALUE

# A first layer that is further off than this was never centred, and gives no clue.
FURTHEST, MOST_UNITS = 2.0, 128
# In deviations: the other actions that a critic of actions is asked about.
NUDGES = (-1.0, -0.3, 0.3, 1.0)
# A bias may well be so many times as large as its layer's weights.
USUAL_BIAS = 2.0


class Marks(NamedTuple):
    """Each is a logarithm, which is lower the more the network looks as it was trained.

    Attributes:
        centre: A first layer is centred on the states that it was trained in.
        bias: A last layer's bias begins at zero, and grows no faster than its weights.
        error: A critic's values follow from one step to the next.
        regret: Where the critic scores actions, the actor takes about the best.
    """

    centre: float
    bias: float
    error: float
    regret: float


# What a fall in each counts for, as fitted to planted flaws. A rise counts for less and less, since
# the flaw may lie where that mark is blind to it, such as in the environment.
FOR, AGAINST = Marks(1.6, 3.0, 4.0, 2.5), Marks(1.1, 0.5, 2.0, 1.0)


def _off_centre(values: Float[Tensor, "row unit"], channels: int) -> float:
    """How far zero is from a layer's values, allowing for a bias of the size that is left over."""
    mean = values.mean(dim=0)
    variances, axes = torch.linalg.eigh((values - mean).T @ (values - mean) / len(values))
    variances, axes = variances[-channels:], axes[:, -channels:]
    along = mean @ axes
    spare = (mean - axes @ along).square().sum() / max(1, len(mean) - len(along))
    distance = (along.square() / (variances + spare + 1e-6)).sum()
    return float(len(along) * (distance / len(along)).clamp(max=FURTHEST).log1p())


class Clues:
    """From `episodes` under the best edit so far, the `leader`."""

    def __init__(
        self, preview: Preview, network: HookedMesaPolicy, episodes: Episodes, leader: Edit
    ) -> None:
        alive = episodes.alive
        rows = (alive.cumsum(dim=1) < alive.sum(dim=1, keepdim=True))[alive].nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // preview.most_states]
        self._states = states_along(episodes, [network])[torch.cat([rows, rows + 1])]
        self._rewards = episodes.rewards[alive][rows].double()
        self._layer = min(network.wiring.sites.values(), key=lambda site: not site.parameters)
        self._preview, self._network, self._leader = preview, network, leader
        self._read, self._rated = cache(self._reading), cache(self._rating)

    def _bias(self, edit: Edit) -> float:
        editor = self._preview.editor
        linear = [each for each in self._network.net.modules() if isinstance(each, nn.Linear)]
        if not linear or linear[-1].out_features != len(editor.outputs.spreads):
            return 0.0
        weight = linear[-1].weight.detach()
        bias = linear[-1](0 * weight[:1]).detach()
        if tap := self._preview.taps(edit).get(editor.output):
            bias = tap(bias)
        if self._network.head.kind == "argmax":
            bias = bias - bias.mean()
        usual = USUAL_BIAS**2 * weight.square().mean() + 1e-12
        return float((bias.square() / usual).log1p().sum())

    def _error(self, decision: Decision) -> float:
        values = decision.value
        if isinstance(self._network.distribution, EpsilonGreedy) and decision.centre is not None:
            values = decision.centre.amax(dim=1)
        if values is None:
            return 0.0
        # The discount and the scale of rewards in training are not known, so they are fitted.
        now, later = values.cpu().double().nan_to_num().flatten().chunk(2)
        known = torch.stack([later, self._rewards, torch.ones_like(now)], dim=1)
        left = (now - known @ (known.pinverse() @ now)).abs().mean()
        return float(((left + 1e-9) / (now.std() + 1e-9)).log())

    def _rating(self, edit: Edit) -> Float[Tensor, " row"]:
        """What the unedited critic makes of its actions."""
        preview = self._preview
        action = preview.decide(preview.taps(edit), self._states)[0].result
        taps = preview.taps(Edit()) | {ACTION: lambda _: action}
        return preview.decide(taps, self._states, [VALUE])[1][VALUE].nan_to_num()

    def _regret(self, edit: Edit) -> float:
        critic, editor = self._network.critic, self._preview.editor
        if critic is None or ACTION not in critic.reads:
            return 0.0
        knobs = [Knob("action", place) for place in range(len(editor.outputs.spreads))]
        nudges = [Term.of(knob, size * editor.unit(knob)) for knob in knobs for size in NUDGES]
        others = [edit, Edit(), self._leader, *map(self._leader.with_terms, nudges)]
        ratings = torch.stack([self._rated(each) for each in others])
        return float(((ratings.amax(dim=0) - ratings[0]).mean() + 1e-9).log())

    def _reading(self, edit: Edit) -> tuple[Float[Tensor, "row value"], Marks]:
        """Its actions, and its marks."""
        taps = self._preview.taps(edit)
        decision, kept = self._preview.decide(taps, self._states, [self._layer.name])
        values = self._layer.unit_means(kept[self._layer.name])[:, :MOST_UNITS].cpu().double()
        centre = _off_centre(values.nan_to_num(), len(self._preview.editor.channels.spreads))
        marks = Marks(centre, self._bias(edit), self._error(decision), self._regret(edit))
        return self._preview.softened(decision), marks

    def misfit(self, edit: Edit) -> float:
        """Roughly the odds against it, as a logarithm. It is 0 for the policy as it is."""
        changes = np.subtract(self._read(edit)[1], self._read(Edit())[1])
        return float(changes.clip(max=0) @ FOR + np.log1p(changes.clip(min=0)) @ AGAINST)

    def unlikeness(self, edit: Edit) -> float:
        """How far its actions are from the leader's. It is 1 for the policy as it is."""
        own, wanted, unedited = (self._read(each)[0] for each in (edit, self._leader, Edit()))
        return float((own - wanted).norm() / ((unedited - wanted).norm() + 1e-9))
