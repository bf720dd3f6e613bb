"""The file that makes a folder a run's, and says which run's."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_core import InputError
from rl_launch.run import durable
from rl_launch.run.checkpoints import FORMAT

MARKER = "run.json"


def write_identity(run: Path, identity: Mapping[str, Any]) -> None:
    durable.write_text(run / MARKER, json.dumps({"format": FORMAT, "identity": identity}, indent=1))


def read_identity(run: Path) -> dict[str, Any]:
    if not (marker := run / MARKER).is_file():
        raise InputError(f"{run} is not a run folder: it has no {MARKER}")
    try:
        stored = json.loads(marker.read_text())
        if int(stored["format"]) <= FORMAT:  # first, since a later format may have other keys
            return dict(stored["identity"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{marker} is damaged, or is not DockRL's") from None
    raise InputError(f"{run} was written by a later version of DockRL: upgrade it")
