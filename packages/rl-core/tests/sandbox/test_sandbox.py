"""The sandbox, on files and servers made here. Each test of a limit ends by itself if the limit is broken."""

import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import rl_core
from rl_core import InputError
from rl_core.sandbox import SandboxError, SandboxLimits, check_sandbox, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

RUN_ARGUMENTS = """
import sys
from rl_core.sandbox import SandboxLimits, run_python
for code in sys.argv[1:]:
    print(run_python(code, limits=SandboxLimits(memory_mib=100, processes=8, timeout_seconds=30)).as_text())
"""


def run(code, stdin="", **limits):
    return run_python(textwrap.dedent(code), stdin=stdin, limits=SandboxLimits(**limits))


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("print(__name__, input(), 'é')", "__main__ 6 7 é"),
        ("import os; print(os.fstat(0).st_size, file=open('/dev/stdout', 'w'))", "3"),
        ("print(open('/dev/stdin').read()); exit(3)", "6 7\nThe code exited with status 3."),
        ("x = 1", "The code printed nothing."),
        ("import os; os.write(1, b'\\xff'); os.abort()", "\ufffd\nThe code was ended by signal 6 (Aborted)."),
        (
            "raise KeyError(1)",
            'Traceback (most recent call last):\n  File "/tmp/main.py", line 1, in <module>\n'
            "    raise KeyError(1)\nKeyError: 1",
        ),
        ("import numpy; print(numpy.eye(2).sum())", "2.0"),
        (
            "import multiprocessing as m\ndef f(x): return -x\nwith m.Pool(2) as p: print(p.map(f, [1]))",
            "[-1]",
        ),
        ("import threading; threading.Timer(0.05, print, ['late']).start()", "late"),
    ],
)
def test_what_the_model_is_shown(code, text):
    assert run(code, "6 7").as_text() == text


def test_runs_are_repeatable_and_share_nothing_across_threads():
    code = """
        import os, random
        print(hash("text"), random.random(), os.path.exists("left"), input())
        open("left", "w")
    """
    with ThreadPoolExecutor(4) as threads:
        outputs = [result.stdout.split() for result in threads.map(run, [code] * 4, "abcd")]
    assert outputs == [[*outputs[0][:2], "False", own] for own in "abcd"]


def test_it_sees_no_files_variables_or_processes_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hidden-value")
    monkeypatch.chdir(tmp_path)
    (secret := tmp_path / "answers.txt").write_text("42")
    with secret.open() as inherited:
        os.set_inheritable(inherited.fileno(), True)
        result = run(f"""
            import os, sys
            assert not any(map(os.path.exists, [{str(secret)!r}, "answers.txt", {__file__!r}]))
            assert "hidden-value" not in str(os.environ) + open("/proc/self/environ").read()
            assert sorted(filter(str.isdigit, os.listdir("/proc"))) == ["1", "2"]
            assert sorted(os.listdir("/proc/self/fd")) == ["0", "1", "2", "3"]  # the last is the listing
            for folder in ("/", "/dev", "/usr/lib", *sys.path[2:]):
                assert os.statvfs(folder).f_flag & os.ST_RDONLY, folder
        """)
    assert result.succeeded, result.as_text()


