"""Python imports this as it starts. The processes that `is_warm` names then ask for a fork.

This process stands in for the fork: it passes signals on, ends as the fork ends, and takes it along if it is
killed. See warm_starts.py.
"""

import os
import sys

SERVER, PREFIX = "DOCKRL_FORK_SERVER", "DOCKRL_FORK_PREFIX"
_REPORTS = "--report-fd="  # of a process of the accelerator suite


def is_warm(arguments: list[str]) -> bool:
    is_ray_worker = bool(arguments) and arguments[0].endswith("/default_worker.py")
    is_suite = arguments[:2] == ["-m", "pytest"] and any(word.startswith(_REPORTS) for word in arguments)
    return is_ray_worker or is_suite or arguments[:3] == ["-m", "rl_launch", "train"]


def stand_in(address: str, arguments: list[str]) -> None:
    import marshal
    import signal
    import socket

    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    streams = [
        0,
        1,
        2,
        *(int(word.removeprefix(_REPORTS)) for word in arguments if word.startswith(_REPORTS)),
    ]
    request = (streams, arguments, dict(os.environ), os.path.realpath("."), sys.path)
    socket.send_fds(server, [marshal.dumps(request)], streams)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16) or 1)
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if SERVER in os.environ and os.environ[PREFIX] == sys.prefix:
    given = sys.orig_argv[2:] if sys.orig_argv[1:2] == ["-u"] else sys.orig_argv[1:]
    if is_warm(given):
        stand_in(os.environ[SERVER], given)
