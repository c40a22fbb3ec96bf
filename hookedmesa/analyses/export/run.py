"""Writing a policy to a file, once the file has been seen to act as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd
import torch

from hookedmesa.analyses.ablate.run import Targets
from hookedmesa.analyses.common import describe_policy, describe_run
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.export.building import built_in, edit_words, on_cpu, title, weights_digest
from hookedmesa.analyses.export.check import Agreement, checked_content, states
from hookedmesa.analyses.export.switching import require_bounds
from hookedmesa.analyses.failures.monitor import MONITOR_FILE, Monitor, load_monitor
from hookedmesa.analyses.steer import check_strengths, dose, single_direction, unit_length
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions
from hookedmesa.errors import InputError, option
from hookedmesa.files import require_writable, whole_file
from hookedmesa.formats.graphs.onnx_graph import require_onnx
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import as_agent
from hookedmesa.interventions.intervention import Agent, Intervened, Intervention, members
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, meanings, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import mean_with_interval

ONNX, SAFETENSORS = ".onnx", ".safetensors"
COLUMNS = ["readout", "unedited", "edited", "effect", "effect_low", "effect_high"]


@dataclass(frozen=True, repr=False)
class ExportResult(Result):
    """The file that was written, at `path`, and its check.

    Attributes:
        name: What the file holds, with any hand-over.
        edits: What is built in, in words.
        has_monitor: Whether the graph has the output `risk`.
        checked_on: Where the states of the check came from.
        cells: What the edits do to each readout. It is empty without edits or an environment.
    """

    kind = "export"
    run: Run
    path: Path
    name: str
    edits: tuple[str, ...]
    has_monitor: bool
    checked_on: str
    check: Agreement
    cells: pd.DataFrame

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"edits.csv": self.cells}

    def findings(self) -> dict[str, object]:
        checked = self.check._asdict() | {"source": self.checked_on}
        held = {"name": self.name, "edits": self.edits, "monitor": self.has_monitor}
        return {"file": str(self.path), **held, "check": checked}

    def describe(self) -> list[Block]:
        count, error, ties, held = self.check
        comma = "," if ", " in self.name and not self.name.endswith(")") else ""
        lead = f"Wrote {self.name}{comma} to {self.path}"
        checked = f"On {count:,} states from {self.checked_on}, the file's actions are the "
        checked += "edited policy's" if self.edits else "policy's"
        if others := [edit for edit in self.edits if edit not in self.name]:
            lead += f", with {' and '.join(others)} built in"
        if error or ties:
            checked += f", but for {ties} ties" if ties else f" to within {error:.0e}"
        if held:
            which = "Its condition" if len(held) == 1 else "Its conditions"
            checked += f". {which} held in {' and '.join(f'{n:,}' for n in held)} of them"
        if self.has_monitor:
            checked += ". Its output risk is the monitor's, whose alarm is up above 0.5"
        blocks = [Block("lead", f"{lead}."), Block("text", f"{checked}.")]
        rows = []
        for row in self.cells.to_dict("records"):
            means = (number(row[side], 3) for side in ("unedited", "edited"))
            rows.append((row["readout"], *means, with_interval(row, "effect", 3)))
        if rows:
            header = ("readout", "unedited", "edited", "change [95%]")
            blocks.append(table("", header, rows, meanings(*self.cells["readout"])))
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To see what the file holds", "inspect", (), (str(self.path),))]

    def figures(self) -> Figures:
        return {}


def _check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (ONNX, SAFETENSORS):
        raise InputError(f"{path.name} must end in {ONNX} or {SAFETENSORS}.")
    require_writable(path.parent)
    if path.is_dir():
        raise InputError(f"{path} is a folder.")
    if not overwrite and (path.exists() or path.is_symlink()):
        raise InputError(f"{path} exists. Choose another name, or pass {option('overwrite')}.")


def prepared(agent: Agent, names_edits: bool, options: TrialOptions) -> tuple[Any, Trial | None]:
    """With no trial if nothing says where it runs. The default environment may fit by chance."""
    agent = on_cpu(agent)
    if options.get("device", "cpu") != "cpu":
        raise InputError(f"A file is written and checked on the CPU. Leave out {option('device')}.")
    record = agent.info.environment
    is_known = agent.info.tier is not None or (record is not None and record.id is not None)
    asked = {name for name, given in options.items() if given is not None and given is not False}
    if not (is_known or names_edits or asked - {"device"}):
        return agent, None
    trial = Trial.of(agent, **options)
    return on_cpu(agent, trial), trial


def _monitor_for(
    source: Monitor | str | Path, policy: HookedMesaPolicy, edited: bool, as_onnx: bool
) -> Monitor:
    monitor = source if isinstance(source, Monitor) else load_monitor(source)
    if not as_onnx:
        raise InputError(
            f"Only an {ONNX} file holds a monitor beside its policy. A monitor has a file of its "
            f"own, which load_monitor opens: a run's {MONITOR_FILE}, or what monitor.save writes."
        )
    name, parts = policy.info.name, parts_of(policy.encoder)
    if monitor.policy is None:
        if not all(key in parts and parts[key].takes(own) for key, own in monitor.shapes.items()):
            raise InputError(f"The monitor reads other observations than {name} takes.")
    elif edited or weights_digest(monitor.policy.net) != weights_digest(policy.net):
        raise InputError(
            f"The monitor reads {monitor.site} of the policy that it was fitted to, so it goes "
            f"only with that one, unedited. Run failures on {name} as it is now, for its own."
        )
    return monitor


def _check_keywords(**keywords: object) -> None:
    """Those of `export` that name edits."""
    given = {name for name, value in keywords.items() if value is not None}
    if keywords["method"] not in (None, "zero", "mean"):
        raise InputError(f"A file can hold zero or mean ablation, not {keywords['method']!r}.")
    if "direction" in given and not given & {"strength", "method"}:
        raise InputError(
            f"Pass {option('strength', 'S')} to add the direction, or "
            f"{option('method', 'mean')} to ablate it."
        )
    partners: dict[str, tuple[str, ...]] = dict.fromkeys(("strength", "against"), ("direction",))
    partners |= dict.fromkeys(("method", "channels", "layer"), ("units", "direction"))
    if "strength" in given:
        partners["method"] = ("units",)
    for name, others in partners.items():
        if name in given and given.isdisjoint(others):
            raise InputError(f"{option(name)} does nothing here. It goes with {option(others[0])}.")


def _named_edits(
    targets: Targets,
    method: str,
    units: Sequence[int] | None,
    direction: DirectionSource | None,
    strength: float | None,
) -> dict[str, Intervention]:
    """By what each does, ablations before steering."""
    ablated = [] if units is None else [targets.units(units)]
    if direction is not None and strength is None:
        ablated.append(targets.subspace(*targets.find(direction)))
    edits = {f"{method} ablation of {a.name} at {e.site}": e for a in ablated for e in a.arm}
    if direction is not None and strength is not None:
        name, basis = single_direction(*targets.find(direction))
        words = f"{name} added to {targets.site.name} at strength {strength:g}"
        edits[words] = dose(targets.site, basis, strength * unit_length(targets.finder))
    return edits


def _effects(policy: HookedMesaPolicy, arm: list[Intervention], trial: Trial) -> pd.DataFrame:
    before, after = sweep(policy, [[], arm], trial)
    rows = [
        (n, before[n].mean(), after[n].mean(), *mean_with_interval(after[n] - before[n]))
        for n in dict.fromkeys([trial.judged_on, *trial.env.judged])
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _left_out(driver: HookedMesaPolicy, built: HookedMesaPolicy, as_onnx: bool) -> list[str]:
    if as_onnx:
        doubles = "onnxruntime runs few layers in float64. For it, export policy.float()."
        notes = ["The graph gives the most likely action, and has no critic."]
        return [*notes, doubles] if built.dtype == torch.float64 else notes
    lost = ["the critic"] if driver.critic is not None and built.critic is None else []
    if driver.distribution is not None and built.distribution is None:
        lost.append("how actions are drawn, so it cannot sample")
    return [f"A file with these edits leaves out {', and '.join(lost)}."] if lost else []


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
    monitor: Monitor | str | Path | None = None,
    overwrite: bool = False,
    **options: Unpack[TrialOptions],
) -> ExportResult:
    """Write a policy with its normaliser, head and edits built in, if the file acts as it does.

    Args:
        policy: A bundled name, a file, a policy, or an `Intervened` one such as a hybrid.
        path: It ends in `.onnx` or `.safetensors`.
        interventions: Each is `Replace`, `ReplaceSubspace`, `Add`, `Affine` or `Remap`, with a
            `Constant` donor or, at `action`, a `Live` network. Its `when` may be a monitor, or a
            rule on channels and the step's number. They act before the edits below.
        layer: Where those edits are. By default, the last hidden layer.
        units: To ablate, all together.
        channels: Whether `units` are the observation's channels.
        method: `mean`, which is the default for units, or `zero`.
        direction: As `steer` takes it. It is added with `strength`, or else ablated by `method`.
        strength: As in `steer`, which gives the same vector for the same seeds.
        against: A second policy, for directions in which the two differ.
        monitor: One, its file or the folder of its run. An ONNX graph then also gives `risk`.
        overwrite: Whether `path` may exist.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> export("small-reward", "ablated.safetensors", units=[3, 9], seeds=4).edits
        ('mean ablation of units 3+9 at net.3',)
    """
    path = Path(path)
    _check_target(path, overwrite)
    if as_onnx := path.suffix.lower() == ONNX:
        require_onnx()
    where = {"layer": layer, "units": units, "channels": channels or None, "direction": direction}
    _check_keywords(**where, method=method, strength=strength, against=against)
    if strength is not None:
        check_strengths([strength])
    given, fitted, finder = as_agent(policy), {}, None
    names_edits = units is not None or direction is not None
    inputs = [] if monitor is None or isinstance(monitor, Monitor) else [monitor]
    agent, trial = prepared(Intervened(given, interventions, given.info.name), names_edits, options)
    ready, arm = agent.policy, list(agent.interventions)
    if monitor is not None:
        monitor = _monitor_for(monitor, ready, bool(arm) or names_edits, as_onnx)
    if trial and names_edits:
        trial, fitting = trial.held_out()
        targets = Targets(ready, layer, channels, method or "mean", fitting, against)
        fitted = _named_edits(targets, method or "mean", units, direction, strength)
        finder = targets.finder
    if as_onnx:
        require_bounds(ready, "ONNX")
    edits, name = (*map(edit_words, arm), *fitted), title(agent)
    arm += fitted.values()
    agent = replace(agent, interventions=arm) if arm or name != ready.info.name else ready

    ready.site("action")
    built = built_in(agent, edits)
    steps = states(agent, built, trial)
    content, agreed = checked_content(built, agent, steps, trial, as_onnx, monitor)
    cells = _effects(ready, arm, trial) if trial and arm else pd.DataFrame(columns=COLUMNS)
    notes = _left_out(ready, built, as_onnx)
    if trial is None:
        notes.append(f"With {option('env', 'ID')}, the file is checked on that task's own states.")
        run = Run(tuple(map(describe_policy, members(agent))), {}, tuple(notes), built.info.inputs)
    else:
        policies, files = (finder.policies, finder.files) if finder else (members(agent), [])
        run = describe_run(policies, trial, notes, [*files, *inputs])
    if path.resolve() in (Path(each).resolve() for each in run.inputs):
        raise InputError(f"{path} is an input of this export. Choose another name.")
    with whole_file(path, overwrite) as staging:
        staging.write_bytes(content)
    source = "random draws" if trial is None else trial.env.name
    return ExportResult(run, path, name, edits, monitor is not None, source, agreed, cells)
