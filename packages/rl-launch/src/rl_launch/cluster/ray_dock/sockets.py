"""Calls over Unix sockets between one user's processes, passing shared memory by descriptor. Linux only.

A call through Ray costs over a millisecond of CPU time, and one through a Unix socket a tenth of that. The
socket cannot be reached from the network, and each end checks the peer's user id before it reads.
"""

from __future__ import annotations

import io
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rl_launch.cluster.ray_dock.shared_memory import SharedBuffer

AVAILABLE = sys.platform == "linux"
MAX_BUFFERS = 200  # in one message; the kernel passes up to 253 descriptors
_HEADER = struct.Struct("QQ")  # a message's bytes and descriptors
_CREDENTIALS = struct.Struct("iII")  # process, user, group
_UNMAPPED = 65534  # inside a user namespace, the kernel gives this id to every user from outside it


def serve(name: str, answer: Callable[[Any], Any]) -> None:
    """Reply to each connection's messages in a separate thread, until this process ends."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{name}")  # an abstract address, which leaves no file behind
    listener.listen(socket.SOMAXCONN)

    def handle(connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while True:
                send(connection, answer(receive(connection)))

    def accept() -> None:
        with listener:  # if this fails, callers are refused rather than left waiting
            while True:
                connection, _ = listener.accept()
                if _is_same_user(connection):
                    threading.Thread(target=handle, args=(connection,), daemon=True).start()
                else:
                    connection.close()

    threading.Thread(target=accept, daemon=True).start()


def connect(name: str) -> socket.socket | None:
    """Return None if no process of this user serves that name."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    if connection.connect_ex(f"\0{name}") == 0 and _is_same_user(connection):
        return connection
    connection.close()
    return None


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(credentials)[1]
    return user == os.geteuid() and user != _UNMAPPED


def send(connection: socket.socket, message: object) -> None:
    body = io.BytesIO()
    pickler = _BufferPickler(body)
    pickler.dump(message)
    socket.send_fds(connection, [_HEADER.pack(body.tell(), len(pickler.descriptors))], pickler.descriptors)
    connection.sendall(body.getbuffer())


def receive(connection: socket.socket) -> Any:
    header, descriptors, _, _ = socket.recv_fds(connection, _HEADER.size, MAX_BUFFERS)
    buffers = [SharedBuffer(descriptor) for descriptor in descriptors]
    size, count = _HEADER.unpack(header + _read(connection, _HEADER.size - len(header)))
    if len(buffers) < count:
        raise OSError("too many open files; raise `ulimit -n`")
    return _BufferUnpickler(io.BytesIO(_read(connection, size)), buffers).load()


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := connection.recv_into(rest)):
            raise ConnectionError("its process died, or ran out of file descriptors")
        rest = rest[count:]
    return data


class _BufferPickler(pickle.Pickler):
    """Replaces each `SharedBuffer` by an index into the descriptors that are sent with the message."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.descriptors: list[int] = []

    def reducer_override(self, item: object) -> Any:
        if not isinstance(item, SharedBuffer):
            return NotImplemented
        self.descriptors.append(item.descriptor)
        return SharedBuffer, (len(self.descriptors) - 1,)


class _BufferUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: Sequence[SharedBuffer]) -> None:
        super().__init__(file)
        self._buffers = buffers

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._buffers.__getitem__ if found is SharedBuffer else found
