"""Shared memory as a file without a name, which is written again once nobody reads it. Linux only.

Fresh pages cost several times the copy into them. To know when a file can be reused, each reader is lent a
locked descriptor: the kernel keeps the lock until that is closed and unmapped, however the reader ends.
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

MOST_SPARES, MOST_SPARE_BYTES = 256, 2 * 2**30

# Python's own mmap holds a descriptor open for as long as each mapping lives.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Mapping:
    """The base of every array over it, so that it lasts as long as they do."""

    def __init__(self, start: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, False)}
        weakref.finalize(self, _libc.munmap, start, size).atexit = False


class Pages:
    """The kernel frees them when the last holder lets go, or dies."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def of(cls, parts: Sequence[NDArray[np.uint8]], spare: Pages | None = None) -> Pages:
        pages = spare if isinstance(spare, Pages) else cls(os.memfd_create("dock"))
        with open(pages.descriptor, "r+b", closefd=False) as file:
            file.seek(0)
            file.writelines(part.data for part in parts)
            file.truncate()
        return pages

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def lend(self) -> Pages:
        lent = Pages(os.open(f"/proc/self/fd/{self.descriptor}", os.O_RDONLY))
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
        """A private mapping: a reader who writes changes only its own view."""
        size = self.size
        start = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, self.descriptor, 0)
        if start == -1:
            raise OSError(ctypes.get_errno(), "cannot map a chunk of the dock")
        return np.asarray(_Mapping(start, size))

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent in any other way than through the dock's sockets, they arrive as an array."""
        return np.asarray, (self.view(),)


class Spares:
    """Pages whose chunk was freed. The oldest go first."""

    def __init__(self) -> None:
        self._sizes: dict[Pages, int] = {}

    def add(self, pages: Pages) -> None:
        self._sizes[pages] = pages.size
        while len(self._sizes) > MOST_SPARES or sum(self._sizes.values()) > MOST_SPARE_BYTES:
            del self._sizes[next(iter(self._sizes))]

    def take(self, size: int) -> Pages | None:
        """The nearest in size. Any that a reader still holds is left to that reader."""
        for pages in sorted(self._sizes, key=lambda pages: abs(self._sizes[pages] - size)):
            del self._sizes[pages]
            if not pages.is_lent():
                return pages
        return None
