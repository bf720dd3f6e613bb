"""The `torch_dist` format: whole tensors in chunks. Layers and experts may be stacked on leading axes."""

import io
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.errors import InputError
from rl_megatron.megatron_lm.contents import Contents, Piece, arguments_in, is_left_out
from rl_megatron.megatron_lm.pickles import read_archive, read_pickle, reading
from rl_megatron.stored import INDEX

_TRAINING_STATE = re.compile(r"(chained_\d+\.)*(optimizer|opt_param_scheduler|rng_state|rerun_state)")
_IN_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(?:(mlp\.experts\.)experts\.(?:(\d+)\.)?)?(.*)")


@dataclass(frozen=True)
class _Chunk:
    path: Path
    start: int  # in bytes
    length: int
    offset: tuple[int, ...]
    size: tuple[int, ...]

    def load(self) -> Tensor:
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.start)
            data = io.BytesIO(file.read(self.length))
            values: Tensor = torch.load(data, map_location="cpu", weights_only=True).view(self.size)
            return values


class _Reader:
    """It keeps the last tensor's chunks, since one chunk may hold all of a rank's experts."""

    def __init__(self) -> None:
        self._loaded: dict[_Chunk, Tensor] = {}

    def read(
        self, chunks: list[_Chunk], index: tuple[int, ...], shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """The tensor at `index` of the leading axes."""
        self._loaded = {chunk: self._loaded[chunk] for chunk in chunks if chunk in self._loaded}
        whole, leading = torch.empty(shape, dtype=dtype), len(index)
        for chunk in chunks:
            if chunk not in self._loaded:
                self._loaded[chunk] = chunk.load()
            spans = zip(chunk.offset[leading:], chunk.size[leading:], strict=True)
            within = tuple(at - first for at, first in zip(index, chunk.offset, strict=False))
            whole[tuple(slice(first, first + size) for first, size in spans)] = self._loaded[chunk][within]
        return whole


def read_torch_dist(folder: Path) -> Contents:
    index, reader = read_pickle(folder / INDEX), _Reader()
    tensors: dict[str, Piece] = {}
    with reading(folder / INDEX):
        entries, places = index.state["state_dict_metadata"], index.state["storage_data"]
        entries = {key: entry.state for key, entry in entries.items() if _is_weight(key, entry.state)}
        chunks = _chunks(folder, entries, places)
        for key, entry in entries.items():
            name, leading = _name(key.removeprefix("module."))
            size, dtype = entry["size"], _dtype(entry["properties"].state)
            if not isinstance(dtype, torch.dtype):
                raise InputError(f"model.path: {key} in {folder} is not float32, bfloat16 or float16")
            by_index = defaultdict(list)
            for chunk in chunks[key]:
                spans = zip(chunk.offset[:leading], chunk.size, strict=False)
                for at in product(*(range(first, first + count) for first, count in spans)):
                    by_index[at].append(chunk)
            for at, own in by_index.items():
                if sum(math.prod(chunk.size[leading:]) for chunk in own) != math.prod(
                    shape := size[leading:]
                ):
                    raise ValueError(f"it lacks a part of {key}")
                tensors[name.format(*at)] = Piece(shape, dtype, partial(reader.read, own, at, shape, dtype))
    arguments = {}
    if (common := folder / "common.pt").is_file():
        with reading(common):
            arguments = dict(arguments_in(read_archive(common)))
    return Contents({name: [piece] for name, piece in _with_halves_joined(tensors).items()}, arguments)


def _is_weight(key: str, entry: dict[str, Any] | None) -> bool:
    """An entry without chunks is a pickled object."""
    is_tensor = entry is not None and "chunks" in entry
    return is_tensor and not _TRAINING_STATE.match(key) and not is_left_out(key.removeprefix("module."))


def _dtype(properties: Any) -> Any:
    return properties["dtype"] if isinstance(properties, dict) else properties[0]


def _chunks(folder: Path, entries: dict[str, Any], places: dict[Any, Any]) -> dict[str, list[_Chunk]]:
    located = {(key.state["fqn"], key.state.get("offset")): place.state for key, place in places.items()}
    chunks, ends = defaultdict(list), defaultdict[Path, int](int)
    for key, entry in entries.items():
        for offset, size in {
            chunk.state["offsets"]: chunk.state["sizes"] for chunk in entry["chunks"]
        }.items():
            place = located[key, offset]
            path = folder / Path(place["relative_path"]).name
            chunks[key].append(_Chunk(path, place["offset"], place["length"], offset, size))
            ends[path] = max(ends[path], place["offset"] + place["length"])
    for path, end in ends.items():
        with reading(path):
            if path.stat().st_size < end:
                raise EOFError("it ends early")
    return chunks


def _name(key: str) -> tuple[str, int]:
    """A format for a tensor's name, with a field for each leading axis, and the number of those."""
    key = key.replace("{", "{{").replace("}", "}}")
    if not (found := _IN_LAYER.fullmatch(key)):
        return key, 0
    layer, experts, expert, rest = found.groups()
    within = f"{experts}{expert or '{}'}.{rest}" if experts else rest
    return f"decoder.layers.{layer or '{}'}.{within}", (not layer) + bool(experts and not expert)


def _with_halves_joined(tensors: dict[str, Piece]) -> dict[str, Piece]:
    """With `singleton_local_shards`, a gated layer is two tensors, whose names end in `_w` and `_v`."""

    def join(gate: Piece, up: Piece) -> Tensor:
        return torch.cat([gate.read(), up.read()])

    for name in [name.removesuffix("_w") for name in tensors if name.endswith("_w")]:
        gate, up = tensors[f"{name}_w"], tensors.get(f"{name}_v")
        if up and up.shape == gate.shape:
            del tensors[f"{name}_w"], tensors[f"{name}_v"]
            tensors[name] = Piece((2 * gate.shape[0], *gate.shape[1:]), gate.dtype, partial(join, gate, up))
    return tensors
