"""What an edit does to a policy's readouts, against the same seeds without it."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.trial import Trial
from hookedmesa.reports.document import with_interval
from hookedmesa.stats.bootstrap import ROUNDING, allowing_undefined, mean_with_interval
from hookedmesa.stats.ratios import ALPHA, Estimate, critical_t, t_statistic


def _changes(edited: Readouts, baseline: Readouts, name: str) -> Float[np.ndarray, " episode"]:
    """Less the episodes that failed, whose readouts are NaN."""
    changes = edited[name] - baseline[name]
    return np.asarray(changes[np.isfinite(changes)])


def effect_columns(edited: Readouts, baseline: Readouts, trial: Trial) -> dict[str, float]:
    """`effect` is the paired change in the trial's readout. Each judged one has columns too."""
    judged, columns = trial.env.judged, dict[str, float]()
    for prefix, name in {"effect": trial.judged_on, **{f"effect_{n}": n for n in judged}}.items():
        changes = _changes(edited, baseline, name)
        estimate = mean_with_interval(changes) if len(changes) > 1 else (math.nan,) * 3
        columns |= Estimate(*estimate).columns(prefix)
    with allowing_undefined():
        return columns | {f"mean_{name}": float(np.nanmean(edited[name])) for name in judged}


def tested_columns(
    edited: Readouts, baseline: Readouts, trial: Trial, among: int
) -> dict[str, float]:
    """`effect_columns`; how many episodes the edit `failed`; and whether the effect `is_clear`
    of rounding, and of chance when it is one `among` so many."""
    name, columns = trial.judged_on, effect_columns(edited, baseline, trial)
    changes = _changes(edited, baseline, name)
    rounding = ROUNDING * np.nanmean(np.abs(baseline[name]))
    is_clear = excludes_zero(columns) and abs(columns["effect"]) > rounding
    if is_clear and among > 1:
        is_clear = abs(t_statistic(changes)) > critical_t(len(changes), ALPHA / among)
    failed = int(np.isfinite(baseline[name]).sum()) - len(changes)
    return columns | {"is_clear": bool(is_clear), "failed": failed}


def excludes_zero(row: Any) -> bool:
    return bool(row["effect_low"] > 0 or row["effect_high"] < 0)


def effect_text(row: Any) -> str:
    """For a table, from a row of `tested_columns`."""
    failed = f" ({row['failed']:.0f} failed)" if row["failed"] else ""
    return with_interval(row, "effect", 3) + failed


def failure_text(deed: str, row: Any, seeds: object, others: int) -> str:
    """Of an edit under which episodes failed, and of how many `others` did the same."""
    also = f", and some fail under {others} more" if others else ""
    return (
        f"{deed} makes {row['failed']:.0f} of {seeds} episodes fail or reach NaN{also}. Effects "
        "are measured on the other episodes."
    )
