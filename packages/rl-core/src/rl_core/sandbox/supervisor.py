"""The first process inside a sandbox. It forks the code, and ends the sandbox when a limit is passed.

The code cannot signal process 1 of its namespace, and the kernel kills whatever is left when process 1 ends.
This file runs alone, without rl_core, and imports little, since every run pays for its start.

Its argument is a socket. It receives the request there, and sends the line `started`, and at the end a line
with the exit status and any limit that was passed. A further byte restarts the clock; end of file stops it.
"""

# pathlib takes as long to import as Python takes to start.
# ruff: noqa: PTH101, PTH120, PTH123, PTH208

import ctypes
import io
import marshal
import os
import random
import resource
import select
import site
import sys
import time

SCRIPT = "/tmp/main.py"
WRITABLE = ("/tmp", "/dev/shm")
_POLL_SECONDS = 0.01
_SET_PDEATHSIG, _SET_DUMPABLE = 1, 4
_SIGINT, _SIGKILL = 2, 9
_INODE_BYTES = 1024
_OPEN_FILES, _STACK_BYTES = 256, 64 << 20
_libc = ctypes.CDLL(None)


def main() -> tuple[str, bool]:
    """Returns the arguments of `_run`, and only in the forked child."""
    control = int(sys.argv[1])
    with open(control, "rb", closefd=False) as stream:
        request = marshal.loads(stream.read(int(stream.readline())))
    if request["user"] is not None:
        for folder in WRITABLE:
            os.chmod(folder, 0o1777)
        for descriptor in (1, 2):  # or the new user could not open /dev/stdout
            os.fchmod(descriptor, 0o622)
        os.setuid(request["user"])
        _libc.prctl(_SET_PDEATHSIG, _SIGKILL, 0, 0, 0)  # a change of user clears it
    _libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # closes this process's memory and descriptors to the code
    _libc.signal(_SIGINT, None)  # process 1 gets only the signals that it has a handler for
    _write_files(request["files"], request["stdin"])
    if child := os.fork():
        ending = _watch(child, control, request["seconds"], request["memory"], request["processes"])
        os.write(control, f"{ending}\n".encode())
        os._exit(0)
    _libc.prctl(_SET_DUMPABLE, 1, 0, 0, 0)
    _set_limits(request["memory"], request["processes"])
    sys.path = [os.path.dirname(SCRIPT), *sys.path, *request["packages"]]
    os.environ["PYTHONPATH"] = os.pathsep.join(request["packages"])
    os.write(control, b"started\n")
    os.closerange(3, control + _OPEN_FILES)
    return request["files"][SCRIPT].decode(), request["line_buffered"]


def _write_files(files: dict[str, bytes], stdin: bytes | None) -> None:
    for path, content in files.items():
        with open(path, "wb") as file:
            file.write(content)
    if stdin is not None:  # a file, since fast readers ask for its size
        with open(os.open("/tmp", os.O_TMPFILE | os.O_RDWR, 0o600), "wb") as file:
            file.write(stdin)
            file.seek(0)
            os.dup2(file.fileno(), 0)


def _set_limits(memory: int, processes: int) -> None:
    """The limits that the kernel enforces at once. `_watch` adds up what spans processes."""
    limits = {
        resource.RLIMIT_DATA: memory,
        resource.RLIMIT_FSIZE: memory,
        resource.RLIMIT_STACK: _STACK_BYTES,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 1,  # unlike 0, this also stops a dump that is piped to the host's crash handler
    }
    # An older kernel would count the user's processes outside the sandbox too.
    if [int(part) for part in os.uname().release.partition("-")[0].split(".")[:2]] >= [5, 14]:
        limits[resource.RLIMIT_NPROC] = processes + 1
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (limit, limit))
    with open("/proc/self/oom_score_adj", "w") as file:  # if the machine runs short, this goes first
        file.write("1000")


def _watch(child: int, control: int, seconds: float, memory: int, processes: int) -> str:
    began = restarted = time.monotonic()
    messages = select.poll()  # `select.select` refuses the high descriptors of a large parent
    messages.register(control, select.POLLIN)
    while True:
        # Most runs are short, so look often at first.
        if messages.poll(1000 * min(_POLL_SECONDS, 0.001 + (time.monotonic() - began) / 10)):
            if not os.read(control, 4096):
                return f"{-_SIGKILL}"
            restarted = time.monotonic()
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # orphans are reaped here too
            if ended[0] == child:
                return f"{os.waitstatus_to_exitcode(ended[1])}"
        threads = [_threads(pid) for pid in os.listdir("/proc") if pid.isdigit() and pid != "1"]
        if sum(map(len, threads)) > processes:
            return f"{-_SIGKILL} processes"
        if _uses_more(memory, threads):
            return f"{-_SIGKILL} memory"
        if time.monotonic() - restarted > seconds:
            return f"{-_SIGKILL} time"


def _threads(pid: str) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{thread}" for thread in os.listdir(f"/proc/{pid}/task")]
    except OSError:  # it has ended
        return []


def _uses_more(memory: int, processes: list[list[str]]) -> bool:
    for folder in map(os.statvfs, WRITABLE):
        memory -= (folder.f_blocks - folder.f_bfree) * folder.f_frsize
        memory -= (folder.f_files - folder.f_ffree) * _INODE_BYTES
    resident = [_read_bytes(threads, "status", b"RssAnon:", b"VmPTE:", b"VmSwap:") for threads in processes]
    if sum(resident) <= memory:
        return False
    # That counted the pages that forks share once for each of them. The exact figure is slower to read.
    exact = [_read_bytes(threads, "smaps_rollup", b"Pss_Anon:", b"SwapPss:") for threads in processes]
    tables = sum(_read_bytes(threads, "status", b"VmPTE:") for threads in processes)
    return tables + sum(own or whole for own, whole in zip(exact, resident, strict=True)) > memory


def _read_bytes(threads: list[str], name: str, *keys: bytes) -> int:
    """The sum of these figures for one process, or 0 if it does not show them all."""
    for thread in threads:  # the first may have ended before the others
        try:
            with open(f"{thread}/{name}", "rb") as file:
                found = [int(line.split()[1]) for line in file if line.startswith(keys)]
        except OSError:
            continue
        if len(found) == len(keys):
            return 1024 * sum(found)
    return 0


def _run(code: str, line_buffered: bool) -> None:
    """As `python main.py` would."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    module.__file__, sys.argv = SCRIPT, [SCRIPT]
    site.setquit()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=line_buffered)
    random.seed(0)
    try:
        exec(compile(code, SCRIPT, "exec"), vars(module))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # without this function's
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    _run(*main())
