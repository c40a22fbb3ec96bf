"""What an edit does to a policy's readouts, against the same seeds without it."""

import math
from typing import Any

from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial
from hookedmesa.reports.document import with_interval
from hookedmesa.stats.bootstrap import mean_with_interval


def estimate_text(row: Any, column: str) -> str:
    """A row's `column` and its interval, to three digits on any scale."""
    sizes = [abs(row[column + part]) for part in ("", "_low", "_high")]
    largest = max((size for size in sizes if math.isfinite(size)), default=0)
    return with_interval(row, column, min(max(2, 2 - math.floor(math.log10(largest or 1))), 12))


def effect_columns(edited: Readouts, baseline: Readouts, trial: Trial) -> dict[str, float]:
    """`effect` is the paired change in the trial's readout. Each judged one has columns too."""
    judged, columns = trial.env.judged, dict[str, float]()
    for prefix, name in {"effect": trial.judged_on, **{f"effect_{n}": n for n in judged}}.items():
        estimate, low, high = mean_with_interval(edited[name] - baseline[name])
        columns |= {prefix: estimate, f"{prefix}_low": low, f"{prefix}_high": high}
    return columns | {f"mean_{name}": float(edited[name].mean()) for name in judged}
