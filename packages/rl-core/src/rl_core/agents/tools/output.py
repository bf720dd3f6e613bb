"""Passing on what tools print, so that a flood fills neither the terminal nor the disk."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

_BURST_BYTES, _BYTES_PER_SECOND = 2**16, 2**11
_PAUSE_SECONDS = 0.002  # between reads of a flood, so that it takes little of this process's time
_STDERR = 2


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]")
    return text


def open_relay(secrets: Iterable[str] = ()) -> int:
    """A descriptor for a subprocess's output, which goes to standard error. The caller closes it."""
    source, sink = os.pipe()
    threading.Thread(target=_relay, args=[source, list(secrets)], name="tool output", daemon=True).start()
    return sink


def _relay(source: int, secrets: list[str]) -> None:
    allowance, then, partial_line, dropping = float(_BURST_BYTES), time.monotonic(), b"", False
    while chunk := os.read(source, _BURST_BYTES):
        now = time.monotonic()
        allowance, then = min(_BURST_BYTES, allowance + (now - then) * _BYTES_PER_SECOND), now
        if len(chunk) > allowance or (dropping and allowance < _BURST_BYTES / 4):
            if not dropping:
                _write(b"\n[tools print too much, so some of it is left out]\n", [])
            partial_line, dropping = b"", True
            time.sleep(_PAUSE_SECONDS)
            continue
        allowance, dropping = allowance - len(chunk), False
        # Only whole lines are written, so that no secret is split in two.
        lines, newline, partial_line = (partial_line + chunk).rpartition(b"\n")
        _write(lines + newline, secrets)
        partial_line = partial_line[-_BURST_BYTES:]
    _write(partial_line, secrets)
    os.close(source)


def _write(data: bytes, secrets: list[str]) -> None:
    with suppress(OSError):  # standard error may be closed
        os.write(_STDERR, without_secrets(data.decode(errors="replace"), secrets).encode())
