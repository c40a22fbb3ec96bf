"""The options that several commands share."""

from pathlib import Path

from hookedmesa_cli import flags
from hookedmesa_cli.flags import REQUIRED, Flag, Repeated, group, switch

_SOURCES = (
    "A bundled name such as medium-v1/protected, a policy file, a training folder, "
    "or module:callable."
)
POLICY = Flag("policy", _SOURCES, default=REQUIRED)
POLICIES = Flag("policies", _SOURCES, Repeated, REQUIRED)
LAYER = Flag("--layer NAME", "A site of the actor. By default, the last hidden layer.")
ROOT = Flag("--root DIR", "The Mesa study's folder, to use its original checkpoints.", Path)
DEVICE = Flag("--device NAME", "cpu or cuda.", default="cpu")
READOUT = Flag("--readout NAME", "The readout to judge on.")
FAILURE = Flag(
    "--failure TEST",
    "What counts as a failure: a test such as 'cost>5', an entry of info, or module:callable. "
    "By default, what is known of the task, or the worst ending.",
)
WORKERS = (
    Flag("--jobs N", "Local processes. By default, one for each core.", int),
    Flag("--dask ADDRESS", "A Dask scheduler to run on instead."),
)
EXPLAINING = (
    Flag(
        "--budget N",
        "The most episodes to spend on explaining a gap. By default 1,200 to 10,000.",
        int,
    ),
    Flag(
        "--signal MODULE:CALLABLE",
        "A function of the step, whose values a region may use. Repeat it for more.",
        Repeated,
        parse=flags.functions,
        keyword="signals",
    ),
)

ENVIRONMENT = group(
    "Environment",
    Flag(
        "--env ID",
        "A Gymnasium id, or a function as module:callable. By default the one in an RL Zoo "
        "agent's side files, or else the shadow field.",
    ),
    Flag(
        "--simulator NAME",
        "envpool, gymnax or playground: run that library's task in place of Gymnasium's.",
    ),
    Flag(
        "--env-kwargs NAME=VALUE",
        "An argument of the environment. It can repeat.",
        Repeated,
        parse=flags.assignments,
    ),
    Flag(
        "--wrappers NAME",
        "AtariWrapper, 'FrameSkip(skip=2)', module:callable, ... Repeat it, innermost first.",
        Repeated,
    ),
    Flag("--frame-stack N", "Join the last N observations, as VecFrameStack does.", int),
    Flag("--max-steps N", "Cut episodes here. By default the time limit, or 1000.", int),
    Flag(
        "--info-readouts LIST",
        "Entries of info to report: is_success,reward_ctrl:sum.",
        parse=flags.names,
    ),
    Flag(
        "--observations FILE",
        "Recorded observations (.npy or .npz), in place of an environment.",
        Path,
    ),
    Flag(
        "--channel-names LIST",
        "What to call the observation's values: x,y,speed.",
        parse=flags.names,
    ),
    Flag(
        "--groups NAME=LIST:LIST",
        "Name some channels, and after a colon some actions: left_leg=5,6,7:3,4,5. It can repeat.",
        Repeated,
        parse=flags.named_groups,
    ),
)
_SEEDS = group(
    "Environment",
    Flag("--seeds N", "How many episodes. By default 64.", int),
    Flag("--seed-start N", "The first seed. By default 10000.", int),
    switch(
        "--sample", "Draw actions from each policy's distribution, with each seed's own stream."
    ),
)
EPISODES = (*ENVIRONMENT, *_SEEDS, DEVICE, *WORKERS)
BETTER = Flag("--better higher|lower", "Which way that readout is better, as for a cost.")
TRIAL = (*EPISODES, READOUT, BETTER)
OTHER_PLACE = group(
    "A second environment",
    Flag(
        "--other-env ID",
        "As --env. What is not given for the second environment is as in the first.",
    ),
    Flag(
        "--other-env-kwargs NAME=VALUE",
        "Laid over --env-kwargs. It can repeat.",
        Repeated,
        parse=flags.assignments,
    ),
    Flag("--other-wrappers NAME", "In place of --wrappers. It can repeat.", Repeated),
)

# Each is given once for each file, or once for all. They are keywords of `LoadOptions`.
_FILES = {
    "normalizer FILE": "Observation statistics (VecNormalize .pkl, .npz or .json), or 'none'.",
    "activation NAME": (
        "The activation, if the file does not record it: tanh, relu, leakyrelu:0.2, ..."
    ),
    "head NAME": (
        "What follows the network, if the file does not say: identity, tanh, clip or argmax."
    ),
    "action-bounds BOUNDS": (
        "Those of a tanh or clip head, if the file does not say: env, or LOW,HIGH."
    ),
    "module MODULE:CALLABLE": "Your own class, for weights in a layout of your own.",
    "obs-shape SIZES": "One observation's, such as 3,84,84, for a graph or your own class.",
}
FILES = group(
    "Reading policy files",
    *(Flag(f"--{usage}", text, Repeated) for usage, text in _FILES.items()),
    is_passed=False,
)


def files_of(side: str) -> tuple[Flag, ...]:
    """`FILES` again, for those that the option `--{side}` names."""
    own = (Flag(f"--{side}-{usage}", f"As --{usage.split()[0]}.", Repeated) for usage in _FILES)
    return group(f"Reading the files of --{side}", *own, is_passed=False)


AGAINST = (
    *files_of("against"),
    Flag(
        "--against POLICY", "A second policy, for component:N and mean-difference.", is_passed=False
    ),
)
TWO_POLICIES = FILES + group(
    None,
    Flag(
        "policies [A B]",
        "Two policies: files, training folders, bundled names or module:callable.",
        Repeated,
    ),
    Flag("--pair NAME", "A bundled pair: medium-v1 or large-v3.", Repeated),
    Flag("--names A,B", "What to call the two sides, such as before,after.", parse=flags.two_names),
    is_passed=False,
)
SIDE_FILES = files_of("protected") + files_of("collapsed")
_SIDES = group(
    None,
    Flag("--protected FILE", "The better policy, or the one before a change.", Repeated),
    Flag("--collapsed FILE", "The worse policy, or the one after a change.", Repeated),
    ROOT,
    is_passed=False,
)
PAIRS = TWO_POLICIES + SIDE_FILES + _SIDES

WATCHING = group(
    "Episode viewer (see hookedmesa report)",
    Flag(
        "--watch-seeds A,B",
        "Seeds to show. By default, the worst, the typical and the clearest.",
        parse=flags.integers,
    ),
    Flag(
        "--watch-units SITE:A,B",
        "Units to trace, such as net.3:5,17. It can repeat. By default, those that vary most.",
        Repeated,
        parse=flags.units_by_site,
    ),
    is_passed=False,
)
PRINTING = group(
    "Output",
    switch("--json", "Print JSON instead of tables."),
    switch("--details", "After the short answer, print every table."),
    is_passed=False,
)
OUTPUT = PRINTING + group(
    "Output",
    Flag(
        "--out DIR",
        "A new or empty folder. By default a new one under runs/, or none for eval.",
        Path,
    ),
    switch("--overwrite", "Replace an earlier run in --out."),
    is_passed=False,
)
# What every command takes that runs policies and shows their episodes.
WATCHED_TRIAL = (*TRIAL, *FILES, *WATCHING, *OUTPUT)
