"""One agent on the rows of one batch, with its memory carried from step to step."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, option
from hookedmesa.policy.controllers import Controller, Episodic
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.past_action import Repeatable
from hookedmesa.policy.sites import ACTION, OBSERVATION, Site
from hookedmesa.policy.step import RowIndex, Step, current_step
from hookedmesa.policy.trees import Rows, count, take
from hookedmesa.policy.wiring import Tap

Values = Shaped[Tensor, "row ..."]


class Move(NamedTuple):
    """What an agent does at a step.

    Attributes:
        kept: The sites that were asked for.
        memory: A network's, as it was before the step.
        followers: For a watcher, what each of its followers would have done.
    """

    action: Values
    kept: Mapping[str, Tensor] = {}
    memory: Float[Tensor, "row memory"] | None = None
    followers: Sequence["Move"] = ()


def size(rows: RowIndex) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else rows.shape[0]


def joined(parts: Sequence[RowIndex], device: torch.device) -> RowIndex:
    """The rows of each part in turn. Slices are kept as slices, since they cost no copy."""
    if len(parts) == 1:
        return parts[0]
    spans = [part for part in parts if isinstance(part, slice)]
    if len(spans) == len(parts) and all(a.stop == b.start for a, b in pairwise(spans)):
        return slice(spans[0].start, spans[-1].stop)
    return torch.cat(
        [torch.arange(p.start, p.stop, device=device) if isinstance(p, slice) else p for p in parts]
    )


def _others(rows: RowIndex, total: int, device: torch.device) -> RowIndex:
    left = torch.ones(total, dtype=torch.bool, device=device)
    left[rows] = False
    return left.nonzero()[:, 0]


class Runner(ABC):
    """One that `has_state` is asked once at every step, and then told what was sent."""

    has_state: bool
    needs_masks: bool = False
    # A critic runs only when it is tapped, but one with a memory may need to see every step.
    follows_critic: bool = False

    @abstractmethod
    def site(self, name: str) -> Site: ...

    @abstractmethod
    def move(self, step: Step, keep: Collection[str] = (), edits: Mapping[str, Tap] = {}) -> Move:
        """On every row. At a site, hooks come first, then the edit, and then the value is kept."""

    @abstractmethod
    def tell(self, step: Step, sent: Values, reward: Float[Tensor, " row"]) -> None: ...

    def values(self, step: Step, wanted: Mapping[str, RowIndex]) -> dict[str, Values]:
        """Each site for the rows that want it."""
        if not wanted and not self.has_state:
            return {}
        kept = self.move(step, wanted).kept
        return {site: kept[site][rows] for site, rows in wanted.items()}


class ControllerRunner(Runner):
    def __init__(self, controller: Controller, env: Environment, sample: bool) -> None:
        if controller.environment(env) is not env:
            raise InputError(f"{controller.info.name} has senses of its own, so it acts alone.")
        self.controller, self.has_state = controller, controller.has_memory
        self.needs_masks = controller.needs_masks
        self.batch = Episodic(env.observation_space, env.action_space, sample)
        is_choice = isinstance(env.action_space, spaces.Discrete)
        shapes = {
            f"{OBSERVATION}.{key}".rstrip("."): space.shape or (1,)
            for key, space in array_spaces(env.observation_space).items()
        } | {ACTION: () if is_choice else (int(np.prod(env.action_space.shape or ())),)}
        self._sites = {name: Site(name, shape, "") for name, shape in shapes.items()}

    def site(self, name: str) -> Site:
        if name not in self._sites:
            raise InputError(
                f"{self.controller.info.name} is a controller, and has no site {name!r}. It has "
                f"only {' and '.join(self._sites)}."
            )
        return self._sites[name]

    def move(self, step: Step, keep: Collection[str] = (), edits: Mapping[str, Tap] = {}) -> Move:
        kept: dict[str, Tensor] = {}

        def tap(site: str, value: Values) -> Values:
            kept[site] = edits[site](value) if site in edits else value
            return kept[site]

        if isinstance(step.obs, dict):
            obs: Rows = {key: tap(f"{OBSERVATION}.{key}", part) for key, part in step.obs.items()}
        else:
            obs = tap(OBSERVATION, step.obs)
        action = tap(ACTION, self.controller.act(step._replace(obs=obs), self.batch))
        return Move(action, {site: kept[site] for site in keep})

    def values(self, step: Step, wanted: Mapping[str, RowIndex]) -> dict[str, Values]:
        if self.has_state or wanted.keys() != {ACTION}:
            return super().values(step, wanted)
        return {ACTION: self.move(step.only(wanted[ACTION])).action}

    def tell(self, step: Step, sent: Values, reward: Float[Tensor, " row"]) -> None:
        self.controller.tell(step, sent, reward, self.batch)


class NetworkRunner(Runner):
    """
    Args:
        policy: Fitted to its environment.
        sample: Whether it draws its actions.
        hooks: Besides those that are attached to it.
    """

    def __init__(self, policy: HookedMesaPolicy, sample: bool, hooks: HookList = ()) -> None:
        self.policy, self._samples = policy, sample
        self.has_state, self.needs_masks = bool(policy.memories()), policy.head.masked
        self._passing = policy.attachments_for(hooks)
        self._hooked = bool(self._passing) or policy.has_hooks
        self._memory: Float[Tensor, "row memory"] | None = None
        self._last: tuple[Step, Move, Mapping[str, Tap]] | None = None

    def site(self, name: str) -> Site:
        return self.policy.site(name)

    def can_skip_to(self, sites: Collection[str]) -> bool:
        """Whether a row's pass can begin or end at each of `sites`, and leave out the rest."""
        policy, spread = self.policy, self.policy.distribution
        # A deviation that depends on the state is computed from sites that a skip may leave out.
        branches = self._samples and isinstance(spread, Gaussian) and spread.branch is not None
        if policy.has_memory or self.follows_critic or self._hooked:
            return False
        return not (branches and set(sites) - {ACTION}) and all(map(policy.can_stop_at, sites))

    def _memory_at(self, step: Step) -> Float[Tensor, "row memory"] | None:
        if self._memory is None or self._last is None:
            return self.policy.first_memory(len(step.rows))
        places = self._last[0].places
        if len(step.places) == len(places):
            return self._memory
        return self._memory[torch.searchsorted(places, step.places)]

    def move(self, step: Step, keep: Collection[str] = (), edits: Mapping[str, Tap] = {}) -> Move:
        hooks = self.policy.hook_taps(self._passing) if self._hooked else {}
        kept: dict[str, Tensor] = {}

        def tap(site: str, value: Values) -> Values:
            for changes in (hooks, edits):
                if site in changes:
                    value = changes[site](value)
            if site in keep:
                kept[site] = value
            return value

        taps: dict[str, Tap] = {site: partial(tap, site) for site in (*hooks, *edits, *keep)}
        if self.policy.remembers_action:
            # `tell` may run this step again.
            taps = {site: Repeatable(each) for site, each in taps.items()}
        memory = self._memory_at(step) if self.has_state else None
        token = current_step.set(step)
        try:
            noise, obs = step.uniform if self._samples else None, self.policy.as_rows(step.obs)
            outcome = self.policy.run(
                obs, taps, memory, noise, step.mask, whole=self.follows_critic
            )
        finally:
            current_step.reset(token)
        move = Move(outcome.result, {site: kept[site] for site in keep}, memory)
        self._memory, self._last = outcome.memory, (step, move, taps)
        return move

    def tell(self, step: Step, sent: Values, reward: Float[Tensor, " row"]) -> None:
        if self.policy.is_told and self._memory is not None:
            self._memory = self.policy.told(self._memory, sent, reward)
        if self._last is None or not self.policy.remembers_action or self._memory is None:
            return
        seen, move, taps = self._last
        sent = sent.to(move.action.dtype)
        other = (sent != move.action).reshape(len(sent), -1).any(dim=1, keepdim=True)
        if other.any():
            obs, token = self.policy.as_rows(seen.obs), current_step.set(seen)
            try:
                told = self.policy.memory_after(sent, obs, move.memory, taps)
            finally:
                current_step.reset(token)
            assert told is not None
            self._memory = told.where(other, self._memory)

    def _advance(self, value: Rows, start: str, stop: str, step: Step, rows: RowIndex) -> Values:
        """From one site to a later one, for `rows` of the step."""
        noise = mask = None
        if stop == ACTION and (self._samples or step.mask is not None):
            own = step.only(rows)
            noise, mask = own.uniform if self._samples else None, own.mask
        return self.policy.run(value, {}, None, noise, mask, start, stop).result

    def _in_order(self, sites: Collection[str]) -> list[str]:
        return sorted(sites, key=lambda site: (self.policy.stops[site], site == ACTION))

    def values(self, step: Step, wanted: Mapping[str, RowIndex]) -> dict[str, Values]:
        if not wanted or not self.can_skip_to(wanted):
            return super().values(step, wanted)
        # Rows go up the network together, and each leaves at its own site.
        sites, found, start = self._in_order(wanted), {}, OBSERVATION
        rows = joined([wanted[site] for site in sites], step.rows.device)
        value = self.policy.as_rows(take(step.obs, rows))
        for site in sites:
            reached = self._advance(value, start, site, step, wanted[site])
            leaving = size(wanted[site])
            found[site], value, start = reached[:leaving], reached[leaving:], site
        return found

    def resume(self, step: Step, given: Mapping[str, tuple[RowIndex, Values]]) -> Values:
        """The actions, where some rows are `given` a whole site, and so need nothing before it."""
        sites, total, device = self._in_order(given), len(step.rows), step.rows.device
        parts = [given[site][0] for site in sites]
        carried: Rows | None = None
        if sum(map(size, parts)) < total:
            free = _others(joined(parts, device), total, device) if parts else slice(0, total)
            carried, parts = self.policy.as_rows(take(step.obs, free)), [free, *parts]
        order, start = joined(parts, device), OBSERVATION
        for site in dict.fromkeys([*sites, ACTION]):
            joining = [given[site][1]] if site in given else []
            if carried is not None:
                rows = (
                    slice(order.start, order.start + count(carried))
                    if isinstance(order, slice)
                    else order[: count(carried)]
                )
                joining.insert(0, self._advance(carried, start, site, step, rows))
            carried, start = joining[0] if len(joining) == 1 else torch.cat(joining), site
        assert isinstance(carried, Tensor)
        if isinstance(order, slice):
            return carried
        return torch.empty_like(carried).index_copy_(0, order, carried)


def check_can_sample(agent: HookedMesaPolicy | Controller) -> None:
    if isinstance(agent, HookedMesaPolicy):
        agent.require_distribution()
    elif not agent.can_sample:
        name = agent.info.name
        raise InputError(f"{name} has no distribution to draw from. Leave out {option('sample')}.")
