"""What the viewer shows: text, numbers and JPEG frames, and nothing that a browser could run."""

import base64
import json
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from typing import Annotated, Any, Protocol, Self, get_args, get_origin

from hookedmesa.errors import InputError, printable

SCENES_FILE = "reports/episodes.json"
MOST_SEEDS, MOST_UNITS, MOST_TOPICS = 8, 32, 16
# In base64.
Jpeg = Annotated[str, "JPEG"]

# One for every `stride`-th step of an episode, and one for its end. None where there is no value.
Numbers = Sequence[float | None]


@dataclass(frozen=True)
class Episode:
    """
    Attributes:
        role: How it does over all seeds, and who acts in it.
        score: How it went, in a few words.
        length: How many actions it took.
        handed: The first and the last step of each stretch that was handed over.
        frame_steps: The step of each of its `frames`.
        places: On the shadow field, `x` and `y`, and those of the `goal_` and the `basin_`.
        ending: How it ended, in a word or two.
        film: Of the episodes with one number here, only the first holds the frames.
    """

    name: str
    role: str
    score: str
    length: int
    handed: Sequence[Sequence[int]] = ()
    frame_steps: Sequence[int] = ()
    frames: Sequence[Jpeg] = ()
    places: Mapping[str, Numbers] = field(default_factory=dict)
    ending: str = "ended"
    film: int = -1


@dataclass(frozen=True)
class Trace:
    """
    Attributes:
        group: Where the menu lists it.
        shown: Whether it is drawn without being asked for.
        lines: For each episode, and empty for one that lacks it.
        levels: Thresholds to mark.
    """

    name: str
    group: str
    meaning: str
    shown: bool
    lines: Sequence[Numbers]
    levels: Numbers = ()


@dataclass(frozen=True)
class Scene:
    """Episodes of one seed, side by side.

    Attributes:
        why: What to know in reading it.
        stride: How many steps apart the traces' values are.
        arena: On the shadow field, its `reach` from the centre and the `width` of its bump.
    """

    why: str
    notes: Sequence[str] = ()
    episodes: Sequence[Episode] = ()
    stride: int = 1
    traces: Sequence[Trace] = ()
    arena: Mapping[str, float] = field(default_factory=dict)
    # As text, since a browser's numbers hold only 53 bits.
    seed: str = ""


@dataclass(frozen=True)
class Pick:
    """A seed that the reader can open, under a `name` such as Worst."""

    name: str
    seed: str
    why: str


@dataclass(frozen=True)
class Topic:
    """An entry of the viewer's menu: some agents, on every seed and on a few to watch.

    Attributes:
        scenes: It opens on the first.
        scores: For each agent, its `readout` on each of `seeds`.
        failed: For each agent, the places among `seeds` on which it does what `failure` says.
    """

    title: str
    scenes: Sequence[Scene]
    picks: Sequence[Pick] = ()
    readout: str = ""
    seeds: Sequence[str] = ()
    scores: Sequence[Numbers] = ()
    failed: Sequence[Sequence[int]] = ()
    failure: str = ""


def _checked(kind: Any, stored: Any) -> Any:
    """It may be a stranger's, so only known fields pass, each as its own type."""
    if kind == Numbers:
        return [float(v) if v is not None and math.isfinite(v) else None for v in stored]
    if is_dataclass(kind) and isinstance(kind, type):
        given = (each for each in fields(kind) if each.name in stored or each.default is MISSING)
        return vars(kind(**{each.name: _checked(each.type, stored[each.name]) for each in given}))
    if get_origin(kind) is Sequence:
        return [_checked(get_args(kind)[0], each) for each in stored]
    if get_origin(kind) is Mapping:
        return {name: _checked(get_args(kind)[1], each) for name, each in stored.items()}
    if kind == Jpeg and not base64.b64decode(stored, validate=True).startswith(b"\xff\xd8\xff"):
        raise InputError("a frame is not a JPEG.")
    return printable(str(stored)) if kind is str else kind(stored)


def scenes_text(text: str | bytes) -> str:
    """JSON that is fit for the viewer, from any that lists topics."""
    # Earlier versions listed scenes, each with a title.
    topics = [each if "scenes" in each else each | {"scenes": [each]} for each in json.loads(text)]
    return json.dumps(_checked(Sequence[Topic], topics), separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class ViewerOptions:
    """What the user asked to see. Where it is empty, the result chooses."""

    seeds: Sequence[int] = ()
    units: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @classmethod
    def of(cls, seeds: Iterable[int], units: Mapping[str, Iterable[int]]) -> Self:
        def whole(numbers: Iterable[int]) -> list[int]:
            return list(dict.fromkeys(map(operator.index, numbers)))

        try:
            options = cls(whole(seeds), {site: whole(own) for site, own in units.items()})
        except (TypeError, AttributeError):
            raise InputError("Seeds, and each site's units, must be lists of integers.") from None
        if len(options.seeds) > MOST_SEEDS or sum(map(len, options.units.values())) > MOST_UNITS:
            raise InputError(f"The viewer shows at most {MOST_SEEDS} seeds and {MOST_UNITS} units.")
        return options


class Replayable(Protocol):
    """Episodes that a result can replay."""

    def check(self, options: ViewerOptions) -> None:
        """Raise an InputError if it cannot be shown."""

    @classmethod
    def together(cls, replays: Sequence[Any], options: ViewerOptions) -> list[Topic]:
        """Replay several, within one page. An episode that they share is played once."""


def replayed(replays: Sequence[Replayable], options: ViewerOptions) -> str:
    """The topics of the first few as JSON, or "" without any."""
    if not replays:
        return ""
    topics = replays[0].together(replays[:MOST_TOPICS], options)
    if (left := len(replays) - MOST_TOPICS) > 0:
        topics.append(Topic(f"{left} more", [Scene(f"Only the first {MOST_TOPICS} are shown.")]))
    return scenes_text(json.dumps(topics, default=vars))
