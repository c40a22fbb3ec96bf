"""The options that say where episodes are run."""

import ast
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hookedmesa.errors import InputError
from hookedmesa_cli import parsing
from hookedmesa_cli.options import Dask, Device, Jobs, in_panel

if TYPE_CHECKING:
    from hookedmesa.episodes.trial import TrialOptions

_ENV = (
    "A Gymnasium id, or a function as module:callable. By default the one in an RL Zoo agent's "
    "side files, or else the shadow field."
)
_SIMULATOR = "envpool, gymnax or playground: run that library's task in place of Gymnasium's."
_KWARGS = "An argument of the environment. It can repeat."
_WRAPPERS = "AtariWrapper, 'FrameSkip(skip=2)', module:callable, ... Repeat it, innermost first."
_STACK = "Join the last N observations, as VecFrameStack does."
_MAX_STEPS = "Cut episodes here. By default the time limit, or 1000."
_READOUTS = "Entries of info to report: is_success,reward_ctrl:sum."
_RECORDED = "Recorded observations (.npy or .npz), in place of an environment."
_NAMES = "What to call the observation's values: x,y,speed."
_GROUPS = "Name some channels, and after a colon some actions: left_leg=5,6,7:3,4,5. It can repeat."
_SAMPLE = "Draw actions from each policy's distribution, with each seed's own stream."
_BETTER = "Which way that readout is better, as for a cost."
_flag = partial(in_panel, "Environment")


def _value(text: str) -> Any:
    """A Python literal, or true, false or null in any case; or else the text itself."""
    words = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _assignments(entries: list[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for entry in (part for text in entries for part in re.split(r"[,\s]+(?=\w+=)", text.strip())):
        name, equals, value = (part.strip() for part in entry.partition("="))
        if not (name.isidentifier() and equals and value):
            raise InputError(f"--env-kwargs takes NAME=VALUE, such as g=9.0, not {entry!r}.")
        if found.setdefault(name, _value(value)) != _value(value):
            raise InputError(f"--env-kwargs gives {name} twice, as {found[name]!r} and {value}.")
    return found


def _group(text: str) -> tuple[str, dict[str, list[int]]]:
    if not (found := re.fullmatch(r"([^=]+)=([\d, ]*):?([\d, ]*)", text, re.ASCII)):
        raise InputError(f"--groups takes NAME=CHANNELS:ACTIONS, as leg=5,6:3, not {text!r}.")
    channels, actions = (list(map(int, re.findall(r"\d{1,9}", own))) for own in found.groups()[1:])
    return found[1].strip(), {"channels": channels, "actions": actions}


@dataclass(frozen=True)
class EnvOptions:
    env: Annotated[str | None, _flag("ID", _ENV)] = None
    simulator: Annotated[str | None, _flag("NAME", _SIMULATOR)] = None
    env_kwargs: Annotated[list[str] | None, _flag("NAME=VALUE", _KWARGS)] = None
    wrappers: Annotated[list[str] | None, _flag("NAME", _WRAPPERS)] = None
    frame_stack: Annotated[int | None, _flag("N", _STACK)] = None
    max_steps: Annotated[int | None, _flag("N", _MAX_STEPS)] = None
    info_readouts: Annotated[str | None, _flag("LIST", _READOUTS)] = None
    observations: Annotated[Path | None, _flag("FILE", _RECORDED)] = None
    channel_names: Annotated[str | None, _flag("LIST", _NAMES)] = None
    groups: Annotated[list[str] | None, _flag("NAME=LIST:LIST", _GROUPS)] = None

    def keywords(self) -> "TrialOptions":
        return {
            "env": self.env,
            "simulator": self.simulator,
            "env_kwargs": _assignments(self.env_kwargs) if self.env_kwargs else None,
            "wrappers": self.wrappers or None,
            "frame_stack": self.frame_stack,
            "max_steps": self.max_steps,
            "info_readouts": parsing.names(self.info_readouts),
            "observations": self.observations,
            "channel_names": parsing.names(self.channel_names),
            "groups": dict(map(_group, self.groups)) if self.groups else None,
        }


@dataclass(frozen=True)
class EpisodeOptions:
    where: EnvOptions
    seeds: Annotated[int | None, _flag("N", "How many episodes. By default 64.")] = None
    seed_start: Annotated[int | None, _flag("N", "The first seed. By default 10000.")] = None
    sample: Annotated[bool, _flag("--sample", _SAMPLE)] = False
    device: Device = "cpu"
    jobs: Jobs = None
    dask: Dask = None

    def keywords(self) -> "TrialOptions":
        options = self.where.keywords()
        options["seeds"], options["seed_start"] = self.seeds, self.seed_start
        options["sample"], options["device"] = self.sample, self.device
        options["jobs"], options["dask"] = self.jobs, self.dask
        return options


@dataclass(frozen=True)
class JudgedOptions:
    episodes: EpisodeOptions
    readout: Annotated[str | None, Option(metavar="NAME", help="The readout to judge on.")] = None
    better: Annotated[str | None, Option(metavar="higher|lower", help=_BETTER)] = None

    def keywords(self) -> "TrialOptions":
        options = self.episodes.keywords()
        options["readout"], options["better"] = self.readout, self.better
        return options
