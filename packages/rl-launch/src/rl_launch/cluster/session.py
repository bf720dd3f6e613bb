"""The driver's connection to Ray: its own, or a running cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.exceptions import AuthenticationError

from rl_core import InputError
from rl_core.device import Device, DeviceKind
from rl_launch.cluster.embedded import embedded_ray
from rl_launch.cluster.placement import RESOURCES
from rl_launch.cluster.teams import devices_needed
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
