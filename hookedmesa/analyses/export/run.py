"""Writing a policy to a file, once the file has been seen to act as it does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_policy, describe_run
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.export import check
from hookedmesa.analyses.export.constants import check_constant, hooked_taps, stored_taps
from hookedmesa.analyses.export.named_edits import FittedEdits, NamedEdits
from hookedmesa.analyses.export.result import COLUMNS, ExportResult
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, private_copy
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.files import require_writable, whole_file
from hookedmesa.formats.native import policy_from_bytes, policy_to_bytes
from hookedmesa.formats.native.built_in import with_taps_built_in
from hookedmesa.formats.native.onnx_writer import OnnxActor, onnx_bytes, require_onnx
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.trees import Rows, count
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import mean_with_interval

ONNX, SAFETENSORS = ".onnx", ".safetensors"


def _check_target(path: Path, overwrite: bool, inputs: Iterable[str] = ()) -> None:
    if path.suffix.lower() not in (ONNX, SAFETENSORS):
        raise InputError(f"{path.name} must end in {ONNX} or {SAFETENSORS}.")
    require_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder.")
    if path.resolve() in (Path(each).resolve() for each in inputs):
        raise InputError(f"{path} is an input of this export. Choose another name.")
    if not overwrite and (path.exists() or path.is_symlink()):
        raise InputError(f"{path} exists. Choose another name, or pass {option('overwrite')}.")


def _trial(policy: HookedMesaPolicy, named: NamedEdits, options: TrialOptions) -> Trial | None:
    """None if nothing says where the policy runs. The default environment may fit by chance."""
    if options.get("device", "cpu") != "cpu":
        raise InputError(f"A file is written and checked on the CPU. Leave out {option('device')}.")
    record = policy.info.environment
    is_known = policy.info.tier is not None or (record is not None and record.id is not None)
    asked = {name for name, given in options.items() if given is not None and given is not False}
    if is_known or named.any_given or asked - {"device"}:
        return Trial.of(policy, **options)
    return None


def _checked_content(
    policy: HookedMesaPolicy,
    arm: Sequence[Intervention],
    trial: Trial | None,
    steps: Sequence[Rows],
    as_onnx: bool,
) -> tuple[bytes, check.Agreement]:
    edited = with_taps_built_in(policy, stored_taps(policy, arm)) if arm else policy
    content = onnx_bytes(edited, steps[0]) if as_onnx else policy_to_bytes(edited)
    actor: check.FileActor
    try:
        if as_onnx:
            actor = OnnxActor(content, edited, count(steps[0]))
        else:
            stored = policy_from_bytes(content)
            actor = check.StoredActor(stored if trial is None else trial.env.fit(stored))
        return content, check.agreement(policy, hooked_taps(policy, arm), steps, actor)
    # An evaluator raises almost anything on a graph that it cannot run.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(
            f"The file would not act as {policy.info.name} does, so it was not written: {cause}."
        ) from error


def _effects(policy: HookedMesaPolicy, arm: list[Intervention], trial: Trial) -> pd.DataFrame:
    before, after = sweep(policy, [[], arm], trial)
    rows = [
        (n, before[n].mean(), after[n].mean(), *mean_with_interval(after[n] - before[n]))
        for n in dict.fromkeys([trial.judged_on, *trial.env.judged])
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _left_out(policy: HookedMesaPolicy, edited: bool, as_onnx: bool) -> list[str]:
    if as_onnx:
        return ["The graph gives the most likely action, and has no critic."]
    lost = ["the critic"] * (policy.critic is not None)
    lost += ["a deviation that depends on the state, so it cannot sample"] * bool(
        getattr(policy.distribution, "branch", None)
    )
    return [f"A file with edits leaves out {', and '.join(lost)}."] * (edited and bool(lost))


def export(
    policy: PolicySource,
    path: str | Path,
    *,
    interventions: Sequence[Intervention] = (),
    layer: str | None = None,
    units: Sequence[int] | None = None,
    channels: bool = False,
    method: str | None = None,
    direction: DirectionSource | None = None,
    strength: float | None = None,
    against: PolicySource = None,
    overwrite: bool = False,
    **options: Unpack[TrialOptions],
) -> ExportResult:
    """Write a policy with its normaliser, head and edits built in, if the file acts as it does.

    Args:
        policy: A bundled name, a file, a policy or an `Intervened` one.
        path: It ends in `.onnx` or `.safetensors`.
        interventions: Each is `Replace`, `ReplaceSubspace` or `Add`, with a `Constant` donor and
            no `when`. They act before the edits below.
        layer: Where those edits are. By default, the last hidden layer.
        units: To ablate, all together.
        channels: Whether `units` are the observation's channels.
        method: `mean`, which is the default for units, or `zero`.
        direction: As `steer` takes it. It is added with `strength`, or else ablated by `method`.
        strength: As in `steer`, which gives the same vector for the same seeds.
        against: A second policy, for directions in which the two differ.
        overwrite: Whether `path` may exist.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> export("small-reward", "ablated.safetensors", units=[3, 9], seeds=4).edits
        ('mean ablation of units 3+9 at net.3',)
    """
    for name in options.keys() - TrialOptions.__annotations__.keys():
        raise TypeError(str(unknown_name("keyword", name, TrialOptions.__annotations__)))
    path, arm = Path(path), list(interventions)
    _check_target(path, overwrite)
    if as_onnx := path.suffix.lower() == ONNX:
        require_onnx()
    named = NamedEdits(layer, units, channels, method, direction, strength, against)
    if isinstance(policy, Intervened):
        policy, arm = policy.policy, [*policy.interventions, *arm]
    for each in arm:
        check_constant(each)
    ready, fitted = private_copy(policy, "cpu"), FittedEdits({}, [], [])
    if trial := _trial(ready, named, options):
        ready = trial.fitted(ready)
    if trial and named.any_given:
        trial, fitting = trial.held_out()
        fitted = named.fit(ready, fitting)
    head = ready.head
    if as_onnx and not head.has_bounds and (head.kind == "clip" or head.env_bounds):
        raise InputError(
            f"{ready.info.name} takes its actions' bounds from its environment, and ONNX needs "
            f"them now. Pass {option('env', 'ID')}, or load it with "
            f"{option('action_bounds', 'LOW,HIGH')}."
        )
    edits = (*(f"{type(e.edit).__name__} at {e.site}" for e in arm), *fitted.interventions)
    arm += fitted.interventions.values()
    history = [ready.info.provenance, edits and f"Edited: {'; '.join(edits)}."]
    info = replace(ready.info, provenance=" ".join(part for part in history if part) or None)

    ready.site("action")
    steps = check.invented(ready) if trial is None else check.visited(ready, trial, arm)
    content, agreement = _checked_content(ready.variant(info=info), arm, trial, steps, as_onnx)
    cells = _effects(ready, arm, trial) if trial and arm else pd.DataFrame(columns=COLUMNS)
    notes = _left_out(ready, bool(arm), as_onnx)
    if trial is None:
        notes.append(f"With {option('env', 'ID')}, the file is checked on that task's own states.")
        run = Run((describe_policy(ready),), {}, tuple(notes), ready.info.inputs)
    else:
        run = describe_run([ready, *fitted.others], trial, notes, fitted.files)
    _check_target(path, overwrite=True, inputs=run.inputs)
    with whole_file(path, overwrite) as staging:
        staging.write_bytes(content)
    source = "random draws" if trial is None else trial.env.name
    return ExportResult(run, path, edits, source, agreement, cells)
