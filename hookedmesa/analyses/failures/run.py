"""`failures` from top to bottom: run many episodes, sort the bad ends, and look back from each."""

from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import default_steps, describe_run
from hookedmesa.analyses.failures.averting import Branching
from hookedmesa.analyses.failures.criteria import FailureSource, users_criterion
from hookedmesa.analyses.failures.history import History, history_of
from hookedmesa.analyses.failures.modes import Mode, Modes
from hookedmesa.analyses.failures.monitor import MONITOR_FILE
from hookedmesa.analyses.failures.pictures import (
    levels_of,
    plot_lined_up,
    plot_warnings,
    replays_of,
)
from hookedmesa.analyses.failures.result import FailureMode, FailuresResult, Json
from hookedmesa.analyses.failures.signs import lead_up_of, start_of
from hookedmesa.analyses.failures.warning import warnings_for
from hookedmesa.episodes.trial import TrialOptions, prepare_agents, seeds_from
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import amounts, percent
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import share_interval

USUAL_STEPS, FEWEST_STEPS, MOST_STEPS, EXAMPLES = 400_000, 1000, 20_000_000, 5
# Ways of failing: those that are branched from, and those that the viewer plays.
MOST_BRANCHED, MOST_WATCHED = 3, 8


def _nothing_found(history: History) -> str:
    count, readout, criterion = len(history.failed), history.trial.judged_on, history.criterion
    scores, late = history.endings.readouts[readout], history.endings.timed_out.mean()
    if criterion is not None:
        most = percent(share_interval(0, count)[1])
        said = f"It {criterion.verb} in none of {count:,} episodes, so in under {most} of all."
        is_odd = criterion.verb == "crashes" and late > 0.05
        return f"{said} But {percent(late)} of them run out of time." if is_odd else said
    direction = history.trial.direction() or 1
    [level] = amounts(float(np.quantile(scores, 0.5 - 0.4 * direction)))
    test = f"{readout}{'<' if direction > 0 else '>'}{level.replace(',', '')}"
    low, high = amounts(scores.min(), scores.max())
    return (
        f"No way of ending scores clearly worse than another, so no failure was found in {count:,} "
        f"episodes, whose {readout} goes from {low} to {high}. To study the worst tenth, pass "
        f"{option('failure', test)}."
    )


def _described(modes: Modes, mode: Mode, seeds: list[int], *parts: Json | None) -> FailureMode:
    said = [f"In {percent(mode.share) if mode.share < 1 else 'all'} of the failures,"]
    said += [f"{modes.words(mode)}.", *(part["sentence"] for part in parts if part)]
    ending, rate = modes.ending(mode) if mode.rule else None, float(mode.members.mean())
    return FailureMode(mode.share, rate, " ".join(said), seeds, mode.timed_out, ending, *parts)


def _explained(history: History, false_alarms: float, steps: int) -> FailuresResult:
    """It has no run as yet, and its notes go into the trial."""
    trial, endings, criterion = history.trial, history.endings, history.criterion
    columns = {"seed": trial.seeds, **endings.readouts, "failed": history.failed, "mode": 0}
    answer = partial(FailuresResult, Run(), criterion, episodes := pd.DataFrame(columns))
    if criterion is None or not history.failed.any():
        return answer(_nothing_found(history), replays=replays_of(history, [], None))
    modes = Modes.of(endings, criterion, trial, history.signals, history.table, history.owners)
    branching, found, shown, pictures = Branching(history, criterion, steps), [], [], Figures()
    for place, mode in enumerate(modes.found, start=1):
        start, sign = start_of(history, mode.members), lead_up_of(history, mode.members)
        averted = branching.averted(mode.members) if place <= MOST_BRANCHED else None
        lengths = history.lengths[mode.members]
        typical = np.argsort(np.abs(lengths - np.median(lengths)), kind="stable")
        seeds = endings.seeds[mode.members][typical].tolist()
        signs = (each and each.to_json(history.signals) for each in (start, sign))
        found.append(_described(modes, mode, seeds[:EXAMPLES], *signs, averted))
        title = f"Failure {place}: {modes.words(mode)}"
        pictures[f"failure-{place}"] = partial(plot_lined_up, history, mode, sign, title)
        shown.append((seeds, modes.words(mode), levels_of(mode, sign)))
        episodes.loc[mode.members, "mode"] = place
    if branching.trouble:
        trial.notes.append(f"How late it can be averted is not fully known: {branching.trouble}.")
    warnings, files = None, {}
    if isinstance(fitted := warnings_for(history, false_alarms), str):
        trial.notes.append(f"There is no monitor: {fitted}. A larger {option('budget')} may help.")
    else:
        warnings, pictures["warnings"] = fitted, partial(plot_warnings, fitted)
        try:
            files[MONITOR_FILE] = fitted.monitor.to_bytes()
        except InputError as error:
            trial.notes.append(f"The monitor is not saved with the run: {error}")
    sentence, first = modes.sentence(), next((each for each in found if each.ending), found[0])
    if first.lead_up:
        is_only = first.share >= 0.9 or sum(each.ending is not None for each in found) == 1
        sign_words = first.lead_up["sentence"]
        sentence += f" {sign_words}" if is_only else f" In the commonest, t{sign_words[1:]}"
    replays = replays_of(history, shown[:MOST_WATCHED], warnings.monitor if warnings else None)
    return answer(sentence, found, warnings, files, pictures, replays)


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
    result = _explained(history, false_alarms, steps)
    run = describe_run([agent], history.trial, budget=steps, false_alarms=false_alarms)
    return replace(result, run=run)
