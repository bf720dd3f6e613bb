"""Reading a checkpoint's pickles without running their code, and without loading their tensors.

They hold Megatron's arguments, its enums and whatever else a training script added, so no list of allowed
classes would do. `torch.load(weights_only=True)` also refuses protocol 4, in which MindSpeed-LLM writes.
"""

from __future__ import annotations

import pickle
import struct
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from rl_core.errors import InputError

_STORAGES = {"FloatStorage": torch.float32, "BFloat16Storage": torch.bfloat16, "HalfStorage": torch.float16}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in _STORAGES.values()}
_TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_npu_tensor")
_ZIP_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the two fields that follow it


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"model.path: {path} is missing or damaged: {cause}") from error


class Inert:
    """Takes the place of any class or function that a pickle names. It keeps an object's state."""

    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __call__(self, *args: object) -> Inert:
        return Inert()

    def _drop(self, *items: object) -> None:
        """For subclasses of lists, sets and dicts."""

    __setitem__ = append = extend = add = _drop


@dataclass(frozen=True)
class FileTensor:
    """A tensor in a file of `torch.save`."""

    path: Path
    dtype: torch.dtype
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0

    def read(self) -> Tensor:
        """Only its own bytes are read: the distributed optimiser keeps all parameters in one storage."""
        data = torch.empty(self.nbytes, dtype=torch.uint8)
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(data.numpy().data) != len(data):
                raise EOFError("it ends early")
            return data.view(self.dtype).as_strided(self.shape, self.strides)


class _Unpickler(pickle.Unpickler):
    """It imports nothing. Each stand-in is new, since a pickle can set attributes on what it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "collections" and name in ("OrderedDict", "defaultdict"):
            return OrderedDict if name == "OrderedDict" else defaultdict
        if module == "torch" and (known := {"Size": tuple, **_STORAGES, **_DTYPES}.get(name)):
            return known
        return type("Inert", (Inert,), {})


class _ArchiveUnpickler(_Unpickler):
    def __init__(self, pickled: IO[bytes], path: Path, locate: Callable[[str], tuple[int, int]]) -> None:
        super().__init__(pickled, encoding="utf-8")
        self._path, self._locate = path, locate

    def persistent_load(self, identifier: Any) -> Any:
        _, dtype, key, *_ = identifier
        return dtype, key

    def find_class(self, module: str, name: str) -> Any:
        if name in _TENSOR_BUILDERS:
            return lambda *arguments: self._tensor(*arguments[:4])
        if name in ("_rebuild_parameter", "_rebuild_parameter_with_state"):
            return lambda data, *rest: data
        if name == "_rebuild_from_type_v2":  # a tensor with attributes
            return lambda build, kind, arguments, state: build(*arguments)
        return super().find_class(module, name)

    def _tensor(self, storage: Any, offset: int, shape: Any, strides: Any) -> FileTensor | Inert:
        dtype, key = storage
        if not isinstance(dtype, torch.dtype):
            return Inert()
        start, size = self._locate(key)
        skipped = offset * dtype.itemsize
        tensor = FileTensor(self._path, dtype, start + skipped, tuple(shape), tuple(strides))
        if min((offset, *shape, *strides)) < 0 or skipped + tensor.nbytes > size:
            raise ValueError("a tensor lies outside its storage")
        return tensor


def read_pickle(path: Path) -> Any:
    with reading(path), path.open("rb") as file:
        return _Unpickler(file).load()


def read_archive(path: Path) -> Any:
    """A file of `torch.save`, with `FileTensor` for its float tensors and `Inert` for other objects."""
    with reading(path), path.open("rb") as file, zipfile.ZipFile(path) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def locate(key: str) -> tuple[int, int]:
            member = members[f"data/{key}"]
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("its tensors are compressed, which torch.save never does")
            file.seek(member.header_offset)
            header = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            return member.header_offset + header, member.file_size

        with archive.open(members["data.pkl"]) as pickled:
            return _ArchiveUnpickler(pickled, path, locate).load()
