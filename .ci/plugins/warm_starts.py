"""A pytest plugin: Ray's workers, `rl_launch train` and the accelerator suite start with torch imported.

They are forks. Imports are otherwise most of the time of every test on Ray. The tests do not know of this,
and pass without it. It needs this folder on PYTHONPATH, for sitecustomize.py.
"""

import gc
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from sitecustomize import PREFIX, SERVER

# These get new interpreters, whose import order, hash seeds, memory and process groups are a user's.
COLD = [
    "test_ray_dock.py",
    "test_two_workers_on_an_embedded_ray_connect_to_nothing_outside",
    "test_sigterm_to_the_process_group_saves",
    "test_ppo_on_megatron_at_tensor_parallel_2",
    "test_a_converted_file_trains_on_megatron_and_vllm",
]
_ADDRESS = pytest.StashKey[str]()


def _can_fork() -> bool:
    """An accelerator's driver does not survive a fork."""
    devices = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("davinci[0-9]*")]
    return sys.platform == "linux" and not devices


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Iterator[object]:
    gc.freeze()  # or each full collection would go through the libraries' objects, for half a second
    if not _can_fork() or not session.items or session.config.option.collectonly:
        return (yield)
    with tempfile.TemporaryDirectory() as folder:
        session.stash[_ADDRESS] = f"{folder}/forks"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(session.stash[_ADDRESS])
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("fork_server.py"), str(listener.fileno())],
                env={**os.environ, "OMP_NUM_THREADS": "1"},  # threads do not survive a fork either
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        with server:
            try:
                return (yield)
            finally:
                server.kill()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Before the fixtures, since a Ray node hands its own variables to its workers."""
    os.environ.pop(SERVER, None)
    if _ADDRESS in item.session.stash and not any(name in item.nodeid for name in COLD):
        os.environ.update({SERVER: item.session.stash[_ADDRESS], PREFIX: sys.prefix})
