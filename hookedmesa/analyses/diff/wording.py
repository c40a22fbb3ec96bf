"""Every sentence of `diff`: the gap, each finding, the answer, and the description."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Shaped

from hookedmesa.analyses.diff.comparison import Comparison
from hookedmesa.analyses.diff.confirm import CARRIES, SMALLEST_EFFECT, Scored
from hookedmesa.analyses.diff.how import How
from hookedmesa.analyses.diff.hybrids import Candidate, Choices, Inputs, Layers, Parts
from hookedmesa.analyses.diff.result import Call, Failure, Finding, Kind
from hookedmesa.analyses.diff.search import Search
from hookedmesa.analyses.diff.traits import acts_otherwise
from hookedmesa.analyses.diff.visits import Visits, disagreement
from hookedmesa.analyses.rules import Rule
from hookedmesa.analyses.search import first_failure
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.protocol import Environment, group_with
from hookedmesa.errors import option
from hookedmesa.reports.document import amounts, listing, percent
from hookedmesa.stats.ratios import Estimate, Sample, ratio_estimate, t_statistic

MORE_TO_LOSE = "had_more_to_lose"
# In units of the actions' spread.
NEARLY_ALIKE = 0.05
MOST_RIVALS = 2


class Phrase(NamedTuple):
    """`place` ends "The gap arises ..."; `deed` says what is done, to `{own}` with `{other}`."""

    kind: Kind
    condition: str
    place: str
    deed: str
    where: Mapping[str, object]


@dataclass(frozen=True)
class Wording:
    """`better` and `worse` are the two policies' names. Without a `direction`, neither is called
    so, and the first is the one with more of the readout."""

    better: str
    worse: str
    readout: str
    direction: int | None
    visits: Visits
    env: Environment

    @classmethod
    def of(cls, compared: Comparison) -> Self:
        trial, visits = compared.hybrids.trial, compared.hybrids.visits
        return cls(*compared.names, trial.judged_on, trial.direction(), visits, trial.env)

    def gap(self, compared: Comparison, how: How) -> str:
        """With what failing has to do with it."""
        said = self._means(compared)
        if how.is_by_failing and self.direction:
            return joined([f"{said.removesuffix('.')}, because {how.failures()}", how.split()])
        return joined([said, how.failures(), how.split()])

    def _means(self, compared: Comparison) -> str:
        ahead, behind = amounts(*compared.readouts.mean(axis=1).tolist())
        seeds = f"over {len(compared.gaps):,} seeds"
        if not compared.is_real:
            most = compared.gap.high
            missed = f"A gap of up to {amounts(most)[0]} could have been missed. " if most else ""
            alike = likeness(self.visits.scaled, self.visits.discrete)
            return (
                f"{self.better} and {self.worse} do not measurably differ on {self.readout} "
                f"({ahead} and {behind}, {seeds}). {missed}{alike}"
            )
        means = f"{ahead} against {behind} {seeds}"
        if self.direction is None:
            return (
                f"{self.better} has more {self.readout} than {self.worse}, {means}. Rescue and "
                f"break count higher as better; if lower is, pass {option('better', 'lower')}."
            )
        readout = f"{self.readout} (less is better)" if self.direction < 0 else self.readout
        return f"{self.better} beats {self.worse} on {readout}, {means}."

    def _window(self, rule: Rule) -> Phrase:
        first = max((math.ceil(c.threshold) for c in rule.clauses if not c.below), default=0)
        limit = self.env.max_steps
        end = min((math.ceil(c.threshold) for c in rule.clauses if c.below), default=limit)
        span = f"steps {first} to {end - 1}" if end < limit else f"steps from {first} on"
        span = f"step {first}" if end == first + 1 else span
        deed = "letting {other} act just then"
        return Phrase("time", span, f"in {span}", deed, {"steps": [first, end - 1]})

    def _region(self, rule: Rule) -> Phrase:
        clauses, texts = rule.to_json(self.visits.signals), []
        for clause, (column, below, threshold) in zip(clauses, rule.clauses, strict=True):
            texts.append(f"{self.visits.signals.labels[column]} {clause['op']} {threshold:.10g}")
            # NaN is below no threshold, so it falls on the other side.
            if not below and np.isnan(self.visits.table[:, column]).any():
                clause["or_nan"] = True
                texts[-1] += " (or NaN)"
        text, deed = " and ".join(texts), "letting {other} act just there"
        return Phrase("region", text, f"where {text}", deed, {"rule": clauses})

    def phrase(self, candidate: Candidate) -> Phrase:
        match candidate:
            case Rule():
                is_time = candidate.columns == {self.visits.signals.step_column}
                return self._window(candidate) if is_time else self._region(candidate)
            case Parts(chosen, total):
                text = f"{'actions' if len(chosen) > 1 else 'action'} {listing(chosen)}"
                place, deed = f"in {text} (of 0 to {total - 1})", "letting {other} set just that"
                group, is_whole = group_with(self.env, "actions", chosen)
                if group:
                    text = f"the actions of {group}" if is_whole else f"{text} of {group}"
                    place = f"in {text}"
                named = {"group": group} if group else {}
                return Phrase("action", text, place, deed, {"actions": list(chosen), **named})
            case Choices(worse, better):
                place = f"where {self.worse} picks action {worse} and {self.better} picks {better}"
                text = f"action {worse} in place of {better}"
                deed = "letting {other} choose just there"
                return Phrase("action", text, place, deed, {"actions": [worse, better]})
            case Layers(names, _, first, changed):
                shown = [name for layer, name in changed if layer in names]
                is_weights = shown or first not in names
                parts = [f"the weights of {listing(shown or names)}"] if is_weights else []
                text = " and ".join(parts + ["the observation normalisers"] * (first in names))
                deed = "giving {own} those of {other}"
                return Phrase("weights", text, f"in {text}", deed, {"layers": list(names)})
        signals = self.visits.signals
        labels = [signals.labels[column] for column in candidate.columns]
        channels = [signals.channels[column] for column in candidate.columns]
        group, is_whole = group_with(self.env, "channels", channels)
        text = f"the channels of {group}" if is_whole else listing(labels)
        where = {"channels": channels, "labels": labels} | ({"group": group} if group else {})
        return Phrase("input", text, "", "", where)

    def _reliance(self, scored: Scored, condition: str, scores: Mapping[str, Estimate]) -> str:
        losses = [(scores["better_loss"], self.better), (scores["worse_loss"], self.worse)]
        # A policy that gains from losing a channel was misled by it, which is reliance too.
        (larger, more), (smaller, less) = sorted(losses, key=lambda each: -abs(each[0].value))

        def change(loss: Estimate, what: str) -> str:
            verb = "lowers" if loss.value * (self.direction or 1) >= 0 else "raises"
            return f"{verb} {what} by {amounts(abs(loss.value))[0]}"

        first, second = change(larger, f"{more}'s {self.readout}"), change(smaller, f"{less}'s")
        test = f"scrambling that input {first}, and {second}"
        if not scored.confirmed:
            return f"No difference in reliance on {condition} is confirmed: {test}."
        if min(larger.high, smaller.high) < 0 < max(larger.low, smaller.low):
            return f"{more} and {less} respond to {condition} in opposite ways: {test}."
        caveat = " That may only be because it has more to lose." if scored.had_more_to_lose else ""
        return f"{more} relies more on {condition} than {less} does: {test}.{caveat}"

    def _remark(self, rescue: Estimate, breaking: Estimate) -> str:
        """What the intervals of a confirmed finding add to its estimates."""
        least, whole = min(rescue.low, breaking.low), 1 + 10 * SMALLEST_EFFECT
        if least > whole:
            lead = "is the better policy" if self.direction else f"gets more {self.readout}"
            return f" Over 100% means that in the rest, {self.worse} {lead}."
        if max(rescue.low, breaking.low) > whole:
            return " Over 100% means that the mix goes beyond both policies."
        if least < 0.5 and min(rescue.value, breaking.value) >= CARRIES:
            return f" These seeds would also allow as little as {percent(max(least, 0))}."
        return ""

    def _hand_over(self, scored: Scored, phrase: Phrase, scores: Mapping[str, Estimate]) -> str:
        said = {name: percent(score.value) for name, score in scores.items()}
        place = phrase.place
        if isinstance(scored.candidate, Rule | Choices):
            place += f" ({said['share']} of the steps)"
        deed = phrase.deed.format(own=self.worse, other=self.better)
        test = (
            f"{deed} closes {said['rescue']} of the gap (at random, {said['control_rescue']}), and "
            f"the reverse opens {said['break']} of it (at random, {said['control_break']})."
        )
        if not scored.confirmed:
            return f"It is not confirmed that the gap arises {place}: {test}"
        opening = "The gap arises" if scored.is_answer else "Part of the gap arises"
        return f"{opening} {place}: {test}{self._remark(scores['rescue'], scores['break'])}"

    def finding(self, scored: Scored) -> Finding:
        phrase, scores = self.phrase(scored.candidate), scored.estimates()
        kind, condition, _, _, where = phrase
        if kind == "input":
            sentence = self._reliance(scored, condition, scores)
            where = {**where, MORE_TO_LOSE: scored.had_more_to_lose}
        else:
            sentence = self._hand_over(scored, phrase, scores)
        return Finding(
            kind, sentence, scored.confirmed, condition, len(scored.seeds), scores, where
        )

    def _behaviour(self, candidate: Candidate, names: Sequence[str]) -> str:
        """What the worse policy does where it is handed over."""
        actions, opening = self.visits.actions, "There"
        match candidate:
            case Rule():
                actions = actions[:, candidate.holds(self.visits.table)]
            case Parts(chosen):
                is_chosen = np.isin(range(actions.shape[2]), chosen)
                actions, opening = actions * is_chosen, "In the same states"
            case Layers():
                actions, opening = actions[:, self.visits.drivers == 1], "In its own episodes"
            case _:
                return ""
        scales = self.visits.surveys[0].scales
        deed = acts_otherwise(actions, self.visits.discrete, names, self.better, scales)
        return f"{opening}, {self.worse} {deed}." if deed else ""

    def explained(self, scored: Scored, search: Search, others: Sequence[Scored]) -> Finding:
        """If it is confirmed, with what the worse policy does there, and any rival rules."""
        finding, candidate = self.finding(scored), scored.candidate
        if not scored.confirmed or isinstance(candidate, Inputs):
            return finding
        behaviour = self._behaviour(candidate, action_names(search.hybrids.trial.env))
        rules = search.rivals(candidate) if isinstance(candidate, Rule) else []
        # Fresh seeds have the last word on those that they were spent on.
        weaker = [e.candidate for e in others if not e.confirmed or e.is_answer < scored.is_answer]
        rivals = [self.phrase(rule) for rule in rules if rule not in weaker]
        said = [finding.sentence, behaviour]
        if conditions := [each.condition for each in rivals[:MOST_RIVALS]]:
            other = "other rules" if conditions[1:] else "another rule"
            said.append(f"In the search, {other} did about as well: {'; '.join(conditions)}.")
        more = {"behaviour": behaviour or None, "rivals": [dict(each.where) for each in rivals]}
        return replace(finding, sentence=joined(said), where={**finding.where, **more})

    def failures(self, search: Search, scored: Sequence[Scored]) -> list[Failure]:
        def test(candidate: Candidate) -> str:
            deed = "scrambling" if isinstance(candidate, Inputs) else "handing over"
            return f"{deed} {self.phrase(candidate).condition}"

        found = []
        for each in scored:
            if each.failed_on is not None:
                found.append(Failure(test(each.candidate), each.failed_on))
            elif (seed := first_failure(each.outcome.control, each.seeds)) is not None:
                found.append(Failure(f"the control for {test(each.candidate)}", seed))
        return found + [Failure(test(each), seed) for each, seed in search.race.failed.items()]

    def _nowhere(self, search: Search) -> str:
        kinds = Counter(self.phrase(each).kind for each in search.race.scores)
        tried = listing([f"{n} {kind}" for kind, n in kinds.items() if kind != "input"] or ["no"])
        more = f"more episodes to place ({option('budget', 'N')})"
        cause = f"The gap may be spread over the whole behaviour, or take {more}."
        if t_statistic(search.ranking.gaps) <= 1:
            seeds = len(search.ranking.seeds)
            cause = f"The search's {seeds} seeds hardly show the gap, so it takes {more}."
        return (
            f"No one place was found to carry the gap: {tried} candidates were tried on a few "
            "seeds, and the best were not confirmed to carry clearly more than their share, and "
            f"than handing over at random. {cause}"
        )

    def call(self, found: Sequence[Finding], search: Search) -> tuple[Call, str]:
        """`found` has the findings in order, those that are confirmed first."""
        if not found or not found[0].confirmed:
            return "spread", self._nowhere(search)
        first = found[0]
        if first.kind == "input":
            both = [first.sentence, self._nowhere(search)]
            return "partial", " ".join(both[::-1] if first.where[MORE_TO_LOSE] else both)
        swaps = "".join(
            f" Within the network, {each.condition} carry {percent(each.carries)} of the gap."
            for each in found[1:]
            if each.confirmed and each.kind == "weights"
        )
        if first.carries >= CARRIES:
            return "localized", first.sentence + swaps
        left = f" About {percent(1 - first.carries)} of the gap is left unplaced."
        return "partial", first.sentence + left + swaps


def joined(sentences: Sequence[str]) -> str:
    return " ".join(filter(None, sentences))


def likeness(actions: Shaped[np.ndarray, "2 row part"], discrete: bool) -> str:
    apart = float(disagreement(actions, discrete).mean())
    if apart == 0:
        return "They act alike in every state that was compared."
    verb = "They act nearly alike" if apart < NEARLY_ALIKE else "They do not act alike"
    if discrete:
        return f"{verb}: in the same states, {percent(apart)} of their choices differ."
    return f"{verb}: in the same states, their actions are {percent(apart)} of their spread apart."


def _concentration(gaps: Sample) -> str:
    if np.ptp(gaps) == 0:
        return "Every seed gives the same gap, so other seeds may be no fresh test of a finding."
    holding = int(np.argmax(np.sort(gaps)[::-1].cumsum() >= 0.9 * gaps.sum())) + 1
    ahead = int((gaps < -1e-5 * abs(gaps.mean())).sum())
    return f"{holding} of {len(gaps)} seeds hold 90% of the gap, and {ahead} go the other way."


def description(compared: Comparison) -> list[str]:
    """What the two policies do by themselves. None of it tests a cause."""
    env = compared.hybrids.trial.env
    lines = [_concentration(compared.gaps)] if compared.is_real and env.repeats else []
    if (compared.steps == (limit := env.max_steps)).all():
        return [*lines, f"Every episode of both policies lasts the full {limit:,} steps."]
    for name, each in zip(compared.names, compared.steps, strict=True):
        early = each[each < limit]
        when = f", typically at step {np.median(early):,.0f}" if len(early) else ""
        part = percent(len(early) / len(each))
        lines.append(f"{name} ends {part} of its episodes before the limit of {limit:,}{when}.")
    return lines


def last_takeover(search: Search, words: Wording) -> Iterator[str]:
    """Only of those steps at which the interval is on one side of `CARRIES`."""
    rescues = {}
    for rule in search.takeovers():
        if rule in search.race.scores:
            both, gaps = search.ranking.effects(rule)
            if gaps.sum() > 0:
                rescues[math.ceil(rule.clauses[0].threshold)] = ratio_estimate(both[0], gaps)
    late = min((step for step in rescues if rescues[step].high < CARRIES), default=math.inf)
    in_time = [step for step in rescues if rescues[step].low >= CARRIES and step < late]
    opening = f"On a few seeds, if {words.better} takes over from {words.worse} at step"
    if in_time:
        yield f"{opening} {max(in_time)}, it still closes over {percent(CARRIES)} of the gap."
    if late < math.inf:
        yield f"{opening} {late}, it closes under {percent(CARRIES)} of the gap."
