"""What the two policies do by themselves, in words. None of it tests a cause."""

from collections.abc import Iterator, Sequence

import numpy as np

from hookedmesa.analyses.diff.merit import CARRIES
from hookedmesa.analyses.diff.search import Search
from hookedmesa.analyses.diff.visits import Survey, Visits
from hookedmesa.analyses.diff.wording import Wording
from hookedmesa.reports.document import amounts, percent
from hookedmesa.stats.bootstrap import has_gap
from hookedmesa.stats.ratios import Sample

# In units of the actions' spread.
ALIKE_WITHIN = 0.05
MOST_TERMS = 4


def likeness(visits: Visits) -> str:
    apart = float(visits.disagreement.mean())
    if apart == 0:
        return "They act alike in every state that was compared."
    verb = "They act nearly alike" if apart < ALIKE_WITHIN else "They do not act alike"
    if visits.discrete:
        return f"{verb}: in the same states, {percent(apart)} of their choices differ."
    return f"{verb}: in the same states, their actions are {percent(apart)} of their spread apart."


def concentration(gaps: Sample, worse: str) -> str:
    if np.ptp(gaps) == 0:
        return "Every seed gives the same gap, so other seeds may be no fresh test of a finding."
    holding = int(np.argmax(np.sort(gaps)[::-1].cumsum() >= 0.9 * gaps.sum())) + 1
    ahead = int((gaps < -1e-5 * abs(gaps.mean())).sum())
    return f"{holding} of {len(gaps)} seeds hold 90% of the gap, and {worse} is ahead on {ahead}."


def endings(steps: Sequence[Sample], words: Wording) -> Iterator[str]:
    if all((each == words.max_steps).all() for each in steps):
        yield f"Every episode of both policies lasts the full {words.max_steps:,} steps."
        return
    for name, each in zip((words.better, words.worse), steps, strict=True):
        early = each[each < words.max_steps]
        when = f", typically at step {np.median(early):,.0f}" if len(early) else ""
        part = percent(len(early) / len(each))
        yield f"{name} ends {part} of its episodes before the limit of {words.max_steps:,}{when}."


def reward_terms(better: Survey, worse: Survey, words: Wording) -> Iterator[str]:
    both = {k: (own, worse.terms[k]) for k, own in better.terms.items() if k in worse.terms}
    differing = {k: (a.mean(), b.mean()) for k, (a, b) in both.items() if has_gap(a, b)}
    largest = sorted(differing, key=lambda k: -abs(differing[k][0] - differing[k][1]))
    if terms := [f"{k} {' against '.join(amounts(*differing[k]))}" for k in largest[:MOST_TERMS]]:
        yield f"Reward terms in info, {words.better} against {words.worse}: {'; '.join(terms)}."


def last_takeover(search: Search, words: Wording) -> Iterator[str]:
    rescues = {
        words.phrase(rule).where["steps"][0]: search.ledger.guesses[rule].first  # type: ignore[index]
        for rule in search.takeovers()
        if rule in search.ledger.runs
    }
    late = min((step for step, rescue in rescues.items() if rescue < CARRIES), default=None)
    in_time = max((step for step in rescues if late is None or step < late), default=None)
    can = [f"can take over from {words.worse} as late as step {in_time} and recover"]
    cannot = [f"does not recover when it takes over at step {late}"]
    if parts := can * (in_time is not None) + cannot * (late is not None):
        yield f"On a few seeds, {words.better} {', but '.join(parts)}."
