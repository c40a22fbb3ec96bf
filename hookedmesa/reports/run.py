"""What a result says of how it was made."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from hookedmesa.policy.names import distinct, told_apart


@dataclass(frozen=True)
class PolicyRecord:
    name: str
    tier: str | None = None
    format: str | None = None
    source: str | None = None
    sha256: str | None = None
    fingerprint: str | None = None
    normalizer: str | None = None
    provenance: str | None = None
    notes: tuple[str, ...] = ()
    hidden_layers: int | None = None


@dataclass(frozen=True)
class Run:
    """
    Attributes:
        settings: What the manifest records of the options, as JSON.
        inputs: The files that were read, which saving this run must not replace.
    """

    policies: tuple[PolicyRecord, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """What to call each policy, so that no two are alike."""
        names, sources = [p.name for p in self.policies], [p.source for p in self.policies]
        return distinct(told_apart(names, sources))

    def to_json(self) -> dict[str, object]:
        policies = [asdict(policy) for policy in self.policies]
        return {"policies": policies, "settings": dict(self.settings), "notes": self.notes}

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        known = {each.name for each in fields(PolicyRecord)}
        listed = [policy | {"notes": tuple(policy["notes"])} for policy in stored["policies"]]
        policies = tuple(PolicyRecord(**{k: p[k] for k in known & set(p)}) for p in listed)
        return cls(policies, dict(stored["settings"]), tuple(stored["notes"]))

    @classmethod
    def joined(cls, runs: Iterable["Run"]) -> Self:
        """Everything in `runs`, once, under the settings of the first."""
        listed = list(runs)
        policies, notes, inputs = (
            tuple(dict.fromkeys(item for run in listed for item in getattr(run, name)))
            for name in ("policies", "notes", "inputs")
        )
        return cls(policies, listed[0].settings, notes, inputs)
