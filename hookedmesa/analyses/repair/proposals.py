"""Edits worth running: single ones to begin with, and then the neighbours of the best so far."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.signs import lead_up_of, start_of
from hookedmesa.analyses.repair.edits import ALARM, Edit, Gate, Knob, Term
from hookedmesa.analyses.repair.effects import Preview
from hookedmesa.analyses.rules import Rule

# Offsets in deviations, and gains.
OFFSETS = (0.04, 0.1, 0.2, 0.35, 0.6, 1.0, 1.6, 2.5, 4.0)
GAINS = ((1.1, 1.25, 1.5, 2.0, 3.0, 5.0), (0.9, 0.75, 0.5, 0.25, 0.0))
# The changes of the action, in units of its spread, at which each knob is first tried. A choice
# among a few actions changes by all of that or by nothing, so its flaws seem larger.
NUDGE, FIRST_SIZES, FIRST_SIZES_OF_CHOICES = 0.07, (0.2, 0.6, 0.07, 1.6), (0.6, 1.6, 0.2)
NO_EFFECT, TUNING_STEPS = 0.005, (1.25, 1.1, 1.04)
OTHER_SIZES, SHARES = (1.6, 2.5, 0.65, 1.25), (1.0, 0.7, 0.5, 0.35)
RESIZINGS = (0.5, 0.7, 0.85, 0.93, 1.08, 1.2, 1.4, 2.0)
MOST_TERMS, MOST_KNOBS, MOST_PARTNERS = 6, 160, 24


def _places(history: History) -> list[Rule]:
    """Regions of the observation that foretell failures."""
    if not history.failed.any():
        return []
    sign, start = lead_up_of(history, history.failed), start_of(history, history.failed)
    rules = [Rule.of(sign.clause) if sign else None, start.rule if start else None]
    return [rule for rule in rules if rule and max(rule.columns) < history.signals.step_column]


def _is_allowed(edit: Edit) -> bool:
    if any(knob.on == "choice" for knob, _ in edit.terms):
        return edit.gate is not None and len(edit.terms) == 1
    # Two gains on one value could not be said one after the other.
    return 0 < len({knob[:3] for knob, _ in edit.terms}) == len(edit.terms) <= MOST_TERMS


def other_sizes(single: Edit, tried: Iterable[Edit]) -> list[Edit]:
    """Those that are not near any that was `tried`."""
    [(knob, amount)] = single.terms
    known = np.array([e.terms[0].amount / amount for e in tried if e.ways == single.ways])
    sizes = (size for size in OTHER_SIZES if np.abs(known / size - 1).min() > 0.15)
    return [single.with_terms(Term.of(knob, amount * size)) for size in sizes]


class Proposals:
    """Each of `ladders` turns one knob one way, ever further. Failures point to the `suspects`."""

    def __init__(self, history: History, preview: Preview) -> None:
        self._preview, editor, places = preview, preview.editor, _places(history)
        self._gates: list[Gate] = [*([ALARM] if editor.monitor else []), *places]
        knobs = editor.knobs()
        if len(knobs) > MOST_KNOBS:
            sizes = preview.sizes([Edit((Term.of(knob, editor.unit(knob) / 2),)) for knob in knobs])
            knobs = [knobs[place] for place in np.sort(np.argsort(-sizes)[:MOST_KNOBS])]
        columns = {column for rule in places for column in rule.columns}
        pointed = [(k, None) for k in knobs if k.on == "channel" and k.place in columns]
        biases = [k for k in knobs if k.on in ("action", "choice") and not k.is_gain]
        gated = [(knob, gate) for gate in self._gates for knob in biases]
        self.suspects = [own for each in (*pointed, *gated) for own in self._ladders(*each)]
        self.ladders = [own for knob in knobs if knob.on != "choice" for own in self._ladders(knob)]
        self._flips = [Edit((Term(knob, -2.0),)) for knob in knobs if knob.is_gain]
        self.singles = [e for own in (*self.ladders, *self.suspects, self._flips) for e in own]

    def _ladders(self, knob: Knob, gate: Gate = None) -> Iterator[list[Edit]]:
        unit = self._preview.editor.unit(knob)
        ways = [[sign * unit * size for size in OFFSETS] for sign in (1, -1)]
        if knob.is_gain:
            ways = [[gain - 1 for gain in own] for own in GAINS]
        for amounts in [[1.0]] if knob.on == "choice" else ways:
            ladder = [Edit((Term.of(knob, amount),), gate) for amount in amounts]
            if self._preview.sizes(ladder).max() > NO_EFFECT:
                yield ladder

    def _of_size(self, ladder: Sequence[Edit], size: float) -> Edit:
        return ladder[int(np.abs(np.log((self._preview.sizes(ladder) + 1e-9) / size)).argmin())]

    def first(self) -> list[Edit]:
        """In the order in which a small budget should take them."""
        is_choice = self._preview.editor.has_scores
        usual, *others = FIRST_SIZES_OF_CHOICES if is_choice else FIRST_SIZES
        found = [self._of_size(own, usual) for own in (*self.ladders, *self.suspects)]
        found += [self._of_size(own, NUDGE) for own in self.suspects if own[0].gate is None]
        found += [self._of_size(own, size) for size in others for own in self.ladders]
        return list(dict.fromkeys([*found, *self._flips]))

    def tuned(self, cost: Callable[[Edit], float], count: int) -> list[Edit]:
        """The single edits that cost least, each on a knob of its own and at its best size."""
        found = sorted((min(own, key=cost) for own in self.ladders), key=cost)[:count]
        for step in TUNING_STEPS:
            for place, edit in enumerate(found):
                [(knob, amount)] = edit.terms
                near = (Edit((Term.of(knob, amount * size),)) for size in (1, step, 1 / step))
                found[place] = min(near, key=cost)
        return found

    def around(self, leaders: Sequence[Edit], partners: Sequence[Edit]) -> list[Edit]:
        """`partners` are single edits that act everywhere, the most promising first."""
        ways: dict[tuple[Knob, bool], Term] = {}
        for term in (edit.terms[0] for edit in partners):
            ways.setdefault((term.knob, term.amount > 0), term)
        best = list(ways.values())[:MOST_PARTNERS]
        nudges = [self._of_size(own, NUDGE).terms[0] for own in self.ladders]
        found = []
        for leader in leaders:
            for knob, amount in leader.terms:
                sizes = (0.0,) if knob.on == "choice" else (0.0, *RESIZINGS)
                found += [leader.with_terms(Term.of(knob, amount * size)) for size in sizes]
                found.append(Edit((Term(knob, amount),), leader.gate))
            added = [*best, *(Term.of(knob, amount / 2) for knob, amount in best), *nudges]
            found += [leader.with_terms(own) for own in added if own.knob not in dict(leader.terms)]
            found += [replace(leader, gate=gate) for gate in (None, *self._gates)]
        found += [a.with_terms(*b.terms) for a, b in combinations(leaders, 2) if a.gate == b.gate]
        return [edit for edit in dict.fromkeys(found) if _is_allowed(edit)]

    def at_random(self, edit: Edit, count: int) -> list[Edit]:
        """Edits of as many knobs, which change the actions about as much."""
        random, size, found = np.random.default_rng(0), self._preview.sizes([edit])[0], []
        ladders = self.ladders or self.suspects
        for _ in range(count):
            drawn = [ladders[n] for n in random.permutation(len(ladders))[: len(edit.terms)]]
            terms = ([self._of_size(own, size * n).terms[0] for own in drawn] for n in SHARES)
            steps = [Edit(gate=drawn[0][0].gate).with_terms(*own) for own in terms]
            found.append(self._of_size(steps, size + 1e-9))
        return found
