"""Candidates and their scores, as findings in plain words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hookedmesa.analyses.diff.candidates import Candidate, Choices, Inputs, Layers, Parts, Rule
from hookedmesa.analyses.diff.confirm import Scored
from hookedmesa.analyses.diff.finding import Finding, Kind
from hookedmesa.analyses.diff.merit import CARRIES
from hookedmesa.analyses.diff.result import Call
from hookedmesa.analyses.diff.signals import Signals
from hookedmesa.errors import option
from hookedmesa.reports.document import amounts, listing, percent
from hookedmesa.stats.ratios import Estimate

MORE_TO_LOSE = "had_more_to_lose"


class Phrase(NamedTuple):
    """`place` ends "The gap arises ..."; `deed` says what is done, to `{own}` with `{other}`."""

    kind: Kind
    condition: str
    place: str
    deed: str
    where: Mapping[str, object]


@dataclass(frozen=True)
class Wording:
    """`better` and `worse` are the two policies' names."""

    better: str
    worse: str
    readout: str
    signals: Signals
    max_steps: int

    def _window(self, rule: Rule) -> Phrase:
        first = max((-int(-c.threshold // 1) for c in rule.clauses if not c.below), default=0)
        end = min(
            (-int(-c.threshold // 1) for c in rule.clauses if c.below), default=self.max_steps
        )
        span = f"steps {first} to {end - 1}" if end < self.max_steps else f"steps from {first} on"
        span = f"step {first}" if end == first + 1 else span
        deed = "letting {other} act just then"
        return Phrase("time", span, f"in {span}", deed, {"steps": [first, end - 1]})

    def _region(self, rule: Rule) -> Phrase:
        labels, channels, clauses, texts = self.signals.labels, self.signals.channels, [], []
        for column, below, threshold in rule.clauses:
            label, op = labels[column], "<" if below else ">="
            is_channel = column < len(channels)
            named = {"channel": channels[column], "label": label} if is_channel else {"name": label}
            clauses.append(named | {"op": op, "threshold": threshold})
            texts.append(f"{label} {op} {threshold:.10g}")
        text, deed = " and ".join(texts), "letting {other} act just there"
        return Phrase("region", text, f"where {text}", deed, {"rule": clauses})

    def phrase(self, candidate: Candidate) -> Phrase:
        match candidate:
            case Rule():
                is_time = candidate.columns == {self.signals.step_column}
                return self._window(candidate) if is_time else self._region(candidate)
            case Parts(chosen, total):
                text = f"action{'s' * (len(chosen) > 1)} {listing(chosen)}"
                place, deed = f"in {text} (of 0 to {total - 1})", "letting {other} set just that"
                return Phrase("action", text, place, deed, {"actions": list(chosen)})
            case Choices(worse, better):
                place = f"where {self.worse} picks action {worse} and {self.better} picks {better}"
                text, deed = (
                    f"action {worse} in place of {better}",
                    "letting {other} choose just there",
                )
                return Phrase("action", text, place, deed, {"actions": [worse, better]})
            case Layers(names, _, first):
                shown = [name + " (with its normaliser)" * (name == first) for name in names]
                text, deed = f"the weights of {listing(shown)}", "giving {own} those of {other}"
                return Phrase("weights", text, f"in {text}", deed, {"layers": list(names)})
        labels = [self.signals.channel_labels[column] for column in candidate.columns]
        where = {
            "channels": [self.signals.channels[c] for c in candidate.columns],
            "labels": labels,
        }
        return Phrase("input", listing(labels), "", "", where)

    def _reliance(self, scored: Scored, condition: str, scores: Mapping[str, Estimate]) -> str:
        losses = [
            (scores[f"{side}_loss"].value, getattr(self, side)) for side in ("better", "worse")
        ]
        # A policy that gains from losing a channel was misled by it, which is reliance too.
        (larger, more), (smaller, less) = sorted(losses, key=lambda each: -abs(each[0]))
        first, second = (
            f"{'costs' if loss >= 0 else 'gains'} {name} {amounts(abs(loss))[0]}"
            for loss, name in ((larger, more), (smaller, less))
        )
        test = f"scrambling that input {first} of {self.readout}, and {second}"
        if not scored.confirmed:
            return f"No difference in reliance on {condition} is confirmed: {test}."
        caveat = " That may only be because it has more to lose." * scored.had_more_to_lose
        return f"{more} relies more on {condition} than {less} does: {test}.{caveat}"

    def _hand_over(self, scored: Scored, phrase: Phrase, scores: Mapping[str, Estimate]) -> str:
        rescue, breaking, share, control = (
            scores[name].value for name in ("rescue", "break", "share", "control")
        )
        extent = f" ({percent(share)} of the steps)" * isinstance(scored.candidate, Rule | Choices)
        opening = "The gap arises" if min(rescue, breaking) >= CARRIES else "Part of the gap arises"
        opening = opening if scored.confirmed else "It is not confirmed that the gap arises"
        deed = phrase.deed.format(own=self.worse, other=self.better)
        sentence = (
            f"{opening} {phrase.place}{extent}: {deed} closes {percent(rescue)} of the gap, and "
            f"the reverse opens {percent(breaking)} of it. Handing over at random gives "
            f"{percent(control)}."
        )
        if scored.confirmed and min(rescue, breaking) > 1.05:
            sentence += f" Over 100% means that in the rest, {self.worse} is the better policy."
        elif scored.confirmed and max(rescue, breaking) > 1.05:
            sentence += " Over 100% means that the mix goes beyond both policies."
        return sentence

    def finding(self, scored: Scored) -> Finding:
        phrase, scores = self.phrase(scored.candidate), scored.estimates()
        if isinstance(scored.candidate, Inputs):
            sentence = self._reliance(scored, phrase.condition, scores)
            phrase = phrase._replace(where={**phrase.where, MORE_TO_LOSE: scored.had_more_to_lose})
        else:
            sentence = self._hand_over(scored, phrase, scores)
        kind, condition, _, _, where = phrase
        return Finding(kind, sentence, scored.confirmed, condition, scored.seeds, scores, where)

    def call(self, found: Sequence[Finding], tried: Mapping[str, int]) -> tuple[Call, str]:
        """`tried` counts the search's candidates of each kind."""
        confirmed = [finding for finding in found if finding.confirmed]
        counts = listing([f"{count} {kind}" for kind, count in tried.items()] or ["no"])
        nowhere = (
            f"No one place was found to carry the gap: of {counts} candidates, none was confirmed "
            "to do better than handing over at random. The gap may be spread over the whole "
            f"behaviour, or take more episodes to place ({option('budget', 'N')})."
        )
        if not confirmed:
            return "spread", nowhere
        most, first = max(finding.carries for finding in confirmed), confirmed[0]
        if first.kind == "input":
            both = [first.sentence, nowhere]
            return "partial", " ".join(both[::-1] if first.where[MORE_TO_LOSE] else both)
        left = f" Up to {percent(1 - most)} of the gap is left." * (most < CARRIES)
        swaps = "".join(
            f" Within the network, {each.condition} carry {percent(each.carries)} of the gap."
            for each in confirmed[1:]
            if each.kind == "weights"
        )
        return "partial" if left else "localized", first.sentence + left + swaps
