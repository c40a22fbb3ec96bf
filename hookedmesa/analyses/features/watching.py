"""What a site's coordinates make of it, over whole episodes that are never held at once."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from hookedmesa.directions.basis import Features
from hookedmesa.directions.dictionary import Dictionary
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.policy.sites import Site
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, mapped, take
from hookedmesa.stats.bootstrap import allowing_undefined, interval, resample_rows
from hookedmesa.stats.ratios import Estimate

EXAMPLES = 5
# Examples come from this many of the first episodes.
EXAMPLE_EPISODES = 256
_CODES_AT_ONCE = 2**22


def _in_parts(values: Float[Tensor, "row place unit"], features: int) -> tuple[Tensor, ...]:
    return tuple(values.split(1 + _CODES_AT_ONCE // (values.shape[1] * max(1, features))))


class Fidelity(Watcher):
    """For a single arm: how much of the site each of `coders` rebuilds, and what it uses."""

    def __init__(self, site: Site, coders: Mapping[str, Features], trial: Trial) -> None:
        self.site, self.sites, self.coders = site, [site.name], coders
        episodes, zeros = len(trial.seeds), torch.zeros(site.units, dtype=torch.float64)
        self._errors = {name: zeros.new_zeros(episodes) for name in coders}
        # By episode: how many places it had, and their summed values and squared lengths.
        self._places, self._squares = zeros.new_zeros(episodes), zeros.new_zeros(episodes)
        self._sums = zeros.new_zeros(episodes, site.units)
        # By feature: at how many places it was active, and its summed squared activation.
        self.firings = {name: torch.zeros_like(c.encode(zeros)) for name, c in coders.items()}
        self.energies = {name: counts.clone() for name, counts in self.firings.items()}

    @property
    def places(self) -> float:
        return float(self._places.sum())

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        values = self.site.by_unit(move.kept[self.site.name])[step.running]
        rows, exact = step.rows[step.running].cpu(), values.cpu().double()
        self._places[rows] += values.shape[1]
        self._sums[rows] += exact.sum(dim=1)
        self._squares[rows] += exact.square().sum(dim=(1, 2))
        for name, coder in self.coders.items():
            errors = []
            for part in _in_parts(values, len(self.firings[name])):
                codes = coder.encode(part)
                errors.append((coder.decode(codes) - part).square().sum(dim=(1, 2)))
                self.firings[name] += codes.count_nonzero(dim=(0, 1)).cpu()
                self.energies[name] += codes.square().sum(dim=(0, 1)).cpu()
            self._errors[name][rows] += torch.cat(errors).cpu()

    def variance_explained(self, name: str) -> Estimate:
        """With an interval from resampling episodes."""
        spread = self._squares - 2 * self._sums @ (mean := self._sums.sum(dim=0) / self.places)
        spread += self._places * mean.square().sum()
        rows = resample_rows(len(spread))
        with allowing_undefined():
            missed, total = (t.numpy()[rows].sum(axis=1) for t in (self._errors[name], spread))
            shares = np.where(
                total > 1e-12 * float(self._squares.sum()), 1 - missed / total, np.nan
            )
        return Estimate(float(shares[0]), *interval(shares, len(spread)))


class Example(NamedTuple):
    """`place` counts an image's positions row by row, or a sequence's tokens."""

    feature: int
    activation: float
    seed: int
    step: int
    place: int
    obs: Rows


class TopStates(Watcher):
    """For a single arm: the steps that excite each feature most, one to an episode."""

    def __init__(self, site: Site, dictionary: Dictionary, trial: Trial) -> None:
        self.site, self.sites, self.dictionary = site, [site.name], dictionary
        self.seeds, self.max_steps = trial.seeds[:EXAMPLE_EPISODES], trial.env.max_steps
        # For each episode and feature: its highest activation, and that one's moment and place.
        self._peaks = torch.zeros(len(self.seeds), dictionary.size)
        self._moments, self._where = torch.zeros(2, *self._peaks.shape, dtype=torch.int64)
        self._seen: dict[int, Rows] = {}

    def _leaders(self) -> Int[Tensor, "example feature"]:
        """The sort is stable, so that a step which has lost its place never comes back."""
        return self._peaks.argsort(dim=0, descending=True, stable=True)[:EXAMPLES]

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        watched = (step.running & (step.rows < len(self.seeds))).nonzero()[:, 0]
        if not len(watched):
            return
        values, rows = self.site.by_unit(move.kept[self.site.name])[watched], step.rows[watched]
        found = [
            self.dictionary.encode(p).max(dim=1) for p in _in_parts(values, len(self._peaks.T))
        ]
        peaks, where = (torch.cat(column).cpu() for column in zip(*found, strict=True))
        rows, peaks = rows.cpu(), peaks.float()
        higher, moments = peaks > self._peaks[rows], rows * self.max_steps + step.number
        for table, new in ((self._peaks, peaks), (self._where, where)):
            table[rows] = new.where(higher, table[rows])
        self._moments[rows] = moments[:, None].where(higher, self._moments[rows])

        leaders = self._leaders()
        wanted = self._moments.gather(0, leaders)[self._peaks.gather(0, leaders) > 0].unique()
        now = dict(zip(moments.tolist(), watched.tolist(), strict=True))
        self._seen = {
            moment: mapped(lambda part: part.to("cpu", copy=True), take(step.obs, [now[moment]]))
            if moment in now
            else self._seen[moment]
            for moment in wanted.tolist()
        }

    def examples(self) -> list[Example]:
        """By feature, counted from 1, and then by falling activation."""
        leaders = self._leaders()
        tables = (
            t.gather(0, leaders).T.tolist() for t in (self._peaks, self._moments, self._where)
        )
        found = []
        for feature, columns in enumerate(zip(*tables, strict=True), start=1):
            for peak, moment, place in zip(*columns, strict=True):
                if peak > 0:
                    row, step = divmod(moment, self.max_steps)
                    obs = self._seen[moment]
                    found.append(Example(feature, peak, self.seeds[row], step, place, obs))
        return found
