"""One tested answer to where a gap arises. It imports no torch, so saved runs open quickly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from hookedmesa.stats.ratios import Estimate

Kind = Literal["region", "time", "action", "input", "weights"]
_PLAIN = ("kind", "sentence", "confirmed", "condition", "seeds")


def stored_estimate(stored: Any, name: str) -> Estimate:
    """The inverse of `Estimate.columns`, after JSON has made null of what was not finite."""
    values = (stored[name + part] for part in ("", "_low", "_high"))
    return Estimate(*(math.nan if value is None else float(value) for value in values))


@dataclass(frozen=True)
class Finding:
    """One tested answer to where a gap arises.

    Attributes:
        kind: `region`, `time`, `action`, `input` or `weights`.
        sentence: The finding in words.
        confirmed: Whether it held on seeds that the search never saw.
        condition: What was handed over or resampled, in a few words.
        seeds: How many it was scored on.
        scores: `rescue`, `break`, `share`, `control`, `control_rescue`, `control_break`, and the
            `margin` over the control. An `input` finding has `better_loss`, `worse_loss` and their
            `difference`, in the readout's units.
        where: The condition for programs: `rule`, `steps`, `actions`, `channels` or `layers`.
    """

    kind: Kind
    sentence: str
    confirmed: bool
    condition: str
    seeds: int
    scores: Mapping[str, Estimate]
    where: Mapping[str, object]

    @property
    def carries(self) -> float:
        """The part of the gap that it carries in its weaker direction."""
        both = [self.scores[name].value for name in ("rescue", "break") if name in self.scores]
        return min(both, default=0.0)

    def row(self) -> dict[str, object]:
        numbers = {
            k: v for name, score in self.scores.items() for k, v in score.columns(name).items()
        }
        return {name: getattr(self, name) for name in _PLAIN} | numbers

    def to_json(self) -> dict[str, object]:
        return self.row() | dict(self.where)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        scores = {name: stored_estimate(stored, name) for name in stored if f"{name}_low" in stored}
        taken = {*_PLAIN, *(k for name, score in scores.items() for k in score.columns(name))}
        where = {key: value for key, value in stored.items() if key not in taken}
        kind, sentence, confirmed, condition, seeds = (stored[name] for name in _PLAIN)
        return cls(
            kind, str(sentence), confirmed is True, str(condition), int(seeds), scores, where
        )
