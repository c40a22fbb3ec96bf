"""`failures` from top to bottom: run many episodes, sort the bad ends, and look back from each."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import default_steps, describe_run
from hookedmesa.analyses.failures.averting import Branching
from hookedmesa.analyses.failures.criteria import FailureSource, users_criterion
from hookedmesa.analyses.failures.history import History, history_of
from hookedmesa.analyses.failures.modes import Modes
from hookedmesa.analyses.failures.monitor import MONITOR_FILE
from hookedmesa.analyses.failures.result import FailureMode, FailuresResult, Shown
from hookedmesa.analyses.failures.signs import foretells_any_end, lead_up_of, start_of
from hookedmesa.analyses.failures.warning import warnings_for
from hookedmesa.analyses.rates import share_of
from hookedmesa.episodes.trial import TrialOptions, prepare_agents, seeds_from
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.reports.document import amounts, percent
from hookedmesa.stats.bootstrap import share_interval

USUAL_STEPS, FEWEST_STEPS, MOST_STEPS, EXAMPLES = 400_000, 1000, 20_000_000, 5
# Of the ways of failing.
MOST_BRANCHED = 3


def _nothing_found(history: History) -> str:
    count, trial, criterion = len(history.failed), history.trial, history.criterion
    readout, sign = trial.judged_on if trial.direction() else "return", trial.direction() or 1
    scores, late = history.endings.readouts[readout], history.endings.timed_out.mean()
    if criterion is not None:
        most = f"{100 * share_interval(0, count)[1]:.2g}%"
        said = f"It {criterion.verb} in none of {count:,} episodes, so in under {most} of all."
        is_odd = criterion.verb == "crashes" and late > 0.05
        return f"{said} But {percent(late)} of them run out of time." if is_odd else said
    low, high = amounts(scores.min(), scores.max())
    said = (
        f"No way of ending scores clearly worse than another, so no failure was found in {count:,} "
        f"episodes, whose {readout} "
    )
    if low == high:
        return f"{said}is always {low}."
    # Between two scores, with the digits that it takes: ties and rounding could leave none below.
    levels = np.unique(sign * scores)
    place = max(1, levels.searchsorted(np.quantile(sign * scores, 0.1)))
    below, above = levels[place - 1 : place + 1]
    rounded = (float(f"{(below + above) / 2:.{digits}g}") for digits in range(3, 18))
    level = next((each for each in rounded if below < each <= above), above)
    test = f"{readout}{'<' if sign > 0 else '>'}{sign * level:.15g}"
    worst = f"To study the worst {share_of(sign * scores < level)}, pass {option('failure', test)}."
    return f"{said}goes from {low} to {high}. {worst}"


def _looked_into(
    history: History, modes: Modes, steps: int
) -> tuple[list[FailureMode], list[Shown]]:
    """Each way of failing, with what foretells it and what averts it."""
    branching, found, shown = Branching(history, modes.criterion, steps), [], []
    for place, mode in enumerate(modes.found, start=1):
        members, words = mode.members, modes.words(mode)
        start, sign = start_of(history, members), lead_up_of(history, members)
        sign = None if sign and foretells_any_end(history, members, sign) else sign
        parts = [each and each.to_json(history.signals) for each in (start, sign)]
        parts.append(branching.averted(members) if place <= MOST_BRANCHED else None)
        said = f"In {percent(mode.share) if mode.share < 1 else 'all'} of the failures, {words}."
        said = " ".join([said, *(part["sentence"] for part in parts if part)])
        lengths, rate = history.lengths[members], float(members.mean())
        order = np.argsort(np.abs(lengths - np.median(lengths)), kind="stable")
        episodes = np.flatnonzero(members)[order]
        seeds = history.endings.seeds[episodes[:EXAMPLES]].tolist()
        ending = modes.ending(mode) if mode.rule else None
        found.append(FailureMode(mode.share, rate, said, seeds, mode.timed_out, ending, *parts))
        thresholds: dict[int, list[float]] = {}
        for clause in (*(mode.rule.clauses if mode.rule else ()), *([sign.clause] if sign else ())):
            thresholds.setdefault(clause.column, []).append(clause.threshold)
        title = f"Failure {place}: {words}"
        shown.append(Shown(title, episodes, thresholds, sign.steps if sign else 0))
    if trouble := branching.trouble:
        history.trial.notes.append(f"How late it can be averted is not fully known: {trouble}.")
    return found, shown


def _first_sign(modes: Sequence[FailureMode]) -> str:
    """That of the commonest way that has a rule, to follow the answer's first sentence."""
    named = [each for each in modes if each.ending]
    if not (first := (named or modes)[0]).lead_up:
        return ""
    said = first.lead_up["sentence"]
    is_only = first.share >= 0.9 or len(named) == 1
    return f" {said}" if is_only else f" In the commonest, t{said[1:]}"


