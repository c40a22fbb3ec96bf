"""Explaining the gap between any two policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Unpack

import numpy as np

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff import description
from hookedmesa.analyses.diff.bench import Bench
from hookedmesa.analyses.diff.budget import Budget, check_budget, default_budget, search_seeds
from hookedmesa.analyses.diff.explain import with_findings
from hookedmesa.analyses.diff.gap import Baselines
from hookedmesa.analyses.diff.pictures import Painter
from hookedmesa.analyses.diff.recorded import compare_actions
from hookedmesa.analyses.diff.result import DiffResult, Spent
from hookedmesa.analyses.diff.signals import Signals, UserSignal
from hookedmesa.analyses.diff.visits import Survey, Visits
from hookedmesa.analyses.diff.wording import Wording, amounts
from hookedmesa.analyses.pairs import SIDE_NAMES, Pair, PairSource, load_pair, prepare_pair
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.progress import track
from hookedmesa.stats.ratios import Estimate


@dataclass(frozen=True)
class DiffPlan:
    """The arguments of `diff`. With `only_weights`, no other kind of finding is searched."""

    budget: int | None = None
    signals: Mapping[str, UserSignal] = field(default_factory=dict)
    only_weights: bool = False


def _opening(words: Wording, means: Sequence[float], gap: Estimate, real: bool, seeds: int) -> str:
    ahead, behind = amounts(*means)
    if real:
        return f"{words.better} beats {words.worse} on {words.readout}, {ahead} against {behind}."
    missed = max(gap.high, -gap.low)
    reach = f"A gap of up to {amounts(missed)[0]} could have been missed." if missed else ""
    return (
        f"{words.better} and {words.worse} do not measurably differ on {words.readout} ({ahead} "
        f"and {behind}, over {seeds:,} seeds). {reach}"
    ).strip()


def _in_closed_loop(
    pair: Pair, trial: Trial, plan: DiffPlan, known: Sequence[Readouts] | None
) -> DiffResult:
    env, searched = trial.env, search_seeds(trial.seeds, plan.budget)
    surveys = [Survey(pair.sides, side, trial.on(searched)) for side in (0, 1)]
    totals = [survey.totals for survey in surveys]
    steps = np.array([each["steps"] for each in totals])
    total = plan.budget or default_budget(pair.sides, float(steps.mean()), len(trial.seeds))
    with track(f"Explaining the gap, in up to {total:,} episodes", total) as advance:
        budget = Budget(total, advance)
        budget.spend(steps.size, steps.sum())
        baselines = Baselines(pair.sides, trial, budget, searched, known)
        gaps = {n: float(np.subtract(*baselines.pooled(totals, n)).mean()) for n in env.judged}
        trial = replace(trial, readout=trial.readout or env.default_readout(gaps))
        readout, sign = trial.judged_on, -1.0 if trial.judged_on in env.lower_is_better else 1.0
        gap, real = baselines.settle_gap(totals, readout)
        better = int(sign * gap.value < 0)
        gap = gap if gap.value >= 0 else Estimate(-gap.value, -gap.high, -gap.low)
        order = slice(None, None, 1 - 2 * better)
        first, second = pair.sides[better], pair.sides[1 - better]
        ahead, behind = surveys[order]

        signals = Signals.of([*ahead.steps, *behind.steps], env.channel_names, plan.signals, first)
        visits = Visits.of(ahead, behind, signals)
        words = Wording(pair.names[better], pair.names[1 - better], readout, signals, env.max_steps)
        scores = baselines.pooled(totals, readout)
        means = float(scores[0].mean()), float(scores[1].mean())
        opening = _opening(words, list(means)[order], gap, real, len(scores[0]))
        described = [
            *description.endings(baselines.pooled(totals, "steps")[order], words),
            *description.reward_terms(ahead, behind, words),
        ]
        result = DiffResult(
            describe_run(pair.sides, trial, budget=total, search_seed_start=searched[0]),
            "no-gap",
            opening if real else f"{opening} {description.likeness(visits)}",
            *(pair.names, readout, better, means, gap, [], described, Spent(0, total, 0)),
            {"gap": partial(Painter(visits, words, [], {}).gap, scores[order])},
        )
        if real:
            held = description.concentration(sign * np.subtract(*scores[order]), words.worse)
            result = replace(result, description=[held] * env.repeats + described)
            bench = Bench((first, second), trial, sign, visits, budget)
            result = with_findings(result, bench, baselines, searched, words, plan.only_weights)
    return replace(result, spent=Spent(budget.spent, total, budget.steps))


def diff_pair(
    pair: Pair, trial: Trial, plan: DiffPlan, known: Sequence[Readouts] | None = None
) -> DiffResult:
    """For a pair and a trial from `prepare_pair`. `known` are its readouts on those seeds."""
    if isinstance(trial.env, RecordedObservations):
        return compare_actions(pair, trial, plan.signals)
    return _in_closed_loop(pair, trial, plan, known)


def diff(
    pair: PairSource,
    *,
    budget: int | None = None,
    signals: Mapping[str, UserSignal] | None = None,
    **options: Unpack[TrialOptions],
) -> DiffResult:
    """Find where one policy loses to another, by letting each act for the other.

    The two need only fit the same environment. Candidates are searched on one set of seeds, and
    the best few are scored on another.

    Args:
        pair: A tuple of two policies in either order, a bundled pair's name, or a `Pair`.
        budget: The most episodes to run. By default 1,200 to 3,200: fewer for long episodes and
            large networks.
        signals: More numbers to put thresholds on, by name. Each is a function of the `Step` that
            gives one for each row.
        **options: The environment, and the first seeds to score on, as for `Trial.of`.

    Example:
        >>> diff(("small-reward", "small-reward"), seeds=4).call
        'no-gap'
    """
    trial, ready = prepare_pair(load_pair(pair), options)
    check_budget(budget, len(trial.seeds))
    if ready.names == SIDE_NAMES and isinstance(pair, tuple):
        ready = replace(ready, names=("policy A", "policy B"))
    return diff_pair(ready, trial, DiffPlan(budget, signals or {}))
