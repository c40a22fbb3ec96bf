"""Where a policy came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space


@dataclass(frozen=True)
class PolicyInfo:
    """
    Attributes:
        provenance: How it was made. It is printed under tables.
        notes: What a loader wants its user to know.
        inputs: Every file that was read for it, which no command may then overwrite.
        observation_space: With `action_space`, what its file says that it was trained on. An
            environment is held against them before its first step.
    """

    name: str = "policy"
    format: str = "nn.Module"
    source: str | None = None
    sha256: str | None = None
    tier: str | None = None
    provenance: str | None = None
    notes: tuple[str, ...] = ()
    training: Mapping[str, object] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    observation_space: Space[Any] | None = None
    action_space: Space[Any] | None = None
