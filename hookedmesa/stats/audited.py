"""The audited call: which cells count, where the transfer completes, and when to abstain."""

from dataclasses import dataclass, field

from hookedmesa.stats.sweep import AUDITED, DIRECTIONS, Cell, Rules, Summary

HEAD = "head"
TRANSFERRED, PARTIAL, KEPT = "transferred", "partial", "kept"
COUNTING = (TRANSFERRED, PARTIAL, KEPT)


@dataclass(frozen=True)
class Thresholds:
    # The registered protocol's bar, taken as it is.
    complete: float = 0.8
    # These four come from the calibration set of `benchmarks/planted.py`.
    overshoot: float = 0.25
    disagreement: float = 0.4
    likeness: float = 0.7
    detour: float = 2.0


THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class AuditedVerdict:
    """`reason` says why a `not-comparable` call abstains."""

    call: str
    locus: str | None = None
    reason: str | None = None
    direction_loci: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(DIRECTIONS))
    loci_by_matching: list[str | None] = field(default_factory=list)


def cell_status(summary: Summary, rules: Rules, cell: Cell, limits: Thresholds = THRESHOLDS) -> str:
    """One of COUNTING, or the reason that the cell does not count."""
    if not summary.baselines[rules.readout].has_gap:
        return "no gap"
    transfers = [s.ratio for n, s in summary.cells[cell].items() if summary.baselines[n].has_gap]
    low, high, actions = min(transfers), max(transfers), summary.actions[cell]
    if high > 1 + limits.overshoot:
        return "overshoots"
    if low < -limits.overshoot:
        return "moves away"
    if low >= limits.complete:
        return TRANSFERRED if actions.likeness >= limits.likeness else "unlike donor"
    if high - low > limits.disagreement:
        return "readouts differ"
    if not actions.detour <= limits.detour:
        return "unlike either"
    return KEPT if high <= 1 - limits.complete else PARTIAL


def _direction_locus(statuses: list[str], layers: list[str]) -> str | None:
    if statuses[-1] != TRANSFERRED:
        return HEAD if statuses[-1] in COUNTING else None
    return next(layer for i, layer in enumerate(layers) if set(statuses[i:]) == {TRANSFERRED})


def _one_matching(
    summary: Summary, rules: Rules, protocol: str, limits: Thresholds
) -> AuditedVerdict:
    layers = rules.hidden_layers
    cells = {d: [Cell(protocol, layer, d) for layer in layers] for d in DIRECTIONS}
    statuses = {d: [cell_status(summary, rules, c, limits) for c in cells[d]] for d in DIRECTIONS}
    loci = {direction: _direction_locus(statuses[direction], layers) for direction in DIRECTIONS}
    if None in loci.values():
        return AuditedVerdict("not-comparable", None, "hybrids-break", loci)
    places = [*layers, HEAD]
    index = max(places.index(str(locus)) for locus in loci.values())
    if index == 0:
        return AuditedVerdict("localized", places[0], None, loci)

    # A locus says that the transfer was incomplete one layer earlier. Only a cell that counts
    # can show that; a broken one hides it.
    before = [statuses[direction][index - 1] for direction in DIRECTIONS]
    if not {KEPT, PARTIAL} & set(before):
        return AuditedVerdict("not-comparable", None, "start-hidden", loci)
    # Every profile ends at 1, so `head` needs evidence of its own. If both hybrids act like the
    # same policy, they may just both have failed, as that one does.
    ratios = [summary.cells[cells[d][index - 1]][rules.readout].ratio for d in DIRECTIONS]
    if places[index] == HEAD and abs(ratios[0] - ratios[1]) > 2 * limits.complete - 1:
        return AuditedVerdict("not-comparable", None, "one-sided", loci)
    localized = all(status == KEPT for status in before if status in COUNTING)
    return AuditedVerdict("localized" if localized else "distributed", places[index], None, loci)


def audited_verdict(
    summary: Summary, rules: Rules, limits: Thresholds = THRESHOLDS
) -> AuditedVerdict:
    if not summary.baselines[rules.readout].has_gap:
        return AuditedVerdict("no-gap")
    protocols = [protocol for protocol in summary.protocols() if protocol.startswith(AUDITED)]
    verdicts = [_one_matching(summary, rules, protocol, limits) for protocol in protocols]
    best, loci = verdicts[0], [verdict.locus for verdict in verdicts]
    agreed = {
        direction: locus if all(v.direction_loci[direction] == locus for v in verdicts) else None
        for direction, locus in best.direction_loci.items()
    }
    if len(set(loci)) > 1:
        return AuditedVerdict("not-comparable", None, "matchings-disagree", agreed, loci)
    call = best.call if len({verdict.call for verdict in verdicts}) == 1 else "distributed"
    return AuditedVerdict(call, best.locus, best.reason, agreed, loci)
