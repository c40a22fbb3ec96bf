"""The edits that a repair is made of: what each does to an agent, and how that is said."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Float, Int
from torch import Tensor

from hookedmesa.analyses.failures.history import History
from hookedmesa.analyses.failures.monitor import Monitor
from hookedmesa.analyses.rules import Rule, Where
from hookedmesa.analyses.stress.changes import is_masked
from hookedmesa.envs.actions import action_names
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.observed import is_image
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Affine
from hookedmesa.interventions.intervention import (
    Condition,
    Intervened,
    Intervention,
    network_of,
    unwrapped,
)
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.sites import ACTION, LOGITS, OBSERVATION
from hookedmesa.policy.trees import leaves

ALARM = "alarm"
# An edit's place is a rule on the observation, the monitor's alarm, or everywhere.
Gate = Rule | str | None
# What a hidden direction and a place add to an edit's count of numbers.
DIRECTION_COUNTS, GATE_COUNTS = 3, 2
# A gain is about zero, as in a sensor; and also about the mean, as in a normaliser, if that is so
# many deviations away.
FAR_FROM_ZERO = 1
# An action's deviation counts as at least this part of its reach, unless that is only nominal.
LEAST_OF_RANGE = 0.25


class Knob(NamedTuple):
    """One number that can be changed. A gain leaves its `centre` where it is. A `choice` is forced,
    for an agent that has no logits."""

    on: Literal["channel", "action", "direction", "choice"]
    place: int
    is_gain: bool = False
    centre: float = 0.0


class Term(NamedTuple):
    """`amount` is added in the task's own units; or for a gain, it is the gain less 1."""

    knob: Knob
    amount: float

    @classmethod
    def of(cls, knob: Knob, amount: float) -> "Term":
        """Rounded, so that the edit that is printed is the edit."""
        return cls(knob, float(f"{amount:.2g}"))


@dataclass(frozen=True)
class Edit:
    terms: tuple[Term, ...] = ()
    gate: Gate = None

    def with_terms(self, *terms: Term) -> Self:
        """Each in place of any on the same knob. An amount of 0 takes that one away."""
        amounts = dict(self.terms) | dict(terms)
        kept = sorted(Term(knob, amount) for knob, amount in amounts.items() if amount)
        return type(self)(tuple(kept), self.gate)

    @property
    def ways(self) -> tuple[object, ...]:
        """All but its sizes: its place, and which way it turns each knob."""
        return self.gate, *((knob, amount > 0) for knob, amount in self.terms)

    @property
    def in_order(self) -> list[Term]:
        """As they act: a value's gain comes before its offset."""
        return sorted(self.terms, key=lambda term: (term.knob[:2], not term.knob.is_gain))

    @property
    def numbers(self) -> int:
        """How hard it is to take in."""
        own = sum(DIRECTION_COUNTS if knob.on == "direction" else 1 for knob, _ in self.terms)
        return own if self.gate is None else own + GATE_COUNTS


class Direction(NamedTuple):
    """Of a hidden layer, as long as that layer's spread."""

    site: str
    vector: Float[Tensor, " unit"]
    meaning: str


class Scale(NamedTuple):
    """Of some values in the policy's own episodes."""

    centres: Float[np.ndarray, " value"]
    spreads: Float[np.ndarray, " value"]

    @classmethod
    def of(cls, values: Float[np.ndarray, "row value"], least: float = 0.0) -> Self:
        means, spreads = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float)
        centres = np.where(np.abs(means) > FAR_FROM_ZERO * spreads, means, 0)
        # A channel that never varies may still be read wrongly.
        spreads = np.where(spreads > 1e-6 * np.abs(means), spreads, np.abs(means) / 2)
        return cls(np.array([float(f"{each:.3g}") for each in centres]), np.maximum(spreads, least))


def _input_sites(history: History) -> Iterator[tuple[str, Int[Tensor, "..."]]]:
    """Each that holds real numbers, with the column of each of its values, and its units last."""
    obs, network, first = history.endings.first.obs, network_of(history.agent), 0
    encoders = parts_of(network.encoder) if network else {}
    declared = array_spaces(history.trial.env.observation_space)
    for key, part in (obs if isinstance(obs, dict) else {"": obs}).items():
        if is_image(part):
            continue
        columns = first + torch.arange(part[0].numel()).reshape(part[:1].shape)
        first, site = first + columns.numel(), f"{OBSERVATION}.{key}".rstrip(".")
        if network is None:
            if isinstance(declared[key], spaces.Box) and np.dtype(declared[key].dtype).kind == "f":
                yield site, columns[0]
        elif (own := encoders.get(key)) and not (own.categories or own.keeps_integers):
            yield site, own.as_rows(columns).movedim(network.site(site).unit_axis, -1)[0]


