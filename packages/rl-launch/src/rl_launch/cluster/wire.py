"""A batch as a JSON header and raw buffers, one per column. Nothing is pickled."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_core.records import Batch, Ragged

Header = dict[str, Any]


def encode(batch: Batch) -> tuple[Header, list[Tensor]]:
    """The buffers are uint8. A column that a group shares is in its buffer once per group."""
    leaders = [places[0] for places in batch.members().values()]
    columns, buffers = [], []
    for name, column in batch.columns.items():
        sent = column.take(leaders) if name in batch.shared else column
        values = sent.values.contiguous()
        columns.append(
            {
                "name": name,
                "shared": name in batch.shared,
                "dtype": str(values.dtype).removeprefix("torch."),
                "shape": list(values.shape),
                "lengths": sent.lengths,
            }
        )
        buffers.append(values.as_strided([values.numel()], [1]).view(torch.uint8))
    return {"ids": list(batch.ids), "groups": list(batch.groups), "columns": columns}, buffers


def buffer_bytes(header: Header) -> list[int]:
    return [math.prod(column["shape"]) * _dtype(column).itemsize for column in header["columns"]]


def decode(header: Header, buffers: Sequence[Tensor]) -> Batch:
    place_of = {group: place for place, group in enumerate(dict.fromkeys(header["groups"]))}
    columns = {}
    for column, buffer in zip(header["columns"], buffers, strict=True):
        # A copy, since a buffer need not be aligned for its dtype.
        values = torch.empty(math.prod(column["shape"]), dtype=_dtype(column))
        values.view(torch.uint8).copy_(buffer)
        ragged = Ragged(values.view(column["shape"]), column["lengths"])
        columns[column["name"]] = (
            ragged.take([place_of[g] for g in header["groups"]]) if column["shared"] else ragged
        )
    shared = frozenset(column["name"] for column in header["columns"] if column["shared"])
    return Batch(header["ids"], header["groups"], columns, shared)


def _dtype(column: dict[str, Any]) -> torch.dtype:
    dtype = getattr(torch, column["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"column {column['name']} has the unknown dtype {column['dtype']}")
    return dtype
