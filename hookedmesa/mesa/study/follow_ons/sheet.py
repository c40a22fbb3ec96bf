"""The rows of the follow-on table, and the statistics that fill them."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hookedmesa.reports.json_text import json_text
from hookedmesa.stats.bootstrap import allowing_undefined, interval, resample_rows

WAYS = ("rescue", "break")
Published = float | tuple[float, float] | None


class Resampled(NamedTuple):
    """A statistic of `seeds` episodes, along the last axis for them and for their resamples."""

    draws: Float[np.ndarray, "*batch draw"]
    seeds: int

    @staticmethod
    def medians(values: Float[np.ndarray, "*batch seed"]) -> "Resampled":
        seeds = values.shape[-1]
        with allowing_undefined():
            return Resampled(np.nanmedian(values[..., resample_rows(seeds)], axis=-1), seeds)

    @staticmethod
    def means(values: Float[np.ndarray, "*batch seed"]) -> "Resampled":
        seeds = values.shape[-1]
        with allowing_undefined():
            return Resampled(np.nanmean(values[..., resample_rows(seeds)], axis=-1), seeds)

    def like(self, draws: Float[np.ndarray, "*batch draw"]) -> "Resampled":
        return Resampled(draws, self.seeds)


class Sheet:
    """Collects rows. Method 0 is the whole layer, which the others are measured against."""

    def __init__(self, pair: str = "main") -> None:
        self.pair, self.rows = pair, list[dict[str, object]]()

    def add(
        self,
        method: int,
        statistic: str,
        found: Resampled | float | Float[np.ndarray, " 2"],
        published: Published = None,
        control: bool = False,
    ) -> None:
        """One figure, or one for rescue and one for break. Only a `Resampled` has an interval."""
        seeds = found.seeds if isinstance(found, Resampled) else 0
        draws = found.draws if isinstance(found, Resampled) else np.asarray(found)[..., None]
        ways = WAYS if draws.ndim == 2 else ("",)
        theirs = np.broadcast_to(math.nan if published is None else published, len(ways))
        for way, own, figure in zip(ways, np.atleast_2d(draws), theirs, strict=True):
            low, high = interval(own.astype(float), seeds)
            self.rows.append(
                {"method": method, "pair": self.pair, "statistic": statistic, "control": control}
                | {"direction": way, "published": figure, "value": own[0]}
                | {"value_low": low, "value_high": high, "seeds": seeds or None}
            )

    def control(
        self, method: int, statistic: str, found: Resampled | float | Float[np.ndarray, " 2"]
    ) -> None:
        self.add(method, statistic, found, control=True)

    def text(self) -> str:
        return json_text(self.rows)


def typical(values: Float[np.ndarray, "2 arm seed"]) -> Resampled:
    """Each direction's median over seeds, averaged over the arms."""
    medians = Resampled.medians(values)
    return medians.like(medians.draws.mean(axis=1))
