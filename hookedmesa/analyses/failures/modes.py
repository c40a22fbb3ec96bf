"""The distinct ways in which episodes end badly, each a rule on the last observation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import scipy
import torch
from jaxtyping import Bool, Float, Int
from scipy import special

from hookedmesa.analyses.failures.criteria import Criterion, Failed
from hookedmesa.analyses.rates import share_of
from hookedmesa.analyses.rules import Chosen, Clause, Rule, Thresholds
from hookedmesa.analyses.signals import Signals, Table
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.observed import is_image
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.sites import image_unit_axis
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, concatenated, leaves
from hookedmesa.reports.document import percent

MOST_MODES, MOST_COLUMNS, MOST_STARTS, MOST_OTHERS = 5, 24, 8, 6000
# A rule is sharp if this share of the states on which it holds are failures' last ones. One that
# is not must cover a larger part of the failures to count as a mode.
SHARP, LARGE_PART = 0.8, 0.2
# On fresh episodes: the most of all other states on which a rule may hold, and its level.
MOST_ELSEWHERE, CHANCE = 0.05, 0.01
# Fewer failures than this lie past all other states by chance.
FEWEST_PAST = 5
# A threshold that so few other states pass is told as the limit that ends the episode.
AT_A_LIMIT = 0.01
# A sample of states as a `whole_table`, and the episode of each.
States = Float[np.ndarray, "_state signal"]
Owners = Int[np.ndarray, " _state"]
OF_A_PICTURE = ("image brightness", "image centre from the top", "image centre from the left")
_IDIOMS = {
    ("CartPoleEnv", "cart position"): "the cart leaves the {} edge",
    ("CartPoleEnv", "pole angle"): "the pole falls to the {}",
    ("LunarLander", "x"): "it flies off to the {}",
}


def is_commoner(among: Chosen, others: Bool[np.ndarray, " _other"], alpha: float) -> bool:
    """By Fisher's exact test. `scipy.stats` is slow to import, so it is loaded only here."""
    counts = np.array([[own.sum(), (~own).sum()] for own in (among, others)])
    return bool(scipy.stats.fisher_exact(counts, alternative="greater").pvalue < alpha)


def marks_any_end(in_failures: Chosen, in_sound: Bool[np.ndarray, " _sound"]) -> bool:
    """Whether sound episodes may end so just as often, as when a goal ends both kinds."""
    return bool(in_sound.any()) and not is_commoner(in_failures, in_sound, CHANCE)


def in_picture(what: int, obs: Rows) -> Float[np.ndarray, " row"]:
    """One `OF_A_PICTURE`. A centre is that of its brightness, from 0 at the top or left to 1."""
    images = next(filter(is_image, leaves(obs))).cpu().float()
    if images.ndim > 3:
        planes = images.movedim(image_unit_axis(images.shape[1:]), -1).flatten(3)
        # Planes that are not colours are most likely frames, of which the last is newest.
        images = planes.mean(dim=-1) if planes.shape[-1] == 3 else planes[..., -1]
    if what == 0:
        return images.mean(dim=(1, 2)).numpy()
    profile = images.abs().sum(dim=3 - what)
    centre = profile @ torch.linspace(0, 1, profile.shape[1]) / profile.sum(dim=1).clamp(min=1e-9)
    return centre.numpy()


def _in_picture(what: int, step: Step) -> Float[np.ndarray, " row"]:
    return in_picture(what, step.obs)


def play_sampled(
    arm: Arm, trial: Trial, most_states: int, most_bytes: int = 2**62
) -> tuple[Endings, list[Step]]:
    """With a sample of the episodes' steps, to hold their last ones against."""
    sample = StepSample(most_bytes, most_states)
    sample.keeps_infos, label = True, f"Running {arm.name or arm.agent.info.name}"
    [endings] = play([arm], trial, label, sees_last=True, watchers=[sample])
    return endings, [entry.step for entry in sample.entries]


