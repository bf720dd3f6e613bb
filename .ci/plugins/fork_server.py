"""Import the slow libraries once, then fork a process for each request: `python fork_server.py SOCKET_FD`.

Ray and DockRL are left for each fork to import, under its own variables. So is vLLM, which DockRL prepares
first. The server ends when its input closes.
"""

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
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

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
HIGH_DESCRIPTOR = 900


def import_libraries() -> None:
    gc.disable()
    with warnings.catch_warnings(action="ignore"):
        for name in LIBRARIES:
            if find_spec(name.partition(".")[0]):
                importlib.import_module(name)
    gc.freeze()
    gc.enable()


def next_client(listener: socket.socket) -> socket.socket:
    """Returns in a new process for each client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which leaves no zombies
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()
    os._exit(0)


def mind(client: socket.socket, child: int) -> None:
    """Give the child the client's signals and its death, and the client the child's status."""

    def pass_signals() -> None:
        with suppress(OSError):
            while number := client.recv(1):
                os.kill(child, number[0])
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=pass_signals, daemon=True).start()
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


def become(arguments: list[str], environment: dict[str, str], folder: str, path: list[str]) -> None:
    """Run as `python ARGUMENTS` would."""
    import numpy
    import torch

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", 1)))
    torch.seed()  # or all forks would draw the same numbers
    numpy.random.seed()
    importlib.invalidate_caches()
    if arguments[0] == "-m":
        sys.path[:], sys.argv[:] = [folder, *path], arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[:], sys.argv[:] = [str(Path(arguments[0]).parent), *path], arguments
        runpy.run_path(arguments[0], run_name="__main__")


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    import_libraries()
    client = next_client(listener)
    request, streams, _, _ = socket.recv_fds(client, LONGEST_REQUEST, 4)
    if child := os.fork():
        mind(client, child)
    join_namespaces(client)
    client.close()
    numbers, *program = marshal.loads(request)
    # First out of the way, since one may have arrived under the number that another is to have.
    moved = [fcntl.fcntl(stream, fcntl.F_DUPFD, HIGH_DESCRIPTOR) for stream in streams]
    for stream in streams:
        os.close(stream)
    for number, stream in zip(numbers, moved, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    become(*program)


if __name__ == "__main__":
    main()
