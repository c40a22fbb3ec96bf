"""What can be ablated, what takes its place, and random controls of the same size."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses.channels import Channels, stand_in
from hookedmesa.analyses.common import site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource
from hookedmesa.directions.basis import Basis
from hookedmesa.episodes.states import States
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant, Resample
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import OBSERVATION

# Of the states on which targets are ranked.
FEWEST_STATES, MOST_STATES = 128, 1024


class Ablation(NamedTuple):
    """It removes `members`, which are units or channels; or else a subspace of this `rank`."""

    name: str
    arm: list[Intervention]
    members: Sequence[int | str] = ()
    rank: int = 0


def random_sets(own: Sequence[int], pool: Sequence[int], count: int) -> list[list[int]]:
    """Up to `count` different ones as large as `own`, from the rest of `pool` as far as it goes."""
    taken, random, found = set(own), np.random.default_rng(0), list[list[int]]()
    # A narrow layer has fewer sets than are asked for, and a whole layer has none.
    for _ in range(20 * count if len(own) < len(pool) else 0):
        members = sorted(
            sorted(random.permutation(pool).tolist(), key=taken.__contains__)[: len(own)]
        )
        if members not in found:
            found.append(members)
        if len(found) == count:
            break
    return found


class Targets:
    """The units and directions of one site of a policy, or the channels of its observation.

    What replaces them comes from its episodes on `fitting`.
    """

    def __init__(
        self,
        policy: HookedMesaPolicy,
        layer: str | None,
        channels: bool,
        method: str,
        fitting: Trial,
        against: PolicySource = None,
    ) -> None:
        self.policy, self.method = policy, method
        self.of_channels = channels or layer == OBSERVATION
        if self.of_channels and layer not in (None, OBSERVATION):
            raise InputError(f"Pass {option('channels')} or {option('layer')}, not both.")
        inputs = [policy.site(name) for name in policy.input_sites(OBSERVATION)]
        widest = max(inputs, key=lambda site: site.size)
        self.site = widest if self.of_channels else site_to_edit(policy, layer)
        self.finder = Directions(policy, self.site, fitting, against)
        self._input_sites, self._donors = inputs, dict[str, Constant | Resample]()

    @cached_property
    def channels(self) -> Channels:
        return Channels(self.finder.states.obs, self.policy, self.finder.trial.env.channel_names)

    @cached_property
    def every(self) -> dict[int | str, str | None]:
        """Each unit or channel, with its name if it has one."""
        return self.channels.each() if self.of_channels else dict.fromkeys(range(self.site.units))

    @cached_property
    def _site_donor(self) -> Constant | Resample:
        return stand_in(self.finder.values, self.method)

    def _channel_donor(self, key: str) -> Constant | Resample:
        """One for each array, since arms that share a donor are run together."""
        if key not in self._donors:
            values = self.channels.as_site(key, self.channels.seen[key]).to(self.policy.device)
            self._donors[key] = stand_in(values, self.method, self.channels.is_discrete(key))
        return self._donors[key]

    def _of_members(self, members: Sequence[int | str]) -> Ablation:
        noun = "channel" if self.of_channels else "unit"
        name = f"{noun if len(members) == 1 else noun + 's'} {'+'.join(map(str, members))}"
        if not self.of_channels:
            edit = Replace(list(map(int, members)))
            return Ablation(name, [Intervention(self.site.name, edit, self._site_donor)], members)
        found = self.channels
        arm = [
            Intervention(found.site(key).name, found.edit(key, mask), self._channel_donor(key))
            for key, mask in found.select(members)[1].items()
        ]
        return Ablation(name, arm, members)

    def each(self) -> list[Ablation]:
        return [self._of_members([member]) for member in self.every]

    def units(self, units: int | Sequence[int]) -> Ablation:
        """One unit or channel, or a set of them."""
        noun, given = "channel" if self.of_channels else "unit", units
        try:
            members = sorted(
                {*map(operator.index, given if isinstance(given, Iterable) else [given])}
            )
        except TypeError:
            raise InputError(f"A {noun} is a whole number, and {units!r} holds others.") from None
        if not members:
            raise InputError(f"A set of {noun}s is empty.")
        for unit in () if self.of_channels else members:
            check_count("The index of a unit", unit, 0, self.site.units - 1)
        return self._of_members(members)

    def find(self, source: DirectionSource) -> tuple[str, Basis]:
        if self.of_channels and len(self._input_sites) > 1:
            known = ", ".join(site.name for site in self._input_sites)
            raise InputError(f"Name one key's site with {option('layer')}: {known}.")
        return self.finder.find(source)

    def subspace(self, name: str, basis: Basis) -> Ablation:
        arm = [Intervention(self.site.name, ReplaceSubspace(basis), self._site_donor)]
        return Ablation(name, arm, rank=basis.rank)

    def controls(self, ablation: Ablation, count: int) -> list[Ablation]:
        """Up to `count` different ones. Targets of one size share most of theirs, by name."""
        width, rank = self.site.units, ablation.rank
        if not rank:
            pool = [member for member in self.every if isinstance(member, int)]
            own = [member for member in ablation.members if isinstance(member, int)]
            return list(map(self._of_members, random_sets(own, pool, count)))
        draws = range(1, count + 1) if rank < width else ()
        spans = (np.random.default_rng(n).normal(size=(width, rank)) for n in draws)
        return [
            self.subspace(f"random subspace {n} of rank {rank}", Basis.spanning(span))
            for n, span in enumerate(spans)
        ]

    def _scores(self, states: States, chosen: Tensor, arm: Sequence[Intervention]) -> Tensor:
        """The actions; or the logits less their mean, since a common shift chooses nothing."""

        def tap(each: Intervention, value: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
            donor = each.donor
            assert isinstance(donor, Constant | Resample)
            new = donor.bank[chosen.roll(1)] if isinstance(donor, Resample) else donor.value
            donated = torch.as_tensor(new).to(value).expand_as(value)
            return each.apply(self.policy.site(each.site), value, donated)

        obs, memory = states.inputs(self.policy)
        outcome = self._scored.run(obs, {each.site: partial(tap, each) for each in arm}, memory)
        scores = outcome.centre if self.policy.head.discrete else outcome.result
        assert isinstance(scores, Tensor)
        scores = scores.flatten(1).nan_to_num(0, 0, 0)
        return (
            scores - scores.mean(1, keepdim=True) if self.policy.head.kind == "argmax" else scores
        )

    @cached_property
    def _scored(self) -> HookedMesaPolicy:
        # An epsilon-greedy policy's logits hide most changes of its action values.
        if self.site.name.startswith("distribution"):
            return self.policy
        return self.policy.variant(distribution=None)

    @torch.no_grad()
    def attributions(self, ablations: Sequence[Ablation], top: int) -> list[float]:
        """How far each moves the action, on average over some states. Where that chooses the
        `top`, there are as many states as cost no more than running those does."""
        states = self.finder.states
        count = len(states) * top // len(ablations) if top < len(ablations) else 0
        order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
        chosen = order[: min(max(count, FEWEST_STATES), MOST_STATES)]
        scores = partial(self._scores, states[chosen], chosen)
        unedited, moves = scores([]), []
        for each in ablations:
            try:
                moves.append(float((scores(each.arm) - unedited).norm(dim=1).mean()))
            # The head refuses an output that is NaN.
            except InputError:
                moves.append(math.inf)
        return moves
