"""Check a backend's planned memory against the storages that it really allocates.

The backend is not asked what it holds. The garbage collector finds every tensor of the process, and each
counts towards the part whose offloading frees it.
"""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from rl_core.config import Head, RolloutConfig, TrainerConfig
from rl_core.device import Device
from rl_core.interfaces import Memory, Trainer
from rl_core.model import ModelSpec
from rl_core.records import Request, Sampling, Shard
from rl_core.sizing import Footprint, Workload
from rl_core.testing.ranks import run_ranks
from rl_core.testing.training import ProbeLoss, random_batch

Storages = dict[StorageWeakRef, int]


def live_storages(keep: Callable[[Tensor], bool] = lambda tensor: True) -> Storages:
    """Bytes of each live storage. In a forked rank, only those created since the fork."""
    gc.collect()
    storages = (tensor.untyped_storage() for tensor in _tensors() if keep(tensor))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages if storage.nbytes()}


def check_trainer_footprint(
    config: TrainerConfig, spec: ModelSpec, ranks: int = 1, *, head: Head = "lm", frozen: bool = False
) -> None:
    """After a step, each rank's parameters, gradients and optimiser state are as planned, to the byte."""

    def measure() -> dict[str, int]:
        trainer = config.build(spec, Device(), head=head, frozen=frozen)
        _exercise(trainer, frozen)
        found = {}
        for part in Memory:
            found[str(part)] = sum(_emptied_by(partial(trainer.offload, {part})).values())
        return found

    planned = _known(config.footprint(spec, _workload(ranks), head=head, frozen=frozen))
    _compare(
        [{part: getattr(rank, part) for part in Memory} for rank in planned.ranks], run_ranks(ranks, measure)
    )


def check_rollout_footprint(config: RolloutConfig, spec: ModelSpec, ranks: int = 1) -> None:
    """While it generates the longest samples, each rank's weights and cache are as planned, to the byte."""
    load = _workload(ranks, config.max_new_tokens)
    planned = _known(config.footprint(spec, load))

    def measure() -> dict[str, int]:
        engine = config.build(spec, Device(), max_prompt_tokens=load.prompt_tokens)
        engine.load(([Shard(r, torch.zeros(r.size, dtype=r.dtype))] for r in engine.wanted()), 0)
        idle, (_, samples) = live_storages(), load.share(engine.topology.data_size)
        prompts = ((5 + i // load.samples_per_prompt,) * load.prompt_tokens for i in range(samples))
        engine.add([Request(i, p, load.response_tokens, i, Sampling()) for i, p in enumerate(prompts)])
        engine.step()
        grown = sum(live_storages().values()) - sum(idle.values())
        engine.abort()
        freed = _emptied_by(engine.sleep)
        weights = sum(size for storage, size in freed.items() if storage in idle)  # the cache wakes later
        return {
            "parameters": weights,
            "cache": sum(freed.values()) - weights if planned.keeps_cache else grown,
        }

    _compare(
        [{"parameters": r.parameters, "cache": r.cache} for r in planned.ranks], run_ranks(ranks, measure)
    )


def _workload(ranks: int, response_tokens: int = 16) -> Workload:
    return Workload(ranks, "cpu", 21, response_tokens, prompts=4, samples_per_prompt=3)


def _exercise(trainer: Trainer, frozen: bool) -> None:
    batch = random_batch((2, 1))
    if frozen:
        trainer.forward(batch)
    else:
        trainer.step(batch, ProbeLoss(), lr=1e-3)


def _tensors() -> Iterator[Tensor]:
    found: Any
    for found in gc.get_objects():
        if issubclass(type(found), Tensor):
            tensor = getattr(found, "_local_tensor", found)  # a DTensor has no storage of its own
            if tensor.device.type != "meta":
                yield tensor


def _emptied_by(action: Callable[[], None]) -> Storages:
    """The storages that `action` resizes to zero. Ones merely released, as by a collective, do not count."""
    storages = {StorageWeakRef(storage := tensor.untyped_storage()): storage for tensor in _tensors()}
    sizes = {key: storage.nbytes() for key, storage in storages.items()}
    action()
    return {key: sizes[key] for key, storage in storages.items() if not storage.nbytes()}


def _known(footprint: Footprint | None) -> Footprint:
    if footprint is None or not footprint.exact:
        raise AssertionError("the backend claims no exact footprint for this model")
    return footprint


def _compare(planned: list[dict[Any, int]], measured: list[dict[str, int]]) -> None:
    for rank, (plan, found) in enumerate(zip(planned, measured, strict=True)):
        for part, size in found.items():
            if plan[part] != size:
                raise AssertionError(
                    f"rank {rank} has {size} bytes of {part}, and was planned with {plan[part]}"
                )
