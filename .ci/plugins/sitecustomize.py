"""Python imports this as it starts. A Ray worker, or `python -m rl_launch train`, then asks for a fork.

This process stands in for the fork: it passes signals on, ends as the fork ends, and takes it along if it is
killed. See warm_starts.py.
"""

import os
import sys

SERVER, PREFIX = "DOCKRL_FORK_SERVER", "DOCKRL_FORK_PREFIX"


def stand_in(address: str, arguments: list[str]) -> None:
    import marshal
    import signal
    import socket

    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    request = (arguments, dict(os.environ), os.path.realpath("."), sys.path)
    socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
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
    if given[:3] == ["-m", "rl_launch", "train"] or (given and given[0].endswith("/default_worker.py")):
        stand_in(os.environ[SERVER], given)
