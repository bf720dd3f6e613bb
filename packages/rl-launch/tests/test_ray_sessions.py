"""How the command reaches Ray: one of its own that stays on this machine, or a cluster that wants a token."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys

import pytest

from rl_core import InputError
from rl_launch.testing import FinishedRun, assert_same_run

ISOLATE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
# Where only loopback exists, the kernel counts every attempt to reach anything else.
WATCHED = """
import fcntl, json, socket, struct, subprocess, sys, time
import psutil

def attempts():
    names, values = [line.split() for line in open("/proc/net/snmp") if line.startswith("Ip:")]
    ipv6 = dict(map(str.split, open("/proc/net/snmp6"))) if socket.has_ipv6 else {}
    return int(values[names.index("OutNoRoutes")]) + int(ipv6.get("Ip6OutNoRoutes", 0))

fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS: up
run, listening, children = psutil.Popen(sys.argv[1:], stdout=sys.stderr), set(), set()
while run.poll() is None:
    listening |= {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN"}
    children |= set(run.children(recursive=True))
    time.sleep(0.5)
left = [p.cmdline() for p in psutil.wait_procs(children, 10)[1] if p.status() != "zombie"]
by_the_run = attempts()
socket.socket().connect_ex(("192.0.2.1", 9))  # reserved for documentation, and unreachable from here
print(json.dumps([run.returncode, by_the_run, attempts(), sorted(listening), len(children), left]))
"""
HEAD = """
import sys, ray
from rl_launch.cluster.session import embedded_ray
with embedded_ray(cpus=1):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def command(project, folder, *overrides):
    return [sys.executable, "-m", "rl_launch", "train", project.config_file, f"run.dir={folder}", *overrides]


def test_two_workers_on_an_embedded_ray_connect_to_nothing_outside(project, train, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"]).returncode:
        pytest.skip("needs a network namespace")
    plain = {name: value for name, value in os.environ.items() if name in ("PATH", "HOME", "TMPDIR")}
    watcher = [
        *ISOLATE,
        sys.executable,
        "-c",
        WATCHED,
        *command(project, tmp_path / "run", "cluster.workers=2"),
    ]
    report = subprocess.run(watcher, env=plain, stdout=subprocess.PIPE, check=True).stdout
    status, attempts, with_a_planted_one, listening, processes, left = json.loads(report)
    assert (status, attempts, left) == (0, 0, [])
    assert with_a_planted_one > 0
    assert processes > 4
    assert {"127.0.0.1"} <= set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert_same_run(FinishedRun(tmp_path / "run", project.folder / "model"), train())


def test_a_cluster_with_token_authentication(project, tmp_path):
    token = secrets.token_hex(32)
    environment = {**os.environ, "RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", HEAD], env={**environment, "RAY_AUTH_TOKEN": token}, **pipes
    ) as head:
        joining = command(project, tmp_path / "run", f"cluster.address={head.stdout.readline().strip()}")
        refused, accepted = (
            subprocess.run(
                joining, env={**environment, "RAY_AUTH_TOKEN": given}, capture_output=True, text=True
            )
            for given in (secrets.token_hex(32), token)
        )
        head.communicate()
    assert (refused.returncode, "wants a valid token" in refused.stderr) == (2, True), refused.stderr
    assert accepted.returncode == 0, accepted.stderr
    assert (tmp_path / "run/model/config.json").exists()


def test_an_address_where_no_ray_listens_is_refused_at_once(train):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"cluster\.address: cannot join Ray at"):
            train(f"cluster.address=127.0.0.1:{unused.getsockname()[1]}")
