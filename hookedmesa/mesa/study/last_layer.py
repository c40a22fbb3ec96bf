"""A pair's last hidden layer, patched as the study did: with a replayed donor, and no matching."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace import replayed_difference
from hookedmesa.directions.basis import Basis
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Replay
from hookedmesa.interventions.edits import Edit, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.mesa.field.names import BASIN_PREF
from hookedmesa.stats.patching import patch_success

# The side of the pair that is patched, in a rescue and in a break.
RECIPIENTS = (1, 0)
# Along the first axis, rescue and then break.
Successes = Float[np.ndarray, "2 arm seed"]


class LastLayer:
    def __init__(self, pair: Pair, trial: Trial) -> None:
        self.pair, self.trial = pair, trial
        self.site = pair.protected.site(pair.protected.hidden_layers[-1])

    @cached_property
    def episodes(self) -> list[Episodes]:
        return [record(side, self.trial, [self.site.name]) for side in self.pair.sides]

    @property
    def readouts(self) -> list[Float[np.ndarray, " seed"]]:
        return [run.readouts[BASIN_PREF] for run in self.episodes]

    @property
    def rows(self) -> list[Float[Tensor, "row unit"]]:
        """Each side's layer, at every step of its own episodes."""
        return [run.cache[self.site.name][run.alive] for run in self.episodes]

    @cached_property
    def components(self) -> Basis:
        """All of them, of the difference on these seeds."""
        return Basis(replayed_difference(self.pair, self.site, self.trial).principal_directions())

    def _successes(
        self, side: int, arms: Sequence[Sequence[Intervention]]
    ) -> Float[np.ndarray, "arm seed"]:
        runs = sweep(self.pair.sides[side], arms, self.trial, label="Running follow-on methods")
        patched = np.stack([run[BASIN_PREF] for run in runs])
        ends = np.broadcast_arrays(patched, self.readouts[side], self.readouts[1 - side])
        return patch_success(*ends)

    def patched(self, edits: Sequence[Edit], for_break: Sequence[Edit] = ()) -> Successes:
        """Each edit's patch success, seed by seed."""
        found = []
        for side, own in zip(RECIPIENTS, (edits, for_break or edits), strict=True):
            donor = Replay(self.episodes[1 - side])
            arms = [[Intervention(self.site.name, edit, donor)] for edit in own]
            found.append(self._successes(side, arms))
        return np.stack(found)

    def costs(
        self, basis: Basis | None, sets: Bool[Tensor, "arm unit"], levels: Sequence[Tensor] = ()
    ) -> Successes:
        """The success that is lost when each set is zeroed, after any patch with `basis`.

        With `levels`, a set is held at its side's levels instead.
        """
        # The first arm removes nothing. One intervention serves them all, which is far quicker.
        chosen, found = torch.cat([torch.zeros_like(sets[:1]), sets]).float(), []
        for side in RECIPIENTS:
            level = levels[side] if levels else torch.zeros(self.site.units)
            removal = Intervention(
                self.site.name,
                lambda value, marks, level=level: value + marks * (level - value),  # type: ignore[misc]
                lambda site, step: chosen[step.arms],
            )
            arm, donor = [removal], Replay(self.episodes[1 - side])
            if basis is not None:
                arm.insert(0, Intervention(self.site.name, ReplaceSubspace(basis), donor))
            successes = self._successes(side, [arm] * len(chosen))
            found.append(successes[:1] - successes[1:])
        return np.stack(found)

    def unit_costs(self, basis: Basis) -> Successes:
        return self.costs(basis, torch.eye(self.site.units, dtype=torch.bool))
