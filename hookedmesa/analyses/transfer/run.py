"""`diff` across two environments: probe both, measure the gap, confirm, and tell what was found."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.export.building import built_in
from hookedmesa.analyses.transfer import probing
from hookedmesa.analyses.transfer.comparing import Pay
from hookedmesa.analyses.transfer.confirming import (
    LEAST_PART,
    Case,
    Cases,
    Mistakes,
    confirmed,
    shares_of,
    sifted,
)
from hookedmesa.analyses.transfer.describing import Describer, own_script
from hookedmesa.analyses.transfer.identifying import identify
from hookedmesa.analyses.transfer.mistakes import (
    DELAY,
    OBSERVATION,
    Mistake,
    mistakes_in,
)
from hookedmesa.analyses.transfer.ordering import Map
from hookedmesa.analyses.transfer.places import OtherOptions, second_place
from hookedmesa.analyses.transfer.probing import Layout
from hookedmesa.analyses.transfer.result import Finding, TransferResult
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.sweep import check_pairing
from hookedmesa.episodes.trial import FIRST_FIT_SEED, Trial, TrialOptions, prepare_agents
from hookedmesa.errors import InputError, check_count
from hookedmesa.files import POLICY_FILE
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.trees import leaves
from hookedmesa.reports.document import amounts, percent, share_with_interval, with_interval
from hookedmesa.stats.ratios import Estimate, Sample, differs, mean_estimate, ratio_estimate

# The level of each of two looks at the gap, and the share of the score that a gap must pass.
GAP_LEVEL, LEAST_GAP = 0.01, 0.01
MORE_SEEDS, EPISODES, CARRIES = 4, 768, 0.7
SEARCH_STEPS, SEARCH_SEEDS = 8000, (8, 32)


def _places(
    policy: PolicySource, options: TrialOptions, other: OtherOptions
) -> tuple[Agent, tuple[Trial, Trial]]:
    first, [agent] = prepare_agents([policy], options)
    second = Trial.of(agent, **second_place(options, **other))
    first.require_interval()
    first, second = first.sensed_by(agent), second.sensed_by(agent)
    for what in ("observation", "action"):
        a, b = (getattr(each.env, f"{what}_space") for each in (first, second))
        forms = [
            {k: (type(p), p.shape, category_counts(p)) for k, p in array_spaces(s).items()}
            for s in (a, b)
        ]
        if forms[0] != forms[1]:
            raise InputError(
                f"One policy cannot run in both: the {what}s are {a} in the first environment, "
                f"and {b} in the second."
            )
    if first.judged_on not in second.env.judged:
        raise InputError(f"The second environment has no readout {first.judged_on}.")
    # Other bounds may be the very mistake, and the policy is to act as it does in the first place.
    env = copy.copy(second.env)
    env.observation_space, env.action_space = first.env.observation_space, first.env.action_space
    return agent, (first, replace(first, env=env))


def _finding(mistakes: Sequence[Mistake], layout: Layout) -> Finding:
    """For those of one kind."""
    own = sorted(mistakes, key=lambda each: list(each.values))
    kind, values = own[0].kind, sorted({n for each in own for n in each.values})
    keys: dict[str, object] = {"actions": values}
    if kind == DELAY:
        steps, *second = own[0].values
        keys = {"steps": steps / second[0] if second else steps, "is_rate": bool(second)}
    elif kind == OBSERVATION:
        keys = {
            "channels": [layout.places[n] for n in values],
            "names": [layout.names[n] for n in values],
        }
    return Finding(kind, "; ".join(each.words for each in own), keys)


def _is_gap(first: Sample, second: Sample) -> bool:
    return differs(first, second, GAP_LEVEL) and abs((first - second).mean()) > LEAST_GAP * abs(
        first.mean()
    )


def _gap_seeds(cases: Cases, seeds: Sequence[int], may_differ: bool) -> Sequence[int]:
    """The trial's, or all of `seeds` if those leave a gap in doubt."""
    own = cases.trials[0].seeds
    a, b = (cases.scores(Case(place), own) for place in (0, 1))
    _, low, high = mean_estimate(a - b)
    is_small = max(-low, high) < LEAST_PART * abs(a.mean())
    is_sharp = _is_gap(a, b) and min(abs(low), abs(high)) > max(abs(low), abs(high)) / 3
    return own if is_small or is_sharp or not may_differ else seeds


def _behaves_alike(cases: Cases, seeds: Sequence[int]) -> bool:
    """Whether whole episodes end after the same steps in the same states."""
    arm = Arm(cases.agent, seeds=seeds[:16])
    a, b = (
        play([arm], t, "Comparing episodes", sees_last=True, tolerant=True)[0] for t in cases.trials
    )
    ends = zip(leaves(a.last.obs), leaves(b.last.obs), strict=True)
    return bool((a.steps == b.steps).all()) and all(x.equal(y) for x, y in ends)


