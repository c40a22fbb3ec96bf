"""Following a training run through its checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.diff.budget import check_budget, seeds_from
from hookedmesa.analyses.diff.comparison import DiffPlan
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.diff.signals import UserSignal
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.timeline.order import change_at, in_training_order, unfolded
from hookedmesa.analyses.timeline.result import TimelineResult
from hookedmesa.analyses.watch.casting import each_alone, typical_replays
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.sweep import baseline
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.policy.names import distinct
from hookedmesa.progress import track
from hookedmesa.reports.document import amounts
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.drops import largest_drop


def _tables(
    names: Sequence[str],
    steps: Sequence[int | None],
    seeds: list[int],
    runs: Sequence[Readouts],
    readout: str,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    means = [mean_with_interval(run[readout]) for run in runs]
    labels = {
        "position": range(len(runs)),
        "checkpoint": names,
        "step": np.array(steps, dtype=object),
    }
    cells = pd.DataFrame(labels).assign(readout=readout)
    cells[["mean", "mean_low", "mean_high"]] = means
    episodes = [pd.DataFrame({"position": n, "seed": seeds} | run) for n, run in enumerate(runs)]
    return cells, pd.concat(episodes, ignore_index=True)


def timeline(
    checkpoints: PolicySource | Sequence[PolicySource],
    *,
    at: int | None = None,
    budget: int | None = None,
    signals: Mapping[str, UserSignal] | None = None,
    **options: Unpack[TrialOptions],
) -> TimelineResult:
    """Run each checkpoint of a training run, find the largest real drop, and explain it.

    Args:
        checkpoints: A training folder, or policies. Files are put in the order of their numbers.
        at: A training step. The change up to the first checkpoint from there on is explained in
            place of the largest drop. If the checkpoints have no numbers, it is a position.
        budget: As for `diff`.
        signals: As for `diff`.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> timeline(["small-reward", "small-signature-terminal"], seeds=4).change is None
        True
    """
    if options.get("observations") is not None:
        raise InputError(f"A timeline needs {option('env')}: a recording shows no behaviour.")
    trial, policies = prepare(unfolded(listed(checkpoints)), options)
    trial.require_interval()
    check_budget(budget, len(trial.seeds))
    policies, steps, notes = in_training_order(policies)
    change = None if at is None else change_at(steps, at)
    runs, trial = [], trial.taped()
    with track("Running checkpoints", len(policies)) as advance:
        for policy in policies:
            runs.append(baseline(policy, trial))
            advance(1)
    readout, names = trial.judged_on, distinct([policy.info.name for policy in policies])
    cells, episodes = _tables(names, steps, trial.seeds, runs, readout)
    sign = trial.direction() or 1
    change = change or largest_drop(sign * np.array([run[readout] for run in runs]))
    explanation = None
    if change is None:
        ends = [(policies[n], names[n], runs[n][readout]) for n in sorted({0, len(runs) - 1})]
        both, titles, scores = zip(*ends, strict=True)
        replays = typical_replays(trial, each_alone(both, titles, trial.seeds, scores))
        first, last = amounts(*cells["mean"].iloc[[0, -1]])
        opening = (
            f"No checkpoint is measurably worse on {readout} than an earlier one: the run goes "
            f"from {first} to {last}. To explain any one change, "
            f"name its step with {option('at', 'N')}."
        )
    else:
        labels = (
            names if len(set(steps) - {None}) < len(steps) else [f"checkpoint {n:,}" for n in steps]
        )
        before, after = (labels[place] for place in change)
        what = (
            "The change that was asked for"
            if at is not None
            else f"The largest real drop in {readout}"
        )
        opening = f"{what} is from {before} to {after}."
        pair = Pair.of(policies[change[0]], policies[change[1]], (before, after))
        # The seeds that picked the drop would make it look larger than it is.
        fresh = trial.on(islice(seeds_from(max(trial.seeds) + 1, trial.seeds), len(trial.seeds)))
        explanation = diff_pair(
            pair, replace(fresh, readout=readout), DiffPlan(budget, signals or {}, one_run=True)
        )
    run = describe_run(policies, trial, notes, at=at)
    shown = explanation.replays if explanation else replays
    return TimelineResult(run, readout, opening, cells, episodes, change, explanation, shown)
