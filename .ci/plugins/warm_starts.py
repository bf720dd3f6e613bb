"""A pytest plugin: the programs that tests start most often start with their imports done.

They are forks: of Ray's processes, scorers, tool servers, `rl_launch train`, and others that sitecustomize.py
lists. Imports are otherwise half the time of a tiny run, and most of the time of one on Ray. The tests do not
know of this, and pass without it. It needs this folder on PYTHONPATH, for sitecustomize.py.
"""

import gc
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from sitecustomize import PREFIX, SERVERS

# These get new interpreters, whose import order, hash seeds, memory and process groups are a user's.
COLD = [
    "test_ray_dock.py",
    "test_doctor_survey.py",
    "test_two_workers_on_an_embedded_ray_connect_to_nothing_outside",
    "test_sigterm_to_the_process_group_saves",
    "test_ppo_on_megatron_at_tensor_parallel_2",
    "test_a_converted_file_trains_on_megatron_and_vllm",
]
_FOLDER = pytest.StashKey[str]()


def _can_fork() -> bool:
    """An accelerator's driver does not survive a fork."""
    devices = [*Path("/dev").glob("nvidia[0-9]*"), *Path("/dev").glob("davinci[0-9]*")]
    return sys.platform == "linux" and not devices


@contextmanager
def _serving(folder: str, name: str, *options: str) -> Iterator[None]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/{name}")
        listener.listen()
        program = [Path(__file__).with_name("fork_server.py"), name, str(listener.fileno())]
        server = subprocess.Popen(
            [sys.executable, *options, *program],
            # Threads do not survive a fork either. The Hub's library reads its variables only on import.
            env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
        )
    with server:
        try:
            yield
        finally:
            server.kill()


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Iterator[object]:
    gc.freeze()  # or each full collection would go through the libraries' objects, for half a second
    if not _can_fork() or not session.items or session.config.option.collectonly:
        return (yield)
    with tempfile.TemporaryDirectory() as folder, _serving(folder, "plain", "-u"), _serving(folder, "torch"):
        session.stash[_FOLDER] = folder
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Before the fixtures, since a Ray node hands its own variables to its workers."""
    os.environ.pop(SERVERS, None)
    if _FOLDER in item.session.stash and not any(name in item.nodeid for name in COLD):
        os.environ.update({SERVERS: item.session.stash[_FOLDER], PREFIX: sys.prefix})
