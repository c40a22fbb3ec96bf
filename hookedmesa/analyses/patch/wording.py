"""The two protocols' calls, in plain words."""

from hookedmesa.errors import option
from hookedmesa.stats.audited import HEAD, KEPT, TRANSFERRED, AuditedVerdict, cell_status
from hookedmesa.stats.patching import AUDITED, BREAK, DIRECTIONS, RESCUE, Cell, Rules, Summary
from hookedmesa.stats.registered import RegisteredVerdict

DIRECTION_NAMES = {RESCUE: "rescue", BREAK: "break"}
_ABSTENTIONS = {
    "hybrids-break": "in at least one direction, the patched policy ends up like neither side",
    "start-hidden": "the patched policies work from some depth on, but those before it do not show "
    "where the difference arises",
    "one-sided": "at the last hidden layer both patched policies act like the same side, as they "
    "would if both had merely failed",
    "nearly-complete": "the last hidden layer transfers nearly all, and what is left is too "
    "little to tell the head's share from an imperfect match",
    "matchings-disagree": "equally good ways to match the two networks' units disagree on it",
}
STATUS_WORDS = {
    "overshoots": "overshoots the donor",
    "moves away": "moves away from the donor",
    "unlike donor": "scores like the donor but does not act like it",
    "unlike either": "acts like neither policy",
    "readouts differ": "gives readouts that disagree",
    "blend": "scores like the donor, on actions between the two policies'",
    "partial": "transfers only in part",
    KEPT: "transfers nothing",
    TRANSFERRED: "transfers under the best matching, but its rivals differ",
}
_MECHANISMS = {
    "GG6b-mech-A": "Only rescue clears: the weaker policy lacks a piece that the layer restores",
    "GG6b-mech-B": "Both directions clear: the layer carries the difference both ways",
    "GG6b-mech-C": "Only break clears: the stronger policy is fragile, the weaker not rescued",
    "inconclusive": "Both directions clear, but too unequally to call the mechanism",
}
NO_EVIDENCE = "no evidence: the patched policy overshoots, or acts like neither side"
REGISTERED_CALLS = {
    "GG6b-loc-A": "replaying recorded activations moves the gap only at the last hidden layer",
    "GG6b-loc-B": "replaying recorded activations moves the gap before the last hidden layer",
    "GG6b-loc-C": "replaying recorded activations cleanly moves the gap at no layer",
    "GG6b-loc-D": "replaying recorded activations mostly wrecks the agent, so it finds no layer",
}
WAYS = {
    "GG6b-mech-A": "as a rescue but not as a break",
    "GG6b-mech-B": "in both directions",
    "GG6b-mech-C": "as a break but not as a rescue",
    "inconclusive": "in both directions but unequally",
}


def no_gap_sentence(summary: Summary, rules: Rules) -> str:
    first, second, _ = summary.baselines[rules.readout]
    others = [name for name, baseline in summary.baselines.items() if baseline.has_gap]
    hint = f" They do differ on {others[0]}: try {option('readout', others[0])}." if others else ""
    return (
        f"The two policies do not measurably differ on {rules.readout} ({first:.4g} and "
        f"{second:.4g}), so there is nothing to locate on these seeds.{hint}"
    )


def audited_sentence(verdict: AuditedVerdict, summary: Summary, rules: Rules) -> str:
    if verdict.call == "no-gap":
        return no_gap_sentence(summary, rules)
    if verdict.locus is None:
        end = "the head" if verdict.complete_by == HEAD else verdict.complete_by
        known = f" It arises at or before {end}, where it is complete." * bool(end)
        return f"No layer can be named: {_ABSTENTIONS[str(verdict.reason)]}.{known}"
    if verdict.locus in rules.stretches:
        where = "after the last hidden layer" if verdict.locus == HEAD else f"at {verdict.locus}"
        parts = rules.stretches[verdict.locus]
        if verdict.call == "localized":
            return f"The difference arises {where}, from {parts}."
        if verdict.locus == HEAD:
            return f"The difference builds up over several layers, and is completed by {parts}."
    if verdict.call == "localized":
        place = "the head, the last Linear layer" if verdict.locus == HEAD else verdict.locus
        return f"The difference arises at {place}: that one layer adds nearly all of it."
    place = (
        "only at the head, the last Linear layer"
        if verdict.locus == HEAD
        else f"at {verdict.locus}"
    )
    return f"The difference builds up over several layers, and is complete {place}."