def _only_pay(cases: Cases, seeds: Sequence[int], describer: Describer) -> Finding | None:
    """The finding, if there is a gap in what is paid and none in what is done."""
    first, paid = (cases.readouts(Case(place), seeds, as_paid=True) for place in (0, 1))
    converted, found = cases.readouts(Case(1), seeds), describer.reward()
    if cases.trials[0].judged_on != "return" or not _is_gap(first, paid):
        return None
    if describer.is_paired and _behaves_alike(cases, seeds):
        converted, found = first, found or Finding("reward", "the same behaviour is paid otherwise")
    share = ratio_estimate(converted - paid, first - paid)
    if (
        found is None
        or share.value < CARRIES
        or (
            _is_gap(first, converted)
            and abs((first - converted).mean()) > LEAST_PART / 3 * abs(first.mean())
        )
    ):
        return None
    return replace(found, confirmed=True, shares={"rescue": share, "break": share})


def _descriptions(
    describer: Describer, mistakes: Sequence[Mistake], doubted: Sequence[Mistake]
) -> list[Finding]:
    """A `doubted` gain or offset may have been another start, so starts are tested without it."""
    blank = [
        n
        for each in mistakes
        if each.kind == OBSERVATION and None in (each.undo, each.make)
        for n in each.values
    ]
    account = describer.account
    gain, offset = account.channels.gain.copy(), account.channels.offset.copy()
    for n in (n for each in doubted if each.kind == OBSERVATION for n in each.values):
        gain[n], offset[n] = np.sign(gain[n]), 0
    account = replace(account, channels=account.channels._replace(gain=gain, offset=offset))
    return list(
        filter(
            None, [describer.dynamics(blank), describer.start(account, blank), describer.ending()]
        )
    )


def _given_back(cases: Cases, undone: Mistakes, notes: list[str]) -> tuple[Agent, bytes | None]:
    agent = cases.agent_of(Case(1, undone), f"{cases.agent.info.name}, put right")
    if network_of(agent) is None:
        return agent, None
    try:
        policy = built_in(
            agent, [f"undoes that {each.words}" for each in sorted(undone, key=lambda e: e.words)]
        )
        # It is for a place whose bounds may be other than those that it was trained with.
        policy = policy.variant(
            info=replace(policy.info, observation_space=None, action_space=None)
        )
        return policy, policy_to_bytes(policy)
    except InputError as error:
        notes.append(f"There is no {POLICY_FILE}, but result.policy runs in Python. {error}")
        return agent, None


def _gap_words(trial: Trial, name: str, first: Sample, second: Sample, is_real: bool) -> str:
    a, b = amounts(float(first.mean()), float(second.mean()))
    name = "The policy" if name.partition("-v")[0] == trial.env.name.partition("-v")[0] else name
    told = f"{name} has a mean {trial.judged_on} of {a} in the first place and {b} in the second"
    if is_real:
        return f"{told}."
    gap = mean_estimate(first - second, GAP_LEVEL)
    is_small = max(-gap.low, gap.high) <= LEAST_PART * abs(first.mean())
    said = f"{with_interval(gap.columns('gap'), 'gap')} at {percent(1 - GAP_LEVEL)}"
    none = "no gap to speak of" if is_small else "no clear gap"
    return f"{told}: {none} ({said}, on {len(first)} seeds)."


def _probed(
    agent: Agent, trials: tuple[Trial, Trial], seeds: Sequence[int]
) -> tuple[Describer, list[Mistake]]:
    """All that can be told without scoring an episode."""
    places = trials[0].on(seeds), trials[1].on(seeds)
    for each in places:
        check_pairing(agent, each)
    with closing(start_batch(places[0], [seeds[0]])) as batch:
        layout = Layout.of(batch.observe(), places[0].env)
    script, actions = own_script(agent, places[0]), action_names(places[0].env)
    account = identify(places, layout, float(np.nanmax(np.abs(script))) or 1.0)
    describer = Describer(places, layout, account, script)
    return describer, mistakes_in(account, describer.replays, layout, actions)


class _Answer(NamedTuple):
    """`mended` is what a policy can undo, if that was confirmed to help."""

    call: str
    found: list[Finding]
    others: list[Finding]
    mended: Mistakes = frozenset()


