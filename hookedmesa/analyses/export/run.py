"""Writing a policy to a file, once the file has been seen to act as it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Unpack

import pandas as pd
import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.analyses.ablate.run import Targets
from hookedmesa.analyses.channels import ReplaceValues
from hookedmesa.analyses.common import describe_policy, describe_run
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.export.check import Agreement, checked_content, invented, visited
from hookedmesa.analyses.steer import check_strengths, dose, single_direction, unit_length
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, private_copy
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.files import require_writable, whole_file
from hookedmesa.formats.graphs.onnx_graph import require_onnx
from hookedmesa.formats.native.built_in import with_taps_built_in
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant
from hookedmesa.interventions.edits import Add, Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention, as_site_rows, unwrapped
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site
from hookedmesa.policy.wiring import Tap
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


def _trial(policy: HookedMesaPolicy, names_edits: bool, options: TrialOptions) -> Trial | None:
    """None if nothing says where the policy runs. The default environment may fit by chance."""
    if options.get("device", "cpu") != "cpu":
        raise InputError(f"A file is written and checked on the CPU. Leave out {option('device')}.")
    record = policy.info.environment
    is_known = policy.info.tier is not None or (record is not None and record.id is not None)
    asked = {name for name, given in options.items() if given is not None and given is not False}
    is_wanted = is_known or names_edits or asked - {"device"}
    return Trial.of(policy, **options) if is_wanted else None


def _check_constant(each: Intervention) -> None:
    if not isinstance(each, Intervention):
        raise InputError(f"A {type(each).__name__} is not an Intervention.")
    refusal = f"A file holds only constant edits, and that of {each.site}"
    if each.when is not None:
        raise InputError(f"{refusal} acts only at some steps.")
    if type(each.edit) not in (Replace, ReplaceSubspace, Add, ReplaceValues):
        raise InputError(f"{refusal} has an edit other than Replace, ReplaceSubspace and Add.")
    if type(each.donor) is not Constant:
        raise InputError(f"{refusal} has a donor other than Constant.")


def _applied(
    edits: Sequence[tuple[Intervention, Tensor]], site: Site, value: Shaped[Tensor, "row ..."]
) -> Shaped[Tensor, "row ..."]:
    for each, donated in edits:
        value = each.apply(site, value, donated.to(value).expand_as(value))
    return value


def _taps(policy: HookedMesaPolicy, arm: Sequence[Intervention], stored: bool) -> dict[str, Tap]:
    """As a rollout applies them, or if `stored` in operations that every runtime has."""
    edits: dict[str, list[tuple[Intervention, Tensor]]] = {}
    for each in arm:
        assert isinstance(each.donor, Constant)
        site = policy.site(each.site)
        donated = as_site_rows(torch.as_tensor(each.donor.value).detach(), site, 1).contiguous()
        # Any misfit is refused here, in the edit's own words.
        zeros = torch.zeros(1, *site.shape, dtype=policy.dtype)
        if not _applied([(each, donated)], site, zeros).isfinite().all():
            raise InputError(f"The edit of {site.name} holds NaN or infinite values.")
        if stored and isinstance(each.edit, Replace):
            taken = each.edit(torch.zeros(site.units), torch.ones(site.units))
            each = replace(each, edit=ReplaceValues(taken.bool()))
        edits.setdefault(site.name, []).append((each, donated))
    return {name: partial(_applied, own, policy.site(name)) for name, own in edits.items()}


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
    path = Path(path)
    _check_target(path, overwrite)
    if as_onnx := path.suffix.lower() == ONNX:
        require_onnx()
    where = {"layer": layer, "units": units, "channels": channels or None, "direction": direction}
    _check_keywords(**where, method=method, strength=strength, against=against)
    if strength is not None:
        check_strengths([strength])
    driver, arm = unwrapped(policy)
    arm += interventions
    for each in arm:
        _check_constant(each)
    ready, fitted, finder = private_copy(driver, "cpu"), {}, None
    names_edits = units is not None or direction is not None
    if trial := _trial(ready, names_edits, options):
        ready = trial.fitted(ready)
    if trial and names_edits:
        trial, fitting = trial.held_out()
        targets = Targets(ready, layer, channels, method or "mean", fitting, against)
        fitted = _named_edits(targets, method or "mean", units, direction, strength)
        finder = targets.finder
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
    steps = invented(ready) if trial is None else visited(ready, trial, arm)
    edited = ready.variant(info=info)
    if arm:
        edited = with_taps_built_in(edited, _taps(ready, arm, stored=True))
    taps = _taps(ready, arm, stored=False)
    content, agreed = checked_content(edited, ready, taps, steps, trial, as_onnx)
    cells = _effects(ready, arm, trial) if trial and arm else pd.DataFrame(columns=COLUMNS)
    notes = _left_out(ready, bool(arm), as_onnx)
    if trial is None:
        notes.append(f"With {option('env', 'ID')}, the file is checked on that task's own states.")
        run = Run((describe_policy(ready),), {}, tuple(notes), ready.info.inputs)
    else:
        policies, files = (finder.policies, finder.files) if finder else ([ready], [])
        run = describe_run(policies, trial, notes, files)
    if path.resolve() in (Path(each).resolve() for each in run.inputs):
        raise InputError(f"{path} is an input of this export. Choose another name.")
    with whole_file(path, overwrite) as staging:
        staging.write_bytes(content)
    source = "random draws" if trial is None else trial.env.name
    return ExportResult(run, path, edits, source, agreed, cells)
