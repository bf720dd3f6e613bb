"""Values from files that may be half written, and their form in the page."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_launch.terminal import inert

_LARGEST = 1e300  # so that sums and differences stay finite


def objects(path: Path) -> Iterator[dict[str, Any] | None]:
    """Each line's object, or None if it holds none. A half-written last line is passed over."""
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
    except FileNotFoundError:  # not yet written, or a resume has just taken it back
        return


def number(value: object) -> float:
    """NaN for whatever cannot be drawn."""
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def rounded(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) and abs(value) < 2**53 else float(f"{value:.5g}")


def text(value: object, most: int = 200) -> str:
    """Of a long one, the start and the end, where an answer usually is."""
    whole = str(value).replace("\r\n", "\n")
    if len(whole) > most:
        whole = f"{whole[: most // 2]} [… {len(whole) - most:,} characters left out …] {whole[-most // 2 :]}"
    return inert(whole)


def encoded(value: object) -> bytes:
    """JSON that cannot end the script element that holds it."""
    written = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return written.replace("<", "\\u003c").encode(errors="backslashreplace")
