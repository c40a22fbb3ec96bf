"""The viewer's HTML, and the closed document that holds it."""

import base64
import gzip
import hashlib
from collections.abc import Sequence
from functools import cache
from html import escape
from importlib.resources import files

from hookedmesa.reports.viewer.scenes import Scene, scenes_text

_SCRIPTS = ("text.js", "stages.js", "traces.js", "player.js")


def _source(name: str) -> str:
    return files("hookedmesa.reports").joinpath(name).read_text(encoding="utf-8")


def _digest(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


@cache
def _scripts() -> tuple[str, str]:
    """Their HTML, and the hashes that let them run. Packed, plotly.js has 40% of its size."""
    from plotly.offline import get_plotlyjs

    library, own = get_plotlyjs(), "\n".join(_source(f"viewer/{name}") for name in _SCRIPTS)
    packed = base64.b64encode(gzip.compress(library.encode(), 6, mtime=0)).decode()
    html = (
        f"<!-- {escape(library.partition('*/')[0].strip('/*'))} -->\n"
        f'<script type="text/plain" id="plotly">{packed}</script>\n'
        f'<script type="module">{own}</script>'
    )
    return html, f"{_digest(library)} {_digest(own)}"


def viewer_html(scenes: Sequence[Scene]) -> str:
    """It goes into `document`, with `scripted`."""
    # Without a <, no text can end the element.
    data = scenes_text(scenes).replace("<", "\\u003c")
    return (
        f"{_source('viewer/viewer.html')}"
        f'<script type="application/json" id="scenes">{data}</script>\n{_scripts()[0]}'
    )


def document(title: str, body: str, scripted: bool) -> str:
    """Whatever `body` holds, the browser may load nothing, and run only the viewer."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'"
    style = _source("page.css")
    if scripted:
        policy, style = (
            f"{policy}; script-src {_scripts()[1]}",
            style + _source("viewer/viewer.css"),
        )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(title)}</title><style>{style}</style></head>
<body>
{body}
</body></html>
"""


def in_notebook(scenes: Sequence[Scene]) -> str:
    """In a frame of its own, which cannot reach the notebook."""
    page = document("Episodes", f'<div class="framed">{viewer_html(scenes)}</div>', True)
    style = "width: 100%; height: 860px; border: 0; resize: vertical"
    return (
        f'<iframe title="Episodes" sandbox="allow-scripts" style="{style}" '
        f'srcdoc="{escape(page)}"></iframe>'
    )
