"""Reads logs that may be half written or damaged, and makes their values safe to put in a page."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_launch.safe_text import escape_controls

_LARGEST = 1e300  # so that sums and differences stay finite


def read_jsonl(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's JSON object, or None for a damaged line. A half-written last line is skipped."""
    try:
        with path.open("rb") as file:
            for line in file:
                try:
                    found = json.loads(line.decode(errors="replace"))
                except (ValueError, RecursionError):
                    found = None
                if isinstance(found, dict):
                    yield found
                elif line.endswith(b"\n") and line.strip():
                    yield None
    except FileNotFoundError:  # not yet written, or just deleted by a resume
        return


def as_number(value: object) -> float:
    """The value as a float, or NaN if it cannot be drawn."""
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 2**53 else float(f"{value:.5g}")


def as_text(value: object, limit: int = 200) -> str:
    """The value as safe text. Long text keeps its start and its end, where an answer usually is."""
    whole = str(value).replace("\r\n", "\n")
    if len(whole) > limit:
        whole = (
            f"{whole[: limit // 2]} [… {len(whole) - limit:,} characters left out …] {whole[-limit // 2 :]}"
        )
    return escape_controls(whole)


def script_json(value: object) -> bytes:
    """JSON that cannot end the script element that holds it."""
    written = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return written.replace("<", "\\u003c").encode(errors="backslashreplace")


def json_size(value: object) -> int:
    """The bytes that the value takes in the page."""
    return len(script_json(value))
