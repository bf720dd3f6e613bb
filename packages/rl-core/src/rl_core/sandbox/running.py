"""Running Python code in a sandbox, and reading how it ended."""

import marshal
import os
import selectors
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from rl_core.errors import InputError
from rl_core.sandbox import bubblewrap
from rl_core.sandbox.bubblewrap import SandboxError as SandboxError
from rl_core.sandbox.config import SandboxLimits

OVERHEAD_SECONDS = 30.0
"""How long a sandbox may take to start, or to stop, before it counts as broken."""

_NAMESPACES_ADVICE = (
    "Bubblewrap needs user namespaces. In Docker, add `--security-opt seccomp=unconfined --security-opt"
    " apparmor=unconfined --security-opt systempaths=unconfined`. On Ubuntu 24.04 or later, give bwrap an"
    " AppArmor profile that allows `userns`. Elsewhere, see that the sysctl user.max_user_namespaces is not 0"
)


@dataclass(frozen=True)
class SandboxResult:
    stdout: str
    stderr: str
    status: int
    """The exit status, or the negated number of the signal that ended it."""
    limit: str | None
    """The limit at which it was stopped: `time`, `memory`, `processes` or `output`."""
    limits: SandboxLimits

    @property
    def timed_out(self) -> bool:
        return self.limit == "time"

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and self.limit is None

    def as_text(self) -> str:
        """What the model is shown: the output, any errors, and why the code was stopped."""
        parts = [part.rstrip("\n") for part in (self.stdout, self.stderr, self._ending()) if part.strip()]
        return "\n".join(parts) or "The code printed nothing."

    def _ending(self) -> str:
        if self.limit:
            passed = {
                "time": f"timed out after {self.limits.timeout_seconds:g} seconds",
                "memory": f"used more than {self.limits.memory_mib} MiB of memory",
                "processes": f"had more than {self.limits.processes} processes and threads",
                "output": f"printed more than {self.limits.output_bytes} bytes",
            }
            return f"The code {passed[self.limit]}, and was stopped."
        if self.status < 0:
            return f"The code was ended by signal {-self.status} ({signal.strsignal(-self.status)})."
        return f"The code exited with status {self.status}." if self.status and not self.stderr else ""


class Sandbox:
    """Code that runs in a sandbox of its own. Use it in a `with` block, on one thread.

    `stdin` is text, or a socket that becomes its standard input. `files` are written to its working folder.
    `line_buffered` keeps all that it printed before it was stopped, but makes printing slower.
    """

    def __init__(
        self,
        code: str,
        limits: SandboxLimits,
        *,
        stdin: str | socket.socket = "",
        files: Mapping[str, str] | None = None,
        line_buffered: bool = False,
    ) -> None:
        self._limits = limits
        self._control, inner = socket.socketpair()
        try:
            with inner:
                channel = subprocess.DEVNULL if isinstance(stdin, str) else stdin.fileno()
                self._process = bubblewrap.start(inner.fileno(), channel)
        except (OSError, SandboxError) as error:
            self._control.close()
            raise SandboxError(f"the sandbox cannot start: {error}") from None
        sources = {**(files or {}), "main.py": code}
        request = marshal.dumps(
            {
                "files": {f"/tmp/{name}": text.encode(errors="replace") for name, text in sources.items()},
                "stdin": stdin.encode(errors="replace") if isinstance(stdin, str) else None,
                "line_buffered": line_buffered,
                "seconds": limits.timeout_seconds,
                "memory": limits.memory_mib << 20,
                "processes": limits.processes,
                "packages": bubblewrap.setup().packages,
                "user": bubblewrap.setup().user,
            }
        )
        self._control.settimeout(OVERHEAD_SECONDS)
        self._send(b"%d\n%b" % (len(request), request))
        self._restarted = time.monotonic()

    def restart_clock(self) -> None:
        """Give the code its whole time limit again. Call it only once the code has begun."""
        self._send(b"+")
        self._restarted = time.monotonic()

    def stop(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def wait(self, on_output: Callable[[bytes], None] | None = None) -> SandboxResult:
        """Wait until all its processes have ended. `on_output` gets each piece of its standard output."""
        stdout, stderr, report = bytearray(), bytearray(), bytearray()
        room = self._limits.output_bytes
        streams: list[tuple[Any, bytearray]] = [
            (self._process.stdout, stdout),
            (self._process.stderr, stderr),
        ]
        with selectors.DefaultSelector() as selector:
            for stream, kept in [*streams, (self._control, report)]:
                selector.register(stream, selectors.EVENT_READ, kept)
            while selector.get_map():
                deadline = self._restarted + self._limits.timeout_seconds + OVERHEAD_SECONDS
                if not (ready := selector.select(deadline - time.monotonic())):
                    raise SandboxError("the sandbox did not end at its time limit")
                for key, _ in ready:
                    if not (piece := _read(key.fd)):
                        selector.unregister(key.fileobj)
                    elif key.data is report:
                        report += piece
                    else:
                        key.data.extend(piece[: max(room, 0)])
                        room -= len(piece)
                        if room < 0:
                            self.stop()
                        elif on_output and key.data is stdout:
                            on_output(piece)
        self._process.wait()
        output, errors = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        match report.decode().split():
            case ["started", status, *limit]:
                passed = "output" if room < 0 else limit[0] if limit else None
                return SandboxResult(output, errors, int(status), passed, self._limits)
            case ["started"]:
                raise SandboxError("the sandbox was killed from outside")
            case [status, "time" | "memory" as limit, *_]:  # too small a limit for the code to begin
                return SandboxResult(output, errors, int(status), limit, self._limits)
        cause = errors.strip().rpartition("\n")[2] or f"bwrap ended with status {self._process.returncode}"
        advice = f". {_NAMESPACES_ADVICE}" if cause.startswith("bwrap:") else ""
        raise SandboxError(f"the sandbox cannot start: {cause.rstrip('.')}{advice}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        with self._control, self._process:
            try:
                self._process.wait(OVERHEAD_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # it has ended, and `wait` says why
            self._control.sendall(message)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 16)
    except ConnectionResetError:  # it ended without reading all that it was sent
        return b""


def run_python(code: str, *, stdin: str = "", limits: SandboxLimits) -> SandboxResult:
    """Run `code` as a script in a new sandbox. This blocks, is thread-safe, and may raise `SandboxError`."""
    with Sandbox(code, limits, stdin=stdin, line_buffered=True) as sandbox:
        return sandbox.wait()


def check_sandbox() -> None:
    """Raises `InputError`, which says what to install or enable, unless code runs in a sandbox here."""
    try:
        result = run_python("import json; print(json.dumps(6 * 7))", limits=SandboxLimits(timeout_seconds=60))
    except SandboxError as error:
        raise InputError(str(error)) from None
    if result.stdout != "42\n":
        raise InputError(f"Python does not work in the sandbox: {result.as_text()}")