def _blamed(
    cases: Cases,
    describer: Describer,
    mistakes: Sequence[Mistake],
    seeds: Sequence[int],
    fresh: Sequence[int],
    episodes: int,
) -> _Answer:
    """For a gap in behaviour that was measured on `seeds`, the first of `fresh`."""
    cases.sign = 1 if cases.gaps(seeds).mean() > 0 else -1
    gap, length = cases.gaps(seeds).mean(), np.mean([steps for _, steps in cases.played.values()])
    searched = describer.places[0].seeds[: int(np.clip(SEARCH_STEPS // length, *SEARCH_SEEDS))]
    suspects, undone, harmless = sifted(cases, mistakes, searched, cases.stake(seeds))
    proofs, doubts, proven = list[Finding](), list[Finding](), set[Mistake]()
    for each in confirmed(cases, suspects, fresh, cases.stake(seeds), episodes):
        own = _finding(list(each.candidate.mistakes), cases.layout)
        own = replace(own, confirmed=each.confirmed, shares=shares_of(cases, each))
        (proofs if each.confirmed else doubts).append(own)
        proven |= each.candidate.mistakes if each.confirmed else set()
    left = 1.0
    if proven & undone:
        left = (cases.scores(Case(0), seeds) - cases.scores(Case(1, undone), seeds)).mean() / gap
    # What can only be made in the first place accounts for what is left, as far as it breaks it.
    made = [each.shares["break"].value for each in proofs if "rescue" not in each.shares]
    is_left = (left - sum(made)) * gap > LEAST_PART * cases.stake(seeds)
    doubted = [each for each in mistakes if each not in proven] if is_left else []
    others, described = [_finding([each], cases.layout) for each in harmless], list[Finding]()
    reward = describer.reward()
    for one in [*_descriptions(describer, mistakes, doubted), *([reward] if reward else [])]:
        # Such a mistake would hide the harm of clearly other dynamics.
        is_hidden = made and one.kind == "dynamics" and describer.account.dynamics.any()
        is_converted = one.kind == "reward" and cases.pay != Pay()
        (described if (is_left or is_hidden) and not is_converted else others).append(one)
    remaps = frozenset(each for each in undone if isinstance(each.undo, Map))
    call = "spread" if not proofs else "localized" if left - sum(made) < 1 - CARRIES else "partial"
    mended = remaps if proven & remaps and cases.sign > 0 else frozenset()
    return _Answer(call, [*proofs, *described, *doubts], others, mended)


def _verdict(answer: _Answer, recovered: Estimate | None) -> list[str]:
    proofs = [each for each in answer.found if each.confirmed]
    parts = [each.sentence for each in proofs or answer.found[:1]]
    if recovered and (proofs[1:] or answer.call == "partial"):
        share = share_with_interval(recovered.columns("share"), "share")
        parts.append(f"The policy that is given back recovers {share}.")
    if answer.call != "no-gap" and not answer.found:
        parts.append("Probes of the first steps show no difference that accounts for the gap.")
    return parts


def diff_places(
    policy: PolicySource, other: OtherOptions, options: TrialOptions, budget: int | None = None
) -> TransferResult:
    """`budget` is the most episodes for confirming what the probes find."""
    episodes = EPISODES if budget is None else budget
    check_count("The budget", episodes, 100, 10**6)
    agent, trials = _places(policy, options, other)
    trial, after, notes = trials[0], max(trials[0].seeds) + 1, list[str]()
    fresh = [*trial.seeds, *range(after, after + (MORE_SEEDS - 1) * len(trial.seeds))]
    begin = max(FIRST_FIT_SEED, fresh[-1] + 1)
    describer, mistakes = _probed(agent, trials, range(begin, begin + probing.EPISODES))
    layout, reward = describer.layout, describer.reward()
    others = [
        *(_finding([each], layout) for each in mistakes),
        *_descriptions(describer, mistakes, []),
    ]

    cases = Cases(agent, trials, layout, describer.pay if describer.pay.fits else Pay())
    seeds = _gap_seeds(cases, fresh, bool(others))
    paid = _only_pay(cases, seeds, describer)
    first, second = (cases.readouts(Case(n), seeds, as_paid=bool(paid)) for n in (0, 1))
    if paid:
        answer = _Answer("localized", [paid], others)
    elif _is_gap(first, second):
        answer = _blamed(cases, describer, mistakes, seeds, fresh, episodes)
    else:
        answer = _Answer("no-gap", [], [*others, *([reward] if reward else [])])

    scores, recovered = {"first place": first, "second place": second}, None
    given: tuple[Agent | None, bytes | None] = None, None
    if answer.mended:
        scores["second place, put right"] = mended = cases.readouts(Case(1, answer.mended), seeds)
        recovered = ratio_estimate(mended - second, first - second)
        given = _given_back(cases, answer.mended, notes)
    if cases.pay != Pay() and trial.judged_on == "return" and not paid:
        notes.append("Returns in the second place are converted to the first's pay.")
    if not describer.is_paired:
        notes.append(
            "Seeds do not pair the two places' starts, so responses are compared on average."
        )
    new = (note for note in trials[1].env.notes if note not in trial.env.notes)
    notes += [f"The second place: {note}" for note in new if "side files" not in note]
    named = [
        n for n, place in enumerate(layout.places) if any(place in e.channels for e in answer.found)
    ]
    opening = _gap_words(trial, agent.info.name, first, second, answer.call != "no-gap")
    return TransferResult(
        describe_run([agent], trial, notes, other_env=trials[1].env.settings()),
        answer.call,
        " ".join([opening, *_verdict(answer, recovered)]),
        trial.judged_on,
        mean_estimate((first - second) * (trial.direction() or 1)),
        answer.found,
        answer.others,
        seeds,
        scores,
        describer.traces(named),
        recovered,
        *given,
    )
