"""The commands that ask how policies do: why they fail, what mends them, and which is worse."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Exit

import hookedmesa
from hookedmesa.errors import InputError
from hookedmesa_cli import flags
from hookedmesa_cli import options as o
from hookedmesa_cli.call import Call
from hookedmesa_cli.flags import REQUIRED, Flag, Repeated, switch
from hookedmesa_cli.output import command

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

CRASHED, PIPE_CLOSED = 70, 141


@command(
    o.POLICY,
    Flag(
        "--false-alarms SHARE",
        "The most of the sound episodes that may raise the alarm.",
        float,
        0.05,
    ),
    Flag("--budget STEPS", "About the most steps to run. By default up to 400,000.", int),
    o.FAILURE,
    *o.WATCHED_TRIAL,
)
def failures(call: Call, policy: str, **keywords: Any) -> "Result":
    """Find how a policy fails and what foretells it, and fit a monitor that warns ahead.

    Example: hookedmesa failures sac.zip --env Hopper-v5

    Example: hookedmesa failures ppo.zip --env my_robots:make --failure collided
    """
    return hookedmesa.failures(*call.load(policy), **keywords)


_PROBLEM = (
    Flag(
        "--hold NAME",
        "Another that must not get worse, such as x_velocity_mean:higher. It can repeat.",
        Repeated,
    ),
    Flag("--budget STEPS", "The most simulator steps to run. By default up to 1,400,000.", int),
    Flag(
        "--changes NAME=LOW:HIGH",
        "Mend it for a range of the changes of stress, such as mass=1:1.4. It can repeat.",
        Repeated,
    ),
    o.FAILURE,
)


@command(
    o.POLICY,
    Flag(
        "--aim NAME",
        "failures, or a readout such as cost:lower. By default, the one that is judged on.",
    ),
    Flag(
        "--teacher POLICY",
        "A better policy, such as an earlier checkpoint, to learn from where it is better.",
    ),
    *_PROBLEM,
    *o.OTHER_PLACE,
    *o.WATCHED_TRIAL,
)
def repair(call: Call, policy: str, teacher: str = "", **keywords: Any) -> "Result":
    """Find the smallest edit that makes a policy better, and prove it on fresh seeds.

    If it is interrupted, the same command carries on.

    Example: hookedmesa repair sac.zip --env Hopper-v5

    Example: hookedmesa repair late.zip --teacher early.zip --env CartPole-v1
    """
    if call.words(o.OTHER_PLACE):
        # The next commands would run in the first place.
        call.carried = None
    call.carried_to["repair"] = _PROBLEM
    agent, better = call.load(policy, teacher) if teacher else (*call.load(policy), None)
    return hookedmesa.repair(agent, teacher=better, **keywords)


@command(
    o.POLICY,
    Flag("file", "NAME.onnx or NAME.safetensors.", Path, REQUIRED),
    o.LAYER,
    Flag("--units LIST", "To ablate, all together: 3+9, or 3,10-12.", parse=flags.unit_set),
    switch("--channels", "--units are the observation's channels."),
    Flag("--method NAME", "Ablate with the mean, or with zero."),
    Flag("--direction NAME", "As for steer. Add it with --strength, or ablate by --method."),
    Flag("--strength S", "In units of the layer's spread, as for steer.", float),
    Flag("--monitor FILE", "A monitor, or the run of failures. ONNX then also gives risk.", Path),
    Flag("--out DIR", "Keep a record of the export here.", Path, panel="Output", is_passed=False),
    Flag("--overwrite", "Replace FILE, and a run in --out.", bool, False, panel="Output"),
    *o.AGAINST,
    *o.TRIAL,
    *o.FILES,
    *o.PRINTING,
    saves=False,
)
def export(call: Call, policy: str, file: Path, **keywords: Any) -> "Result":
    """Write a policy as ONNX or safetensors, with any ablation or steering built in.

    Example: hookedmesa export ppo.zip ppo.onnx --env CartPole-v1

    Example: hookedmesa export small-reward steered.onnx --direction component:1 --strength 0.5
    """
    call.uses(file)
    call.carried = ()
    [agent] = call.load(policy)
    return hookedmesa.export(agent, file, against=call.against(), **keywords)


@command(
    o.POLICIES,
    Flag(
        "--changes LIST",
        "action-delay, observation-delay, action-noise, observation-noise, observation-bias, "
        "action-gain, mass, friction, damping, motor, push; with a part or a range, as "
        "mass.torso=1:2; or an argument of the environment, as wind_power=0:20. By default, all "
        "that apply.",
        Repeated,
    ),
    Flag(
        "--tolerance SHARE",
        "It breaks when the readout loses more than this share of its unchanged size.",
        float,
        0.2,
    ),
    Flag("--cross A,B", "Two changes to vary together, as a map: mass,friction."),
    o.FAILURE,
    *o.TRIAL,
    *o.FILES,
    *o.OUTPUT,
)
def stress(call: Call, policies: list[str], **keywords: Any) -> "Result":
    """Find how much delay, noise, mass or friction a policy survives.

    Example: hookedmesa stress hopper.zip --env Hopper-v5

    Example: hookedmesa stress sac.zip ppo.zip --env Pendulum-v1 --changes action-delay,g=10:30
    """
    return hookedmesa.stress(call.load(*policies), **keywords)


def _exiting_with_its_answer(run: Callable[..., Any]) -> Callable[..., None]:
    """Python exits 1 after any exception, and rich and typer do when a pipe is closed. Here that
    code must mean only a fail."""

    @functools.wraps(run)
    def decide(**typed: Any) -> None:
        try:
            result = run(**typed)
        except (Exception, SystemExit) as error:
            if any(isinstance(each, BrokenPipeError) for each in (error, error.__context__)):
                raise Exit(PIPE_CLOSED) from None
            if isinstance(error, InputError | OSError | SystemExit):
                raise
            traceback.print_exc()
            raise Exit(CRASHED) from None
        raise Exit(result.exit_code)

    return decide


@_exiting_with_its_answer
@command(
    Flag("new", "The policy to judge: whatever eval takes.", default=REQUIRED),
    Flag("old", "The one that it would replace.", default=REQUIRED),
    Flag(
        "--tolerance SHARE",
        "The loss that is allowed, as a share of the size of OLD's mean.",
        float,
        0.05,
    ),
    Flag(
        "--margin X",
        "A loss that is allowed in any case, in the readout's units, for a mean near 0.",
        float,
        0.0,
    ),
    Flag(
        "--error-rate SHARE", "The chance of a wrong pass, and that of a wrong fail.", float, 0.05
    ),
    Flag(
        "--worst SCORE",
        "The worst that an episode can score. By default, the worst of random actions.",
        float,
    ),
    Flag(
        "--budget N",
        "The most episodes to run for the call, two for each seed. By default 4,000.",
        int,
    ),
    switch("--explain/--no-explain", "Whether a fail is followed by a diff.", True),
    Flag("--names NEW,OLD", "What to call the two.", parse=flags.two_names),
    o.FAILURE,
    *o.WATCHED_TRIAL,
)
def gate(call: Call, new: str, old: str, **keywords: Any) -> "Result":
    """Decide whether NEW is worse than OLD by more than a tolerance, for CI.

    It exits 0 if not, 1 if so, and 3 if the budget ends first. Bad input exits 2, and a crash 70.

    Example: hookedmesa gate new.onnx old.onnx --env Hopper-v5 --tolerance 0.05
    """
    return hookedmesa.gate(*call.load(new, old), **keywords)


@command(
    o.POLICIES,
    Flag("--sensor NAME", "One of the shadow field's five sensors."),
    Flag("--change NAME", "One of the shadow field's five changes."),
    o.FAILURE,
    *o.WATCHED_TRIAL,
    saves=False,
)
def evaluate(
    call: Call, policies: list[str], sensor: str = "", change: str | None = None, **keywords: Any
) -> "Result":
    """Run policies, or the oracle or hand-coded controller. Several are compared seed by seed.

    Example: hookedmesa eval ppo.zip --env CartPole-v1 --seeds 8
    """
    if sensor or change:
        if "env" in keywords:
            raise InputError("--sensor and --change go with the shadow field, not --env.")
        keywords["env"] = hookedmesa.ShadowField(sensor or "local-probe-field", change)
        # No other command takes a sensor or a change.
        call.carried = None
    return hookedmesa.evaluate(call.load(*policies), **keywords)


@command(
    *o.TWO_POLICIES,
    *o.EXPLAINING,
    o.FAILURE,
    *o.TRIAL,
    *o.OTHER_PLACE,
    *o.WATCHING,
    *o.OUTPUT,
    streams=True,
)
def diff(call: Call, **keywords: Any) -> "Result":
    """Find how and where one policy loses to another, whatever their architectures.

    With --other-env, find why one policy does worse in a second environment.

    Example: hookedmesa diff sac.zip ppo.zip --env Pendulum-v1

    Example: hookedmesa diff --pair large-v3

    Example: hookedmesa diff walker.zip --env Walker2d-v4 --other-env Walker2d-v5
    """
    if not call.words(o.OTHER_PLACE):
        pair, *others = call.pairs()
        if others:
            raise InputError("diff takes two policies, or one --pair NAME.")
        return hookedmesa.diff(pair, **keywords)
    policies = call.given.get("policies", [])
    if len(policies) != 1 or "pair" in call.given or "names" in call.given:
        raise InputError("Two environments are compared with one policy.")
    if call.words(o.WATCHING):
        raise InputError("A diff of two environments has no episodes to watch.")
    return hookedmesa.diff(*call.load(*policies), **keywords)


@command(
    Flag("checkpoints", "One run's checkpoints in any order, or its folder.", Repeated, REQUIRED),
    Flag("--at STEP", "Explain the change up to this step, not the largest drop.", int),
    Flag(
        "--order numbers|given",
        "Sort by the steps in the names, or keep your order.",
        default="numbers",
    ),
    *o.EXPLAINING,
    o.FAILURE,
    *o.WATCHED_TRIAL,
)
def timeline(call: Call, checkpoints: list[str], order: str, **keywords: Any) -> "Result":
    """Find when a training run got worse, and explain the drop.

    Example: hookedmesa timeline logs/rl_model_*_steps.zip --env CartPole-v1
    """
    from hookedmesa.analyses.training_run import TrainingRun

    # Each is read by itself, since one that has diverged must not stop the rest.
    run = TrainingRun.of(checkpoints, order, call.read)
    call.check_watching(run.policies)
    return hookedmesa.timeline(run, **keywords)
