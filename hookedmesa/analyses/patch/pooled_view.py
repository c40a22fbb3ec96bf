"""Several pairs' patching: each one's answer, then the mean over pairs."""

import re
from collections.abc import Sequence

import pandas as pd

from hookedmesa.analyses.patch import answer, pictures, view
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES, REGISTERED_CALLS
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, as_detail, table, with_interval


def _call(result: PatchFindings, protocol: str) -> str:
    verdict = getattr(result, protocol)
    if verdict is None:
        return "not run"
    return ", ".join(filter(None, (verdict.call or "no call", verdict.locus)))


def calls_table(pairs: Sequence[PatchFindings]) -> Block:
    rows = [(pair.name, _call(pair, "audited"), _call(pair, "registered")) for pair in pairs]
    return table("", ("pair", "audited", "registered"), rows)


def _place(result: PatchFindings) -> str:
    """The answer in a few words."""
    verdict = result.audited or result.registered
    assert verdict is not None
    if verdict.locus is not None:
        return f"{'complete ' * (verdict.call == 'distributed')}at {verdict.locus}"
    is_explained = result.explanation is not None and result.explanation.call != "no-gap"
    return "not placed in a layer" if is_explained or answer.has_gap(result) else "not measurable"


def _answers(pairs: Sequence[PatchFindings]) -> list[Block]:
    places, is_coded = [_place(pair) for pair in pairs], all(map(answer.is_the_studys, pairs))
    lead = f"The {len(pairs)} pairs do not give one answer."
    if len(set(places)) == 1:
        lead = f"In each of the {len(pairs)} pairs, the difference is {places[0]}."
    calls = [pair.audited_call or pair.registered_call for pair in pairs]
    if unsettled := sum(call is not None and call.settled is False for call in calls):
        lead += f" It is unsettled for {unsettled} of them, and needs more seeds."
    rows, terms = [], dict[str, str]()
    for pair, place, call in zip(pairs, places, calls, strict=True):
        explained = pair.explanation or pair.weights
        found = explained.found if explained else []
        also = next((each.condition for each in found if each.confirmed), "-")
        doubt = " (unsettled)" * bool(call and call.doubt)
        rows.append((pair.name, place + doubt, also, _call(pair, "registered"))[: 3 + is_coded])
        if is_coded and pair.registered and pair.registered.call:
            terms[pair.registered.call] = REGISTERED_CALLS[pair.registered.call]
    header = ("pair", "the difference is", "the gap is traced to", "registered")[: 3 + is_coded]
    unaudited = Block("note", "These calls are not audited; replay can name the wrong layer.")
    is_audited = all(pair.audited for pair in pairs)
    return [Block("lead", lead), table("", header, rows, terms), *[unaudited] * (not is_audited)]


def describe(pairs: Sequence[PatchFindings], means: pd.DataFrame) -> list[Block]:
    blocks = [calls_table(pairs)]
    pooled = means[(means["n_pairs"] > 1) & ~means["layer"].str.contains("+", regex=False)]
    for (_, readout), group in pooled.groupby(["hidden_layers", "readout"], sort=False):
        rows = [
            (
                row["protocol"],
                DIRECTION_NAMES[row["direction"]],
                row["layer"],
                with_interval(row, "transfer"),
                row["n_pairs"],
            )
            for row in group.sort_values(
                ["protocol", "direction"], ascending=[True, False]
            ).to_dict("records")
        ]
        title = f"Mean transfer of {readout}; the interval resamples pairs, then episodes"
        blocks.append(
            table(title, ("protocol", "direction", "layer", "transfer [95%]", "pairs"), rows)
        )
    if pooled.empty:
        blocks.append(
            Block(
                "note",
                "Nothing is pooled: that takes two pairs with a gap, the same layers and readout, "
                "and each seed's results.",
            )
        )
    for pair in pairs:
        blocks += [Block("heading", pair.name), *view.describe(pair)]
    return [*_answers(pairs), *as_detail(blocks)]


def figures(pairs: Sequence[PatchFindings]) -> Figures:
    # Only a bundled pair's name is safe in a file name.
    labels = [
        p.name if re.fullmatch(r"[a-z]+-v\d", p.name) else f"pair-{i}"
        for i, p in enumerate(pairs, 1)
    ]
    return {
        f"{label}-{name}": draw
        for label, pair in zip(labels, pairs, strict=True)
        for name, draw in pictures.figures(pair).items()
    }
