"""`report`: one self-contained HTML page for a saved run."""

import base64
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path

from hookedmesa.errors import InputError, printable, reading
from hookedmesa.files import MANIFEST, require_new_file, whole_file
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.manifest import PAGE_FILE, SUMMARY_FILE, Manifest, read_manifest
from hookedmesa.reports.markup import folded, to_html, with_viewer
from hookedmesa.reports.viewer.embedding import document, viewer_html
from hookedmesa.reports.viewer.scenes import SCENES_FILE, Scene

PNG_MAGIC = b"\x89PNG"
# The limit is 15 MB. The rest is for the page's style and for notes on what was left out.
MOST_BYTES = 14_500_000
_AS_TYPED = {"changes": "ablate --changes", "pooled_patch": "patch", "zoo": "zoo list"}


def _inside(folder: Path, name: str) -> Path:
    """A run may come from someone else, and its page may be passed on."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name} leads outside the run's folder.")
    return folder / name


def _picture(path: Path) -> str:
    with reading(path, "a picture"):
        content = path.read_bytes()
        if not content.startswith(PNG_MAGIC):
            raise InputError("it is not a PNG.")
    title, data = escape(printable(path.stem.replace("-", " "))), base64.b64encode(content).decode()
    image = f'<img alt="{title}" src="data:image/png;base64,{data}">'
    return f"<figure>{image}</figure>"


def _viewer(path: Path) -> str:
    with reading(path, "a run's episodes"):
        scenes = list(map(Scene.from_json, json.loads(path.read_bytes())))
        return viewer_html(scenes) if scenes else ""


def _within(room: int, parts: Mapping[str, str]) -> dict[str, str]:
    """The HTML of each file in turn while it fits, and otherwise a note."""
    fitted = {}
    for name, html in parts.items():
        if len(html.encode()) > room:
            html = to_html([Block("note", f"{name} is left out, to keep this page under 15 MB.")])
        fitted[name], room = html, room - len(html.encode())
    return fitted


def _page(folder: Path, manifest: Manifest) -> str:
    with reading(_inside(folder, SUMMARY_FILE), "a run's summary"):
        blocks = [Block(**block) for block in json.loads((folder / SUMMARY_FILE).read_bytes())]
        answer, room = to_html(blocks[:1]), MOST_BYTES - len(to_html(blocks).encode())
    with reading(folder / MANIFEST, "a run's manifest"):
        provenance = folded("How this run was made", _provenance(manifest))
        paths = {n: _inside(folder, n) for n in manifest.files if n.endswith((".png", SCENES_FILE))}
    pictures = [name for name in paths if name.endswith(".png")]
    first, others = pictures[:1], pictures[1:]
    parts = {name: _picture(paths[name]) for name in first}
    parts[SCENES_FILE] = _viewer(paths[SCENES_FILE]) if SCENES_FILE in paths else ""
    parts |= {name: _picture(paths[name]) for name in others}
    parts = _within(room - len(provenance.encode()), parts)
    more = "<h2>More figures</h2>" * bool(others) + "".join(parts[name] for name in others)
    title = printable(f"hookedmesa {_AS_TYPED.get(manifest.command, manifest.command)}")
    link = '<nav><a href="#viewer">Watch the episodes</a></nav>' * (SCENES_FILE in paths)
    body = [f"{link}<h1>{escape(title)}</h1>", answer, *(parts[name] for name in first)]
    body += [with_viewer(blocks[1:], parts[SCENES_FILE] + more), provenance]
    return document(title, "\n".join(body), scripted=SCENES_FILE in paths)


def _provenance(manifest: Manifest) -> list[Block]:
    run = manifest.run
    policies = [
        [name, p.format or "-", p.source or "-", p.sha256 or "-"]
        for name, p in zip(run.names, run.policies, strict=True)
    ]
    settings = [(key, json.dumps(v, ensure_ascii=False)) for key, v in run.settings.items()]
    versions = ", ".join(f"{name} {number}" for name, number in manifest.versions.items())
    read = [Block("note", f"{p.name}: {note}") for p in run.policies for note in p.notes]
    return [
        table("", ("policy", "format", "source", "SHA-256"), policies),
        *read,
        table("", ("setting", "value"), settings),
        Block("note", versions),
    ]


def report(folder: str | Path, out: str | Path | None = None, overwrite: bool = False) -> Path:
    """Write a run's page, which works offline, and return its path.

    It is made from the folder's files alone, and runs nothing that they hold.

    Args:
        folder: The run's.
        out: By default, report.html in that folder.
        overwrite: Whether it may replace another file, unless that is part of the run.
    """
    folder = Path(folder)
    manifest = read_manifest(folder)
    if manifest is None:
        raise InputError(
            f"{folder} is not the folder of a hookedmesa run: it has no {MANIFEST} of one."
        )
    page = _page(folder, manifest).encode()
    target = folder / PAGE_FILE if out is None else Path(out)
    if target.resolve() in [(folder / name).resolve() for name in (MANIFEST, *manifest.files)]:
        raise InputError(f"{target} is part of the run. Write the page somewhere else.")
    if not overwrite and not (target.is_file() and target.read_bytes() == page):
        require_new_file(target)
    with whole_file(target) as staging:
        staging.write_bytes(page)
    return target
