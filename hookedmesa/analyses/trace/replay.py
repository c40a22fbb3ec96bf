"""Observations from the fitting episodes, shown again clean and corrupted, without a simulator.

The network's output stands in for behaviour here: the logits, or the action before it is squashed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.trace.restoring import Restorer, Units, by_site
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.policy.heads import MASKED_LOGIT
from hookedmesa.policy.sites import Site, per_unit
from hookedmesa.policy.trees import Rows, concatenated, take

# Of the widest site: in the whole sample, and in one pass over copies of it.
SAMPLE_VALUES, PASS_VALUES = 2**21, 2**23
STATES, EPISODES, MOST_STEPS = (48, 384), (4, 32), 1024
_THINNING_STREAM = 2
# Given the step's position and the site's value.
TimedTap = Callable[[int, Tensor], Tensor]
Outputs = Float[Tensor, "step sampled output"]


def tiled(values: Shaped[Tensor, "row ..."], copies: int) -> Shaped[Tensor, "all ..."]:
    return values.repeat(copies, *[1] * (values.ndim - 1))


class StateSample:
    """Half comes from clean episodes and half from corrupted ones. A policy with memory gets
    whole episodes, one to a row. Any other gets single states, as rows of one step.

    Attributes:
        clean: Each site's values at each step, as `corrupted` has them under the corruption.
        gap: The clean output less the corrupted one.
    """

    def __init__(self, restorer: Restorer, sites: Sequence[Site]) -> None:
        # An epsilon-greedy policy's logits have no gradient, where its action values do.
        self.policy, self.sites = restorer.policy.variant(distribution=None), sites
        widest = max(site.size for site in restorer.policy.sites.values())
        trial, steps, share = restorer.trial, restorer.trial.env.max_steps, 1.0
        if self.policy.has_memory:
            room = 8 * SAMPLE_VALUES // widest
            steps = max(2, min(int(restorer.lengths.max()), MOST_STEPS, room // EPISODES[0]))
            trial = trial.on(trial.seeds[: max(EPISODES[0], min(room // steps, EPISODES[1])) // 2])
        else:
            share = max(STATES[0], min(SAMPLE_VALUES // widest, STATES[1])) / restorer.lengths.sum()
        sample = StepSample(share=share, stream=_THINNING_STREAM, steps=steps)
        arms = [[], restorer.corrupting]
        sweep(restorer.policy, arms, trial, watchers=[sample], label="Collecting states")
        numbers, rows, clean_obs, self._corrupted_obs, self._masks = concatenated(
            [
                (
                    torch.full_like(s.places, s.number),
                    s.places,
                    s.obs,
                    restorer.corruption(s),
                    s.mask,
                )
                for s, *_ in sample.entries
            ]
        )
        entries = torch.arange(len(rows), device=rows.device)
        if not self.policy.has_memory:
            numbers, rows = torch.zeros_like(entries), entries
        table = entries.new_full((int(numbers.max()) + 1, int(rows.max()) + 1), -1)
        table[numbers, rows] = entries
        self._alive, self._table = table >= 0, table.clamp(min=0)
        self.copies_at_once = max(1, PASS_VALUES // (table.numel() * widest))
        self.clean, self._clean_output = self._cached(clean_obs)
        self.corrupted, output = self._cached(self._corrupted_obs)
        self.gap = self._clean_output - output

    @torch.no_grad()
    def _cached(self, obs: Rows) -> tuple[dict[str, list[Tensor]], Outputs]:
        kept: dict[str, list[Tensor]] = {site.name: [] for site in self.sites}

        def keep(site: str, _: int, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
            kept[site].append(value.clone())
            return value

        return kept, self.outputs({site: partial(keep, site) for site in kept}, 1, obs)

    def outputs(
        self, taps: Mapping[str, TimedTap], copies: int, obs: Rows | None = None
    ) -> Outputs:
        """On `copies` of the corrupted sample, one after another. Zero once an episode is over."""
        policy, given = self.policy, self._corrupted_obs if obs is None else obs
        memory, found = policy.first_memory(copies * self._table.shape[1]), []
        for number, entries in enumerate(self._table.repeat(1, copies)):
            seen, mask = take((given, self._masks), entries)
            timed = {site: partial(tap, number) for site, tap in taps.items()}
            outcome = policy.run(policy.as_rows(seen), timed, memory)
            assert outcome.centre is not None
            memory = outcome.memory
            found.append(self._centred(outcome.centre.flatten(1), mask))
        return torch.stack(found) * self._alive.repeat(1, copies)[..., None]

    def _centred(
        self, output: Float[Tensor, "row output"], mask: Tensor | None
    ) -> Float[Tensor, "row output"]:
        """A shift that is common to the allowed logits of a choice chooses nothing."""
        if self.policy.head.kind != "argmax":
            return output
        # Some networks rule out an action themselves, with a vast negative logit.
        possible = output > MASKED_LOGIT / 100
        allowed = (possible if mask is None else possible & mask).to(output)
        output = output.masked_fill(~possible, 0)
        sizes = self.policy.head.sizes or [output.shape[1]]
        groups = zip(output.split(sizes, 1), allowed.split(sizes, 1), strict=True)
        return torch.cat(
            [a * (g - (a * g).sum(1, True) / a.sum(1, True).clamp(min=1)) for g, a in groups], 1
        )

    @torch.no_grad()
    def fidelity(self, sets: Sequence[Units]) -> list[float]:
        """How near each set's restoration brings the output to the clean one: 1 at it, 0 as far
        off as the corrupted one, and below 0 further. Overshooting counts against it."""
        distances, rows = [], self._table.shape[1]
        for first in range(0, len(sets), self.copies_at_once):
            block = [by_site(units) for units in sets[first : first + self.copies_at_once]]
            taps: dict[str, TimedTap] = {}
            for site in (s for s in self.sites if any(s.name in units for units in block)):
                chosen = self._alive.new_zeros(len(block), site.units)
                for row, units in zip(chosen, block, strict=True):
                    row[units.get(site.name, [])] = True
                gate = per_unit(site, chosen.repeat_interleave(rows, dim=0))
                taps[site.name] = partial(self._restored, site.name, gate, len(block))
            outputs = self.outputs(taps, len(block)).unflatten(1, (len(block), rows))
            distances += (outputs - self._clean_output[:, None]).norm(dim=3).sum((0, 2)).tolist()
        whole = float(self.gap.norm(dim=2).sum())
        return [1 - distance / whole if whole else 0.0 for distance in distances]

    def _restored(self, site: str, gate: Tensor, copies: int, number: int, value: Tensor) -> Tensor:
        return torch.where(gate, tiled(self.clean[site][number], copies), value)
