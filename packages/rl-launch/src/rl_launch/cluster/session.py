"""The driver's connection to Ray: a running cluster, or an embedded Ray that uses only loopback.

In Ray 2.61 a plain `ray.init()` finds its address by way of a public DNS server, and its API server asks a
cloud metadata address where it runs, even with the dashboard and usage statistics off. No option turns the
API server off, so `on_loopback` keeps it from starting.
"""

import logging
import os
import socket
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
from ray.exceptions import AuthenticationError

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_core.processes import kill_with_folder, scratch_folder
from rl_launch.cluster.placement import RESOURCES
from rl_launch.cluster.worker_groups import devices_needed
from rl_launch.config import Config

_CONNECT_SECONDS = 10


@contextmanager
def ray_session(config: Config) -> Iterator[DeviceKind]:
    """Start an embedded Ray or join `cluster.address`. Yields the workers' kind of device."""
    cluster = config.cluster
    if cluster.address is None:
        if ray.is_initialized():
            raise InputError(
                "this process is connected to Ray already: set cluster.address to auto to use it"
            )
        # Each worker reserves one CPU. Oversubscribe a smaller machine, so that any layout can be tried.
        with embedded_ray(cpus=max(os.cpu_count() or 1, devices_needed(config))):
            yield Device.find(cluster.device).kind
        return
    with _joined(cluster.address):
        offered = ray.cluster_resources()
        found: list[DeviceKind] = [kind for kind, resource in RESOURCES.items() if offered.get(resource)]
        yield (found or ["cpu"])[0] if cluster.device == "auto" else cluster.device


@contextmanager
def _joined(address: str) -> Iterator[None]:
    """Join a cluster. Ray reads the token from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."""
    if ray.is_initialized():
        yield
        return
    try:
        try:
            if address != "auto":  # fail quickly, since Ray would retry for minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address=address, logging_level=logging.ERROR)
        except AuthenticationError as error:
            raise InputError(f"cluster.address: Ray at {address} wants a valid token. {error}") from None
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"cluster.address: cannot join Ray at {address} (HOST:PORT or auto): {error}"
            ) from None
        yield
    finally:
        ray.shutdown()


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
