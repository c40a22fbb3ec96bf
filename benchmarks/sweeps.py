"""The same three sweeps, through hookedmesa and through a straightforward loop with hooks.

Each runs the same episodes, and gives the terminal alignment of every cell and seed in the same
order. A pair of whole layers equals its deeper layer, so none runs those.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from benchmarks.hook_libraries import Hooks, PlainActor, torch_hooks
from hookedmesa import Basis, Intervention, Live, ReplaceSubspace, ShadowField, Trial, sweep
from hookedmesa.analyses.pairs import Pair, load_pair
from hookedmesa.analyses.patch.run import audited_sweep, roles
from hookedmesa.analyses.subspace import DEFAULT_RANKS
from hookedmesa.matching.symmetry import apply_relabelling
from hookedmesa.matching.weights import Matching, matchings_of
from hookedmesa.mesa.patching.run import registered_sweep
from hookedmesa.stats.patching import DIRECTIONS

FIELD, READOUT = ShadowField(), "terminal_alignment"


class Job:
    """What every contender is given. The matching and the bases are found beforehand."""

    def __init__(self, pair: str, seeds: int) -> None:
        self.pair, self.trial = load_pair(pair), Trial.of(seeds=seeds)
        self.seeds = self.trial.seeds
        self.layers = self.pair.protected.hidden_layers
        width = self.pair.protected.width(self.layers[-1])
        self.bases = [Basis.random(width, rank) for rank in DEFAULT_RANKS]

    @cached_property
    def matching(self) -> Matching:
        return matchings_of(*self.pair.sides)[0]

    @cached_property
    def matched(self) -> Pair:
        relabelled = apply_relabelling(self.pair.collapsed, self.matching.layers)
        return replace(self.pair, collapsed=relabelled)


class Ours:
    def __init__(self, job: Job) -> None:
        self.job = job

    def registered(self) -> np.ndarray:
        measured = registered_sweep(self.job.pair, self.job.layers, self.job.trial)
        baselines, cells = (measured.first, measured.second), measured.patched
        self.donor_steps = sum(run["steps"].sum() for run in baselines)
        single = [cell for cell in cells if "+" not in cell.layer]
        return np.array([cells[c][READOUT] for d in DIRECTIONS for c in single if c.direction == d])

    def audited(self) -> np.ndarray:
        cells = audited_sweep(self.job.pair, [self.job.matching], self.job.trial)
        return np.array([cells[c][READOUT] for d in DIRECTIONS for c in cells if c.direction == d])

    def ranks(self) -> np.ndarray:
        job, runs = self.job, []
        for _, recipient, donor in roles(*job.matched.sides):
            edits, live = map(ReplaceSubspace, job.bases), Live(donor)
            runs += sweep(
                recipient, [[Intervention(job.layers[-1], e, live)] for e in edits], job.trial
            )
        return np.array([run[READOUT] for run in runs])


@dataclass
class _Clock:
    step: int = 0


class Loop:
    """Baselines once, one condition, a full forward pass at each step, and one cell at a time."""

    def __init__(self, job: Job, library: Callable) -> None:
        self.job, self.library, self.clock = job, library, _Clock()
        self.sites = [int(layer.partition(".")[2]) for layer in job.layers]
        protected, collapsed = map(PlainActor, job.pair.sides)
        self.roles = [(collapsed, protected), (protected, collapsed)]

    @cached_property
    def matched_roles(self) -> list[tuple[PlainActor, PlainActor]]:
        protected, matched = self.roles[0][1], PlainActor(self.job.matched.collapsed)
        return [(matched, protected), (protected, matched)]

    def _episodes(self, act: Callable[[Tensor], Tensor], seeds: list[int]) -> dict[str, Tensor]:
        batch, self.clock.step = FIELD.start(seeds, torch.device("cpu")), 0
        while batch.running.any():
            batch.step(act(batch.observe().float()))
            self.clock.step += 1
        return batch.readouts()

    def _hooked(self, actor: PlainActor, hooks: Hooks, seeds: list[int]) -> dict[str, Tensor]:
        with self.library(actor, hooks) as forward:
            return self._episodes(forward, seeds)

    def _recorded(self, donor: PlainActor, seeds: list[int]) -> Hooks:
        """Hooks that replay each of the donor's layers."""
        record: dict[int, list[Tensor]] = {site: [] for site in self.sites}
        last = (
            self._hooked(donor, {site: steps.append for site, steps in record.items()}, seeds)[
                "steps"
            ]
            - 1
        )
        rows, tables = (
            torch.arange(len(seeds)),
            {site: torch.stack(record.pop(site)) for site in self.sites},
        )
        return {
            site: lambda _, table=table: table[last.clamp(max=self.clock.step), rows]
            for site, table in tables.items()
        }

    def registered(self, seeds: list[int] | None = None) -> np.ndarray:
        seeds, layers = seeds or self.job.seeds, []
        for recipient, donor in self.roles:
            replay = self._recorded(donor, seeds)
            layers += [self._hooked(recipient, {s: replay[s]}, seeds) for s in self.sites]
        return np.array([run[READOUT].numpy() for run in layers])

    def _live(
        self, recipient: PlainActor, donor: PlainActor, site: int, edit: Callable
    ) -> np.ndarray:
        donated: list[Tensor] = []
        with (
            self.library(donor, {site: donated.append}) as run_donor,
            self.library(
                recipient, {site: lambda value: edit(value, donated.pop())}
            ) as run_recipient,
        ):

            def act(obs: Tensor) -> Tensor:
                run_donor(obs)
                return run_recipient(obs)

            return self._episodes(act, self.job.seeds)[READOUT].numpy()

    def audited(self) -> np.ndarray:
        return np.array(
            [
                self._live(*sides, site, lambda _, given: given)
                for sides in self.matched_roles
                for site in self.sites
            ]
        )

    def ranks(self) -> np.ndarray:
        edits = [
            lambda h, given, q=basis.directions: h + (given - h) @ q @ q.T
            for basis in self.job.bases
        ]
        return np.array(
            [
                self._live(*sides, self.sites[-1], edit)
                for sides in self.matched_roles
                for edit in edits
            ]
        )


if __name__ == "__main__":
    with torch.no_grad():
        print(Loop(Job(sys.argv[1], int(sys.argv[2])), torch_hooks).registered().mean(axis=1))
