"""Reusable shared memory, backed by anonymous files (memfd). Linux only.

Faulting in new pages costs several times more than copying into them, so buffers are reused. Each reader gets
a descriptor with a shared lock. The kernel holds the lock until the descriptor is closed and unmapped, even
if the reader is killed, so a buffer without locks is safe to overwrite.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_SPARES, MAX_SPARE_BYTES = 256, 2 * 2**30

# Python's own mmap holds a descriptor open for as long as each mapping lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Mapping:
    """A memory mapping. Arrays keep it as their base, so it is unmapped when the last of them is freed."""

    def __init__(self, start: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, False)}
        weakref.finalize(self, _libc.munmap, start, size).atexit = False


class SharedBuffer:
    """One anonymous file. The kernel frees it when the last process that holds it closes it or dies."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, parts: Sequence[NDArray[np.uint8]], spare: SharedBuffer | None = None) -> SharedBuffer:
        """Write the parts one after another into `spare`, or into a new buffer."""
        buffer = spare if isinstance(spare, SharedBuffer) else cls(os.memfd_create("dock"))
        with open(buffer.descriptor, "r+b", closefd=False) as file:
            file.seek(0)
            file.writelines(part.data for part in parts)
            file.truncate()
        return buffer

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def lend(self) -> SharedBuffer:
        """Open a locked, read-only descriptor for a reader."""
        lent = SharedBuffer(os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY))
        fcntl.flock(lent.descriptor, fcntl.LOCK_SH)
        return lent

    def is_lent(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def view(self) -> NDArray[np.uint8]:
        """Map the buffer copy-on-write, so that a reader's writes change only its own view."""
        size = self.size
        start = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, self.descriptor, 0)
        if start == -1:
            raise OSError(ctypes.get_errno(), "cannot map a chunk of the dock")
        return np.asarray(_Mapping(start, size))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an array. Only the dock's sockets can pass the descriptor itself."""
        return np.asarray, (self.view(),)


class BufferPool:
    """Buffers of freed chunks, kept for reuse. When there are too many, the oldest are dropped."""

    def __init__(self) -> None:
        self._sizes: dict[SharedBuffer, int] = {}

    def add(self, buffer: SharedBuffer) -> None:
        self._sizes[buffer] = buffer.size
        while len(self._sizes) > MAX_SPARES or sum(self._sizes.values()) > MAX_SPARE_BYTES:
            del self._sizes[next(iter(self._sizes))]

    def take(self, size: int) -> SharedBuffer | None:
        """Return the unused buffer closest in size. Those tried that a reader still holds are dropped."""
        for buffer in sorted(self._sizes, key=lambda buffer: abs(self._sizes[buffer] - size)):
            del self._sizes[buffer]
            if not buffer.is_lent():
                return buffer
        return None
