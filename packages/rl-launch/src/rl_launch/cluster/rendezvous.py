"""How a run's processes find each other: through one key-value store, which the actor's first rank holds."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from rl_core.device import Device


@dataclass(frozen=True)
class Address:
    host: str
    port: int


def open_store(host: str, timeout: timedelta) -> tuple[dist.TCPStore, Address]:
    """It listens on `host` alone, and on a port that was free: left to itself, it takes every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, Address(host, port)


class Rendezvous:
    def __init__(self, address: Address, device: Device, timeout: timedelta) -> None:
        self._store = dist.TCPStore(address.host, address.port, timeout=timeout)
        self.device, self.timeout = device, timeout

    def store(self, name: str) -> dist.Store:
        return dist.PrefixStore(name, self._store)

    def join_world(self, name: str, rank: int, size: int) -> None:
        """Make the processes that give this name torch.distributed's default group."""
        backend = self.device.collective_backend
        dist.init_process_group(
            backend, store=self.store(name), rank=rank, world_size=size, timeout=self.timeout
        )

    def group(self, name: str, members: Sequence[object], me: object) -> dist.ProcessGroup:
        """A group of any processes, in any worlds. Only its members call this."""
        return self.device.process_group(self.store(name), members.index(me), len(members), self.timeout)
