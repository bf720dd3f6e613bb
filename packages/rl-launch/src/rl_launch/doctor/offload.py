"""Offload frees memory: what leaves the device is measured, and what should is counted from the model."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from rl_core.device import Device
from rl_core.interfaces import Memory
from rl_core.records import Column, Sampling
from rl_core.testing import Oracle
from rl_core.testing.generating import generate, load_weights, some_requests
from rl_core.testing.samples import ProbeLoss, random_batch, replica_share
from rl_launch.doctor.bench import Bench
from rl_launch.doctor.records import Outcome

_MIN_FREED_SHARE = 0.95  # of the expected bytes; a driver counts whole pages
_ALL, _WEIGHTS, _AFTER_USE = "all parts", "the weights", "the used engine"


def offload_frees_memory(bench: Bench) -> Outcome:
    """Compare the memory that offloading frees with what the model's parameter count requires."""
    count, width = Oracle(bench.spec).model.num_parameters(), bench.spec.dtype.itemsize
    if bench.trainer:
        # Bytes per parameter. In all there are a float32 master, a gradient and Adam's two moments.
        least = {Memory.PARAMETERS: width, Memory.GRADIENTS: width, Memory.OPTIMIZER: 8, _ALL: 16}
        results = bench.on_workers(_offload_trainer)
    else:
        least, results = {_WEIGHTS: width, _AFTER_USE: width}, bench.on_workers(_put_engine_to_sleep)
    freed = {str(part): float(sum(result[part] for result in results)) for part in least}
    for part, each in least.items():
        line = f"offloading {part} freed {freed[part] / 1e6:.1f} MB of at least {each * count / 1e6:.1f}"
        if freed[part] < _MIN_FREED_SHARE * each * count:
            return Outcome("failed", line, freed)
    return Outcome("passed", line, freed)


def _offload_trainer(bench: Bench, device: Device) -> dict[str, int]:
    trainer = bench.build_trainer(device)
    batch = replica_share(random_batch((2, 1)), trainer.topology)
    trainer.step(batch, ProbeLoss(), lr=0.01)  # an optimiser may create its state at the first step
    before = trainer.forward(batch)[Column.LOGPROBS].values
    freed: dict[str, int] = {part: _freed(device, partial(trainer.offload, {part})) for part in Memory}
    trainer.onload(set(Memory))
    after = trainer.forward(batch)[Column.LOGPROBS].values
    assert torch.allclose(after, before, atol=1e-5), "the log-probs changed after offloading and onloading"
    return {**freed, _ALL: sum(freed.values())}


def _put_engine_to_sleep(bench: Bench, device: Device) -> dict[str, int]:
    """Measure twice. The first time there is no KV cache, which could hide weights that were not freed."""
    engine, weights = bench.build_rollout(device), Oracle(bench.spec).weights()
    freed = {}
    for version, part in enumerate((_WEIGHTS, _AFTER_USE)):
        load_weights(engine, {name: tensor.to(device.torch) for name, tensor in weights.items()}, version)
        if part == _AFTER_USE:
            generate(engine, some_requests(Sampling())[:1])
        freed[part] = _freed(device, engine.sleep, by_driver=True)
    return freed


def _freed(device: Device, action: Callable[[], None], *, by_driver: bool = False) -> int:
    """The bytes that `action` frees. `by_driver` also counts memory that bypasses torch's allocator."""
    if device.kind == "cpu":
        # The offloaded copy is in the same memory, so count the old storages that have been freed.
        before = _host_storage()
        action()
        after = _host_storage()
        return sum(size - after.get(storage, 0) for storage, size in before.items())

    def in_use() -> tuple[int, int]:
        gc.collect()
        device.synchronize()
        device.release_cache()
        return torch.get_device_module(device.kind).memory_allocated(device.index), device.used_bytes()

    allocated, mapped = in_use()
    action()
    still_allocated, still_mapped = in_use()
    return max(allocated - still_allocated, mapped - still_mapped if by_driver else 0)


def _host_storage() -> dict[StorageWeakRef, int]:
    """The storage sizes of all live CPU tensors. Wrappers such as DTensor have no storage of their own."""
    gc.collect()
    storages = [
        thing.untyped_storage()
        for thing in gc.get_objects()
        if issubclass(kind := type(thing), Tensor)
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and thing.is_cpu
        and thing.layout == torch.strided
    ]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}
