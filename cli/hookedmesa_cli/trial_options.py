"""The options that say where episodes are run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.options import Device

if TYPE_CHECKING:
    from hookedmesa.episodes.trial import TrialOptions


def _about_episodes(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Environment")


@dataclass(frozen=True)
class EnvOptions:
    env: Annotated[
        str | None, _about_episodes("ID", "A Gymnasium id. By default, the shadow field.")
    ] = None
    max_steps: Annotated[
        int | None, _about_episodes("N", "Cut episodes here. By default the time limit, or 1000.")
    ] = None
    observations: Annotated[
        Path | None,
        _about_episodes(
            "FILE", "Recorded observations (.npy or .npz), in place of an environment."
        ),
    ] = None
    channel_names: Annotated[
        str | None, _about_episodes("LIST", "What to call the observation's values: x,y,speed.")
    ] = None

    def keywords(self) -> "TrialOptions":
        import hookedmesa
        from hookedmesa.registry import REGISTRY

        names = parsing.names(self.channel_names)
        if self.max_steps is None:
            return {"env": self.env, "observations": self.observations, "channel_names": names}
        if self.env is None or self.env in REGISTRY.environments:
            raise hookedmesa.InputError(
                "--max-steps goes with --env; the shadow field always ends at step 200."
            )
        env = hookedmesa.GymEnvironment(self.env, max_steps=self.max_steps)
        return {"env": env, "observations": self.observations, "channel_names": names}


@dataclass(frozen=True)
class EpisodeOptions:
    where: EnvOptions
    seeds: Annotated[int | None, _about_episodes("N", "How many episodes. By default 64.")] = None
    seed_start: Annotated[int | None, _about_episodes("N", "The first seed. By default 10000.")] = (
        None
    )
    sample: Annotated[
        bool,
        Option(
            "--sample",
            help="Draw actions from each policy's distribution, with each seed's own stream.",
            rich_help_panel="Environment",
        ),
    ] = False
    device: Device = "cpu"

    def keywords(self) -> "TrialOptions":
        options = self.where.keywords()
        options["seeds"], options["seed_start"] = self.seeds, self.seed_start
        options["sample"], options["device"] = self.sample, self.device
        return options


@dataclass(frozen=True)
class JudgedOptions:
    episodes: EpisodeOptions
    readout: Annotated[str | None, Option(metavar="NAME", help="The readout to judge on.")] = None

    def keywords(self) -> "TrialOptions":
        options = self.episodes.keywords()
        options["readout"] = self.readout
        return options
