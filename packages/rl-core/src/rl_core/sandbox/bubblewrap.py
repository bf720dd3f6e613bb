"""Starting bubblewrap: the namespaces, the files that a sandbox sees, and the user that it runs as."""

import json
import os
import platform
import shutil
import site
import stat
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO

from rl_core.errors import RunError
from rl_core.sandbox.syscalls import MACHINES, seccomp_filter

_NOBODY = 65534
_SUPERVISOR = "/sandbox/supervisor.py"
# Not all of /usr, since containers keep projects in /usr/src.
_SYSTEM = (
    *(f"{root}/{name}" for root in ("/usr", "") for name in ("bin", "lib", "lib64")),
    "/usr/local/lib",
    "/usr/local/lib64",
    "/usr/share/zoneinfo",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "fd/0",
    "stdout": "fd/1",
    "stderr": "fd/2",
    "zero": "full",  # it reads the same, and cannot be mapped as shared memory that nothing counts
}
_VARIABLES = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


class SandboxError(RunError):
    """The sandbox itself failed. This says nothing about the code."""


@dataclass(frozen=True)
class Setup:
    """What is the same for every sandbox of this process."""

    options: tuple[str, ...]
    python: str
    variables: dict[str, str]
    packages: list[str]
    """The folders of installed packages."""
    user: int | None
    """The user that the code runs as in place of root, whom the kernel's limit on processes does not bind."""


def find_bubblewrap() -> str:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise SandboxError(f"it needs Linux on {' or '.join(MACHINES)}, and this is {platform.platform()}")
    # A conda environment that was not activated is not on PATH.
    if found := shutil.which("bwrap") or shutil.which("bwrap", path=Path(sys.prefix, "bin")):
        return found
    raise SandboxError(
        "bubblewrap's program bwrap is not on PATH. Install it on every node, with `apt install bubblewrap`,"
        " `dnf install bubblewrap` or `conda install -c conda-forge bubblewrap`"
    )


@cache
def setup() -> Setup:
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    packages = [folder for folder in sys.path if folder in sites and Path(folder).is_dir()]
    # Only these parts of the installation, since a virtual environment may be the project's own folder.
    prefixes = {Path(sys.base_prefix), Path(sys.base_prefix).resolve(), Path(sys.base_exec_prefix)}
    libraries = [prefix / name for prefix in prefixes for name in ("lib", "lib64")]
    shown: list[Path] = []
    for path in sorted({*map(Path, [*_SYSTEM, *packages]), *libraries, python}):
        if path.exists() and not any(path.is_relative_to(folder) for folder in shown):
            shown.append(path)

    options = [f"--unshare-{kind}" for kind in ("user", "pid", "net", "ipc", "uts", "cgroup-try")]
    options += ["--hostname", "sandbox", "--as-pid-1", "--new-session", "--die-with-parent"]
    options += ["--cap-drop", "ALL", "--proc", "/proc"]
    options += ["--tmpfs", "/tmp", "--dir", "/dev", "--tmpfs", "/dev/shm", "--chdir", "/tmp"]
    for name in ("null", "full", "random", "urandom"):
        options += ["--dev-bind", f"/dev/{name}", f"/dev/{name}"]
    for name, target in _DEVICE_LINKS.items():
        options += ["--symlink", target, f"/dev/{name}"]
    for folder in sorted({parent for path in shown for parent in path.parents[:-1]}):
        options += ["--dir", str(folder)]  # or only their owner could enter them
    for path in shown:
        options += ["--ro-bind", str(path), str(path)]
    options += ["--ro-bind", str(Path(__file__).with_name("supervisor.py")), _SUPERVISOR, "--remount-ro", "/"]

    variables = {**_VARIABLES, "PATH": f"{python.parent}:/usr/bin:/bin"}
    if own := [f for f in os.environ.get("LD_LIBRARY_PATH", "").split(":") if Path(f) in libraries]:
        variables["LD_LIBRARY_PATH"] = ":".join(own)  # some builds find libpython only so
    user = _NOBODY if os.getuid() == 0 and _exists_here(_NOBODY) else None
    if user is not None:
        _check_readable([Path(os.__file__).parent, *map(Path, packages)])
    elif os.getuid() == 0 == Path("/proc/sys").stat().st_uid:
        raise SandboxError(
            "code would run as the machine's root, since this user namespace has no user nobody."
            " Run outside that namespace, or as another user"
        )
    return Setup(tuple(options), str(python), variables, packages, user)


def start(control: int, stdin: int) -> "subprocess.Popen[bytes]":
    """Start the supervisor in a new sandbox. It is killed if the calling thread ends."""
    program, given = find_bubblewrap(), setup()
    with ExitStack() as stack:
        rules, rules_writer = _pipe(stack)
        with rules_writer:
            rules_writer.write(seccomp_filter(platform.machine()))
        passed = {"--seccomp": rules}
        if given.user is not None:
            info, passed["--info-fd"] = _pipe(stack)
            passed["--userns-block-fd"], go_on = _pipe(stack)
        process = subprocess.Popen(
            [
                *(program, *given.options),
                *(["--cap-add", "CAP_SETUID"] if given.user is not None else []),
                *(word for option, file in passed.items() for word in (option, str(file.fileno()))),
                # Without -S, each .pth file of the installed packages would run first.
                *(given.python, "-S", "-P", "-B", _SUPERVISOR, str(control)),
            ],
            env=given.variables,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[control, *(file.fileno() for file in passed.values())],
            start_new_session=True,  # Ctrl-C is for the parent
        )
        if given.user is not None:
            passed["--info-fd"].close()
            # On a failure, bubblewrap goes on without users, and says why it cannot start.
            with suppress(OSError, ValueError):
                _map_users(info, given.user)
            go_on.write(b"\n")
    return process


def _map_users(info: BinaryIO, user: int) -> None:
    """Bubblewrap alone would map only root. The group stays, for an installation made with umask 027."""
    text = b""
    while b"}" not in text and (piece := info.read(4096)):
        text += piece
    child = Path("/proc", str(json.loads(text)["child-pid"]))
    (child / "uid_map").write_text(f"0 0 1\n{user} {user} 1\n")
    (child / "gid_map").write_text(f"0 {os.getgid()} 1\n")


def _pipe(stack: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reader, writer = os.pipe()
    return stack.enter_context(os.fdopen(reader, "rb", 0)), stack.enter_context(os.fdopen(writer, "wb", 0))


def _exists_here(user: int) -> bool:
    """A user namespace, such as a rootless container's, may have only one user."""
    ranges = [line.split() for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return any(int(first) <= user < int(first) + int(count) for first, _, count in ranges)


def _check_readable(folders: list[Path]) -> None:
    """Otherwise an import would fail, and a right solution would look wrong."""
    for folder in folders:
        for path in [folder, *(entry for entry in folder.iterdir() if entry.name.isidentifier())]:
            found = path.lstat()
            if not found.st_mode & (stat.S_IRGRP if found.st_gid == os.getgid() else stat.S_IROTH):
                raise SandboxError(
                    f"under root, code runs as the user nobody, who may not read {path}."
                    f" Run `chmod -R a+rX {folder}`"
                )
