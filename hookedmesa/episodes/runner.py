"""One policy on the rows of a batch, with its memory carried from step to step."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.episodes.loop import Move
from hookedmesa.episodes.rows import joined, others, size
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.sites import ACTION, OBSERVATION
from hookedmesa.policy.step import RowIndex, Step, current_step
from hookedmesa.policy.trees import Rows, count, take
from hookedmesa.policy.wiring import Tap

Values = Shaped[Tensor, "row ..."]


class Runner:
    """
    Args:
        policy: It is fitted to the trial's environment.
        trial: Says whether it samples.
        hooks: Besides those that are attached to it.
        packed: Whether to use the faster kernels, which round a little differently.
        steady: Whether they must give a row the same action in any batch, in every environment.
    """

    def __init__(
        self,
        policy: HookedMesaPolicy,
        trial: Trial,
        hooks: HookList = (),
        packed: bool = True,
        steady: bool = False,
    ) -> None:
        policy = trial.fitted(policy)
        # A simulator may be chaotic, and takes longer than a narrow network anyway.
        self._packed, self._steady = packed, steady or trial.env.worker_rows is not None
        self.policy, self.samples = policy.packed(self._steady) if packed else policy, trial.sample
        # A critic runs only when it is tapped, but one with a memory may need to see every step.
        self.follows_critic = False
        self._passing = policy.attachments_for(hooks)
        self._hooked = bool(self._passing) or policy.has_hooks
        self._has_state = bool(policy.memories())
        self._memory: Float[Tensor, "row memory"] | None = None
        self._places: Tensor | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickled policy leaves its kernels behind, and would then round differently.
        vars(self).update(state)
        self.policy = self.policy.packed(self._steady) if self._packed else self.policy

    def can_skip_to(self, sites: Collection[str]) -> bool:
        """Whether a row's pass can begin or end at each of `sites`, and leave out the rest."""
        policy, spread = self.policy, self.policy.distribution
        # A deviation that depends on the state is computed from sites that a skip may leave out.
        branches = self.samples and isinstance(spread, Gaussian) and spread.branch is not None
        if (
            policy.has_memory
            or self.follows_critic
            or self._hooked
            or (branches and set(sites) - {ACTION})
        ):
            return False
        return all(map(policy.can_stop_at, sites))

    def _memory_at(self, step: Step) -> Float[Tensor, "row memory"] | None:
        if step.number == 0 or self._memory is None or self._places is None:
            return self.policy.first_memory(len(step.rows))
        if len(step.places) == len(self._places):
            return self._memory
        return self._memory[torch.searchsorted(self._places, step.places)]

    def move(self, step: Step, edits: Mapping[str, Tap], keep: Collection[str] = ()) -> Move:
        """The whole pass, on every row. With memory, call it once at each step.

        At a site, hooks come first, then the edit, and then the value is kept.
        """
        hooks = self.policy.hook_taps(self._passing) if self._hooked else {}
        kept: dict[str, Tensor] = {}

        def tap(site: str, value: Values) -> Values:
            for changes in (hooks, edits):
                if site in changes:
                    value = changes[site](value)
            if site in keep:
                kept[site] = value
            return value

        taps = {site: partial(tap, site) for site in (*hooks, *edits, *keep)}
        memory = self._memory_at(step) if self._has_state else None
        token = current_step.set(step)
        try:
            noise = step.uniform if self.samples else None
            obs = self.policy.as_rows(step.obs)
            outcome = self.policy.run(
                obs, taps, memory, noise, step.mask, whole=self.follows_critic
            )
        finally:
            current_step.reset(token)
        self._memory, self._places = outcome.memory, step.places
        return Move(outcome.result, kept, memory)

    def _advance(self, value: Rows, start: str, stop: str, step: Step, rows: RowIndex) -> Values:
        """From one site to a later one, for `rows` of the step."""
        noise = mask = None
        if stop == ACTION and (self.samples or step.mask is not None):
            own = step.only(rows)
            noise, mask = own.uniform if self.samples else None, own.mask
        return self.policy.run(value, {}, None, noise, mask, start, stop).result

    def _in_order(self, sites: Collection[str]) -> list[str]:
        return sorted(sites, key=lambda site: (self.policy.stops[site], site == ACTION))

    def values(self, step: Step, wanted: Mapping[str, RowIndex]) -> dict[str, Values]:
        """Each site for the rows that want it. With memory, call it once at each step."""
        if not self.can_skip_to(wanted) or not wanted:
            if not wanted and not self._has_state:
                return {}
            kept = self.move(step, {}, wanted).kept
            return {site: kept[site][rows] for site, rows in wanted.items()}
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
            free = others(joined(parts, device), total, device) if parts else slice(0, total)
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
        return (
            carried
            if isinstance(order, slice)
            else torch.empty_like(carried).index_copy_(0, order, carried)
        )
