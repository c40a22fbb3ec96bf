"""What `diff` found, in blocks. It imports no torch, so saved runs open quickly."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hookedmesa.analyses.diff.finding import Finding
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    as_detail,
    percent,
    share_with_interval,
    table,
    with_interval,
)

MOST_SHOWN = 4


def _share(finding: Finding, name: str) -> str:
    """A share has no bounds when the gap on its seeds could be 0."""
    score = finding.scores[name]
    unbounded = " [any]" * (not math.isfinite(score.high - score.low))
    return share_with_interval(finding.row(), name) + unbounded


def _hand_overs(found: Sequence[tuple[int, Finding]], better: str, worse: str) -> Block:
    rows = [
        (
            f"{place}. {finding.condition}",
            percent(finding.scores["share"].value),
            *(_share(finding, name) for name in ("rescue", "break")),
            percent(finding.scores["control"].value),
            "yes" if finding.confirmed else "no",
        )
        for place, finding in found
    ]
    terms = {
        "share": "how much was handed over, of the steps, actions or weights",
        "rescue": f"the gap closed when {worse} plays and {better} takes over just that",
        "break": f"the gap opened when {better} plays and {worse} takes over just that",
        "random": "the two, averaged, when as much is handed over at random",
        "confirmed": "it clearly does better than random",
    }
    if any(cell.endswith("[any]") for row in rows for cell in row[2:4]):
        terms["[any]"] = "on these seeds the gap is too uncertain to put bounds on a share of it"
    header = ("handed over", "share", "rescue", "break", "random", "confirmed")
    return table("Tested on fresh seeds, with 95% intervals", header, rows, terms)


def _reliance(found: Sequence[tuple[int, Finding]], better: str, worse: str) -> Block:
    rows = [
        (
            f"{place}. {finding.condition}",
            *(with_interval(finding.row(), name) for name in ("better_loss", "worse_loss")),
            "yes" if finding.confirmed else "no",
        )
        for place, finding in found
    ]
    header = ("scrambled input", f"{better} loses", f"{worse} loses", "confirmed")
    return table("Tested on fresh seeds, with 95% intervals", header, rows)


def _disagreements(found: Sequence[tuple[int, Finding]]) -> Block:
    rows = [
        (
            f"{place}. {finding.condition}",
            *(share_with_interval(finding.row(), name) for name in ("share", "disagreement")),
        )
        for place, finding in found
    ]
    return table("", ("where", "of the steps [95%]", "of the disagreement [95%]"), rows)


def tables(found: Sequence[Finding], better: str, worse: str) -> list[Block]:
    """The first finding's table is the evidence, and any others are details."""
    groups: dict[str, list[tuple[int, Finding]]] = {}
    for place, finding in enumerate(found, start=1):
        score = next(n for n in ("rescue", "better_loss", "share") if n in finding.scores)
        groups.setdefault(score, []).append((place, finding))
    blocks = []
    for score, own in groups.items():
        for part in filter(None, (own[:MOST_SHOWN], own[MOST_SHOWN:])):
            make = _hand_overs if score == "rescue" else _reliance
            blocks.append(_disagreements(part) if score == "share" else make(part, better, worse))
    return [*blocks[:1], *as_detail(blocks[1:])]


def further_findings(found: Sequence[Finding], answer: str) -> list[Block]:
    """In words. A confirmed one stays in view if the table of evidence has no row for it."""
    blocks = []
    for place, finding in enumerate(found, start=1):
        is_tabled = (finding.kind == "input") == (found[0].kind == "input")
        if finding.sentence not in answer and (finding.confirmed or "rescue" not in finding.scores):
            block = Block("text", f"{place}. {finding.sentence}")
            blocks.append(replace(block, detail=is_tabled or not finding.confirmed))
    return blocks


def described(lines: Sequence[str]) -> list[Block]:
    """In view stay a doubt about the findings, and the terms of the reward that differ."""
    doubts = [line for line in lines if line.startswith("Every seed gives the same gap")]
    terms = [line for line in lines if line.startswith("Reward terms")]
    rest = [Block("text", line) for line in lines if line not in doubts + terms]
    return [
        *(Block("text", line) for line in terms),
        *(Block("note", line) for line in doubts),
        *as_detail([Block("heading", "Description, not tested"), *rest] * bool(rest)),
    ]


def suggestions(found: Sequence[Finding], better: int, readout: str) -> Iterator[Suggestion]:
    """For the first input on which one policy is confirmed to rely more."""
    for finding in (each for each in found if each.kind == "input" and each.confirmed):
        losses = [finding.scores[name].value for name in ("better_loss", "worse_loss")]
        channels = finding.where["channels"]
        # `trace` follows a loss, and numbers channels within each array of a Dict.
        if max(losses) > 0 and "[" not in finding.condition and isinstance(channels, list):
            options = ("--corrupt", ",".join(map(str, channels)), "--with", "resample")
            yield Suggestion(
                f"To find the units that carry {finding.condition}",
                "trace",
                (better if losses[0] > losses[1] else 1 - better,),
                (*options, "--readout", readout),
            )
            return