def _deviations(count: str) -> str:
    return "1 deviation" if count == "1" else f"{count} deviations"


class Editor:
    """Turns edits into agents and into words.

    `outputs` are what the network gives its head, or a controller's actions, in some of its states.
    `directions` may be added to hidden layers, and `monitor` raises the `ALARM`.
    """

    def __init__(
        self,
        history: History,
        outputs: Float[np.ndarray, "row output"],
        directions: Sequence[Direction],
        monitor: Monitor | None,
    ) -> None:
        self.agent, self.signals = history.agent, history.signals
        self.directions, self.monitor, self.network = directions, monitor, network_of(history.agent)
        self.space, self._names = history.trial.env.action_space, action_names(history.trial.env)
        if self.network is not None and len(sizes := self.network.head.sizes or ()) > 1:
            starts = np.resize(getattr(self.space, "start", 0), len(sizes))
            parts = zip(self._names, starts, sizes, strict=False)
            self._names = [f"{name} at {at + n}" for name, at, size in parts for n in range(size)]
        self.inputs = dict(_input_sites(history))
        self._driver, self._own = unwrapped(self.agent)
        self.has_images = any(map(is_image, leaves(history.endings.first.obs)))
        self._bounds: tuple[Tensor, Tensor] | None = None
        self.output = ACTION if self.network is None else list(self.network.wiring.sites)[-1]
        head, least = self.network.head if self.network else None, 0.3 * outputs.std()
        is_squashed = head is not None and (head.kind == "tanh" or head.unit_clip)
        # For each output, where an edit of it differs from the same edit of the action.
        self._stages = np.full(outputs.shape[1], " before it is squashed" * is_squashed)
        self.has_scores = head is not None and head.discrete
        if isinstance(self.space, spaces.Box):
            ends = np.array([self.space.low, self.space.high], float)
            low, high = torch.from_numpy(ends.reshape(2, -1))
            self._bounds = None if head else (low, high)
            if head is not None and head.kind == "clip" and not is_squashed:
                is_past = (outputs < low.numpy()) | (outputs > high.numpy())
                self._stages = np.where(is_past.any(axis=0), " before it is clipped", "")
            # An agent that hardly moves its actions may need to.
            reach = 1.0 if is_squashed else float((high - low).nan_to_num(0, 0).min()) / 2
            least = max(least, min(LEAST_OF_RANGE * reach, max(1.0, 10 * least)))
        elif head is not None and head.kind == "argmax":
            # Only their differences count, and action values have much in common.
            least = (outputs - outputs.mean(axis=1, keepdims=True)).std()
        self.channels = Scale.of(history.table[:, : self.signals.step_column])
        self.outputs = Scale.of(outputs, least or 1.0)
        if self.has_scores:
            self.outputs.spreads[:] = least or 1.0

    def knobs(self) -> list[Knob]:
        columns = [column for own in self.inputs.values() for column in own.flatten().tolist()]
        channels = [Knob("channel", column) for column in columns if self.channels.spreads[column]]
        actions = [Knob("action", place) for place in range(len(self.outputs.spreads))]
        # A forced choice may be one that a mask forbids.
        can_force = isinstance(self.space, spaces.Discrete) and not is_masked(self.agent)
        if self.network is None and can_force:
            actions = [Knob("choice", place) for place in range(len(self._names))]
        elif self.network is None and not isinstance(self.space, spaces.Box):
            actions = []
        gains = [
            Knob(knob.on, knob.place, True, centre)
            for knob in (*actions, *channels)
            if knob.on != "choice"
            for centre in dict.fromkeys([float(self._scale(knob.on).centres[knob.place]), 0.0])
        ]
        directions = [Knob("direction", place) for place in range(len(self.directions))]
        return [*actions, *directions, *channels, *gains]

    def _scale(self, on: str) -> Scale:
        return self.channels if on == "channel" else self.outputs

    def unit(self, knob: Knob) -> float:
        """An amount that is one deviation."""
        if knob.is_gain or knob.on in ("direction", "choice"):
            return 1.0
        return float(self._scale(knob.on).spreads[knob.place])

    def affine(self, edit: Edit, on: str) -> Float[Tensor, "2 value"] | None:
        """The gain and the offset of each channel, or of each output. None if it has none."""
        both = np.zeros((2, len(self._scale(on).spreads)))
        for knob, amount in edit.terms:
            if knob.on == on:
                gain, offset = (amount, -amount * knob.centre) if knob.is_gain else (0, amount)
                both[:, knob.place] += gain, offset
        return torch.from_numpy(both + np.array([[1], [0]])) if both.any() else None

    def _when(self, gate: Gate) -> Condition | None:
        if isinstance(gate, Rule):
            return Where(gate, self.signals, True)
        return self.monitor if gate == ALARM else None

    def interventions(self, edit: Edit) -> list[Intervention]:
        """With the agent's own. Those may reorder channels, so a channel is edited before them."""
        when, edits = self._when(edit.gate), dict[str, Affine]()
        if (both := self.affine(edit, "channel")) is not None:
            edits |= {site: Affine(both[0, own], both[1, own]) for site, own in self.inputs.items()}
        for knob, amount in edit.terms:
            if knob.on == "direction":
                site, vector, _ = self.directions[knob.place]
                earlier = edits[site].offset if site in edits else 0
                edits[site] = Affine(torch.ones_like(vector), earlier + amount * vector)
        if (both := self.affine(edit, "action")) is not None:
            edits[self.output] = Affine(both[0], both[1], self._bounds)
        new = [Intervention(site, own, when=when) for site, own in edits.items()]
        count = len(edits.keys() & self.inputs)
        found = [*new[:count], *self._own, *new[count:]]
        first = getattr(self.space, "start", 0)
        forced = (int(first + knob.place) for knob, _ in edit.terms if knob.on == "choice")
        return [*found, *(Intervention(ACTION, donor=Constant(own), when=when) for own in forced)]

    def edited(self, edit: Edit) -> Intervened:
        return Intervened(self._driver, self.interventions(edit), f"{self.agent.info.name}, edited")

    def _label(self, knob: Knob) -> str:
        if knob.on == "channel":
            return spoken(self.signals.labels[knob.place])
        is_named = len(self._names) == len(self.outputs.spreads) or knob.on == "choice"
        name = self._names[knob.place] if is_named else f"logit {knob.place}"
        is_edited_later = any(each.site in (LOGITS, ACTION) for each in self._own)
        return f"the network's own {name}" if is_edited_later and self.output != ACTION else name

    def _term_words(self, knob: Knob, amount: float) -> str:
        size, way = f"{abs(amount):g}", int(amount > 0)
        if knob.on == "direction":
            site, _, meaning = self.directions[knob.place]
            return f"moving {site} {_deviations(size)} {('against', 'along')[way]} {meaning}"
        label, centre = self._label(knob), knob.centre
        if knob.on == "choice":
            return f"taking {label}"
        stage = self._stages[knob.place] if knob.on == "action" else ""
        if knob.is_gain:
            if knob.on == "channel" and amount == -1:
                return f"hiding {label} (it reads {centre:g})"
            label = f"the score of {label}" if knob.on == "action" and self.has_scores else label
            about = f" about {centre:g}" if centre else ""
            return f"scaling {label} by {1 + amount:.4g}{about}{stage}"
        if knob.on == "channel":
            deviations = _deviations(f"{abs(amount) / self.unit(knob):.2g}")
            return f"reading {label} {size} {('lower', 'higher')[way]} ({deviations})"
        if self.has_scores:
            return f"choosing {label} {('less', 'more')[way]} readily (by {size} in its score)"
        return f"{('lowering', 'raising')[way]} {label} by {size}{stage}"

    def words(self, edit: Edit) -> str:
        *first, last = (self._term_words(*term) for term in edit.in_order)
        said = f"{', '.join(first)} and {last}" if first else last
        if isinstance(edit.gate, Rule):
            return f"{said}, only where {edit.gate.words(self.signals)}"
        return said if edit.gate is None else f"{said}, only while a monitor warns of a failure"

    def to_json(self, edit: Edit) -> list[Mapping[str, object]]:
        found: list[Mapping[str, object]] = []
        for knob, amount in edit.in_order:
            own: dict[str, object] = {"kind": "offset", "amount": amount}
            if knob.on == "channel":
                own["channel"] = self.signals.channels[knob.place]
                own["label"] = self.signals.labels[knob.place]
            elif knob.on == "direction":
                own |= {"kind": "direction", "layer": self.directions[knob.place].site}
            else:
                own |= {"action": knob.place, "label": self._label(knob)}
            if knob.is_gain:
                own |= {"kind": "gain", "amount": round(1 + amount, 10), "centre": knob.centre}
            elif knob.on == "choice":
                own["kind"] = "choice"
            else:
                own["deviations"] = amount / self.unit(knob)
            if isinstance(edit.gate, Rule):
                own["rule"] = edit.gate.to_json(self.signals)
            sentence = self.words(Edit((Term(knob, amount),), edit.gate))
            found.append(own | {"on_alarm": edit.gate == ALARM, "sentence": sentence})
        return found
