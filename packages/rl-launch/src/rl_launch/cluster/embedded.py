"""A Ray of this run's own, which listens on loopback and connects to nothing else.

In Ray 2.61 a plain `ray.init()` finds its address by way of a public DNS server, and its API server asks a
cloud metadata address where it runs, even with the dashboard and usage statistics off. No option turns the
API server off, so `on_loopback` keeps it from starting.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services

from rl_launch.cluster.scratch import cleared_up

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: this node's address is loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}
_LONGEST_FOLDER = 18  # characters; Ray's sockets lie deep within it, and their paths are limited


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that this process starts meanwhile stay on this machine."""
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    """Start a one-node Ray that offers `cpus`, and this machine's accelerators; stop it on the way out."""
    with (
        cleared_up(None if len(tempfile.gettempdir()) <= _LONGEST_FOLDER else "/tmp") as (folder, adopt),
        mock.patch.dict(os.environ, _temporary_files_in(folder)),
        on_loopback(),
        mock.patch.object(services, "ConsolePopen", partial(_start_apart, services.ConsolePopen, adopt)),
    ):
        try:
            ray.init(address="local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()


def _start_apart(start: Any, adopt: Callable[[int], object], *arguments: Any, **options: Any) -> Any:
    """In a session of its own, so that a SIGTERM to our process group leaves time to save.

    Linux ends it with us, but not what it has started: Ray's agents would stay for over a minute.
    """
    if sys.platform != "linux":
        return start(*arguments, **options)
    process = start(*arguments, **options, start_new_session=True)
    adopt(process.pid)
    return process


def _temporary_files_in(folder: Path) -> dict[str, str]:
    """Ray never removes its sockets and logs, and a worker is killed before it can remove anything."""
    compiled = Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")  # which is worth keeping
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(compiled), "RAY_TMPDIR": str(folder)}
    return {**defaults, **os.environ, "TMPDIR": str(folder)}
