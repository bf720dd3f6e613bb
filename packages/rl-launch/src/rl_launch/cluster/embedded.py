"""A Ray of this run's own, which listens on loopback and connects to nothing else.

In Ray 2.61 a plain `ray.init()` finds its address by way of a public DNS server, and its API server asks a
cloud metadata address where it runs, even with the dashboard and usage statistics off. No option turns the
API server off, so `on_loopback` keeps it from starting.
"""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services

from rl_core.processes import kill_with_folder, scratch_folder

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address loopback
    "RAY_USAGE_STATS_ENABLED": "0",
}
_MAX_TEMP_PATH = 18  # characters; Ray nests its sockets deeply in it, and socket paths are limited


@contextmanager
def on_loopback() -> Iterator[None]:
    """Make the Ray nodes that start in this block use only loopback."""
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # read when Ray was imported
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    """Run a one-node Ray with `cpus` CPUs and this machine's accelerators for the duration of the block."""
    with (
        scratch_folder(None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH else "/tmp") as folder,
        mock.patch.dict(os.environ, _temporary_files_in(folder)),
        on_loopback(),
        mock.patch.object(
            services, "ConsolePopen", partial(_start_in_new_session, services.ConsolePopen, folder)
        ),
    ):
        try:
            ray.init(address="local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
            yield
        finally:
            ray.shutdown()


def _start_in_new_session(start: Any, folder: Path, *arguments: Any, **options: Any) -> Any:
    """Start a Ray process in its own session, so that a SIGTERM to our process group leaves time to save.

    Linux kills that process when we die, but not its children: Ray's agents would stay for over a minute. So
    the whole session is killed with the scratch folder.
    """
    if sys.platform != "linux":
        return start(*arguments, **options)
    process = start(*arguments, **options, start_new_session=True)
    kill_with_folder(folder, process.pid)
    return process


def _temporary_files_in(folder: Path) -> dict[str, str]:
    """Variables that put temporary files in `folder`, since Ray and killed workers leave theirs behind."""
    compiled = Path(
        tempfile.gettempdir(), f"torchinductor_{os.getuid()}"
    )  # the compiler's cache should persist
    defaults = {"TORCHINDUCTOR_CACHE_DIR": str(compiled), "RAY_TMPDIR": str(folder)}
    return {**defaults, **os.environ, "TMPDIR": str(folder)}
