"""Master weights and Adam's state in Megatron's `torch_dist` format.

Tensors are keyed by their Hugging Face names and hold no padding, so any layout loads them, with either kind
of optimiser. Each rank writes and reads its own elements in place: nothing is gathered.
"""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from rl_core.adamw import check_all_read, read_steps
from rl_core.errors import InputError, RunError
from rl_core.hf_config import is_head
from rl_core.interfaces import StoredTensors
from rl_core.pending_save import PendingSave
from rl_core.records import Region, Shard
from rl_megatron.optimizer import ParameterSlice, TrainerOptimizer
from rl_megatron.stored import INDEX, StoredCheckpoint, read_index


def save(folder: Path, optimizer: TrainerOptimizer) -> None:
    """Collective. It replaces a checkpoint that is there."""
    _save(folder, optimizer, _PlainWriter(folder))


def begin_save(folder: Path, optimizer: TrainerOptimizer) -> PendingSave:
    """The collective part of `save`, which writes the index but no tensor."""
    _save(folder, optimizer, writer := _DeferringWriter(folder))
    return PendingSave(writer.tensors, writer.write)


def _save(folder: Path, optimizer: TrainerOptimizer, writer: "_PlainWriter") -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shards = list(_shards(slot for slot in optimizer.slots if slot.primary))
    if dist.get_rank() == 0:
        shards.append(_step_count(optimizer.steps))
        for pattern in ("metadata.json", INDEX, "common.pt", "*.distcp"):
            for stale in list(folder.glob(pattern)):
                stale.unlink()
    dist.barrier()
    try:
        dist_checkpointing.save(
            _by_key(shards), str(folder), _InProcessSave(writer), validate_access_integrity=False
        )
    except CheckpointException as error:
        raise RunError(f"cannot save to {folder}: {_first_cause(error)}") from error


def load(folder: Path, optimizer: TrainerOptimizer) -> None:
    """Collective."""
    steps = _step_count(0)
    shards = _after_tied_head(folder, list(_shards(optimizer.slots)))
    state = mcore_to_pyt_state_dict(_by_key([steps, *shards]), is_loading=True)
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)  # type: ignore[attr-defined]
    try:
        dcp.load(state, storage_reader=_SafeReader(folder), planner=planner)  # type: ignore[attr-defined]
    except CheckpointException as error:
        raise InputError(f"{folder} is damaged, or is another model's: {_first_cause(error)}") from error
    check_all_read(StoredCheckpoint(folder), _shards(slot for slot in optimizer.slots if slot.primary))
    optimizer.resume(int(steps.tensor))


def load_tensors(stored: StoredTensors, optimizer: TrainerOptimizer) -> None:
    """Collective. It reads the checkpoint of any backend."""
    for shard in _shards(optimizer.slots):
        stored.read_into(shard)
    check_all_read(stored, _shards(slot for slot in optimizer.slots if slot.primary))
    optimizer.resume(read_steps(stored))


def _after_tied_head(folder: Path, shards: list[Shard]) -> list[Shard]:
    """Load a head that the checkpoint had tied from the embedding's state, and return the other shards.

    Format 1 tied the head whenever the config said so, even if the model stored a different one.
    """
    names = read_index(folder).state_dict_metadata.keys()
    heads = {shard.region.name for shard in shards if is_head(shard.region.name)} - names
    embeddings = {name.partition("/")[0]: name for name in names if name.endswith(".embed_tokens.weight")}
    if not heads or not embeddings:
        return shards
    stored = StoredCheckpoint(folder)
    for shard in shards:
        if shard.region.name in heads:
            stored.read_into(shard.renamed(embeddings[shard.region.name.partition("/")[0]]))
    return [shard for shard in shards if shard.region.name not in heads]


def _step_count(steps: int) -> Shard:
    return Shard(Region.whole("step", (1,), torch.int64), torch.tensor([steps]))


def _shards(slots: Iterable[ParameterSlice]) -> Iterator[Shard]:
    for slot in slots:
        for kind, values in slot.state.items():
            for shard in slot.placed.shards(values, slot.start):
                yield shard.renamed(f"{kind}/{shard.region.name}")


def _by_key(shards: Iterable[Shard]) -> dict[str, list[ShardedTensor]]:
    by_key = defaultdict(list)
    for shard in shards:
        at = shard.region
        by_key[at.name].append(
            ShardedTensor(at.name, shard.tensor, at.dtype, at.size, at.shape, at.offset, None)
        )
    return dict(by_key)


def _first_cause(error: CheckpointException) -> BaseException:
    return error.failures[min(error.failures)][0]


class _InProcessSave(SaveShardedStrategy):  # type: ignore[misc]
    """Saves in this process. Megatron's strategy starts a lasting manager that imports `__main__` again."""

    def __init__(self, writer: "_PlainWriter") -> None:
        super().__init__("torch_dist", 1)
        self._writer = writer

    def save(self, sharded_state_dict: dict[str, list[ShardedTensor]], checkpoint_dir: str) -> None:
        dcp.save(  # type: ignore[attr-defined]
            mcore_to_pyt_state_dict(sharded_state_dict),
            storage_writer=self._writer,
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )


class _PlainWriter(dcp.FileSystemWriter):  # type: ignore[name-defined,misc]
    def storage_meta(self) -> None:
        """Omit the random id and the absolute path that torch would record."""


class _DeferringWriter(_PlainWriter):
    """Reports where each tensor is going to lie, so that the index needs no collective after the write."""

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        self._file = Path(self.path, f"{plan.storage_data.prefix}0.distcp")
        self.tensors: list[Tensor] = [planner.resolve_data(item) for item in plan.items]
        self._ends, results, start = list[int](), list[WriteResult](), 0
        for item, tensor in zip(plan.items, self.tensors, strict=True):
            length = _stored_bytes(tensor.shape, tensor.dtype)
            results.append(WriteResult(item.index, length, _StorageInfo(self._file.name, start, length)))
            self._ends.append(start := start + length)
        planned = torch.futures.Future[list[WriteResult]]()
        planned.set_result(results)
        return planned

    def write(self, tensors: Sequence[Tensor]) -> None:
        with self._file.open("wb") as file:
            for tensor, end in zip(tensors, self._ends, strict=True):
                try:
                    torch.save(_blank(tensor.shape, tensor.dtype).copy_(tensor.detach()), file)
                except RuntimeError as error:  # torch hides a full disk behind an error of its own
                    raise error.__context__ or error from None
                if file.tell() != end:
                    raise RunError(f"a tensor ends at byte {file.tell()}, but the index says {end}")


def _blank(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """`torch.save` records a tensor's strides, device and whole storage, so each is saved from such a one."""
    return torch.empty(shape, dtype=dtype, device="cpu")


@cache
def _stored_bytes(shape: torch.Size, dtype: torch.dtype) -> int:
    """The length of a tensor in `torch.save`'s format, which its values do not change."""
    torch.save(_blank(shape, dtype), counter := _ByteCounter())  # type: ignore[arg-type]
    return counter.total


class _ByteCounter(io.RawIOBase):
    total = 0

    def write(self, data: Any) -> int:
        self.total += len(data)
        return len(data)


class _SafeReader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
    """Reads the index with a restricted unpickler. torch's own reader would run arbitrary code."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._index = read_index(folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index
