"""From the rank that claims a batch to the rest of its model-parallel group."""

import json
from collections.abc import Sequence

import torch
import zmq
from torch import Tensor

from rl_core.records import Batch
from rl_launch.cluster import wire
from rl_launch.cluster.calls import ContactLost
from rl_launch.cluster.rendezvous import Rendezvous


class ReplicaChannel:
    """A header goes over ZeroMQ. The buffers follow it, or from `broadcast_bytes` go in one collective.

    Each follower has a PUSH socket of its own at the leader. Unlike PUB, that keeps what is sent until the
    follower is there to take it.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        name: str,
        ranks: Sequence[int],
        rank: int,
        host: str,
        broadcast_bytes: int,
    ) -> None:
        self.leads = rank == ranks[0]
        self._leader, self._broadcast_bytes = ranks[0], broadcast_bytes
        self._device, self._timeout = rendezvous.device.torch, rendezvous.timeout
        store = rendezvous.store(f"{name}/sockets")
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._sockets = [
            context.socket(zmq.PUSH if self.leads else zmq.PULL)
            for _ in (ranks[1:] if self.leads else [rank])
        ]
        for socket in self._sockets:
            socket.ipv6, socket.linger = ":" in host, 0
            socket.sndtimeo = socket.rcvtimeo = int(self._timeout.total_seconds() * 1000)
        if self.leads:
            for socket, follower in zip(self._sockets, ranks[1:], strict=True):
                socket.connect(store.get(str(follower)).decode())
        else:
            self._sockets[0].bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
            store.set(str(rank), self._sockets[0].getsockopt_string(zmq.LAST_ENDPOINT))
        self._group = rendezvous.group(f"{name}/collective", ranks, rank)

    def share(self, batch: Batch | None) -> Batch | None:
        try:
            if not self.leads:
                return self._receive()
            self._send(batch)
        except zmq.Again:
            waited = f"{self._timeout.total_seconds():g} s"
            raise ContactLost(
                f"no batch passed from rank {self._leader} to its replica in {waited}"
            ) from None
        return batch

    def _send(self, batch: Batch | None) -> None:
        header, buffers = (None, []) if batch is None else wire.encode(batch)
        large = header is not None and self._is_large(header)
        frames = [memoryview(json.dumps(header).encode())]
        frames += [] if large else [buffer.numpy().data for buffer in buffers]
        for socket in self._sockets:
            socket.send_multipart(frames)
        if large:
            self._group.broadcast(torch.cat(buffers).to(self._device), 0).wait()

    def _receive(self) -> Batch | None:
        first, *frames = self._sockets[0].recv_multipart()
        if (header := json.loads(first)) is None:
            return None
        if not self._is_large(header):
            return wire.decode(header, [_as_tensor(frame) for frame in frames])
        sizes = wire.buffer_bytes(header)
        flat = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        self._group.broadcast(flat, 0).wait()
        return wire.decode(header, flat.cpu().split_with_sizes(sizes))

    def _is_large(self, header: wire.Header) -> bool:
        return sum(wire.buffer_bytes(header)) >= max(1, self._broadcast_bytes)


def _as_tensor(frame: bytes) -> Tensor:
    return (
        torch.frombuffer(bytearray(frame), dtype=torch.uint8) if frame else torch.empty(0, dtype=torch.uint8)
    )
