"""A protocol's call, in words, with how firmly these seeds support it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Generic, TypeVar

from hookedmesa.stats.audited import AuditedVerdict
from hookedmesa.stats.patching import Measurements, Rules, Summary
from hookedmesa.stats.registered import RegisteredVerdict

SETTLED_FROM = 0.8
MOST_SIMULATED_SEEDS = 2048
Verdict = TypeVar("Verdict", AuditedVerdict, RegisteredVerdict)


@dataclass(frozen=True)
class Call(Generic[Verdict]):
    """
    Attributes:
        recurrence: For each part of the verdict, the share of resamples that give it again.
        settled: Whether the call and the locus recur together often enough. None without each
            seed's results.
        seeds_needed: About how many would settle an unsettled call, if any number tried would.
        doubt: The end of `sentence` that says so, if it is unsettled.
    """

    verdict: Verdict
    sentence: str
    recurrence: dict[str, float]
    settled: bool | None = None
    seeds_needed: int | None = None
    doubt: str = ""

    def to_json(self) -> dict[str, object]:
        shares = {f"{part}_recurrence": share for part, share in self.recurrence.items()}
        firmness = {"settled": self.settled, "seeds_needed": self.seeds_needed}
        return asdict(self.verdict) | {"sentence": self.sentence} | shares | firmness


def _seeds_needed(
    judge: Callable[[Summary, Rules], Verdict], measured: Measurements, rules: Rules
) -> tuple[int | None, int]:
    """The fewest seeds at which one answer would recur often enough, if more seeds were like
    these; and the most that were tried."""
    count = tried = len(measured.seeds)
    for times in (2, 4, 8, 16):
        if times * count > max(MOST_SIMULATED_SEEDS, 2 * count):
            break
        summaries, tried = measured.resampled_at(times * count), times * count
        answers = Counter((v.call, v.locus) for v in (judge(each, rules) for each in summaries))
        if max(answers.values()) >= SETTLED_FROM * len(summaries):
            return tried, tried
    return None, tried


def make_call(
    judge: Callable[[Summary, Rules], Verdict],
    verdict: Verdict,
    sentence: str,
    measured: Measurements | None,
    rules: Rules,
) -> Call[Verdict]:
    if measured is None:
        return Call(verdict, sentence, {})
    others = [judge(summary, rules) for summary in measured.resampled_summaries]

    def share(*parts: str) -> float:
        same = (all(getattr(o, part) == getattr(verdict, part) for part in parts) for o in others)
        return sum(same) / len(others)

    parts = ["call", "locus", *["mech"] * isinstance(verdict, RegisteredVerdict)]
    together = share("call", "locus")
    call = Call(verdict, sentence, {part: share(part) for part in parts}, together >= SETTLED_FROM)
    if call.settled:
        return call
    needed, tried = _seeds_needed(judge, measured, rules)
    advice = (
        f"About {needed:,} seeds should settle it"
        if needed
        else f"It would take over {tried:,} seeds"
    )
    doubt = (
        f"This is unsettled: it recurs in only {int(100 * together)}% of resamples of the "
        f"{len(measured.seeds):,} seeds. {advice}."
    )
    return replace(call, sentence=f"{sentence} {doubt}", seeds_needed=needed, doubt=doubt)
