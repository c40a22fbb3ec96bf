"""The short view of one pair's patching: the answer, and one table of evidence."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from hookedmesa.analyses.patch import wording
from hookedmesa.analyses.patch.calls import MOST_SIMULATED_SEEDS
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.registry import REGISTRY
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    as_detail,
    meanings,
    number,
    share_with_interval,
    table,
)
from hookedmesa.stats.audited import COUNTING, HEAD
from hookedmesa.stats.patching import AUDITED, DIRECTIONS, REGISTERED


def is_the_studys(result: PatchFindings) -> bool:
    """Whether it is judged on one of the Mesa study's readouts, as its registered call is."""
    return result.rules.readout in REGISTRY.readout_columns


def has_gap(result: PatchFindings) -> bool:
    """A table from elsewhere may not say, and is then taken to have one."""
    return result.summary.baselines[result.rules.readout].has_gap is not False


def comparison(result: PatchFindings) -> Block:
    first, second = result.sides
    baseline, readout = result.summary.baselines[result.rules.readout], result.rules.readout
    means = f": {first} {number(baseline.protected, 3)}, {second} {number(baseline.collapsed, 3)}"
    seeds = f", over {len(result.measured.seeds)} seeds" if result.measured else ""
    pair = f" ({result.name})" * (result.name != f"{first} vs {second}")
    text = f"Judged on {readout}{pair}{means * pd.notna(baseline.protected)}{seeds}."
    return Block("text", text, terms=meanings(readout))


def _by_layer(result: PatchFindings) -> list[Block]:
    """A row for each hidden layer, under the protocol that gives the answer."""
    (first, second), is_audited = result.sides, result.profile is not None
    if not (result.summary.cells and has_gap(result)):
        return []
    cells = result.cells[result.cells["protocol"] == (AUDITED if is_audited else REGISTERED)]
    found = {(row["layer"], row["direction"]): row for row in cells.to_dict("records")}
    how = "activations" if is_audited else "recorded activations"
    terms = {
        "rescue": f"the gap closed when {second} plays on {first}'s {how} there",
        "break": f"the gap opened when {first} plays on {second}'s",
    }
    rows = []
    for layer in (name for name in result.rules.hidden_layers if (name, DIRECTIONS[0]) in found):
        shares = []
        for row in (found[layer, direction] for direction in DIRECTIONS):
            is_void = row["status"] not in COUNTING if is_audited else row["destructive"] is True
            passes = not (is_audited or is_void) and row["clears_p4"]
            shares.append(
                share_with_interval(row, "transfer") + " *" * is_void + " passes" * passes
            )
            terms |= {"*": wording.NO_EVIDENCE} if is_void else {}
            terms |= (
                {"passes": "80% or more, overall and as the seeds' mean and median"}
                if passes
                else {}
            )
        rows.append((layer, *shares))
    title = f"Rescue patches {first} into {second}, a layer at a time; break is the reverse"
    header = ("layer", *(name + " [95%]" * bool(result.measured) for name in ("rescue", "break")))
    return [table(title, header, rows, terms)] * bool(rows)


def _registered_call(result: PatchFindings) -> str:
    call = result.registered_call
    assert call is not None
    plain = wording.registered_meaning(call.verdict, result.summary, result.rules)
    return plain + (call.doubt and f" {call.doubt}")


def _weight_swaps(result: PatchFindings) -> list[Block]:
    swaps = result.weights.found if result.weights else []
    return [
        Block("text", f"Swapping weights: {f.sentence}", detail=place > 0 or not f.confirmed)
        for place, f in enumerate(swaps)
    ]


def describe(result: PatchFindings) -> list[Block]:
    """What was found comes first, and why no layer is named comes after it."""
    audited, explanation, layers = result.audited_call, result.explanation, _by_layer(result)
    if audited is None:
        blocks = [Block("lead", _registered_call(result)), comparison(result), *layers]
        unaudited = Block("note", "This call is not audited; replay can name the wrong layer.")
        return blocks + [unaudited] * bool(result.registered and result.registered.locus)
    if explanation is None:
        compared = [comparison(result)] * bool(result.summary.cells)
        blocks = [Block("lead", audited.sentence), *compared, *layers, *_weight_swaps(result)]
    else:
        evidence = explanation.evidence()
        has_table = any(block.kind == "table" and not block.detail for block in evidence)
        blocks = [explanation.lead(), *evidence, *([] if has_table else layers)]
        # Two answers of "no gap" say the same, unless one adds a readout to try.
        is_echo = explanation.call == audited.verdict.call and not _other_readouts(result)
        too_few = "No layer was judged, since the gap shows only over more seeds than were patched."
        said = too_few if _needs_more_seeds(result) else audited.sentence
        blocks.append(Block("text", said, detail=is_echo))
        blocks += as_detail([comparison(result)] * bool(result.summary.cells))
    if result.registered and result.registered.withheld != "no-gap":
        is_unconfirmed = result.registered.locus and not audited.verdict.locus
        advice = " The audit does not confirm it." if is_unconfirmed else ""
        advice += " Rely on the answer above." * bool(result.disagreement)
        call = Block("text", _registered_call(result) + advice)
        blocks.append(replace(call, detail=not is_the_studys(result)))
    return blocks


def _needs_more_seeds(result: PatchFindings) -> bool:
    """Whether only `diff`, which adds seeds as it needs them, found the gap."""
    found = result.explanation and result.explanation.call not in ("no-gap", "actions-differ")
    return bool(found and result.audited and result.audited.call == "no-gap")


def _other_readouts(result: PatchFindings) -> list[str]:
    """Those with a gap, if the one that was judged on has none."""
    gaps = [name for name, baseline in result.summary.baselines.items() if baseline.has_gap]
    return [] if result.rules.readout in gaps else gaps


def suggestions(result: PatchFindings) -> Iterator[Suggestion]:
    call, readout = result.audited_call, ("--readout", result.rules.readout)
    if _needs_more_seeds(result) and result.measured:
        more = ("--seeds", str(min(4 * len(result.measured.seeds), MOST_SIMULATED_SEEDS)))
        yield Suggestion("To judge the layers on more seeds", "patch", (), (*more, *readout))
    elif others := _other_readouts(result):
        yield Suggestion(f"They do differ on {others[0]}", "patch", (), ("--readout", others[0]))
    elif call is None:
        yield Suggestion("To audit this call", "patch", (), readout)
    # A recording has no more seeds to give.
    elif call.seeds_needed and not (result.explanation or "agreement" in result.rules.readout):
        yield Suggestion("To settle the answer", "patch", (), ("--seeds", str(call.seeds_needed)))
    elif (locus := call.verdict.locus) not in (None, HEAD):
        purpose = f"To find how many directions of {locus} carry the difference"
        yield Suggestion(purpose, "subspace", (), ("--layer", str(locus)))
