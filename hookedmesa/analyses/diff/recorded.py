"""On a recording nothing can be handed over, so this says only where the actions disagree."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff.candidates import Rule
from hookedmesa.analyses.diff.description import likeness
from hookedmesa.analyses.diff.finding import Finding
from hookedmesa.analyses.diff.pictures import Painter
from hookedmesa.analyses.diff.proposals import Proposer
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.signals import Signals, UserSignal
from hookedmesa.analyses.diff.visits import Survey, Visits
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.analyses.pairs import Pair
from hookedmesa.episodes.trial import Trial
from hookedmesa.reports.canvas import panels
from hookedmesa.reports.document import percent
from hookedmesa.stats.ratios import mean_estimate, ratio_estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_RULES = 3
NOT_BEHAVIOUR = (
    "This is not behaviour: on a recording, actions change nothing, so it cannot show which policy "
    "is better, or whether a disagreement matters."
)


def _finding(rule: Rule, visits: Visits, words: Wording) -> Finding:
    inside, differ = rule.holds(visits.table), visits.disagreement
    by_episode = partial(np.bincount, np.unique(visits.episodes, return_inverse=True)[1])
    scores = {
        "share": ratio_estimate(by_episode(inside), by_episode(np.ones_like(differ))),
        "disagreement": ratio_estimate(by_episode(inside * differ), by_episode(differ)),
    }
    kind, condition, place, _, where = words.phrase(rule)
    share, held = (percent(np.nan_to_num(score.value)) for score in scores.values())
    sentence = (
        f"The actions disagree {place}: {share} of the steps hold {held} of the disagreement."
    )
    return Finding(kind, sentence, False, condition, len(set(visits.episodes)), scores, where)


def _draw(painter: Painter, rule: Rule) -> "Figure":
    title = f"The actions disagree {painter.words.phrase(rule).place}"
    figure, (axes,) = panels(height=4.2, title=title)
    painter.states(axes, rule, "where they disagree")
    return figure


def compare_actions(pair: Pair, trial: Trial, users: Mapping[str, UserSignal]) -> DiffResult:
    """Rules are fitted on one half of the recording, and measured on the other."""
    halves = trial.held_out() if len(trial.seeds) >= 4 else (trial, trial)
    surveys = [[Survey(pair.sides, side, half) for side in (0, 1)] for half in halves]
    signals = Signals.of(surveys[1][0].steps, trial.env.channel_names, users, pair.protected)
    measured, fitted = (Visits.of(first, second, signals) for first, second in surveys)
    proposer = Proposer(fitted)
    rules = list(proposer.peeled(fitted.disagreement, proposer.columns, MOST_RULES))
    words = Wording(*pair.names, trial.env.main_readout, signals, trial.env.max_steps)
    found = [_finding(rule, measured, words) for rule in rules]
    whole = replace(measured, actions=np.hstack([measured.actions, fitted.actions]))
    agreements = [
        np.concatenate([s[side].totals[words.readout] for s in surveys]) for side in (0, 1)
    ]
    painter = Painter(measured, words, proposer.columns, {})
    sentences = [*(finding.sentence for finding in found[:1]), likeness(whole), NOT_BEHAVIOUR]
    return DiffResult(
        describe_run(pair.sides, trial),
        "actions-differ" if whole.disagreement.any() else "no-gap",
        " ".join(sentences),
        pair.names,
        words.readout,
        None,
        (float(agreements[0].mean()), float(agreements[1].mean())),
        mean_estimate(agreements[0] - agreements[1]),
        found,
        pictures={
            f"finding-{n}": partial(_draw, painter, rule) for n, rule in enumerate(rules, start=1)
        },
    )
