"""The share of episodes that fail."""

import numpy as np
from jaxtyping import Bool

from hookedmesa.reports.document import percent
from hookedmesa.stats.bootstrap import share_interval
from hookedmesa.stats.ratios import Estimate

RATE = "failure_rate"


def failure_columns(failed: Bool[np.ndarray, " episode"] | None) -> dict[str, float | None]:
    """The rate with its exact 95% interval. They are None where nothing tells failures apart."""
    if failed is None:
        return dict.fromkeys((RATE, f"{RATE}_low", f"{RATE}_high"))
    interval = share_interval(int(failed.sum()), len(failed))
    return {**Estimate(float(failed.mean()), *interval).columns(RATE)}


def share_of(failed: Bool[np.ndarray, " episode"]) -> str:
    return percent(float(failed.mean()))