def signals_for(agent: Agent, trial: Trial, endings: Endings, sample: Sequence[Step]) -> Signals:
    """With three plain summaries of any picture."""
    has_image = any(map(is_image, leaves(endings.last.obs)))
    users = {name: partial(_in_picture, n) for n, name in enumerate(OF_A_PICTURE) if has_image}
    pairs = [slice(first, first + 2) for first in range(0, min(len(endings), 128), 2)]
    steps = [step.only(rows) for step in (endings.last, endings.first) for rows in pairs]
    return Signals([*steps, *sample], trial, users, [agent])


def whole_table(signals: Signals, step: Step) -> Table:
    return signals.table(step, range(len(signals.labels)))


def tiers(signals: Signals) -> list[list[int]]:
    """The columns that a rule reads if it can, and then with those that it otherwise may."""
    every = [column for column in range(len(signals.labels)) if column != signals.step_column]
    plain = [column for column in every if column < signals.first_component]
    found = dict.fromkeys(map(tuple, (every[: signals.step_column], plain, every)))
    return [list(columns) for columns in found if columns]


@dataclass(frozen=True)
class Mode:
    """
    Attributes:
        rule: It holds after the last step. None for the failures that no rule picks out.
        members: The episodes that failed in this way, which are a `share` of all that failed.
        elsewhere: The share of other states on which the rule holds.
        value: The one value within a band, as of a numbered state.
    """

    rule: Rule | None
    timed_out: bool
    members: Failed
    share: float
    elsewhere: float = 0.0
    value: float | None = None


