"""Judging the patched subspaces of one layer, under one protocol."""

from dataclasses import dataclass

from hookedmesa.analyses.patch.tables import judged_row
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES, STATUS_WORDS
from hookedmesa.analyses.subspace.choice import METHODS, PCA, Candidate
from hookedmesa.directions.basis import Spread
from hookedmesa.stats.audited import COUNTING, TRANSFERRED, cell_status
from hookedmesa.stats.patching import REGISTERED, Cell, Measurements, Rules, Summary
from hookedmesa.stats.registered import CLEARS, clears, is_destructive
from hookedmesa.stats.shape import MOST_VARIANCE, reproduces, shape_call


@dataclass(frozen=True)
class Shape:
    """`shortfall` says why patching the whole layer does not make it a locus, if it does not."""

    layer: str
    call: str | None
    has_gap: bool
    rank_for_variance: int
    rank_for_patch: int | None
    shortfall: str | None


def _shortfall(whole: Summary, rules: Rules, cells: list[Cell]) -> str | None:
    """In words that follow from the figures in the table."""
    successes = {cell: whole.cells[cell][rules.readout] for cell in cells}

    def moves(cell: Cell) -> str:
        return f"{DIRECTION_NAMES[cell.direction]} moves {successes[cell].ratio:.2f} of the gap"

    if cells[0].protocol != REGISTERED:
        statuses = {cell: cell_status(whole, rules, cell) for cell in cells}
        failures = [
            f"{moves(cell)}, and {STATUS_WORDS[status]}"
            for cell, status in statuses.items()
            if status in STATUS_WORDS and status != TRANSFERRED
        ]
        return "; ".join(failures) or None
    if harmful := [cell for cell in cells if is_destructive(whole, rules, cell)]:
        beyond = f"and takes {rules.main_readout} well outside the two policies' range"
        return "; ".join(f"{moves(cell)}, {beyond}" for cell in harmful)
    if any(map(clears, successes.values())):
        return None
    figures = "; ".join(
        f"{moves(cell)} (by seed, mean {each.mean:.2f} and median {each.median:.2f})"
        for cell, each in successes.items()
    )
    return f"{figures}; the protocol needs all three at {CLEARS} in one direction"


def judge(
    candidates: list[Candidate], runs: list[Measurements], spread: Spread, rules: Rules
) -> tuple[list[dict[str, object]], Shape]:
    """A row for each candidate and direction, and the shape call. The whole layer comes first."""
    whole, cells = runs[0].summary, list(runs[0].patched)
    protocol, layer, _ = cells[0]

    def typical(summary: Summary) -> list[float]:
        """Where seeds are not paired, only the ratio of means has a meaning."""
        successes = (summary.cells[cell][rules.readout] for cell in cells)
        return [each.median if runs[0].paired else each.ratio for each in successes]

    rows, reproduced = [], {}
    for candidate, measured in zip(candidates, runs, strict=True):
        counts = protocol == REGISTERED or all(
            cell_status(measured.summary, rules, cell) in COUNTING for cell in cells
        )
        rank = len(spread.mean) if candidate.basis is None else candidate.basis.rank
        works = reproduces(typical(measured.summary), typical(whole)) and counts
        if candidate.kind in METHODS:
            reproduced[rank] = works
        for cell in cells:
            basis = candidate.towards(cell.direction)
            variance = 1.0 if basis is None else float(spread.variance_shares(basis).sum())
            rows.append(
                {"subspace": candidate.kind, "rank": rank, "k_eff": rank}
                | {"variance_captured": variance, "reproduced": works}
                | judged_row(measured.summary, rules, cell, measured)
            )
    has_gap, for_variance = (
        bool(whole.baselines[rules.readout].has_gap),
        spread.rank_holding(MOST_VARIANCE),
    )
    shortfall = _shortfall(whole, rules, cells) if has_gap else None
    # The shape call is about principal components, whose variance it reads.
    is_called = has_gap and any(each.kind == PCA for each in candidates)
    call = shape_call(not shortfall, for_variance, reproduced) if is_called else None
    fewest = min((rank for rank, works in reproduced.items() if works), default=None)
    return rows, Shape(layer, call, has_gap, for_variance, fewest, shortfall)
