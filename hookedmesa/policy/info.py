"""Where a policy came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from gymnasium import Space

from hookedmesa.errors import encodable

# A key of `PolicyInfo.training`: its framework divided any uint8 observation by 255.
DIVIDES_BYTES = "divides_bytes"


@dataclass(frozen=True)
class WrapperRecord:
    """A wrapper as a file names it. The name is looked up in a table, and never imported."""

    name: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnvironmentRecord:
    """What a policy's files say of its environment. `dataclasses.asdict` gives it as JSON data.

    Attributes:
        id: A Gymnasium id, if they give one.
        kwargs: For `gymnasium.make`.
        wrappers: From the innermost out.
        frame_stack: How many frames are joined after the wrappers, as `VecFrameStack` does it.
        unreadable: Settings that change the environment in a way that was not understood.
    """

    id: str | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: tuple[WrapperRecord, ...] = ()
    frame_stack: int = 1
    unreadable: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        wrappers = tuple(
            WrapperRecord(str(w["name"]), dict(w["kwargs"])) for w in saved["wrappers"]
        )
        return cls(
            None if saved["id"] is None else str(saved["id"]),
            dict(saved["kwargs"]),
            wrappers,
            int(saved["frame_stack"]),
            tuple(map(str, saved["unreadable"])),
        )


@dataclass(frozen=True)
class PolicyInfo:
    """
    Attributes:
        provenance: How it was made. It is printed under tables.
        notes: What a loader wants its user to know.
        inputs: Every file that was read for it, which no command may then overwrite.
        observation_space: With `action_space`, what its file says that it was trained on. An
            environment is held against them before its first step.
        environment: The one that its side files record, which is used when none is given.
        head_unstated: Neither its file nor its user said what follows the network, so its actions
            are clipped to an environment's bounds.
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
    environment: EnvironmentRecord | None = None
    head_unstated: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", encodable(str(self.name)))
