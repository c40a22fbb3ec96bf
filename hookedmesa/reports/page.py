"""`report`: one self-contained HTML page for a saved run. A notebook shows the same viewer."""

import base64
import hashlib
import json
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from pathlib import Path

from hookedmesa.errors import InputError, printable, reading
from hookedmesa.files import MANIFEST, locked, require_new_file, whole_file
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.manifest import PAGE_FILE, SUMMARY_FILE, Manifest, read_manifest
from hookedmesa.reports.markup import folded, to_html, with_viewer
from hookedmesa.reports.viewer.scenes import SCENES_FILE, scenes_text

PNG_MAGIC = b"\x89PNG"
# The limit is 15 MB. The rest is for the page's style and for notes on what was left out.
MOST_BYTES = 14_500_000
_AS_TYPED = {"changes": "ablate --changes", "pooled_patch": "patch", "zoo": "zoo list"}


def _source(name: str) -> str:
    return files("hookedmesa.reports").joinpath(name).read_text(encoding="utf-8")


def _viewer(scenes: str) -> str:
    # Without a <, no text can end the element.
    data = scenes.replace("<", "\\u003c")
    return (
        f"<style>{_source('viewer/viewer.css')}</style>{_source('viewer/viewer.html')}"
        f'<script type="application/json" id="scenes">{data}</script>\n'
        f'<script type="module">{_source("viewer/viewer.js")}</script>'
    )


def _document(title: str, body: str) -> str:
    """Whatever `body` holds, the browser may load nothing, and run only the viewer."""
    digest = base64.b64encode(hashlib.sha256(_source("viewer/viewer.js").encode()).digest())
    policy = (
        "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; "
        f"script-src 'sha256-{digest.decode()}'"
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(title)}</title><style>{_source("page.css")}</style></head>
<body>
{body}
</body></html>
"""


def in_notebook(scenes: str) -> str:
    """The viewer in a frame of its own, which cannot reach the notebook."""
    page = escape(_document("Episodes", f'<div class="framed">{_viewer(scenes)}</div>'))
    style = 'style="width: 100%; height: 1000px; border: 0; resize: vertical"'
    return f'<iframe title="Episodes" sandbox="allow-scripts" {style} srcdoc="{page}"></iframe>'


def _inside(folder: Path, name: str) -> Path:
    """A run may come from someone else, and its page may be passed on."""
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{name} leads outside the run's folder.")
    return folder / name


def _shown(path: Path) -> str:
    if path.suffix != ".png":
        with reading(path, "a run's episodes"):
            scenes = scenes_text(path.read_bytes())
        return "" if scenes == "[]" else _viewer(scenes)
    with reading(path, "a picture"):
        content = path.read_bytes()
        if not content.startswith(PNG_MAGIC):
            raise InputError("it is not a PNG.")
    title, data = escape(printable(path.stem.replace("-", " "))), base64.b64encode(content).decode()
    return f'<figure><img alt="{title}" src="data:image/png;base64,{data}"></figure>'


def _page(folder: Path, manifest: Manifest) -> str:
    with reading(_inside(folder, SUMMARY_FILE), "a run's summary"):
        blocks = [Block(**block) for block in json.loads((folder / SUMMARY_FILE).read_bytes())]
        room = MOST_BYTES - len(to_html(blocks).encode())
    with reading(folder / MANIFEST, "a run's manifest"):
        provenance = folded("How this run was made", _provenance(manifest))
    room -= len(provenance.encode())
    pictures = [name for name in manifest.files if name.endswith(".png")]
    episodes = [name for name in manifest.files if name == SCENES_FILE]
    parts = []
    for name in [*pictures[:1], *episodes, *pictures[1:]]:
        html = _shown(_inside(folder, name))
        if len(html.encode()) > room:
            html = to_html([Block("note", f"{name} is left out, to keep this page under 15 MB.")])
        room -= len(html.encode())
        parts.append(f"<h2>More figures</h2>{html}" if name in pictures[1:2] else html)
    first = parts.pop(0) if pictures else ""
    title = printable(f"hookedmesa {_AS_TYPED.get(manifest.command, manifest.command)}")
    if places := _environments(manifest.run.settings):
        title += f" on {places}"
    link = '<nav><a href="#viewer">Watch the episodes</a></nav>' if episodes else ""
    top = f"{link}<h1>{escape(title)}</h1>\n{to_html(blocks[:1])}\n{first}"
    return _document(title, f"{top}\n{with_viewer(blocks[1:], ''.join(parts))}\n{provenance}")


def _environments(settings: Mapping[str, object]) -> str:
    stored = (settings.get(key) for key in ("env", "other_env"))
    names = (str(each.get("name", "")) for each in stored if isinstance(each, dict))
    return printable(" and ".join(dict.fromkeys(names)))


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


def _manifest_of(folder: Path) -> Manifest:
    if manifest := read_manifest(folder):
        return manifest
    raise InputError(f"{folder} is not the folder of a hookedmesa run: it has no run's {MANIFEST}.")


def report(folder: str | Path, out: str | Path | None = None, overwrite: bool = False) -> Path:
    """Write a run's page, which works offline, and return its path.

    It is made from the folder's files alone, and runs nothing that they hold.

    Args:
        folder: The run's.
        out: By default, report.html in that folder.
        overwrite: Whether it may replace another file, unless that is part of the run.
    """
    folder = Path(folder)
    target = folder / PAGE_FILE if out is None else Path(out)
    own = (MANIFEST, *_manifest_of(folder).files)
    if target.resolve() in [(folder / name).resolve() for name in own]:
        raise InputError(f"{target} is part of the run. Write the page somewhere else.")
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file, such as {target / PAGE_FILE}.")
    with locked(target.parent):
        # The manifest is read again: another run may have taken the folder while this waited.
        page = _page(folder, _manifest_of(folder)).encode()
        if not overwrite and not (target.is_file() and target.read_bytes() == page):
            require_new_file(target)
        with whole_file(target) as staging:
            staging.write_bytes(page)
    return target
