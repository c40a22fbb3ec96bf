"""`report`: one self-contained HTML page for a saved run."""

import base64
import json
from html import escape
from pathlib import Path

from hookedmesa.errors import InputError, reading
from hookedmesa.files import MANIFEST, require_new_file, whole_file
from hookedmesa.reports.document import Block, table
from hookedmesa.reports.manifest import PAGE_FILE, SUMMARY_FILE, Manifest, read_manifest
from hookedmesa.reports.markup import to_html

PNG_MAGIC = b"\x89PNG"
# Whatever a run's text holds, the browser may load nothing and run nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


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
    title, data = escape(path.stem.replace("-", " ")), base64.b64encode(content).decode()
    image = f'<img alt="{title}" src="data:image/png;base64,{data}">'
    return f"<figure><figcaption>{title}</figcaption>{image}</figure>"


def _provenance(manifest: Manifest) -> list[Block]:
    run = manifest.run
    policies = [[p.name, p.format or "-", p.source or "-", p.sha256 or "-"] for p in run.policies]
    settings = [(key, json.dumps(v, ensure_ascii=False)) for key, v in run.settings.items()]
    versions = ", ".join(f"{name} {number}" for name, number in manifest.versions.items())
    read = [Block("note", f"{p.name}: {note}") for p in run.policies for note in p.notes]
    return [
        Block("heading", "Provenance"),
        table("", ("policy", "format", "source", "SHA-256"), policies),
        *read,
        table("", ("setting", "value"), settings),
        Block("note", versions),
    ]


def report(folder: str | Path, out: str | Path | None = None, overwrite: bool = False) -> Path:
    """Write a run's page, and return its path.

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
    with reading(_inside(folder, SUMMARY_FILE), "a run's summary"):
        summary = to_html(
            [Block(**block) for block in json.loads((folder / SUMMARY_FILE).read_bytes())]
        )
    with reading(folder / MANIFEST, "a run's manifest"):
        provenance = to_html(_provenance(manifest))
        pictures = [_inside(folder, name) for name in manifest.files if name.endswith(".png")]
        title = escape(f"hookedmesa {manifest.command.replace('_', ' ')}")
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1>
{summary}
{"<h2>Figures</h2>" * bool(pictures)}{"".join(map(_picture, pictures))}
{provenance}
</body></html>
""".encode()
    target = folder / PAGE_FILE if out is None else Path(out)
    if target.resolve() in [(folder / name).resolve() for name in (MANIFEST, *manifest.files)]:
        raise InputError(f"{target} is part of the run. Write the page somewhere else.")
    if not overwrite and not (target.is_file() and target.read_bytes() == page):
        require_new_file(target)
    with whole_file(target) as staging:
        staging.write_bytes(page)
    return target
