"""What tells apart edits that score alike: the marks that training leaves on a network.

A flaw upsets those marks. Undoing it restores them, and making up for it elsewhere does not.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from hookedmesa.analyses.repair.edits import Edit, Knob, Term
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.envs.observed import vectors
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.states import States, states_along
from hookedmesa.policy.actor import Decision
from hookedmesa.policy.distributions import EpsilonGreedy
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, NORMALIZED, VALUE

Inputs = Float[Tensor, "row input"]
Point = Float[Tensor, " input"]
Covariance = Float[Tensor, "input input"]
# In deviations: the other actions that a critic of actions is asked about.
NUDGES = (-3.0, -1.0, -0.3, 0.3, 1.0, 3.0)
# A bias may well be so many times as large as its layer's weights, and counts as none under this.
USUAL_BIAS, NO_BIAS = 2.0, 0.01
# In deviations: how far an input's mean usually is from zero, and from the first layer's centre.
USUAL_MEAN = 0.7
# A first layer begins centred on zero. Training takes that about this part of the way to the mean
# of its inputs, give or take so much of their size.
DRIFT, DRIFT_WITHIN = 0.3, 0.15
MOST_STEPS, MOST_INPUTS = 2000, 64


class Marks(NamedTuple):
    """Each is a logarithm, which is lower the more the network looks as it was trained.

    Attributes:
        mean: Most inputs are centred on zero.
        centre: A first layer is centred among the states that it was trained in.
        drift: That centre has moved only a little from zero, with the edit as part of the layer.
        bias: A last layer's bias begins at zero, and grows no faster than its weights.
        error: A critic's values follow from one step to the next.
        regret: Where the critic scores actions, the actor takes about the best.
    """

    mean: float
    centre: float
    drift: float
    bias: float
    error: float
    regret: float


# What each counts for, as fitted to planted flaws.
COUNTS = Marks(1.45, 0.4, 0.8, 3.8, 10.0, 6.0)


def _surprise(deviations: Point) -> float:
    """By Student's t, since any input may be an exception."""
    return float(2.5 * (deviations.nan_to_num(0, 0, 0).square() / 4).log1p().sum())


def _whitened(point: Point, covariance: Covariance) -> Point:
    """Along each principal axis, in deviations."""
    spreads = covariance.diagonal().sqrt() + 1e-9
    variances, axes = torch.linalg.eigh(covariance / spreads.outer(spreads))
    return torch.as_tensor((point / spreads) @ axes / (variances.clamp(min=0) + 1e-3).sqrt())


def _either(first: float, second: float) -> float:
    """The odds against one of two accounts being so, if neither is the likelier."""
    return float(np.log(2) - np.logaddexp(-first, -second))


def _far_apart(channels: Float[np.ndarray, "row channel"], count: int) -> Int[Tensor, " chosen"]:
    """Where a policy settles, all edits that help act alike. They differ on the way there."""
    channels = channels / (channels.std(axis=0) + 1e-9)
    chosen, apart = [0], np.full(len(channels), np.inf)
    while len(chosen) < min(count, len(channels)):
        apart = np.minimum(apart, np.square(channels - channels[chosen[-1]]).sum(axis=1))
        chosen.append(int(apart.argmax()))
    return torch.tensor(chosen)


