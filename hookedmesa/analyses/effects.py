"""What an edit does to a policy's readouts, against the same seeds without it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.directions import Directions
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.document import with_interval
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import ROUNDING, allowing_undefined, mean_with_interval
from hookedmesa.stats.ratios import ALPHA, Estimate, differs


def run_edits(
    policy: HookedMesaPolicy,
    edits: Iterable[tuple[str, Sequence[Intervention]]],
    trial: Trial,
    label: str,
) -> list[Readouts]:
    """An episode that fails gets NaN, and a note with its seed and the words beside its edit."""
    arms = [Arm(interventions=edit, name=f"{policy.info.name} {words}") for words, edit in edits]
    return sweep(policy, arms, trial, tolerant=True, label=label)


def describe_edits(
    finder: Directions, trial: Trial, notes: Iterable[str], **settings: object
) -> Run:
    """For edits that `finder` fitted, and `trial` scored."""
    settings |= {"readout": trial.judged_on, "fit_seed_start": finder.trial.seeds[0]}
    return describe_run(finder.policies, trial, notes, finder.files, **settings)


def effect_columns(
    edited: Readouts, unedited: Readouts, trial: Trial, among: int = 1
) -> dict[str, float]:
    """`effect` is the paired change in the trial's readout, and each judged one has columns too.
    It `is_clear` if it is neither rounding, nor chance for one `among` so many. It leaves out the
    episodes that `failed`."""
    main, judged, columns = trial.judged_on, trial.env.judged, dict[str, float]()
    ran = np.isfinite(edited[main])
    for prefix, name in {"effect": main, **{f"effect_{n}": n for n in judged}}.items():
        changes = (edited[name] - unedited[name])[np.isfinite(edited[name])]
        estimate = mean_with_interval(changes) if len(changes) > 1 else (math.nan,) * 3
        columns |= Estimate(*estimate).columns(prefix)
    with allowing_undefined():
        columns |= {f"mean_{name}": float(np.nanmean(edited[name])) for name in judged}
    rounding = ROUNDING * np.abs(unedited[main]).mean()
    is_clear = excludes_zero(columns) and abs(columns["effect"]) > rounding
    if is_clear and among > 1:
        is_clear = differs(unedited[main][ran], edited[main][ran], ALPHA / among)
    return columns | {"is_clear": bool(is_clear), "failed": int((~ran).sum())}


def excludes_zero(row: Any) -> bool:
    return bool(row["effect_low"] > 0 or row["effect_high"] < 0)


def effect_text(row: Any) -> str:
    """For a table, from a row of `effect_columns`."""
    failed = f" ({row['failed']:.0f} failed)" if row["failed"] else ""
    return with_interval(row, "effect", 3) + failed


def failure_text(deed: str, failed: float, seeds: object, others: int = 0) -> str:
    """Of an edit under which episodes failed, and of how many `others` did the same."""
    also = f", and some fail under {others} more" if others else ""
    said = f"{deed} makes {failed:.0f} of {seeds} episodes fail or reach NaN{also}."
    return said if failed == seeds and not others else f"{said} Effects leave those episodes out."
