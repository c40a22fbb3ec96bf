"""From a gap to findings: search, confirm, and put into words and pictures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from hookedmesa.analyses.common import DRAWN_SEEDS, pictures_of
from hookedmesa.analyses.diff.candidates import Inputs, Rule
from hookedmesa.analyses.diff.comparison import Comparison, DiffPlan
from hookedmesa.analyses.diff.confirm import RUNS, Jury, Scored
from hookedmesa.analyses.diff.description import last_takeover
from hookedmesa.analyses.diff.finding import Finding
from hookedmesa.analyses.diff.merit import CARRIES, hand_over_merit
from hookedmesa.analyses.diff.pictures import Painter, best_seeds
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.search import Search
from hookedmesa.analyses.diff.swaps import hybrids, swappable_layers
from hookedmesa.analyses.diff.viewing import with_finding
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.reports.canvas import Figures

# Of the episodes that are left once the gap is settled; less if the trial's seeds need the rest.
SEARCH_PORTION, SMALLEST_PORTION = 0.55, 0.2


def _standing(finding: Finding) -> tuple[bool, bool, bool, float]:
    """A few layers that carry the gap come first, since they name a cause inside the network."""
    carries, scores = finding.carries >= CARRIES, finding.scores
    merit = -10.0
    if finding.kind != "input":
        merit = hand_over_merit(*(scores[name].value for name in ("rescue", "break", "share")))
    inside = carries and finding.kind == "weights" and scores["share"].value < 0.7
    return finding.confirmed, carries, inside, merit


def _pictures(
    ranked: Sequence[tuple[Finding, Scored]], painter: Painter, seeds: Sequence[int], sign: float
) -> Figures:
    pictures: Figures = {}
    for place, (finding, scored) in enumerate(ranked, start=1):
        pictures[f"finding-{place}"] = partial(painter.finding, finding, scored, seeds, sign)
        if isinstance(scored.candidate, Rule) and painter.visits.signals.components is not None:
            pictures[f"finding-{place}-frames"] = partial(painter.frames, scored.candidate)
    return pictures


def with_findings(result: DiffResult, compared: Comparison, plan: DiffPlan) -> DiffResult:
    """`result` states a gap, and gains what explains it."""
    bench, baselines, words = compared.bench, compared.baselines, compared.words
    spare = 1 - RUNS * len(bench.trial.seeds) / bench.budget.left
    portion = min(max(spare, SMALLEST_PORTION), SEARCH_PORTION)
    search = Search(bench, compared.searched, int(portion * bench.budget.left))
    nominees = search.nominees(swappable_layers(bench.sides, plan.one_run), plan.only_weights)
    scored = Jury(bench, baselines, compared.better).score(nominees)
    ranked = [(words.finding(each), each) for each in scored]
    ranked.sort(key=lambda both: _standing(both[0]), reverse=True)
    found = [finding for finding, _ in ranked]
    ledger, names = search.ledger, (words.better, words.worse)
    call, answer = words.call(
        found,
        Counter(words.phrase(each).kind for each in ledger.runs if not isinstance(each, Inputs)),
    )
    mixes = {
        place: hybrids(each.candidate, bench.sides, names, bench.visits.signals)
        for place, (_, each) in enumerate(ranked)
        if not isinstance(each.candidate, Inputs)
    }
    directions = {each: guess[:2] for each, guess in ledger.guesses.items()}
    painter = Painter(bench.visits, words, search.proposer.columns, directions)
    pictures = _pictures(ranked, painter, baselines.seeds, bench.sign)
    if 0 in mixes and not plan.only_weights:
        alone = [Intervened(side, [], name) for side, name in zip(bench.sides, names, strict=True)]
        best = bench.trial.on(baselines.seeds[i] for i in best_seeds(ranked[0][1])[:DRAWN_SEEDS])
        drawn = pictures_of([*alone, mixes[0]["rescue"]], best)
        pictures |= {f"finding-1-{name}": draw for name, draw in drawn.items()}
    return replace(
        result,
        call=call,
        sentence=f"{result.sentence} {answer}",
        found=found,
        description=[*result.description, *last_takeover(search, words)],
        # The first picture opens the page, where an unconfirmed finding would pass for the answer.
        pictures=result.pictures | pictures if call == "spread" else pictures | result.pictures,
        hybrids=mixes,
        replays=[with_finding(compared, ranked[0][1])] if ranked else result.replays,
    )