def _centre(inputs: Inputs, values: Float[Tensor, "row unit"]) -> tuple[Point, Covariance] | None:
    """The input at which a layer's values are nearest zero, and the doubt in that."""
    if not 0 < inputs.shape[1] <= min(values.shape[1], len(inputs) // 2, MOST_INPUTS):
        return None
    weight = (inputs - inputs.mean(dim=0)).pinverse(1e-5) @ values
    bias, inverse = (values - inputs @ weight).mean(dim=0), weight.pinverse(1e-5)
    centre = -bias @ inverse
    return centre, (bias + centre @ weight).square().mean() * inverse.T @ inverse


class Clues:
    """From `episodes`, of which the last are under the best edit so far, the `leader`."""

    def __init__(
        self,
        preview: Preview,
        network: HookedMesaPolicy,
        episodes: Sequence[Episodes],
        leader: Edit,
    ) -> None:
        self._preview, self._network, self._leader = preview, network, leader
        states, count = States.joined([states_along(own, [network]) for own in episodes]), 0
        pool = []
        for alive in (own.alive for own in episodes):
            rows = (alive.cumsum(dim=1) < alive.sum(dim=1, keepdim=True))[alive].nonzero()[:, 0]
            pool.append(count + rows[:: 1 + len(rows) // MOST_STEPS])
            count += int(alive.sum())
        most, rows = 3 * preview.most_states // 4, torch.cat(pool)
        usual = pool[-1][:: 1 + len(pool[-1]) // most]
        varied = rows[_far_apart(vectors(states[rows].obs), most)]
        rows, self._usual, self._varied = torch.cat([usual, varied]), len(usual), states[varied]
        self._states = states[torch.cat([rows, rows + 1])]
        self._actions = torch.cat([own.actions[own.alive] for own in episodes])[rows]
        self._rewards = torch.cat([own.rewards[own.alive] for own in episodes])[rows].double()
        self._sites = [name for name in network.sites if name.startswith(NORMALIZED)]
        layer = min(network.wiring.sites.values(), key=lambda site: not site.parameters)
        _, kept = preview.decide(preview.taps(Edit()), self._states, [layer.name, *self._sites])
        values = layer.unit_means(kept[layer.name])[: self._usual].cpu().double().nan_to_num()
        self._spread, self._mean = torch.std_mean(inputs := self._inputs(kept), dim=0)
        # An input that never varies is part of the bias, as far as these states can tell.
        self._varies = self._spread > 1e-6 * self._mean.abs()
        self._centre = _centre(inputs[:, self._varies], values)
        self._read, self._rated = cache(self._reading), cache(self._rating)

    def _inputs(self, kept: Mapping[str, Tensor]) -> Inputs:
        parts = [kept[name][: self._usual].reshape(self._usual, -1) for name in self._sites]
        return torch.cat(parts, dim=1).cpu().double().nan_to_num(0, 0, 0)

    def _of_first_layer(self, inputs: Inputs, shift: Point) -> tuple[float, float]:
        if self._centre is None:
            return 0.0, 0.0
        (centre, doubt), mean = self._centre, inputs.mean(dim=0)
        covariance = (inputs - mean).T @ (inputs - mean) / len(inputs)
        among = _whitened(centre - mean, doubt + USUAL_MEAN**2 * covariance)
        within = doubt + DRIFT_WITHIN**2 * (covariance + mean.square().diag())
        drift = _whitened(centre - shift - DRIFT * (mean - shift), within)
        return _surprise(among), _surprise(drift)

    def _bias(self, edit: Edit, shift: Point) -> float:
        editor = self._preview.editor
        linear = [each for each in self._network.net.modules() if isinstance(each, nn.Linear)]
        if not linear or linear[-1].out_features != len(editor.outputs.spreads):
            return 0.0
        weight = linear[-1].weight.detach()
        is_alone = len(linear) == 1 and weight.shape[1] == len(shift)
        bias = linear[-1](shift[None].to(weight) if is_alone else 0 * weight[:1]).detach()
        if tap := self._preview.taps(edit).get(editor.output):
            bias = tap(bias)
        if self._network.head.kind == "argmax":
            bias = bias - bias.mean()
        sizes = bias.square() / (weight.square().mean() + 1e-12)
        if is_alone:
            # A linear policy often has no bias at all.
            return float((sizes.mean() + NO_BIAS**2).log() * sizes.numel() / 4)
        return float((sizes / USUAL_BIAS**2).log1p().sum())

    def _error(self, decision: Decision) -> float:
        values, count = decision.value, len(self._actions)
        if isinstance(self._network.distribution, EpsilonGreedy) and decision.centre is not None:
            scores, first = decision.centre.cpu(), getattr(self._preview.editor.space, "start", 0)
            taken = scores[torch.arange(count), self._actions.flatten().long() - int(first)]
            values = torch.cat([taken, scores[count:].amax(dim=1)])
        if values is None:
            return 0.0
        now, later = values.cpu().double().nan_to_num().flatten().chunk(2)
        steps = torch.stack([now, later, self._rewards, torch.ones_like(now)], dim=1)
        errors = []
        for own in steps.tensor_split([self._usual]):
            # The discount and the scale of rewards in training are not known, so they are fitted.
            now, known = own[:, 0], own[:, 1:]
            left = (now - known @ (known.pinverse() @ now)).abs().mean()
            errors.append(float(((left + 1e-9) / (now.std() + 1e-9)).log()))
        return float(np.mean(errors))

    def _rating(self, edit: Edit) -> Float[Tensor, " row"]:
        """What the unedited critic makes of its actions."""
        preview = self._preview
        action = preview.decide(preview.taps(edit), self._varied)[0].result
        taps = preview.taps(Edit()) | {ACTION: lambda _: action}
        return preview.decide(taps, self._varied, [VALUE])[1][VALUE].nan_to_num()

    def _regret(self, edit: Edit) -> float:
        critic, editor = self._network.critic, self._preview.editor
        if critic is None or ACTION not in critic.reads:
            return 0.0
        knobs = [Knob("action", place) for place in range(len(editor.outputs.spreads))]
        nudges = [Term.of(knob, size * editor.unit(knob)) for knob in knobs for size in NUDGES]
        others = [edit, Edit(), self._leader, *map(self._leader.with_terms, nudges)]
        ratings = torch.stack([self._rated(each) for each in others])
        return float(((ratings.amax(dim=0) - ratings[0]).mean() + 1e-9).log())

    def _as_taken(self, action: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        """So that a critic of actions scores the steps that were made, and not those after."""
        taken = self._actions.to(action).reshape(-1, *action.shape[1:])
        return torch.cat([taken, action[len(taken) :]])

    def _reading(self, edit: Edit) -> tuple[Float[Tensor, "row value"], Marks]:
        """Its actions, and its marks."""
        taps = self._preview.taps(edit) | {ACTION: self._as_taken}
        decision, kept = self._preview.decide(taps, self._states, self._sites)
        inputs, varies = self._inputs(kept), self._varies
        spread, mean = torch.std_mean(inputs, dim=0)
        # What the edit adds to inputs that are zero.
        shift = mean - (spread / self._spread).where(varies, 1) * self._mean
        marks = Marks(
            _surprise((mean / (USUAL_MEAN * spread))[varies]),
            *self._of_first_layer(inputs[:, varies], shift[varies]),
            self._bias(edit, shift),
            self._error(decision),
            self._regret(edit),
        )
        return self._preview.softened(decision)[len(self._actions) :][: self._usual], marks

    def misfit(self, edit: Edit) -> float:
        """Roughly the odds against it, as a logarithm. It is 0 for the policy as it is.

        A flaw lies before the weights or in them, and the critic shares it or does not. Most marks
        are blind to one of those, so the edit that undoes it need not restore them all.
        """
        own = Marks(*np.subtract(self._read(edit)[1], self._read(Edit())[1]) * COUNTS)
        return own.centre + _either(own.mean, own.drift + own.bias) + _either(own.error, own.regret)

    def unlikeness(self, edit: Edit) -> float:
        """How far its actions are from the leader's. It is 1 for the policy as it is."""
        own, wanted, unedited = (self._read(each)[0] for each in (edit, self._leader, Edit()))
        return float((own - wanted).norm() / ((unedited - wanted).norm() + 1e-9))
