"""Shared memory through which CPU ranks of one host pass weights, in place of the process group's sockets.

An inbox is an anonymous file (memfd, Linux only). It has no name in /dev/shm and does not count against that
folder's size, and the kernel frees it with the last process that maps it, even after a kill.
"""

from __future__ import annotations

import mmap
import os
import secrets
import socket
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from rl_core.errors import warn_once
from rl_core.weights.collectives import Peers


class Inboxes(NamedTuple):
    """What one rank has mapped. A pair of ranks that is not listed here uses the process group."""

    of: dict[int, Tensor]
    """By rank, the bytes of each inbox that this rank writes to, and of its own if it has `senders`."""
    senders: frozenset[int]
    """The ranks that write to this rank's inbox."""
    in_use: bool
    """Whether any rank writes to any inbox."""


NO_INBOXES = Inboxes({}, frozenset(), in_use=False)


def open_inboxes(peers: Peers, nbytes: int, receivers: Collection[int]) -> Inboxes:
    """Collective. Make an inbox of `nbytes`, and map those of the `receivers` that can be reached."""
    token = secrets.randbits(63)
    with ExitStack() as descriptors:
        descriptor, own = _create(token, nbytes, descriptors)
        addresses = peers.gather(os.getpid(), descriptor, token)
        mapped = {rank: inbox for rank in receivers if (inbox := _attach(*addresses[rank])) is not None}
        answers = peers.swap([(rank in mapped, len(mapped)) for rank in range(peers.size)])
    senders = frozenset(rank for rank, (writes, _) in enumerate(answers) if writes)
    if senders and own is not None:
        mapped[peers.rank] = own
    return Inboxes(mapped, senders, in_use=any(count for _, count in answers))


def _name(token: int) -> str:
    """With the host's name, so that nodes which merely see each other's processes stay apart."""
    return f"dockrl-weights-{socket.gethostname()}-{token}"


def _create(token: int, nbytes: int, descriptors: ExitStack) -> tuple[int, Tensor | None]:
    if not nbytes or not hasattr(os, "memfd_create"):
        return -1, None
    try:
        descriptor = os.memfd_create(_name(token))
        descriptors.callback(os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        return descriptor, _map(descriptor)
    except OSError as error:  # such as a limit on the size of files
        warn_once(f"Weights travel over sockets, which is slower, since shared memory was refused: {error}")
        return -1, None


def _attach(process: int, descriptor: int, token: int) -> Tensor | None:
    """None if the owner is on another host, in another process namespace, or has no inbox."""
    path = Path(f"/proc/{process}/fd/{descriptor}")
    try:
        # Elsewhere the same numbers may name an unrelated file, which must not be opened.
        if path.readlink() != Path(f"/memfd:{_name(token)} (deleted)"):
            return None
        with path.open("r+b") as file:
            return _map(file.fileno())
    except OSError:
        return None


def _map(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)
