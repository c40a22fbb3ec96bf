"""Write docs/api.md from the docstrings: `python -m docs.make_api`."""

import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

import hookedmesa

PAGE = Path(__file__).with_name("api.md")
OPENING = """# API

<!-- Written by `make docs` from the docstrings. Edit those, not this page. -->

Import these names from `hookedmesa`, except for the options and results, which you pass as keywords
or get back. The examples take `torch` and `nn` as imported.
"""
# A public name goes under the first title that has a folder or module on its path.
SECTIONS = {
    "Analyses": ("analyses", "reports", "patching"),
    "Policies": ("policy", "formats", "matching"),
    "Episodes and environments": ("episodes", "envs"),
    "Interventions": ("interventions",),
    "Directions": ("directions",),
    "The Mesa study": ("mesa",),
    "Errors": ("errors",),
}
# Classes that users meet without importing them. Those that public functions return are added.
OPTIONS = (
    "episodes.trial.TrialOptions",
    "envs.resolve.GymOptions",
    "formats.options.LoadOptions",
)
RESULTS = (
    "reports.result.Result",
    "analyses.diff.result.Finding",
    "analyses.failures.result.FailureMode",
    "analyses.gate.checkup.CheckupResult",
    "stats.ratios.Estimate",
    "stats.audited.AuditedVerdict",
    "mesa.patching.registered.RegisteredVerdict",
    "policy.hooked_policy.StepOutput",
    "policy.step.Step",
)
# The methods and properties that are for users. The others serve the package itself.
MEMBERS = {
    "ActivationCache": "to remove_batch_dim",
    "Batch": "observe step keep readouts timed_out infos masks state close",
    "Environment": "start",
    "Episodes": "moment",
    "Basis": "spanning random encode decode",
    "Dictionary": "encode decode direction",
    "DiffResult": "hybrid",
    "TransferResult": "sentence recovered",
    "Evaluation": "means",
    "Evaluations": "differences",
    "FailuresResult": "rate monitor",
    "Monitor": "risk alarm step initial_state risk_at save",
    "RepairResult": "repaired policy edits before after gain ladder",
    "GateResult": "exit_code sentence markdown",
    "HookPoint": "step seeds rows layer",
    "HookedMesaPolicy": "from_pretrained run_with_cache run_with_hooks step initial_state hooks "
    "add_hook add_perma_hook reset_hooks hook_points sites site hidden_layers",
    "Pair": "of",
    "Result": "to_dict to_frame tables plot details watching save",
    "Step": "uniform",
    "TraceResult": "restored control attribution_agreement",
    "Trial": "of",
}
_KIND = griffe.ParameterKind
_STARS = {_KIND.var_positional: "*", _KIND.var_keyword: "**"}


def _default(parameter: griffe.Parameter) -> object:
    """A constant's value says more than its name, unless it is a path on this machine."""
    default = parameter.default
    if isinstance(default, griffe.ExprName) and default.name.isupper():
        value = pkgutil.resolve_name(default.canonical_path)
        return default if isinstance(value, Path) else repr(value)
    return default


def _signature(entry: griffe.Class | griffe.Function) -> str:
    parts: list[str] = []
    for parameter in entry.parameters:
        stars = _STARS.get(parameter.kind, "")
        if parameter.kind is _KIND.keyword_only and not any(p.startswith("*") for p in parts):
            parts.append("*")
        if parameter.name not in ("self", "cls"):
            default = "" if stars or parameter.default is None else f"={_default(parameter)}"
            parts.append(f"{stars}{parameter.name}{default}")
    returns = getattr(entry, "returns", None)
    return f"`{entry.name}({', '.join(parts)})" + (f" -> {returns}`" if returns else "`")


def _paragraphs(entry: griffe.Object) -> Iterator[str]:
    if entry.docstring is None:
        raise SystemExit(f"{entry.path} is in the reference, and needs a docstring.")
    sections = entry.docstring.parse("google")
    if entry.is_function or any(section.kind == "parameters" for section in sections):
        yield _signature(entry)
    for section in sections:
        if section.kind == "text":
            yield section.value
        elif section.kind == "admonition":
            yield f"```pycon\n{section.value.contents}\n```"
        else:
            yield "\n".join(
                f"- `{item.name}{f': {item.annotation}' if item.annotation else ''}`. "
                + " ".join(item.description.split())
                for item in section.value
            )


def _entry(entry: griffe.Object) -> Iterator[str]:
    yield f"### {entry.name}"
    yield from _paragraphs(entry)
    for name in MEMBERS.get(entry.name, "").split():
        member = entry.all_members[name]
        first, *rest = _paragraphs(member)
        if member.is_function:
            yield f"**`{entry.name}.{first[1:]}**: {rest.pop(0)}"
        else:
            yield f"**`{entry.name}.{name}`**: {first}"
        yield from rest


def _returned(package: griffe.Module, public: list[griffe.Object]) -> Iterator[griffe.Object]:
    for function in (entry for entry in public if entry.is_function):
        for name in re.findall(r"\w+", str(function.returns)):
            found = function.parent.members.get(name)
            path = getattr(found, "target_path", None) or f"{function.parent.path}.{name}"
            if found is not None and path.startswith("hookedmesa."):
                returned = package[path.removeprefix("hookedmesa.")]
                if returned.is_class and any(base.name == "Result" for base in returned.mro()):
                    yield returned


def entries() -> dict[str, list[griffe.Object]]:
    """What the reference describes, by the title of its section."""
    package = griffe.load("hookedmesa", search_paths=[PAGE.parent.parent])
    public = [package[name].final_target for name in sorted(hookedmesa.__all__, key=str.lower)]
    found: dict[str, list[griffe.Object]] = {title: [] for title in SECTIONS}
    titles = {folder: title for title, folders in SECTIONS.items() for folder in folders}
    for entry in public:
        path = entry.path.split(".")
        found[next(title for folder, title in titles.items() if folder in path[1:-1])].append(entry)
    results = {entry.name: entry for entry in _returned(package, public)}
    found["Options"] = [package[path] for path in OPTIONS]
    base, *parts = (package[path] for path in RESULTS)
    found["Results"] = [base, *results.values(), *parts]
    return found


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(' ', '-')})"


def page() -> str:
    sections = entries()
    rows = (
        f"| {_link(title)} | {', '.join(_link(entry.name) for entry in listed)} |"
        for title, listed in sections.items()
    )
    parts = [OPENING.rstrip(), "\n".join(["| | |", "|---|---|", *rows])]
    for title, listed in sections.items():
        parts += [f"## {title}", *(part for entry in listed for part in _entry(entry))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
