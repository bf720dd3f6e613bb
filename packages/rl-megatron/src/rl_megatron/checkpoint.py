"""Master weights and Adam's state in Megatron's `torch_dist` format.

Tensors are keyed by their Hugging Face names and hold no padding, so any layout loads them, with either kind
of optimiser. Each rank writes and reads its own elements in place: nothing is gathered.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch.distributed.checkpoint.api import CheckpointException

from rl_core.adamw import read_steps
from rl_core.errors import InputError, RunError
from rl_core.hf_config import is_head
from rl_core.interfaces import StoredTensors
from rl_core.records import Region, Shard
from rl_megatron.optimizer import ParameterSlice, TrainerOptimizer
from rl_megatron.stored import INDEX, StoredCheckpoint, read_index


def save(folder: Path, optimizer: TrainerOptimizer) -> None:
    """Collective. It replaces a checkpoint that is there."""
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
            _by_key(shards), str(folder), _InProcessSave(), validate_access_integrity=False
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
    optimizer.resume(int(steps.tensor))


def load_tensors(stored: StoredTensors, optimizer: TrainerOptimizer) -> None:
    """Collective. It reads the checkpoint of any backend."""
    for shard in _shards(optimizer.slots):
        stored.read_into(shard)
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

    def __init__(self) -> None:
        super().__init__("torch_dist", 1)

    def save(self, sharded_state_dict: dict[str, list[ShardedTensor]], checkpoint_dir: str) -> None:
        dcp.save(  # type: ignore[attr-defined]
            mcore_to_pyt_state_dict(sharded_state_dict),
            storage_writer=_PlainWriter(checkpoint_dir),
            planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        )


class _PlainWriter(dcp.FileSystemWriter):  # type: ignore[name-defined,misc]
    def storage_meta(self) -> None:
        """Omit the random id and the absolute path that torch would record."""


class _SafeReader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
    """Reads the index with a restricted unpickler. torch's own reader would run arbitrary code."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._index = read_index(folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._index
