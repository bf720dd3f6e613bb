"""Where DockRL keeps the files that it can fetch or compute again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """`~/.cache/dockrl/NAME`, or `dockrl/NAME` under `XDG_CACHE_HOME`. It may not exist yet."""
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 - pathlib raises without a home
    return Path(root, "dockrl", name)