def direction_sentence(
    verdict: AuditedVerdict, summary: Summary, rules: Rules, direction: str
) -> str:
    locus, last = verdict.direction_loci[direction], rules.hidden_layers[-1]
    if locus is not None and locus != HEAD:
        return f"transferred from {locus} on."
    cell = Cell(AUDITED, last, direction)
    status, ratio = cell_status(summary, rules, cell), summary.cells[cell][rules.readout].ratio
    opening = "no locus" if locus is None else "not complete before the head"
    sentence = f"{opening}; at {last} it {STATUS_WORDS[status]} ({ratio:.2f})."
    matchings = [cell._replace(protocol=p) for p in summary.protocols() if p.startswith(AUDITED)]
    transferred = sum(cell_status(summary, rules, each) == TRANSFERRED for each in matchings)
    if transferred and status != TRANSFERRED:
        sentence += f" It does transfer there under {transferred} of {len(matchings)} matchings."
    return sentence


def registered_sentence(verdict: RegisteredVerdict, summary: Summary, rules: Rules) -> str:
    if verdict.withheld == "no-gap":
        return f"No call. {no_gap_sentence(summary, rules)}"
    if verdict.withheld:
        found = ", ".join(verdict.qualifying) or "none"
        return f"No call, since a layer that was not swept could be the locus. Qualifying: {found}."
    if verdict.locus is None:
        broken = f"{len(verdict.broken)} of {len(rules.hidden_layers)} layers are broken"
        if verdict.call == "GG6b-loc-D":
            return (
                f"{verdict.call}: {broken} by replay, so the protocol does not work on this pair."
            )
        return f"{verdict.call}: no layer qualifies, so there is no locus; {broken}."
    verb = f"{verdict.locus} is the earliest layer that qualifies"
    if verdict.call == "GG6b-loc-A":
        verb = f"only the last hidden layer, {verdict.locus}, qualifies"
    uneven = " The two directions differ there by more than 0.3." if verdict.asymmetric else ""
    return f"{verdict.call}: {verb}. {_MECHANISMS[str(verdict.mech)]} ({verdict.mech}).{uneven}"


def registered_meaning(verdict: RegisteredVerdict, summary: Summary, rules: Rules) -> str:
    """The call's codes, and what they mean to someone who has not read the study."""
    if verdict.withheld:
        return registered_sentence(verdict, summary, rules)
    codes = ", ".join(filter(None, (verdict.call, verdict.mech)))
    where = f" ({verdict.locus}), {WAYS[str(verdict.mech)]}" if verdict.locus else ""
    meaning = REGISTERED_CALLS[str(verdict.call)]
    return f"The Mesa study's registered call is {codes}: {meaning}{where}."


def disagreement_sentence(
    audited: AuditedVerdict, registered: RegisteredVerdict, rules: Rules
) -> str | None:
    """Why the two protocols differ, if they do."""
    if registered.call is None:
        return None
    places = [*rules.hidden_layers, HEAD]
    replay = (
        "A replayed layer cuts the recipient off from its own observations, so errors pile up, "
        "and replay does not match the two networks' units."
    )
    if audited.locus == registered.locus:
        one_way = [
            DIRECTION_NAMES[d] for d in DIRECTIONS if audited.direction_loci[d] in places[:-1]
        ]
        if audited.locus is None and one_way:
            return f"The audit finds a {one_way[0]} where replay finds none. {replay}"
        return None
    if audited.locus is None:
        return (
            f"Do not rely on {registered.locus}. The registered call rests on one readout, in one "
            "direction, which a wrecked agent can satisfy; the audit does not confirm it."
        )
    if registered.locus is None or places.index(registered.locus) > places.index(audited.locus):
        finds = f"finds it only at {registered.locus}" if registered.locus else "finds no locus"
        head = " It also never tests the head." if audited.locus == HEAD else ""
        return f"The registered protocol {finds}. {replay}{head} Rely on the audited answer."
    return (
        f"The registered protocol names {registered.locus}, which is earlier, since it needs only "
        "one direction and one readout to clear. Rely on the audited answer."
    )
