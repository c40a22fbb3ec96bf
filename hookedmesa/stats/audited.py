"""The audited call: which cells count, where the transfer completes, and when to abstain."""

import math
from dataclasses import dataclass, field

from hookedmesa.stats.patching import AUDITED, DIRECTIONS, Cell, Rules, Summary

HEAD = "head"
TRANSFERRED, BLEND, PARTIAL, KEPT = "transferred", "blend", "partial", "kept"
NOT_RUN = "not run"
COUNTING = (TRANSFERRED, BLEND, PARTIAL, KEPT)


@dataclass(frozen=True)
class Thresholds:
    # The Mesa study's bar, taken as it is.
    complete: float = 0.8
    # The rest come from the calibration set of `benchmarks/planted.py`.
    overshoot: float = 0.25
    disagreement: float = 0.4
    likeness: float = 0.7
    # Once the last hidden layer has shown that the networks fit together, less will do before it.
    earlier_likeness: float = 0.5
    detour: float = 2.0


THRESHOLDS = Thresholds()


@dataclass(frozen=True)
class AuditedVerdict:
    """The audited protocol's answer.

    Attributes:
        call: `localized`, `distributed`, `no-gap` or `not-comparable`.
        locus: The first layer from which both directions stay transferred, or `head`.
        reason: Why a `not-comparable` call abstains.
        direction_loci: The locus of each direction alone.
        loci_by_matching: The locus under each rival matching of the units.
        complete_by: If only the start of the difference is hidden, the layer from which on it is
            all there.
    """

    call: str
    locus: str | None = None
    reason: str | None = None
    direction_loci: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(DIRECTIONS))
    loci_by_matching: list[str | None] = field(default_factory=list)
    complete_by: str | None = None

    @property
    def names_a_layer(self) -> bool:
        return any((self.locus, self.complete_by, *self.direction_loci.values()))


def cell_status(summary: Summary, rules: Rules, cell: Cell, limits: Thresholds = THRESHOLDS) -> str:
    """One of COUNTING, or the reason that the cell does not count."""
    if not summary.baselines[rules.readout].has_gap:
        return "no gap"
    if cell not in summary.cells:
        return NOT_RUN
    transfers = [s.ratio for n, s in summary.cells[cell].items() if summary.baselines[n].has_gap]
    if any(map(math.isnan, transfers)):
        return "fails"
    low, high, actions = min(transfers), max(transfers), summary.actions[cell]
    if high > 1 + limits.overshoot:
        return "overshoots"
    if low < -limits.overshoot:
        return "moves away"
    if low >= limits.complete:
        last = cell._replace(layer=rules.hidden_layers[-1])
        fits = last != cell and cell_status(summary, rules, last, limits) == TRANSFERRED
        if actions.likeness >= (limits.earlier_likeness if fits else limits.likeness):
            return TRANSFERRED
        # It ends where the donor does, on actions that are still partly the recipient's.
        return BLEND if actions.detour <= 1 + limits.overshoot else "unlike donor"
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
    if NOT_RUN in statuses[DIRECTIONS[0]]:
        return AuditedVerdict(NOT_RUN, None, None, loci)
    places = [*layers, HEAD]
    index = max(places.index(str(locus)) for locus in loci.values())
    if index == 0:
        return AuditedVerdict("localized", places[0], None, loci)

    # A locus says that the transfer was incomplete one layer earlier. Only a cell that counts
    # and falls short on the readouts shows that.
    before = [statuses[direction][index - 1] for direction in DIRECTIONS]
    if not {KEPT, PARTIAL} & set(before):
        return AuditedVerdict("not-comparable", None, "start-hidden", loci, [], places[index])
    # Every profile ends at 1, so `head` needs evidence of its own. If both hybrids act like the
    # same policy, they may just both have failed, as that one does.
    ratios = [summary.cells[cells[d][index - 1]][rules.readout].ratio for d in DIRECTIONS]
    if places[index] == HEAD and abs(ratios[0] - ratios[1]) > 2 * limits.complete - 1:
        return AuditedVerdict("not-comparable", None, "one-sided", loci)
    if places[index] == HEAD and sum(ratios) / 2 >= limits.complete:
        return AuditedVerdict("not-comparable", None, "nearly-complete", loci)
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
    ends = [verdict.complete_by for verdict in verdicts if verdict.complete_by]
    deepest = max(ends, key=[*rules.hidden_layers, HEAD].index) if len(ends) == len(loci) else None
    return AuditedVerdict(call, best.locus, best.reason, agreed, loci, deepest)
