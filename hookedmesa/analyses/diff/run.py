"""`diff` from top to bottom: measure the gap, search, confirm, and tell what was found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff.comparison import Comparison, DiffPlan, check_budget, comparing
from hookedmesa.analyses.diff.confirm import CARRIES, LEAST_LEAD, RUNS, confirm, telling_score
from hookedmesa.analyses.diff.how import How
from hookedmesa.analyses.diff.hybrids import Inputs, swappable_layers
from hookedmesa.analyses.diff.pictures import (
    plot_disagreement,
    plot_finding,
    plot_frames,
    plot_gap,
    plot_paths,
    replays_of,
)
from hookedmesa.analyses.diff.proposals import Proposer
from hookedmesa.analyses.diff.result import DiffResult, Finding, Spent
from hookedmesa.analyses.diff.search import Search, hand_over_merit
from hookedmesa.analyses.diff.visits import Survey, Visits, disagreement
from hookedmesa.analyses.diff.wording import Wording, description, joined, last_takeover, likeness
from hookedmesa.analyses.failures.criteria import FailureSource, users_criterion
from hookedmesa.analyses.pairs import Pair, PairSource, load_pair, prepare_pair
from hookedmesa.analyses.rules import Rule
from hookedmesa.analyses.signals import Signals, UserSignal
from hookedmesa.analyses.transfer.places import OtherOptions
from hookedmesa.analyses.transfer.result import TransferResult
from hookedmesa.analyses.transfer.run import diff_places
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.envs.resolve import EnvSource
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent
from hookedmesa.progress import announce
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import percent
from hookedmesa.reports.run import Run
from hookedmesa.stats.ratios import mean_estimate, ratio_estimate

# Of the episodes that are left once the gap is settled; less if the trial's seeds need the rest.
SEARCH_PORTION, SMALLEST_PORTION = 0.55, 0.2
MOST_RULES = 3
NOT_BEHAVIOUR = (
    "This is not behaviour: on a recording, actions change nothing, so it cannot show which policy "
    "is better, or whether a disagreement matters."
)


def _gap_alone(pair: Pair[Agent], compared: Comparison) -> DiffResult:
    """The result before any search. Its sentence and its run are filled in last."""
    words, better = Wording.of(compared), compared.better
    means = compared.readouts.mean(axis=1).tolist()
    return DiffResult(
        Run(),
        "no-gap",
        "",
        pair.names,
        words.readout,
        better if words.direction else None,
        (means[better], means[1 - better]),
        compared.gap,
        description=description(compared),
        direction={1: "higher", -1: "lower", None: None}[words.direction],
        gap_seeds=len(compared.gaps),
        pictures={"gap": partial(plot_gap, words, compared.readouts)},
    )


def _standing(finding: Finding, rivals: Sequence[Finding]) -> tuple[bool, bool, int, float]:
    """A named group that carries the gap comes first, and then a few layers, since they name a
    cause."""
    if finding.kind == "input":
        return finding.confirmed, False, 0, -math.inf
    # All that is lost, which is more than the gap if the worse policy wins some back elsewhere.
    proven = [each.scores for each in rivals if each.confirmed and each.kind != "input"]
    whole = max([1.0, *(min(each["rescue"].low, each["break"].low) for each in proven)])
    rescue, breaking, share = (finding.scores[name].value for name in ("rescue", "break", "share"))
    carries = finding.carries >= CARRIES
    # Most of a network is no cause, unless it beats chance in each direction by itself.
    by_chance = [finding.scores[f"control_{way}"].value for way in ("rescue", "break")]
    is_specific = share <= 0.5 or min(np.subtract((rescue, breaking), by_chance)) >= LEAST_LEAD
    cause = 2 if "group" in finding.where else int(finding.kind == "weights" and is_specific)
    inside = cause if carries and share < 0.7 else 0
    merit = hand_over_merit(rescue / whole, breaking / whole, share)
    return finding.confirmed, carries, inside, merit


def _with_findings(result: DiffResult, compared: Comparison, plan: DiffPlan) -> DiffResult:
    """`result` states a gap, and gains what explains it."""
    hybrids, words, names = compared.hybrids, Wording.of(compared), compared.names
    spare = 1 - RUNS * len(hybrids.trial.seeds) / hybrids.budget.left
    portion = min(max(spare, SMALLEST_PORTION), SEARCH_PORTION)
    search = Search(hybrids, compared.searched, int(portion * hybrids.budget.left))
    nominees = search.nominees(swappable_layers(hybrids.sides, plan.one_run), plan.only_weights)
    scored = confirm(compared, nominees, hybrids.budget.left)
    finished = [each for each in scored if each.failed_on is None]
    ranked = [(words.explained(each, search, finished), each) for each in finished]
    rivals = [finding for finding, _ in ranked]
    ranked.sort(key=lambda both: _standing(both[0], rivals), reverse=True)
    found = [finding for finding, _ in ranked]
    call, answer = words.call(found, search)

    pictures: Figures = {}
    mixes = {}
    for place, (finding, each) in enumerate(ranked):
        name, candidate = f"finding-{place + 1}", each.candidate
        pictures[name] = partial(plot_finding, words, search.proposer.columns, finding, each)
        if isinstance(candidate, Rule) and hybrids.visits.signals.components is not None:
            pictures[f"{name}-frames"] = partial(plot_frames, words, candidate)
        if not isinstance(candidate, Inputs):
            mixes[place] = {
                way: hybrids.agent(candidate, number, f"{way} of {names[1 - number]}")
                for number, way in enumerate(("rescue", "break"))
            }
    if 0 in mixes and not plan.only_weights:
        paths = plot_paths(compared, ranked[0][1], mixes[0]["rescue"])
        pictures |= {f"finding-1-{name}": draw for name, draw in paths.items()}
    return replace(
        result,
        call=call,
        sentence=answer,
        found=found,
        description=[*result.description, *last_takeover(search, words)],
        not_searched=[] if plan.only_weights else search.untried(),
        failed=words.failures(search, scored),
        # The first picture opens the page, where an unconfirmed finding would pass for the answer.
        pictures=result.pictures | pictures if call == "spread" else pictures | result.pictures,
        hybrids=mixes,
        replays=replays_of(compared, [each for _, each in ranked], plan.criterion),
    )


def _disagreement(rule: Rule, words: Wording) -> Finding:
    visits = words.visits
    inside, differ = rule.holds(visits.table), visits.disagreement
    by_episode = partial(np.bincount, np.unique(visits.episodes, return_inverse=True)[1])
    scores = {
        "share": ratio_estimate(by_episode(inside), by_episode(np.ones_like(differ))),
        "disagreement": ratio_estimate(by_episode(inside * differ), by_episode(differ)),
    }
    kind, condition, place, _, where = words.phrase(rule)
    part, held = (percent(np.nan_to_num(score.value)) for score in scores.values())
    sentence = f"The actions disagree {place}: {part} of the steps hold {held} of the disagreement."
    return Finding(kind, sentence, False, condition, len(set(visits.episodes)), scores, where)


def _compare_actions(
    pair: Pair[Agent], trial: Trial, users: Mapping[str, UserSignal]
) -> DiffResult:
    """On a recording nothing can be handed over, so this says only where the actions disagree.
    Rules are fitted on one half of it, and measured on the other."""
    halves = trial.held_out() if len(trial.seeds) >= 4 else (trial, trial)
    surveys = [[Survey(pair.sides, side, half) for side in (0, 1)] for half in halves]
    signals = Signals(surveys[1][0].steps, trial, users, pair.sides)
    measured, fitted = (Visits(first, second, signals) for first, second in surveys)
    proposer = Proposer(fitted)
    readout = trial.env.judging.main_readout
    words = Wording(*pair.names, readout, None, measured, trial.env)
    rules = {}
    for rule in proposer.peeled(fitted.disagreement, proposer.columns, MOST_RULES):
        finding = _disagreement(rule, words)
        if finding.scores["disagreement"].value > telling_score(finding.scores["share"].value):
            rules[rule] = finding
    found = list(rules.values())
    actions = np.hstack([measured.scaled, fitted.scaled])
    agreements = np.hstack([[each.totals[readout] for each in both] for both in surveys])
    plot = partial(plot_disagreement, words, proposer.columns)
    sentences = [finding.sentence for finding in found[:1]]
    if found and halves[0] is halves[1]:
        sentences.append("That was fitted on the same steps: the recording is too short to split.")
    return DiffResult(
        describe_run(pair.sides, trial),
        "actions-differ" if disagreement(actions, fitted.discrete).any() else "no-gap",
        " ".join([*sentences, likeness(actions, fitted.discrete), NOT_BEHAVIOUR]),
        pair.names,
        words.readout,
        None,
        (float(agreements[0].mean()), float(agreements[1].mean())),
        mean_estimate(agreements[0] - agreements[1]),
        found,
        pictures={f"finding-{n}": partial(plot, r) for n, r in enumerate(rules, 1)},
    )


def diff_pair(pair: Pair[Agent], trial: Trial, plan: DiffPlan) -> DiffResult:
    """For a pair and a trial from `prepare_pair`."""
    if isinstance(trial.env, RecordedObservations):
        return _compare_actions(pair, trial, plan.signals)
    with comparing(pair, trial, plan) as compared:
        how, result = How(compared, plan.criterion), _gap_alone(pair, compared)
        opening = Wording.of(compared).gap(compared, how)
        if compared.is_real:
            if not plan.only_weights:
                announce(opening)
            result = _with_findings(result, compared, replace(plan, criterion=how.criterion))
        else:
            result = replace(result, replays=replays_of(compared, [], how.criterion))
    # Where no place holds the gap, as between two gaits, how they differ is the answer.
    habits = "" if result.call == "localized" else how.habits()
    opening = joined([opening, habits])
    told = how.to_json() | {"sentence": opening if how.modes or habits else None}
    result = replace(result, sentence=joined([opening, result.sentence]), how=told)
    budget, first = compared.budget, compared.searched[0]
    run = describe_run(pair.sides, trial, budget=budget.total, search_seed_start=first)
    return replace(result, run=run, spent=Spent(budget.spent, budget.total, budget.steps))


def diff(
    pair: PairSource | PolicySource,
    *,
    budget: int | None = None,
    signals: Mapping[str, UserSignal] | None = None,
    failure: FailureSource = None,
    other_env: EnvSource = None,
    other_env_kwargs: Mapping[str, Any] | None = None,
    other_wrappers: Sequence[str | Wrap] | None = None,
    **options: Unpack[TrialOptions],
) -> DiffResult | TransferResult:
    """Find how and where one policy loses to another, by letting each act for the other.

    The two may be anything that `evaluate` takes, and need only fit the same environment.
    Candidates are searched on one set of seeds, and the best few are scored on another.

    With any of the `other_` keywords it takes one policy, and finds what differs between two
    environments, and how much of the policy's loss that carries.

    Args:
        pair: A tuple of two agents in either order, a bundled pair's name, or a `Pair`. For two
            environments, one agent.
        budget: The most episodes to run. By default 1,200 to 10,000: fewer for long episodes,
            large networks and clear gaps.
        signals: More numbers to put thresholds on, by name. Each is a function of the `Step` that
            gives one for each row.
        failure: What counts as one, as for `evaluate`.
        other_env: The second environment. What is not given for it is as in the first.
        other_env_kwargs: Its arguments, which are laid over `env_kwargs`.
        other_wrappers: Its wrappers, in place of `wrappers`.
        **options: The environment, and the first seeds to score on, as for `Trial.of`.

    Example:
        >>> diff(("small-reward", "small-reward"), seeds=4).call
        'no-gap'
    """
    other = OtherOptions(
        other_env=other_env, other_env_kwargs=other_env_kwargs, other_wrappers=other_wrappers
    )
    if any(each is not None for each in other.values()):
        if isinstance(pair, tuple | list | Pair):
            raise InputError("Two environments are compared with one policy, not a pair.")
        for name in (name for name, given in (("signal", signals), ("failure", failure)) if given):
            raise InputError(f"A {name} goes with two policies, not with two environments.")
        return diff_places(pair, other, options, budget)
    trial, ready = prepare_pair(load_pair(pair), options, needs_sites=False)
    check_budget(budget, len(trial.seeds))
    trial, criterion = users_criterion(trial, failure)
    return diff_pair(ready, trial, DiffPlan(budget, signals or {}, criterion=criterion))