def failures(
    policy: PolicySource,
    *,
    failure: FailureSource = None,
    false_alarms: float = 0.05,
    budget: int | None = None,
    **options: Unpack[TrialOptions],
) -> FailuresResult:
    """Find how a policy fails: how often, in which ways, what foretells each, and what averts it.

    It also fits a `monitor` that warns ahead.

    Args:
        policy: Whatever `evaluate` takes.
        failure: What counts as one: a test such as `return<100`, an entry of `info` such as
            `crashed` or `not is_success`, or a function of a `Trajectory`. By default, what is
            known of the task, or else the way of ending that scores clearly worst.
        false_alarms: The most of the sound episodes in which the monitor may ever raise its alarm.
        budget: About the most steps of whole episodes to run, and as many again for branches. By
            default 400,000, or fewer for slow simulators and large networks.
        **options: The environment and the first seeds, as for `Trial.of`. More seeds are added.

    Example:
        >>> failures(lambda obs: 1, env="CartPole-v1", budget=2000).modes[0].ending["condition"]
        'the pole falls to the left (pole angle drops below -0.209)'
    """
    if options.get("observations") is not None:
        raise InputError(f"Failures need {option('env')}: a recording shows no behaviour.")
    if not 0 < false_alarms < 1:
        raise InputError(f"{option('false_alarms')} is a share, such as 0.05, not {false_alarms}.")
    if budget is not None:
        check_count("The budget of steps", budget, FEWEST_STEPS, MOST_STEPS)
    trial, [agent] = prepare_agents([policy], options)
    trial.require_interval()
    trial, users = users_criterion(trial, failure)
    steps = budget or default_steps(agent, trial, USUAL_STEPS)
    history = history_of(agent, trial, users, steps, seeds_from(max(trial.seeds) + 1, trial.seeds))
    trial, endings, criterion = history.trial, history.endings, history.criterion
    columns = {"seed": trial.seeds, **endings.readouts, "failed": history.failed, "mode": 0}
    episodes, found, shown = pd.DataFrame(columns), list[FailureMode](), list[Shown]()
    warnings, files = None, {}
    if criterion is None or not history.failed.any():
        sentence = _nothing_found(history)
    else:
        modes = Modes.of(endings, criterion, trial, history.signals, history.table, history.owners)
        found, shown = _looked_into(history, modes, steps)
        sentence = modes.sentence() + _first_sign(found)
        for place, mode in enumerate(modes.found, start=1):
            episodes.loc[mode.members, "mode"] = place
        if isinstance(fitted := warnings_for(history, false_alarms), str):
            advice = f"A larger {option('budget')} may help."
            trial.notes.append(f"There is no monitor: {fitted}. {advice}")
        else:
            warnings = fitted
            try:
                files[MONITOR_FILE] = fitted.monitor.to_bytes()
            except InputError as error:
                trial.notes.append(f"The monitor is not saved with the run: {error}")
    run = describe_run([agent], trial, budget=steps, false_alarms=false_alarms)
    return FailuresResult(
        run, criterion, episodes, sentence, found, warnings, files, history, shown
    )
