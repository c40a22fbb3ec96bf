"""Several pairs' patching: each one's answer, then the mean over pairs."""

import re
from collections.abc import Sequence

import pandas as pd

from hookedmesa.analyses.patch import view
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, table, with_interval


def _call(result: PatchFindings, protocol: str) -> str:
    verdict = getattr(result, protocol)
    if verdict is None:
        return "not run"
    return ", ".join(filter(None, (verdict.call or "no call", verdict.locus)))


def calls_table(pairs: Sequence[PatchFindings]) -> Block:
    rows = [(pair.name, _call(pair, "audited"), _call(pair, "registered")) for pair in pairs]
    return table("", ("pair", "audited", "registered"), rows)


def describe(pairs: Sequence[PatchFindings], means: pd.DataFrame) -> list[Block]:
    protocol = "audited" if all(pair.audited for pair in pairs) else "registered"
    answers = {_call(pair, protocol) for pair in pairs}
    lead = f"The {len(pairs)} pairs do not give one {protocol} answer."
    if len(answers) == 1:
        lead = f"All {len(pairs)} pairs give the same {protocol} answer: {answers.pop()}."
    if explained := sum(pair.explanation is not None for pair in pairs):
        lead += f" For {explained} without a layer, hand-over tests follow."
    calls = [getattr(pair, f"{protocol}_call") for pair in pairs]
    if unsettled := sum(call is not None and call.settled is False for call in calls):
        lead += f" It is unsettled for {unsettled} of them, and needs more seeds."
    blocks = [Block("lead", lead), calls_table(pairs)]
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
    return blocks


def figures(pairs: Sequence[PatchFindings]) -> Figures:
    # Only a bundled pair's name is safe in a file name.
    labels = [
        p.name if re.fullmatch(r"[a-z]+-v\d", p.name) else f"pair-{i}"
        for i, p in enumerate(pairs, 1)
    ]
    return {
        f"{label}-{name}": draw
        for label, pair in zip(labels, pairs, strict=True)
        for name, draw in view.figures(pair).items()
    }
