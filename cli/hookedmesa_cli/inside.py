"""The commands that look inside networks."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hookedmesa
from hookedmesa.errors import InputError
from hookedmesa_cli import flags
from hookedmesa_cli import options as o
from hookedmesa_cli.call import Call
from hookedmesa_cli.flags import REQUIRED, Flag, Repeated, switch
from hookedmesa_cli.output import command

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


@command(o.POLICY, *o.ENVIRONMENT, *o.FILES, *o.PRINTING)
def inspect(call: Call, policy: str, **keywords: Any) -> "Result":
    """Show a policy's format, layers, hook points, normaliser and head.

    Example: hookedmesa inspect model_7999.pt --activation elu
    """
    return hookedmesa.inspect(*call.load(policy), **keywords)


@command(
    Flag("--protocol NAME", "registered, audited or both.", default="both"),
    Flag("--layers A,B", "Layers for the registered sweep. By default, all.", parse=flags.names),
    Flag("--conditions A,B", "clean, intervened or, by default, both.", parse=flags.names),
    switch("--controls", "Also run self-patch, untrained, stitch and weight controls."),
    switch(
        "--explain/--no-explain",
        "Run diff if no layer can be named; swap weights within one run.",
        True,
    ),
    *o.PAIRS,
    *o.EXPLAINING,
    *o.TRIAL,
    *o.WATCHING,
    *o.OUTPUT,
    streams=True,
)
def patch(call: Call, **keywords: Any) -> "Result":
    """Find the layer in which two policies differ, or else where one loses to the other.

    Repeat --pair, or --protected with --collapsed, to pool several pairs.

    Example: hookedmesa patch --pair medium-v1

    Example: hookedmesa patch a.zip b.zip --env Pendulum-v1
    """
    call.carried = o.PAIRS + o.TRIAL
    return hookedmesa.patch(call.pairs(), every_cell=call.given["details"], **keywords)


@command(
    Flag("--method NAME", "pca, or learned: fitted to give the donor's actions.", default="pca"),
    Flag("--protocol NAME", "registered, audited or both: the default for pca."),
    Flag("--layer NAME", "A hidden layer. By default, the locus."),
    Flag("--ranks LIST", "By default 1,2,3,5,10,20.", parse=flags.integers),
    Flag(
        "--components LIST", "Patch these components together, such as 2-5.", parse=flags.integers
    ),
    Flag("--basis FILE", "A basis that an earlier run saved.", Path),
    Flag("--fit-seed-start N", "The first seed to fit on. By default 30000.", int),
    *o.PAIRS,
    *o.TRIAL,
    *o.OUTPUT,
)
def subspace(call: Call, **keywords: Any) -> "Result":
    """Find how many directions of a layer carry the difference.

    Example: hookedmesa subspace --pair medium-v1 --layer net.7 --ranks 1,3,5,10
    """
    pair, *others = call.pairs()
    if others:
        raise InputError("subspace takes one pair; --basis carries it to another.")
    return hookedmesa.subspace(pair, **keywords)


_ABLATION = (
    o.LAYER,
    Flag(
        "--units LIST",
        "Such as 3,10-12,7+9, where + joins a set. By default, each.",
        parse=flags.unit_sets,
    ),
    Flag(
        "--direction NAME",
        "A direction, named as for steer. It can repeat.",
        Repeated,
        keyword="directions",
    ),
    switch("--channels", "Ablate observation channels instead of units."),
    Flag("--method NAME", "zero, mean or resample.", default="mean"),
    Flag("--top N", "Run only the N that move the action most.", int),
    Flag("--controls N", "Random ones of like size for --units and --direction.", int, 19),
)


@command(
    o.POLICIES,
    *_ABLATION,
    switch("--changes", "Run the five changes to the world, on policies or a pair."),
    *o.AGAINST,
    *o.WATCHED_TRIAL,
)
def ablate(call: Call, policies: list[str], changes: bool, **keywords: Any) -> "Result":
    """Rank units, directions or observation channels by what removing them does.

    Example: hookedmesa ablate medium-v1/protected --layer net.5 --top 20

    Example: hookedmesa ablate small-reward small-signature-terminal --units 3+9+12

    Example: hookedmesa ablate medium-v1 --changes
    """
    from hookedmesa.analyses.pairs import with_pairs_as_sides

    if not changes:
        return hookedmesa.ablate(call.load(*policies), against=call.against(), **keywords)
    if call.words([*_ABLATION, *o.AGAINST, o.READOUT]):
        raise InputError("--changes acts on the world, and takes no options for ablation.")
    agents = call.load(*with_pairs_as_sides(policies))
    return hookedmesa.world_changes(agents, **call.keywords(o.TRIAL))


@command(
    o.POLICY,
    Flag(
        "--corrupt LIST",
        "Channels such as 2,4-6 or their names, keys of a Dict, patch:ROWS:COLUMNS of an image, "
        "or a function as module:callable.",
        default=REQUIRED,
        parse=flags.function_or_names,
    ),
    Flag("--with NAME", "mean (the default), zero or resample.", keyword="method"),
    Flag(
        "--layer NAME",
        "A site to search. It can repeat. By default, the hidden layers and the memory.",
        Repeated,
    ),
    Flag(
        "--direction NAME",
        "A direction to restore, named as for steer. It can repeat.",
        Repeated,
        keyword="directions",
    ),
    Flag("--window N", "How many steps a window of the map holds.", int),
    *o.WATCHED_TRIAL,
)
def trace(call: Call, policy: str, **keywords: Any) -> "Result":
    """Corrupt some inputs, and find the units and steps that carry them.

    Example: hookedmesa trace medium-v1/protected --corrupt 2,3
    """
    return hookedmesa.trace(*call.load(policy), **keywords)


@command(
    o.POLICIES,
    Flag(
        "--target NAME",
        "info:KEY, obs:CHANNEL, value or module:callable, then perhaps =VALUE, :class or "
        ":number. It can repeat. By default, the environment's own.",
        Repeated,
        keyword="targets",
    ),
    Flag(
        "--layers A,B", "Any sites. By default the memory and the hidden layers.", parse=flags.names
    ),
    switch("--nonlinear", "Also fit a small network, beside a control task."),
    switch("--include-behavior-target", "Also decode the final basin preference."),
    *o.EPISODES,
    *o.FILES,
    *o.OUTPUT,
)
def probe(call: Call, policies: list[str], **keywords: Any) -> "Result":
    """Find which layers hold a concept, with a probe on each.

    Example: hookedmesa probe medium-v1/protected medium-v1/collapsed

    Example: hookedmesa probe ppo.zip --env CartPole-v1 --target obs:2 --target value
    """
    result = hookedmesa.probe(call.load(*policies), **keywords)
    return replace(result, commands=tuple(map(call.line, result.suggestions())))


@command(
    o.POLICY,
    Flag(
        "--direction NAME",
        "probe:TARGET, such as probe:info:KEY; component:N, feature:N, mean-difference, or a file.",
        default=REQUIRED,
    ),
    o.LAYER,
    Flag(
        "--strengths LIST",
        "In units of the layer's spread.",
        default="-1,-0.5,-0.25,0,0.25,0.5,1",
        parse=flags.floats,
    ),
    *o.AGAINST,
    *o.WATCHED_TRIAL,
)
def steer(call: Call, policy: str, **keywords: Any) -> "Result":
    """Add a direction to a layer at a range of strengths.

    Example: hookedmesa steer medium-v1/protected --direction probe:vec_to_x_goal:1
    """
    return hookedmesa.steer(*call.load(policy), against=call.against(), **keywords)


@command(
    o.POLICY,
    o.LAYER,
    Flag("--size N", "Features. By default 4 a unit, and at most 512.", int),
    Flag("--active N", "How many are active at once. By default up to 8.", int),
    Flag("--steps N", "Of the fit. By default 1500.", int),
    *o.TRIAL,
    *o.FILES,
    *o.OUTPUT,
)
def features(call: Call, policy: str, **keywords: Any) -> "Result":
    """Split a layer into sparse features, and run the policy on them.

    Example: hookedmesa features medium-v1/protected --layer net.7
    """
    return hookedmesa.features(*call.load(policy), **keywords)
