"""Python imports this as it starts. The programs that `warm_start` knows then ask for a fork.

This process stands in for the fork: it passes signals on, ends as the fork ends, and takes it along if it is
killed. See warm_starts.py.
"""

import os
import sys

SERVERS, PREFIX = "DOCKRL_FORK_SERVERS", "DOCKRL_FORK_PREFIX"

# The server to ask, and the modules to import on top of its own.
_RAY = ("plain", ("ray",))
_LAUNCHER = ("torch", ("rl_launch.launch", "rl_launch.cluster.ray_pool"))
_LIBRARIES = ("torch", ())
_MODULES = {
    "rl_core.rewards.scorer_main": ("plain", ("rl_core.rewards.scorer_main", "rl_core.rewards.functions")),
    "rl_core.agents.tools.server": (
        "plain",
        ("rl_core.agents.tools.server", "transformers.utils.chat_template_utils", "numpy.random"),
    ),
    "rl_launch.tools.doctor.isolated": _LIBRARIES,
}
_SCRIPTS = {
    "/ray/_private/workers/default_worker.py": _LAUNCHER,
    "/ray/_private/workers/setup_worker.py": _RAY,
    "/ray/_private/log_monitor.py": _RAY,
    "/ray/_private/runtime_env/agent/main.py": _RAY,
    "/ray/autoscaler/_private/monitor.py": _RAY,
    "/ray/autoscaler/v2/monitor.py": _RAY,
    "/ray/dashboard/agent.py": _RAY,
    "/benchmarks/accelerator.py": _LAUNCHER,
    "/benchmarks/accelerator_parts.py": _LAUNCHER,
    "/benchmarks/kills.py": _LAUNCHER,
    "/benchmarks/peers/trl_grpo.py": _LIBRARIES,
    "/tests/trl_offline.py": _LIBRARIES,
}
# These differ from one Ray node to the next, and Ray reads them only after it has been imported.
_OF_A_NODE = ("RAY_NODE_ID", "RAY_RAYLET_PID", "RAY_TMPDIR")


def is_read_on_import(variable: str) -> bool:
    return variable.startswith("RAY_") or variable.endswith("_VISIBLE_DEVICES")


def warm_start(arguments: list[str]) -> tuple[str, tuple[str, ...]] | None:
    match arguments:
        case ["-m", "rl_launch", "train", *_]:
            return _LAUNCHER
        case ["-m", "pytest", *options] if any(option.startswith("--report-fd=") for option in options):
            # A process of the accelerator suite. The server may have imported Triton, which reads this then.
            return None if "TRITON_INTERPRET" in os.environ else _LAUNCHER
        case ["-m", module, *_]:
            return _MODULES.get(module)
        case [script, *_]:
            return next((start for ending, start in _SCRIPTS.items() if script.endswith(ending)), None)
    return None


def stand_in(address: str, modules: tuple[str, ...], arguments: list[str]) -> None:
    # The C modules, since importing `signal` and `socket` would double the cost of this process.
    import _signal as signal
    import _socket as socket
    import marshal

    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    variables = sorted(v for v in os.environ.items() if is_read_on_import(v[0]) and v[0] not in _OF_A_NODE)
    server.send(marshal.dumps((modules, tuple(variables))))
    streams = _inherited_streams()
    first = "." if arguments[0] == "-m" else arguments[0].rpartition("/")[0]
    path = sys.path if sys.flags.safe_path else [os.path.realpath(first), *sys.path]
    request = (streams, arguments, dict(os.environ), os.path.realpath("."), path, os.getppid())
    packed = b"".join(stream.to_bytes(4, sys.byteorder) for stream in streams)
    server.sendmsg([marshal.dumps(request)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16) or 1)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def _inherited_streams() -> list[int]:
    with os.scandir("/proc/self/fd") as entries:  # while it is open, since it lists itself
        return [int(entry.name) for entry in entries if os.get_inheritable(int(entry.name))]


if SERVERS in os.environ and os.environ[PREFIX] == sys.prefix:
    given = sys.orig_argv[1:]
    while given[:1] in (["-u"], ["-P"]):
        del given[0]
    if start := warm_start(given):
        stand_in(f"{os.environ[SERVERS]}/{start[0]}", start[1], given)
