"""Writing a policy to a file, once the file has been seen to act as it does."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_policy, describe_run
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.export import check
from hookedmesa.analyses.export.check import Agreement
from hookedmesa.analyses.export.edits import NamedEdits, as_taps, check_constant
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
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, meanings, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import mean_with_interval

ONNX, SAFETENSORS = ".onnx", ".safetensors"
COLUMNS = ["readout", "unedited", "edited", "effect", "effect_low", "effect_high"]


def _cells(row: Any) -> tuple[str, ...]:
    means = (number(row[side], 3) for side in ("unedited", "edited"))
    return row["readout"], *means, with_interval(row, "effect", 3)


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    """The file that was written, at `path`, and its check.

    Attributes:
        edits: What is built in, in words.
        checked_on: Where the states of the check came from.
        cells: What the edits do to each readout. It is empty without edits or an environment.
    """

    kind = "export"
    run: Run
    path: Path
    edits: tuple[str, ...]
    checked_on: str
    check: Agreement
    cells: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"edits.csv": self.cells}

    def findings(self) -> dict[str, object]:
        checked = self.check._asdict() | {"source": self.checked_on}
        return {"file": str(self.path), "edits": self.edits, "check": checked}

    def describe(self) -> list[Block]:
        states, error, ties = self.check
        lead = f"Wrote {self.run.policies[0].name} to {self.path}"
        checked = f"On {states:,} states from {self.checked_on}, the file's actions are the "
        checked += "edited policy's" if self.edits else "policy's"
        if self.edits:
            lead += f", with {' and '.join(self.edits)} built in"
        if error or ties:
            checked += f", but for {ties} ties" if ties else f" to within {error:.0e}"
        blocks = [Block("lead", f"{lead}."), Block("text", f"{checked}.")]
        if rows := [_cells(row) for row in self.cells.to_dict("records")]:
            header = ("readout", "unedited", "edited", "change [95%]")
            blocks.append(table("", header, rows, meanings(*self.cells["readout"])))
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To see what the file holds", "inspect", (), (str(self.path),))]

    def figures(self) -> Figures:
        return {}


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
    is_wanted = is_known or named.any_given or asked - {"device"}
    return Trial.of(policy, **options) if is_wanted else None


def _checked_content(
    policy: HookedMesaPolicy,
    arm: Sequence[Intervention],
    trial: Trial | None,
    steps: Sequence[Rows],
    as_onnx: bool,
) -> tuple[bytes, Agreement]:
    edited = with_taps_built_in(policy, as_taps(policy, arm, stored=True)) if arm else policy
    content = onnx_bytes(edited, steps[0]) if as_onnx else policy_to_bytes(edited)
    actor: check.FileActor
    try:
        if as_onnx:
            actor = OnnxActor(content, edited, count(steps[0]))
        else:
            stored = policy_from_bytes(content)
            actor = check.stepping(stored if trial is None else trial.env.fit(stored))
        return content, check.agreement(policy, as_taps(policy, arm, stored=False), steps, actor)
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
    lost = [] if policy.critic is None else ["the critic"]
    if getattr(policy.distribution, "branch", None):
        lost.append("a deviation that depends on the state, so it cannot sample")
    return [f"A file with edits leaves out {', and '.join(lost)}."] if edited and lost else []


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
    ready, fitted, finder = private_copy(policy, "cpu"), dict[str, Intervention](), None
    if trial := _trial(ready, named, options):
        ready = trial.fitted(ready)
    if trial and named.any_given:
        trial, fitting = trial.held_out()
        fitted, finder = named.fit(ready, fitting)
    head = ready.head
    if as_onnx and not head.has_bounds and (head.kind == "clip" or head.env_bounds):
        raise InputError(
            f"{ready.info.name} takes its actions' bounds from its environment, and ONNX needs "
            f"them now. Pass {option('env', 'ID')}, or load it with "
            f"{option('action_bounds', 'LOW,HIGH')}."
        )
    edits = (*(f"{type(e.edit).__name__} at {e.site}" for e in arm), *fitted)
    arm += fitted.values()
    history = [ready.info.provenance, edits and f"Edited: {'; '.join(edits)}."]
    info = replace(ready.info, provenance=" ".join(part for part in history if part) or None)

    ready.site("action")
    steps = check.invented(ready) if trial is None else check.visited(ready, trial, arm)
    content, agreed = _checked_content(ready.variant(info=info), arm, trial, steps, as_onnx)
    cells = _effects(ready, arm, trial) if trial and arm else pd.DataFrame(columns=COLUMNS)
    notes = _left_out(ready, bool(arm), as_onnx)
    if trial is None:
        notes.append(f"With {option('env', 'ID')}, the file is checked on that task's own states.")
        run = Run((describe_policy(ready),), {}, tuple(notes), ready.info.inputs)
    else:
        policies, files = (finder.policies, finder.files) if finder else ([ready], [])
        run = describe_run(policies, trial, notes, files)
    _check_target(path, overwrite=True, inputs=run.inputs)
    with whole_file(path, overwrite) as staging:
        staging.write_bytes(content)
    source = "random draws" if trial is None else trial.env.name
    return ExportResult(run, path, edits, source, agreed, cells)
