"""Explaining the gap between any two policies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff import description
from hookedmesa.analyses.diff.budget import check_budget
from hookedmesa.analyses.diff.comparison import Comparison, DiffPlan, comparing
from hookedmesa.analyses.diff.explain import with_findings
from hookedmesa.analyses.diff.pictures import Painter
from hookedmesa.analyses.diff.recorded import compare_actions
from hookedmesa.analyses.diff.result import DiffResult, Spent
from hookedmesa.analyses.diff.signals import UserSignal
from hookedmesa.analyses.diff.viewing import both_alone
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.envs.record import Readouts
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.reports.document import amounts


def _gap_alone(pair: Pair, compared: Comparison) -> DiffResult:
    """The result before any search."""
    bench, words, better, gap = compared.bench, compared.words, compared.better, compared.gap
    scores = compared.readouts(words.readout)
    means = [float(each.mean()) for each in scores]
    ahead, behind = amounts(*means)
    described = [
        *description.endings(compared.readouts("steps"), words),
        *description.reward_terms(compared.surveys[better], compared.surveys[1 - better], words),
    ]
    if compared.is_real:
        readout = words.readout + " (less is better)" * (bench.sign < 0)
        opening = f"{words.better} beats {words.worse} on {readout}, {ahead} against {behind}."
        held = description.concentration(bench.sign * (scores[0] - scores[1]), words.worse)
        described = [held] * bench.trial.env.repeats + described
    else:
        missed = f"A gap of up to {amounts(gap.high)[0]} could have been missed. " * (gap.high > 0)
        opening = (
            f"{words.better} and {words.worse} do not measurably differ on {words.readout} "
            f"({ahead} and {behind}, over {len(scores[0]):,} seeds). {missed}"
            f"{description.likeness(bench.visits)}"
        )
    settings = {"budget": bench.budget.total, "search_seed_start": compared.searched[0]}
    return DiffResult(
        describe_run(pair.sides, bench.trial, (), (), **settings),
        "no-gap",
        opening,
        pair.names,
        words.readout,
        better,
        (means[better], means[1 - better]),
        gap,
        description=described,
        pictures={"gap": partial(Painter(bench.visits, words, [], {}).gap, scores)},
        replays=[both_alone(compared)],
    )


def diff_pair(
    pair: Pair, trial: Trial, plan: DiffPlan, known: Sequence[Readouts] | None = None
) -> DiffResult:
    """For a pair and a trial from `prepare_pair`. `known` are its readouts on those seeds."""
    if isinstance(trial.env, RecordedObservations):
        return compare_actions(pair, trial, plan.signals)
    with comparing(pair, trial.taped(), plan, known) as compared:
        result, budget = _gap_alone(pair, compared), compared.bench.budget
        if compared.is_real:
            result = with_findings(result, compared, plan)
    return replace(result, spent=Spent(budget.spent, budget.total, budget.steps))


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
        budget: The most episodes to run. By default 1,200 to 10,000: fewer for long episodes,
            large networks and clear gaps.
        signals: More numbers to put thresholds on, by name. Each is a function of the `Step` that
            gives one for each row.
        **options: The environment, and the first seeds to score on, as for `Trial.of`.

    Example:
        >>> diff(("small-reward", "small-reward"), seeds=4).call
        'no-gap'
    """
    trial, ready = prepare_pair(load_pair(pair), options)
    check_budget(budget, len(trial.seeds))
    return diff_pair(ready, trial, DiffPlan(budget, signals or {}))
