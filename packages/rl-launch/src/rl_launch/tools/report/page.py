"""Puts the page together. Its data is JSON, which the scripts insert only as text, never as markup."""

import base64
import hashlib
from importlib import resources
from string import Template
from typing import Any

from rl_launch.tools.report.logs import script_json

TITLE = b"<title>DockRL report</title>"

# They are joined into one script, in this order, so that the page can be a single file.
_SCRIPTS = (
    "elements",
    "data",
    "store",
    "plot",
    "curves",
    "summary",
    "comparison",
    "responses",
    "groups",
    "live",
    "main",
)


def render_page(data: dict[str, Any], *, live: bool = False) -> str:
    assets = resources.files(__package__) / "assets"
    html, style = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css"))
    script = "\n".join((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    # The content security policy keeps injected markup from running or fetching anything.
    sources = "img-src data: 'self'; connect-src 'self'" if live else "img-src data:"
    policy = f"default-src 'none'; {sources}; style-src {_hash(style)}; script-src {_hash(script)}"
    written = script_json({**data, "live": live}).decode()
    return Template(html).substitute(policy=policy, style=style, script=script, data=written)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