class _Contrast:
    """Some failures' last states, against other states. Even episodes fit, and odd ones confirm."""

    def __init__(
        self, last: Table, group: Failed, sound: Failed, others: States, owners: Owners
    ) -> None:
        self.last, self.left, self.sound, self.others = last, group.copy(), sound, others
        self.is_fit, self.others_fit = np.arange(len(last)) % 2 == 0, owners % 2 == 0
        self.total, self._blunt = int(group.sum()), set[tuple[int, bool]]()

    def _table(self, episodes: Failed, others: Chosen) -> tuple[Thresholds, np.ndarray]:
        table = np.vstack([self.last[episodes], self.others[others]])
        return Thresholds(table, margin=0), (np.arange(len(table)) < episodes.sum()).astype(float)

    def _merit(self, rule: Rule, episodes: Failed, others: Chosen) -> tuple[float, float]:
        """The failures that it covers times its precision, and that precision."""
        hits = int(rule.holds(self.last)[episodes].sum())
        precision = hits / max(1, hits + int(rule.holds(self.others)[others].sum()))
        return hits * precision, precision

    def _slack(self, episodes: Failed, rule: Rule) -> float:
        """The room between the failures and the rest, of which a true limit leaves none."""
        [(column, below, _), *_] = rule.clauses
        own = self.last[episodes & rule.holds(self.last), column] * (-1 if below else 1)
        rest = self.others[~rule.holds(self.others), column] * (-1 if below else 1)
        if not (len(own) and len(rest)):
            return np.inf
        return float((own.min() - rest.max()) / (np.ptp(rest) + 1e-12))

    def _searched(self, columns: list[int], episodes: Failed) -> Rule | None:
        fitter, target = self._table(episodes, self.others_fit)
        splits = fitter.splits(target, columns)
        if not splits:
            return None
        best = [Rule.of(each.clause) for each in splits if each.fit >= 0.999 * splits[0].fit]
        single = min(best or [Rule.of(splits[0].clause)], key=partial(self._slack, episodes))
        merit = self._merit(single, episodes, self.others_fit)[0]
        if merit >= 0.9 * episodes.sum():
            return single
        columns = [each.clause.column for each in splits[:MOST_COLUMNS]]
        loose = [
            Clause(column, below, float(np.quantile(self.last[episodes, column], part)))
            for column in columns
            for below, part in ((True, 0.97), (False, 0.03), (True, 0.4), (False, 0.6))
        ]
        loose.sort(key=lambda clause: -fitter.fit(Rule.of(clause), target))
        double = fitter.box(target, columns, loose[:MOST_STARTS]) or single
        # Two thresholds always fit a little better than one.
        is_better = self._merit(double, episodes, self.others_fit)[0] > 1.2 * merit + 1
        return double if is_better else single

    def _holds_up(self, rule: Rule, fresh: Failed) -> bool:
        inside = rule.holds(self.others)[~self.others_fit]
        ends = rule.holds(self.last)
        hits = int(ends[fresh].sum())
        share = (inside.sum() + 1) / (len(inside) + 2)
        by_chance = special.bdtrc(hits - 1, int(fresh.sum()), share) if hits else 1.0
        is_sharp = self._merit(rule, fresh, ~self.others_fit)[1] >= SHARP
        is_large = ends[self.left].sum() >= LARGE_PART * self.total
        is_rare = inside.sum() <= MOST_ELSEWHERE * len(inside)
        is_clear = bool(by_chance < CHANCE and is_rare and (is_sharp or is_large))
        return is_clear and not marks_any_end(ends[fresh], ends[self.sound & ~self.is_fit])

    def _limit(self, columns: list[int], episodes: Failed) -> Rule | None:
        """The one threshold that most of these failures pass, and no other state does."""
        fitter, target = self._table(episodes, self.others_fit)
        found = (fitter.beyond(c, below, target == 0) for c in columns for below in (True, False))
        hits = {Rule.of(each): each.holds(self.last)[episodes].sum() for each in found if each}
        return max((r for r in hits if hits[r] >= FEWEST_PAST), key=hits.__getitem__, default=None)

    def _tightened(self, rule: Rule) -> Rule:
        """With its thresholds placed by all episodes, and past all other states if few are lost."""
        fitter, target = self._table(self.left, np.ones(len(self.others), bool))
        clauses = list(rule.clauses)
        for place, clause in enumerate(clauses):
            within = clauses[1 - place].holds(fitter.table) if clauses[1:] else target >= 0
            for _, new in fitter.splits(target, [clause.column], within):
                clause = new if new.below == clause.below else clause
            strict = fitter.beyond(clause.column, clause.below, within & (target == 0)) or clause
            kept, loosely = (target[within & e.holds(fitter.table)].sum() for e in (strict, clause))
            clauses[place] = strict if kept >= 0.9 * loosely else clause
        return Rule.of(*clauses)

    def next_rule(self, tiers: list[list[int]]) -> Rule | None:
        """A sharp one if there is any, which leaves the blunt ones fewer failures to blur."""
        fit, fresh = self.left & self.is_fit, self.left & ~self.is_fit
        blunt, most = None, 0.0
        for columns in tiers if fit.any() and fresh.any() else ():
            for search in (self._searched, self._limit):
                rule = search(columns, fit)
                if rule is not None and self._holds_up(rule, fresh):
                    merit, precision = self._merit(rule, fit, self.others_fit)
                    if precision >= SHARP:
                        return self._tightened(rule)
                    # One that shares a threshold's side with an earlier one is only its fringe.
                    is_new = self._blunt.isdisjoint(clause[:2] for clause in rule.clauses)
                    blunt, most = (rule, merit) if is_new and merit > 1.5 * most else (blunt, most)
        self._blunt |= {clause[:2] for clause in (blunt.clauses if blunt else ())}
        return blunt and self._tightened(blunt)


