"""The program of the tool server, which `ToolPool` starts, and of the workers that it forks.

The server receives a `ServerSetup`, and replies with the schemas or an `InputError`. Then None asks for a
worker, and gets its process id and socket; a process id ends that worker, and gets its exit status.
A worker sends None when it is ready, and then an `Observation` for each `Request`.
"""

import asyncio
import gc
import inspect
import os
import pickle
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path

import psutil

from rl_core.agents.observations import raised, shortened
from rl_core.agents.records import Observation
from rl_core.agents.tools.functions import PythonTool, load_tools
from rl_core.agents.tools.pool import LENGTH_BYTES, Request, ServerSetup, framed
from rl_core.agents.user_calls import describe_error
from rl_core.errors import InputError
from rl_core.processes import connect_to_parent
from rl_core.seeds import seed_globally
from rl_core.user_code import isolated_imports

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_Tools = Mapping[int, Mapping[str, PythonTool]]


def serve(parent: Connection) -> None:
    setup: ServerSetup = parent.recv()
    import transformers.utils.chat_template_utils  # noqa: F401 - here, so that no worker has to

    files = psutil.Process().num_fds()
    try:
        tools = _load(setup) if setup.preload else {}
    except InputError as error:
        parent.send(error)
        return
    gc.collect()
    unshared = "leaves files or connections open" if psutil.Process().num_fds() > files else ""
    # tqdm starts a thread for any progress bar, and works without it.
    if sum(not type(thread).__module__.startswith("tqdm") for thread in threading.enumerate()) > 1:
        unshared = "starts threads"
    parent.send(({place: [t.schema for t in named.values()] for place, named in tools.items()}, unshared))
    # A scheduler may signal every process of a job. The run then saves, and must not record that as a crash.
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    seed_globally(0)  # it imports numpy.random, which each worker would otherwise do
    gc.freeze()  # a collection in a worker would otherwise copy every page
    while True:
        if (pid := parent.recv()) is None:
            _fork(parent, setup, tools)
        else:
            parent.send(_end(pid))


def _load(setup: ServerSetup) -> _Tools:
    tools = {}
    for place, source in setup.sources.items():
        try:
            tools[place] = load_tools(source)
        except InputError as error:
            raise InputError(f"agent.tools.{place}: {error}") from None
        except (Exception, SystemExit) as error:
            raise InputError(f"agent.tools.{place}: loading it raised {describe_error(error)}") from None
    return tools


def _fork(parent: Connection, setup: ServerSetup, tools: _Tools) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        try:
            pid = os.fork()
        except OSError as error:
            parent.send(error)
            return
        if pid == 0:
            try:
                theirs.close()
                _work(ours, setup, tools)
            finally:
                os._exit(0)
        parent.send(pid)
        send_handle(parent, theirs.fileno(), os.getppid())


def _end(pid: int) -> int:
    """The id is still the worker's, since only this function reaps it."""
    os.kill(pid, signal.SIGSTOP)  # so that it starts nothing more
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _work(channel: socket.socket, setup: ServerSetup, tools: _Tools) -> None:
    worker, descriptor = os.getpid(), channel.fileno()

    def as_ordinary_child() -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        with suppress(OSError):  # a child that held the socket open would hide a crash
            if channel.detach() != -1:
                os.close(descriptor)

    os.register_at_fork(after_in_child=as_ordinary_child)
    with suppress(OSError):  # if memory runs out, Linux should kill a tool and not the trainer
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        tools = tools or _load(setup)
    except InputError as error:
        channel.sendall(framed(error))
        return
    channel.sendall(framed(None))
    loop, incoming = asyncio.Runner(), channel.makefile("rb")
    while length := int.from_bytes(incoming.read(LENGTH_BYTES)):
        observation = _call(incoming.read(length), tools, loop)
        if os.getpid() != worker:  # the tool forked, and this is its child
            return
        channel.sendall(framed(shortened(observation, setup.max_characters)))


def _call(pickled: bytes, tools: _Tools, loop: asyncio.Runner) -> Observation:
    try:
        request: Request = pickle.loads(pickled)
        tool = tools[request.source][request.name]
        with isolated_imports(tool.path):
            seed_globally(request.seed)
            result = tool.run(dict(request.arguments), request.create_kwargs)
            if inspect.isawaitable(result):
                result = loop.get_loop().run_until_complete(result)
            return tool.observe(result)
    except BaseException as error:  # a tool may also call sys.exit, or be cancelled
        return raised(error)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):  # the parent is gone
        serve(connect_to_parent())