def test_a_virtual_environment_in_the_project_shows_only_its_packages(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    next(tmp_path.glob("lib/*/site-packages")).joinpath("installed.py").write_text("VALUE = 5")
    hidden = [tmp_path / "answers.txt", tmp_path / "lib" / "own.py"]
    for path in hidden:
        path.write_text("42")
    code = f"import installed, os; print(installed.VALUE, *map(os.path.exists, {list(map(str, hidden))}))"
    done = subprocess.run(
        [tmp_path / "bin/python", "-c", RUN_ARGUMENTS, code],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "5 False False\n", done.stderr


def test_it_reaches_no_server():
    name = f"\0dockrl-test-{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name)
        unix.listen()
        result = run(f"""
            from socket import *
            print(socket().connect_ex({tcp.getsockname()}) > 0, socket(AF_UNIX).connect_ex({name!r}) > 0)
        """)
    assert result.as_text() == "True True"


@pytest.mark.parametrize(
    "call",
    [
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)",
        "mmap.mmap(-1, 4096)",
        "resource.prlimit(1, resource.RLIMIT_NOFILE)",
        "checked(libc.unshare(0))",
        "checked(libc.shmget(0, 4096, 0o600))",
    ],
)
def test_calls_that_would_get_round_a_limit_are_refused(call):
    result = run(f"""
        import ctypes, mmap, os, resource, socket
        libc = ctypes.CDLL(None, use_errno=True)
        def checked(result):
            assert result >= 0, os.strerror(ctypes.get_errno())
        {call}
    """)
    assert result.stderr.endswith("Function not implemented\n")


FORKS = """
import os, time
for count in range(200):
    try:
        if not os.fork():
            time.sleep(20)
            os._exit(0)
    except BlockingIOError:
        break
print(count)
"""
# Before Linux 5.14 the code is stopped, and not refused a fork.
FORKS_ENDINGS = ("7", "The code had more than 8 processes and threads, and was stopped.")
CHILDREN_WITH_MEMORY = """
import os, time
for _ in range(5):
    if not os.fork():
        break
kept = b"x" * (30 << 20)
time.sleep(20)
"""
FILES = """
import time
for number in range(5):
    open(f"{folder}/{number}", "wb").write(b"x" * (30 << 20))
time.sleep(20)
"""
MEMORY_ENDING = "The code used more than 100 MiB of memory, and was stopped."


def test_the_limit_on_processes():
    assert run(FORKS, processes=8).as_text() in FORKS_ENDINGS


def test_one_large_allocation_is_an_error_that_the_model_can_read():
    assert run("b'x' * (200 << 20)", memory_mib=64).as_text().endswith("MemoryError")


@pytest.mark.parametrize("code", [CHILDREN_WITH_MEMORY, f"folder='.'{FILES}", f"folder='/dev/shm'{FILES}"])
def test_memory_is_added_up_over_processes_and_files(code):
    assert run(code, memory_mib=100).as_text() == MEMORY_ENDING


def test_memory_that_forks_share_counts_once():
    code = "import os, time\nkept = b'x' * (40 << 20)\nos.fork(); os.fork()\ntime.sleep(0.2)"
    assert run(code, memory_mib=100).succeeded


def test_the_limit_on_output():
    result = run("import time\nfor _ in range(5000): print('x' * 999)\ntime.sleep(20)", output_bytes=2000)
    assert result.stdout == ("x" * 999 + "\n") * 2
    assert result.as_text().endswith("The code printed more than 2000 bytes, and was stopped.")


def daemon(name):
    return f"""
import os, signal, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL):
    if os.getpid() == 2:  # only then is process 1 the sandbox's own supervisor
        os.kill(1, number)
print("begun")
if not os.fork():
    os.setsid()
    os.execvp("sleep", ["{name}", "20"])
time.sleep(20)
"""


def descendant_named(name):
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.cmdline()[:1] == [name]:
                    return process
        time.sleep(0.02)
    pytest.fail("the code did not start its child")


def test_a_time_out_keeps_the_output_and_leaves_nothing_running():
    name = str(uuid.uuid4())
    with ThreadPoolExecutor() as threads:
        future = threads.submit(run, daemon(name), timeout_seconds=1.5)
        child = descendant_named(name)
    assert not child.is_running()
    assert future.result().timed_out
    assert future.result().as_text() == "begun\nThe code timed out after 1.5 seconds, and was stopped."


def test_nothing_outlives_a_killed_parent():
    name = str(uuid.uuid4())
    with subprocess.Popen([sys.executable, "-c", RUN_ARGUMENTS, daemon(name)]) as parent:
        child = descendant_named(name)
        parent.kill()
    assert psutil.wait_procs([child], timeout=5)[1] == []


def test_a_sandbox_that_is_killed_is_no_fault_of_the_code():
    name = str(uuid.uuid4())
    with ThreadPoolExecutor() as threads:
        future = threads.submit(run, daemon(name))
        descendant_named(name).parent().parent().kill()  # its supervisor
    with pytest.raises(SandboxError, match="killed from outside"):
        future.result()


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        (None, "apt install bubblewrap"),
        ("echo 'bwrap: No permissions to create new namespace' >&2; exit 1", "No permissions.*In Docker"),
    ],
)
def test_without_a_working_bubblewrap_nothing_runs(tmp_path, monkeypatch, program, advice):
    if program:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{program}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(InputError, match=advice):
        check_sandbox()
    with pytest.raises(SandboxError, match=advice):
        run(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()


def test_it_holds_for_a_user_who_is_not_root():
    command = [sys.executable, "-c", RUN_ARGUMENTS]
    if os.getuid() == 0 == Path("/proc/sys").stat().st_uid:
        command = [*as_seen_by_any_user(), *command[:2], f"import os; os.setuid(54321){RUN_ARGUMENTS}"]
    hidden = f"import os; print(os.path.exists({str(Path(sys.prefix, 'pyvenv.cfg'))!r}))"
    done = subprocess.run(
        [*command, hidden, CHILDREN_WITH_MEMORY, FORKS], capture_output=True, text=True, cwd="/"
    )
    seen, memory, processes = done.stdout.splitlines() or pytest.fail(done.stderr)
    assert (seen, memory) == ("False", MEMORY_ENDING)
    assert processes in FORKS_ENDINGS


def as_seen_by_any_user():
    """A command prefix that shows this installation, which may be in root's home, and changes no file."""
    needed = [
        Path(path)
        for path in (sys.prefix, sys.base_prefix, Path(rl_core.__file__).parent, shutil.which("bwrap"))
    ]
    closed = {parent for path in needed for parent in path.parents if not parent.stat().st_mode & 1}
    options = [word for folder in sorted(closed) for word in ("--tmpfs", folder)]
    for path in needed:
        options += [word for parent in reversed(path.parents[:-1]) for word in ("--dir", parent)]
        options += ["--ro-bind", path, path]
    return ["bwrap", "--dev-bind", "/", "/", "--cap-add", "CAP_SETUID", *options]