@dataclass(frozen=True)
class Modes:
    """How one policy's episodes fail. `found` has the commonest way first."""

    criterion: Criterion
    signals: Signals
    task: str
    failed: Failed
    found: Sequence[Mode]

    @classmethod
    def of(
        cls,
        endings: Endings,
        criterion: Criterion,
        trial: Trial,
        signals: Signals,
        states: States,
        owners: Owners,
    ) -> Self:
        """`endings` are from a log that `sees_last`."""
        failed, found = criterion.failed(endings), list[Mode]()
        last = np.nan_to_num(whole_table(signals, endings.last))
        drawn = np.random.default_rng(0).permutation(len(states))[:MOST_OTHERS]
        others = np.vstack([whole_table(signals, endings.before), last[~failed], states[drawn]])
        owners = np.concatenate([np.arange(len(last)), np.flatnonzero(~failed), owners[drawn]])
        # An episode that runs out of time may have been stuck for long.
        usable = ~(failed & endings.timed_out)[owners]
        others, owners = np.nan_to_num(others[usable]), owners[usable]
        for timed_out in (False, True):
            alike = endings.timed_out == timed_out
            contrast = _Contrast(last, failed & alike, ~failed & alike, others, owners)
            while len(found) < MOST_MODES and (rule := contrast.next_rule(tiers(signals))):
                members = contrast.left & rule.holds(last)
                values = np.unique(last[members, rule.clauses[0].column])
                is_one = len(values) == len(rule.columns) == 1 < len(rule.clauses)
                shares = float(members[failed].mean()), float(rule.holds(others).mean())
                found.append(Mode(rule, timed_out, members, *shares, values[0] if is_one else None))
                contrast.left &= ~members
            if (rest := contrast.left).any():
                found.append(Mode(None, timed_out, rest, float(rest[failed].mean())))
        found.sort(key=lambda mode: -mode.share)
        return cls(criterion, signals, trial.env.task, failed, found)

    @classmethod
    def sampled(
        cls, agent: Agent, trial: Trial, endings: Endings, criterion: Criterion, steps: list[Step]
    ) -> Self:
        """`steps` are a sample of these episodes', or of others', which are dealt among them."""
        signals, steps = signals_for(agent, trial, endings, steps), steps or [endings.first]
        states = np.vstack([whole_table(signals, step) for step in steps])
        seeds, rows = concatenated([(step.seeds, step.rows % len(endings)) for step in steps])
        places = {seed: place for place, seed in enumerate(endings.seeds.tolist())}
        owners = np.array(list(map(places.get, seeds.tolist(), rows.tolist())))
        return cls.of(endings, criterion, trial, signals, states, owners)

    def words(self, mode: Mode) -> str:
        """Such as "torso height drops below 0.7"."""
        if mode.rule is None:
            return "time runs out" if mode.timed_out else "no one or two thresholds mark its end"
        [first, *second] = mode.rule.clauses
        if mode.timed_out or second or mode.elsewhere >= AT_A_LIMIT:
            state = mode.rule.words(self.signals, "")
            if mode.value is not None:
                state = f"{spoken(self.signals.labels[first.column])} at {mode.value:g}"
            return f"{'time runs out' if mode.timed_out else 'it ends'} with {state}"
        said = first.words(self.signals, "moves")
        idiom = _IDIOMS.get((self.task, self.signals.labels[first.column]))
        return f"{idiom.format('left' if first.below else 'right')} ({said})" if idiom else said

    def ending(self, mode: Mode) -> dict[str, object]:
        rule = mode.rule.to_json(self.signals) if mode.rule else []
        return {"rule": rule, "condition": self.words(mode), "timed_out": mode.timed_out}

    def how(self) -> str:
        """It follows "It falls in 94% of episodes", and begins with a comma or is empty."""
        # Beside a way of running out of time, the other time-outs are just the rest.
        is_news = not any(mode.rule and mode.timed_out for mode in self.found)
        is_news = is_news and self.criterion.verb != "runs out of time"
        named = [mode for mode in self.found if mode.rule or (mode.timed_out and is_news)]
        if not named:
            return ""
        first, *others = named
        if first.share >= 0.9 and all(mode.members.mean() < 0.02 for mode in others):
            always = "always" if first.share == 1 else "nearly always"
            return f", {always} the same way: {self.words(first)}"
        if not others:
            return f". In {percent(first.share)} of those, {self.words(first)}"
        *ways, last = (f"{self.words(mode)} ({percent(mode.share)})" for mode in named)
        return f", in {len(named)} ways: {'; '.join(ways)}; or {last}"

    def sentence(self, subject: str = "It") -> str:
        part = "all" if self.failed.all() else share_of(self.failed)
        share = f"{part if self.failed.any() else 'none'} of {len(self.failed):,} episodes"
        return f"{subject} {self.criterion.verb} in {share}{self.how()}."
