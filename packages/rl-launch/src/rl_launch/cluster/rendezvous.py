"""The key-value store through which a run's processes find each other.

On a cluster, the actor's first rank serves it over TCP. On one machine it is a file, because torch's TCP
store looks up its clients' names in DNS, even on loopback.
"""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from rl_core.device import Device


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int


Address = Endpoint | Path


def interface_of(host: str) -> str | None:
    """The network interface with this address. gloo's default follows the host name, often to loopback."""
    found = psutil.net_if_addrs().items()
    return next((name for name, addresses in found if any(a.address == host for a in addresses)), None)


def serve_store(host: str, timeout: timedelta) -> tuple[Store, Endpoint]:
    """Serve a TCP store on a free port of `host` only. By default, torch would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, Endpoint(host, port)


class Rendezvous:
    def __init__(self, address: Address, device: Device, timeout: timedelta) -> None:
        self.device, self.timeout = device, timeout
        self._store: Store
        if isinstance(address, Endpoint):
            self._store = TCPStore(address.host, address.port, timeout=timeout)
        else:
            self._store = FileStore(str(address), -1)
            self._store.set_timeout(timeout)

    def store(self, name: str) -> Store:
        return PrefixStore(name, self._store)

    def join_world(self, name: str, rank: int, size: int) -> None:
        """Initialise torch.distributed's default group with the processes that give the same name."""
        backend = self.device.collective_backend
        dist.init_process_group(
            backend, store=self.store(name), rank=rank, world_size=size, timeout=self.timeout
        )

    def group(self, name: str, members: Sequence[object], me: object) -> dist.ProcessGroup:
        """Create a process group, whose members may be in different worlds. Only the members call this."""
        return self.device.process_group(self.store(name), members.index(me), len(members), self.timeout)
