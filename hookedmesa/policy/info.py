"""Where a policy came from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class PolicyInfo:
    """`provenance` is printed under tables; `notes` are what a loader wants its user to know."""

    name: str = "policy"
    format: str = "nn.Sequential"
    source: str | None = None
    sha256: str | None = None
    tier: str | None = None
    provenance: str | None = None
    notes: tuple[str, ...] = ()
    training: dict[str, Any] = field(default_factory=dict)
