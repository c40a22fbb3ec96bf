"""Several pairs' patching: each one's answer, then the mean over pairs."""

import re

from hookedmesa.analyses.patch import view as patch
from hookedmesa.analyses.patch.result import PatchResult, PooledPatchResult
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.reports.document import Block, provenance, table, with_interval
from hookedmesa.reports.render import Figures


def _call(result: PatchResult, protocol: str) -> str:
    call = result.calls[protocol]
    return (
        "not run"
        if call is None
        else ", ".join(filter(None, (call["call"] or "no call", call["locus"])))
    )


def calls_table(pairs: list[PatchResult]) -> Block:
    rows = [(pair.name, _call(pair, "audited"), _call(pair, "registered")) for pair in pairs]
    return table("", ("pair", "audited", "registered"), rows)


def describe(result: PooledPatchResult) -> list[Block]:
    protocol = "audited" if result.shared_call("audited") else "registered"
    answers = {_call(pair, protocol) for pair in result.pairs}
    lead = f"The {len(result.pairs)} pairs do not give one {protocol} answer."
    if len(answers) == 1:
        lead = f"All {len(result.pairs)} pairs give the same {protocol} answer: {answers.pop()}."
    blocks = [Block("lead", lead), calls_table(result.pairs)]
    pooled = result.pooled[
        (result.pooled["n_pairs"] > 1) & ~result.pooled["layer"].str.contains("+", regex=False)
    ]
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
    for pair in result.pairs:
        blocks += [Block("heading", pair.name), *patch.findings(pair)]
    return [*blocks, Block("heading", "Notes"), *provenance(result.run)]


def pair_figures(pairs: list[PatchResult]) -> Figures:
    # Only a bundled pair's name is safe in a file name.
    labels = [
        p.name if re.fullmatch(r"[a-z]+-v\d", p.name) else f"pair-{i}"
        for i, p in enumerate(pairs, 1)
    ]
    return {
        f"{label}-{name}": draw
        for label, pair in zip(labels, pairs, strict=True)
        for name, draw in patch.figures(pair).items()
    }


def figures(result: PooledPatchResult) -> Figures:
    return pair_figures(result.pairs)
