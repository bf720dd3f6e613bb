"""Import slow modules once, then fork a process for each request: `python fork_server.py NAME SOCKET_FD`.

The server `torch` starts with the libraries below, and `plain` with none. A client first names further
modules, and the variables to import them under. Each such combination gets a server of its own, forked from
this one. vLLM is left for each fork to import, since DockRL prepares it first. All servers end when the input
closes.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import struct
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sitecustomize import is_read_on_import

LIBRARIES = [
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "megatron.core.transformer.multi_token_prediction",
    # vLLM imports these.
    "aiohttp",
    "fastapi",
    "openai.types.responses",
    "pandas",
    "xgrammar",
]
LONGEST_REQUEST = 2**20
MOST_STREAMS, HIGH_DESCRIPTOR = 100, 900
MOST_SERVERS = 12
OWN_PATH = tuple(sys.path)
exit_status: int | None = None


def import_modules(names: Iterable[str]) -> None:
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            if find_spec(name.partition(".")[0]):
                importlib.import_module(name)
    gc.freeze()
    gc.enable()


def next_server(listener: socket.socket) -> socket.socket:
    """Returns in a new process for each combination of modules and variables, with its source of clients."""
    servers: dict[tuple, socket.socket] = {}
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if not (message := client.recv(LONGEST_REQUEST)):  # it was killed
                continue
            modules, variables = wanted = marshal.loads(message)
            if (server := servers.pop(wanted, None)) is None:
                server, clients = socket.socketpair(type=socket.SOCK_SEQPACKET)
                if not os.fork():
                    for inherited in (listener, client, server, *servers.values()):
                        inherited.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    for name in list(filter(is_read_on_import, os.environ)):
                        del os.environ[name]
                    os.environ.update(variables)
                    import_modules(modules)
                    return clients
                clients.close()
            socket.send_fds(server, [b"."], [client.fileno()])
        servers[wanted] = server
        if len(servers) > MOST_SERVERS:
            servers.pop(next(iter(servers))).close()  # the one that has been idle for longest
    os._exit(0)


def next_client(clients: socket.socket) -> socket.socket:
    """Returns in a new process for each client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while received := socket.recv_fds(clients, 1, 1)[1]:
        if not os.fork():
            clients.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return socket.socket(fileno=received[0])
        os.close(received[0])
    os._exit(0)


def mind(client: socket.socket, child: int, with_group: bool) -> None:
    """Give the child the client's signals and its death, and the client the child's status."""

    def kill() -> None:
        for target in (child, *[-child] * with_group):
            with suppress(OSError):
                os.kill(target, signal.SIGKILL)

    def pass_signals() -> None:
        with suppress(OSError):
            while number := client.recv(1):
                os.kill(child, number[0])
        kill()

    threading.Thread(target=pass_signals, daemon=True).start()
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)  # until it is reaped, its id stays its own
    kill()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with suppress(OSError):
        client.send(b"%d" % status)
    os._exit(0)


def join_namespaces(client: socket.socket) -> None:
    """A test may have put the client on a node of its own."""
    (pid,) = struct.unpack("i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
    for kind in ("net", "uts", "mnt"):
        theirs = Path(f"/proc/{pid}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {theirs}")


def become(
    arguments: list[str], environment: dict[str, str], folder: str, path: list[str], parent: int
) -> None:
    """Run as `python ARGUMENTS` would."""
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.getppid = lambda: parent
    tempfile.tempdir = None
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))
        torch.seed()  # or all forks would draw the same numbers
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    importlib.invalidate_caches()
    sys.path[:] = [*(entry for entry in sys.path if entry not in OWN_PATH), *path]  # Ray adds one on import
    if arguments[0] == "-m":
        sys.argv[:] = arguments[1:]
        if not hasattr(sys.modules.get(arguments[1]), "__path__"):
            sys.modules.pop(arguments[1], None)  # it was imported only for the sake of its own imports
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = arguments
        runpy.run_path(arguments[0], run_name="__main__")


@atexit.register  # first, so that it runs last
def exit_quickly() -> None:
    """Freeing the modules would copy most of the server's memory."""
    if exit_status is not None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(exit_status)


def main() -> None:
    global exit_status
    listener = socket.socket(fileno=int(sys.argv[2]))
    import_modules(LIBRARIES if sys.argv[1] == "torch" else [])
    client = next_client(next_server(listener))
    request, streams, _, _ = socket.recv_fds(client, LONGEST_REQUEST, MOST_STREAMS)
    if not request:
        os._exit(0)
    numbers, arguments, *context = marshal.loads(request)
    if child := os.fork():
        # Whoever starts a module of DockRL's other than the command ends it by killing its process group.
        mind(client, child, with_group=arguments[0] == "-m" and "." in arguments[1])
    join_namespaces(client)
    client.close()
    # First out of the way, since one may have arrived under the number that another is to have.
    moved = [fcntl.fcntl(stream, fcntl.F_DUPFD, HIGH_DESCRIPTOR) for stream in streams]
    for stream in streams:
        os.close(stream)
    for number, stream in zip(numbers, moved, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    try:
        become(arguments, *context)
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        exit_status = end.code or 0
    else:
        exit_status = 0


if __name__ == "__main__":
    main()
