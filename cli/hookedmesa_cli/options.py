"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_FILES, _WORLD, _OUTPUT = "Reading policy files", "Environment", "Output"
_POLICY_HELP = "A bundled name such as medium-v1/protected, or a file of any supported format."
_NORMALIZER_HELP = "Observation statistics (VecNormalize .pkl, .npz or .json), or 'none'."
_ACTIVATION_HELP = "The activation, if the file does not record it: tanh, relu, elu, ..."
_HEAD_HELP = "What follows the network, if the file does not say: identity, tanh, clip or argmax."

Policy = Annotated[str, Argument(help=_POLICY_HELP, show_default=False)]
Policies = Annotated[list[str], Argument(help=_POLICY_HELP, show_default=False)]
Normalizer = Annotated[
    str | None, Option(metavar="FILE", help=_NORMALIZER_HELP, rich_help_panel=_FILES)
]
Activation = Annotated[
    str | None, Option(metavar="NAME", help=_ACTIVATION_HELP, rich_help_panel=_FILES)
]
Head = Annotated[str | None, Option(metavar="NAME", help=_HEAD_HELP, rich_help_panel=_FILES)]
Normalizers = Annotated[
    list[str] | None, Option(metavar="FILE", help=_NORMALIZER_HELP, rich_help_panel=_FILES)
]
Activations = Annotated[
    list[str] | None, Option(metavar="NAME", help=_ACTIVATION_HELP, rich_help_panel=_FILES)
]
Heads = Annotated[list[str] | None, Option(metavar="NAME", help=_HEAD_HELP, rich_help_panel=_FILES)]

Pairs = Annotated[
    list[str] | None, Option(metavar="NAME", help="A bundled pair: medium-v1 or large-v3.")
]
Protected = Annotated[
    list[str] | None, Option(metavar="FILE", help="The better policy, or the one before a change.")
]
Collapsed = Annotated[
    list[str] | None, Option(metavar="FILE", help="The worse policy, or the one after a change.")
]
Names = Annotated[
    str | None, Option(metavar="A,B", help="What to call the two sides, such as before,after.")
]
Root = Annotated[
    Path | None,
    Option(metavar="DIR", help="The Mesa study's folder, to use its original checkpoints."),
]
Protocol = Annotated[str, Option(metavar="NAME", help="registered, audited or both.")]
Readout = Annotated[str | None, Option(metavar="NAME", help="The readout to judge on.")]
Layer = Annotated[str | None, Option(metavar="NAME", help="A hidden layer. By default, the last.")]
Against = Annotated[
    str | None,
    Option(metavar="POLICY", help="A second policy, for component:N and mean-difference."),
]

Env = Annotated[
    str | None,
    Option(
        metavar="ID", help="A Gymnasium id. By default, the shadow field.", rich_help_panel=_WORLD
    ),
]
MaxSteps = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Cut episodes here. By default the time limit, or 1000.",
        rich_help_panel=_WORLD,
    ),
]
Observations = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Recorded observations (.npy or .npz), in place of an environment.",
        rich_help_panel=_WORLD,
    ),
]
Seeds = Annotated[
    int | None,
    Option(metavar="N", help="How many episodes. By default 64.", rich_help_panel=_WORLD),
]
SeedStart = Annotated[
    int | None,
    Option(metavar="N", help="The first seed. By default 10000.", rich_help_panel=_WORLD),
]
Device = Annotated[str, Option(metavar="NAME", help="cpu or cuda.")]

Checkpoints = Annotated[Path, Option(metavar="DIR", help="Where training keeps its checkpoints.")]
Jobs = Annotated[
    int | None, Option(metavar="N", help="Local processes. By default, one for each core.")
]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on instead.")]
Tier = Annotated[
    str | None, Option(metavar="NAME", help="Only this tier of the zoo: small or medium.")
]

Out = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="A new or empty folder. By default, a new one under runs/.",
        rich_help_panel=_OUTPUT,
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an earlier run in --out.", rich_help_panel=_OUTPUT)
]
Json = Annotated[
    bool, Option("--json", help="Print JSON instead of tables.", rich_help_panel=_OUTPUT)
]
