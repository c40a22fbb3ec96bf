"""`diff` across two environments: probe both, measure the gap, and confirm what carries it on whole
episodes, with differences undone in the second place or made in the first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Int
from torch import Tensor

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.export.building import built_in
from hookedmesa.analyses.search import Confirmation, Nominee, Outcome
from hookedmesa.analyses.stress.conditions import Condition, Setting, changed
from hookedmesa.analyses.transfer.comparing import Pay
from hookedmesa.analyses.transfer.differences import (
    ACTUATION,
    OBSERVATION,
    PAID_OTHERWISE,
    Differences,
    Mistake,
)
from hookedmesa.analyses.transfer.ordering import Map
from hookedmesa.analyses.transfer.places import EPISODES, OtherOptions, Places, both_places
from hookedmesa.analyses.transfer.result import (
    GAP_LEVEL,
    LEAST_PART,
    PUT_RIGHT,
    Finding,
    TransferResult,
)
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import FIRST_FIT_SEED, TrialOptions
from hookedmesa.errors import InputError, check_count
from hookedmesa.files import POLICY_FILE
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.edits import Remap
from hookedmesa.interventions.intervention import (
    Agent,
    Intervened,
    Intervention,
    network_of,
    unwrapped,
)
from hookedmesa.policy.sites import ACTION, LOGITS
from hookedmesa.policy.trees import leaves
from hookedmesa.stats.ratios import Sample, differs, mean_estimate, ratio_estimate

# The share of the score that a gap must pass, and the share of a gap that explains it.
LEAST_GAP, CARRIES = 0.01, 0.7
MORE_SEEDS, BUDGET, MOST_CONTROLS = 4, 768, 4
SEARCH_STEPS, SEARCH_SEEDS = 8000, (8, 32)
_UNPAIRED = "Seeds do not pair the two places' starts, so responses are compared on average."
Mistakes = frozenset[Mistake]


class _Case(NamedTuple):
    """The first place (0) with some mistakes made, or the second (1) with them undone. Each seed
    has one of the `controls` too, in turn, since any one may work by luck."""

    place: int
    mistakes: Mistakes = frozenset()
    controls: tuple[Mistake, ...] = ()

    def on(self, seed: int) -> "_Case":
        own = [self.controls[seed % len(self.controls)]] if self.controls else []
        return _Case(self.place, self.mistakes.union(own))

    def edits(self, *kinds: str) -> list[Map | Setting | None]:
        listed = sorted(self.mistakes, key=lambda each: (each.words, each.values))
        return [e.undo if self.place else e.make for e in listed if not kinds or e.kind in kinds]


_FIRST, _SECOND = _Case(0), _Case(1)
# By the name of an effect, the two cases between which it lies.
_Contrasts = dict[str, tuple[_Case, _Case]]


def _contrasts(mistakes: Mistakes, undone: Mistakes, *controls: Mistake) -> _Contrasts:
    """A rescue is measured with all the others `undone`."""
    found, without = _Contrasts(), _Case(1, undone - mistakes)
    if any(each.make is not None for each in mistakes):
        found["break"] = _FIRST, _Case(0, mistakes)
    if mistakes & undone:
        found["rescue"] = _Case(1, undone), without
    if mistakes & undone and controls:
        found["control"] = without._replace(controls=controls), without
    return found


def _controls(mistakes: Sequence[Mistake], sites: Sequence[str]) -> Iterator[Mistake]:
    """The same undoing, moved along to other channels or actions in a few ways."""
    if not (maps := [each.undo for each in mistakes if isinstance(each.undo, Map)]):
        return
    whole, count = reduce(Map.after, maps), len(maps[0].order)
    groups = np.array(sites if mistakes[0].kind == OBSERVATION else [ACTION] * count)
    for steps in range(1, min(count, MOST_CONTROLS + 1)):
        turn = Map.identity(count)
        for site in set(groups) - {""}:
            turn.order[groups == site] = np.roll(turn.order[groups == site], steps)
        moved = turn.after(whole.after(turn.inverse()))
        # A gain that all actions share may be estimated a little otherwise for each.
        if not (np.allclose(moved[1:], whole[1:], 0.1) and (moved.order == whole.order).all()):
            yield replace(mistakes[0], undo=moved)


def _always(condition: Condition, seed: int) -> tuple[int, Condition]:
    return seed, condition


def _relabelled(table: Int[Tensor, " choice"], first: int, action: Tensor, _: Tensor) -> Tensor:
    return table.to(action.device)[action - first] + first


def _remap(own: Map, values: np.ndarray) -> Remap:
    """For the site that holds these of its values."""
    order, gain, offset = (part[values] for part in own)
    return Remap((order - values[0]).tolist(), torch.tensor(gain), torch.tensor(offset))


class _Episodes:
    """Runs cases, and none twice on a seed.

    Attributes:
        pay: What the second place's returns are converted by.
        is_second_better: Once set, gaps are turned, so that the places' own is above 0.
    """

    def __init__(self, agent: Agent, trials: Places, differences: Differences) -> None:
        self.agent, self.trials, self.differences = agent, trials, differences
        self.pay = differences.pay if differences.pay.fits else Pay()
        self.way, self.is_second_better = trials[0].direction() or 1, False
        self.played: dict[tuple[_Case, int], tuple[float, float]] = {}
        self._envs = {(place, Condition()): trial.env for place, trial in enumerate(trials)}

    def edited(self, case: _Case, name: str) -> Intervened:
        (driver, inner), network = unwrapped(self.agent), network_of(self.agent)
        sites, space = np.array(self.differences.layout.sites), self.trials[0].env.action_space
        sensed = [each for each in case.edits(OBSERVATION) if isinstance(each, Map)]
        acted = [each for each in case.edits(ACTUATION) if isinstance(each, Map)]
        before, after = [], []
        if sensed:
            # A channel is made constant only once it is in its place.
            own = reduce(Map.after, sorted(sensed, key=lambda each: each.gain.all()))
            for site in dict.fromkeys(sites[own.changed].tolist()):
                # A network has no site for a key that it does not read.
                if network is None or site in network.sites:
                    before.append(Intervention(site, _remap(own, np.flatnonzero(sites == site))))
        if acted:
            own = reduce(Map.after, acted)
            remap = _remap(own, np.arange(len(own.order)))
            if not isinstance(space, spaces.Discrete):
                after.append(Intervention(ACTION, remap))
            elif network is not None:
                after.append(Intervention(LOGITS if LOGITS in network.sites else "net", remap))
            else:
                table = torch.from_numpy(own.inverse().order)
                after.append(Intervention(ACTION, partial(_relabelled, table, int(space.start))))
        return Intervened(driver, [*before, *inner, *after], name)

    def _run(self, cases: Iterable[_Case], seeds: Sequence[int]) -> None:
        wanted = dict.fromkeys((case.on(seed), seed) for case in cases for seed in seeds)
        jobs = defaultdict[tuple[int, Condition], dict[_Case, list[int]]](dict)
        for case, seed in (each for each in wanted if each not in self.played):
            condition = tuple(each for each in case.edits() if isinstance(each, Setting))
            jobs[case.place, condition].setdefault(case, []).append(seed)
        for (place, condition), own in jobs.items():
            trial = self.trials[place]
            if (place, condition) not in self._envs:
                self._envs[place, condition] = changed(trial.env, partial(_always, condition))
            trial = replace(trial, env=self._envs[place, condition], notes=[])
            arms = [Arm(self.edited(case, self.agent.info.name), seeds=own[case]) for case in own]
            is_plain = [*own] == [_FIRST]
            found = sweep(None, arms, trial, tolerant=not is_plain, label="Running both places")
            for case, read in zip(own, found, strict=True):
                rows = zip(own[case], read[trial.judged_on], read["steps"], strict=True)
                self.played |= {(case, seed): (score, steps) for seed, score, steps in rows}

    def readouts(self, case: _Case, seeds: Sequence[int], as_paid: bool = False) -> Sample:
        self._run([case], seeds)
        values, steps = np.array([self.played[case.on(seed), seed] for seed in seeds], float).T
        if case.place and not as_paid and self.trials[0].judged_on == "return":
            values = (values - self.pay.offset * steps) / self.pay.gain
        if case != _FIRST and not np.isfinite(values).all():
            # An episode that cannot be finished loses the whole of a usual score.
            usual = np.nanmean([v for (c, _), (v, _) in self.played.items() if c == _FIRST])
            lost = usual - self.way * abs(usual)
            values = np.where(np.isfinite(values), values, lost)
        return np.asarray(values)

    def gaps(self, seeds: Sequence[int], a: _Case = _FIRST, b: _Case = _SECOND) -> Sample:
        way = -self.way if self.is_second_better else self.way
        return np.asarray(way * (self.readouts(a, seeds) - self.readouts(b, seeds)))

    def effects(self, each: Sequence[_Contrasts], seeds: Sequence[int]) -> list[dict[str, Sample]]:
        self._run((case for own in each for pair in own.values() for case in pair), seeds)
        return [{name: self.gaps(seeds, *pair) for name, pair in own.items()} for own in each]


class _Tested(Nominee[str]):
    """Its scores are what it carries on each seed, and its baseline is the stake."""

    def claims(self) -> list[Sample]:
        return [self.outcome.scores, self.outcome.scores - self.control]

    def margins(self) -> list[Sample]:
        return [self.outcome.scores - LEAST_PART * self.outcome.baseline]


class _Suspects:
    """The mistakes, sifted on the search's seeds, for a gap that was measured on `seeds`.

    Attributes:
        stake: What harm is a share of: the gap, unless a disaster would hide all lesser harm.
        harmful: By kind, the worst first.
        undone: All that is worth undoing.
    """

    def __init__(self, episodes: _Episodes, seeds: Sequence[int]) -> None:
        self._episodes, mistakes = episodes, episodes.differences.mistakes
        gap = episodes.gaps(seeds).mean()
        self.stake = min(gap, max(abs(episodes.readouts(_FIRST, seeds).mean()), gap / 50))
        length = np.mean([steps for _, steps in episodes.played.values()])
        count = int(np.clip(SEARCH_STEPS // length, *SEARCH_SEEDS))
        undone = frozenset(each for each in mistakes if each.undo is not None)
        alone = [_contrasts(frozenset([each]), undone) for each in mistakes]
        effects = episodes.effects(alone, episodes.differences.places[0].seeds[:count])
        rescues, breaks = dict[Mistake, float](), dict[Mistake, float]()
        for each, own in zip(mistakes, effects, strict=True):
            rescues[each] = np.mean(own.get("rescue", 0)) / self.stake
            breaks[each] = np.mean(own.get("break", 0)) / self.stake
        # Beside a harm that cannot be undone, undoing another may bring nothing back.
        self._is_masked = any(each.undo is None and breaks[each] > LEAST_PART for each in mistakes)
        # Otherwise, where undoing it does harm, it was misread.
        kept = [each for each in mistakes if self._is_masked or rescues[each] > -LEAST_PART]
        harmful = [each for each in kept if max(rescues[each], breaks[each]) > LEAST_PART]
        kinds = (each.kind for each in sorted(harmful, key=lambda e: -rescues[e] - breaks[e]))
        self.harmful = {kind: [each for each in harmful if each.kind == kind] for kind in kinds}
        self.harmless = [each for each in kept if each not in harmful]
        self.undone, self._rescues = undone.intersection(kept), rescues

    def tested(self, kind: str, seeds: Sequence[int], budget: int) -> Finding:
        """Kinds are no rivals, so each has its share of the budget and of the chance of error."""
        episodes, own, kinds = self._episodes, self.harmful[kind], len(self.harmful)
        sites = episodes.differences.layout.sites
        # Where the second place is the better, undoing does harm, as any edit would. What tells
        # is that making it helps.
        controls = () if episodes.is_second_better else _controls(own, sites)
        contrasts = _contrasts(frozenset(own), self.undone, *controls)
        is_hidden = self._is_masked and all(self._rescues[each] <= 2 * LEAST_PART for each in own)
        is_weak = is_hidden or episodes.is_second_better
        by_break = "rescue" not in contrasts or (is_weak and "break" in contrasts)
        way = "break" if by_break else "rescue"

        def run(jobs: Mapping[str, Sequence[int]]) -> list[Outcome]:
            [effects], zeros = episodes.effects([contrasts], jobs[kind]), np.zeros(len(jobs[kind]))
            control = zeros if by_break else effects.get("control", zeros)
            return [Outcome(effects[way], control, zeros + self.stake)]

        confirmation = Confirmation(run, seeds, budget // kinds, cost=3, baseline_cost=0)
        [test] = confirmation.test([kind], lambda _, p, *rest: _Tested(kind, p / kinds, *rest))
        [effects], gaps = episodes.effects([contrasts], test.seeds), episodes.gaps(test.seeds)
        shares = {name: ratio_estimate(each, gaps, test.alpha) for name, each in effects.items()}
        found = replace(episodes.differences.finding(own), helps=episodes.is_second_better)
        return replace(found, confirmed=test.confirmed, shares=shares)


def _blamed(
    episodes: _Episodes, seeds: Sequence[int], fresh: Sequence[int], budget: int
) -> tuple[str, list[Finding], list[Finding], Mistakes]:
    """The call, the findings, the other differences, and what a policy is confirmed to mend."""
    differences = episodes.differences
    if episodes.gaps(seeds).mean() < 0:
        if episodes.trials[0].direction():
            episodes.is_second_better = True
        else:
            # Where nobody said which way is better, the first place is the one that works.
            episodes.way = -1
    suspects, gap = _Suspects(episodes, seeds), episodes.gaps(seeds).mean()
    tests = [suspects.tested(kind, fresh, budget) for kind in suspects.harmful]
    found, left = [each for each in tests if each.confirmed], 1.0
    proven = {mistake for each in found for mistake in suspects.harmful[each.kind]}
    if proven & suspects.undone:
        left = episodes.gaps(seeds, _FIRST, _Case(1, suspects.undone)).mean() / gap
    # What can only be made in the first place accounts for what is left, as far as it breaks it.
    made = [each.shares["break"].value for each in found if "rescue" not in each.shares]
    left -= sum(made)
    call = "spread" if not found else "localized" if left < 1 - CARRIES else "partial"
    is_left = left * gap > LEAST_PART * suspects.stake
    others = [differences.finding([each]) for each in suspects.harmless]
    for each in differences.descriptions({*differences.mistakes} - proven if is_left else ()):
        # Such a mistake would hide the harm of clearly other dynamics.
        is_hidden = made and each.kind == "dynamics" and differences.account.dynamics.any()
        (found if is_left or is_hidden else others).append(each)
    if differences.reward:
        (found if is_left and not differences.pay.fits else others).append(differences.reward)
    found += [each for each in tests if not each.confirmed]
    remaps = frozenset(each for each in suspects.undone if isinstance(each.undo, Map))
    helps = proven & remaps and not episodes.is_second_better
    return call, found, others, remaps if helps else frozenset()


def _is_gap(first: Sample, second: Sample) -> bool:
    is_large = abs((first - second).mean()) > LEAST_GAP * abs(first.mean())
    return bool(is_large and differs(first, second, GAP_LEVEL))


def _is_settled(first: Sample, second: Sample) -> bool:
    """Whether the gap is surely small, or real and of a roughly known size."""
    near, far = sorted(map(abs, mean_estimate(first - second)[1:]))
    return bool(far < LEAST_PART * abs(first.mean()) or (_is_gap(first, second) and near > far / 3))


def _behaves_alike(agent: Agent, trials: Places, seeds: Sequence[int]) -> bool:
    """Whether whole episodes end after the same steps in the same states."""
    arms = [Arm(agent, seeds=seeds[:16])]
    [a], [b] = (play(arms, t, "Comparing episodes", sees_last=True, tolerant=True) for t in trials)
    ends = map(torch.equal, leaves(a.last.obs), leaves(b.last.obs))
    return bool((a.steps == b.steps).all()) and all(ends)


def _only_pay(episodes: _Episodes, seeds: Sequence[int]) -> Finding | None:
    """The finding, if there is a gap in what is paid and none in what is done."""
    first, paid = (episodes.readouts(case, seeds, as_paid=True) for case in (_FIRST, _SECOND))
    converted, found = episodes.readouts(_SECOND, seeds), episodes.differences.reward
    if episodes.trials[0].judged_on != "return" or not _is_gap(first, paid):
        return None
    if episodes.differences.is_paired and _behaves_alike(episodes.agent, episodes.trials, seeds):
        converted, found = first, found or PAID_OTHERWISE
    share = ratio_estimate(converted - paid, first - paid)
    is_large = abs((first - converted).mean()) > LEAST_PART / 3 * abs(first.mean())
    if found is None or share.value < CARRIES or (is_large and _is_gap(first, converted)):
        return None
    return replace(found, confirmed=True, shares={"rescue": share, "break": share})


def _as_file(
    agent: Agent, undone: Mistakes, sample: bool, notes: list[str]
) -> tuple[Agent, bytes | None]:
    if network_of(agent) is None:
        return agent, None
    try:
        policy = built_in(agent, sorted(f"undoes that {each.words}" for each in undone))
        if sample and policy.distribution is None:
            raise InputError("A file with these edits could not sample.")
        # It is for a place whose bounds may be other than those that it was trained with.
        info = replace(policy.info, observation_space=None, action_space=None)
        return (policy := policy.variant(info=info)), policy_to_bytes(policy)
    except InputError as error:
        notes.append(f"There is no {POLICY_FILE}, but result.policy runs in Python. {error}")
        return agent, None


def diff_places(
    policy: PolicySource, other: OtherOptions, options: TrialOptions, budget: int | None = None
) -> TransferResult:
    """`budget` is the most episodes for confirming what the probes find."""
    budget = BUDGET if budget is None else budget
    check_count("The budget", budget, 100, 10**6)
    agent, (trial, there) = both_places(policy, options, other)
    seeds, after = trial.seeds, max(trial.seeds) + 1
    fresh = [*seeds, *range(after, after + (MORE_SEEDS - 1) * len(seeds))]
    probed = range(begin := max(FIRST_FIT_SEED, fresh[-1] + 1), begin + EPISODES)
    differences = Differences(agent, (trial.on(probed), there.on(probed)))
    others = [differences.finding([each]) for each in differences.mistakes]
    others += differences.descriptions()

    episodes = _Episodes(agent, (trial, there), differences)
    if others and not _is_settled(*(episodes.readouts(c, seeds) for c in (_FIRST, _SECOND))):
        seeds = fresh
    paid = _only_pay(episodes, seeds)
    first, second = (episodes.readouts(case, seeds, bool(paid)) for case in (_FIRST, _SECOND))
    call, found, undone = "no-gap", list[Finding](), Mistakes()
    if paid:
        call, found = "localized", [paid]
    elif _is_gap(first, second):
        call, found, others, undone = _blamed(episodes, seeds, fresh, budget)
    elif differences.reward:
        others.append(differences.reward)

    scores, notes = {"first place": first, "second place": second}, list[str]()
    mended, content = None, None
    if undone:
        scores[PUT_RIGHT] = episodes.readouts(_Case(1, undone), seeds)
        edited = episodes.edited(_Case(1, undone), f"{agent.info.name}, put right")
        mended, content = _as_file(edited, undone, trial.sample, notes)
    is_converted = episodes.pay != Pay() and trial.judged_on == "return" and not paid
    if not differences.is_paired:
        notes.append(_UNPAIRED)
    new = (note for note in there.env.notes if note not in trial.env.notes)
    notes += [f"The second place: {note}" for note in new if "side files" not in note]
    run = describe_run([agent], trial, notes, other_env=there.env.settings())
    gap = mean_estimate((first - second) * (trial.direction() or 1))
    traces = differences.traces(found)
    answer = run, call, trial.judged_on, gap, found, others
    return TransferResult(*answer, seeds, scores, traces, mended, content, is_converted)
