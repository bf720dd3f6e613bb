"""Sending a batch from the rank that claimed it to the rest of its model-parallel group."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import zmq
from numpy.typing import NDArray

from rl_core.records import Batch, Ragged
from rl_launch.cluster.rendezvous import Rendezvous
from rl_launch.cluster.serialization import pack, unpack
from rl_launch.workers.pool import ContactLost


class ReplicaChannel:
    """Sends a header over ZeroMQ. The values go with it, or in one broadcast from `broadcast_bytes` up.

    The leader has one PUSH socket per follower. Unlike PUB, PUSH queues messages until the follower connects.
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
        header, body = (None, bytearray()) if batch is None else _encode(batch)
        large = self._is_large(len(body))
        frames = [json.dumps(header).encode(), b"" if large else body]
        for socket in self._sockets:
            socket.send_multipart(frames)
        if large:
            self._group.broadcast(torch.frombuffer(body, dtype=torch.uint8).to(self._device), 0).wait()

    def _receive(self) -> Batch | None:
        first, body = self._sockets[0].recv_multipart()
        if (header := json.loads(first)) is None:
            return None
        if not self._is_large(header["bytes"]):
            return _decode(header, np.frombuffer(bytearray(body), np.uint8))
        flat = torch.empty(header["bytes"], dtype=torch.uint8, device=self._device)
        self._group.broadcast(flat, 0).wait()
        return _decode(header, flat.cpu().numpy())

    def _is_large(self, size: int) -> bool:
        return size >= max(1, self._broadcast_bytes)


def _encode(batch: Batch) -> tuple[dict[str, Any], bytearray]:
    """Return a JSON header and the values. Nothing is pickled, and shared columns go once per group."""
    first_rows = [rows[0] for rows in batch.members().values()]
    columns = {
        name: column.take(first_rows) if name in batch.shared else column
        for name, column in batch.columns.items()
    }
    index, parts = pack({name: column.values for name, column in columns.items()})
    body = bytearray().join(part.data for part in parts)
    header = {
        "ids": list(batch.ids),
        "groups": list(batch.groups),
        "shared": list(batch.shared),
        "lengths": {name: column.lengths for name, column in columns.items()},
        "index": index,
        "bytes": len(body),
    }
    return header, body


def _decode(header: dict[str, Any], body: NDArray[np.uint8]) -> Batch:
    group_index = {group: index for index, group in enumerate(dict.fromkeys(header["groups"]))}
    columns = {}
    for name, values in unpack(header["index"], body).items():
        columns[name] = Ragged(values, header["lengths"][name])
        if name in header["shared"]:
            columns[name] = columns[name].take([group_index[group] for group in header["groups"]])
    return Batch(header["ids"], header["groups"], columns, frozenset(header["shared"]))
