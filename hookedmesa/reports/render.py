"""Showing and saving any result, through the view that its `kind` names."""

import io
from collections.abc import Callable
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType

from hookedmesa.csv_files import csv_text
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.files import whole_folder
from hookedmesa.reports import markup, terminal
from hookedmesa.reports.manifest import MANIFEST, build_manifest, check_output_folder
from hookedmesa.reports.result import Result, json_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUMMARY_FILE = "reports/summary.json"
Figures = dict[str, Callable[[], "Figure"]]


def _view(result: Result) -> Any:
    views = {"eval": "analyses.evaluate.view", "pooled_patch": "analyses.patch.pooled_view"}
    views |= {kind: f"mesa.{kind}.view" for kind in ("changes", "study", "zoo")}
    return import_module(f"hookedmesa.{views.get(result.kind, f'analyses.{result.kind}.view')}")


def to_rich(result: Result) -> RenderableType:
    return terminal.to_rich(_view(result).describe(result))


def to_text(result: Result) -> str:
    stream = io.StringIO()
    Console(file=stream, width=80, color_system=None, force_jupyter=False).print(to_rich(result))
    return stream.getvalue()


def to_html(result: Result) -> str:
    return markup.to_html(_view(result).describe(result))


def plot(result: Result, name: str | None) -> "Figure":
    from hookedmesa.reports.canvas import styled

    figures: Figures = _view(result).figures(result)
    if not figures:
        raise InputError("This result has nothing to plot.")
    if name is not None and name not in figures:
        raise unknown_name("figure", name, figures)
    with styled():
        return figures[name or next(iter(figures))]()


def _files(result: Result) -> dict[str, bytes]:
    view = _view(result)
    blocks = view.describe(result)
    files = {n: csv_text(t, result.float_format).encode() for n, t in result.tables().items()}
    files |= result.other_files()
    pictures = {f"reports/{name}.png": name for name in view.figures(result)}
    for file, name in pictures.items():
        stream = io.BytesIO()
        plot(result, name).savefig(stream, format="png", metadata={"Software": None})
        files[file] = stream.getvalue()
    files[SUMMARY_FILE] = json_text([asdict(block) for block in blocks]).encode()
    if result.kind == "study":
        links = "".join(f"\n![{name}]({file})\n" for file, name in pictures.items())
        page = f"# The Mesa study, run again\n\n{markup.to_markdown(blocks)}\n## Figures\n{links}"
        files["README.md"] = page.encode()
    return files | {
        MANIFEST: json_text(build_manifest(result.kind, result.run, list(files))).encode()
    }


def save(result: Result, folder: Path, overwrite: bool) -> Path:
    replaceable = check_output_folder(folder, overwrite)
    files = _files(result)
    with whole_folder(folder, replaceable) as staging:
        for name, content in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(content)
    return folder
