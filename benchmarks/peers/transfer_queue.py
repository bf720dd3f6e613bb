"""TransferQueue's side of benchmarks/dock.py, on its built-in storage."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rl_core.records import Batch

STORAGE_UNITS = 2  # on two cores, as quick as any other number
# It reads these on import, in every process. By default it asks for 8 threads of each kind.
ENVIRONMENT = {"TQ_NUM_THREADS": "1", "TQ_CLIENT_ZMQ_IO_THREADS": "1"}
_PARTITION = "benchmark"


class TransferQueueSide:
    def __init__(self, client: Any, batches: Sequence[Batch]) -> None:
        self._client = client
        self._batches = [_as_tensordict(batch) for batch in batches]

    def put(self) -> None:
        for batch in self._batches:
            self._client.put(batch, partition_id=_PARTITION)

    def get(self, use: Callable[[Tensor], None]) -> None:
        for batch in self._batches:
            meta = self._client.get_meta(list(batch.keys()), len(batch), _PARTITION, task_name="train")
            for column in self._client.get_data(meta).values():
                use(column.values())

    def clear(self) -> None:
        self._client.clear_partition(_PARTITION)


def _as_tensordict(batch: Batch) -> Any:
    columns = {
        name: torch.nested.nested_tensor_from_jagged(column.values, column.offsets)
        for name, column in batch.columns.items()
    }
    return import_module("tensordict").TensorDict(columns, batch_size=len(batch))


def set_environment() -> None:
    """Call it before Ray starts. A value that is already set is kept, so that others can be tried."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@contextmanager
def started(batches: Sequence[Batch]) -> Iterator[TransferQueueSide]:
    """Its controller and each storage unit take one of Ray's CPUs."""
    queue = import_module("transfer_queue")
    queue.init({"backend": {"SimpleStorage": {"num_data_storage_units": STORAGE_UNITS}}})
    try:
        yield TransferQueueSide(queue.get_client(), batches)
    finally:
        queue.close()
